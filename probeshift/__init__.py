"""Pre-registered, auditable studies of probe stability and private Best-of-N selection."""

lazy from probeshift.api.arrays import TransferResult, compute_predictors, measure_transfer
lazy from probeshift.api.exploration import explore
lazy from probeshift.api.probes import Probe, fit_probe, load_probe
lazy from probeshift.errors import BudgetExhausted, ProbeShiftError
lazy from probeshift.models.activations import activations
lazy from probeshift.study.results import load_results
lazy from probeshift.study.selector import Selector

__all__ = [
    "BudgetExhausted",
    "Probe",
    "ProbeShiftError",
    "Selector",
    "TransferResult",
    "activations",
    "compute_predictors",
    "explore",
    "fit_probe",
    "load_probe",
    "load_results",
    "measure_transfer",
]
