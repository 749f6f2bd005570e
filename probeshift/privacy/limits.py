"""Per-query costs and query counts under given privacy settings, and the validation of those settings."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import lru_cache

from pydantic import ValidationError
from pydantic_core import InitErrorDetails

from probeshift.errors import InputError
from probeshift.privacy.accounting import ACCOUNTANTS
from probeshift.privacy.config import OUTPUT_PERTURBATION, PrivacySettings
from probeshift.privacy.mechanism import MAX_SCALE, MECHANISMS, MIN_SCALE, Mechanism

_THREE_DIGIT_VALUES_PER_DECADE = 900


@dataclass(frozen=True)
class MechanismLimits:
    mechanism: str
    worst_epsilon: float
    worst_rho: float
    max_query_epsilon: float
    min_sigma: float
    """The minimum common value of all noise scales, to three digits, that satisfies `max_query_epsilon`."""
    query_counts: dict[str, int]
    """By accounting rule, the number of worst-case queries that the budget admits."""

    @property
    def is_within_max_query_epsilon(self) -> bool:
        return self.worst_epsilon <= self.max_query_epsilon


def compute_mechanism_limits(
    privacy: PrivacySettings, n: int, mechanism_names: Iterable[str] | None = None
) -> dict[str, MechanismLimits]:
    """Compute the worst-case cost and query counts of mechanisms.

    Args:
        privacy: The budget and the mechanisms' settings.
        n: The number of candidates per query.
        mechanism_names: Defaults to all registered mechanisms.

    Returns:
        The limits by mechanism name.
    """
    limits = {}
    for name in MECHANISMS.list_names() if mechanism_names is None else mechanism_names:
        mechanism, max_query_epsilon = privacy.build_mechanism(name, n), privacy.get_max_query_epsilon(name)
        cost = mechanism.worst_case_cost
        limits[name] = MechanismLimits(
            mechanism=name,
            worst_epsilon=cost.epsilon,
            worst_rho=cost.rho,
            max_query_epsilon=max_query_epsilon,
            min_sigma=find_min_sigma(mechanism.replace_sigma(1.0), max_query_epsilon),
            query_counts={
                rule: privacy.create_accountant(rule).count_worst_case_queries(cost)
                for rule in ACCOUNTANTS.list_names()
            },
        )
    return limits


def validate_privacy_settings(
    privacy: PrivacySettings, n: int, mechanism_names: Iterable[str] | None = None
) -> None:
    """Check that each mechanism can answer a query. The arguments are those of `compute_mechanism_limits`.

    Raises:
        InputError: A name is not registered, or a worst-case cost exceeds `max_query_epsilon` or the budget.
    """
    ACCOUNTANTS.validate_names([privacy.rule])
    for name, limits in compute_mechanism_limits(privacy, n, mechanism_names).items():
        sigma_keys = f"privacy.{name}.{' and '.join(MECHANISMS.get(name).sigma_fields)}"
        if not limits.is_within_max_query_epsilon:
            raise InputError(
                f"One {name} query can cost epsilon {limits.worst_epsilon:.6g}, "
                f"above privacy.{name}.max_query_epsilon = {limits.max_query_epsilon:g}.",
                f"Raise {sigma_keys} to at least {limits.min_sigma:g}, or raise max_query_epsilon.",
            )
        if not limits.query_counts[privacy.rule]:
            raise InputError(
                f"privacy.epsilon = {privacy.epsilon:g} admits no {name} query under {privacy.rule}: "
                f"one can cost epsilon {limits.worst_epsilon:.6g} (rho {limits.worst_rho:.6g}).",
                f"Raise privacy.epsilon, or raise {sigma_keys}.",
            )


def validate_draft_names(privacy: PrivacySettings, release_mechanism: str | None) -> None:
    """Check a draft's accounting rule, mechanism tables and `release.mechanism` against the registries.

    Raises:
        ValidationError: A name is not registered or a table is invalid. Locations are relative to the draft.
    """
    errors: list[InitErrorDetails] = []

    def add_error(location: tuple[str | int, ...], message: str) -> None:
        errors.append({"type": "value_error", "loc": location, "input": None, "ctx": {"error": message}})

    for location, validate_names, name in (
        (("privacy", "rule"), ACCOUNTANTS.validate_names, privacy.rule),
        (("release", "mechanism"), _validate_release_mechanisms, release_mechanism),
    ):
        try:
            validate_names([] if name is None else [name])
        except InputError as error:
            add_error(location, str(error))
    for name in privacy.list_configured_mechanisms():
        try:
            privacy.get_mechanism_settings(name)
        except InputError as error:
            add_error(("privacy", name), str(error))
        except ValidationError as error:
            for details in error.errors():
                add_error(("privacy", name, *details["loc"]), details["msg"])
    if errors:
        raise ValidationError.from_exception_data("Draft", errors)


def _validate_release_mechanisms(names: Iterable[str]) -> None:
    valid_names = [OUTPUT_PERTURBATION, *MECHANISMS.list_names()]
    for name in set(names) - set(valid_names):
        raise InputError(f"Unknown mechanism {name!r}.", f"Choose from: {', '.join(valid_names)}.")


@lru_cache(maxsize=256)
def find_min_sigma(mechanism: Mechanism, max_query_epsilon: float) -> float:
    """Return the minimum noise scale, to three digits, at which a query costs at most `max_query_epsilon`."""
    return bisect_sigma(mechanism, lambda noised: noised.worst_case_cost.epsilon <= max_query_epsilon)


def bisect_sigma(mechanism: Mechanism, is_admissible: Callable[[Mechanism], bool]) -> float:
    """Return the minimum admissible noise scale with three significant digits, so that its display is exact."""

    def get_sigma(rank: int) -> float:
        decade, offset = divmod(rank, _THREE_DIGIT_VALUES_PER_DECADE)
        return float(f"{100 + offset}e{decade - 2}")

    low = _THREE_DIGIT_VALUES_PER_DECADE * round(math.log10(MIN_SCALE)) - 1
    high = _THREE_DIGIT_VALUES_PER_DECADE * round(math.log10(MAX_SCALE))
    while high - low > 1:
        middle = (low + high) // 2
        if is_admissible(mechanism.replace_sigma(get_sigma(middle))):
            high = middle
        else:
            low = middle
    return get_sigma(high)
