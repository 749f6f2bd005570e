"""The settings of the probe-stability benchmark."""

from typing import Annotated, Literal, get_args

from pydantic import AfterValidator, Field, ValidationError

from probeshift.data.sources import ConceptSource
from probeshift.experiments.probe_stability.estimators.registry import ESTIMATORS
from probeshift.models.config import ActivationSettings, Pooling
from probeshift.schema import Section, validate_unique
lazy from probeshift.experiments.probe_stability.plugins.pinning import find_plugin_reference

PredictionTarget = Literal["rotation", "accuracy_drop", "rotation_raw", "rotation_covariance"]
AugmentationName = Literal["typos", "punctuation", "case"]


class ProbeSettings(Section):
    ridge: float = Field(default=1.0, gt=0, description="The logistic probe's penalty, (ridge/2)|w|^2.")
    mlp_hidden: int = Field(default=32, ge=2, le=1024, description="Hidden units of the MLP probe.")
    mlp_steps: int = Field(
        default=50, ge=1, le=10_000, description="Full-batch training steps of the MLP probe."
    )


class ProtocolSettings(Section):
    train_fraction: float = Field(
        default=0.4, gt=0, lt=1, description="Fraction of in-distribution groups in the training set."
    )
    folds: int = Field(default=5, ge=2, le=20, description="Cross-validation folds within the training set.")
    rotation_splits: int = Field(default=10, ge=1, le=200, description="Half splits averaged for rotation.")
    min_reliability: float = Field(
        default=0.2,
        gt=0,
        lt=1,
        description="Rotation is not measurable if a split-half cosine is below this.",
    )
    min_accuracy_margin: float = Field(
        default=0.1, ge=0, lt=0.5, description="Minimum cross-validated accuracy above chance."
    )
    min_retention_margin: float = Field(
        default=0.05,
        gt=0,
        lt=1,
        description="Minimum in-distribution accuracy above chance for retention to be defined.",
    )
    placebo_tolerance: float = Field(
        default=0.05,
        gt=0,
        description="An estimator whose no-shift rotation exceeds this is excluded from H2 to H4.",
    )


class PredictorSettings(Section):
    plugins: Annotated[list[str], AfterValidator(validate_unique)] = Field(
        default=[], description="Additional predictor functions, each as `module:name` or an entry point."
    )
    raptor_fits: int = Field(default=20, ge=2, le=200, description="Subsampled fits that raptor compares.")
    raptor_fraction: float = Field(
        default=0.8, gt=0, lt=1, description="Fraction of the training rows in each raptor fit."
    )
    sip_halves: int = Field(
        default=20, ge=1, le=200, description="Half splits that estimate sip's error term."
    )
    augmentations: Annotated[list[AugmentationName], AfterValidator(validate_unique)] = Field(
        default=list(get_args(AugmentationName)),
        min_length=1,
        description="Text edits that the augmentation predictor applies.",
    )
    augmentation_rows: int = Field(
        default=300,
        ge=20,
        description="Maximum augmented training rows per seed. Each edit adds a text to extract.",
    )
    fragility_margin: float = Field(
        default=0.1,
        gt=0,
        lt=0.5,
        description="Accuracy above chance at which fragility's noise level is measured.",
    )
    pstat_share: float = Field(
        default=0.2,
        gt=0,
        lt=1,
        description="Fraction of a class's weight that pstat assigns to off-concept text.",
    )
    pac_weights: list[Annotated[float, Field(ge=0, le=1)]] = Field(
        default=[step / 10 for step in range(11)],
        min_length=1,
        description="Candidates for PAC's alpha. The one with the highest rho on dev concepts is used.",
    )


class ActivationFile(Section):
    """Activations that were extracted elsewhere, with one row per row of a concept table."""

    model: str = Field(description="One of benchmark.models, which is then only a name and is never loaded.")
    data: str = Field(description="The path of a table in benchmark.data.")
    path: str = Field(
        description="A .npy, .npz or .safetensors file of shape [layers, poolings, rows, width], without any "
        "leading axis that has one value."
    )
    key: str | None = Field(default=None, description="The array's name, in a file that has several.")
    layer: int | None = Field(
        default=None, description="The array's only layer. Default: activations.layers."
    )
    pooling: Pooling | None = Field(
        default=None, description="The array's only pooling. Default: activations.pooling."
    )


class BenchmarkSettings(Section):
    models: Annotated[list[str], AfterValidator(validate_unique)] = Field(
        min_length=1, description="Hub ids, each optionally ID@REVISION, or local model directories."
    )
    estimators: Annotated[list[str], AfterValidator(validate_unique)] = Field(
        default=["logistic", "mass_mean", "mlp"],
        min_length=1,
        description="The estimators to fit: logistic, logistic_weak_ridge, mass_mean, mlp, another registered name, "
        "or a plug-in (`module:name` or an entry point).",
    )
    seeds: int = Field(default=5, ge=1, le=100, description="Independent splits of each concept.")
    target: PredictionTarget = Field(
        default="rotation", description="What the predictors must predict in H2 to H4."
    )
    dev_concepts: Annotated[list[str], AfterValidator(validate_unique)] = Field(
        default=[], description="Concepts for pilots and tuned values. Verdicts use all the others."
    )
    min_concepts: int = Field(
        default=8, ge=4, description="A stratum with fewer usable held-out concept families is excluded."
    )
    intervals: bool = Field(
        default=False,
        description="Compute intervals and domain matrices for every concept, not only for those of custom "
        "hypotheses. Fitting takes several times as long.",
    )
    data: list[ConceptSource] = Field(min_length=1, description="The concept files.")
    imported: list[ActivationFile] | None = Field(
        default=None, description="Activations from elsewhere, in place of forward passes."
    )
    activations: ActivationSettings = Field(default_factory=ActivationSettings)
    probes: ProbeSettings = Field(default_factory=ProbeSettings)
    protocol: ProtocolSettings = Field(default_factory=ProtocolSettings)
    predictors: PredictorSettings = Field(default_factory=PredictorSettings)

    def is_imported(self, model: str) -> bool:
        """Return whether the activations of `model` come from files."""
        return any(file.model == model for file in self.imported or ())

    def validate_estimators(self) -> None:
        """Check `estimators` against the registry. Frozen plans skip this, so that they always open.

        Raises:
            ValidationError: A name is not registered. The error is located at the `estimators` key.
        """
        for name in self.estimators:
            if name not in ESTIMATORS and not find_plugin_reference("estimator", name):
                choices = ", ".join(ESTIMATORS.list_names())
                message = (
                    f"unknown estimator {name!r}; choose from {choices}, or name a plug-in as module:name"
                )
                raise ValidationError.from_exception_data(
                    type(self).__name__,
                    [
                        {
                            "type": "value_error",
                            "loc": ("estimators",),
                            "input": name,
                            "ctx": {"error": message},
                        }
                    ],
                )


METRIC_DISPLAY_NAMES = {
    "id_accuracy": "ID accuracy",
    "ood_accuracy": "Shifted accuracy",
    "accuracy_drop": "Accuracy drop",
    "retention": "Retention",
    "rotation": "Rotation",
    "rotation_raw": "Raw rotation",
    "rotation_covariance": "Covariance rotation",
    "id_auroc": "ID AUROC",
    "ood_auroc": "Shifted AUROC",
    "flip_rate": "Flip rate",
}
"""The display name of each ground-truth metric of a cell."""
