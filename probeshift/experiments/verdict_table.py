"""The text of verdicts and their members, which the terminal, the app and the report share."""

from collections.abc import Mapping, Sequence

from probeshift.document.table import TextTable
from probeshift.experiments.members import derive_verdict
from probeshift.experiments.outcome import Direction, HypothesisOutcome, HypothesisTest
from probeshift.stats.intervals import PRINTED_DIGITS, round_estimate, round_interval
from probeshift.text import format_p_value, format_significant

NUMBER_HEADER = ["estimate", "interval", "threshold", "raw p", "Holm p"]


def build_optional_interval(lower: float | None, upper: float | None) -> tuple[float, float] | None:
    """Return `(lower, upper)`, or None if either bound is None."""
    return None if lower is None or upper is None else (lower, upper)


def _format_rounded(value: float) -> str:
    """Keep trailing zeros, which are significant, unless `value` is 0 or has no decimals to show."""
    return f"{value:#.{PRINTED_DIGITS}g}" if 0 < abs(value) < 100 else format_significant(value)


def format_estimate(value: float | None) -> str:
    """Format `value` with three significant digits, or as `-` if it is None."""
    return "-" if value is None else _format_rounded(round_estimate(value))


def format_verdict_interval(interval: tuple[float, float] | None) -> str:
    """Format `interval` rounded outward to three significant digits, or as `-` if it is None."""
    return "-" if interval is None else f"[{', '.join(map(_format_rounded, round_interval(*interval)))}]"


def format_threshold(threshold: float) -> str:
    """Format `threshold` without rounding, so that it compares with a printed interval as the verdict did."""
    return repr(threshold + 0.0).removesuffix(".0")


def get_direction(outcome: HypothesisOutcome, member: HypothesisTest | None = None) -> Direction:
    """Return the side of the threshold that supports `member`, or `outcome` if there is none."""
    return (member and member.supported_if) or outcome.supported_if


def format_numbers(outcome: HypothesisOutcome, member: HypothesisTest | None = None) -> list[str]:
    """Return the cells under `NUMBER_HEADER` of `member`, or of the headline if there is none."""
    row = member or outcome
    return [
        format_estimate(row.estimate),
        format_verdict_interval(row.interval),
        f"{'>' if get_direction(outcome, member) == 'above' else '<'} {format_threshold(row.threshold)}",
        format_p_value(row.p),
        format_p_value(row.p_holm),
    ]


def format_member_label(member: HypothesisTest) -> str:
    """Return the name of `member`, marked if it is a gate."""
    return f"{member.name} (gate)" if member.is_gate else member.name


def format_note(note: str) -> str:
    """Return `note` for display. Format 1 stores text that calls the zCDP cost rho, which here is Spearman's."""
    return note.replace("At equal rho the", "At equal zCDP cost the")


def describe_evidence(outcome: HypothesisOutcome) -> str:
    """Return a clause with the headline's quantity, estimate, interval and threshold, or else the note."""
    if outcome.estimate is None:
        return format_note(outcome.note).removesuffix(".")
    estimate, interval, *_ = format_numbers(outcome)
    value = estimate if outcome.interval is None else f"{estimate} {interval}"
    requirement = f"support needs it {outcome.supported_if} {format_threshold(outcome.threshold)}"
    # H5 is an acceptance check, which the estimate can pass although the interval does not.
    if (
        outcome.quantifier
        and outcome.interval
        and outcome.verdict == "supported"
        and derive_verdict(outcome.interval, outcome.threshold, outcome.supported_if) != "supported"
    ):
        requirement = f"the estimate itself must reach {format_threshold(outcome.threshold)}"
    headline = next((test for test in outcome.tests if test.name == outcome.headline_member), None)
    if headline and headline.is_gate:
        return f"only a gate blocks support, as {headline.name} is {value} and {requirement}"
    members = [test for test in outcome.tests if not test.is_gate]
    scope = ""
    if headline and len({(test.unit, test.threshold, test.supported_if) for test in members}) > 1:
        scope = f" for {headline.name}"
    elif headline and len(members) > 1:
        scope = f" at {'best' if outcome.quantifier == 'any' else 'worst'} over {len(members)} tests"
    return f"{outcome.statistic} is {value}{scope}, and {requirement}"


def describe_decision(outcome: HypothesisOutcome) -> str:
    """Return sentences with the members' quantity, the quantifier if there are several, and the outcome's note."""
    sentences = [f"Estimated: {outcome.statistic}."]
    if outcome.quantifier and sum(not test.is_gate for test in outcome.tests) > 1:
        sentences.append(f"{'One test' if outcome.quantifier == 'any' else 'Every test'} must be supported.")
    if any(test.is_gate for test in outcome.tests):
        sentences.append("A gate can block support but never contradicts.")
    return " ".join([*sentences, format_note(outcome.note)]).strip()


def build_verdict_table(
    outcomes: Sequence[HypothesisOutcome], titles: Mapping[str, str], rescored_verdicts: Mapping[str, str]
) -> TextTable:
    """Return one row per outcome.

    Args:
        outcomes: The registered outcomes.
        titles: Each hypothesis's title by id.
        rescored_verdicts: By id, the text for a column of current verdicts. If empty, the column is omitted.
    """
    rows = [
        [f"{outcome.id} {titles[outcome.id]}", outcome.verdict, *format_numbers(outcome)]
        for outcome in outcomes
    ]
    header = ["hypothesis", "verdict", *NUMBER_HEADER]
    if rescored_verdicts:
        header.append("rescored")
        for row, outcome in zip(rows, outcomes, strict=True):
            row.append(rescored_verdicts.get(outcome.id, "same rule"))
    return TextTable("Verdicts", header, rows)


def build_member_table(outcomes: Sequence[HypothesisOutcome]) -> TextTable:
    """Return one row per member of `outcomes`, with its note."""
    rows = [
        [
            outcome.id,
            format_member_label(test),
            test.verdict,
            *format_numbers(outcome, test),
            format_note(test.note),
        ]
        for outcome in outcomes
        for test in outcome.tests
    ]
    notes = [f"{outcome.id}. {describe_decision(outcome)}" for outcome in outcomes]
    notes.append("Holm's correction is within each hypothesis. A dash marks a test that has no such value.")
    header = ["claim", "name", "verdict", *NUMBER_HEADER, "note"]
    return TextTable("Every test behind the verdicts", header, rows, "\n".join(notes))
