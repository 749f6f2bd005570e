"""The app's slow operations, each run in a short-lived process so that the event loop stays responsive."""

import asyncio
import os
import sys
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import redirect_stderr
from dataclasses import dataclass, field
from multiprocessing import get_context
from pathlib import Path
from typing import Any, Concatenate

from probeshift.audit.findings import AuditResult
from probeshift.data.sources import BUILTIN_PREFIX, ConceptSource, PoolSource
from probeshift.data.table_schemas import CONCEPT_SCHEMA, POOL_SCHEMA
from probeshift.data.tables import TablePreview, read_table_preview
from probeshift.errors import InputError, ProbeShiftError, format_error
from probeshift.plan.diff import FieldChange
from probeshift.storage.paths import create_ignored_directory
from probeshift.study.draft_file import edit_draft, read_draft
from probeshift.study.project import Study
lazy from probeshift.audit.study import audit_study
lazy from probeshift.data import source_parsing
lazy from probeshift.data.pools import read_pool
lazy from probeshift.study.check import check_draft
lazy from probeshift.study.draft import resolve_model_id, set_concepts, set_pools
lazy from probeshift.study.freeze import list_pending_changes

TABLE_SCHEMAS = {kind.display_name: kind for kind in (CONCEPT_SCHEMA, POOL_SCHEMA)}


@dataclass(frozen=True)
class DraftReview:
    """The content of the app's review step."""

    summary_lines: list[str]
    warnings: list[str]
    changes: list[FieldChange] | None
    """The changes that amending would make. None before the first freeze."""


@dataclass(frozen=True)
class TableSelection:
    """A table as the user entered it, with the options that `probeshift new` takes as flags."""

    table_kind: str
    """`concepts` or `pools`."""
    user_input: str
    header: bool = True
    sheet: str = ""
    columns: dict[str, str] = field(default_factory=dict)
    shifts: list[str] = field(default_factory=list)
    """Mappings of the form VALUE=SHIFT."""


def review_draft(study: Study) -> DraftReview:
    """Check the draft and, for a frozen study, list its pending changes."""
    result = check_draft(study)
    return DraftReview(
        result.facts, result.warnings, list_pending_changes(study) if study.list_versions() else None
    )


def run_audit(study: Study) -> AuditResult:
    """Audit `study`."""
    return audit_study(study)


def add_model(study: Study, user_input: str) -> None:
    """Validate the Hub id or model directory `user_input`, and add it to the draft."""
    benchmark = read_draft(study).benchmark
    models = benchmark.models if benchmark else []
    edit_draft(study, {"benchmark.models": [*models, resolve_model_id(user_input, study.locations)]})


def _parse_sources(study: Study, table: TableSelection) -> list[Any]:
    columns = [f"{role}={column}" for role, column in table.columns.items()]
    source = source_parsing.parse_table_source(
        table.user_input, study.locations, columns, table.sheet or None, not table.header
    )
    if table.table_kind == POOL_SCHEMA.display_name:
        return [source_parsing.build_pool_source(source)]
    return source_parsing.list_concept_sources(source, study.locations, table.shifts)


def _list_draft_sources(study: Study, table_kind: str) -> list[Any]:
    draft = read_draft(study)
    if table_kind == POOL_SCHEMA.display_name and draft.alignment:
        return draft.alignment.pools
    return draft.benchmark.data if table_kind == CONCEPT_SCHEMA.display_name and draft.benchmark else []


def _replace_sources(study: Study, table_kind: str, sources: list[Any]) -> None:
    if table_kind == POOL_SCHEMA.display_name:
        set_pools(study, sources)
    else:
        set_concepts(study, sources)


def preview_table(study: Study, table: TableSelection) -> TablePreview:
    """Return a preview of `table`, or of a directory's first table."""
    return read_table_preview(
        _parse_sources(study, table)[0], study.locations, TABLE_SCHEMAS[table.table_kind]
    )


def add_table(study: Study, table: TableSelection, keep_builtin: bool) -> None:
    """Add `table` to the draft, replacing any entry for the same file."""
    new_sources = _parse_sources(study, table)
    if table.table_kind == POOL_SCHEMA.display_name:
        read_pool(new_sources[0], study.locations)

    def get_source_key(source: ConceptSource | PoolSource) -> tuple[str | None, ...]:
        return source.path, source.sheet, source.config, source.split

    retained_sources = [
        source
        for source in _list_draft_sources(study, table.table_kind)
        if get_source_key(source) not in map(get_source_key, new_sources)
        and (keep_builtin or not source.path.startswith(BUILTIN_PREFIX))
    ]
    _replace_sources(study, table.table_kind, retained_sources + new_sources)


def remove_table(study: Study, table_kind: str, index: int) -> None:
    """Remove the source at `index` from the draft's `table_kind` list."""
    retained_sources = [
        source
        for source_index, source in enumerate(_list_draft_sources(study, table_kind))
        if source_index != index
    ]
    if not retained_sources:
        raise InputError(f"That is the last of the study's {table_kind}.", "Add another first.")
    _replace_sources(study, table_kind, retained_sources)


def _redirect_output(log_path: Path) -> None:
    """Send the worker's stdout and stderr to `log_path`, so that libraries do not write over the app."""
    with log_path.open("ab") as log:
        os.dup2(log.fileno(), 1)
        os.dup2(log.fileno(), 2)


def _call_in_repository[Result](
    root: Path, name: str, function: Callable[..., Result], /, *arguments: object, **keywords: object
) -> Result:
    os.chdir(root)
    try:
        return function(Study(root, name), *arguments, **keywords)
    except (ProbeShiftError, OSError) as error:
        # Subclasses with other constructor arguments cannot be unpickled.
        raise InputError(str(error)) from None


async def run_task[**Arguments, Result](
    study: Study,
    function: Callable[Concatenate[Study, Arguments], Result],
    /,
    *arguments: Arguments.args,
    **keywords: Arguments.kwargs,
) -> Result:
    """Call `function(study, ...)` in a new process. Cancellation terminates the process.

    Args:
        study: The first argument of `function`. The process runs in its repository.
        function: A module-level function whose arguments and result can be pickled.
        *arguments: Further positional arguments.
        **keywords: Keyword arguments.

    Returns:
        The return value of `function`.

    Raises:
        InputError: `function` raised an exception, or the process died.
    """
    log_path = create_ignored_directory(study.local_directory) / f"{function.__name__}.log"
    log_path.write_bytes(b"")
    # The resource tracker inherits `sys.stderr.fileno()`, which is -1 under Textual.
    with redirect_stderr(sys.__stderr__):
        pool = ProcessPoolExecutor(1, get_context("spawn"), _redirect_output, (log_path,))
        future = pool.submit(_call_in_repository, study.root, study.name, function, *arguments, **keywords)
    try:
        return await asyncio.wrap_future(future)
    except InputError:
        raise
    except Exception as error:
        raise InputError(f"{function.__name__} failed. {format_error(error)}") from error
    finally:
        pool.terminate_workers()
