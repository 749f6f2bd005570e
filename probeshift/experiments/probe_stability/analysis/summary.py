"""The benchmark's stored results. Everything but `cells`, `probes` and `pac` is about held-out concepts."""

from typing import Literal

from probeshift.data.pins import ConceptRole
from probeshift.experiments.components import PredictorKind
from probeshift.experiments.notes import NoteText
from probeshift.experiments.outcome import HypothesisOutcome
from probeshift.experiments.probe_stability.config import PredictionTarget
from probeshift.experiments.probe_stability.transfer.summary import DomainAccuracy, TransferEstimates
from probeshift.models.config import Pooling
from probeshift.schema import Record
from probeshift.stats.estimate import Estimate

PAC_COMPONENTS = ("raptor", "augmentation")

LeaderboardScope = Literal["overall", "shift_type", "two_class"]
ComparisonAxis = Literal["estimators", "models", "layers"]


class CellSummary(Record):
    """One shift's ground truth, averaged over seeds. A value is null where it is not measurable."""

    concept: str
    shift: str
    model: str
    estimator: str
    layer: int | None = None
    """The 1-based index of the block. Like `pooling`, null in format 1."""
    pooling: Pooling | None = None
    role: ConceptRole
    id_accuracy: float | None = None
    ood_accuracy: float | None = None
    accuracy_drop: float | None = None
    retention: float | None = None
    rotation: float | None = None
    rotation_raw: float | None = None
    rotation_covariance: float | None = None
    """Rotation under the inner product of the in-distribution covariance."""
    id_auroc: float | None = None
    ood_auroc: float | None = None
    flip_rate: float | None = None
    mixed_drop: float | None = None
    mahalanobis: float | None = None
    reason: NoteText | None = None
    """Why `rotation` is null."""

    @property
    def is_at_chance(self) -> bool:
        """Whether the probe failed an accuracy gate. Such a probe has no accuracy to lose, so figures mask it."""
        return self.id_accuracy is not None and self.retention is None


class ProbeSummary(Record):
    """The seed means of one probe's measurements that need no shifted data."""

    concept: str
    model: str
    estimator: str
    layer: int | None = None
    pooling: Pooling | None = None
    role: ConceptRole
    predictors: dict[str, float | None]
    pstat_flip_rate: float | None = None
    placebo_rotation: float | None = None
    placebo_rotation_raw: float | None = None
    dropped_items: int = 0


class LeaderboardRow(Record):
    """How well one predictor ranks stability. Within a target and scope, the best rho comes first."""

    predictor: str
    kind: PredictorKind
    target: PredictionTarget
    scope: LeaderboardScope
    shift_type: str | None = None
    """Set when the scope is `shift_type`."""
    rho: float | None = None
    """Partial Spearman given the class count and the training-row count. Under method 1, raw Spearman."""
    rho_lower: float | None = None
    rho_upper: float | None = None
    tau: float | None = None
    tau_lower: float | None = None
    tau_upper: float | None = None
    concepts: int = 0
    raw_rho: float | None = None
    """Spearman's rho with no controls. Like `rho_given_accuracy`, null under method 1."""
    rho_given_accuracy: Estimate | None = None
    """`rho` with in-distribution accuracy as a further control."""


class PlaceboResult(Record):
    """The rotation that one estimator shows when nothing has shifted."""

    estimator: str
    rotation: Estimate | None
    rotation_raw: float | None
    concepts: int
    passed: bool


class Exclusion(Record):
    """Data that a statistic excludes."""

    what: Literal["cells", "shift type", "estimator", "stratum", "items"]
    """A `stratum` row that names only a shift type and an estimator covers every model, layer and pooling."""
    name: str
    of: str
    """The measure that excludes it, or `everything`."""
    reason: NoteText
    count: int = 1


class PacScale(Record):
    """The dev mean and standard deviation that standardize one PAC component under one estimator."""

    estimator: str
    predictor: str
    mean: float
    deviation: float


class PacCandidate(Record):
    alpha: float
    rho: float


class PacTuning(Record):
    """PAC's tuned values. They come from dev concepts alone."""

    alpha: float | None = None
    reason: NoteText | None = None
    """Why there is no alpha, and so no PAC."""
    dev_concepts: list[str] = []
    scales: list[PacScale] = []
    candidates: list[PacCandidate] = []


class PacComparison(Record):
    """H3's effect sizes against one component. Errors are mean absolute rank errors, as fractions."""

    part: str
    concepts: int
    pac_error: float
    part_error: float
    cliffs_delta: Estimate
    cohens_d: float | None
    p_pac_better: float
    p_part_better: float


class PredictorRanking(Record):
    """One of the predictor rankings that H4 compares."""

    axis: ComparisonAxis
    level: str
    rho: dict[str, float]
    """Best first."""


class ProbeSelection(Record):
    """How well one predictor orders the probes of one concept along one axis, by shifted accuracy."""

    axis: ComparisonAxis
    predictor: str
    tau: Estimate
    tau_minus_default: Estimate | None
    """The default is the order of the levels on dev concepts."""
    tau_minus_accuracy: Estimate | None
    """Against ordering by in-distribution accuracy."""
    accuracy_gain: Estimate | None
    """The shifted accuracy of the predictor's choice minus that of the default's choice."""
    families: int


class EntailmentSummary(Record):
    """The entailment rate of one shift type, and the fraction that the filter kept."""

    shift_type: str
    rewrites: int
    kept: int
    kept_share: float | None
    judged: int
    entailed: Estimate | None


class ValidationFold(Record):
    """The predictor and alpha selected without the scored concept and, in one scheme, its shift type."""

    scored_concept: str
    """The concepts of one family are scored together, and joined by commas."""
    scored_shift_types: list[str]
    training_concepts: list[str]
    training_shift_types: list[str]
    winner: str | None
    alpha: float | None


class OutOfFoldScore(Record):
    """The out-of-fold accuracy of a linear calibration."""

    procedure: str
    """A predictor; `winner`, the best one of each fold; or `pac_retuned`, PAC with each fold's alpha."""
    rho: float | None
    """Only under method 1: it is biased downward, since omitting a high value lowers its own prediction."""
    error: float
    """The mean absolute error."""
    baseline_error: float
    """The mean absolute error of predicting the training mean."""
    cells: int


class CrossValidationResult(Record):
    scheme: Literal["leave one concept out", "leave one shift type out"]
    target: PredictionTarget
    reason: NoteText | None = None
    """Why there are no folds."""
    folds: list[ValidationFold] = []
    scores: list[OutOfFoldScore] = []


class MeasureCorrelation(Record):
    """The rho between two measures, formed as on the leaderboard."""

    first: str
    second: str
    rho: Estimate | None
    concepts: int


class CosineComparison(Record):
    """Rotation by the plain cosine against rotation by the covariance cosine, on cells that have both."""

    plain_mean: float | None = None
    covariance_mean: float | None = None
    agreement: Estimate | None = None
    plain_with_drop: Estimate | None = None
    covariance_with_drop: Estimate | None = None
    concepts: int = 0


class PacDispersionComparison(Record):
    """The rho of PAC and of `dispersion` with the plan's target, on paraphrases."""

    pac: Estimate | None = None
    dispersion: Estimate | None = None
    difference: Estimate | None = None
    concepts: int = 0


class ModelCorrelation(Record):
    """One predictor's rho within one model, for the plan's target."""

    model: str
    family: str
    parameters: int
    predictor: str
    rho: Estimate | None
    concepts: int


class SizeSlope(Record):
    """The change in accuracy drop for ten times the parameters."""

    slope: Estimate
    p: float | None
    """Two-sided, and not corrected for multiplicity."""
    concepts: int
    cells: int


class InverseScalingResult(Record):
    family: str
    models: list[str]
    """Smallest first."""
    id_trained: SizeSlope | None
    mixed_trained: SizeSlope | None
    difference: SizeSlope | None
    """ID-trained minus mixed-trained, on cells that have both."""
    reading: NoteText


class NoShiftPoint(Record):
    concept: str
    model: str
    raptor: float
    rotation: float
    rotation_raw: float


class NoShiftAnalysis(Record):
    """The rho of `raptor` with the negated raw and corrected placebo rotations."""

    estimator: str
    raw: Estimate | None
    corrected: Estimate | None
    concepts: int
    points: list[NoShiftPoint]


class SecondaryAnalyses(Record):
    """Descriptive statistics. No interval is corrected for multiplicity."""

    drop_against_rotation: list[MeasureCorrelation] = []
    cosines: CosineComparison
    pac_against_dispersion: PacDispersionComparison
    by_model: list[ModelCorrelation] = []
    inverse_scaling: list[InverseScalingResult] = []
    no_shift: list[NoShiftAnalysis] = []


class BenchmarkSummary(Record):
    target: PredictionTarget
    hypotheses: list[HypothesisOutcome]
    """One per hypothesis that the plan lists. H5's human test is pending, since ratings follow the run."""
    leaderboard: list[LeaderboardRow]
    cells: list[CellSummary]
    probes: list[ProbeSummary]
    placebo: list[PlaceboResult]
    left_out: list[Exclusion]
    pac: PacTuning
    pac_comparisons: list[PacComparison] = []
    rankings: list[PredictorRanking] = []
    selection: list[ProbeSelection] = []
    entailment: list[EntailmentSummary] = []
    validation: list[CrossValidationResult]
    secondary: SecondaryAnalyses
    transfer: list[TransferEstimates] = []
    """Like `domain_matrix`, only for the work units that have jackknife replicates."""
    domain_matrix: list[DomainAccuracy] = []

    @property
    def compares_predictors(self) -> bool:
        """False for a study of its own hypotheses whose concepts are too few to rank predictors."""
        has_built_in_hypotheses = any(outcome.title is None for outcome in self.hypotheses)
        return has_built_in_hypotheses or any(row.rho is not None for row in self.leaderboard)

    def get_overall_ranking(self) -> list[LeaderboardRow]:
        """Return the leaderboard rows for the plan's target over all shift types."""
        return [row for row in self.leaderboard if row.target == self.target and row.scope == "overall"]

    def has_partial_rho(self) -> bool:
        """Return whether the leaderboard's `rho` is partial, as it is except under method 1."""
        return any(row.raw_rho is not None for row in self.leaderboard)
