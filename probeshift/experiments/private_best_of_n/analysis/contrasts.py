"""Paired differences and their bootstrap, and the input of the alignment hypotheses."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

lazy import numpy as np

from probeshift.experiments.private_best_of_n.config import AlignmentSettings
from probeshift.experiments.private_best_of_n.plan_view import AlignmentPlan
from probeshift.stats.seeds import derive_seed
lazy from probeshift.experiments.private_best_of_n.analysis.pool_results import MeasuredUnit, UnitResult
lazy from probeshift.experiments.private_best_of_n.records import SensitivityBasis, get_sensitivity_basis
lazy from probeshift.stats.bootstrap import Float64Array, MeanTestResult, bootstrap_means

EQUAL_RHO_CONTRAST = "equal rho"

# These values are arguments of `derive_seed`: renaming one changes the resamples.
ResamplingUnit = Literal["held-out", "dev", "seeds"]

type ContrastResults = dict[str, MeanTestResult]
"""The tests of one work unit by contrast name. A contrast with fewer than two observations is absent."""


@dataclass(frozen=True)
class Contrast:
    """Paired differences, positive in the direction of the hypothesis."""

    differences: Float64Array
    """Shape (observations,)."""
    resampling_unit: ResamplingUnit = "held-out"
    """The observations: held-out prompts, dev prompts or deployment seeds."""


@dataclass(frozen=True)
class AnalysisContext:
    """The input of every alignment hypothesis."""

    plan: AlignmentPlan
    settings: AlignmentSettings
    unit_results: Sequence[UnitResult]
    contrast_results: Mapping[str, ContrastResults]
    """By work unit id."""

    def get_test(self, unit: MeasuredUnit, contrast_name: str) -> MeanTestResult | None:
        """Return the bootstrap test of a contrast of `unit`, or None if it was not tested."""
        return self.contrast_results[unit.unit.id].get(contrast_name)

    def is_significant(self, unit: MeasuredUnit, contrast_name: str) -> bool:
        """Return whether a contrast is positive at level `alpha`, without a multiplicity correction."""
        test = self.get_test(unit, contrast_name)
        return test is not None and test.p_positive < self.plan.hypotheses.alpha

    def get_sensitivity_basis(self, unit: MeasuredUnit) -> SensitivityBasis:
        """Return the basis of the sensitivity from which the epsilons of `unit` are computed."""
        return get_sensitivity_basis(self.plan.privacy, unit.setup.head_sensitivity)


def build_descriptive_contrasts(unit: MeasuredUnit, settings: AlignmentSettings) -> dict[str, Contrast]:
    """Return the contrasts that the descriptive tables use, which belong to no hypothesis."""
    if unit.matches.equal_rho is None:
        return {}
    privitp = unit.get_prompt_accuracies("privitp", settings.get_compare_n())
    return {EQUAL_RHO_CONTRAST: Contrast(np.subtract(privitp, unit.matches.equal_rho.prompt_accuracy))}


def bootstrap_contrasts(
    plan: AlignmentPlan, contrasts_by_unit: Sequence[tuple[MeasuredUnit, Mapping[str, Contrast]]]
) -> dict[str, ContrastResults]:
    """Test the mean of every contrast.

    Contrasts with the same pool and resampling unit use the same resamples, which dominate the cost. A result
    does not depend on which other contrasts are tested.

    Returns:
        The results by work unit id.
    """
    batches: dict[tuple[str, str], dict[tuple[str, str], Float64Array]] = defaultdict(dict)
    for unit, contrasts in contrasts_by_unit:
        for name, contrast in contrasts.items():
            if len(contrast.differences) > 1:
                batches[unit.unit.pool.name, contrast.resampling_unit][unit.unit.id, name] = (
                    contrast.differences
                )
    results: dict[str, ContrastResults] = {unit.unit.id: {} for unit, _ in contrasts_by_unit}
    for seed_key, batch in batches.items():
        tests = bootstrap_means(
            list(batch.values()),
            resample_count=plan.hypotheses.bootstrap_draws,
            confidence=plan.hypotheses.confidence,
            seed=derive_seed(plan.seed, "alignment contrasts", *seed_key),
        )
        for (unit_id, name), test in zip(batch, tests, strict=True):
            results[unit_id][name] = test
    return results
