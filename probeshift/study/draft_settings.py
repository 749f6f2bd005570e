"""The editable settings of a draft, addressed by dotted key, for forms."""

import json
from collections.abc import Iterator
from functools import reduce
from typing import Any, Literal, get_args, get_origin

from pydantic import BaseModel

from probeshift.plan.schema import Draft
from probeshift.plan.serialization import get_section_model, resolve_section_model
from probeshift.privacy.accounting import ACCOUNTANTS
from probeshift.privacy.config import PrivacySettings
from probeshift.privacy.mechanism import MECHANISMS


def _get_child(section: BaseModel, name: str) -> Any:
    if isinstance(section, PrivacySettings) and name in MECHANISMS:
        return section.get_mechanism_settings(name)
    return getattr(section, name)


def get_setting_value(draft: Draft, key: str) -> Any:
    """Return the value of the dotted `key`; a mechanism with no table in `draft` has its defaults."""
    return reduce(_get_child, key.split("."), draft)


def iter_setting_keys(section: BaseModel, prefix: str = "") -> Iterator[str]:
    """Yield the dotted key of each editable setting in `section`, recursively, starting with `prefix`."""
    fields = type(section).model_fields
    mechanism_names = MECHANISMS.list_names() if isinstance(section, PrivacySettings) else []
    for name in dict.fromkeys([*fields, *mechanism_names]):
        value = _get_child(section, name)
        if isinstance(value, BaseModel):
            yield from iter_setting_keys(value, f"{prefix}{name}.")
        elif value is not None and name != "format" and not get_section_model(fields[name].annotation):
            yield prefix + name


def list_setting_choices(key: str) -> list[str]:
    """Return the allowed values of the dotted `key`, or an empty list if it is not an enumeration."""
    if key == "privacy.rule":
        return list(ACCOUNTANTS.list_names())
    if key == "release.mechanism":
        return list(MECHANISMS.list_names())
    *parents, field_name = key.split(".")
    annotation = resolve_section_model(Draft, parents).model_fields[field_name].annotation
    literals = [option for option in (annotation, *get_args(annotation)) if get_origin(option) is Literal]
    is_scalar_or_list = bool(literals) and annotation == literals[0] | list[literals[0]]  # type: ignore[valid-type]
    return list(get_args(literals[0])) if get_origin(annotation) is Literal or is_scalar_or_list else []


def format_setting_value(value: Any) -> str:
    """Return the text that `parse_setting_value` parses as `value`."""
    if isinstance(value, str) and value.isprintable() and value == value.strip(" '\""):
        return value
    return "".join(
        character if character.isprintable() else f"\\U{ord(character):08x}"
        for character in json.dumps(value, ensure_ascii=False)
    )
