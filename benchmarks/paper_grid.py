"""The `paper` preset's benchmark grid on a GPU: `python -m benchmarks.paper_grid --device cuda`.

The models have the real dimensions and random weights, so nothing is downloaded. For each model, a subset of
the concepts is timed with an empty cache and extrapolated by row count to all 24. The first model also
computes one concept on the CPU. The exit code is 1 if those cells differ by more than the plan's tolerance.
"""

import argparse
import sys
import tempfile
from functools import cache
from pathlib import Path

import torch
from tokenizers import ByteLevelBPETokenizer
from transformers import AutoConfig, AutoModel, PreTrainedTokenizerFast

from benchmarks.texts import load_builtin_concepts
from benchmarks.timing import measure_time
from probeshift.errors import InputError
from probeshift.experiments.probe_stability.experiment import ProbeStabilityExperiment
from probeshift.experiments.probe_stability.grid import list_probe_units
from probeshift.models.devices import select_device
from probeshift.plan.diff import FieldChange
from probeshift.plan.pinned_data import read_pinned_data
from probeshift.runner.executor import build_run_context
from probeshift.study.draft import DraftOptions, write_new_draft
from probeshift.study.project import Project
from probeshift.study.reproduce import diff_rows
from probeshift.study.resolve import resolve_draft

VOCABULARY_SIZE = 12_000  # gives 16.7 tokens per built-in text; Pythia's and GPT-2's tokenizers give 16.5
# Architecture, blocks, width, heads and feed-forward width.
MODEL_DIMENSIONS = {
    "pythia-70m": ("gpt_neox", 6, 512, 8, 2048),
    "pythia-160m": ("gpt_neox", 12, 768, 12, 3072),
    "pythia-410m": ("gpt_neox", 24, 1024, 16, 4096),
    "pythia-1b": ("gpt_neox", 16, 2048, 8, 8192),
    "pythia-1.4b": ("gpt_neox", 24, 2048, 16, 8192),
    "pythia-2.8b": ("gpt_neox", 32, 2560, 32, 10240),
    "gpt2": ("gpt2", 12, 768, 12, 3072),
    "gpt2-medium": ("gpt2", 24, 1024, 16, 4096),
    "qwen2.5-0.5b": ("qwen2", 24, 896, 14, 4864),
}


@cache
def train_tokenizer() -> PreTrainedTokenizerFast:
    texts = (row.text for concept in load_builtin_concepts() for row in concept.rows)
    backend = ByteLevelBPETokenizer()
    backend.train_from_iterator(texts, VOCABULARY_SIZE, show_progress=False, special_tokens=["<s>"])
    return PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<s>")


def save_random_model(name: str, model_directory: Path) -> None:
    """Save a randomly initialized model with the dimensions of `name` to `model_directory`."""
    model_type, block_count, width, head_count, intermediate_size = MODEL_DIMENSIONS[name]
    tokenizer = train_tokenizer()
    dimensions = {"num_hidden_layers": block_count, "hidden_size": width, "num_attention_heads": head_count}
    dimensions |= {
        "intermediate_size": intermediate_size,
        "vocab_size": len(tokenizer),
        "bos_token_id": 0,
        "eos_token_id": 0,
    }
    torch.manual_seed(0)
    config = AutoConfig.for_model(
        model_type, **dimensions, **({"num_key_value_heads": 2} if model_type == "qwen2" else {})
    )
    AutoModel.from_config(config, dtype=torch.bfloat16).save_pretrained(model_directory)
    tokenizer.save_pretrained(model_directory)


def time_model(
    name: str, concept_count: int, device: str, compare_with_cpu: bool
) -> tuple[float, list[FieldChange]]:
    with tempfile.TemporaryDirectory() as directory:
        study = Project.create(Path(directory)).create_study("paper")
        save_random_model(name, study.root / name)
        model = str(study.root / name)
        unused_judge = {"hypotheses.h5.judge": model}
        draft = write_new_draft(
            study, DraftOptions("paper", "benchmark", models=[model], settings=unused_judge)
        )
        plan = resolve_draft(study, draft).plan
        data = read_pinned_data(plan, study.locations)
        units = list_probe_units(plan)
        experiment = ProbeStabilityExperiment(plan)
        context = build_run_context(data, study.locations, device, study.root / "cache")
        first_unit_seconds, rows = measure_time(lambda: experiment.measure_probe_unit(units[0], context))
        sampled_units = units[1 :: len(units) // concept_count][:concept_count]
        sample_seconds, _ = measure_time(
            lambda: [experiment.measure_probe_unit(unit, context) for unit in sampled_units]
        )
        estimated_seconds = first_unit_seconds + sample_seconds * sum(
            unit.concept.rows for unit in units[1:]
        ) / sum(unit.concept.rows for unit in sampled_units)
        print(
            f"{name}: {sample_seconds:.1f} s for {len(sampled_units)} concepts, "
            f"so {estimated_seconds:.0f} s for all, loading included"
        )
        if not compare_with_cpu:
            return estimated_seconds, []
        cpu_context = build_run_context(data, study.locations, "cpu", study.root / "cpu-cache")
        cpu_rows = ProbeStabilityExperiment(plan).measure_probe_unit(units[0], cpu_context)
        differences = diff_rows(cpu_rows, rows, plan.tolerance)
        print(
            f"{name}: {len(differences)} values differ from the CPU's by over {plan.tolerance:g}",
            *differences,
        )
        return estimated_seconds, differences


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--concepts", type=int, default=4, choices=range(1, 24), metavar="1..23")
    parser.add_argument("--models", nargs="+", default=list(MODEL_DIMENSIONS), choices=MODEL_DIMENSIONS)
    options = parser.parse_args()
    try:
        select_device(options.device)
    except InputError as error:
        parser.error(str(error))
    timings = [
        time_model(name, options.concepts, options.device, name == options.models[0])
        for name in options.models
    ]
    total_seconds = sum(seconds for seconds, _ in timings)
    print(f"{len(timings)} of {len(MODEL_DIMENSIONS)} models: {total_seconds:.0f} s")
    sys.exit(any(differences for _, differences in timings))
