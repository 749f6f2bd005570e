"""float32 is the default on a CPU, and for probed activations on every device."""

import pytest
import torch

from probeshift.models.devices import get_fastest_dtype
from probeshift.models.model_spec import ModelSpec
from probeshift.study.draft import DraftOptions, write_new_draft
from probeshift.study.presets import PRESET_DESCRIPTIONS
from probeshift.study.project import Project


@pytest.fixture(params=["cpu", "cuda"])
def bfloat16_device(request, monkeypatch):
    """The default device, mocked to support bfloat16 natively."""
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: True)
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda **_: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: int(request.param == "cuda"))
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: False)
    assert get_fastest_dtype() == "bfloat16"
    return request.param


@pytest.mark.parametrize("preset_name", PRESET_DESCRIPTIONS)
def test_every_preset_probes_in_float32(tmp_path, bfloat16_device, preset_name):
    draft = write_new_draft(Project.create(tmp_path).create_study("a"), DraftOptions(preset=preset_name))
    assert draft.benchmark.activations.dtype == "float32"


def test_commands_default_to_bfloat16_only_on_cuda(bfloat16_device):
    assert ModelSpec("model").dtype == {"cpu": "float32", "cuda": "bfloat16"}[bfloat16_device]
    assert ModelSpec("model", device="cpu").dtype == "float32"
    assert ModelSpec("model", "bfloat16", "cpu").dtype == "bfloat16"
