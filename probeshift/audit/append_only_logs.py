"""Check the two append-only files: the format 1 pilot log and the human ratings."""

import re
from collections.abc import Generator, Iterator, Sequence
from contextlib import suppress
from itertools import chain, repeat
from pathlib import Path

from pydantic import BaseModel

from probeshift.audit.attempts import AttemptRecord
from probeshift.audit.findings import Finding, build_error_finding, truncate_findings
from probeshift.audit.history import FileHistory
from probeshift.audit.inputs import read_available_data
from probeshift.data.locations import DataLocations
from probeshift.errors import InputError
from probeshift.experiments.cell_tables import CellRow
from probeshift.experiments.probe_stability.ratings import (
    RewriteKey,
    get_rewrite_key,
    read_inherited_ratings,
    select_rewrites_to_rate,
)
from probeshift.experiments.probe_stability.records import Rating
from probeshift.plan.schema import Plan
from probeshift.storage.exposure_records import Format1Pilot
from probeshift.storage.json_records import parse_record_lines, parse_valid_record, read_lines
from probeshift.storage.paths import StudyPaths

_CONFLICT_MARKER_PATTERN = re.compile(rb"([<=>|])\1{6}( .*)?")


def _check_append_only[Model: BaseModel](
    check: str, model: type[Model], path: Path, history: FileHistory
) -> Generator[Finding, None, list[Model]]:
    """Check that every committed record is still present, in any order, since a merge may interleave lines."""

    def normalize_line(line: bytes) -> str | None:
        record = parse_valid_record(model, line)
        return record.model_dump_json() if record else None

    lines = read_lines(path)
    current_records = set(filter(None, map(normalize_line, lines)))
    uncommitted_records, invalid_commits = set(current_records), []
    replacements: dict[str, str] = {}
    for committed in history.list_versions(path):
        committed_records = list(map(normalize_line, committed.content.splitlines()))
        uncommitted_records.difference_update(committed_records)
        if None in committed_records:
            invalid_commits.append(committed.commits[0])
        for record, new_line in zip(committed_records, chain(lines, repeat(b"")), strict=False):
            if record and record not in current_records:
                replacements[record] = new_line.decode(errors="replace") or "removed"
    yield from truncate_findings(
        check, (Finding(check, "violation", old, new) for old, new in replacements.items())
    )
    for commit in invalid_commits:
        description = f"other lines, such as conflict markers, in commit {commit[:10]}"
        yield Finding(check, "listed", "only records", description)
    if uncommitted_records and not history.incomplete_reason:
        description = f"{len(uncommitted_records)} lines are not"
        yield Finding(check, "could not check", "committed, so that a change shows", description)
    record_lines = (line for line in lines if line.strip() and not _CONFLICT_MARKER_PATTERN.fullmatch(line))
    try:
        return parse_record_lines(model.model_validate_json, b"\n".join(record_lines), path.name)
    except InputError as error:
        yield build_error_finding(check, "readable lines", error)
        return []


def _read_true_labels(plan: Plan, locations: DataLocations) -> dict[RewriteKey, str]:
    """Read the labels of the pinned data that is available locally."""
    return {
        (name, row.item or "", row.shift): row.label
        for name, concept in read_available_data(plan, locations).concepts.items()
        for row in concept.rows
    }


def _list_rating_violations(
    study: StudyPaths, attempt: AttemptRecord, plan: Plan, rows: Sequence[CellRow], ratings: Sequence[Rating]
) -> Iterator[tuple[RewriteKey, str, str]]:
    """Yield (rewrite, expected, actual) for each invalid rating."""
    sample = set(select_rewrites_to_rate(plan, rows))
    labels = _read_true_labels(plan, DataLocations.load_from_file(study.root, study.locations_file))
    first_ratings: dict[RewriteKey, Rating] = {}
    with suppress(InputError):  # The check of the earlier run reports this error.
        inherited = read_inherited_ratings(study, plan, plan.version, attempt.manifest.reused, rows)
        first_ratings = {get_rewrite_key(rating): rating for rating in inherited}
    for rating in ratings:
        rewrite = get_rewrite_key(rating)
        if rewrite not in sample:
            yield rewrite, "only the frozen sample is rated", "not in the sample"
        if labels.get(rewrite, rating.label) != rating.label:
            yield rewrite, f"scored against the data's label, {labels[rewrite]}", rating.label
        if (first_rating := first_ratings.setdefault(rewrite, rating)) != rating:
            yield rewrite, f"rated once, as {first_rating.chosen}", f"rated again, as {rating.chosen}"


def check_ratings(
    study: StudyPaths,
    attempt: AttemptRecord,
    plan: Plan,
    rows: Sequence[CellRow] | None,
    history: FileHistory,
) -> Generator[Finding, None, list[Rating]]:
    """Check a run's ratings.jsonl. If `rows` is None, only its history is checked.

    Returns:
        The ratings, or an empty list if the file is missing or unreadable.
    """
    check = f"run {attempt.run.id} ratings"
    ratings = yield from _check_append_only(check, Rating, attempt.run.ratings_file, history)
    if ratings and rows:
        violations = (
            Finding(f"{check}: {' | '.join(rewrite)}", "violation", expected, actual)
            for rewrite, expected, actual in _list_rating_violations(study, attempt, plan, rows, ratings)
        )
        yield from truncate_findings(check, violations)
        yield Finding(check, "listed", "a person's ratings may follow the run", f"{len(ratings)} ratings")
    return ratings


def check_format_1_pilots(study: StudyPaths, history: FileHistory) -> Iterator[Finding]:
    """Check that no pilot was removed from pilots.jsonl. `check_exposure` evaluates the pilots."""
    yield from _check_append_only("pilots", Format1Pilot, study.pilots_file, history)
