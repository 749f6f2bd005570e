import json
import os
import random
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from typer.testing import CliRunner

from probeshift.cli.app import app
from probeshift.data.locations import DataLocations
from probeshift.errors import InputError
from probeshift.models import activations
from probeshift.models.cache import ActivationCache, ActivationCacheKey, EncodedTexts, compute_row_key
from probeshift.models.checkpoints import run_with_checkpoint
from probeshift.models.config import ActivationSettings
from probeshift.models.pinning import pin_model
from tests.models.tiny_models import generate_shared_prefix_texts, save_tiny_model

TEXTS = generate_shared_prefix_texts(200)
CACHE_KEY = ActivationCacheKey("revision", 1, "mean", "float32", 8)


@pytest.fixture
def model(tmp_path, monkeypatch):
    monkeypatch.setenv("PROBESHIFT_CACHE", str(tmp_path / "cache"))
    return pin_model(str(save_tiny_model(tmp_path / "model", "gpt2")), DataLocations(tmp_path))


@pytest.fixture
def build_encoder(tmp_path, model):
    def create_encoder(settings=None, pin=model, **options):
        return activations.ActivationEncoder(
            pin, ActivationSettings(**settings or {}), DataLocations(tmp_path), **options
        )

    return create_encoder


def allocate_rows(count):
    return EncodedTexts(np.zeros((count, 4), np.float32), np.zeros(count, bool))


def build_numbered_rows(numbers):
    values = np.outer(numbers, [1, 2, 3, 4]).astype(np.float32)
    return [compute_row_key(str(number)) for number in numbers], EncodedTexts(
        values, np.array(numbers) % 2 == 0
    )


def test_cache_hit_needs_no_model_or_torch(tmp_path, model, build_encoder):
    uncached = build_encoder().encode_texts(["abc", "b"]).values
    shutil.rmtree(tmp_path / "model")
    script = f"""
import sys
from probeshift.models.activations import ActivationSettings, ActivationEncoder, DataLocations, ModelPin, Path
encoder = ActivationEncoder(ModelPin(**{model.model_dump()}), ActivationSettings(), DataLocations(Path()))
print(encoder.encode_texts(["b"]).values.tolist())
assert not {{"torch", "transformers"}} & set(sys.modules)
"""
    stdout = subprocess.run([sys.executable, "-c", script], capture_output=True, check=True).stdout
    assert json.loads(stdout) == uncached[1:].tolist()


def test_cache_key_covers_settings_and_revision(tmp_path, model, build_encoder):
    build_encoder().encode_texts(["abc"])
    shutil.rmtree(tmp_path / "model")
    changes = [{"depth": 1.0}, {"pooling": "last"}, {"dtype": "bfloat16"}, {"max_tokens": 9}]
    other_weights = build_encoder(pin=model.model_copy(update={"revision": "sha256:other"}))
    for changed_encoder in [*map(build_encoder, changes), other_weights]:
        with pytest.raises(InputError, match="no model directory"):
            changed_encoder.encode_texts(["abc"])


def test_interrupted_encoding_resumes_with_identical_values(build_encoder, monkeypatch):
    monkeypatch.setattr(activations, "_ROWS_PER_FILE", 10)

    def raise_interrupt(completed, total):
        if completed:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        build_encoder().encode_texts(TEXTS, raise_interrupt)
    progress = []
    resumed = build_encoder().encode_texts(TEXTS, lambda completed, total: progress.append(completed))
    assert 0 < progress[0] < progress[-1] == len(TEXTS)
    np.testing.assert_array_equal(resumed.values, build_encoder(use_cache=False).encode_texts(TEXTS).values)


def test_corrupt_file_never_returns_wrong_values(tmp_path):
    keys, rows = build_numbered_rows([1, 2, 3])
    cache = ActivationCache(tmp_path, "model", CACHE_KEY)
    cache.write_rows(keys, rows)
    [path] = cache.directory.glob("*.safetensors")
    original, rng = path.read_bytes(), random.Random(0)
    flipped = [
        original[:offset] + bytes([original[offset] ^ 1 << rng.randrange(8)]) + original[offset + 1 :]
        for offset in range(len(original))
    ]
    for corrupted in [*flipped, b"", original[:-1], original[:20], bytes(len(original))]:
        path.write_bytes(corrupted)
        actual = allocate_rows(3)
        hit_indices = sorted(
            {0, 1, 2} - set(ActivationCache(tmp_path, "model", CACHE_KEY).read_rows(keys, actual))
        )
        np.testing.assert_array_equal(actual.values[hit_indices], rows.values[hit_indices])
        np.testing.assert_array_equal(actual.truncated[hit_indices], rows.truncated[hit_indices])


def test_corrupt_file_is_recomputed_and_replaced(tmp_path, build_encoder):
    first = build_encoder().encode_texts(TEXTS[:9]).values
    [path] = (tmp_path / "cache").rglob("*.safetensors")
    original = path.read_bytes()
    path.write_bytes(original[:-600] + bytes(600))
    np.testing.assert_array_equal(build_encoder().encode_texts(TEXTS[:9]).values, first)
    assert path.read_bytes() == original


def test_concurrent_writers_lose_no_rows(tmp_path):
    def read_and_write(worker_index):
        cache = ActivationCache(tmp_path, "model", CACHE_KEY)
        for start in range(0, 40, 4):
            keys, rows = build_numbered_rows(range(start, start + 4 + worker_index % 2))
            actual = allocate_rows(len(keys))
            missing = cache.read_rows(keys, actual)
            np.testing.assert_array_equal(
                np.delete(actual.values, missing, 0), np.delete(rows.values, missing, 0)
            )
            cache.write_rows(keys, rows)

    with ThreadPoolExecutor(4) as executor:
        list(executor.map(read_and_write, range(4)))
    (keys, rows), actual = build_numbered_rows(range(41)), allocate_rows(41)
    assert ActivationCache(tmp_path, "model", CACHE_KEY).read_rows(keys, actual) == []
    np.testing.assert_array_equal(actual.values, rows.values)


def test_full_disk_only_disables_caching(tmp_path, build_encoder, caplog):
    resource = pytest.importorskip("resource")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    expected = build_encoder(use_cache=False).encode_texts(TEXTS).values
    resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, limits[1]))
    try:
        actual = build_encoder().encode_texts(TEXTS).values
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    np.testing.assert_array_equal(actual, expected)
    assert "not being cached" in caplog.text
    assert [path.name for path in (tmp_path / "cache").glob("*/*/*")] == ["about.json"]


def test_disabled_cache_writes_no_files(tmp_path, build_encoder):
    build_encoder(use_cache=False).encode_texts(["private"])
    assert not (tmp_path / "cache").exists()


def test_export_contains_only_requested_rows(tmp_path, build_encoder):
    rows = build_encoder().encode_texts(TEXTS[:9]).values
    build_encoder().export_activations(TEXTS[:3], tmp_path / "bundle")
    shutil.rmtree(tmp_path / "model")
    np.testing.assert_array_equal(
        build_encoder(cache_directory=tmp_path / "bundle").encode_texts(TEXTS[:3]).values, rows[:3]
    )
    with pytest.raises(InputError):
        build_encoder(cache_directory=tmp_path / "bundle").encode_texts(TEXTS[3:4])


def test_prune_deletes_only_unused_cache_files(tmp_path, build_encoder):
    def run_cache_command(*arguments):
        return json.loads(CliRunner().invoke(app, ["cache", *arguments, "--json"]).stdout)["entries"]

    for pooling in ("mean", "last"):
        build_encoder({"pooling": pooling}).encode_texts(["abc"])
    for path in (tmp_path / "cache").glob("*/*/*"):
        os.utime(path, (0, 0))
    build_encoder().encode_texts(["abc"])
    unrelated_file = tmp_path / "cache" / "checkpoints" / "unrelated.json"
    unrelated_file.parent.mkdir()
    unrelated_file.write_text("{}")
    assert len(run_cache_command()) == 2
    assert run_cache_command("prune", "--model", "another") == []
    assert ["last" in entry["holds"] for entry in run_cache_command("prune")] == [True]
    assert len(run_cache_command("prune", "--unused-days", "0")) == 1
    assert [path for path in (tmp_path / "cache").rglob("*") if path.is_file()] == [unrelated_file]


def test_corrupt_checkpoint_is_recomputed(tmp_path):
    result = [[0.25, False], ["text", True]]
    run_with_checkpoint(["job"], lambda: result, tmp_path)
    assert run_with_checkpoint(["job"], pytest.fail, tmp_path) == result
    [path] = tmp_path.rglob("*.json")
    original = path.read_bytes()
    flipped = [
        original[:offset] + bytes([original[offset] ^ 1]) + original[offset + 1 :]
        for offset in range(len(original))
    ]
    for corrupted in [*flipped, b"", b"{}", b"null", original[:-1]]:
        path.write_bytes(corrupted)
        assert run_with_checkpoint(["job"], lambda: result, tmp_path) == result


def test_unwritable_checkpoint_logs_one_warning(tmp_path, caplog):
    (tmp_path / "cache").write_text("not a directory")
    assert [run_with_checkpoint([job], lambda: 7, tmp_path / "cache") for job in "ab"] == [7, 7]
    assert caplog.text.count("not being cached") == 1
