"""The file name and the format of stored heads."""

import hashlib
import json

import numpy as np
import pytest
from safetensors.numpy import save_file

from probeshift.errors import InputError
from probeshift.serving.config import HeadParameters, ReleaseSettings
from probeshift.serving.heads import load_public_head
from probeshift.serving.state import get_head_id

FORMAT_1_FIELDS = {
    "depth": 0.5,
    "pooling": "mean",
    "max_tokens": 512,
    "ridge": 0.01,
    "clip": 0.25,
    "kind": "linear",
    "unit": "pair",
    "units": 10,
    "encoder": "model",
    "revision": "abc",
    "dtype": "float32",
    "reference": "def",
}


class ExtendedHeadParameters(HeadParameters):
    layer_norm: bool = False


def get_format_1_head_id(parameters):
    return get_head_id(ReleaseSettings(data_id="ab" * 16, head=parameters))


def test_head_file_name_ignores_later_field_at_its_default():
    canonical_json = json.dumps(FORMAT_1_FIELDS, sort_keys=True, separators=(",", ":"))
    expected = hashlib.sha256(canonical_json.encode()).hexdigest()[:32]
    assert get_format_1_head_id(HeadParameters(**FORMAT_1_FIELDS)) == expected
    assert get_format_1_head_id(ExtendedHeadParameters(**FORMAT_1_FIELDS)) == expected
    assert get_format_1_head_id(ExtendedHeadParameters(**FORMAT_1_FIELDS, layer_norm=True)) != expected


def test_head_with_later_format_requires_upgrade(tmp_path):
    path = tmp_path / "head.safetensors"
    save_file({"weights": np.zeros(1)}, path, {"probeshift_head": json.dumps({"format": 2})})
    with pytest.raises(InputError, match=r"format 2, expected 1\. Upgrade"):
        load_public_head(path)
