"""The stored results of the alignment experiment."""

from typing import Literal

from probeshift.experiments.notes import NoteText
from probeshift.experiments.outcome import HypothesisOutcome
from probeshift.experiments.private_best_of_n.analysis import reasons
from probeshift.experiments.private_best_of_n.config import MechanismName
from probeshift.experiments.private_best_of_n.records import (
    CurvePoint,
    IntervalBounds,
    SensitivityBasis,
    SweepPoint,
)
from probeshift.privacy.config import AccountingRule, PrivateMechanismName
from probeshift.schema import Record

SIMULATION_NOTICE = reasons.SIMULATION.format()


class PoolRecord(Record):
    pool: str
    reward_model: str


class CurveSummary(CurvePoint, PoolRecord):
    mechanism: MechanismName
    above_pool_size: bool
    """n exceeds some prompt's candidates, so the curve shows the pool's limit and not the policy's."""


class SpendingSummary(PoolRecord):
    """One mechanism deployed under one rule. Numbers are means over seeds."""

    mechanism: PrivateMechanismName
    rule: AccountingRule
    sensitivity_basis: SensitivityBasis
    queries: float
    queries_range: tuple[int, int]
    epsilon_spent: float
    accuracy: float | None
    capped: bool
    """The simulation stopped at `deploy_max_queries`, so `queries` is a lower bound."""


class BudgetSummary(Record):
    rule: AccountingRule
    epsilon: float
    delta: float
    """Spent only under a rule that uses delta; the others are pure DP."""
    sensitivity: float
    sensitivity_basis: SensitivityBasis
    """Proven only if it is for every pool and reward model."""
    unit: str
    relation: str
    deploy_n: int
    private: Literal[False] = False
    notice: NoteText = SIMULATION_NOTICE
    spending: list[SpendingSummary] = []


class ScalingSummary(PoolRecord):
    """The mapping from one reward model's scores to rewards. `reason` is set if there is none."""

    bounds: IntervalBounds | None = None
    gold_bounds: IntervalBounds = (0.0, 1.0)
    clipped_share: float = 0.0
    missing_share: float = 0.0
    smallest_pool: int = 0
    head_sensitivity: float | None = None
    sensitivity_basis: SensitivityBasis
    base_accuracy: float | None = None
    base_proxy_reward: float | None = None
    reason: NoteText | None = None


class SweepSummary(SweepPoint, PoolRecord):
    best_beta: bool = False
    """PrivITP's beta with the highest dev accuracy at this sigma."""


class Crossover(PoolRecord):
    sigma: float
    n: int | None
    """The n from which PrivBoN's mean accuracy stays above BoN's; null if it ends no higher."""


class NoiseComparison(PoolRecord):
    """Gumbel noise at the frozen sigma beside Gaussian noise of the same variance."""

    n: int
    gumbel_accuracy: float
    gaussian_accuracy: float
    gumbel_proxy_reward: float
    gaussian_proxy_reward: float


class MatchedRhoComparison(PoolRecord):
    """The contrast of A3 with PrivBoN's sigma set for equal mean rho. It is descriptive."""

    rho: float
    privbon_sigma: float
    privbon_accuracy: float
    privitp_accuracy: float
    difference: float
    """PrivITP minus PrivBoN."""
    interval: IntervalBounds | None
    equal_sigma_difference: float


class OutputPerturbationSummary(PoolRecord):
    """BoN at `deploy_n` on a head made private once, at the plan's (epsilon, delta), with no query limit."""

    rho: float
    tau: float
    accuracy: float
    accuracy_range: IntervalBounds
    """Over draws of the noise, of which a real release gets one."""
    proxy_reward: float


class EqualGainComparison(PoolRecord):
    """The query count that the budget admits at the proxy gain of the frozen PrivITP."""

    mechanism: PrivateMechanismName
    rule: AccountingRule
    delta: float
    """0 under the pure rules."""
    sigma: float
    proxy_gain: float
    accuracy: float
    queries: float
    ratio: float | None
    """To PrivITP under `baseline_rule`; null if that answered nothing, or a count was capped."""
    baseline_rule: AccountingRule = "fsrc"
    """The rule under which PrivITP answers most at this row's delta. Method 1 always uses delta 0."""


class RegretSummary(PoolRecord):
    """Means over the held-out prompts that have a candidate with a nonzero true reward, in accuracy units."""

    prompts: int
    n: int
    reward_error: float
    """e: the root mean square of reward / reward_max minus true reward."""
    coverage: float
    """C: the inverse of the fraction of candidates that have the best true reward."""
    skyline: float
    """sqrt(C) e / 4: the regret that no selection rule avoids against the worst reward with that error."""
    bound: float
    """3 sqrt(C) e: the paper's upper bound at the optimal sigma."""
    regret: dict[MechanismName, float]
    """The best candidate's true reward minus the selected one's."""


class AlignmentSummary(Record):
    hypotheses: list[HypothesisOutcome]
    """The plan's hypotheses, each with a member for every pool and reward model."""
    curves: list[CurveSummary] = []
    budget: BudgetSummary
    scaling: list[ScalingSummary] = []
    sweeps: list[SweepSummary] = []
    crossovers: list[Crossover] = []
    noise: list[NoiseComparison] = []
    matched_rho: list[MatchedRhoComparison] = []
    output_perturbation: list[OutputPerturbationSummary] = []
    equal_gain: list[EqualGainComparison] = []
    regret: list[RegretSummary] = []
