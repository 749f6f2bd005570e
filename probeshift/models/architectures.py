"""The execution options that a model's config allows. This module imports neither torch nor transformers."""

import tomllib
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any, Literal

from probeshift.errors import InputError

Task = Literal["extraction", "sampling", "classification"]

# Model types with standard causal attention, which can run on a prefix tree.
_PREFIX_TREE_MODEL_TYPES = {
    "extraction": {"gpt_neox", "gpt2", "llama", "qwen2"},
    "classification": {"gpt_neox", "gpt2", "llama", "qwen2", "gemma"},
}


@cache
def read_architecture_table() -> dict[str, Any]:
    """Return the contents of architectures.toml."""
    return tomllib.loads(Path(__file__).with_suffix(".toml").read_text(encoding="utf-8"))


def get_entailment_index(name: str, labels: Mapping[Any, str]) -> int:
    """Return the index of `entailment` in the `id2label` of the model `name`, or raise `InputError`."""
    label_indices = {label.lower(): int(index) for index, label in labels.items()}
    if "entailment" not in label_indices:
        raise InputError(
            f"{name} is not an entailment model: its labels are {', '.join(list(label_indices)[:5]) or 'unnamed'}.",
            "Use an NLI model, such as facebook/bart-large-mnli.",
        )
    return label_indices["entailment"]


@dataclass(frozen=True)
class Architecture:
    """A view of a parsed config.json, or of a transformers config's `to_dict()`."""

    config: Mapping[str, Any]

    @property
    def model_type(self) -> str:
        return str(self.config.get("model_type"))

    @property
    def text_config(self) -> Mapping[str, Any]:
        """The config of the language model, which a multimodal checkpoint nests."""
        return self.config.get("text_config") or self.config

    @property
    def quantization(self) -> Mapping[str, Any] | None:
        return self.config.get("quantization_config") or self.text_config.get("quantization_config")

    @property
    def is_bidirectional(self) -> bool:
        """Whether the config turns off the causal attention of a decoder."""
        is_noncausal = False in (self.config.get("is_causal"), self.text_config.get("is_causal"))
        return is_noncausal or self.text_config.get("use_bidirectional_attention") in (True, "all")

    @property
    def rope_switch_length(self) -> int | None:
        """With LongRoPE, the batch length above which every position of every row is encoded differently."""
        rope = self.text_config.get("rope_parameters") or self.text_config.get("rope_scaling") or {}
        for parameters in (rope, *rope.values()):  # the parameters may be given for each layer type
            if isinstance(parameters, Mapping) and parameters.get("rope_type", parameters.get("type")) in (
                "longrope",
                "su",
            ):
                return int({**self.text_config, **parameters}.get("original_max_position_embeddings") or 1)
        return None

    @property
    def custom_classes(self) -> dict[str, str]:
        """By auto class, the checkpoint's own model classes that transformers has no equivalent of."""
        prefix = read_architecture_table()["upstreamed"].get(self.model_type)
        builtin_names = [f"{prefix}{suffix}" for suffix in ("Model", "ForCausalLM")] if prefix else []
        return {
            auto_class: reference
            for auto_class, reference in (self.config.get("auto_map") or {}).items()
            if auto_class.startswith("AutoModel")
            and reference.rpartition(".")[2]
            not in (*builtin_names, f"{prefix}{auto_class.removeprefix('AutoModel')}")
        }

    def is_tested(self, task: Task) -> bool:
        """Return whether a test holds the optimized path for `task` equal to transformers on this architecture."""
        model_types = {self.model_type, self.text_config.get("model_type", self.model_type)}
        return (
            model_types <= set(read_architecture_table()[task])
            and not self.custom_classes
            and not self.quantization
        )

    @property
    def supports_padded_batches(self) -> bool:
        """Whether a classifier's logits for one row are independent of the rows that it is padded to."""
        return self.is_tested("classification") and not self.rope_switch_length

    def supports_prefix_tree(self, task: Task) -> bool:
        """Return whether a token's state depends on nothing but the tokens before it, through full attention."""
        return (
            self.is_tested(task)
            and self.model_type in _PREFIX_TREE_MODEL_TYPES[task]
            and not (self.config.get("sliding_window") or self.is_bidirectional or self.rope_switch_length)
        )

    def validate_probeable(self, name: str) -> None:
        """Raise `InputError` if the config alone shows that the model `name` cannot be probed."""
        if self.config.get("is_encoder_decoder"):
            raise InputError(
                f"{name} is an encoder-decoder model.", "Probe a decoder-only or encoder-only one."
            )
        if self.custom_classes:
            raise InputError(
                f"{name} is defined by its own code ({next(iter(self.custom_classes.values()))}), which is never "
                f"run for probing. Transformers' {self.model_type} may compute other activations.",
                "Compute its activations with that code and import them, or probe another model.",
            )
        if cause := read_architecture_table()["unprobeable"].get(self.model_type):
            raise InputError(f"{name} ({self.model_type}) cannot be probed: {cause}.", "Probe another model.")
