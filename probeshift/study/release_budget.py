"""`probeshift budget`: the status and the maintenance of a plan's real budget."""

import time
from dataclasses import dataclass
from pathlib import Path

from probeshift.errors import InputError
from probeshift.experiments.methods import get_method
from probeshift.privacy.budget_status import BudgetStatus
from probeshift.privacy.checkpoint import build_corruption_error
from probeshift.privacy.replay import replay
from probeshift.serving.dataset_ledger import adopt_dataset, initialize_ledger, open_ledger
from probeshift.serving.sensitivity import compute_whole_budget_tau
from probeshift.study.release import ReleaseContext
lazy from probeshift.serving.heads import load_private_head

_SECONDS_PER_DAY = 86_400


@dataclass(frozen=True)
class BudgetReport:
    """The output of `probeshift budget`."""

    status: BudgetStatus
    ledger_path: Path
    output_perturbation_tau: float | None
    """For a linear head: the noise on its weights that spends this whole budget."""
    needs_adoption: bool
    """Whether the state directory is a copy that refuses every charge."""


def build_budget_report(context: ReleaseContext) -> BudgetReport:
    """Return the status of the budget without taking a lock. Raise `InputError` if its ledger is unusable."""
    try:
        context.dataset.validate_location()
    except InputError:
        needs_adoption = True
    else:
        needs_adoption = False
    tau = compute_whole_budget_tau(context.release.head, context.privacy)
    return BudgetReport(context.read_status(), context.dataset.ledger_path, tau, needs_adoption)


def initialize_budget(context: ReleaseContext) -> None:
    """Create the ledger if none ever existed, and put the plan's budget in force.

    Raises:
        InputError: The head does not match the plan, the budget is unsafe, or an earlier charge rules it out.
    """
    load_private_head(context.release, context.state)
    context.validate_first_charge()
    initialize_ledger(context.dataset, context.terms)


def adopt_budget(context: ReleaseContext) -> None:
    """Let this copy of the plan's dataset be charged. See `adopt_dataset`."""
    adopt_dataset(context.dataset, context.terms)


def prune_requests(context: ReleaseContext, max_age_days: float) -> int:
    """Delete the stored answers older than `max_age_days`, and return their count."""
    requests = open_ledger(context.dataset, context.terms).requests
    return requests.prune_answers(time.time() - max_age_days * _SECONDS_PER_DAY)


def verify_ledger(context: ReleaseContext) -> None:
    """Recompute every hash and charge of the ledger, each with the costs of its recorded method version.

    Raises:
        InputError: An entry is invalid, or the ledger is shorter than its checkpoint.
    """
    context.read_status()
    path = context.dataset.ledger_path
    with path.open("rb") as stream:
        complete_lines = (line for line in stream if line.endswith(b"\n"))
        states = replay(complete_lines, get_overrides=lambda version: get_method(version).mechanism_overrides)
    for issue in (issue for state in states for issue in state.issues):
        raise build_corruption_error(path, f"is invalid at line {issue.line_number} ({issue.detail})")
