from types import SimpleNamespace

import pytest
import torch
from torch.nn import functional

from probeshift.linalg.onednn import apply_linear, is_onednn_supported, pack_weight


@pytest.mark.skipif(not is_onednn_supported(), reason="needs oneDNN on x86-64")
@pytest.mark.parametrize("approximation", [None, "none", "tanh"])
def test_packed_linear_matches_torch(approximation):
    torch.manual_seed(0)
    inputs, weight, bias = torch.randn(5, 8), torch.randn(3, 8), torch.randn(3)
    expected = functional.linear(inputs, weight, bias)
    if approximation:
        expected = functional.gelu(expected, approximate=approximation)
    torch.testing.assert_close(apply_linear(inputs, pack_weight(weight, 5), bias, approximation), expected)


def test_missing_operators_are_reported_as_unsupported(monkeypatch):
    monkeypatch.setattr(torch.ops, "mkldnn", SimpleNamespace())
    assert not is_onednn_supported.__wrapped__()
