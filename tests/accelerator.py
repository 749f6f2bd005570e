"""A fake accelerator: operations run on the CPU under an accelerator's device placement rules.

It detects tensors on the wrong device. It does not model a real device's speed or rounding.
"""

from contextlib import contextmanager
from unittest.mock import patch

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

CPU = torch.device("cpu")
CPU_ONLY_OPERATIONS = (Tensor.numpy, Tensor.__array__)
CROSS_DEVICE_OPERATIONS = (Tensor.copy_, Tensor.data.__set__, torch._has_compatible_shallow_copy_type)


def is_on_accelerator(tensor):
    return not tensor.is_mkldnn and getattr(tensor.untyped_storage(), "is_on_accelerator", False)


def find_tensors(value):
    return [leaf for leaf in tree_leaves(value) if isinstance(leaf, Tensor)]


class FakeAcceleratorMode(TorchFunctionMode):
    def __init__(self, name):
        super().__init__()
        self.device = torch.device(name)
        self.operation_count = 0

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = dict(kwargs or {})
        inputs = find_tensors([args, kwargs])
        has_accelerator_input = any(map(is_on_accelerator, inputs))
        if has_accelerator_input and function == Tensor.device.__get__:
            return self.device
        if has_accelerator_input and function == Tensor.is_cpu.__get__:
            return False
        if function in CROSS_DEVICE_OPERATIONS or function is torch._C._nn._parse_to:
            return function(*args, **kwargs)
        args, target = self._redirect_to_cpu(function, list(args), kwargs)
        if target is None and has_accelerator_input:
            self._validate_devices(function, args, inputs)
        result = function(*args, **kwargs)
        outputs_to_accelerator = has_accelerator_input if target is None else target != CPU
        if target is not None and (not inputs or is_on_accelerator(result) != outputs_to_accelerator):
            result = result.clone()
        for tensor in find_tensors(result) if outputs_to_accelerator else ():
            if self.device.type == "mps" and tensor.dtype == torch.float64:
                raise TypeError("MPS has no float64")
            tensor.untyped_storage().is_on_accelerator = True
            self.operation_count += 1
        return result

    def _redirect_to_cpu(self, function, args, kwargs):
        """Return the arguments with the CPU as target device, and the original target, if any."""
        if kwargs.get("device") is not None and torch.device(kwargs["device"]).type != "meta":
            target, kwargs["device"] = torch.device(kwargs["device"]), CPU
            return args, target
        if function is Tensor.cpu:
            return args, CPU
        if function is Tensor.to and len(args) > 1 and isinstance(args[1], Tensor):
            return args, self.device if is_on_accelerator(args[1]) else CPU
        if function is Tensor.to and len(args) > 1 and isinstance(args[1], str | torch.device):
            return [args[0], CPU, *args[2:]], torch.device(args[1])
        return args, None

    def _validate_devices(self, function, args, inputs):
        if function in CPU_ONLY_OPERATIONS or "mkldnn" in str(function):
            raise TypeError(f"{function} cannot take a tensor on {self.device}")
        # Indices and scalars may be on the CPU.
        is_indexing = function in (Tensor.__getitem__, Tensor.__setitem__) and is_on_accelerator(args[0])
        if any(
            tensor.dim() and not is_on_accelerator(tensor)
            for tensor in (find_tensors(args[2:]) if is_indexing else inputs)
        ):
            raise RuntimeError(f"{function} received tensors on two devices")


@contextmanager
def simulate_accelerator(name):
    """Simulate a machine whose only accelerator is `name`: "cuda:0" or "mps"."""
    with (
        patch("torch.cuda.device_count", lambda: int(name != "mps")),
        patch("torch.cuda.is_bf16_supported", lambda **_: True),
        patch("torch.backends.mps.is_available", lambda: name == "mps"),
        FakeAcceleratorMode(name) as device,
    ):
        yield device
    assert device.operation_count, "nothing ran on the accelerator"
