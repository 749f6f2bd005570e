"""Read and write records as JSON and JSON Lines."""

import json
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path

from pydantic import BaseModel, ValidationError

from probeshift.errors import InputError, UnsupportedFormatError


def parse_record[Parsed](validate_json: Callable[[bytes], Parsed], content: bytes, origin: str) -> Parsed:
    """Parse and validate one JSON record.

    Args:
        validate_json: A pydantic validator, such as `Manifest.model_validate_json`.
        content: The JSON text.
        origin: The record's name in error messages.

    Raises:
        UnsupportedFormatError: The record's `format` is an integer that the schema does not accept.
        InputError: The record is invalid for another reason.
    """
    try:
        return validate_json(content)
    except ValidationError as error:
        details = error.errors()
    for detail in details:
        if (
            detail["loc"][-1:] == ("format",)
            and detail["type"] == "literal_error"
            and type(detail["input"]) is int
        ):
            raise UnsupportedFormatError.from_version(origin, detail["input"], detail["ctx"]["expected"])
    field = ".".join(map(str, details[0]["loc"])) or "content"
    raise InputError(
        f"{origin} cannot be read ({field}: {details[0]['msg']}).",
        "Restore it with git. If a newer ProbeShift wrote it, upgrade.",
    )


def parse_valid_record[Model: BaseModel](model: type[Model], content: bytes) -> Model | None:
    """Return the JSON `content` as a `model`, or None if it is invalid."""
    try:
        return model.model_validate_json(content)
    except ValidationError:
        return None


def is_equivalent_content(first: bytes, second: bytes) -> bool:
    """Return whether two files differ only in line endings, or are JSON or JSON Lines with the same values."""
    if first.splitlines() == second.splitlines():
        return True
    with suppress(ValueError, RecursionError):
        return bool(json.loads(first) == json.loads(second))
    with suppress(ValueError, RecursionError):
        return list(map(json.loads, first.splitlines())) == list(map(json.loads, second.splitlines()))
    return False


def parse_record_lines[Parsed](
    validate_json: Callable[[bytes], Parsed], content: bytes, origin: str
) -> list[Parsed]:
    """Apply `parse_record` to each line of `content`. Errors include the line number."""
    return [
        parse_record(validate_json, line, f"Line {line_number} of {origin}")
        for line_number, line in enumerate(content.splitlines(), start=1)
    ]


def read_record[Model: BaseModel](model: type[Model], path: Path) -> Model:
    """Read the JSON file at `path` as a `model`."""
    return parse_record(model.model_validate_json, path.read_bytes(), str(path))


def read_records[Model: BaseModel](model: type[Model], path: Path) -> list[Model]:
    """Read each line of the JSON Lines file at `path` as a `model`. A missing file has no records."""
    return (
        parse_record_lines(model.model_validate_json, path.read_bytes(), str(path)) if path.exists() else []
    )


def serialize_records(records: Iterable[BaseModel]) -> str:
    """Return `records` as JSON Lines."""
    return "".join(record.model_dump_json() + "\n" for record in records)


def append_records(lines: Iterable[bytes], records: Iterable[BaseModel]) -> bytes:
    """Return `lines` followed by `records`. `lines` are not re-serialized, since the audit compares their bytes."""
    return b"".join(line + b"\n" for line in lines) + serialize_records(records).encode()


def read_lines(path: Path) -> list[bytes]:
    """Return the lines of the file at `path`, or an empty list if it does not exist."""
    return path.read_bytes().splitlines() if path.is_file() else []
