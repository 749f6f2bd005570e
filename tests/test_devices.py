"""Tensors are on the device that an accelerator requires, and accelerator code paths match the CPU's results."""

import string

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification

from probeshift.data.locations import DataLocations
from probeshift.experiments.probe_stability.work_unit import export_fit_arrays, measure_concept
from probeshift.models.activations import ActivationEncoder
from probeshift.models.config import ActivationSettings
from probeshift.models.entailment import EntailmentModel
from probeshift.models.generation import TextSampler
from probeshift.models.pinning import pin_model
from probeshift.models.reward_models import RewardModel
from probeshift.plan.diff import diff_documents
from tests.accelerator import simulate_accelerator
from tests.experiments.probe_stability.synthetic import SyntheticConcept, build_draft
from tests.models.tiny_models import generate_shared_prefix_texts, save_tiny_model

TEXTS = [text[:30] for text in generate_shared_prefix_texts(40)]
PAIRS = list(zip(TEXTS[:20], TEXTS[20:], strict=True))
parametrize_devices = pytest.mark.parametrize("device", ["cuda:0", "mps"])


def save_and_pin_model(directory, architecture, **options):
    return pin_model(
        str(save_tiny_model(directory, architecture, **options)), DataLocations(directory)
    ), DataLocations(directory)


def run_on_accelerator_and_cpu(device, compute_on_device):
    with simulate_accelerator(device):
        actual = compute_on_device(None)
    return actual, compute_on_device("cpu")


def test_fake_accelerator_rejects_invalid_operations():
    with simulate_accelerator("mps"):
        tensor = torch.ones(3, device="mps")
        assert (tensor + torch.tensor(1.0))[torch.tensor([0])].cpu().numpy() == [2]
        for invalid_operation in (tensor[1:].numpy, tensor.double, lambda: tensor + torch.ones(3)):
            with pytest.raises((TypeError, RuntimeError)):
                invalid_operation()


@parametrize_devices
@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-4), ("bfloat16", 0.15)])
@pytest.mark.parametrize("architecture", ["gpt_neox", "gpt2", "qwen2", "bert"])
def test_activations_match_cpu(tmp_path, device, architecture, dtype, tolerance):
    pin, locations = save_and_pin_model(tmp_path, architecture)

    def compute_on_device(device_name):
        encoder = ActivationEncoder(
            pin, ActivationSettings(dtype=dtype), locations, device=device_name, use_cache=False
        )
        return encoder.encode_texts(TEXTS).values

    np.testing.assert_allclose(*run_on_accelerator_and_cpu(device, compute_on_device), atol=tolerance)


@parametrize_devices
@pytest.mark.parametrize("architecture", ["gpt_neox", "gemma2", "deberta-v2"])
def test_scores_and_entailment_match_cpu(tmp_path, device, architecture):
    labels = {0: "other", 1: "entailment"}
    model = save_and_pin_model(
        tmp_path, architecture, auto_class=AutoModelForSequenceClassification, id2label=labels
    )

    def compute_on_device(device_name):
        scores = RewardModel(*model, dtype="float32", device=device_name, label="entailment").score_replies(
            PAIRS
        )
        return [score.value for score in scores] + EntailmentModel(
            *model, device=device_name
        ).predict_mutual_entailment(PAIRS)

    np.testing.assert_allclose(*run_on_accelerator_and_cpu(device, compute_on_device), atol=1e-4)


@parametrize_devices
def test_sampling_matches_cpu(tmp_path, device):
    model = save_and_pin_model(tmp_path, "llama", auto_class=AutoModelForCausalLM)

    def compute_on_device(device_name):
        sampler = TextSampler(*model, dtype="float32", device=device_name)
        replies = sampler.generate_replies(TEXTS[:3], 4, seeds=range(3), max_new_tokens=6)
        return replies, sampler.compute_option_probabilities(TEXTS[:3], string.ascii_letters)

    (replies, probabilities), (expected, expected_probabilities) = run_on_accelerator_and_cpu(
        device, compute_on_device
    )
    assert replies == expected
    np.testing.assert_allclose(probabilities, expected_probabilities, atol=1e-4)


def build_measurement_arguments(class_count, width):
    synthetic_concept = SyntheticConcept(
        width=width, class_count=class_count, shifts={"paraphrase": 0.3, "domain": 0.1}
    )
    plan = build_draft(["logistic", "mass_mean", "mlp"], seeds=1, probes={"mlp_steps": 5})
    texts, values = synthetic_concept.generate_activations(plan)
    return synthetic_concept.concept, values, np.zeros(len(texts), bool), "m", plan


def dump_rows(rows):
    return [row.model_dump(mode="json") for row in rows]


@pytest.mark.parametrize(("class_count", "width"), [(2, 200), (3, 12)])
def test_gpu_cells_match_cpu_within_tolerance(class_count, width):
    arguments = build_measurement_arguments(class_count, width)
    with simulate_accelerator("cuda:0"):
        actual, fits = measure_concept(*arguments, "cuda:0"), export_fit_arrays(*arguments, "cuda:0")
    assert not list(diff_documents(dump_rows(actual), dump_rows(measure_concept(*arguments, "cpu")), 1e-3))
    assert fits.keys() == export_fit_arrays(*arguments, "cpu").keys()


def test_mps_analysis_falls_back_to_cpu():
    arguments = build_measurement_arguments(2, 12)
    with simulate_accelerator("mps"):
        actual = measure_concept(*arguments, torch.ones(1, device="mps").device, with_replicates=True)
    assert actual == measure_concept(*arguments, "cpu", with_replicates=True)
