"""Loading of configs, tokenizers and models from a pinned directory, in an explicit dtype."""

import textwrap
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig, AutoModel, AutoTokenizer, PreTrainedModel
from transformers.quantizers.auto import AutoHfQuantizer
from transformers.utils import logging

from probeshift.errors import InputError
from probeshift.models.architectures import Architecture
from probeshift.models.batching import is_out_of_memory
from probeshift.models.config import Dtype
from probeshift.models.model_files import read_json_object, read_tensor_headers, validate_weights
from probeshift.models.optimizations.kernels import install_fast_kernels

_MAX_REASON_LENGTH = 240


def load_config(model_directory: Path, *, trust_remote_code: bool = False) -> Any:
    """Load the transformers config in `model_directory`, or raise `InputError`."""
    with _translate_load_errors(model_directory):
        return AutoConfig.from_pretrained(model_directory, trust_remote_code=trust_remote_code)


def load_tokenizer(model_directory: Path, *, trust_remote_code: bool = False) -> Any:
    """Load the right-padding tokenizer in `model_directory`, or raise `InputError`."""
    with _translate_load_errors(model_directory):
        tokenizer = AutoTokenizer.from_pretrained(
            model_directory, trust_remote_code=trust_remote_code, padding_side="right"
        )
    # If the tokenizer files are missing, transformers builds one with an empty vocabulary.
    if not set(tokenizer.get_vocab()) - set(tokenizer.get_added_vocab()) - set(tokenizer.all_special_tokens):
        raise InputError(
            f"{model_directory} has no tokenizer.", "Save the tokenizer beside the model's weights."
        )
    if not tokenizer.chat_template:  # a multimodal checkpoint may store it for its processor only
        tokenizer.chat_template = read_json_object(model_directory / "chat_template.json").get(
            "chat_template"
        )
    return tokenizer


def validate_quantization(name: str, quantization: Mapping[str, Any]) -> None:
    """Raise `InputError` unless transformers can read the `quantization_config` of the model `name` here."""
    logging.set_verbosity_error()
    try:
        AutoHfQuantizer.from_config(dict(quantization), pre_quantized=True).validate_environment(
            device_map=None, weights_only=True
        )
    except Exception as error:  # each quantizer has its own exception types
        raise InputError(
            f"{name} is quantized with {quantization.get('quant_method', 'an unnamed method')}, which cannot be "
            f"loaded here: {summarize_exception(error)}",
            "Use the unquantized checkpoint, or install the package that this method needs.",
        ) from None


def validate_custom_code(
    name: str, architecture: Architecture, auto_class: Any, trust_remote_code: bool
) -> None:
    """Raise `InputError` if `auto_class` would silently load a built-in model in place of the checkpoint's own."""
    if not (custom_classes := architecture.custom_classes):
        return
    message = f"{name} is defined by custom Python code ({', '.join(custom_classes.values())})"
    if auto_class.__name__ not in custom_classes:
        raise InputError(f"{message}, which has no {auto_class.__name__}.", "Choose another model.")
    if not trust_remote_code:
        raise InputError(
            f"{message}.",
            "Read that code, then pass --trust-remote-code if this command has it, or choose another model.",
        )


def load_model(
    auto_class: Any,
    model_directory: Path,
    *,
    dtype: Dtype,
    device: torch.device,
    trust_remote_code: bool = False,
    **options: Any,
) -> Any:
    """Load a model for inference and install the optimized kernels.

    Args:
        auto_class: The transformers auto class, or the model class, to load with.
        model_directory: The directory of the pinned model.
        dtype: Required, because a checkpoint's float16 is slow on a CPU and overflows in Pythia.
        device: The target device.
        trust_remote_code: Whether to run the checkpoint's custom code.
        **options: Passed to `auto_class.from_pretrained`.

    Returns:
        The model in evaluation mode, without gradients.

    Raises:
        InputError: If files or weights are missing or corrupt, or the model does not fit in memory.
    """
    config = options.get("config") or load_config(model_directory, trust_remote_code=trust_remote_code)
    architecture, name = Architecture(config.to_dict()), str(model_directory)
    validate_weights(name, model_directory, read_tensor_headers(model_directory))
    if architecture.quantization:
        validate_quantization(name, architecture.quantization)
    if not issubclass(auto_class, PreTrainedModel):
        validate_custom_code(name, architecture, auto_class, trust_remote_code)
    if getattr(config.get_text_config(decoder=True), "attn_logit_softcapping", None):
        options.setdefault("attn_implementation", "eager")  # the fused kernel omits Gemma 2's softcapping
    # Pythia's queries and keys have magnitudes in the hundreds, so its attention needs float32.
    is_mixed_precision = (
        dtype == "bfloat16" and config.model_type == "gpt_neox" and architecture.is_tested("extraction")
    )
    with _translate_load_errors(model_directory):
        model, loading_info = auto_class.from_pretrained(
            model_directory,
            dtype=torch.float32 if is_mixed_precision else getattr(torch, dtype),
            use_safetensors=True,
            trust_remote_code=trust_remote_code,
            output_loading_info=True,
            **options,
        )
        # transformers initializes missing weights randomly. Only a base encoder's pooler is unused.
        unused_prefixes = ("pooler.",) if auto_class is AutoModel else ()
        if missing_keys := sorted(
            key for key in loading_info["missing_keys"] if not key.startswith(unused_prefixes)
        ):
            raise InputError(
                f"{model_directory} lacks weights that a {type(model).__name__} needs, such as {missing_keys[0]}.",
                "Use a model that was trained for this task.",
            )
        model = model.to(device).eval().requires_grad_(False)
    for module in _list_bfloat16_modules(model) if is_mixed_precision else ():
        module.bfloat16()
    if is_builtin(model) and not architecture.quantization:
        install_fast_kernels(model, dtype)
    for module in _list_bfloat16_modules(model) if is_mixed_precision else ():
        module.register_forward_pre_hook(lambda _, inputs: inputs[0].bfloat16())
    return model


def _list_bfloat16_modules(model: Any) -> list[torch.nn.Module]:
    """Return the GPT-NeoX modules that tolerate bfloat16: the MLPs and attention output projections."""
    return [module for block in model.base_model.layers for module in (block.mlp, block.attention.dense)]


def is_builtin(model: Any) -> bool:
    """Return whether the class of `model` is part of transformers."""
    return type(model).__module__.startswith("transformers.")


def get_max_input_length(model: Any, tokenizer: Any) -> int:
    """Return the context length of `model` in tokens, including special tokens."""
    config = model.config.get_text_config(decoder=True)
    limits = [getattr(config, key, None) for key in ("max_position_embeddings", "max_seq_len")]
    # RoBERTa-style models number their positions from the padding index upward.
    limits += [
        module.num_embeddings - module.padding_idx - 1
        for name, module in model.named_modules()
        if name.endswith("position_embeddings")
        and isinstance(module, torch.nn.Embedding)
        and module.padding_idx is not None
    ]
    return int(min(limit for limit in (*limits, tokenizer.model_max_length) if limit and limit > 0))


def summarize_exception(error: Exception) -> str:
    """Return the start of the message of `error` on one line."""
    return textwrap.shorten(str(error), _MAX_REASON_LENGTH) or type(error).__name__


@contextmanager
def _translate_load_errors(model_directory: Path) -> Iterator[None]:
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    except InputError:
        raise
    except Exception as error:  # a config or a checkpoint's own code can raise any type
        if is_out_of_memory(error):
            raise InputError(
                f"The model in {model_directory} does not fit in memory.",
                "Use bfloat16, a smaller model or another --device.",
            ) from None
        raise InputError(
            f"The model in {model_directory} cannot be loaded: {summarize_exception(error)}",
            "Check that its files are complete and that this release of transformers supports it.",
        ) from None
