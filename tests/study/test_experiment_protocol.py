"""Row validation against `plan.components`, and reproduction on the stored fields."""

from pathlib import Path

import pytest

from probeshift.experiments.cell_tables import read_cell_rows
from probeshift.experiments.probe_stability.records import ShiftRow
from probeshift.experiments.protocol import list_experiments
from probeshift.plan.results import read_results
from probeshift.study.project import Study
from probeshift.study.reproduce import collect_stored_fields, diff_rows


@pytest.fixture(scope="module")
def example():
    results = read_results(Study(Path(__file__).parents[2], "example"))
    return results.plan, list(read_cell_rows(results.run, results.manifest).values())


def list_violations(plan, rows, **components):
    plan = plan.model_copy(update={"components": plan.components.model_copy(update=components)})
    return {
        violation.actual
        for experiment in list_experiments(plan)
        for violation in experiment.validate_rows(experiment.select_rows(rows))
    }


@pytest.mark.parametrize("field", ["predictors", "estimators", "mechanisms", "accounting_rules"])
def test_stored_components_must_equal_the_registered_components(example, field):
    plan, rows = example
    kind, names = field.removesuffix("s").replace("_", " "), getattr(plan.components, field)
    assert list_violations(plan, rows) == set()
    assert list_violations(plan, rows, **{field: names[1:]}) == {f"unregistered {kind} {names[0]}"}
    assert list_violations(plan, rows, **{field: [*names, "extra"]}) == {f"missing {kind} extra"}


def test_reproduction_ignores_a_field_only_if_no_stored_row_has_it():
    identity = {"cell": "c", "model": "m", "concept": "k", "estimator": "logistic", "shift": "s"}
    stored, recomputed = ShiftRow(**identity), ShiftRow(**identity, mixed_drop=[0.5])
    assert diff_rows([stored], [recomputed], 0.02, collect_stored_fields([stored])) == []
    changes = diff_rows([stored], [recomputed], 0.02, collect_stored_fields([stored, recomputed]))
    assert [change.field for change in changes] == ["c.mixed_drop"]
