"""PrivITP (arXiv 2608.26324): private inference-time pessimism. docs/privacy.md derives its cost."""

import math
import random
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from typing import NamedTuple

from pydantic import Field
lazy import numpy as np
lazy from numpy.typing import ArrayLike
lazy from scipy.special import erfcx, log_ndtr, ndtr

from probeshift.errors import InputError
from probeshift.privacy.accounting import PrivacyCost
from probeshift.privacy.mechanism import (
    MECHANISMS,
    CandidateSource,
    Float64Array,
    Mechanism,
    MechanismSettings,
    Scale,
    Selection,
    clip_rewards,
    to_reward_vector,
)
lazy from probeshift.privacy.noise import build_gaussian_sampler

MIN_TAIL = 0.01
# Relative margin added to every log-ratio. It far exceeds the rounding error of the terms.
_ROUNDING_MARGIN = 1e-10


class PrivITPSettings(MechanismSettings):
    sigma_threshold: Scale = Field(default=0.25, description="Scale of the Gaussian noise on the threshold.")
    sigma_reward: Scale = Field(default=0.25, description="Scale of the Gaussian noise on each reward.")
    beta: Scale = Field(default=0.05, description="Regularization: smaller values favor higher rewards.")
    tail: float = Field(
        default=1.0,
        ge=MIN_TAIL,
        le=1000,
        description="Margin above reward_max, in units of sigma_reward (the paper's L).",
    )
    max_query_epsilon: float = Field(
        default=8.0, gt=0, description="Maximum worst-case epsilon per PrivITP query."
    )


class PrivITPOutcome(NamedTuple):
    """The values that PrivITP releases with the selected text."""

    threshold: float
    accepted_at: int | None
    """The 1-based step of the accepted second-phase candidate, or None if all were rejected."""


@dataclass(frozen=True, kw_only=True)
class PrivITP(Mechanism):
    """A noisy threshold from n rewards, then noisy rejection sampling of up to n new candidates."""

    name = "privitp"
    display_name = "PrivITP"
    settings_class = PrivITPSettings
    sigma_fields = ("sigma_threshold", "sigma_reward")

    reward_max: float = 1.0
    n: int
    beta: float
    sigma_threshold: float
    sigma_reward: float
    tail: float = 1.0

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.n != int(self.n):
            raise InputError(f"`n` must be an integer, got {self.n}.")
        if self.tail < MIN_TAIL:
            raise InputError(f"`tail` must be at least {MIN_TAIL}, got {self.tail}.")

    @property
    def max_acceptance_threshold(self) -> float:
        """T, the upper bound of the uniform acceptance threshold."""
        return self.reward_max + self.tail * self.sigma_reward

    def clamp_threshold(self, threshold: ArrayLike) -> Float64Array:
        """Clip `threshold` to [-beta, reward_max - beta]."""
        return np.asarray(np.asarray(threshold, float).clip(-self.beta, self.reward_max - self.beta))

    def compute_log_accept_probability(self, reward: ArrayLike, threshold: ArrayLike) -> Float64Array:
        """Return ln p(r), the log-probability of acceptance. The arguments broadcast."""
        reward = np.asarray(reward, float)
        return _compute_log_mean_cdf(
            (reward - self.max_acceptance_threshold) / self.sigma_reward,
            (reward - np.asarray(threshold)) / self.sigma_reward,
        )

    def compute_log_reject_probability(self, reward: ArrayLike, threshold: ArrayLike) -> Float64Array:
        """Return ln q(r), computed without the cancellation in 1 - p(r). The arguments broadcast."""
        reward = np.asarray(reward, float)
        return _compute_log_mean_cdf(
            (np.asarray(threshold) - reward) / self.sigma_reward,
            (self.max_acceptance_threshold - reward) / self.sigma_reward,
        )

    def compute_accept_probability(self, reward: ArrayLike, threshold: ArrayLike) -> Float64Array:
        """Return the probability that a candidate with `reward` is accepted at `threshold`."""
        return np.exp(self.compute_log_accept_probability(reward, threshold))

    def compute_reject_probability(self, reward: ArrayLike, threshold: ArrayLike) -> Float64Array:
        """Return the probability that a candidate with `reward` is rejected at `threshold`."""
        return np.exp(self.compute_log_reject_probability(reward, threshold))

    def compute_epsilons(self, thresholds: ArrayLike, accepted_at: ArrayLike) -> Float64Array:
        """Compute ex-post epsilons.

        Args:
            thresholds: The released thresholds.
            accepted_at: 1-based steps, or 0 where no candidate was accepted.

        Returns:
            The epsilons, rounded up, in the broadcast shape of the arguments.
        """
        thresholds, steps = np.asarray(thresholds, float), np.asarray(accepted_at)
        rejections = np.where(steps > 0, steps - 1, self.n)
        return _round_up_epsilon(
            self._compute_threshold_loss(thresholds)
            + np.where(steps > 0, self._compute_accept_loss(thresholds), 0)
            + rejections * self._compute_reject_loss(thresholds)
        )

    def compute_rhos(self, accepted_at: ArrayLike) -> Float64Array:
        """Return the zCDP cost per outcome: one Gaussian for the threshold and one per tested reward."""
        steps = np.asarray(accepted_at)
        tested_count = np.where(steps > 0, steps, self.n)
        return np.asarray(
            self._effective_sensitivity**2
            / 2
            * (self.sigma_threshold**-2 + tested_count * self.sigma_reward**-2)
        )

    def compute_costs(self, thresholds: ArrayLike, accepted_at: ArrayLike) -> list[PrivacyCost]:
        """Return one cost per query, for `compute_epsilons` arguments of shape (queries,)."""
        # The worst case provably bounds every charge; the minimum only absorbs rounding differences.
        charges = np.minimum(self.compute_epsilons(thresholds, accepted_at), self.worst_epsilon)
        return list(map(PrivacyCost, charges.tolist(), self.compute_rhos(accepted_at).tolist(), strict=True))

    def compute_cost(self, threshold: float | None = None, accepted_at: int | None = None) -> PrivacyCost:
        if (
            threshold is None
            or not abs(threshold - self.clamp_threshold(threshold)) <= 1e-12 * self.reward_max
        ):
            raise InputError(f"`threshold` must be from -beta to reward_max - beta, got {threshold}.")
        if accepted_at is not None and not (1 <= accepted_at <= self.n and accepted_at == int(accepted_at)):
            raise InputError(f"`accepted_at` must be None or from 1 to {self.n}, got {accepted_at}.")
        return self.compute_costs([threshold], [accepted_at or 0])[0]

    def charge(self, threshold: float, accepted_at: int | None) -> float:
        """Compute the cost of releasing the threshold, the step and the text together.

        Args:
            threshold: The released threshold, in [-beta, reward_max - beta].
            accepted_at: The 1-based step of the accepted candidate, or None.

        Returns:
            The ex-post epsilon.

        Raises:
            InputError: An argument is out of range.
        """
        return self.compute_cost(threshold, accepted_at).epsilon

    @cached_property
    def worst_case_cost(self) -> PrivacyCost:
        reject_loss = self._compute_reject_loss(-self.beta)
        last_step_loss = np.maximum(self._compute_accept_loss(self.reward_max - self.beta), reject_loss)
        epsilon = _round_up_epsilon(self._clamped_loss + last_step_loss + (self.n - 1) * reject_loss)
        return PrivacyCost(float(epsilon), float(self.compute_rhos(0)))

    @property
    def worst_epsilon(self) -> float:
        return self.worst_case_cost.epsilon

    def select(self, rewards: ArrayLike, fresh_rewards: Iterable[float]) -> PrivITPOutcome:
        """Run both phases. Rewards are clipped to [0, reward_max], and NaN is treated as 0.

        Args:
            rewards: Shape (n,). They determine the threshold.
            fresh_rewards: Second-phase rewards, consumed up to the accepted one.

        Returns:
            The noisy threshold and the accepted step.

        Raises:
            InputError: `rewards` is empty or not one-dimensional.
        """
        exact_threshold = compute_itp_threshold(
            clip_rewards(to_reward_vector(rewards), self.reward_max), self.beta
        )
        threshold = float(
            self.clamp_threshold(build_gaussian_sampler(self.sigma_threshold)(float(exact_threshold)))
        )
        for step, reward in enumerate(islice(fresh_rewards, int(self.n)), start=1):
            acceptance_threshold = random.SystemRandom().uniform(threshold, self.max_acceptance_threshold)
            if (
                build_gaussian_sampler(self.sigma_reward)(float(clip_rewards(reward, self.reward_max)))
                > acceptance_threshold
            ):
                return PrivITPOutcome(threshold, step)
        return PrivITPOutcome(threshold, None)

    def select_candidate(self, candidates: CandidateSource, initial_indices: list[int]) -> Selection:
        tested_indices: list[int] = []

        def generate_rewards() -> Iterator[float]:
            while True:
                tested_indices.extend(candidates.draw_indices(1))
                yield candidates.compute_rewards(tested_indices[-1:])[0]

        outcome = self.select(candidates.compute_rewards(initial_indices), generate_rewards())
        return Selection(
            tested_indices[-1] if outcome.accepted_at else candidates.draw_indices(1)[0], *outcome
        )

    @property
    def _effective_sensitivity(self) -> float:
        return min(self.sensitivity, self.reward_max)

    @cached_property
    def _clamped_loss(self) -> Float64Array:
        scale = self.sigma_threshold
        return _compute_log_ratio(
            log_ndtr((self._effective_sensitivity - self.reward_max) / scale),
            log_ndtr(-self.reward_max / scale),
        )

    def _compute_threshold_loss(self, threshold: Float64Array) -> Float64Array:
        max_distance = np.maximum(threshold + self.beta, self.reward_max - self.beta - threshold)
        shift = np.minimum(self._effective_sensitivity, max_distance)
        interior_loss = (
            shift * (2 * max_distance - shift) / (2 * self.sigma_threshold**2) * (1 + _ROUNDING_MARGIN)
        )
        # A range endpoint written as a decimal can differ from the computed float in the last digit.
        return np.where(
            max_distance < self.reward_max * (1 - 1e-12) - self.beta * 1e-12,
            interior_loss,
            self._clamped_loss,
        )

    def _compute_accept_loss(self, threshold: ArrayLike) -> Float64Array:
        return _compute_log_ratio(
            self.compute_log_accept_probability(self._effective_sensitivity, threshold),
            self.compute_log_accept_probability(0, threshold),
        )

    def _compute_reject_loss(self, threshold: ArrayLike) -> Float64Array:
        return _compute_log_ratio(
            self.compute_log_reject_probability(self.reward_max - self._effective_sensitivity, threshold),
            self.compute_log_reject_probability(self.reward_max, threshold),
        )


MECHANISMS.register(PrivITP.name, PrivITP, order=20)


def compute_itp_threshold(rewards: ArrayLike, beta: float) -> Float64Array:
    """Solve mean relu((r - lambda) / beta) = 1 for lambda.

    Args:
        rewards: Shape (..., n).
        beta: The regularization strength.

    Returns:
        The thresholds, of shape (...).
    """
    descending = np.sort(np.asarray(rewards, float))[..., ::-1]
    n = descending.shape[-1]
    return np.asarray(((descending.cumsum(-1) - n * beta) / np.arange(1, n + 1)).max(-1))


def _round_up_epsilon(epsilon: Float64Array) -> Float64Array:
    rounded = np.ceil(epsilon * 1e9) / 1e9
    return np.asarray(rounded)


def _compute_log_ratio(larger: Float64Array | float, smaller: Float64Array | float) -> Float64Array:
    margin = _ROUNDING_MARGIN * (1 + np.abs(smaller))
    log_ratio = larger - smaller + margin
    return np.asarray(log_ratio)


def _compute_log_mean_cdf(low: Float64Array, high: Float64Array) -> Float64Array:
    """Return ln((G(high) - G(low)) / (high - low)), the log of the mean of Phi over [low, high]."""
    upper = _compute_log_cdf_integral(high)
    log_ratio = _compute_log_cdf_integral(low) - upper
    relative_mean = -np.expm1(log_ratio) / (high - low)
    log_mean = upper + np.log(relative_mean)
    return np.asarray(log_mean)


def _compute_log_cdf_integral(z: Float64Array) -> Float64Array:
    """Return ln G(z), where G(z) = z Phi(z) + phi(z) is the integral of Phi."""
    positive_z, negative_z, tail_z = np.maximum(z, 0), np.clip(z, -1e3, 0), np.minimum(z, -1e3)
    log_density = -(z**2) / 2 - math.log(2 * math.pi) / 2
    # Below -1e3 the erfcx form loses precision to cancellation, so use its asymptotic series.
    scaled_erfc = erfcx(-negative_z / math.sqrt(2))
    erfcx_term = negative_z * math.sqrt(math.pi / 2) * scaled_erfc
    series_term = -3 / tail_z**2
    log_erfcx_form = np.log1p(erfcx_term)
    log_series_form = np.log1p(series_term) - 2 * np.log(-tail_z)
    log_negative = log_density + np.where(z > -1e3, log_erfcx_form, log_series_form)
    exponent = -(positive_z**2) / 2
    density = np.exp(exponent) / math.sqrt(2 * math.pi)
    integral = positive_z * ndtr(positive_z) + density
    log_positive = np.log(integral)
    log_integral: Float64Array = np.where(z < 0, log_negative, log_positive)
    return log_integral
