import json
import os
import shutil
import subprocess
import sys
from http.server import BaseHTTPRequestHandler

import pytest
import torch
from transformers import AutoModel, AutoModelForSequenceClassification

from probeshift.data.locations import DataLocations
from probeshift.errors import InputError
from probeshift.models.config import get_layer_index
from probeshift.models.loading import load_model, load_tokenizer
from probeshift.models.pinning import get_model_name, pin_model, resolve_model_directory
from tests.loopback import serve_http
from tests.models.tiny_models import save_tiny_model

PYTHIA = "EleutherAI/pythia-70m"


def pin_in_subprocess(specs, **environment):
    """Pin `specs` in a new process, because huggingface_hub reads its environment on import."""
    script = f"""
import json, pathlib, sys
from probeshift.models.pinning import InputError, DataLocations, pin_model
for spec in {specs}:
    try:
        print(pin_model(spec, DataLocations(pathlib.Path())).model_dump_json())
    except InputError as error:
        print(json.dumps(error.message))
assert not {{"torch", "transformers"}} & set(sys.modules)
"""
    process = subprocess.run(
        [sys.executable, "-c", script], env=os.environ | environment, capture_output=True
    )
    assert process.returncode == 0, process.stderr
    return [json.loads(line) for line in process.stdout.splitlines()]


def test_layer_index_is_one_based():
    assert [
        get_layer_index(6, 0.5),
        get_layer_index(12, 1),
        get_layer_index(12, 0.01),
        get_layer_index(5, 0.5),
    ] == [3, 12, 1, 2]


def test_hub_pin_is_identical_offline_and_excludes_buffers(tmp_path):
    pin = pin_model(PYTHIA, DataLocations(tmp_path))
    assert (pin.family, pin.parameters, pin.blocks, pin.width) == ("gpt_neox", 70_426_624, 6, 512)
    assert resolve_model_directory(pin, DataLocations(tmp_path)).name == pin.revision
    spec_with_commit = f"{PYTHIA}@{pin.revision}"
    by_name, by_commit, missing_message = pin_in_subprocess(
        [PYTHIA, spec_with_commit, "nobody/nothing"], HF_HUB_OFFLINE="1"
    )
    assert by_name == pin.model_dump()
    assert by_commit == by_name | {"id": spec_with_commit}
    assert get_model_name(pin.model_copy(update={"id": spec_with_commit})) == PYTHIA
    assert "not on this machine" in missing_message


def test_hub_errors_have_specific_messages(tmp_path):
    class HubHandler(BaseHTTPRequestHandler):
        def do_HEAD(self):
            code = self.path.split("/")[2]
            self.send_response(401 if code == "GatedRepo" else 404)
            self.send_header("X-Error-Code", code)
            self.end_headers()

    specs = ["a/GatedRepo", "a/RepoNotFound", "a/RevisionNotFound@v9", "a/EntryNotFound", "not a name"]
    with serve_http(HubHandler) as url:
        messages = pin_in_subprocess(
            specs, HF_ENDPOINT=url, HF_HOME=str(tmp_path), HF_TOKEN="", HF_HUB_OFFLINE="0"
        )
    for message, expected_fragment in zip(
        messages, ["gated", "no model", "no revision", "no config", "no model"], strict=True
    ):
        assert expected_fragment in message


def test_local_model_is_pinned_by_content_without_absolute_path(tmp_path):
    directory, locations = (
        save_tiny_model(tmp_path / "outside" / "tiny@2", "llama"),
        DataLocations(tmp_path / "study"),
    )
    pin = pin_model(str(directory), locations)
    assert pin.id == get_model_name(pin) == "external:tiny@2"
    assert pin.parameters == AutoModel.from_pretrained(directory).num_parameters()
    assert pin_model(pin.id, locations) == pin
    shutil.copytree(directory, tmp_path / "study" / "models" / "copy")
    assert pin_model("models/copy", locations) == pin.model_copy(update={"id": "models/copy"})
    (directory / "README.md").write_text("Notes do not change a model.")
    assert resolve_model_directory(pin, locations) == directory
    for name in ("model.safetensors", "config.json", "tokenizer.json"):
        original = (directory / name).read_bytes()
        (directory / name).write_bytes(original[:-1] + b"\t")
        with pytest.raises(InputError, match="has changed"):
            resolve_model_directory(pin, locations)
        (directory / name).write_bytes(original)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("config.json", None, "no config.json"),
        ("config.json", "[1", "does not give"),
        ("config.json", '{"model_type": "vit"}', "does not give"),
        ("model.safetensors", None, "no model.safetensors"),
        ("model.safetensors", "version https://git-lfs", "corrupt"),
    ],
)
def test_invalid_model_directory_is_rejected(tmp_path, name, content, message):
    path = save_tiny_model(tmp_path, "gpt2") / name
    path.unlink() if content is None else path.write_text(content)
    with pytest.raises(InputError, match=message):
        pin_model(str(tmp_path), DataLocations(tmp_path))


def test_missing_weights_or_tokenizer_raise(tmp_path):
    directory = save_tiny_model(tmp_path, "gpt2")
    with pytest.raises(InputError, match=r"lacks weights.*score"):
        load_model(AutoModelForSequenceClassification, directory, dtype="float32", device=torch.device("cpu"))
    for path in directory.glob("tokenizer*"):
        path.unlink()
    with pytest.raises(InputError, match="tokenizer"):
        load_tokenizer(directory)


def test_pinning_rejects_missing_tokenizer_and_non_text_model(tmp_path):
    directory = save_tiny_model(tmp_path / "model", "gpt2")
    for path in directory.glob("tokenizer*"):
        path.unlink()
    with pytest.raises(InputError, match="has no tokenizer"):
        pin_model("model", DataLocations(tmp_path))
    config = {"model_type": "vit", "num_hidden_layers": 2, "hidden_size": 8, "image_size": 16}
    (directory / "config.json").write_text(json.dumps(config))
    with pytest.raises(InputError, match="not a text-only model"):
        pin_model("model", DataLocations(tmp_path))
