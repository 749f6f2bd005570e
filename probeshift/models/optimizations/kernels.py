"""Faster, mathematically equivalent kernels that replace modules of a loaded model."""

from typing import Any

import torch
from torch import nn
from transformers.pytorch_utils import Conv1D

from probeshift.linalg.memory import raise_mmap_threshold
from probeshift.linalg.onednn import apply_linear, is_onednn_supported, pack_weight
from probeshift.models.config import Dtype
from probeshift.models.optimizations.encoder_rows import skip_unused_tokens

# Other architectures may read a layer's weights directly, which packing would break.
_PACKABLE_MODEL_TYPES = frozenset(
    {"gpt_neox", "gpt2", "llama", "qwen2", "gemma2", "phi3", "bert", "roberta", "deberta-v2", "bart"}
)
# By module class: the attribute names of a linear layer and of the activation that follows it.
_FUSABLE_SUBMODULES = {
    "GPTNeoXMLP": ("dense_h_to_4h", "act"),
    "GPT2MLP": ("c_fc", "act"),
    "BertIntermediate": ("dense", "intermediate_act_fn"),
    "RobertaIntermediate": ("dense", "intermediate_act_fn"),
    "DebertaV2Intermediate": ("dense", "intermediate_act_fn"),
}
_GELU_APPROXIMATIONS = {"GELUActivation": "none", "NewGELUActivation": "tanh"}


class PackedLinear(nn.Module):
    """A linear layer, optionally fused with a GELU, as one oneDNN call on prepacked weights."""

    def __init__(self, layer: Any, gelu_approximation: str | None = None) -> None:
        super().__init__()
        weight = layer.weight.T if isinstance(layer, Conv1D) else layer.weight
        self.weight = pack_weight(weight.contiguous(), 1024)
        self.bias = layer.bias
        self.gelu_approximation = gelu_approximation

    def forward(self, inputs: torch.Tensor) -> Any:
        return apply_linear(inputs, self.weight, self.bias, self.gelu_approximation)


def install_fast_kernels(model: Any, dtype: Dtype) -> None:
    """Patch `model` in place with the optimizations that its architecture, device and `dtype` allow."""
    skip_unused_tokens(model)
    for module in model.modules():
        if type(module).__name__ == "DisentangledSelfAttention" and hasattr(module, "pos_ebd_size"):
            module.register_forward_pre_hook(_trim_relative_embeddings, with_kwargs=True)
    if _can_pack_weights(model, dtype):
        # Pack blocks only: heads are often tied to the embeddings, or their weights are read directly.
        for blocks in [module for module in model.modules() if isinstance(module, nn.ModuleList)]:
            for module in list(blocks.modules()):
                _pack_linear_layers(module)
    raise_mmap_threshold()


def _can_pack_weights(model: Any, dtype: Dtype) -> bool:
    return bool(
        model.device.type == "cpu"
        and is_onednn_supported(getattr(torch, dtype))
        and model.config.model_type in _PACKABLE_MODEL_TYPES
    )


def _pack_linear_layers(module: nn.Module) -> None:
    linear_name, activation_name = _FUSABLE_SUBMODULES.get(type(module).__name__, ("", ""))
    gelu_approximation = _GELU_APPROXIMATIONS.get(type(getattr(module, activation_name, None)).__name__)
    for name, child in list(module.named_children()):
        if type(child) in (nn.Linear, Conv1D):
            setattr(module, name, PackedLinear(child, gelu_approximation if name == linear_name else None))
    if gelu_approximation:
        setattr(module, activation_name, nn.Identity())


def _trim_relative_embeddings(attention: Any, args: Any, kwargs: dict[str, Any]) -> tuple[Any, Any]:
    """Keep only the 2n of DeBERTa's relative-position embeddings that n tokens can use."""
    embeddings = kwargs["rel_embeddings"]
    center = len(embeddings) // 2
    attention.pos_ebd_size = max_distance = min(center, args[0].shape[1])
    return args, kwargs | {"rel_embeddings": embeddings[center - max_distance : center + max_distance]}
