"""Device and dtype selection."""

import torch

from probeshift.errors import InputError
from probeshift.models.config import Dtype


def select_device(requested: torch.device | str | None = None) -> torch.device:
    """Resolve and validate a device.

    Args:
        requested: A device or its name. None selects CUDA, then MPS, then the CPU.

    Returns:
        The torch device.

    Raises:
        InputError: If `requested` is not available.
    """
    cuda_devices = [f"cuda:{index}" for index in range(torch.cuda.device_count())]
    available_devices = [*cuda_devices, *(["mps"] if torch.backends.mps.is_available() else []), "cpu"]
    if requested is None:
        return torch.device(available_devices[0])
    name = "cuda:0" if str(requested) == "cuda" else str(requested)
    if name not in available_devices:
        raise InputError(
            f"This machine has no device {requested}.", f"Choose from: {', '.join(available_devices)}."
        )
    return torch.device(name)


def get_fastest_dtype(device: str | None = None) -> Dtype:
    """Return bfloat16 if `device` supports it natively, else float32, which is faster than emulation."""
    device_type = select_device(device).type
    if device_type == "cuda":
        is_native = torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        is_native = device_type == "cpu" and torch.cpu._is_avx512_bf16_supported()
    return "bfloat16" if is_native else "float32"


def get_default_dtype(device: str | None = None) -> Dtype:
    """Choose the dtype for a command that was given none.

    Args:
        device: The requested device, or None for the default one.

    Returns:
        float32 on a CPU, so that results do not depend on its bfloat16 support; otherwise the fastest dtype.

    Raises:
        InputError: If `device` is not available.
    """
    return "float32" if select_device(device).type == "cpu" else get_fastest_dtype(device)
