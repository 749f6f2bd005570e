"""Every architecture matches transformers, or is refused with its cause."""

import pytest

from probeshift.data.locations import DataLocations
from probeshift.errors import InputError
from probeshift.models.architectures import read_architecture_table
from probeshift.models.config import ActivationSettings
from probeshift.models.pinning import pin_probed_model
from probeshift.models.preflight import validate_probed_model
from tests.models.architecture_sweep import (
    measure_classification_error,
    measure_extraction_error,
    measure_sampling_error,
    save_architecture,
)

MEASURE_BY_TASK = {
    "extraction": measure_extraction_error,
    "sampling": measure_sampling_error,
    "classification": measure_classification_error,
}
QUICK_TYPES = {"gemma3", "longformer", "mistral3"}
LONGROPE = {
    "rope_parameters": {
        "rope_type": "longrope",
        "factor": 8.0,
        "short_factor": [1.0] * 4,
        "long_factor": [5.0] * 4,
        "original_max_position_embeddings": 8,
    },
    "original_max_position_embeddings": 8,
}


def mark_slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    ("task", "model_type"),
    [
        (task, model_type) if model_type in QUICK_TYPES else mark_slow(task, model_type)
        for task in MEASURE_BY_TASK
        for model_type in read_architecture_table()[task]
    ],
)
def test_optimized_path_matches_transformers(tmp_path, task, model_type):
    assert MEASURE_BY_TASK[task](tmp_path, model_type) < 1e-4


@pytest.mark.parametrize(
    ("task", "model_type"),
    [
        ("extraction", "rwkv"),
        ("sampling", "recurrent_gemma"),
        ("classification", "xlnet"),
        mark_slow("extraction", "data2vec-text"),
        mark_slow("sampling", "rwkv"),
        mark_slow("sampling", "openai-gpt"),
        mark_slow("classification", "big_bird"),
    ],
)
def test_untested_architecture_matches_transformers_on_the_plain_path(tmp_path, task, model_type):
    assert model_type not in read_architecture_table()[task]
    assert MEASURE_BY_TASK[task](tmp_path, model_type) < 1e-4


@pytest.mark.parametrize(
    ("task", "model_type", "settings"),
    [
        *((task, "llama", LONGROPE) for task in MEASURE_BY_TASK),
        *(mark_slow(task, "phi3", LONGROPE) for task in MEASURE_BY_TASK),
        ("extraction", "qwen2", {"is_causal": False}),
        ("classification", "llama", {"is_causal": False}),
        mark_slow("extraction", "gemma3_text", {"use_bidirectional_attention": True}),
        mark_slow("classification", "gemma", {"use_bidirectional_attention": True}),
        mark_slow(
            "extraction", "gpt2", {"scale_attn_by_inverse_layer_idx": True, "reorder_and_upcast_attn": True}
        ),
        mark_slow(
            "extraction", "qwen2", {"use_sliding_window": True, "sliding_window": 3, "max_window_layers": 1}
        ),
        mark_slow("extraction", "falcon", {"alibi": True}),
        mark_slow("sampling", "falcon", {"alibi": True}),
        mark_slow("sampling", "llama4_text", {"attention_chunk_size": 4}),
    ],
)
def test_config_variant_matches_transformers(tmp_path, task, model_type, settings):
    assert MEASURE_BY_TASK[task](tmp_path, model_type, **settings) < 1e-4


@pytest.mark.parametrize(
    ("model_type", "cause"),
    [
        ("albert", "share one block"),
        ("big_bird", "switches its attention type"),
        ("xlnet", "position before the batch"),
        ("bart", "encoder-decoder"),
        ("gemma3n_text", "cannot be probed"),
    ],
)
def test_unsupported_architecture_is_refused_before_the_freeze(tmp_path, model_type, cause):
    save_architecture(tmp_path / "model", model_type)
    locations = DataLocations(tmp_path)
    with pytest.raises(InputError, match=cause):
        validate_probed_model(pin_probed_model("model", locations), ActivationSettings(), [], locations)


def test_bidirectional_model_is_refused_as_a_policy(tmp_path):
    with pytest.raises(InputError, match="bidirectional"):
        measure_sampling_error(tmp_path, "llama", is_causal=False)
