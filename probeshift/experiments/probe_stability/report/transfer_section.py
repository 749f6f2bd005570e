"""The report section of the concepts that have jackknife replicates."""

from collections.abc import Sequence

from probeshift.document.blocks import Paragraph, ReportBlock, ReportRow, ReportSection, TableBlock
from probeshift.document.listings import build_table_block, convert_to_rows
from probeshift.experiments.probe_stability.analysis.summary import BenchmarkSummary
from probeshift.experiments.probe_stability.report import transfer_figures
from probeshift.experiments.probe_stability.report.summary_tables import (
    build_headline_transfer_table,
    build_transfer_table,
)
from probeshift.experiments.probe_stability.transfer.jackknife import RESAMPLING_DESCRIPTION
from probeshift.experiments.probe_stability.transfer.summary import TransferEstimates, select_headline_layer


def _convert_estimates(transfer: Sequence[TransferEstimates]) -> list[ReportRow]:
    return [dict(row) | {"selected_layers": list(map(str, row.selected_layers))} for row in transfer]


def build_transfer_section(summary: BenchmarkSummary) -> ReportSection:
    """Build the figures and tables of `summary.transfer` and `summary.domain_matrix`."""
    transfer, headline = summary.transfer, select_headline_layer(summary.transfer)
    matrix_columns = (
        "concept",
        "model",
        "pooling",
        "estimator",
        "training_domain",
        "test_domain",
        "accuracy",
    )
    matrix_table = build_table_block(
        "domain-matrix",
        "Accuracy by training domain and test domain",
        select_headline_layer(summary.domain_matrix),
        "The CSV file has every layer.",
        columns=(*matrix_columns, "passes_accuracy_gate"),
    )
    blocks: list[ReportBlock] = [
        Paragraph(f"{RESAMPLING_DESCRIPTION} These intervals are not corrected for multiplicity."),
        *transfer_figures.build_domain_accuracy_figures(transfer),
        TableBlock("transfer", build_headline_transfer_table(transfer), _convert_estimates(headline)),
        *transfer_figures.build_layer_figures(transfer),
        TableBlock(
            "transfer-all",
            build_transfer_table(
                transfer,
                "Shifted accuracy, AUROC and drop at every layer",
                ("ood_accuracy", "ood_auroc", "accuracy_drop"),
            ),
            _convert_estimates(transfer),
        ),
        *transfer_figures.build_domain_matrix_figures(summary.domain_matrix),
        TableBlock(matrix_table.name, matrix_table.table, convert_to_rows(summary.domain_matrix)),
    ]
    return ReportSection("Transfer of each concept", blocks)
