"""Field-by-field differences between two plans, or any two JSON-like values."""

import json
import math
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from probeshift.plan.migrations import upgrade_plan_document

ABSENT = "(absent)"

# Every amendment changes these keys, so its diff omits them.
_LINEAGE_KEYS = {"digest", "version", "parent", "reason"}
_NUMBER_PATTERN = re.compile(r"-?\d+(\.\d+)?(e[-+]\d+)?")
_NAMING_KEYS = ("cell", "name", "id", "path")


@dataclass(frozen=True)
class FieldChange:
    """One differing value. `before` and `after` are JSON text truncated to 160 characters, or `ABSENT`."""

    field: str
    before: str
    after: str


def _format_value(value: Any) -> str:
    text = value if value is ABSENT else json.dumps(value, ensure_ascii=False, default=str)
    return text if len(text) <= 160 else f"{text[:157]}..."


def _index_by_name(entries: list[Any]) -> dict[str, Any] | None:
    """Key a list of tables by a unique naming key, so that an insertion is one change. None if there is none."""
    for key in _NAMING_KEYS:
        if all(isinstance(entry, dict) and isinstance(entry.get(key), str) for entry in entries):
            entries_by_name = {entry[key]: entry for entry in entries}
            if len(entries_by_name) == len(entries):
                return entries_by_name
    return None


def diff_documents(before: Any, after: Any, tolerance: float = 0.0, field: str = "") -> Iterator[FieldChange]:
    """Yield each differing leaf of two JSON-like values.

    Args:
        before: The old or expected value.
        after: The new or actual value.
        tolerance: The absolute or relative difference up to which numbers are equal.
        field: The dotted path of the two values, which prefixes each change's `field`.
    """
    if isinstance(before, dict) and isinstance(after, dict):
        for key in {**before, **after}:
            child_field = f"{field}.{key}" if field else key
            yield from diff_documents(before.get(key, ABSENT), after.get(key, ABSENT), tolerance, child_field)
    elif isinstance(before, list) and isinstance(after, list):
        yield from _diff_lists(before, after, tolerance, field)
    elif type(before) in (int, float) and type(after) in (int, float):
        if before != after and not (
            tolerance and math.isclose(before, after, rel_tol=tolerance, abs_tol=tolerance)
        ):
            yield FieldChange(field, _format_value(before), _format_value(after))
    elif type(before) is not type(after) or before != after:
        yield FieldChange(field, _format_value(before), _format_value(after))


def _diff_lists(before: list[Any], after: list[Any], tolerance: float, field: str) -> Iterator[FieldChange]:
    old, new = _index_by_name(before), _index_by_name(after)
    if old and new and [name for name in old if name in new] == [name for name in new if name in old]:
        for name in {**old, **new}:
            yield from diff_documents(
                old.get(name, ABSENT), new.get(name, ABSENT), tolerance, f"{field}[{name}]"
            )
    elif len(before) == len(after):
        for index, pair in enumerate(zip(before, after, strict=True)):
            yield from diff_documents(*pair, tolerance, f"{field}[{index}]")
    else:
        yield FieldChange(field, _format_value(before), _format_value(after))


def diff_plan_versions(parent: dict[str, Any], child: dict[str, Any]) -> list[FieldChange]:
    """Return the changes that an amendment makes.

    Lineage keys, a change of format and `[components]` entries that only repeat a changed setting are omitted.

    Args:
        parent: The raw document of the amended version.
        child: The raw document of the new version.
    """
    if parent["format"] != child["format"]:
        parent, child = upgrade_plan_document(parent, "The parent"), upgrade_plan_document(child, "The plan")
    changes = [change for change in diff_documents(parent, child) if change.field not in _LINEAGE_KEYS]
    changed_values = {
        (change.before, change.after) for change in changes if not change.field.startswith("components")
    }
    derived_fields = _list_renumbered_rules(parent, child) if changed_values else set()
    return [
        change
        for change in changes
        if not change.field.startswith("components")
        or not (change.field in derived_fields or (change.before, change.after) in changed_values)
    ]


def _list_renumbered_rules(parent: dict[str, Any], child: dict[str, Any]) -> set[str]:
    """Return the fields of the rule texts that are equal apart from the setting values they quote."""
    parent_rules, child_rules = (
        {
            (f"components.hypotheses[{hypothesis['id']}].rule", _NUMBER_PATTERN.sub("#", hypothesis["rule"]))
            for hypothesis in document.get("components", {}).get("hypotheses", [])
        }
        for document in (parent, child)
    )
    return {field for field, _ in parent_rules & child_rules}
