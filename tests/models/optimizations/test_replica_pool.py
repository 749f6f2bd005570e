import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from transformers import AutoModel, AutoModelForSequenceClassification

from probeshift.data.locations import DataLocations
from probeshift.models.activations import ActivationEncoder
from probeshift.models.config import ActivationSettings
from probeshift.models.optimizations.replica_pool import ModelReplicaPool
from probeshift.models.pinning import pin_model
from probeshift.models.reward_models import RewardModel
from tests.models.tiny_models import generate_shared_prefix_texts, save_tiny_model

BATCHES = [[row, row + 1] for row in range(0, 16, 2)]


@pytest.fixture(autouse=True)
def two_threads():
    original_count = torch.get_num_threads()
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(original_count)


@pytest.fixture
def replica_pool(tmp_path):
    return ModelReplicaPool(AutoModel.from_pretrained(save_tiny_model(tmp_path, "gpt2")))


def get_default_thread_count():
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(torch.get_num_threads).result()


@pytest.mark.parametrize(
    ("input_batches", "concurrent_count"),
    [(BATCHES, 8), (BATCHES[:7], 6), ([*BATCHES[:7], [14]], 6)],
    ids=["even", "odd", "short"],
)
def test_replicas_share_weights_and_run_concurrently(replica_pool, input_batches, concurrent_count):
    barrier = threading.Barrier(2, timeout=30)

    def process_batch(model, batch):
        if batch in input_batches[:concurrent_count]:
            barrier.wait()
        return id(model), model.wte.weight.data_ptr(), torch.get_num_threads()

    batches, results = zip(*replica_pool.run_batches(process_batch, input_batches), strict=True)
    models, weights, thread_counts = zip(*results, strict=True)
    assert list(batches) == input_batches and thread_counts == (1,) * concurrent_count + (2,) * (
        len(input_batches) - concurrent_count
    )
    assert len(set(models)) == 2 and len(set(weights)) == 1
    assert get_default_thread_count() == torch.get_num_threads() == 2


def test_exception_propagates_and_stops_worker_threads(replica_pool):
    def process_batch(model, batch):
        if batch == BATCHES[1]:
            raise KeyError
        return batch

    initial_threads = set(threading.enumerate())
    with pytest.raises(KeyError):
        list(replica_pool.run_batches(process_batch, BATCHES))
    assert set(threading.enumerate()) <= initial_threads and get_default_thread_count() == 2


@pytest.fixture
def forced_thread_switches():
    """Yield the GIL before every module, so that any state shared by replicas is overwritten."""
    with torch.nn.modules.module.register_module_forward_pre_hook(lambda *_: time.sleep(1e-4)):
        yield


def run_concurrently_and_serially(compute):
    concurrent_result = compute()
    torch.set_num_threads(1)
    return concurrent_result, compute()


@pytest.mark.usefixtures("forced_thread_switches")
@pytest.mark.parametrize("model_type", ["gpt_neox", "gpt2", "deberta-v2"])
def test_concurrent_activations_match_serial(tmp_path, model_type):
    pin = pin_model(str(save_tiny_model(tmp_path, model_type)), DataLocations(tmp_path))
    encoder = ActivationEncoder(pin, ActivationSettings(), DataLocations(tmp_path), use_cache=False)
    results = run_concurrently_and_serially(
        lambda: encoder.encode_texts(generate_shared_prefix_texts(1200)).values
    )
    np.testing.assert_allclose(*results, atol=1e-5)


@pytest.mark.usefixtures("forced_thread_switches")
@pytest.mark.parametrize("model_type", ["gpt_neox", "gemma2", "roberta", "deberta-v2"])
def test_concurrent_scores_match_serial(tmp_path, model_type):
    save_tiny_model(tmp_path, model_type, auto_class=AutoModelForSequenceClassification, num_labels=1)
    pin, texts = (
        pin_model(str(tmp_path), DataLocations(tmp_path)),
        [text[:50] for text in generate_shared_prefix_texts(300)],
    )
    model = RewardModel(pin, DataLocations(tmp_path), dtype="float32", device="cpu")
    pairs = list(zip(texts, reversed(texts), strict=True))
    results = run_concurrently_and_serially(lambda: [score.value for score in model.score_replies(pairs)])
    np.testing.assert_allclose(*results, atol=1e-5)
