"""docs/your-own-question.md, run as written."""

import csv
import json
import random

import pytest

from tests.manual_shell import run_script_in_process
from tests.models.tiny_models import save_tiny_model
from tests.studies import commit_all, run_cli, run_git
from tests.study.domain_study import write_domain_files
from tests.test_manual import ROOT, extract_script

PAGE = ROOT / "docs/your-own-question.md"
DOMAIN_FILES = {
    "truth": {"none": "cities", "domain:drug_indications": "drugs", "domain:entity_claims": "entities"},
    "sentiment": {"none": "movies", "domain:product_reviews": "products", "domain:tweets": "tweets"},
}
FAST_SETTINGS = (
    "--set benchmark.seeds=2 --set benchmark.protocol.rotation_splits=1 --set benchmark.predictors.raptor_fits=2 "
    "--set benchmark.predictors.sip_halves=1"
)


def run_page(script, directory):
    run_git(directory, "init", "--quiet")
    commit_all(directory)
    assert run_script_in_process(script, directory, directory.with_name("ipc")) == 6
    assert run_cli(directory, "audit", "--json").json["status"] == "as registered"
    results = run_cli(directory, "results", "paper", "--json").json
    assert [outcome["id"] for outcome in results["hypotheses"]] == ["T1", "S1", "S2"]
    assert len({(cell["layer"], cell["pooling"]) for cell in results["cells"]}) == 6
    assert all(outcome["interval"] for outcome in results["hypotheses"])
    for figure in ("domain-accuracy", "layers", "domain-matrix"):
        assert (directory / f"reports/paper-v1/figures/{figure}.png").is_file()
    for table in ("transfer", "transfer-all", "domain-matrix"):
        assert (directory / f"reports/paper-v1/csv/{table}.csv").is_file()


def test_page_runs_with_a_tiny_model(tmp_path):
    directory = tmp_path / "work"
    save_tiny_model(directory / "model", "gpt_neox")
    write_domain_files(directory, {concept: files.values() for concept, files in DOMAIN_FILES.items()}, 60)
    script = extract_script(PAGE).replace("EleutherAI/pythia-70m", f"model {FAST_SETTINGS}")
    run_page(script.replace('["logistic"]', '["mass_mean"]'), directory)


@pytest.mark.slow
def test_page_runs_on_public_data(public_data, tmp_path):
    directory = tmp_path / "work"
    directory.mkdir()
    for concept, files in DOMAIN_FILES.items():
        rows = list(map(json.loads, (public_data / f"concepts/{concept}.jsonl").read_bytes().splitlines()))
        for shift, name in files.items():
            domain_rows = [row for row in rows if row["shift"] == shift]
            row_count = min(len(domain_rows), 800 if shift == "none" else 400)
            with (directory / f"{name}.csv").open("w", newline="", encoding="utf-8") as file:
                writer = csv.DictWriter(file, ["text", "label", "group"], extrasaction="ignore")
                writer.writeheader()
                writer.writerows(random.Random(0).sample(domain_rows, row_count))
    run_page(extract_script(PAGE), directory)
