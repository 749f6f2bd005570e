"""Average the stored rows over seeds, and apply the accuracy and reliability gates."""

from collections.abc import Iterable, Mapping, Sequence

from probeshift.data.pins import ConceptPin
from probeshift.experiments.probe_stability.analysis import reasons
from probeshift.experiments.probe_stability.analysis.summary import CellSummary, ProbeSummary
from probeshift.experiments.probe_stability.config import ProtocolSettings
from probeshift.experiments.probe_stability.records import Cosines, ProbeRow, ShiftRow
from probeshift.experiments.probe_stability.rotation_gates import (
    PREDICTOR_DIGITS,
    compute_seed_mean,
    find_unreliable_side,
    is_above_chance,
)
from probeshift.stats.estimate import round_for_storage

type _ProbeKey = tuple[str, int | None, str | None, str]


def _get_probe_key(row: ProbeRow | ShiftRow) -> _ProbeKey:
    return row.model, row.layer, row.pooling, row.estimator


def _round_optional(value: float | None) -> float | None:
    return None if value is None else round_for_storage(value)


def _get_reliable_rotation(cosines: Cosines | None, protocol: ProtocolSettings) -> float | None:
    if cosines is None or find_unreliable_side(cosines, protocol):
        return None
    return _round_optional(cosines.rotation)


def _get_raw_rotation(cosines: Cosines | None) -> float | None:
    return None if cosines is None else round_for_storage(cosines.rotation_raw)


def summarize_probe(
    row: ProbeRow, pin: ConceptPin, protocol: ProtocolSettings, predictor_names: Sequence[str]
) -> ProbeSummary:
    """Return the seed means of `row`, with only the predictors in `predictor_names`."""
    predictors = {
        name: compute_seed_mean(row.predictors[name], PREDICTOR_DIGITS)
        for name in sorted(row.predictors)
        if name in predictor_names
    }
    is_accurate = is_above_chance(
        predictors.get("id_accuracy"), len(pin.classes), protocol.min_accuracy_margin
    )
    return ProbeSummary(
        concept=row.concept,
        model=row.model,
        estimator=row.estimator,
        layer=row.layer,
        pooling=row.pooling,
        role=pin.role,
        predictors=predictors,
        pstat_flip_rate=compute_seed_mean(row.pstat_flip_rate),
        placebo_rotation=_get_reliable_rotation(row.placebo, protocol) if is_accurate else None,
        placebo_rotation_raw=_get_raw_rotation(row.placebo),
        dropped_items=row.dropped_items,
    )


def _explain_missing_rotation(row: ShiftRow, is_accurate: bool, protocol: ProtocolSettings) -> str | None:
    if row.cosines is None:
        return row.reason or reasons.FIT_FAILURE.format()
    if not is_accurate:
        return reasons.LOW_ACCURACY.format()
    if _get_reliable_rotation(row.cosines, protocol) is None:
        return reasons.LOW_RELIABILITY.format()
    return None if row.status == "done" else row.reason or reasons.FIT_FAILURE.format()


def summarize_cell(
    row: ShiftRow, probe: ProbeSummary | None, pin: ConceptPin, protocol: ProtocolSettings
) -> CellSummary:
    """Return the seed means of `row`. Rotation and retention are None where a gate fails."""
    training_accuracy = probe.predictors.get("id_accuracy") if probe else None
    is_accurate = is_above_chance(training_accuracy, len(pin.classes), protocol.min_accuracy_margin)
    reason = _explain_missing_rotation(row, is_accurate, protocol)
    id_accuracy, ood_accuracy = compute_seed_mean(row.id_accuracy), compute_seed_mean(row.ood_accuracy)
    drop = retention = None
    if id_accuracy is not None and ood_accuracy is not None:
        drop = round_for_storage(id_accuracy - ood_accuracy)
        if is_accurate and is_above_chance(id_accuracy, len(pin.classes), protocol.min_retention_margin):
            chance_accuracy = 1 / len(pin.classes)
            retention = round_for_storage((ood_accuracy - chance_accuracy) / (id_accuracy - chance_accuracy))
    return CellSummary(
        concept=row.concept,
        shift=row.shift,
        model=row.model,
        estimator=row.estimator,
        layer=row.layer,
        pooling=row.pooling,
        role=pin.role,
        id_accuracy=id_accuracy,
        ood_accuracy=ood_accuracy,
        accuracy_drop=drop,
        retention=retention,
        rotation=None if reason else _get_reliable_rotation(row.cosines, protocol),
        rotation_raw=_get_raw_rotation(row.cosines),
        rotation_covariance=_get_reliable_rotation(row.covariance_cosines, protocol) if is_accurate else None,
        id_auroc=compute_seed_mean(row.id_auroc),
        ood_auroc=compute_seed_mean(row.ood_auroc),
        flip_rate=compute_seed_mean(row.flip_rate),
        mixed_drop=compute_seed_mean(row.mixed_drop),
        mahalanobis=compute_seed_mean(row.mahalanobis, PREDICTOR_DIGITS),
        reason=reason,
    )


def average_seeds(
    rows: Iterable[ProbeRow | ShiftRow],
    pins: Mapping[str, ConceptPin],
    protocol: ProtocolSettings,
    predictor_names: Sequence[str],
) -> tuple[list[CellSummary], list[ProbeSummary]]:
    """Summarize probe and shift rows.

    Args:
        rows: The rows, in any order.
        pins: The plan's concepts by name.
        protocol: The gate thresholds.
        predictor_names: The predictors to retain.

    Returns:
        The cells and the probes, each sorted by key.
    """
    probes: dict[tuple[str, _ProbeKey], ProbeSummary] = {}
    shift_rows: dict[tuple[str, str, _ProbeKey], ShiftRow] = {}
    for row in rows:
        if isinstance(row, ProbeRow):
            probes[row.concept, _get_probe_key(row)] = summarize_probe(
                row, pins[row.concept], protocol, predictor_names
            )
        else:
            shift_rows[row.concept, row.shift, _get_probe_key(row)] = row
    cells = [
        summarize_cell(row, probes.get((row.concept, _get_probe_key(row))), pins[row.concept], protocol)
        for _, row in sorted(shift_rows.items())
    ]
    return cells, [probe for _, probe in sorted(probes.items())]
