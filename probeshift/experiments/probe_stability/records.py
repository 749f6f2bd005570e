"""The benchmark's stored rows. `PerSeedValues` has one entry per seed."""

import math
from collections.abc import Iterable
from typing import Literal

from probeshift.models.config import Pooling
from probeshift.schema import BaseRow, Record

PerSeedValues = list[float | None]

BLOCK_COUNT = 10
REPLICATES_CELL_SUFFIX = " | | replicates"
"""Follows a probe's cell id. No shift's cell can have it, since ids escape `|` in names."""


class Cosines(Record):
    """Signed cosines of the four half-sample probes, averaged over splits and seeds."""

    r_id: float
    r_shift: float
    cross: float

    @property
    def rotation(self) -> float | None:
        """1 - cross / sqrt(r_id r_shift), unclipped: Spearman's correction for attenuation, applied to cosines.

        No gate is applied here. The row's `status` states whether the value is measurable.
        """
        if min(self.r_id, self.r_shift) <= 0:
            return None
        return 1 - self.cross / math.sqrt(self.r_id * self.r_shift)

    @property
    def rotation_raw(self) -> float:
        return 1 - abs(self.cross)


class ProbeRow(BaseRow):
    """One estimator's in-distribution results on one concept and model."""

    kind: Literal["probe"] = "probe"
    model: str
    concept: str
    estimator: str
    layer: int | None = None
    """The 1-based index of the block. Like `pooling`, null in format 1."""
    pooling: Pooling | None = None
    dropped_items: int = 0
    """The number of items dropped because a text exceeded the token limit."""
    predictors: dict[str, PerSeedValues] = {}
    """The plan's `components.predictors`. `id_accuracy` is cross-validated on the training set."""
    pstat_flip_rate: PerSeedValues = []
    placebo: Cosines | None = None


class ShiftRow(BaseRow):
    """The ground truth of one shift. `not measurable` means that its rotation is null."""

    kind: Literal["shift"] = "shift"
    model: str
    concept: str
    estimator: str
    layer: int | None = None
    pooling: Pooling | None = None
    shift: str
    id_accuracy: PerSeedValues = []
    ood_accuracy: PerSeedValues = []
    id_auroc: PerSeedValues = []
    ood_auroc: PerSeedValues = []
    flip_rate: PerSeedValues = []
    """Null unless the shifted rows are rewrites."""
    mahalanobis: PerSeedValues = []
    mixed_drop: PerSeedValues = []
    """The accuracy drop of a probe trained on equally many rows from the other shift types."""
    cosines: Cosines | None = None
    covariance_cosines: Cosines | None = None
    """The same cosines under the inner product of the in-distribution covariance."""


class ShiftSample(Record):
    """One shift's values in one sample. A value that the shift does not have is an empty list."""

    id_accuracy: PerSeedValues = []
    ood_accuracy: PerSeedValues = []
    id_auroc: PerSeedValues = []
    ood_auroc: PerSeedValues = []
    r_id: PerSeedValues = []
    r_shift: PerSeedValues = []
    cross: PerSeedValues = []


class Sample(Record):
    """The measurements on all rows of a concept, or on one jackknife replicate."""

    training_accuracy: PerSeedValues
    """Cross-validated on the training set. It alone selects the layer."""
    shifts: dict[str, ShiftSample]
    """The shift `none` has the accuracy and AUROC on all in-distribution evaluation rows."""


class DomainTransfer(Record):
    """A probe trained on one domain, which is the in-distribution rows or one shift's."""

    training_accuracy: PerSeedValues
    accuracy: dict[str, PerSeedValues]
    """By test domain, on the rows whose groups are not training groups."""


class ScoredGroups(Record):
    """The groups that one shift's accuracies and AUROCs are computed on. Zero if no seed scores the shift."""

    id_count: int
    """The in-distribution groups of the rarest class, in the seed that scores the fewest."""
    ood_count: int
    """The same for the shifted rows."""
    classes_per_group: int
    """The maximum number of classes in one scored group, on either side."""


class ReplicateRow(BaseRow):
    """One estimator's jackknife replicates and domain matrix, for one concept at one site."""

    kind: Literal["replicates"] = "replicates"
    model: str
    concept: str
    estimator: str
    layer: int | None
    pooling: Pooling | None
    scored_groups: dict[str, ScoredGroups]
    """By shift, including `none`, on the whole sample."""
    samples: list[Sample]
    """The whole sample, and then one replicate for each of the `BLOCK_COUNT` deleted blocks of groups."""
    domains: dict[str, DomainTransfer]
    """By training domain."""


class EntailmentJudgment(Record):
    concept: str
    item: str
    shift: str
    entailed: bool


class EntailmentRow(BaseRow):
    """H5's entailment judgments on a seeded sample of one shift type's retained rewrites."""

    kind: Literal["entailment"] = "entailment"
    shift_type: str
    rewrites: int
    kept: int
    """The number of rewrites that passed the filter or were not filtered."""
    judgements: list[EntailmentJudgment] = []


class Rating(Record):
    """One line of ratings.jsonl: the label that a rater assigned to a rewrite, blind to its true label."""

    format: Literal[1] = 1
    concept: str
    item: str
    shift: str
    chosen: str | None
    """Null if the rater chose none of the labels."""
    label: str


def select_entailment_rows(rows: Iterable[BaseRow]) -> list[EntailmentRow]:
    """Return the entailment rows among `rows`."""
    return [row for row in rows if isinstance(row, EntailmentRow)]
