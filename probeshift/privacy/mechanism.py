"""The interface of a private selection mechanism, and its registry."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, fields, replace
from types import MappingProxyType
from typing import Annotated, ClassVar, NamedTuple, Protocol, Self

from pydantic import Field
lazy import numpy as np
lazy from numpy.typing import ArrayLike, NDArray

from probeshift.errors import InputError
from probeshift.privacy.accounting import PrivacyCost
from probeshift.registry import Registry
from probeshift.schema import Section

type Float64Array = NDArray[np.float64]

# Parameters in this range cause no overflow, underflow or loss of precision in any cost.
MIN_SCALE, MAX_SCALE = 1e-9, 1e9
Scale = Annotated[float, Field(ge=MIN_SCALE, le=MAX_SCALE)]


class MechanismSettings(Section):
    """The `[privacy.NAME]` table of a plan. A subclass declares `max_query_epsilon` and a default per field."""


class CandidateSource(Protocol):
    """The candidate replies of one query, identified by index."""

    def draw_indices(self, count: int) -> list[int]:
        """Draw `count` new candidates. This reads no reward."""

    def compute_rewards(self, indices: list[int]) -> list[float]:
        """Return the private rewards of the candidates at `indices`, in [0, reward_max]."""


class Selection(NamedTuple):
    """The selected candidate and the released values that determine its cost."""

    candidate_index: int
    threshold: float | None = None
    accepted_at: int | None = None


@dataclass(frozen=True, kw_only=True)
class Mechanism(ABC):
    """A differentially private selection rule. It tracks no budget; `Selector` does.

    The dataclass fields are positive numbers, which ledgers store under the fields' names.
    """

    name: ClassVar[str]
    """The name in plans and ledgers."""
    display_name: ClassVar[str]
    settings_class: ClassVar[type[MechanismSettings]]
    sigma_fields: ClassVar[tuple[str, ...]]
    """The noise scales. The worst-case cost must not increase with them."""
    scores_all_candidates: ClassVar[bool] = False
    """Whether a candidate list is scored in full. Otherwise n candidates are drawn with replacement."""

    sensitivity: float

    def __post_init__(self) -> None:
        for field in fields(self):
            value = getattr(self, field.name)
            if not MIN_SCALE <= value <= MAX_SCALE:
                raise InputError(f"`{field.name}` must be from {MIN_SCALE:g} to {MAX_SCALE:g}, got {value}.")

    @property
    @abstractmethod
    def worst_case_cost(self) -> PrivacyCost:
        """The maximum of `compute_cost` over all outcomes."""

    @abstractmethod
    def select_candidate(self, candidates: CandidateSource, initial_indices: list[int]) -> Selection:
        """Select a candidate with exact, unseeded noise.

        Args:
            candidates: The source of rewards and of further candidates.
            initial_indices: The candidates that were drawn before the query was admitted.

        Returns:
            The selected index and the other released values.
        """

    def compute_cost(self, threshold: float | None = None, accepted_at: int | None = None) -> PrivacyCost:
        """Return the realized cost of an outcome. The default is the worst case for every outcome."""
        return self.worst_case_cost

    def replace_sigma(self, sigma: float) -> Self:
        """Return a copy with every noise scale set to `sigma`."""
        return replace(self, **dict.fromkeys(self.sigma_fields, sigma))


MECHANISMS: Registry[type[Mechanism]] = Registry("mechanism", "probeshift.privacy.mechanisms")

type MechanismOverrides = Mapping[str, type[Mechanism]]
"""By mechanism name, the classes of an earlier method version whose costs differ from the registered ones."""
NO_OVERRIDES: MechanismOverrides = MappingProxyType({})


def get_mechanism_class(name: str, overrides: MechanismOverrides = NO_OVERRIDES) -> type[Mechanism]:
    """Return the class of mechanism `name`, from `overrides` if it is listed there.

    Raises:
        InputError: `name` is neither overridden nor registered.
    """
    return overrides.get(name) or MECHANISMS.get(name)


def clip_rewards(rewards: ArrayLike, reward_max: float) -> Float64Array:
    """Clip `rewards` to [0, `reward_max`]. NaN becomes 0, since an exception would leak a private score."""
    values = np.asarray(rewards, float)
    nonnegative = np.fmax(values, 0)
    clipped = np.fmin(nonnegative, reward_max)
    return np.asarray(clipped)


def to_reward_vector(rewards: ArrayLike) -> Float64Array:
    """Convert `rewards` to a float array of shape (candidates,).

    Raises:
        InputError: `rewards` is empty or not one-dimensional.
    """
    vector = np.asarray(rewards, float)
    if vector.ndim != 1 or not vector.size:
        raise InputError(f"`rewards` has shape {vector.shape}.", "Pass a flat list of at least one reward.")
    return vector
