"""A repository with one frozen release per mechanism, built with the commands and a tiny encoder."""

from transformers import AutoModelForCausalLM

from tests.models.tiny_models import save_tiny_model
from tests.serving.test_heads import build_preferences
from tests.studies import run_cli, run_git, write_jsonl


def create_repository(directory):
    """Write the encoder to `directory`, and return an empty repository inside it."""
    save_tiny_model(directory / "model", "gpt_neox", auto_class=AutoModelForCausalLM)
    (repository := directory / "repository").mkdir()
    run_git(repository, "init", "--quiet")
    run_git(repository, "config", "user.name", "Test")
    run_git(repository, "config", "user.email", "test@example.invalid")
    return repository


def freeze_release(repository, mechanism, query_count=100):
    """Train a head on new pairs, freeze it as the study named `mechanism`, and open its budget."""
    pairs_path = repository.parent / f"{mechanism}.jsonl"
    write_jsonl(pairs_path, [pair._asdict() for pair in build_preferences(200, seed=mechanism)])
    options = ["--model", repository.parent / "model", "--dtype", "float32", "--unit", "pair", "--new-data"]
    if mechanism != "output_perturbation":
        options += ["--mechanism", mechanism, "--queries", query_count]
    draft_path = repository / "prereg" / mechanism / "draft.toml"
    draft_path.parent.mkdir(parents=True)
    draft_path.write_text(run_cli(repository, "reward", "train", pairs_path, *options).stdout)
    run_cli(repository, "freeze", mechanism)
    run_cli(repository, "budget", mechanism, "--init")
    return draft_path.with_name("v1.toml")
