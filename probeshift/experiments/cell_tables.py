"""Serialization of the tables under cells/ and of one work unit's result."""

from collections.abc import Iterable
from functools import cache
from typing import Annotated, Literal

from pydantic import Field, TypeAdapter

from probeshift.experiments.private_best_of_n.records import AlignmentRow
from probeshift.experiments.probe_stability.records import EntailmentRow, ProbeRow, ReplicateRow, ShiftRow
from probeshift.schema import Record
from probeshift.storage.json_records import parse_record_lines, serialize_records
from probeshift.storage.manifest import Manifest
from probeshift.storage.paths import RunPaths
from probeshift.storage.run_files import read_verified_file

BenchmarkRow = ProbeRow | ShiftRow | ReplicateRow | EntailmentRow
CellRow = Annotated[BenchmarkRow | AlignmentRow, Field(discriminator="kind")]


class UnitResult(Record):
    """The file that a worker writes for each computed or reused unit."""

    format: Literal[1] = 1
    unit: str
    plan_digest: str
    rows: list[CellRow]
    ledger: str = ""
    """The unit's entries for ledger.jsonl."""
    environment: dict[str, str] = {}
    reused_from: str | None = None


@cache
def _get_row_adapter() -> TypeAdapter[CellRow]:
    return TypeAdapter(CellRow)


def parse_cell_table(content: bytes, origin: str) -> list[CellRow]:
    """Parse the JSON Lines `content` into rows. `origin` names the file in an `InputError`."""
    return parse_record_lines(_get_row_adapter().validate_json, content, origin)


def serialize_cell_table(rows: Iterable[CellRow]) -> str:
    """Return `rows` as JSON Lines, sorted by cell id."""
    return serialize_records(sorted(rows, key=lambda row: row.cell))


def read_cell_rows(run: RunPaths, manifest: Manifest) -> dict[str, CellRow]:
    """Return the rows of a complete `run` by cell id, verifying each file against `manifest`."""
    paths = [run.directory / name for name in manifest.files if name.startswith("cells/")]
    return {
        row.cell: row
        for path in paths
        for row in parse_cell_table(read_verified_file(run, manifest, path), str(path))
    }
