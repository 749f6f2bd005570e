"""Compare a stored record with a recomputed one on the fields that the stored record's format defines."""

import tomllib
from functools import cache
from itertools import chain, repeat
from pathlib import Path
from typing import Any


@cache
def get_defined_fields(format_version: int) -> dict[str, frozenset[str]]:
    """Return the field names that `format_version` defines, by record path (see stored_fields.toml)."""
    tables = tomllib.loads(Path(__file__).with_suffix(".toml").read_text(encoding="utf-8"))
    fields: dict[str, frozenset[str]] = {}
    for version, table in tables.items():
        if int(version) <= format_version:
            for path, names in table.items():
                fields[path] = fields.get(path, frozenset()).union(names)
    return fields


def drop_later_fields(recomputed: Any, stored: Any, path: str, format_version: int) -> Any:
    """Remove the fields that a record of an older format cannot be expected to have.

    A field is kept if the format defines it or the stored record has it, so a deleted field remains a difference.

    Args:
        recomputed: The record that this release computes, as JSON values.
        stored: The stored record as JSON values, without defaults filled in.
        path: `results`, or a row's `kind`.
        format_version: The stored record's `format`.

    Returns:
        A copy of `recomputed` without the later fields.
    """
    if isinstance(recomputed, list) and isinstance(stored, list):
        return [
            drop_later_fields(element, stored_element, path, format_version)
            for element, stored_element in zip(recomputed, chain(stored, repeat(None)), strict=False)
        ]
    if not (isinstance(recomputed, dict) and isinstance(stored, dict)):
        return recomputed
    defined_fields = get_defined_fields(format_version).get(path)
    return {
        key: drop_later_fields(
            value, stored.get(key), f"{path}.{key if defined_fields else '*'}", format_version
        )
        for key, value in recomputed.items()
        if defined_fields is None or key in defined_fields or key in stored
    }
