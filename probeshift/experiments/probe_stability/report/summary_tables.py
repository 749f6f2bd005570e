"""The benchmark's summary tables, shared by the report and the CLI."""

from collections.abc import Sequence

from probeshift.data.shifts import IN_DISTRIBUTION
from probeshift.document.table import TextTable
from probeshift.experiments.probe_stability.analysis.summary import (
    BenchmarkSummary,
    CellSummary,
    LeaderboardRow,
    ProbeSummary,
)
from probeshift.experiments.probe_stability.transfer.settings import SELECTED_LAYER
from probeshift.experiments.probe_stability.transfer.summary import TransferEstimates, select_headline_layer
from probeshift.experiments.verdict_table import build_optional_interval
from probeshift.stats.estimate import Estimate
from probeshift.text import format_interval, format_number

_METRIC_HEADERS = {
    "id_accuracy": "ID",
    "ood_accuracy": "shifted",
    "accuracy_drop": "drop",
    "rotation": "rotation",
    "rotation_raw": "raw",
    "id_auroc": "ID AUROC",
    "ood_auroc": "shifted AUROC",
}


_PARTIAL_RHO_NOTE = (
    "Partial rho controls for the class count and the training-row count, and raw rho for nothing. "
    "Given accuracy adds in-distribution accuracy to the controls."
)
_PLACEBO_NOTE = "It is zero by symmetry, so it tests the code, not the correction."


def _format_other_rhos(row: LeaderboardRow) -> list[str]:
    given_accuracy = row.rho_given_accuracy.estimate if row.rho_given_accuracy else None
    return [format_number(row.raw_rho, 2), format_number(given_accuracy, 2)]


def build_leaderboard_table(benchmark: BenchmarkSummary) -> TextTable:
    """Tabulate the overall ranking. The oracle is last, because it uses shifted labels."""
    ranking = sorted(benchmark.get_overall_ranking(), key=lambda row: row.kind == "oracle")
    is_partial = benchmark.has_partial_rho()
    rows = [
        [
            row.predictor,
            row.kind,
            format_number(row.rho, 2),
            format_interval(build_optional_interval(row.rho_lower, row.rho_upper), 2),
            *(_format_other_rhos(row) if is_partial else []),
            format_number(row.tau, 2),
            format_interval(build_optional_interval(row.tau_lower, row.tau_upper), 2),
            str(row.concepts),
        ]
        for row in ranking
    ]
    placebo = "; ".join(
        f"{row.estimator} {format_number(row.rotation.estimate if row.rotation else None)}"
        + ("" if row.passed else " (excluded)")
        for row in benchmark.placebo
    )
    notes = [_PARTIAL_RHO_NOTE] if is_partial else []
    notes += [f"Placebo rotation, with no shift: {placebo}. {_PLACEBO_NOTE}"] if placebo else []
    notes += [
        f"Excluded from {exclusion.of}: {exclusion.what} {exclusion.name} ({exclusion.count}). {exclusion.reason}"
        for exclusion in benchmark.left_out
    ]
    rho_columns = (
        ["partial rho", "interval", "raw rho", "given accuracy"] if is_partial else ["rho", "interval"]
    )
    header = ["predictor", "kind", *rho_columns, "tau", "interval", "concepts"]
    return TextTable(
        f"Leaderboard: predicting low {benchmark.target} on held-out concepts", header, rows, "\n".join(notes)
    )


def list_varying_site_columns(cells: Sequence[CellSummary | ProbeSummary]) -> list[str]:
    """Return `layer` and `pooling` if a model has several sites among `cells`, or else nothing."""
    sites = {(cell.model, cell.layer, cell.pooling) for cell in cells}
    return ["layer", "pooling"] if len(sites) > len({cell.model for cell in cells}) else []


def build_cell_table(cells: Sequence[CellSummary], title: str = "Cells") -> TextTable:
    """Tabulate the accuracies and rotation of `cells`."""
    measures = ("id_accuracy", "ood_accuracy", "accuracy_drop", "rotation", "rotation_raw")
    site_columns = list_varying_site_columns(cells)
    rows = [
        [
            cell.concept,
            cell.role,
            cell.shift,
            cell.model,
            *(str(getattr(cell, name)) for name in site_columns),
            cell.estimator,
            *(format_number(getattr(cell, name)) for name in measures),
        ]
        for cell in cells
    ]
    header = [
        "concept",
        "role",
        "shift",
        "model",
        *site_columns,
        "estimator",
        "ID",
        "shifted",
        "drop",
        "rotation",
        "raw",
    ]
    sites = dict.fromkeys(
        f"{cell.model}: layer {cell.layer}, {cell.pooling} pooling."
        for cell in cells
        if cell.layer and not site_columns
    )
    return TextTable(title, header, rows, " ".join(sites))


def build_headline_transfer_table(transfer: Sequence[TransferEstimates]) -> TextTable:
    """Tabulate each shift's accuracies and rotation at the selected layer, or at the only layer."""
    metrics = ("id_accuracy", "ood_accuracy", "rotation")
    return build_transfer_table(select_headline_layer(transfer), "Accuracy and rotation by shift", metrics)


def _format_estimate(estimate: Estimate | None) -> str:
    if estimate is None:
        return format_number(None)
    return f"{format_number(estimate.estimate, 2)} {format_interval(estimate.interval, 2)}"


def _describe_layer(estimates: TransferEstimates) -> str:
    """Return the layer of `estimates`, with the distinct blocks that its seeds use if it is selected."""
    if estimates.layer != SELECTED_LAYER:
        return str(estimates.layer)
    return f"{SELECTED_LAYER}: {', '.join(map(str, sorted(set(filter(None, estimates.selected_layers)))))}"


def build_transfer_table(
    transfer: Sequence[TransferEstimates],
    title: str,
    metrics: Sequence[str] = ("id_accuracy", "ood_accuracy", "accuracy_drop", "rotation", "rotation_raw"),
) -> TextTable:
    """Tabulate `metrics` of each shift with intervals. A coordinate that all rows share is stated in the note."""
    shifted = [estimates for estimates in transfer if estimates.shift != IN_DISTRIBUTION]
    coordinates = {
        key: [_describe_layer(row) if key == "layer" else str(getattr(row, key)) for row in shifted]
        for key in ("concept", "model", "shift", "layer", "pooling", "estimator")
    }
    columns = {key: values for key, values in coordinates.items() if key == "shift" or len(set(values)) > 1}
    shared = [f"{key} {values[0]}" for key, values in coordinates.items() if key not in columns and values]
    notes = [f"All rows: {'; '.join(shared)}."] if shared else []
    if not all(row.passes_accuracy_gate for row in shifted):
        columns["probe"] = ["" if row.passes_accuracy_gate else "at chance" for row in shifted]
        notes.append("A probe at chance failed the accuracy gate, so its small drop is not robustness.")
    for metric in metrics:
        columns[_METRIC_HEADERS[metric]] = [_format_estimate(getattr(row, metric)) for row in shifted]
    return TextTable(
        title, list(columns), list(map(list, zip(*columns.values(), strict=True))), " ".join(notes)
    )
