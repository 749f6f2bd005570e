"""The alignment experiment's stored rows.

Values describe held-out prompts unless their name has `dev`. A per-prompt list follows the order of the ids
in the plan. A row that is `not measurable` keeps every default.
"""

from collections.abc import Iterable
from typing import Literal

from probeshift.experiments.private_best_of_n.config import MechanismName
from probeshift.privacy.config import AccountingRule, PrivacySettings, PrivateMechanismName
from probeshift.schema import BaseRow, Record

IntervalBounds = tuple[float, float]
SensitivityBasis = Literal["proven", "assumed"]

GAUSSIAN_ABLATION = "gaussian"
"""The name of PrivBoN with Gaussian noise, which is swept but is not a mechanism."""


class CurvePoint(Record):
    """Means over prompts at one n, with bootstrap intervals."""

    n: int
    accuracy: float
    accuracy_interval: IntervalBounds
    lift: float
    """Accuracy minus the base policy's."""
    lift_interval: IntervalBounds
    proxy_reward: float
    """The selected candidate's score, scaled and clipped into [0, reward_max]."""
    proxy_reward_interval: IntervalBounds
    win_rate: float
    """The probability of a higher raw score than a base sample; ties count 1/2."""
    win_rate_interval: IntervalBounds
    hacking_gap: float
    """Proxy minus true reward, both on [0, reward_max]."""
    hacking_gap_interval: IntervalBounds
    samples: float
    """Candidates scored for one query: n, or n + E[t] for ITP and PrivITP."""


class SweepPoint(Record):
    """One noise level at `deploy_n`. `gaussian` is PrivBoN with Gaussian noise instead of Gumbel."""

    mechanism: Literal["privbon", "gaussian", "privitp"]
    sigma: float
    beta: float | None = None
    accuracy: float
    accuracy_interval: IntervalBounds
    dev_accuracy: float
    proxy_reward: float
    samples: float
    epsilon: float | None = None
    """The worst-case cost per query; None for the Gaussian ablation."""


class LedgerSummary(Record):
    """The link between a ledger file and the deployment that wrote it."""

    mechanism: PrivateMechanismName
    label: str
    entries: int
    last_hash: str
    queries: int
    spent: float
    """In epsilon."""


class DeploymentRecord(Record):
    """One mechanism under one rule. Each list has one entry per seed."""

    mechanism: PrivateMechanismName
    rule: AccountingRule
    queries: list[int]
    spent: list[float]
    """In epsilon."""
    accuracy: list[float | None]
    """Null where no query was admitted."""
    capped: bool
    """Whether any seed reached `deploy_max_queries` before exhausting the budget."""


class PoolRow(BaseRow):
    pool: str
    reward_model: str


class SetupRow(PoolRow):
    """The reward scaling and the base policy's results."""

    kind: Literal["setup"] = "setup"
    bounds: IntervalBounds | None = None
    """The raw scores that map to 0 and reward_max, from dev prompts."""
    gold_bounds: IntervalBounds = (0.0, 1.0)
    """The true rewards that map to accuracy 0 and 1: the dev extremes if any grade is outside [0, 1]."""
    clipped_share: float = 0.0
    missing_share: float = 0.0
    smallest_pool: int = 0
    """The minimum candidate count over held-out prompts."""
    head_sensitivity: float | None = None
    """The head's proven sensitivity on these bounds, if it has one for the plan's unit and relation."""
    base_proxy_reward: float | None = None
    base_accuracy: list[float] = []
    dev_base_accuracy: list[float] = []
    best_accuracy: list[float] = []
    """The maximum true reward among each prompt's candidates."""
    coverage: list[float] = []
    """The inverse of the fraction of each prompt's candidates that have `best_accuracy`."""
    reward_error: list[float] = []
    """The root mean square of reward / reward_max minus true reward, over each prompt's candidates."""


class CurveRow(PoolRow):
    """One mechanism at the frozen noise, over every n."""

    kind: Literal["curve"] = "curve"
    mechanism: MechanismName
    points: list[CurvePoint] = []
    dev_accuracy: list[float] = []
    """The mean over dev prompts at each n."""
    prompt_accuracy: dict[str, list[float]] = {}
    """Per-prompt accuracy at those n that a hypothesis compares."""
    dev_prompt_accuracy: list[float] = []
    """Per-prompt accuracy at `compare_n`. Stored only for ITP, for the precondition of method 1's A4."""
    prompt_curves: list[list[float]] = []
    """Per-prompt accuracy at each n. Stored only for BoN, for A1."""


class SweepRow(PoolRow):
    kind: Literal["sweeps"] = "sweeps"
    points: list[SweepPoint] = []
    privbon_accuracy: list[list[float]] = []
    """PrivBoN's mean accuracy for each swept sigma, at each n."""
    gaussian: list[CurvePoint] = []
    """PrivBoN's curve with Gaussian noise of the same variance."""


class MatchedBaseline(Record):
    """PrivBoN with its noise set to match PrivITP in one respect."""

    sigma: float
    epsilon: float
    rho: float
    proxy_reward: float
    prompt_accuracy: list[float]


class MatchRow(PoolRow):
    """The frozen PrivITP's cost at `compare_n`, and PrivBoN matched to it in three ways."""

    kind: Literal["matches"] = "matches"
    privitp_worst_epsilon: float | None = None
    privitp_mean_rho: float | None = None
    equal_sigma: MatchedBaseline | None = None
    equal_rho: MatchedBaseline | None = None
    """Null when its sigma is too small to simulate."""
    equal_gain: MatchedBaseline | None = None
    """At `deploy_n`. Null when PrivITP gains no proxy reward, or more than any PrivBoN does."""
    equal_gain_queries: dict[AccountingRule, int] = {}


class BaselineRow(PoolRow):
    """Output perturbation: BoN with a linear head whose weights are perturbed once with the total budget."""

    kind: Literal["baseline"] = "baseline"
    rho: float | None = None
    tau: float | None = None
    accuracy: list[float] = []
    """At `deploy_n`, for each draw of the weights' noise."""
    proxy_reward: list[float] = []


class DeploymentRow(PoolRow):
    kind: Literal["deployment"] = "deployment"
    deployments: list[DeploymentRecord] = []
    ledgers: list[LedgerSummary] = []
    """The frozen rule's first seed, for each private mechanism."""
    privitp_worst_epsilon: float | None = None
    privitp_prompt_epsilon: list[float] = []
    """The expected realized epsilon of one PrivITP query on each prompt."""


AlignmentRow = SetupRow | CurveRow | SweepRow | MatchRow | BaselineRow | DeploymentRow


def get_sensitivity_basis(privacy: PrivacySettings, head_sensitivity: float | None) -> SensitivityBasis:
    """Return `proven` if clipping or `head_sensitivity` bounds the sensitivity by `privacy.sensitivity`."""
    proven = privacy.reward_max if head_sensitivity is None else min(head_sensitivity, privacy.reward_max)
    return "proven" if proven <= privacy.sensitivity else "assumed"


def select_best_n(n: list[int], dev_accuracy: list[float]) -> int:
    """Return the smallest value in `n` with the maximum `dev_accuracy`."""
    return n[dev_accuracy.index(max(dev_accuracy))]


def list_ledger_summaries(rows: Iterable[BaseRow]) -> list[LedgerSummary]:
    """Return the ledger summaries of the deployment rows among `rows`."""
    return [summary for row in rows if isinstance(row, DeploymentRow) for summary in row.ledgers]
