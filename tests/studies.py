"""A tiny but real study: random small models, generated data and a real git repository."""

import contextlib
import io
import json
import random
import subprocess
from dataclasses import dataclass

import pytest
lazy from transformers import AutoModelForSequenceClassification

from probeshift.cli.app import main
lazy from tests.models.tiny_models import save_tiny_model

CONCEPT_COUNT = 10
DRAFT_SETTINGS = {
    "hypotheses.bootstrap_draws": 200,
    "hypotheses.h5.judge": "judge",
    "hypotheses.h5.sample": 12,
    "hypotheses.h5.ratings": 4,
    "benchmark.seeds": 2,
    "benchmark.estimators": ["logistic", "mass_mean"],
    "benchmark.activations.dtype": "float32",
    "benchmark.protocol.rotation_splits": 3,
    "benchmark.predictors.raptor_fits": 4,
    "benchmark.predictors.sip_halves": 3,
    "alignment.n": [1, 4, 16],
    "alignment.deploy_seeds": 3,
    "alignment.sigma_sweep": [0.25],
    "alignment.beta_sweep": [0.05],
    "privacy.epsilon": 20.0,
}
NEW_STUDY_ARGUMENTS = ["new", "tiny", "--concepts", "concepts", "--model", "model", "--pool", "pool.jsonl"]
NEW_STUDY_ARGUMENTS += [f"--set={key}={json.dumps(value)}" for key, value in DRAFT_SETTINGS.items()]


@dataclass
class CommandResult:
    exit_code: int
    stdout: str
    stderr: str

    @property
    def json(self):
        return json.loads(self.stdout)


def run_cli(directory, *arguments, expected_exit_code=0):
    """Run a command in this process and assert its exit code, unless `expected_exit_code` is None."""
    stdout, stderr = io.StringIO(), io.StringIO()
    with (
        contextlib.chdir(directory),
        contextlib.redirect_stdout(stdout),
        contextlib.redirect_stderr(stderr),
        pytest.raises(SystemExit) as exit_info,
    ):
        main([str(argument) for argument in arguments])
    result = CommandResult(int(exit_info.value.code or 0), stdout.getvalue(), stderr.getvalue())
    assert expected_exit_code in (None, result.exit_code), (
        f"exit {result.exit_code}\n{result.stdout}\n{result.stderr}"
    )
    return result


def run_git(directory, *arguments):
    return subprocess.run(
        ["git", *arguments], cwd=directory, check=True, capture_output=True, text=True
    ).stdout.strip()


def commit_all(directory, message="Change"):
    run_git(directory, "add", "--all")
    run_git(directory, "commit", "--quiet", "--message", message)


def write_jsonl(path, rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))


def build_concept_rows(index, item_count=60):
    """The class determines one letter's frequency. A shift removes more of that cue at a higher `index`."""
    rng = random.Random(index)

    def generate_text(cue, strength, length):
        return "".join(
            cue if rng.random() < strength else rng.choice("cdefghij ") for _ in range(length)
        ).strip()

    for item in range(item_count):
        label, cue = [("left", "a"), ("right", "b")][item % 2]
        shifted_cue = cue if rng.random() > index / 15 else cue.upper()
        for shift, row_text in {
            "none": generate_text(cue, 0.45 - index / 60, 24),
            "paraphrase": generate_text(shifted_cue, 0.4, 24),
            "length": generate_text(cue, 0.25, 44),
        }.items():
            yield {"item": f"i{item}", "shift": shift, "label": label, "text": row_text}


def build_pool_rows(prompt_count=70, candidate_count=8):
    rng = random.Random(0)
    for prompt in range(prompt_count):
        correct = [rng.random() < 0.3 for _ in range(candidate_count)]
        scores = [
            {"good": rng.gauss(2 * is_correct, 1), "bad": rng.gauss(-is_correct, 1)} for is_correct in correct
        ]
        rows = [
            {"correct": is_correct, "scores": score}
            for is_correct, score in zip(correct, scores, strict=True)
        ]
        yield {"id": f"p{prompt}", "prompt": f"Question {prompt}", "candidates": rows}


def write_inputs(directory):
    """Write concepts/, pool.jsonl, and the model directories model/ and judge/."""
    for index in range(CONCEPT_COUNT):
        write_jsonl(directory / "concepts" / f"concept{index}.jsonl", build_concept_rows(index))
    write_jsonl(directory / "pool.jsonl", build_pool_rows())
    save_tiny_model(directory / "model", "gpt_neox")
    labels = {0: "entailment", 1: "neutral"}
    save_tiny_model(
        directory / "judge", "bert", auto_class=AutoModelForSequenceClassification, id2label=labels
    )
