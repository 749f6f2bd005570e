"""What a study examined and found, by experiment. The terminal, the app and the report all display this."""

from dataclasses import dataclass

from probeshift.experiments.methods import get_current_method_version
from probeshift.experiments.outcome import HypothesisOutcome
from probeshift.experiments.verdict_table import describe_evidence
from probeshift.plan.rescoring import rescore_hypotheses
from probeshift.plan.results import StudyResults
from probeshift.plan.rule_text import describe_hypotheses
from probeshift.report.study_facts import Fact, list_alignment_facts, list_benchmark_facts


def _join_clauses(subject: str, outcome: HypothesisOutcome, evidence: str) -> str:
    separator = ". " if outcome.estimate is None else ": "
    return (
        f"{subject} {outcome.verdict}{separator}{evidence}." if evidence else f"{subject} {outcome.verdict}."
    )


@dataclass(frozen=True)
class HypothesisFinding:
    """A registered outcome with its display text."""

    outcome: HypothesisOutcome
    title: str
    rule: str
    """The frozen rule text."""
    rescored: HypothesisOutcome | None
    """The outcome under the current method, if the rule has changed since the plan's method."""

    def describe_outcome(self) -> str:
        """Return the finding as one sentence."""
        evidence = describe_evidence(self.outcome)
        if self.outcome.estimate is None:  # The rest of the note is printed with the tests.
            evidence = evidence.partition(". ")[0]
        return _join_clauses(f"{self.outcome.id} ({self.title}) is", self.outcome, evidence)

    def describe_rescored_outcome(self) -> str:
        """Return the finding under the current method, or an empty string if the rule is unchanged."""
        if self.rescored is None:
            return ""
        return _join_clauses(
            f"Under method {get_current_method_version()} it is",
            self.rescored,
            describe_evidence(self.rescored),
        )


@dataclass(frozen=True)
class ExperimentOverview:
    """One experiment's inputs and findings."""

    name: str
    """The key of the experiment's table in the plan."""
    title: str
    facts: list[Fact]
    findings: list[HypothesisFinding]


def describe_method_change(results: StudyResults) -> str:
    """Return a notice if the plan's method version is not the current one, or else an empty string."""
    plan, current_version = results.plan, get_current_method_version()
    if plan.method_version >= current_version:
        return ""
    return (
        f"This study registered method {plan.method_version}, whose verdicts can disagree with their intervals. "
        f"Where a rule has changed, the stored cells are also rescored under method {current_version}; that is "
        f"not pre-registered. `probeshift amend {plan.name}` moves the study to method {current_version}."
    )


def build_overviews(results: StudyResults) -> list[ExperimentOverview]:
    """Return an overview of each experiment that has results.

    Args:
        results: A complete run. If its method version is not the current one, its cells are read and rescored.
    """
    plan = results.plan
    rescored = rescore_hypotheses(results)
    descriptions = {hypothesis.id: hypothesis for hypothesis in describe_hypotheses(plan)}
    findings = [
        HypothesisFinding(
            outcome, descriptions[outcome.id].title, descriptions[outcome.id].rule, rescored.get(outcome.id)
        )
        for outcome in results.hypotheses
    ]
    alignment_ids = {outcome.id for outcome in results.alignment.hypotheses} if results.alignment else set()
    overviews = []
    if results.benchmark:
        facts = list_benchmark_facts(plan, results.benchmark)
        probe_findings = [finding for finding in findings if finding.outcome.id not in alignment_ids]
        overviews.append(ExperimentOverview("benchmark", "Probe stability", facts, probe_findings))
    if results.alignment:
        facts = list_alignment_facts(plan, results.alignment)
        alignment_findings = [finding for finding in findings if finding.outcome.id in alignment_ids]
        overviews.append(ExperimentOverview("alignment", "Private Best-of-N", facts, alignment_findings))
    return overviews
