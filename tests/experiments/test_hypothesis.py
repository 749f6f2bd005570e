import json
import subprocess
import sys
import tomllib

import pytest

from probeshift.errors import InputError
from probeshift.experiments.hypothesis import (
    HYPOTHESIS_DEFINITIONS,
    get_hypothesis_registry,
    register_hypothesis,
)
from probeshift.experiments.probe_stability.analysis.hypotheses.h1 import H1
from tests.studies import NEW_STUDY_ARGUMENTS, run_cli

NEW_HYPOTHESIS_SOURCE = """
from pydantic import Field

from probeshift.experiments.hypothesis import register_hypothesis
from probeshift.experiments.notes import register_reason
from probeshift.experiments.outcome import HypothesisTest
from probeshift.experiments.probe_stability.analysis.hypothesis import BenchmarkHypothesis
from probeshift.schema import Section

CELL_COUNT = register_reason("h9.cell_count", "Counted {count} cells.")


class H9Thresholds(Section):
    min_cells: int = Field(default=7, description="The minimum cell count.")


@register_hypothesis
class H9(BenchmarkHypothesis):
    id, title, rationale = "H9", "The grid has cells", "A test."
    thresholds_schema = H9Thresholds

    def describe_rule(self, draft):
        return f"Supported if there are more than {draft.hypotheses.h9.min_cells} cells."

    def describe_statistic(self, draft):
        return "cell count"

    def evaluate(self, context):
        count, threshold = len(context.cell_array.cells), self.get_threshold(context.plan)
        verdict = "supported" if count > threshold else "contradicted"
        test = HypothesisTest(name="cells", verdict=verdict, estimate=count, threshold=threshold)
        return self.build_outcome(context.plan, verdict, test, [test], CELL_COUNT.format(count=count))
"""
# The schema is built on import, so the module must be in the package before the process imports it.
DRIVER_SOURCE = """
import json, sys
from pathlib import Path
from probeshift.experiments.probe_stability.analysis import hypotheses
hypotheses.__path__.append(sys.argv[1])
from probeshift.plan.serialization import read_plan
from tests.studies import run_cli
outputs = {key: run_cli(sys.argv[2], *arguments).stdout for key, arguments in json.loads(sys.argv[3]).items()}
outputs["old tables"] = list(read_plan(Path(sys.argv[2], "prereg/tiny/v1.toml")).hypotheses.model_dump())
Path(sys.argv[1], "outputs.json").write_text(json.dumps(outputs))
"""


def test_single_module_hypothesis_enters_new_studies_only(finished, tmp_path, request):
    (tmp_path / "h9.py").write_text(NEW_HYPOTHESIS_SOURCE)
    commands = {
        "old audit": ["audit", "tiny", "--strict"],
        "new": ["new", "second", *NEW_STUDY_ARGUMENTS[2:]],
        "check": ["check", "second"],
        "freeze": ["freeze", "second"],
        "run": ["run", "second"],
        "results": ["results", "second"],
        "audit": ["audit", "second", "--json"],
    }
    arguments = [sys.executable, "-c", DRIVER_SOURCE, tmp_path, finished, json.dumps(commands)]
    subprocess.run(arguments, check=True, cwd=request.config.rootpath)
    outputs = json.loads((tmp_path / "outputs.json").read_text())
    plan = tomllib.loads((finished / "prereg/second/v1.toml").read_text())
    [results_file] = (finished / "runs/second").glob("*/results.json")
    outcome = json.loads(results_file.read_text())["benchmark"]["hypotheses"][-1]
    rule, count = "Supported if there are more than 7 cells.", int(outcome["estimate"])

    assert "H9" not in outputs["old audit"] and "h9" not in outputs["old tables"]
    assert "The minimum cell count." in (finished / "prereg/second/draft.toml").read_text()
    assert rule in " ".join(outputs["check"].split())
    assert {"id": "H9", "rule": rule, "thresholds": {"min_cells": 7}} in plan["components"]["hypotheses"]
    assert outcome["note"] == [{"code": "h9.cell_count", "values": {"count": count}}]
    assert f"Counted {count} cells." in outputs["results"]
    statuses = {finding["check"]: finding["status"] for finding in json.loads(outputs["audit"])["findings"]}
    assert statuses["run v1-1 H9"] == "as registered"
    # This process does not have the module.
    assert "Unknown hypothesis 'H9'" in run_cli(finished, "results", "second", expected_exit_code=2).stderr


def test_unknown_id_error_lists_registered_ids():
    with pytest.raises(InputError, match="H1, H2, H3, H4, H5, A1, A2, A3, A4, A5"):
        get_hypothesis_registry(1).get("H0")


def test_later_definition_applies_only_from_its_method_version(request):
    @register_hypothesis
    class RevisedH1(H1):
        first_method_version = 50

    request.addfinalizer(lambda: HYPOTHESIS_DEFINITIONS.unregister("H1@50"))

    assert type(get_hypothesis_registry(2).get("H1")) is H1
    assert type(get_hypothesis_registry(51).get("H1")) is RevisedH1
    assert get_hypothesis_registry(51).list_names() == get_hypothesis_registry(2).list_names()
