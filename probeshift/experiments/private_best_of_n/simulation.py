"""Per-prompt outcomes of each mechanism on one pool and reward model, and their means with intervals."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from probeshift.data.pool import Pool
from probeshift.errors import InputError
from probeshift.experiments.private_best_of_n.config import (
    AlignmentSettings,
    MechanismName,
    get_simulation_rejection_reason,
)
from probeshift.experiments.private_best_of_n.plan_view import AlignmentDraft
from probeshift.experiments.private_best_of_n.records import CurvePoint
from probeshift.experiments.private_best_of_n.reward_scaling import PoolNotMeasurableError, RewardScaler
from probeshift.experiments.private_best_of_n.selection_probabilities.argmax import (
    GAUSSIAN,
    GUMBEL_STANDARD_DEVIATION,
    compute_noisy_best_of_n_means,
)
from probeshift.experiments.private_best_of_n.selection_probabilities.interpolation import (
    Float64Array,
)
from probeshift.experiments.private_best_of_n.selection_probabilities.prompts import (
    ACCURACY_INDEX,
    PROXY_REWARD_INDEX,
    WIN_RATE_INDEX,
    ExpectedOutcome,
    PromptSet,
)
from probeshift.experiments.private_best_of_n.simulator import SIMULATORS, CurveInputs
from probeshift.privacy.config import PrivacySettings
from probeshift.stats.bootstrap import bootstrap_means
from probeshift.stats.estimate import Estimate, round_for_storage
from probeshift.stats.seeds import derive_seed

_MEASURES = ("accuracy", "lift", "proxy_reward", "win_rate", "hacking_gap")


def compute_mechanism_outcomes(
    prompts: PromptSet,
    n: Sequence[int],
    privacy: PrivacySettings,
    threshold_draws: int,
    mechanism_names: Sequence[str] | None = None,
) -> dict[MechanismName, ExpectedOutcome]:
    """Compute expected outcomes for every prompt and n.

    Args:
        prompts: The ranked prompts.
        n: The candidate counts, in ascending order.
        privacy: The mechanisms' settings.
        threshold_draws: The number of ITP threshold samples per prompt.
        mechanism_names: Defaults to all registered mechanisms.

    Returns:
        The outcomes by mechanism name.

    Raises:
        InputError: A name is not registered.
    """
    inputs = CurveInputs(prompts, n, privacy, threshold_draws)
    names = SIMULATORS.list_names() if mechanism_names is None else mechanism_names
    return {name: SIMULATORS.get(name).compute_outcome(inputs) for name in names}


def round_array_for_storage(values: Float64Array) -> list[float]:
    """Return the 1-D array `values` as a list, rounded to the stored precision."""
    return [round_for_storage(value) for value in values.tolist()]


@dataclass(frozen=True)
class PoolSimulation:
    draft: AlignmentDraft
    settings: AlignmentSettings
    reward_scaler: RewardScaler
    prompt_set: PromptSet
    dev_slice: slice
    reported_slice: slice
    """The prompts that results describe: held-out prompts, or dev prompts in a pilot."""
    seed: int

    @classmethod
    def from_pool(
        cls,
        pool: Pool,
        reward_model: str,
        draft: AlignmentDraft,
        dev_ids: Sequence[str],
        held_out_ids: Sequence[str],
    ) -> Self:
        """Scale and rank the listed prompts. No other prompt is read.

        Args:
            pool: The scored candidate pool.
            reward_model: The name of the scores to use.
            draft: The study's settings.
            dev_ids: The prompts that determine the score bounds.
            held_out_ids: The reported prompts. If empty, the dev prompts are reported.

        Raises:
            PoolNotMeasurableError: A sigma is too small, or the dev scores define no scale.
            InputError: The `[alignment]` table or a prompt's scores are missing.
        """
        settings, privacy = draft.alignment, draft.privacy
        if settings is None:
            raise InputError("The study has no [alignment] table.", "Add one that names a pool.")
        if reason := get_simulation_rejection_reason(privacy):
            raise PoolNotMeasurableError(reason)
        sources = pool.select_prompts([*dev_ids, *held_out_ids])
        if any(reward_model not in source.scores for source in sources):
            raise InputError(
                f"The pool {pool.name} has prompts with no score from {reward_model}.",
                "Score them with `probeshift pool score`.",
            )
        scaler = RewardScaler.from_dev_prompts(
            sources[: len(dev_ids)], reward_model, settings.bounds_quantile, privacy.reward_max
        )
        seed = derive_seed(draft.seed, "alignment", pool.name, reward_model)
        prompts = [
            scaler.build_ranked_prompt(source, derive_seed(seed, "thresholds", source.id))
            for source in sources
        ]
        reported_slice = slice(len(dev_ids) if held_out_ids else 0, None)
        return cls(
            draft,
            settings,
            scaler,
            PromptSet(prompts, scaler.reward_max),
            slice(len(dev_ids)),
            reported_slice,
            seed,
        )

    @property
    def privacy(self) -> PrivacySettings:
        return self.draft.privacy

    def compute_outcomes(
        self, mechanism_names: Sequence[str] | None = None
    ) -> dict[MechanismName, ExpectedOutcome]:
        """Return the expected outcomes of `mechanism_names`, by default of all registered mechanisms."""
        return compute_mechanism_outcomes(
            self.prompt_set, self.settings.n, self.privacy, self.settings.threshold_draws, mechanism_names
        )

    def compute_gaussian_outcome(self, n: Sequence[int], sigma: float) -> ExpectedOutcome:
        """Return the outcome of PrivBoN with Gaussian noise of the same variance as Gumbel(0, `sigma`)."""
        means = compute_noisy_best_of_n_means(self.prompt_set, n, sigma * GUMBEL_STANDARD_DEVIATION, GAUSSIAN)
        return ExpectedOutcome.from_means(means)

    def estimate_means(self, per_prompt: Sequence[Float64Array]) -> list[Estimate]:
        """Return the mean and bootstrap interval of each (prompts,) array over the reported prompts."""
        hypothesis_settings = self.draft.hypotheses
        tests = bootstrap_means(
            np.array(per_prompt)[:, self.reported_slice],
            resample_count=hypothesis_settings.bootstrap_draws,
            confidence=hypothesis_settings.confidence,
            seed=derive_seed(self.seed, "intervals"),
        )
        return [test.mean for test in tests]

    def build_curves(self, outcomes: Sequence[ExpectedOutcome]) -> list[list[CurvePoint]]:
        """Return one curve per outcome. All curves use the same bootstrap resamples."""
        base_accuracy, reward_max = (
            self.prompt_set.compute_base_policy_means()[:, ACCURACY_INDEX],
            self.reward_scaler.reward_max,
        )
        measures = []
        for outcome in outcomes:
            for means in outcome.means.transpose(1, 2, 0):
                accuracy, proxy = means[ACCURACY_INDEX], means[PROXY_REWARD_INDEX]
                measures += [
                    accuracy,
                    accuracy - base_accuracy,
                    proxy,
                    means[WIN_RATE_INDEX],
                    proxy - reward_max * accuracy,
                ]
        estimates = iter(self.estimate_means(measures))

        def build_point(n: int, steps: float) -> CurvePoint:
            fields: dict[str, Any] = {}
            for name, estimate in zip(_MEASURES, estimates, strict=False):
                fields |= {name: estimate.estimate, f"{name}_interval": estimate.interval}
            return CurvePoint(n=n, samples=round_for_storage(n + steps), **fields)

        return [
            list(
                map(
                    build_point, self.settings.n, outcome.steps[self.reported_slice].mean(axis=0), strict=True
                )
            )
            for outcome in outcomes
        ]
