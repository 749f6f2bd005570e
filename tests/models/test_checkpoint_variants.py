"""Checkpoints that transformers would load as another model than the one that they hold."""

import hashlib
import json

import pytest
import torch
from safetensors.torch import load_file, save_file

import probeshift
from probeshift.data.locations import DataLocations
from probeshift.digest import compute_digest
from probeshift.errors import InputError
from probeshift.models import model_files
from probeshift.models.activations import ActivationEncoder
from probeshift.models.config import ActivationSettings
from probeshift.models.loading import load_tokenizer
from probeshift.models.pinning import pin_model, pin_probed_model, resolve_model_directory
from probeshift.models.preflight import validate_entailment_model
from tests.models.test_generation import load_sampler
from tests.models.test_reward_models import score_pairs
from tests.models.tiny_models import save_tiny_model


@pytest.fixture
def directory(tmp_path):
    return save_tiny_model(tmp_path / "model", "llama")


@pytest.fixture
def locations(tmp_path):
    return DataLocations(tmp_path)


def update_config(directory, **settings):
    path = directory / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | settings))


def test_model_with_its_own_code_is_never_run_as_the_builtin_one(directory, locations):
    update_config(directory, auto_map={"AutoModel": "modeling_llama.LlamaModel"})
    with pytest.raises(InputError, match=r"its own code \(modeling_llama.LlamaModel\)"):
        pin_probed_model("model", locations)
    with pytest.raises(InputError, match="no AutoModelForCausalLM"):
        load_sampler(directory)
    with pytest.raises(InputError, match="no AutoModelForSequenceClassification"):
        score_pairs(directory)
    update_config(directory, auto_map={"AutoModelForCausalLM": "custom.Policy"})
    with pytest.raises(InputError, match="--trust-remote-code"):
        load_sampler(directory)


def test_code_that_became_part_of_transformers_is_not_needed(tmp_path, locations):
    directory = save_tiny_model(tmp_path / "model", "phi3")
    update_config(directory, auto_map={"AutoModelForCausalLM": "owner/name--modeling_phi3.Phi3ForCausalLM"})
    assert probeshift.activations(directory, ["a"]).shape == (1, 32)
    update_config(directory, auto_map={"AutoModel": "modeling_phi3.BidirectionalPhi3"})
    with pytest.raises(InputError, match="its own code"):
        pin_probed_model("model", locations)


@pytest.mark.parametrize(
    ("name", "message"), [("adapter_config.json", "has an adapter"), ("hf_quant_config.json", "is quantized")]
)
def test_file_that_changes_the_weights_is_refused_before_and_after_pinning(
    directory, locations, name, message
):
    pin = pin_model("model", locations)
    (directory / name).write_text("{}")
    with pytest.raises(InputError, match=message):
        pin_model("model", locations)
    with pytest.raises(InputError, match=message):
        ActivationEncoder(pin, ActivationSettings(), locations, use_cache=False).encode_texts(["a"])


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.int8])
def test_undeclared_quantized_weights_are_refused(directory, locations, dtype):
    tensors, name = load_file(directory / "model.safetensors"), "layers.0.mlp.up_proj.weight"
    save_file(tensors | {name: tensors[name].to(dtype)}, directory / "model.safetensors")
    with pytest.raises(InputError, match=f"quantized.*{name} is"):
        pin_model("model", locations)


@pytest.mark.parametrize(
    "quantization", [{"quant_method": "modelopt"}, {"quant_method": "gptq", "bits": 4}, {"bits": 4}]
)
def test_quantization_that_cannot_be_loaded_is_refused(directory, locations, quantization):
    update_config(directory, quantization_config=quantization)
    with pytest.raises(InputError, match="is quantized with"):
        pin_model("model", locations)


def test_unusually_named_shard_is_pinned_and_format_1_digest_still_verifies(directory, locations):
    tensors = load_file(directory / "model.safetensors")
    (directory / "model.safetensors").unlink()
    weight_map = {name: "part.safetensors" if "mlp" in name else "model-1.safetensors" for name in tensors}
    for file_name in set(weight_map.values()):
        save_file(
            {name: tensors[name] for name in tensors if weight_map[name] == file_name}, directory / file_name
        )
    (directory / "model.safetensors.index.json").write_text(
        json.dumps({"metadata": {}, "weight_map": weight_map})
    )
    pin = pin_model("model", locations)
    assert pin.parameters == sum(tensor.numel() for tensor in tensors.values())
    format_1_files = (path for path in directory.iterdir() if path.name != "part.safetensors")
    format_1_digest = compute_digest(
        {path.name: hashlib.sha256(path.read_bytes()).hexdigest() for path in format_1_files}
    )
    assert (
        resolve_model_directory(pin.model_copy(update={"revision": format_1_digest}), locations) == directory
    )
    save_file({name: -tensors[name] for name in tensors if "mlp" in name}, directory / "part.safetensors")
    with pytest.raises(InputError, match="has changed"):
        resolve_model_directory(pin, locations)


def test_weight_file_that_the_config_names_is_pinned(directory, locations):
    tensors = load_file(directory / "model.safetensors")
    update_config(directory, transformers_weights="other.safetensors")
    revisions = set()
    for scale in (1, 2):
        save_file({name: scale * tensor for name, tensor in tensors.items()}, directory / "other.safetensors")
        revisions.add(pin_model("model", locations).revision)
    assert len(revisions) == 2


def test_unchanged_files_are_hashed_once(directory, locations, monkeypatch):
    monkeypatch.setattr(model_files, "_TIMESTAMP_RESOLUTION_SECONDS", 0)
    pin = pin_model("model", locations)
    hash_count = model_files._hash_file.cache_info().misses
    assert pin_model("model", locations) == pin and model_files._hash_file.cache_info().misses == hash_count
    update_config(directory, note="changed")
    assert pin_model("model", locations).revision != pin.revision


def test_bidirectional_model_does_not_read_rows_that_were_cached_with_causal_attention(directory, locations):
    assert pin_model("model", locations).cache_version is None
    update_config(directory, is_causal=False)
    pin = pin_model("model", locations)
    caches = (
        ActivationEncoder(version, ActivationSettings(), locations)._caches[2, "mean"]
        for version in (pin, pin.model_copy(update={"cache_version": None}))
    )
    assert len({cache.directory for cache in caches}) == 2


@pytest.mark.parametrize(
    "settings", [{"num_attention_heads": 5}, {"rms_norm_eps": "small"}, {"hidden_act": "none"}]
)
def test_invalid_config_raises_input_error(directory, settings):
    update_config(directory, **settings)
    with pytest.raises(InputError, match="cannot be loaded"):
        probeshift.activations(directory, ["a"])


def test_roberta_context_length_excludes_its_position_offset(tmp_path, locations):
    save_tiny_model(tmp_path / "model", "roberta", max_position_embeddings=20)
    encoder = ActivationEncoder(
        pin_model("model", locations), ActivationSettings(), locations, use_cache=False
    )
    assert encoder.encode_texts(["a" * 15, "a" * 16, "a" * 99]).truncated.tolist() == [False, True, True]


def test_processor_chat_template_is_used(directory):
    (directory / "chat_template.json").write_text('{"chat_template": "{{ messages }}"}')
    assert load_tokenizer(directory).chat_template == "{{ messages }}"


def test_judge_without_an_entailment_label_is_refused_before_the_freeze(directory, locations):
    with pytest.raises(InputError, match="not an entailment model"):
        validate_entailment_model(pin_model("model", locations), locations)
