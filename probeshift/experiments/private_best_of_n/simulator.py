"""The simulation interface of a selection mechanism, and its registry.

A private mechanism's simulator has the name of its class in `probeshift.privacy.mechanisms`.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar, NamedTuple

lazy import numpy as np

from probeshift.experiments.private_best_of_n.config import AlignmentSettings
from probeshift.privacy.accounting import PrivacyCost
from probeshift.privacy.config import PrivacySettings
from probeshift.privacy.mechanism import MECHANISMS, Float64Array, Mechanism
from probeshift.registry import Registry
lazy from probeshift.experiments.private_best_of_n.selection_probabilities.prompts import (
    ACCURACY_INDEX,
    PROXY_REWARD_INDEX,
    ExpectedOutcome,
    PromptSet,
    RankedPrompt,
)
lazy from probeshift.experiments.private_best_of_n.selection_probabilities.thresholds import ThresholdSamples

_QUERIES_PER_BATCH = 32


@dataclass(frozen=True)
class CurveInputs:
    """The inputs that all simulators of one pool and reward model receive."""

    prompt_set: PromptSet
    n: Sequence[int]
    privacy: PrivacySettings
    threshold_draws: int

    @cached_property
    def itp_thresholds(self) -> ThresholdSamples:
        """Threshold samples, drawn once for both ITP and PrivITP."""
        return ThresholdSamples.draw_samples(
            self.prompt_set.prompts, self.n, self.privacy.privitp.beta, self.threshold_draws
        )


class SimulatedQuery(NamedTuple):
    accuracy: float
    cost: PrivacyCost
    threshold: float | None = None
    accepted_at: int | None = None


class Simulator(ABC):
    """Computes the expected outcome of one mechanism on a scored pool."""

    name: ClassVar[str]
    stores_dev_prompt_accuracy: ClassVar[bool] = False
    stores_prompt_curves: ClassVar[bool] = False

    @property
    @abstractmethod
    def display_name(self) -> str:
        """The name in tables and figures."""

    @abstractmethod
    def compute_outcome(self, inputs: CurveInputs) -> ExpectedOutcome:
        """Return the expected outcome for every prompt and every value of `inputs.n`."""

    def list_stored_n(self, settings: AlignmentSettings, dev_accuracy: list[float]) -> list[int]:
        """Return the values of n at which per-prompt accuracy is stored, given the dev accuracy at each n."""
        return [settings.get_compare_n()]


class PrivateSimulator[MechanismType: Mechanism](Simulator):
    """Also simulates queries with seeded noise, for deployment under a budget."""

    @property
    def display_name(self) -> str:
        return MECHANISMS.get(self.name).display_name

    @abstractmethod
    def simulate_query_batch(
        self, prompts: Sequence[RankedPrompt], mechanism: MechanismType, n: int, rng: np.random.Generator
    ) -> list[SimulatedQuery]:
        """Simulate a nonempty batch of independent queries with `n` candidates each."""


SIMULATORS: Registry[Simulator] = Registry("mechanism", "probeshift.experiments.private_best_of_n.simulators")


def get_display_name(name: str) -> str:
    """Return the display name of mechanism `name`, or `name` itself if it is not registered."""
    return SIMULATORS.get(name).display_name if name in SIMULATORS else name


def draw_candidate_batch(
    prompts: Sequence[RankedPrompt], candidate_count: int, rng: np.random.Generator
) -> tuple[Float64Array, Float64Array]:
    """Draw a batch of prompts, and candidates for each, both with replacement.

    Args:
        prompts: The prompts to draw from.
        candidate_count: The number of candidates per query.
        rng: The seeded generator.

    Returns:
        The proxy rewards and the true rewards, each of shape (queries, candidate_count).
    """
    batch = [prompts[index] for index in rng.integers(len(prompts), size=_QUERIES_PER_BATCH).tolist()]
    pool_sizes = np.array([[len(prompt.rewards)] for prompt in batch])
    indices = rng.integers(pool_sizes, size=(_QUERIES_PER_BATCH, candidate_count))
    values = np.array([prompt.values.take(row, axis=1) for prompt, row in zip(batch, indices, strict=True)])
    return values[:, PROXY_REWARD_INDEX], values[:, ACCURACY_INDEX]


def generate_simulated_queries(
    prompts: Sequence[RankedPrompt], mechanism: Mechanism, n: int, seed: int
) -> Iterator[SimulatedQuery]:
    """Yield an infinite, seeded stream of queries.

    Args:
        prompts: The prompts to draw from.
        mechanism: The private mechanism that answers.
        n: The number of candidates per query.
        seed: The seed of all draws.

    Raises:
        InputError: No simulator is registered for `mechanism`.
    """
    simulator, rng = SIMULATORS.get(mechanism.name), np.random.default_rng(seed)
    if not isinstance(simulator, PrivateSimulator):
        raise TypeError(
            f"The simulator of the private mechanism {mechanism.name!r} must be a PrivateSimulator."
        )
    while True:
        yield from simulator.simulate_query_batch(prompts, mechanism, n, rng)
