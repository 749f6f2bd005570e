"""Text decoding, the readers for JSON and Parquet, and the JSON Lines writer."""

import gzip
import re
import zlib
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any

from pydantic_core import from_json, to_json
lazy from pyarrow import ArrowException
lazy from pyarrow.parquet import ParquetFile

from probeshift.data.cell_grids import (
    NumberedRecords,
)
from probeshift.data.json_documents import list_document_records
from probeshift.data.row import UNLABELED_CELL
from probeshift.data.sources import DataSource
from probeshift.data.table_schemas import (
    CONCEPT_SCHEMA,
    MAX_JSON_DOCUMENT_BYTES,
    MAX_LINE_CHARACTERS,
    MEGABYTE,
    POOL_SCHEMA,
    TASK_SCHEMA,
    TableSchema,
)
from probeshift.errors import InputError
from probeshift.files import open_atomically

JSON_LINES_SUFFIXES = (".jsonl", ".ndjson")
_ESCAPED_BYTE_PATTERN = re.compile("[\udc80-\udcff]")


def get_format_suffix(path: Path) -> str:
    """Return the lowercase suffix without `.gz`: `.csv` for both `a.csv` and `a.CSV.gz`."""
    return Path(path.name.lower().removesuffix(".gz")).suffix


def validate_size(name: str, size: int, limit: int) -> None:
    """Raise InputError, naming `name`, if `size` exceeds `limit` (both in bytes)."""
    if size > limit:
        raise InputError(
            f"{name} exceeds the limit of {limit // MEGABYTE:,} MB.",
            "Use a sample of it, or split it.",
        )


def validate_row_count(name: str, row_count: int, schema: TableSchema) -> None:
    """Raise InputError, naming `name`, if `row_count` exceeds `schema.max_rows`."""
    if row_count > schema.max_rows:
        raise InputError(
            f"{name} has more than the limit of {schema.max_rows:,} rows for {schema.display_name}.",
            "Use a sample of it, or split it.",
        )


def _open_stream(path: Path, encoding: str | None, errors: str = "strict") -> IO[str]:
    opener = gzip.open if path.suffix.lower() == ".gz" else open
    try:
        return opener(path, "rt", encoding=encoding or "utf-8", errors=errors)
    except LookupError:
        raise InputError(
            f"--encoding {encoding!r} is not a text encoding.", "Use a name such as cp1252 or utf-16."
        ) from None


def _build_decoding_error(path: Path, encoding: str | None) -> InputError:
    line_number = 1
    with suppress(UnicodeError), _open_stream(path, encoding, "surrogateescape") as stream:
        while chunk := stream.read(MEGABYTE):
            undecodable = _ESCAPED_BYTE_PATTERN.search(chunk)
            line_number += chunk.count("\n", 0, undecodable.start() if undecodable else None)
            if undecodable:
                break
    return InputError(
        f"{path.name}, line {line_number}: not {encoding or 'UTF-8'} text.",
        "Name its encoding with --encoding (`encoding` in the plan), such as cp1252 or utf-16, "
        "or save it as UTF-8. In Excel, that is 'CSV UTF-8' or .xlsx.",
    )


@contextmanager
def _open_text(path: Path, encoding: str | None) -> Iterator[IO[str]]:
    try:
        try:
            with _open_stream(path, encoding) as stream:
                if stream.read(1) != "\N{BYTE ORDER MARK}":
                    stream.seek(0)
                yield stream
        except UnicodeError:
            raise _build_decoding_error(path, encoding) from None
    except gzip.BadGzipFile, EOFError, zlib.error:
        raise InputError(f"{path.name} is not a valid gzip file.", "Copy or compress it again.") from None


def iter_lines(path: Path, source: DataSource, schema: TableSchema) -> Iterator[str]:
    """Yield the decoded lines of a text file, or raise InputError if it is undecodable or too large."""
    size = 0
    with _open_text(path, source.encoding) as stream:
        while line := stream.readline(MAX_LINE_CHARACTERS + 1):
            size += len(line)
            validate_size(path.name, size, schema.max_bytes)
            if len(line) > MAX_LINE_CHARACTERS:
                validate_size(f"One line of {path.name}", len(line), MAX_LINE_CHARACTERS)
            yield line


def count_lines(path: Path, source: DataSource, schema: TableSchema) -> int:
    """Count lines without parsing, to reject an oversized file early. Return 0 for a streamed schema."""
    size = line_count = 0
    with _open_text(path, source.encoding) as stream:
        while schema.is_loaded_in_memory and (chunk := stream.read(MEGABYTE)):
            size, line_count = size + len(chunk), line_count + chunk.count("\n")
            validate_size(path.name, size, schema.max_bytes)
    return line_count


def is_json_array_file(path: Path) -> bool:
    """Return whether `path` is a .json file that starts with an array of objects."""
    with suppress(InputError, OSError, EOFError, zlib.error):
        if get_format_suffix(path) == ".json":
            with _open_stream(path, "utf-8-sig", "replace") as stream:
                return bool(re.match(r"\s*\[\s*\{", stream.read(1000)))
    return False


def _read_json_document(path: Path, source: DataSource) -> Any:
    """Parse a file that is one JSON document. Return None for JSON Lines."""
    with _open_text(path, source.encoding) as stream:
        start = stream.read(MEGABYTE).lstrip()
        is_pretty_printed = bool(re.match(r"\{\s*\n", start))
        has_several_lines = "\n" in start.rstrip()
        is_single_object = (
            get_format_suffix(path) == ".json" and start.startswith("{") and not has_several_lines
        )
        if not (start.startswith("[") or is_pretty_printed or is_single_object):
            return None
        text = start + stream.read(MAX_JSON_DOCUMENT_BYTES)
    validate_size(f"The JSON document {path.name}", len(text), MAX_JSON_DOCUMENT_BYTES)
    try:
        return from_json(text, cache_strings="keys")
    except ValueError as error:
        if is_single_object or get_format_suffix(path) != ".json":
            return None
        raise InputError(
            f"{path.name} is not valid JSON: {error}.",
            "Write one array of {...} objects, or JSON Lines with one complete object per line.",
        ) from None


def read_json_records(path: Path, source: DataSource, schema: TableSchema) -> NumberedRecords:
    """Parse a JSON Lines file, or a table that is one JSON document.

    Args:
        path: The file, optionally gzipped.
        source: Supplies the encoding and the column mapping.
        schema: Supplies the size limits.

    Yields:
        (line number, object) for each nonblank line, or (1-based index, object) for each row of a document.

    Raises:
        InputError: A line is not a JSON object, or a limit is exceeded.
    """
    if schema.reader_version > 1 and (document := _read_json_document(path, source)) is not None:
        records = list_document_records(document, source, schema)
        validate_row_count(path.name, len(records), schema)
        for row_number, record in enumerate(records, 1):
            if not isinstance(record, dict):
                raise InputError(
                    f"{path.name}, row {row_number}: not a JSON object.", "Write each row as {...}."
                )
            yield row_number, record
        return
    validate_row_count(path.name, count_lines(path, source, schema), schema)
    for row_number, line in enumerate(iter_lines(path, source, schema), 1):
        validate_row_count(path.name, row_number, schema)
        if line.isspace():
            continue
        try:
            record = from_json(line, cache_strings="keys")
        except ValueError as error:
            raise InputError(
                f"{path.name}, row {row_number}: not valid JSON ({str(error).partition(' at line')[0]}).",
                "JSON Lines has one complete {...} object per line.",
            ) from None
        if not isinstance(record, dict):
            raise InputError(
                f"{path.name}, row {row_number}: not a JSON object.",
                "JSON Lines has one complete {...} object per line.",
            )
        yield row_number, record


def _read_class_names(arrow_schema: Any, schema: TableSchema) -> dict[str, list[str]]:
    """Return the names of each `ClassLabel` column, from the metadata that `datasets` stores."""
    if schema.reader_version == 1 or schema.display_name not in (
        CONCEPT_SCHEMA.display_name,
        TASK_SCHEMA.display_name,
    ):
        return {}
    with suppress(AttributeError, KeyError, TypeError, ValueError):
        features = from_json(arrow_schema.metadata[b"huggingface"])["info"]["features"]
        return {
            column: feature["names"]
            for column, feature in features.items()
            if column in arrow_schema.names
            and isinstance(feature, dict)
            and feature.get("_type") == "ClassLabel"
        }
    return {}


def read_arrow_records(
    name: str, arrow_schema: Any, batches: Iterable[Any], schema: TableSchema
) -> NumberedRecords:
    """Convert Arrow batches to records, with class names in place of the indices of a `ClassLabel`.

    Args:
        name: The table's name in error messages.
        arrow_schema: The schema of `batches`, with its metadata.
        batches: The record batches.
        schema: Supplies the size limit.

    Yields:
        (row number, record) pairs.

    Raises:
        InputError: Two columns have the same name, or the table is too large.
    """
    if schema.reader_version > 1 and len(set(arrow_schema.names)) < len(arrow_schema.names):
        raise InputError(f"{name} has two columns with the same name.", "Rename one of them.")
    name_by_index_by_column = {
        column: {-1: UNLABELED_CELL, **dict(enumerate(names))}
        for column, names in _read_class_names(arrow_schema, schema).items()
    }
    row_number = size = 0
    for batch in batches:
        size += batch.nbytes
        validate_size(name, size, schema.max_bytes)
        for record in batch.to_pylist(maps_as_pydicts="strict"):
            row_number += 1
            for column, name_by_index in name_by_index_by_column.items():
                record[column] = name_by_index.get(record[column], record[column])
            yield row_number, record


def get_batch_size(columns: Iterable[str], source: DataSource) -> int:
    """Return the rows per Arrow batch: 1 if each row contains all of a prompt's candidates."""
    matches = POOL_SCHEMA.match_columns(columns, source.columns)
    return 1 if matches["candidates"] or matches["replies"] else 256


def read_parquet_records(path: Path, source: DataSource, schema: TableSchema) -> NumberedRecords:
    """Yield (row number, record) from a Parquet file, or raise InputError if it is corrupt or too large."""
    try:
        with ParquetFile(path) as file:
            validate_row_count(path.name, file.metadata.num_rows, schema)
            row_groups = map(file.metadata.row_group, range(file.num_row_groups))
            validate_size(path.name, sum(group.total_byte_size for group in row_groups), schema.max_bytes)
            batches = file.iter_batches(get_batch_size(file.schema_arrow.names, source))
            yield from read_arrow_records(path.name, file.schema_arrow, batches, schema)
    except PermissionError:
        raise
    except ArrowException, OSError, KeyError, ValueError:
        raise InputError(f"{path.name} is not a valid Parquet file.", "Copy or export it again.") from None


def validate_output_suffix(path: Path) -> None:
    """Raise InputError unless `path` has a JSON Lines suffix."""
    if get_format_suffix(path) not in JSON_LINES_SUFFIXES:
        raise InputError(f"{path.name} is written as JSON Lines.", "Use the suffix .jsonl or .jsonl.gz.")


def write_json_lines(path: Path, records: Iterable[Mapping[str, Any]]) -> None:
    """Write `records` atomically, with NaN as null, and gzipped if `path` ends in `.gz`."""
    validate_output_suffix(path)
    lines = (to_json(record, inf_nan_mode="null") + b"\n" for record in records)
    with open_atomically(path) as stream:
        if path.suffix.lower() == ".gz":
            with gzip.GzipFile(filename="", mode="wb", fileobj=stream, mtime=0) as compressed_stream:
                compressed_stream.writelines(lines)
        else:
            stream.writelines(lines)


def validate_new_path(path: Path, hint: str = "Remove it, or write to another file.") -> None:
    """Raise InputError with `hint` if `path` exists."""
    if path.exists():
        raise InputError(f"{path} already exists.", hint)
