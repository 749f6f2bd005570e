"""The report sections of the probe benchmark."""

from collections.abc import Iterator
from dataclasses import replace

from probeshift.document.blocks import Paragraph, ReportBlock, ReportRow, ReportSection, TableBlock
from probeshift.document.listings import apply_display_names, build_table_block, convert_to_rows
from probeshift.experiments.probe_stability.analysis.summary import (
    BenchmarkSummary,
    InverseScalingResult,
    LeaderboardRow,
    SecondaryAnalyses,
)
from probeshift.experiments.probe_stability.estimators.registry import get_estimator_display_name
from probeshift.experiments.probe_stability.predictors.registry import get_predictor_display_name
from probeshift.experiments.probe_stability.report import figures
from probeshift.experiments.probe_stability.report.summary_tables import (
    build_cell_table,
    build_leaderboard_table,
    list_varying_site_columns,
)
from probeshift.experiments.probe_stability.report.transfer_figures import build_layer_mean_figures
from probeshift.experiments.probe_stability.report.transfer_section import build_transfer_section
from probeshift.experiments.verdict_table import build_optional_interval
from probeshift.text import format_interval, format_number

_LEADERBOARD_KEYS = ("target", "scope", "shift_type", "predictor")


def _convert_leaderboard_row(row: LeaderboardRow) -> ReportRow:
    return {
        **{key: getattr(row, key) for key in (*_LEADERBOARD_KEYS, "kind", "rho")},
        "rho_interval": build_optional_interval(row.rho_lower, row.rho_upper),
        **(
            {}
            if row.raw_rho is None
            else {"raw_rho": row.raw_rho, "rho_given_accuracy": row.rho_given_accuracy}
        ),
        "tau": row.tau,
        "tau_interval": build_optional_interval(row.tau_lower, row.tau_upper),
        "concepts": row.concepts,
    }


def _get_rho_headers(summary: BenchmarkSummary) -> dict[str, str]:
    return {"rho": "partial rho"} if summary.has_partial_rho() else {}


def _build_predictor_section(summary: BenchmarkSummary) -> ReportSection:
    ranking = summary.get_overall_ranking()
    blocks: list[ReportBlock] = [
        TableBlock("leaderboard", build_leaderboard_table(summary), convert_to_rows(ranking)),
        *figures.build_leaderboard_figures(summary),
        build_table_block(
            "leaderboard-all",
            "Leaderboard for every target: overall, by shift type and on two-class concepts",
            map(_convert_leaderboard_row, summary.leaderboard),
            "The oracle reads shifted labels, so it is not comparable with the other predictors.",
            columns=(*_LEADERBOARD_KEYS, "kind", "rho", "rho_interval", "tau", "tau_interval", "concepts"),
            headers=_get_rho_headers(summary),
        ),
        build_table_block(
            "leaderboard-controls",
            "Leaderboard: rho without controls, and given in-distribution accuracy",
            (_convert_leaderboard_row(row) for row in summary.leaderboard if row.raw_rho is not None),
            columns=(*_LEADERBOARD_KEYS, "rho", "raw_rho", "rho_given_accuracy"),
            headers=_get_rho_headers(summary),
        ),
        build_table_block(
            "rankings",
            "The rankings that H4 compares",
            (
                {
                    "across": level_ranking.axis,
                    "level": level_ranking.level,
                    "place": rank,
                    "predictor": name,
                    "rho": rho,
                }
                for level_ranking in summary.rankings
                for rank, (name, rho) in enumerate(level_ranking.rho.items(), start=1)
            ),
            headers=_get_rho_headers(summary),
        ),
        build_table_block(
            "probe-selection",
            "H6: choosing among the probes of one concept",
            summary.selection,
            "Tau is with shifted accuracy. The default is the order of the levels on dev concepts. "
            "These intervals are not corrected for multiplicity.",
        ),
        build_table_block(
            "placebo",
            "Placebo: rotation when nothing has shifted",
            summary.placebo,
            "The placebo is zero by symmetry, so it tests the code, not the correction.",
        ),
        build_table_block("left-out", "Exclusions from the statistics", summary.left_out),
        build_table_block("entailment", "H5's judge, beside the filter's yield", summary.entailment),
    ]
    macro_values = {f"rho {row.predictor}": format_number(row.rho, 2) for row in ranking}
    macro_values |= {
        f"rho {row.predictor} interval": format_interval(
            build_optional_interval(row.rho_lower, row.rho_upper), 2
        )
        for row in ranking
    }
    return ReportSection("Predictors", blocks, macro_values)


def _build_validation_section(summary: BenchmarkSummary) -> ReportSection:
    pac = summary.pac
    alpha_description = f"Alpha is {pac.alpha}, chosen on the dev concepts {', '.join(pac.dev_concepts)}."
    blocks: list[ReportBlock] = [
        Paragraph(pac.reason or alpha_description, "PAC"),
        build_table_block(
            "pac-comparisons",
            "PAC against each of its parts",
            summary.pac_comparisons,
            "Errors are mean absolute rank errors. These p-values are raw; H3's tests give Holm's.",
        ),
        build_table_block(
            "pac-candidates",
            "PAC's raw rho on dev concepts at each alpha",
            pac.candidates,
            headers={"rho": "raw rho"},
        ),
        build_table_block(
            "pac-scales", "The dev means and deviations that standardize PAC's parts", pac.scales
        ),
    ]
    for validation in summary.validation:
        name, scheme = validation.scheme.replace(" ", "-"), validation.scheme.capitalize()
        note = "Error is the mean absolute error of a linear calibration; the baseline predicts the training mean."
        blocks += [Paragraph(validation.reason, scheme)] if validation.reason else []
        blocks += [
            build_table_block(name, f"{scheme}: predicting {validation.target}", validation.scores, note),
            build_table_block(f"{name}-folds", f"{scheme}: the folds", validation.folds),
        ]
    return ReportSection("PAC and validation", blocks, {"pac alpha": format_number(pac.alpha, 1)})


def _iter_slope_rows(family: InverseScalingResult) -> Iterator[ReportRow]:
    slopes = {
        "ID text": family.id_trained,
        "mixed text": family.mixed_trained,
        "difference": family.difference,
    }
    for trained_on, slope in slopes.items():
        yield {"family": family.family, "trained_on": trained_on, **dict(slope or {})}


def _build_secondary_section(summary: BenchmarkSummary) -> ReportSection:
    secondary: SecondaryAnalyses = summary.secondary
    interpretations = [
        Paragraph(
            f"{family.reading} Models: {', '.join(family.models)}.", f"Inverse scaling in {family.family}"
        )
        for family in secondary.inverse_scaling
    ]
    blocks: list[ReportBlock] = [
        Paragraph(
            "These are described, not tested: nothing here is corrected for multiplicity."
            + (
                " Every correlation is a partial rho, as on the leaderboard."
                if summary.has_partial_rho()
                else ""
            )
        ),
        build_table_block(
            "drop-against-rotation",
            "Accuracy drop against rotation",
            secondary.drop_against_rotation,
            headers=_get_rho_headers(summary),
        ),
        *figures.build_drop_against_rotation_figures(summary),
        build_table_block(
            "cosines", "The plain cosine against the ID-covariance cosine", [secondary.cosines]
        ),
        build_table_block(
            "pac-against-dispersion",
            "PAC against dispersion on paraphrases",
            [secondary.pac_against_dispersion],
        ),
        build_table_block(
            "by-model",
            "Predictive power by model size",
            secondary.by_model,
            headers=_get_rho_headers(summary),
        ),
        *(
            interpretations
            or [Paragraph("Not checked: no model family has two sizes here.", "Inverse scaling")]
        ),
        build_table_block(
            "inverse-scaling",
            "Inverse scaling: the change in accuracy drop for ten times the parameters",
            (row for family in secondary.inverse_scaling for row in _iter_slope_rows(family)),
            "A slope within one family says nothing about larger models in general.",
        ),
        build_table_block(
            "no-shift",
            "With no shift: the rho of RAPTOR with low placebo rotation, raw and corrected",
            convert_to_rows(secondary.no_shift, "points"),
        ),
        *figures.build_no_shift_figures(secondary.no_shift),
        build_table_block(
            "no-shift-points",
            "With no shift: each probe",
            (
                {"estimator": analysis.estimator, **dict(point)}
                for analysis in secondary.no_shift
                for point in analysis.points
            ),
        ),
    ]
    return ReportSection("Secondary analyses", blocks)


def _build_cell_section(summary: BenchmarkSummary) -> ReportSection:
    """Split cell and probe rows over several tables, since each is too wide for a page."""
    cells, probes = summary.cells, summary.probes
    probe_columns = ("concept", "model", *list_varying_site_columns(probes), "estimator")
    cell_columns = ("concept", "shift", *probe_columns[1:])
    main_columns = ("role", "id_accuracy", "ood_accuracy", "accuracy_drop", "rotation", "rotation_raw")
    other_columns = (
        [
            key
            for key in dict(cells[0])
            if key not in (*cell_columns, *main_columns, "layer", "pooling", "reason")
        ]
        if cells
        else []
    )
    predictors = [{key: getattr(probe, key) for key in probe_columns} | probe.predictors for probe in probes]
    unmeasured_cells = (cell for cell in cells if cell.reason)
    main_predictors = sorted(
        {row.predictor for row in summary.leaderboard if row.kind == "existing" or row.predictor == "pac"}
    )
    other_predictors = sorted({name for probe in probes for name in probe.predictors} - set(main_predictors))
    headers = {name: get_predictor_display_name(name) for name in (*main_predictors, *other_predictors)}
    blocks: list[ReportBlock] = [
        *figures.build_heat_map_figures(summary),
        *(build_layer_mean_figures(cells) if summary.compares_predictors else ()),
        TableBlock(
            "cells",
            build_cell_table(cells, "Cells, averaged over seeds"),
            convert_to_rows(cells),
        ),
        build_table_block(
            "cells-more", "Cells: the other measures", cells, columns=(*cell_columns, *other_columns)
        ),
        build_table_block(
            "cells-unmeasured",
            "Cells whose rotation is not measurable",
            unmeasured_cells,
            columns=(*cell_columns, "reason"),
        ),
        build_table_block(
            "predictors",
            "Each probe's existing predictors, and PAC",
            predictors,
            columns=(*probe_columns, *main_predictors),
            headers=headers,
        ),
        build_table_block(
            "predictors-more",
            "Each probe's other predictors",
            predictors,
            columns=(*probe_columns, *other_predictors),
            headers=headers,
        ),
        build_table_block("probes", "Each probe's checks", convert_to_rows(probes, "predictors")),
    ]
    held_out = {cell.concept for cell in cells if cell.role == "held_out"}
    return ReportSection("Concepts and shifts", blocks, {"held out concepts": str(len(held_out))})


def build_benchmark_sections(summary: BenchmarkSummary) -> list[ReportSection]:
    """Build the benchmark's sections, with predictors and estimators under their display names."""
    sections = [_build_cell_section(summary)]
    if summary.compares_predictors:
        sections = [
            _build_predictor_section(summary),
            *sections,
            _build_validation_section(summary),
            _build_secondary_section(summary),
        ]
    if summary.transfer:
        sections.insert(0, build_transfer_section(summary))
    formatters = {"predictor": get_predictor_display_name, "estimator": get_estimator_display_name}
    return [
        replace(section, blocks=[apply_display_names(block, formatters) for block in section.blocks])
        for section in sections
    ]
