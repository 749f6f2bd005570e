"""Activation extraction against a transformers loop, TransformerLens and raw matrix multiplication."""

import importlib.util
import random
import sys
from collections.abc import Callable, Iterator
from functools import partial
from itertools import count, islice
from pathlib import Path

import numpy as np
import torch
from transformers import AutoModel, AutoTokenizer
lazy from transformer_lens.model_bridge import TransformerBridge

from benchmarks.texts import load_builtin_concepts, load_natural_concepts
from benchmarks.threads import limit_threads
from benchmarks.timing import SpeedComparison, measure_interleaved, measure_time
from probeshift.data.concept import Concept
from probeshift.data.locations import DataLocations
from probeshift.experiments.probe_stability.work_unit import list_required_texts, measure_concept
from probeshift.linalg.onednn import apply_linear, is_onednn_supported, pack_weight
from probeshift.models.activations import ActivationEncoder
from probeshift.models.config import ActivationSettings
from probeshift.models.devices import get_fastest_dtype
from probeshift.models.pinning import pin_model, resolve_model_directory
from probeshift.plan.schema import Draft

MODELS = {"EleutherAI/pythia-70m": "pythia-70m", "openai-community/gpt2": "gpt2"}
BASELINE_BATCH_SIZE = 32
WARM_UP_TEXT_COUNT = 64
MATMUL_ROW_COUNT = 1024
LOCATIONS = DataLocations(Path.cwd())
ForwardFunction = Callable[[torch.Tensor, torch.Tensor], torch.Tensor]


@torch.inference_mode()
def encode_with_baseline(
    forward: ForwardFunction, tokenizer, texts: list[str], sort_by_length: bool = False
) -> np.ndarray:
    """Return the mean-pooled activations of `texts`, [texts, width], in fixed-size padded batches."""
    rows = [[tokenizer.bos_token_id, *ids] for ids in tokenizer(texts, add_special_tokens=False)["input_ids"]]
    order = sorted(range(len(rows)), key=lambda row: len(rows[row]) if sort_by_length else row)
    pooled = []
    for start in range(0, len(order), BASELINE_BATCH_SIZE):
        batch = tokenizer.pad(
            {"input_ids": [rows[row] for row in order[start : start + BASELINE_BATCH_SIZE]]}
        )
        tokens, mask = torch.tensor(batch["input_ids"]), torch.tensor(batch["attention_mask"])
        weights = mask[:, 1:, None]
        pooled.append((forward(tokens, mask)[:, 1:] * weights).sum(1) / weights.sum(1))
    return torch.cat(pooled).numpy()[np.argsort(order)]


def build_transformers_forward(model_directory: Path, layer_index: int) -> ForwardFunction:
    """Build a forward function that omits the language-model head."""
    model = AutoModel.from_pretrained(model_directory, dtype=torch.float32)
    run_model = partial(model, output_hidden_states=True, use_cache=False)
    return lambda tokens, mask: run_model(input_ids=tokens, attention_mask=mask).hidden_states[layer_index]


def build_transformer_lens_forward(name: str, layer_index: int) -> ForwardFunction:
    """Build a TransformerLens forward function that stops at `layer_index`."""
    model = TransformerBridge.boot_transformers(name, device="cpu", dtype=torch.float32)
    return lambda tokens, mask: model(tokens, attention_mask=mask, stop_at_layer=layer_index)


def build_matmul_kernels(width: int, dtype: torch.dtype) -> list[Callable[[], torch.Tensor]]:
    """Return a block's widest matrix product on each backend. The first is torch's default."""
    inputs, weight = (
        torch.randn(MATMUL_ROW_COUNT, width, dtype=dtype),
        torch.randn(4 * width, width, dtype=dtype),
    )
    kernels = [partial(torch.nn.functional.linear, inputs, weight)]
    if is_onednn_supported(dtype):
        packed = pack_weight(weight, len(inputs))
        kernels.append(partial(apply_linear, inputs, packed))
    return kernels


def measure_matmul_seconds(width: int, dtype: torch.dtype) -> list[float]:
    """Return each backend's seconds per token and block, whose 12 d^2 weights make three products."""
    return [
        3 * measure_time(kernel, repeats=20)[0] / MATMUL_ROW_COUNT
        for kernel in build_matmul_kernels(width, dtype)
    ]


def compute_max_relative_error(actual: np.ndarray, expected: np.ndarray) -> float:
    """Return the maximum relative L2 error over the rows of two [texts, width] arrays."""
    return float((np.linalg.norm(actual - expected, axis=1) / np.linalg.norm(expected, axis=1)).max())


def build_encoder(name: str, dtype: str) -> ActivationEncoder:
    """Build an uncached CPU encoder for the model `name` in `dtype`."""
    return ActivationEncoder(
        pin_model(name, LOCATIONS), ActivationSettings(dtype=dtype), LOCATIONS, device="cpu", use_cache=False
    )


def compare_with_baselines(name: str, label: str, texts: list[str]) -> Iterator[SpeedComparison]:
    """Time each implementation's first pass over `texts`, after a warm-up."""
    encoder = build_encoder(name, "float32")
    model_directory = resolve_model_directory(encoder.pin, LOCATIONS)
    tokenizer = AutoTokenizer.from_pretrained(model_directory, padding_side="right")
    tokenizer.pad_token = tokenizer.eos_token
    encoder.encode_texts(texts[:WARM_UP_TEXT_COUNT])
    seconds, values = measure_time(lambda: encoder.encode_texts(texts).values)
    baselines = {"baseline loop": partial(build_transformers_forward, model_directory, encoder.layers[-1])}
    if importlib.util.find_spec("transformer_lens"):
        baselines["TransformerLens"] = partial(build_transformer_lens_forward, name, encoder.layers[-1])
    else:
        print("TransformerLens is not installed, so it is skipped.", file=sys.stderr)
    for baseline_name, build_forward in baselines.items():
        encode_texts = partial(encode_with_baseline, build_forward(), tokenizer)
        encode_texts(texts[:WARM_UP_TEXT_COUNT], sort_by_length=True)
        for sort_by_length in (False, True):
            baseline_seconds, expected = measure_time(partial(encode_texts, texts, sort_by_length))
            if (error := compute_max_relative_error(values, expected)) > 1e-3:
                raise AssertionError(f"{label}: {baseline_name} differs by {error:.1e}")
            description = f"{label}: {baseline_name}{', sorted by length' if sort_by_length else ''}"
            yield SpeedComparison(description, baseline_seconds, seconds, f"within {error:.0e}")


def compare_with_matmul(name: str, label: str, samples: Iterator[list[str]]) -> Iterator[SpeedComparison]:
    """Compare the fastest pass with the matrix products of every token up to the probed block."""
    encoder, tokenizer = build_encoder(name, "float32"), AutoTokenizer.from_pretrained(name)
    for thread_count in dict.fromkeys([torch.get_num_threads(), 1]):
        matmul_seconds, timings = [], []
        with limit_threads(thread_count):
            # Use new texts for each pass, because the tokenizer and the kernels cache repeated inputs.
            for texts in islice(samples, 5):
                matmul_seconds += measure_matmul_seconds(encoder.pin.width, torch.float32)
                token_count = sum(map(len, tokenizer(texts, add_special_tokens=False)["input_ids"]))
                timings.append((measure_time(partial(encoder.encode_texts, texts))[0], token_count))
        seconds, token_count = min(timings, key=lambda timing: timing[0] / timing[1])
        ideal_seconds = token_count * encoder.layers[-1] * min(matmul_seconds)
        throughput = f"at {24 * encoder.pin.width**2 / min(matmul_seconds) / 1e9:.0f} GFLOP/s"
        yield SpeedComparison(
            f"{label}: bare matrix products, threads = {thread_count}", ideal_seconds, seconds, throughput
        )


def describe_max_changes(encoders: list[ActivationEncoder], concepts: list[Concept]) -> str:
    """Describe the maximum differences in rotation and accuracy drop between two `encoders`."""
    plan = Draft.model_validate({"benchmark": {"models": ["m"], "data": [{"path": "c"}]}})
    changes = []
    for concept in concepts:
        texts = list_required_texts(concept, plan)
        rows_by_dtype = [
            measure_concept(concept, *encoder.encode_texts(texts), "m", plan, "cpu") for encoder in encoders
        ]
        for pair in zip(*rows_by_dtype, strict=True):
            if all(row.kind == "shift" and row.status == "done" for row in pair):
                exact, rounded = (
                    [row.cosines.rotation, np.mean(row.id_accuracy) - np.mean(row.ood_accuracy)]
                    for row in pair
                )
                changes.append(np.subtract(exact, rounded))
    rotation, drop = np.abs(changes).max(0)
    return (
        f"over {len(changes)} cells rotation changes by up to {rotation:.4f} and accuracy drop by {drop:.4f}"
    )


def compare_dtypes(name: str, label: str, texts: list[str], concepts: list[Concept]) -> SpeedComparison:
    """Compare the speed and the results of bfloat16 extraction with float32."""
    encoders = [build_encoder(name, dtype) for dtype in ("float32", "bfloat16")]
    (seconds, exact), (fast_seconds, rounded) = measure_interleaved(
        *(partial(encoder.encode_texts, texts) for encoder in encoders)
    )
    float32_seconds, bfloat16_seconds = (
        measure_matmul_seconds(encoders[0].pin.width, dtype) for dtype in (torch.float32, torch.bfloat16)
    )
    agreement = (
        f"within {compute_max_relative_error(rounded.values, exact.values):.1%}; "
        f"{describe_max_changes(encoders, concepts)}; "
        f"the bare product gains {min(float32_seconds) / min(bfloat16_seconds):.1f}x, "
        f"or {float32_seconds[0] / min(bfloat16_seconds):.1f}x over torch's default"
    )
    return SpeedComparison(f"{label}: bfloat16 over float32", seconds, fast_seconds, agreement)


def compare_with_deepest_layer(name: str, label: str, texts: list[str]) -> SpeedComparison:
    """Compare six layers and two poolings with the deepest of those layers alone."""
    pin = pin_model(name, LOCATIONS)
    deepest, grid = (
        ActivationEncoder(pin, settings, LOCATIONS, device="cpu", use_cache=False)
        for settings in (
            ActivationSettings(layers=[6]),
            ActivationSettings(layers=[1, 2, 3, 4, 5, 6], pooling=["mean", "last"]),
        )
    )
    (seconds, expected), (grid_seconds, actual) = measure_interleaved(
        partial(deepest.encode_texts, texts), partial(grid.encode_grid, texts)
    )
    error = compute_max_relative_error(actual[6, "mean"].values, expected.values)
    return SpeedComparison(
        f"{label}: six layers and two poolings against one", seconds, grid_seconds, f"within {error:.0e}"
    )


def run_benchmark(large: bool) -> Iterator[SpeedComparison]:
    """Yield the comparisons for each model on 256 texts, or 2,000 if `large`."""
    texts = sorted({row.text for concept in load_natural_concepts() for row in concept.rows})
    samples = (random.Random(seed).sample(texts, 2000 if large else 256) for seed in count())
    sample = next(samples)
    concepts = random.Random(0).sample(load_builtin_concepts(), 4 if large else 1)
    for name, short_name in MODELS.items():
        label = f"Extraction, {short_name}, {len(sample)} texts"
        yield from compare_with_baselines(name, label, sample)
        yield from compare_with_matmul(name, label, samples)
        yield compare_with_deepest_layer(name, label, sample)
        if get_fastest_dtype("cpu") == "bfloat16":
            yield compare_dtypes(name, label, sample, concepts)
