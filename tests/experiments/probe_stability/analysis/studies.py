"""Helpers that build a synthetic study, modify its rows and read its summary."""

import numpy as np
import pandas as pd
from scipy import stats

from probeshift.experiments.hypothesis import find_untestable_hypotheses
from probeshift.experiments.probe_stability.analysis.cells import average_seeds
from probeshift.experiments.probe_stability.analysis.summarize import build_context, summarize_benchmark
from probeshift.experiments.probe_stability.records import ProbeRow, ShiftRow
from probeshift.experiments.thresholds import parse_frozen_settings
from tests.experiments.probe_stability.analysis.synthetic import build_synthetic_plan, build_synthetic_rows


def build_study(effects=None, **grid):
    plan = build_synthetic_plan(**{"draws": 400, "shifts": ("domain", "paraphrase"), **grid})
    return plan, build_synthetic_rows(plan, effects)


def summarize_study(effects=None, **grid):
    return summarize_benchmark(*build_study(effects, **grid))


def build_study_context(effects=None, **grid):
    plan, rows = build_study(effects, **grid)
    pins = {pin.name: pin for pin in plan.pins.concepts}
    rows = [row for row in rows if isinstance(row, ProbeRow | ShiftRow)]
    return build_context(
        plan, *average_seeds(rows, pins, plan.benchmark.protocol, plan.components.predictors), []
    )


def convert_to_method_1(plan):
    entries = [entry for entry in plan.components.hypotheses if entry.id != "H6"]
    update = {
        "method_version": 1,
        "hypotheses": parse_frozen_settings(plan.hypotheses.model_dump() | {"h3": {}, "h4": {}}, 1),
        "components": plan.components.model_copy(update={"hypotheses": entries}),
    }
    plan = plan.model_copy(update=update)
    return plan.model_copy(update={"not_evaluable": find_untestable_hypotheses(plan, plan.pins, 1)})


def get_outcome(summary, hypothesis):
    return next(outcome for outcome in summary.hypotheses if outcome.id == hypothesis)


def update_shift_rows(rows, predicate=lambda row: True, **update):
    return [
        row.model_copy(update=update) if isinstance(row, ShiftRow) and predicate(row) else row for row in rows
    ]


def update_probe_rows(rows, compute_predictors):
    """Override the predictors that `compute_predictors(row)` returns."""
    return [
        row.model_copy(update={"predictors": row.predictors | compute_predictors(row)})
        if isinstance(row, ProbeRow)
        else row
        for row in rows
    ]


def build_cell_frame(summary, role="held_out"):
    """Return one row per cell with its predictors, for reference computations."""
    cells = pd.DataFrame([cell.model_dump() for cell in summary.cells if cell.role == role])
    probes = pd.DataFrame(
        [
            probe.model_dump(include={"concept", "model", "estimator", "layer"}) | probe.predictors
            for probe in summary.probes
        ]
    )
    cells["shift_type"] = cells["shift"].str.replace(r"^domain:.*", "domain", regex=True)
    return cells.merge(probes.rename(columns={"id_accuracy": "training_accuracy"}))


def compute_partial_spearman(first, second, controls):
    """Correlate the least-squares residuals of the ranks. `controls` has one column per control."""
    design = np.c_[np.ones(len(first)), stats.rankdata(controls, axis=0)]
    ranks = stats.rankdata(np.c_[first, second], axis=0)
    residuals = ranks - design @ np.linalg.lstsq(design, ranks)[0]
    return np.corrcoef(residuals.T)[0, 1] if residuals.std(axis=0).min() > 1e-9 else 0


def compute_reference_rho(
    cells, first, second, controls=("classes", "n_over_d"), min_concepts=8, statistic=None
):
    """Return the mean over strata of the partial rho, or of `statistic`, between two columns of a cell frame."""
    keys, columns = ["shift_type", "estimator", "model", "layer"], list({first, second, *controls})
    means = cells.dropna(subset=[first, second]).groupby([*keys, "concept"])[columns].mean().round(10)
    return np.mean(
        [
            statistic(stratum[first], stratum[second])[0]
            if statistic
            else compute_partial_spearman(stratum[first], stratum[second], stratum[list(controls)])
            for _, stratum in means.groupby(keys)
            if len(stratum) >= min_concepts
        ]
    )
