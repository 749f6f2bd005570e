"""The components that a plan registers. The grid, the analysis and the audit read these lists."""

from typing import Any, Literal

from probeshift.schema import Section

PredictorKind = Literal["existing", "composite", "other", "control", "oracle"]
Quantifier = Literal["any", "all"]


class RegisteredHypothesis(Section):
    id: str
    rule: str
    """The rule text as it was frozen."""
    thresholds: dict[str, Any] = {}
    quantifier: Quantifier | None = None
    """Whether one member or every member must be supported. Method 1 has none."""
    is_custom: bool | None = None
    """True if `hypotheses.custom` defines it."""


class Components(Section):
    """Names are not validated against the registries, so a plan with an unknown component still opens."""

    predictors: list[str] = []
    predictor_kinds: dict[str, PredictorKind] = {}
    """The kind of each of `predictors`, so that the analysis does not depend on their registration."""
    estimators: list[str] = []
    mechanisms: list[str] = []
    accounting_rules: list[str] = []
    hypotheses: list[RegisteredHypothesis] = []

    def get_quantifier(self, hypothesis_id: str) -> Quantifier:
        """Return the frozen quantifier of `hypothesis_id`, or `all` if it has none."""
        return (
            next((entry.quantifier for entry in self.hypotheses if entry.id == hypothesis_id), None) or "all"
        )
