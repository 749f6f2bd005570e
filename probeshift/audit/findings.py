"""The audit's result types, and helpers that build findings."""

from collections.abc import Iterable, Iterator
from dataclasses import asdict, dataclass, field
from itertools import islice
from typing import Literal

from probeshift.audit.history import ExaminedHistory
from probeshift.errors import (
    ExitCode,
    ProbeShiftError,
    UnknownComponentError,
    UnsupportedFormatError,
    format_error,
)
from probeshift.plan.diff import FieldChange

FindingStatus = Literal["violation", "could not check", "disclosed deviation", "as registered", "listed"]

AUDIT_LIMITATIONS = (
    "runs made elsewhere, and data examined outside this repository or with other tools",
    "a run, pilot or exploration discarded by `git reset` or a rewrite, if no ref, reflog or later freeze records it",
    "rows forged before they were committed (`probeshift reproduce` recomputes a sample)",
    "a history rebuilt with false dates, unless an outside timestamp covers the plan",
)

_STATUSES_BY_SEVERITY: tuple[FindingStatus, ...] = ("violation", "could not check", "disclosed deviation")
_MAX_FINDINGS_PER_CHECK = 20


@dataclass(frozen=True)
class Finding:
    """The outcome of one check. The field names are keys of `audit --json`."""

    check: str
    status: FindingStatus
    """`listed` is informational and does not affect the overall status."""
    planned: str
    """The expected value."""
    found: str
    """The actual value."""
    study: str = ""


@dataclass(frozen=True)
class AuditResult:
    findings: list[Finding]
    examined: ExaminedHistory = field(default_factory=ExaminedHistory)

    @property
    def status(self) -> FindingStatus:
        """The most severe status among the findings."""
        statuses = {finding.status for finding in self.findings}
        return next((status for status in _STATUSES_BY_SEVERITY if status in statuses), "as registered")

    def to_json_dict(self) -> dict[str, object]:
        """Return the output of `audit --json`."""
        return {
            "status": self.status,
            "findings": [asdict(finding) for finding in self.findings],
            "examined": asdict(self.examined),
            "cannot_see": AUDIT_LIMITATIONS,
        }

    def get_exit_code(self, strict: bool = False) -> ExitCode:
        """Return the exit code. With `strict`, a disclosed deviation counts as a violation."""
        statuses = {finding.status for finding in self.findings}
        if "violation" in statuses or (strict and "disclosed deviation" in statuses):
            return ExitCode.VIOLATION
        return ExitCode.INCOMPLETE if "could not check" in statuses else ExitCode.SUCCESS


def compare_values(check: str, expected: object, actual: object) -> Finding:
    """Return `as registered` if `expected == actual`, and a violation otherwise."""
    return Finding(check, "as registered" if expected == actual else "violation", str(expected), str(actual))


def build_error_finding(check: str, expected: str, error: Exception) -> Finding:
    """Return a violation for `error`, or `could not check` if it is an unknown format, method or component."""
    is_unsupported = isinstance(error, UnsupportedFormatError | UnknownComponentError)
    message = error.message if isinstance(error, ProbeShiftError) else format_error(error)
    return Finding(check, "could not check" if is_unsupported else "violation", expected, message)


def truncate_findings(check: str, findings: Iterable[Finding]) -> Iterator[Finding]:
    """Yield the first 20 `findings`, then one finding that counts the rest."""
    remaining_findings = iter(findings)
    first_findings = list(islice(remaining_findings, _MAX_FINDINGS_PER_CHECK))
    yield from first_findings
    if omitted_count := sum(1 for _ in remaining_findings):
        yield Finding(check, first_findings[-1].status, "no other difference", f"{omitted_count} more")


def build_findings(check: str, status: FindingStatus, changes: Iterable[FieldChange]) -> Iterator[Finding]:
    """Yield a finding with `status` for each of `changes`, truncated."""
    findings = (
        Finding(f"{check}: {change.field}", status, change.before, change.after) for change in changes
    )
    return truncate_findings(check, findings)


def build_violations(check: str, changes: Iterable[FieldChange]) -> Iterator[Finding]:
    """Yield a violation for each of `changes`, truncated."""
    return build_findings(check, "violation", changes)
