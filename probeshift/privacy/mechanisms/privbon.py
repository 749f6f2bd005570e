"""PrivBoN (arXiv 2608.26324): private Best-of-N with Gumbel noise. docs/privacy.md derives its cost."""

from dataclasses import dataclass
from fractions import Fraction
from functools import cached_property

from pydantic import Field
lazy import numpy as np
lazy from numpy.typing import ArrayLike

from probeshift.privacy.accounting import PrivacyCost
from probeshift.privacy.mechanism import (
    MECHANISMS,
    CandidateSource,
    Mechanism,
    MechanismSettings,
    Scale,
    Selection,
    to_reward_vector,
)
lazy from probeshift.privacy.noise import build_softmax_sampler


class PrivBoNSettings(MechanismSettings):
    sigma: Scale = Field(
        default=0.25, description="Scale of the Gumbel noise. epsilon = 2 sensitivity / sigma."
    )
    max_query_epsilon: float = Field(default=1.0, gt=0, description="Maximum epsilon per PrivBoN query.")


@dataclass(frozen=True, kw_only=True)
class PrivBoN(Mechanism):
    """The argmax of reward + Gumbel(0, sigma), which is the exponential mechanism."""

    name = "privbon"
    display_name = "PrivBoN"
    settings_class = PrivBoNSettings
    sigma_fields = ("sigma",)
    scores_all_candidates = True

    sigma: float

    @cached_property
    def worst_case_cost(self) -> PrivacyCost:
        # Exact decimal arithmetic makes 2 * 0.1 / 0.25 equal 0.8.
        epsilon = 2 * Fraction(str(self.sensitivity)) / Fraction(str(self.sigma))
        return PrivacyCost(float(epsilon), float(epsilon**2 / 8))

    @property
    def epsilon(self) -> float:
        return self.worst_case_cost.epsilon

    @property
    def rho(self) -> float:
        return self.worst_case_cost.rho

    def select(self, rewards: ArrayLike) -> int:
        """Sample from softmax(rewards / sigma).

        Args:
            rewards: Shape (candidates,). NaN is treated as 0.

        Returns:
            The index of the selected candidate.

        Raises:
            InputError: `rewards` is empty or not one-dimensional.
        """
        return build_softmax_sampler(self.sigma)(np.nan_to_num(to_reward_vector(rewards)).tolist())

    def select_candidate(self, candidates: CandidateSource, initial_indices: list[int]) -> Selection:
        return Selection(initial_indices[self.select(candidates.compute_rewards(initial_indices))])


MECHANISMS.register(PrivBoN.name, PrivBoN, order=10)
