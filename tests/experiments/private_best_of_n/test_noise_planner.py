import json

import pytest
from typer.testing import CliRunner

from probeshift.cli.app import app
from probeshift.errors import InputError
from probeshift.experiments.private_best_of_n.noise_planner import compute_noise_plan

ARGUMENTS = ["sigma", "--error", "0.35", "--coverage", "2", "--sensitivity", "0.1"]


def test_sigma_command_matches_paper_example_and_prints_caveat():
    plan = json.loads(CliRunner().invoke(app, [*ARGUMENTS, "--json"]).stdout)
    assert [plan["sigma"], plan["epsilon"], plan["regret_bound"]] == pytest.approx(
        [0.247, 0.81, 1.485], abs=2e-3
    )
    assert "cannot be observed" in CliRunner().invoke(app, ARGUMENTS).stdout


@pytest.mark.parametrize(
    ("arguments", "name"),
    [((0, 2, 0.1), "error"), ((0.3, 0.5, 0.1), "coverage"), ((0.3, 2, float("nan")), "sensitivity")],
)
def test_out_of_range_argument_is_named_in_error(arguments, name):
    with pytest.raises(InputError, match=name):
        compute_noise_plan(*arguments)
