"""Simulated deployment: held-out prompts are answered under each accounting rule until the budget is exhausted."""

from collections.abc import Iterator, Sequence
from itertools import islice, tee
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

from probeshift.experiments.private_best_of_n.records import DeploymentRecord, LedgerSummary
from probeshift.experiments.private_best_of_n.selection_probabilities.interpolation import InterpolationGrid
from probeshift.experiments.private_best_of_n.selection_probabilities.rejection_sampling import (
    compute_expected_epsilons,
)
from probeshift.experiments.private_best_of_n.selection_probabilities.thresholds import ThresholdSamples
from probeshift.experiments.private_best_of_n.simulation import PoolSimulation
from probeshift.experiments.private_best_of_n.simulator import SimulatedQuery, generate_simulated_queries
from probeshift.privacy import PrivITP
from probeshift.privacy.accounting import Accountant, PrivacyCost
from probeshift.privacy.budget import Budget
from probeshift.privacy.ledger import OpenEvent, parse_entry
from probeshift.privacy.mechanism import Mechanism, MechanismOverrides
from probeshift.stats.estimate import round_for_storage, round_significant_digits
from probeshift.stats.seeds import derive_seed


class _SeedResult(NamedTuple):
    query_count: int
    epsilon_spent: float
    accuracy: float | None
    is_capped: bool


def _generate_queries(
    simulation: PoolSimulation, mechanism: Mechanism, seed_index: int
) -> Iterator[SimulatedQuery]:
    prompts = simulation.prompt_set.prompts[simulation.reported_slice]
    seed = derive_seed(simulation.seed, "deployment", mechanism.name, seed_index)
    return generate_simulated_queries(prompts, mechanism, simulation.settings.deploy_n, seed)


def _answer_queries(
    accountant: Accountant, worst_case_cost: PrivacyCost, queries: Iterator[SimulatedQuery], max_queries: int
) -> _SeedResult:
    cost_stream, answer_stream = tee(queries)
    costs = (query.cost for query in islice(cost_stream, max_queries + 1))
    admitted_count, spent = accountant.count_admitted_queries(worst_case_cost, costs)
    answered = list(islice(answer_stream, min(admitted_count, max_queries)))
    is_capped = admitted_count > max_queries
    if is_capped:
        _, spent = accountant.count_admitted_queries(worst_case_cost, (query.cost for query in answered))
    accuracy = round_for_storage(fmean(query.accuracy for query in answered)) if answered else None
    return _SeedResult(len(answered), round_for_storage(spent), accuracy, is_capped)


def simulate_deployment(
    simulation: PoolSimulation, mechanism: Mechanism, rules: Sequence[str]
) -> list[DeploymentRecord]:
    """Simulate `deploy_seeds` deployments. Within a seed all rules receive the same queries, which pairs them.

    Args:
        simulation: The pool and its settings.
        mechanism: The private mechanism that answers.
        rules: The accounting rules that the plan registers.

    Returns:
        One record per rule.
    """
    settings, cost = simulation.settings, mechanism.worst_case_cost
    accountants = [simulation.privacy.create_accountant(rule) for rule in rules]
    results_by_rule: dict[str, list[_SeedResult]] = {rule: [] for rule in rules}
    for seed_index in range(settings.deploy_seeds):
        streams = tee(_generate_queries(simulation, mechanism, seed_index), len(rules))
        for rule, accountant, stream in zip(rules, accountants, streams, strict=True):
            results_by_rule[rule].append(
                _answer_queries(accountant, cost, stream, settings.deploy_max_queries)
            )
    return [
        DeploymentRecord(
            mechanism=mechanism.name,
            rule=rule,
            queries=[result.query_count for result in results],
            spent=[result.epsilon_spent for result in results],
            accuracy=[result.accuracy for result in results],
            capped=any(result.is_capped for result in results),
        )
        for rule, results in results_by_rule.items()
    ]


def compute_privitp_costs(simulation: PoolSimulation, overrides: MechanismOverrides) -> dict[str, Any]:
    """Return the `DeploymentRow` fields with PrivITP's worst-case and expected epsilon at `deploy_n`."""
    settings, prompts = simulation.settings, simulation.prompt_set
    mechanism = simulation.privacy.build_mechanism("privitp", settings.deploy_n, overrides)
    assert isinstance(mechanism, PrivITP)
    thresholds = ThresholdSamples.draw_samples(
        prompts.prompts, [settings.deploy_n], mechanism.beta, settings.threshold_draws
    ).project_onto_grid(InterpolationGrid.from_scale(mechanism.sigma_threshold, mechanism.reward_max))
    epsilons = compute_expected_epsilons(prompts, mechanism, thresholds)[simulation.reported_slice]
    return {
        "privitp_worst_epsilon": mechanism.worst_epsilon,
        "privitp_prompt_epsilon": list(map(round_significant_digits, epsilons)),
    }


def write_ledger(
    simulation: PoolSimulation, mechanism: Mechanism, open_event: OpenEvent, path: Path
) -> LedgerSummary:
    """Repeat the first seed under the plan's rule and write its ledger line by line, for live readers.

    Args:
        simulation: The pool and its settings.
        mechanism: The private mechanism that answers.
        open_event: The budget's parameters.
        path: The ledger file, which is overwritten.

    Returns:
        The summary that links the deployment row to the ledger.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    max_query_epsilon = simulation.privacy.get_max_query_epsilon(mechanism.name)
    with path.open("wb") as stream:
        budget = Budget.open_ledger(open_event, mechanism, max_query_epsilon, stream)
        for query in islice(
            _generate_queries(simulation, mechanism, 0), simulation.settings.deploy_max_queries
        ):
            if not budget.can_admit_query():
                break
            budget.settle_query(budget.reserve_query(), query.threshold, query.accepted_at)
        budget.close()
    last_entry, totals = parse_entry(path.read_bytes().splitlines()[-1]), budget.totals
    return LedgerSummary(
        mechanism=mechanism.name,
        label=open_event.label,
        entries=last_entry.seq + 1,
        last_hash=last_entry.hash,
        queries=totals.answered_count,
        spent=round_for_storage(totals.accountant.to_epsilon(totals.spent)),
    )
