"""The step that displays hypotheses' decision rules and edits their thresholds."""

import re
from collections.abc import Sequence

from rich.console import RenderableType
from rich.text import Text
from textual.app import ComposeResult
from textual.widgets import Static

from probeshift.experiments.probe_stability.predictors.registry import PREDICTORS
from probeshift.plan.rule_text import HypothesisDescription, describe_hypotheses
from probeshift.plan.schema import Draft
from probeshift_tui.formatting import build_key_value_table, format_muted, format_plain, join_lines
from probeshift_tui.widgets.draft.setting_field import SettingField
from probeshift_tui.widgets.draft.state import DraftState
from probeshift_tui.widgets.draft.step import Step

_NUMBER_PATTERN = re.compile(r"(?<![\w.])-?\d+(\.\d+)?%?")
_GLOSSARY = {
    "ID": "In distribution: text like that which the probe was trained on.",
    "retention": "The fraction of a probe's margin over chance that remains under a shift.",
    "rotation": "The change in a probe's direction under a shift, corrected for noise.",
    "rho": "Rank correlation over held-out concepts; partial rho controls for class and row counts.",
    "Cliff's delta": "How much more often one error is the smaller than the larger, from -1 to 1.",
    "tau": "Agreement between two rankings, from -1 to 1.",
    "Holm": "A correction for testing several things at once.",
    "entailed": "One text follows from the other, in the view of an entailment model.",
    "BoN": "Best-of-n: answer with the highest-scoring of n candidates.",
    "PrivBoN": "The same with noise on the scores, which makes it private.",
    "ITP": "Accepts candidates above a threshold, to resist reward hacking.",
    "PrivITP": "Its private form.",
    "lift": "Accuracy gained over a single sample.",
    "fsrc": "Charges each query its realized cost; basic charges its worst case.",
}


def format_rule(hypothesis: HypothesisDescription) -> Text:
    """Return the decision rule of `hypothesis` with its numbers highlighted."""
    rule = format_plain(hypothesis.rule)
    rule.highlight_regex(_NUMBER_PATTERN, "bold cyan")
    return rule


def build_rule_table(draft: Draft) -> RenderableType:
    """Build a table of the id, title and decision rule of every hypothesis in `draft`."""
    rows = (
        (hypothesis.id, format_plain(f"{hypothesis.title}. ", "bold") + format_rule(hypothesis))
        for hypothesis in describe_hypotheses(draft)
    )
    return build_key_value_table(rows, "bold blue")


class HypothesesStep(Step):
    """Displays the rules and threshold fields of `hypothesis_ids`, and a glossary of their terms."""

    HELP = """
    Freezing commits you to evaluate each hypothesis by this rule, whatever the data show. Contradicted
    and inconclusive verdicts are valid results.
    """
    DEFAULT_CSS = """
    HypothesesStep {
        & > .rule { margin-bottom: 0; }
        & > .rule.-single { margin-bottom: 1; }
        & > .-spaced { margin-top: 1; }
    }
    """

    def __init__(self, state: DraftState, hypothesis_ids: Sequence[str]) -> None:
        self._hypotheses = [
            hypothesis for hypothesis in describe_hypotheses(state.draft) if hypothesis.id in hypothesis_ids
        ]
        self._is_single = len(hypothesis_ids) == 1
        super().__init__(
            state,
            f"{hypothesis_ids[0]}: {self._hypotheses[0].title}"
            if self._is_single
            else "Hypotheses on private selection",
        )

    def compose(self) -> ComposeResult:
        for index, hypothesis in enumerate(self._hypotheses):
            label = Static(self._format_hypothesis(hypothesis), id=hypothesis.id, classes="rule")
            yield label.set_class(self._is_single, "-single").set_class(index > 0, "-spaced")
            for key in hypothesis.threshold_keys:
                yield SettingField(self.state, key)
        rules = " ".join(hypothesis.rule for hypothesis in self._hypotheses)
        predictors = map(PREDICTORS.get, PREDICTORS.list_names())
        glossary = _GLOSSARY | {
            predictor.display_name: predictor.description
            for predictor in predictors
            if predictor.kind != "control"
        }
        rows = (
            (term, format_muted(definition))
            for term, definition in glossary.items()
            if re.search(rf"\b{re.escape(term)}\b", rules, re.IGNORECASE)
        )
        yield Static(build_key_value_table(rows, style=""), classes="-spaced")

    def _format_hypothesis(self, hypothesis: HypothesisDescription) -> Text:
        if self._is_single:
            return join_lines(format_plain(hypothesis.rationale, "italic"), Text(), format_rule(hypothesis))
        return join_lines(
            format_plain(f"{hypothesis.id}: {hypothesis.title}", "bold"),
            format_plain(hypothesis.rationale, "italic"),
            format_rule(hypothesis),
        )

    def on_setting_field_saved(self) -> None:
        for hypothesis in describe_hypotheses(self.state.draft):
            for label in self.query(f"#{hypothesis.id}").results(Static):
                label.update(self._format_hypothesis(hypothesis))
