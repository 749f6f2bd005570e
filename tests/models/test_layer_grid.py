import shutil

import numpy as np
import pytest
from pydantic import ValidationError

import probeshift
from probeshift.data.locations import DataLocations
from probeshift.errors import InputError
from probeshift.models import extraction
from probeshift.models.activations import ActivationEncoder
from probeshift.models.config import ActivationSettings
from probeshift.models.pinning import pin_model
from tests.models.test_activations import assert_rows_close, build_encoder, compute_reference_states
from tests.models.tiny_models import generate_shared_prefix_texts, save_tiny_model

TEXTS = generate_shared_prefix_texts(6)


@pytest.fixture
def directory(tmp_path, monkeypatch):
    monkeypatch.setenv("PROBESHIFT_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(extraction, "_shared_extractors", {})
    return save_tiny_model(tmp_path / "model", "gpt2")


@pytest.mark.parametrize("model_type", ["llama", "bloom"])
def test_one_forward_pass_equals_scalar_settings(tmp_path, model_type):
    directory = save_tiny_model(tmp_path, model_type)
    encoder = build_encoder(directory, tmp_path, layers=[3, 1], pooling=["mean", "last"])
    forward_calls = []
    encoder._extractor._model.register_forward_pre_hook(lambda *_: forward_calls.append(1))
    grid = encoder.encode_grid(["abc", "abd", "abc"])
    assert list(grid) == [(1, "mean"), (1, "last"), (3, "mean"), (3, "last")] and len(forward_calls) == 1
    for (layer, pooling), rows in grid.items():
        scalar_encoder = build_encoder(directory, tmp_path, depth=layer / 4, pooling=pooling)
        np.testing.assert_array_equal(rows.values, scalar_encoder.encode_texts(["abc", "abd", "abc"]).values)


def test_grid_fills_and_reuses_the_scalar_cache_entries(tmp_path, directory):
    locations = DataLocations(tmp_path)
    pin = pin_model(str(directory), locations)
    ActivationEncoder(pin, ActivationSettings(), locations).encode_texts(TEXTS[:3])
    settings = ActivationSettings(depth=[0.25, 0.5], pooling=["mean", "last"])
    grid = ActivationEncoder(pin, settings, locations).encode_grid(TEXTS)
    states = compute_reference_states(directory, TEXTS, layer=2)
    assert_rows_close(grid[2, "mean"].values, [rows.mean(0) for rows in states])
    shutil.rmtree(directory)
    for (layer, pooling), rows in grid.items():
        cached = ActivationEncoder(pin, ActivationSettings(depth=layer / 4, pooling=pooling), locations)
        np.testing.assert_array_equal(cached.encode_texts(TEXTS).values, rows.values)


def test_activations_adds_an_axis_per_list_and_keeps_its_order(directory):
    values = probeshift.activations(directory, TEXTS, depth=np.array([0.75, 0.25, 0.3]))
    assert values.shape == (3, 6, 32)
    for rows, layer in zip(values, [3, 1, 1], strict=True):
        assert_rows_close(
            rows, [states.mean(0) for states in compute_reference_states(directory, TEXTS, layer)]
        )
    both = probeshift.activations(directory, TEXTS, layers=(3, 1), pooling=["last", "mean"])
    np.testing.assert_array_equal(both[:, 1], values[:2])
    np.testing.assert_array_equal(probeshift.activations(directory, TEXTS, layers=3), values[0])
    assert probeshift.activations(directory, [], layers=range(1, 3)).shape == (2, 0, 32)
    for options, message in [
        ({"layers": [5]}, "has 4 blocks"),
        ({"layers": 0}, "layers cannot be 0"),
        ({"layers": 1, "depth": 1}, "both set"),
        ({"depth": []}, "empty list"),
        ({"depth": [0.5, 2]}, "depth cannot be 2"),
        ({"pooling": ["mean", "mean"]}, "more than once"),
    ]:
        with pytest.raises(InputError, match=message):
            probeshift.activations(directory, TEXTS, **options)


def test_repeated_calls_reuse_the_loaded_model(directory, monkeypatch):
    loads, load_model = [], extraction.load_model
    monkeypatch.setattr(
        extraction, "load_model", lambda *args, **kwargs: loads.append(1) or load_model(*args, **kwargs)
    )
    for text, layer, load_count in [("a", 2, 1), ("b", 2, 1), ("c", 1, 1), ("a", 3, 2), ("a", 4, 2)]:
        probeshift.activations(directory, [text], layers=layer)
        assert len(loads) == load_count


@pytest.mark.parametrize(
    "settings", [{"depth": 2}, {"depth": "0.5"}, {"pooling": "max"}, {"depth": float("nan")}]
)
def test_invalid_scalar_gives_one_error_under_its_key(settings):
    with pytest.raises(ValidationError) as error:
        ActivationSettings(**settings)
    assert [detail["loc"] for detail in error.value.errors()] == [tuple(settings)]
