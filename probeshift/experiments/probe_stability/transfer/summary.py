"""The stored results of the work units that have jackknife replicates."""

from collections.abc import Sequence

from probeshift.experiments.probe_stability.transfer.settings import SELECTED_LAYER, LayerChoice
from probeshift.models.config import Pooling
from probeshift.schema import Record
from probeshift.stats.estimate import Estimate


class SeriesRecord(Record):
    """The coordinates of a probe. The layer `selected` exists only in a grid with several layers."""

    concept: str
    model: str
    pooling: Pooling | None
    estimator: str
    layer: LayerChoice | None
    chance_accuracy: float


class TransferEstimates(SeriesRecord):
    """One cell's metrics with their intervals. A metric is null where it is not measurable."""

    shift: str
    """`none` has only `id_accuracy` and `id_auroc`, on all in-distribution evaluation rows."""
    selected_layers: list[int | None]
    """Each seed's layer."""
    passes_accuracy_gate: bool
    id_accuracy: Estimate | None
    ood_accuracy: Estimate | None
    id_auroc: Estimate | None
    ood_auroc: Estimate | None
    accuracy_drop: Estimate | None
    rotation: Estimate | None
    rotation_raw: Estimate | None


class DomainAccuracy(SeriesRecord):
    """One entry of the train-domain by test-domain matrix. The layer is selected on the training domain."""

    training_domain: str
    test_domain: str
    passes_accuracy_gate: bool
    accuracy: float | None


def select_headline_layer[Element: SeriesRecord](records: Sequence[Element]) -> list[Element]:
    """Return the `records` of the selected layer, or all of them if the grid has one layer."""
    return [record for record in records if record.layer == SELECTED_LAYER] or list(records)
