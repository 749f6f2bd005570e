"""Checks of a complete run's files against their digests, and of its cells against the frozen grid."""

import json
from collections import Counter
from collections.abc import Generator, Iterator, Sequence
from pathlib import Path
from typing import Any

from probeshift.audit.attempts import AttemptRecord
from probeshift.audit.findings import Finding, build_error_finding, build_violations, truncate_findings
from probeshift.audit.history import FileHistory
from probeshift.errors import InputError
from probeshift.experiments.cell_tables import CellRow, parse_cell_table
from probeshift.experiments.protocol import RowViolation, list_experiment_classes
from probeshift.plan.diff import diff_documents
from probeshift.plan.grid import has_ledger, list_work_units
from probeshift.plan.schema import Plan
from probeshift.storage.json_records import is_equivalent_content
from probeshift.storage.manifest import compute_file_digest
from probeshift.storage.run_files import restore_formatting


def _parse_for_diff(file_name: str, content: bytes) -> Any:
    """Parse a JSON file, or a JSON Lines file into a mapping keyed by cell id or line number."""
    if not file_name.endswith(".jsonl"):
        return json.loads(content)
    records = [json.loads(line) for line in content.splitlines()]
    return {record.get("cell", f"line {number}"): record for number, record in enumerate(records, start=1)}


def _find_original(path: Path, digest: str, history: FileHistory) -> bytes | None:
    """Return the content that has `digest`, from the working tree or the history."""
    contents = [path.read_bytes(), *(version.content for version in history.list_versions(path))]
    return next(filter(None, (restore_formatting(content, digest) for content in contents)), None)


def _diff_against_original(check: str, path: Path, original: bytes) -> Iterator[Finding]:
    """Yield the fields in which `path` differs from `original`."""
    try:
        before, after = _parse_for_diff(path.name, original), _parse_for_diff(path.name, path.read_bytes())
        yield from build_violations(check, diff_documents(before, after))
    except ValueError, AttributeError, TypeError, RecursionError:
        yield Finding(check, "violation", "JSON", "malformed")


def _check_file_history(
    check: str, path: Path, original: bytes, attempt: AttemptRecord, history: FileHistory
) -> Iterator[Finding]:
    """Yield a finding for each committed version of `path` whose values differ from those of `original`."""
    if len(history.get_commits_by_blob(path)) <= 1:
        return
    for version in history.list_versions(path):
        if is_equivalent_content(version.content, original):
            continue
        commit = version.commits[0]
        if not attempt.end_commits or any(
            history.is_strict_ancestor(commit, end_commit) for end_commit in attempt.end_commits
        ):
            actual = f"commit {commit[:10]} had stored other results before"
            yield Finding(check, "violation", "the first committed results", actual)
        else:
            yield Finding(
                check, "listed", "one content", f"differs in commit {commit[:10]}, but is intact now"
            )


def _check_stored_file(
    check: str, path: Path, digest: str, attempt: AttemptRecord, history: FileHistory
) -> Generator[Finding, None, bool]:
    """Compare the file at `path` with `digest`, and return whether its values are intact."""
    content = original = path.read_bytes()
    if (actual_digest := compute_file_digest(content)) != digest:
        found_original = _find_original(path, digest, history)
        if found_original is None or not is_equivalent_content(original := found_original, content):
            yield Finding(check, "violation", digest or "a digest in the manifest", actual_digest)
            if found_original is not None:
                yield from _diff_against_original(check, path, found_original)
            return False
        yield Finding(check, "listed", digest, "reformatted, with the same values")
    yield from _check_file_history(check, path, original, attempt, history)
    return True


def _list_table_names(plan: Plan) -> set[str]:
    return {f"cells/{unit.table_file_name}" for unit in list_work_units(plan)}


def _list_added_tables(attempt: AttemptRecord, expected_names: set[str], history: FileHistory) -> set[str]:
    """Return the other tables under cells/, except hidden files, ignored files and copies of the run's own."""
    paths_by_name = {
        path.relative_to(attempt.run.directory).as_posix(): path
        for path in attempt.run.cells_directory.rglob("*.jsonl")
    }
    return {
        name
        for name, path in paths_by_name.items()
        if name not in expected_names
        and "/." not in name
        and path.is_file()
        and compute_file_digest(path.read_bytes()) not in attempt.manifest.files.values()
        and not (history.repository and history.repository.is_ignored(path))
    }


def check_files(attempt: AttemptRecord, plan: Plan, history: FileHistory) -> Iterator[Finding]:
    """Check that a run stores exactly the files that its plan requires, each with its manifest's digest.

    Args:
        attempt: A complete attempt.
        plan: The plan that it ran.
        history: The committed versions of its files.

    Yields:
        A finding for each added, missing or modified file, and one `as registered` if all are intact.
    """
    run, digests = attempt.run, attempt.manifest.files
    expected_names = {"results.json", *_list_table_names(plan)}
    if has_ledger(plan):
        expected_names.add("ledger.jsonl")
    table_names = _list_added_tables(attempt, expected_names, history)
    intact_count = 0
    for name in sorted(expected_names | table_names | digests.keys()):
        check, path = f"run {run.id} {name}", run.directory / name
        if name not in expected_names:
            yield Finding(check, "violation", "no such file", "added")
        elif not path.is_file():
            yield Finding(check, "violation", "stored by the run", "missing")
        else:
            intact_count += yield from _check_stored_file(
                check, path, digests.get(name, ""), attempt, history
            )
    if intact_count == len(expected_names):
        yield Finding(
            f"run {run.id} files", "as registered", f"{intact_count} files", "each matches its digest"
        )


def _validate_rows(plan: Plan, planned_cells: set[str], rows: Sequence[CellRow]) -> Iterator[RowViolation]:
    """Yield the missing, added and duplicated cells, then each experiment's violations."""
    row_counts = Counter(row.cell for row in rows)
    for cell in sorted(planned_cells - row_counts.keys()):
        yield RowViolation(cell, "one row", "missing")
    for cell, row_count in row_counts.items():
        if cell not in planned_cells:
            yield RowViolation(cell, "not in the grid", "added")
        elif row_count > 1:
            yield RowViolation(cell, "one row", f"duplicated: {row_count} rows")
    planned_rows = [row for row in rows if row.cell in planned_cells]
    for experiment_class in list_experiment_classes():
        experiment_rows = experiment_class.select_rows(planned_rows)
        if getattr(plan, experiment_class.name):
            yield from experiment_class(plan).validate_rows(experiment_rows)
        else:
            yield from (
                RowViolation(row.cell, "one row", "describes another cell") for row in experiment_rows
            )


def check_cells(attempt: AttemptRecord, plan: Plan) -> Generator[Finding, None, list[CellRow] | None]:
    """Check that a run stores one valid row for each cell of the frozen grid, and no other row.

    Args:
        attempt: A complete attempt.
        plan: The plan that it ran.

    Yields:
        The violations, or one `as registered` finding.

    Returns:
        The rows sorted by cell id, or None after a violation.
    """
    run = attempt.run
    check = f"run {run.id} cells"
    rows: list[CellRow] = []
    for path in filter(Path.is_file, (run.directory / name for name in sorted(_list_table_names(plan)))):
        try:
            rows += parse_cell_table(path.read_bytes(), f"cells/{path.name}")
        except InputError as error:
            yield build_error_finding(check, "readable tables", error)
            return None
    planned_cells = {cell for unit in list_work_units(plan) for cell in unit.cell_ids}
    violations = [
        Finding(f"{check}: {violation.cell}", "violation", violation.expected, violation.actual)
        for violation in _validate_rows(plan, planned_cells, rows)
    ]
    if violations:
        yield from truncate_findings(check, violations)
        return None
    unmeasurable_count = sum(row.status != "done" for row in rows)
    actual = f"{len(rows)} cells, {unmeasurable_count} not measurable"
    yield Finding(check, "as registered", f"{len(planned_cells)} cells", actual)
    return sorted(rows, key=lambda row: row.cell)
