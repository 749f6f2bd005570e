"""Error rates of A1 to A5: `python -m benchmarks.alignment_verdicts [STUDY_COUNT]`.

A population is the built-in pool's per-prompt results under one reward model. Its prompts are reweighted (A1 to
A3), or the threshold is moved (A4, A5), until the true value is at the threshold or clearly beyond it. Each
simulated study resamples prompts from it and calls the hypothesis's own `evaluate`.
"""

import sys
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import get_args

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import brentq
from scipy.special import softmax

from probeshift.data.pool import Pool
from probeshift.data.pools import read_pool
from probeshift.experiments.hypothesis import get_hypothesis_registry
from probeshift.experiments.outcome import Verdict
from probeshift.experiments.private_best_of_n.analysis.contrasts import AnalysisContext
from probeshift.experiments.private_best_of_n.analysis.hypothesis import get_alignment
from probeshift.experiments.private_best_of_n.analysis.pool_results import MeasuredUnit, collect_unit_results
from probeshift.experiments.private_best_of_n.grid import list_pool_units
from probeshift.experiments.private_best_of_n.work_unit import simulate_pool
from probeshift.plan.schema import Plan
from probeshift.study.draft import DraftOptions, write_new_draft
from probeshift.study.project import Project
from probeshift.study.resolve import resolve_draft

type Array = NDArray[np.float64]

HYPOTHESIS_IDS = ("A1", "A2", "A3", "A4", "A5")
PROMPT_COUNTS = (50, 160, 500)
MEMBER_COUNTS = (2, 6)
CLEAR_EFFECT = 0.3
"""The distance of a clear effect from the threshold, in standard deviations over prompts."""

_SHUFFLE_COUNT = 5


@dataclass(frozen=True)
class Population:
    """The results of one reward model, and the probability of drawing each prompt."""

    plan: Plan
    unit: MeasuredUnit
    weights: Array

    def draw_unit(self, prompt_count: int, rng: np.random.Generator) -> MeasuredUnit:
        """Return a work unit with `prompt_count` held-out prompts and a quarter as many dev prompts."""
        unit = self.unit
        indices, dev_indices = (
            rng.choice(len(self.weights), count, p=self.weights).tolist()
            for count in (prompt_count, prompt_count // 4)
        )

        def select_prompts(values: list[float]) -> list[float]:
            return [values[index] for index in indices]

        curves = {
            name: row.model_copy(
                update={
                    "prompt_accuracy": {
                        n: select_prompts(values) for n, values in row.prompt_accuracy.items()
                    },
                    "prompt_curves": list(map(select_prompts, row.prompt_curves)),
                    "dev_accuracy": [
                        sum(values[index] for index in dev_indices) for values in row.prompt_curves
                    ],
                }
            )
            for name, row in unit.curves.items()
        }
        assert unit.matches.equal_sigma is not None
        equal_sigma = unit.matches.equal_sigma.model_copy(
            update={"prompt_accuracy": select_prompts(unit.matches.equal_sigma.prompt_accuracy)}
        )
        epsilons = select_prompts(unit.deployment.privitp_prompt_epsilon)
        return replace(
            unit,
            curves=curves,
            setup=unit.setup.model_copy(update={"base_accuracy": select_prompts(unit.setup.base_accuracy)}),
            matches=unit.matches.model_copy(update={"equal_sigma": equal_sigma}),
            deployment=unit.deployment.model_copy(update={"privitp_prompt_epsilon": epsilons}),
        )


def simulate_populations(plan: Plan, pool: Pool) -> list[Population]:
    """Run every work unit of `plan` on `pool`, and give its held-out prompts equal weights."""
    with TemporaryDirectory() as directory:
        rows = [
            row for unit in list_pool_units(plan) for row in simulate_pool(pool, unit, plan, Path(directory))
        ]
    prompt_count = len(plan.pins.pools[0].held_out)
    return [
        Population(plan, unit, np.full(prompt_count, 1 / prompt_count))
        for unit in collect_unit_results(plan, get_alignment(plan), rows)
        if isinstance(unit, MeasuredUnit)
    ]


def build_builtin_plan(settings: dict[str, object]) -> tuple[Plan, Pool]:
    """Return the plan of a new draft on the built-in pool with the dotted `settings`, and that pool."""
    with TemporaryDirectory() as directory:
        study = Project.create(Path(directory)).create_study("calibration")
        draft = write_new_draft(study, DraftOptions(only_experiment="alignment", settings=settings))
        pool = read_pool(get_alignment(draft).pools[0], study.locations)
        return resolve_draft(study, draft).plan, pool


def _get_lifts(population: Population, mechanism: str) -> Array:
    unit, n = population.unit, get_alignment(population.plan).n[-1]
    return np.array(unit.get_prompt_accuracies(mechanism, n)) - unit.setup.base_accuracy


def compute_contrasts(population: Population, hypothesis_id: str) -> Array:
    """Return rows of per-prompt values. The hypothesis is true if the largest row mean is positive."""
    unit, thresholds = population.unit, population.plan.hypotheses
    bon, privbon, privitp = (_get_lifts(population, name) for name in ("bon", "privbon", "privitp"))
    curves = np.array(unit.curves["bon"].prompt_curves)
    assert unit.matches.equal_sigma is not None
    contrasts = {
        "A1": curves[:-1] - curves[-1] - thresholds.a1.margin,
        "A2": privbon - bon + thresholds.a2.margin,
        "A2 gate": privbon,
        "A3": privitp + unit.setup.base_accuracy - unit.matches.equal_sigma.prompt_accuracy,
    }
    return np.atleast_2d(contrasts[hypothesis_id])


def _move_ratio_threshold(population: Population, hypothesis_id: str, effect: float) -> Population:
    """Set the threshold of A4 or A5 to the true ratio minus `effect` standard deviations."""
    if hypothesis_id == "A4":
        key, numerators, denominators = (
            "min_share",
            _get_lifts(population, "privitp"),
            _get_lifts(population, "itp"),
        )
    else:
        costs = population.unit.deployment
        key, denominators = "min_ratio", np.array(costs.privitp_prompt_epsilon)
        numerators = np.full_like(denominators, costs.privitp_worst_epsilon)
    ratio = numerators.mean() / denominators.mean()
    threshold = float(ratio - effect * np.std(numerators - ratio * denominators) / denominators.mean())
    plan, table_name = population.plan, hypothesis_id.lower()
    table = getattr(plan.hypotheses, table_name).model_copy(update={key: threshold})
    hypotheses = plan.hypotheses.model_copy(update={table_name: table})
    return replace(population, plan=plan.model_copy(update={"hypotheses": hypotheses}))


def _find_root(function: Callable[[float], float]) -> float | None:
    """Return the root of the increasing `function` in the smallest bracket [-2^k, 2^k], or None."""
    for half_width in 2.0 ** np.arange(-2, 6):
        if function(-half_width) < 0 < function(half_width):
            return float(brentq(function, -half_width, half_width))
    return None


def set_population_effect(population: Population, hypothesis_id: str, effect: float) -> Population | None:
    """Return a population whose true value is `effect` standard deviations above the threshold, if possible."""
    if hypothesis_id in ("A4", "A5"):
        return _move_ratio_threshold(population, hypothesis_id, effect)
    contrasts = compute_contrasts(population, hypothesis_id)
    scores = contrasts.max(axis=0) / contrasts.max(axis=0).std()

    def compute_residual(tilt: float) -> float:
        weights = softmax(tilt * scores)
        means = contrasts @ weights
        deviations = np.sqrt((contrasts - means[:, None]) ** 2 @ weights)
        return float((means - effect * deviations).max())

    if len(contrasts) > 1 and effect < 0:  # The two largest n never differ, so A1 is false only without gaps.
        is_monotone = contrasts.max(axis=0) < 0
        return replace(population, weights=is_monotone / is_monotone.sum())
    tilt = _find_root(compute_residual)
    return None if tilt is None else replace(population, weights=softmax(tilt * scores))


def measure_verdict_rates(
    population: Population, hypothesis_id: str, prompt_count: int, member_count: int, study_count: int
) -> tuple[dict[str, float], dict[str, float]]:
    """Return the fraction of studies with each verdict, and the fraction of members with each verdict."""
    plan, rng = population.plan, np.random.default_rng([prompt_count, member_count])
    hypothesis = get_hypothesis_registry(plan.method_version).get(hypothesis_id)
    study_counts: Counter[str] = Counter()
    member_counts: Counter[str] = Counter()
    for _ in range(study_count):
        units = [population.draw_unit(prompt_count, rng) for _ in range(member_count)]
        context = AnalysisContext(plan, get_alignment(plan), units, {population.unit.unit.id: {}})
        outcome = hypothesis.evaluate(context)
        study_counts.update([outcome.verdict])
        member_counts.update(test.verdict for test in outcome.tests if not test.is_gate)
    return _normalize_counts(study_counts), _normalize_counts(member_counts)


def _normalize_counts(counts: Counter[str]) -> dict[str, float]:
    return {verdict: counts[verdict] / counts.total() for verdict in get_args(Verdict)}


def measure_error_rates(
    populations: list[Population], hypothesis_id: str, prompt_count: int, member_count: int, study_count: int
) -> dict[str, float]:
    """Return the largest rate of each false verdict over `populations`, each placed at the threshold.

    A verdict that needs every member is most likely when one member is at the threshold and the others are
    clear. Its rate is then that of one member.
    """
    rates = {"supported": 0.0, "contradicted": 0.0}
    for population in populations:
        if boundary := set_population_effect(population, hypothesis_id, 0):
            measured = measure_verdict_rates(boundary, hypothesis_id, prompt_count, member_count, study_count)
            rates = {name: max(rate, *(counts[name] for counts in measured)) for name, rate in rates.items()}
    return rates


def build_shuffled_population(plan: Plan, pool: Pool) -> Population:
    """Return a population whose scores are permuted within each prompt, reweighted to a lift of exactly 0."""
    rng, pin = np.random.default_rng(0), plan.pins.pools[0]
    reward_model, dev = pin.reward_models[0], pool.select_prompts(pin.dev)
    held_out = [
        replace(
            prompt,
            id=f"{prompt.id}/{index}",
            scores={reward_model: rng.permutation(prompt.scores[reward_model])},
        )
        for index in range(_SHUFFLE_COUNT)
        for prompt in pool.select_prompts(pin.held_out)
    ]
    pin = pin.model_copy(
        update={"held_out": [prompt.id for prompt in held_out], "reward_models": [reward_model]}
    )
    plan = plan.model_copy(update={"pins": plan.pins.model_copy(update={"pools": [pin]})})
    [population] = simulate_populations(plan, Pool(pool.name, (*dev, *held_out)))
    return set_population_effect(population, "A2 gate", 0) or population


def main(study_count: int) -> None:
    """Print the error rates, the decision rates under clear effects, and A2's rate under a shuffled reward."""
    plan, pool = build_builtin_plan({})
    populations = simulate_populations(plan, pool)
    for hypothesis_id in HYPOTHESIS_IDS:
        for prompt_count in PROMPT_COUNTS:
            for member_count in MEMBER_COUNTS:
                rates = measure_error_rates(
                    populations, hypothesis_id, prompt_count, member_count, study_count
                )
                text = ", ".join(f"falsely {verdict} {rate:.1%}" for verdict, rate in rates.items())
                print(f"{hypothesis_id}, {prompt_count} prompts, {member_count} members: {text}", flush=True)
        for verdict, effect in (("supported", CLEAR_EFFECT), ("contradicted", -CLEAR_EFFECT)):
            clear_rates = [
                measure_verdict_rates(clear, hypothesis_id, PROMPT_COUNTS[-1], 2, study_count // 5)[0][
                    verdict
                ]
                for population in populations
                if (clear := set_population_effect(population, hypothesis_id, effect))
            ]
            print(f"{hypothesis_id}, clear effect: {verdict} {min(clear_rates):.0%}", flush=True)
    shuffled = build_shuffled_population(plan, pool)
    for prompt_count in PROMPT_COUNTS:
        study_rates, _ = measure_verdict_rates(shuffled, "A2", prompt_count, 1, study_count)
        print(f"A2, shuffled reward, {prompt_count} prompts: supported {study_rates['supported']:.1%}")


if __name__ == "__main__":
    main(int(sys.argv[1]) if len(sys.argv) > 1 else 1000)
