"""The schema of `[[hypotheses.custom]]`."""

import re
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from probeshift.models.config import Pooling
from probeshift.schema import Section

SELECTED_LAYER: Literal["selected"] = "selected"

HypothesisMetric = Literal[
    "id_accuracy", "ood_accuracy", "id_auroc", "ood_auroc", "accuracy_drop", "rotation"
]
TransferMetric = Literal[HypothesisMetric, "rotation_raw"]
IN_DISTRIBUTION_METRICS: tuple[TransferMetric, ...] = ("id_accuracy", "id_auroc")


def _validate_layer(value: Any) -> Any:
    if value != SELECTED_LAYER and type(value) is not int:
        raise ValueError(f'should be a block number or "{SELECTED_LAYER}", not {value!r}')
    return value


LayerChoice = Annotated[int | Literal["selected"], BeforeValidator(_validate_layer)]
"""A 1-based block index, or the layer with the best cross-validated training accuracy in each seed."""


class CellSelector(Section):
    """Coordinates of the grid. An omitted key matches every value."""

    concept: str | None = Field(default=None, description="A held-out concept.")
    shift: str | None = Field(
        default=None, description="A shift such as domain:drugs, or in `where` a shift type such as domain."
    )
    model: str | None = Field(default=None, description="A model's id, without its revision.")
    estimator: str | None = Field(default=None, description="One of benchmark.estimators.")
    layer: LayerChoice | None = Field(
        default=None, description='A block number, or "selected" for the best block on the training rows.'
    )
    pooling: Pooling | None = Field(default=None, description="One of benchmark.activations.pooling.")

    def get_values(self) -> dict[str, Any]:
        """Return the keys that are set."""
        return self.model_dump(exclude_none=True)


def _validate_id(value: str) -> str:
    """Ids become LaTeX macro names, widget ids and step names, which this form keeps valid and distinct."""
    if not re.fullmatch(r"[A-Za-z]{1,12}[0-9]{1,3}", value):
        raise ValueError(f"should be up to 12 letters and then up to 3 digits, such as T1, not {value!r:.60}")
    return value


class CustomHypothesis(Section):
    """A threshold on one metric, averaged over the cells that `where` matches."""

    id: Annotated[str, AfterValidator(_validate_id)] = Field(
        description="Letters and then digits, such as T1."
    )
    title: str = Field(min_length=1, description="The claim, in one line.")
    metric: HypothesisMetric = Field(description="The measured quantity.")
    where: CellSelector = Field(default_factory=CellSelector, description="The cells to average.")
    minus: CellSelector | None = Field(
        default=None, description="For a paired difference: subtract the same cells with these keys replaced."
    )
    direction: Literal["greater", "less"] = Field(description="The side of the threshold that is claimed.")
    threshold: float = Field(description="In the unit of the metric: 0.7 for an accuracy of 70%.")

    @model_validator(mode="after")
    def _validate_comparison(self) -> Self:
        if self.minus and not self.minus.get_values():
            raise ValueError("minus is empty; give the keys to replace, or remove it")
        lower_bound = -1 if self.minus or self.metric == "accuracy_drop" else 0
        if self.metric != "rotation" and not lower_bound <= self.threshold <= 1:
            raise ValueError(
                f"threshold {self.threshold:g} is outside [{lower_bound}, 1]; write a fraction, such as 0.7 for 70%"
            )
        return self
