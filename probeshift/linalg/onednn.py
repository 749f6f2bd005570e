"""The only callers of torch's private oneDNN operators. Check `is_onednn_supported` before using them.

torch's default float32 kernels come from MKL, which leaves half of an AMD CPU's vector width unused.
"""

import platform
from functools import cache

import torch
from torch import Tensor


def pack_weight(weight: Tensor, row_count: int) -> Tensor:
    """Convert `weight` [out, in] to oneDNN's blocked layout, tuned for inputs of `row_count` rows."""
    packed: Tensor = torch.ops.mkldnn._reorder_linear_weight(weight, row_count)
    return packed


def apply_linear(
    inputs: Tensor, weight: Tensor, bias: Tensor | None = None, gelu_approximation: str | None = None
) -> Tensor:
    """Apply a linear layer, optionally fused with a GELU.

    Args:
        inputs: [..., in].
        weight: [out, in], dense or from `pack_weight`.
        bias: [out], or None.
        gelu_approximation: "none" for the exact GELU, "tanh" for its approximation, None for no activation.

    Returns:
        [..., out].
    """
    activation = "gelu" if gelu_approximation else "none"
    outputs: Tensor = torch.ops.mkldnn._linear_pointwise(
        inputs, weight, bias, activation, [], gelu_approximation or ""
    )
    return outputs


@cache
def is_onednn_supported(dtype: torch.dtype = torch.float32) -> bool:
    """Return whether the operators run in `dtype` on this CPU. A torch release may remove or change them."""
    if platform.machine().lower() not in ("x86_64", "amd64") or not torch.backends.mkldnn.is_available():
        return False
    try:
        if dtype == torch.bfloat16 and not torch.ops.mkldnn._is_mkldnn_bf16_supported():
            return False
        identity = torch.eye(2, dtype=dtype, device="cpu")
        return torch.equal(apply_linear(identity, pack_weight(identity, 2)), identity)
    except AttributeError, RuntimeError, TypeError:
        return False
