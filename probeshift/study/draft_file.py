"""Reading, rendering and editing draft.toml. Edits preserve the user's comments."""

import tomllib
from collections.abc import Mapping, Sequence
from copy import deepcopy
from typing import Any

import tomlkit
from pydantic import BaseModel
from tomlkit.items import Table

from probeshift.data.sources import DataSource
from probeshift.errors import InputError
from probeshift.files import write_atomically
from probeshift.plan.schema import Draft
from probeshift.plan.serialization import (
    get_section_model,
    parse_toml,
    resolve_section_model,
    to_document,
    validate_document,
)
from probeshift.study.project import Study

_HEADER = "A draft. Edit it freely, then run `probeshift check` and `probeshift freeze`."
_MAX_INLINE_LIST_LENGTH = 90


def serialize_sources(sources: Sequence[DataSource]) -> list[dict[str, Any]]:
    """Return `sources` as TOML tables, without default values."""
    return [source.model_dump(exclude_defaults=True) for source in sources]


def _to_toml_item(value: Any) -> Any:
    if isinstance(value, dict):
        inline = tomlkit.inline_table()
        inline.update(value)
        return inline
    if isinstance(value, list) and value and isinstance(value[0], dict):
        tables = tomlkit.aot()
        for entry in value:
            tables.append(_to_toml_table(entry))
        return tables
    if isinstance(value, list) and len(repr(value)) > _MAX_INLINE_LIST_LENGTH:
        array = tomlkit.array().multiline(True)
        array.extend(value)
        return array
    return value


def _to_toml_table(entry: Mapping[str, Any]) -> Table:
    table = tomlkit.table()
    for key, value in entry.items():
        table.add(key, _to_toml_item(value))
    return table


def _add_settings(table: Any, settings: BaseModel) -> None:
    """Add `settings` to `table`, scalars first: in TOML, a key after a sub-table belongs to the sub-table."""
    fields = type(settings).model_fields
    values = to_document(settings)
    for key in sorted(values, key=lambda key: get_section_model(fields[key].annotation) is not None):
        value = getattr(settings, key)
        if isinstance(value, BaseModel):
            section = tomlkit.table()
            _add_settings(section, value)
            table.add(key, section)
        elif get_section_model(fields[key].annotation):
            table.add(key, _to_toml_item(serialize_sources(value)))
        else:
            if description := fields[key].description:
                table.add(tomlkit.comment(description))
            table.add(key, _to_toml_item(values[key]))


def render_draft(draft: Draft) -> str:
    """Return `draft` as TOML, with each setting's description as a comment."""
    document = tomlkit.document().add(tomlkit.comment(_HEADER)).add(tomlkit.nl())
    _add_settings(document, draft)
    return tomlkit.dumps(document)


def set_dotted_key(document: Any, key: str, value: Any) -> None:
    """Set `key`, such as `benchmark.data.0.path`, in `document`. A `value` of None removes the key."""
    *parents, leaf_key = key.split(".")
    try:
        for part in parents:
            document = document[int(part)] if isinstance(document, list) else document.setdefault(part, {})
        if value is None:
            document.pop(leaf_key, None)
        else:
            document[int(leaf_key) if isinstance(document, list) else leaf_key] = value
    except ValueError, IndexError, TypeError, AttributeError:
        raise InputError(
            f"{key} is not a setting.", "Use a dotted key such as privacy.privbon.sigma."
        ) from None


def parse_setting_value(key: str, text: str) -> Any:
    """Parse the user input `text` as a TOML value, or keep it verbatim if `key` is a string setting."""
    *parents, leaf_key = key.split(".")
    field = resolve_section_model(Draft, parents).model_fields.get(leaf_key)
    try:
        value = tomllib.loads(f"value = {text}")["value"]
    except tomllib.TOMLDecodeError:
        return float(text) if text.replace(".", "", 1).isdecimal() and not _is_string_field(field) else text
    return text if _is_string_field(field) and not isinstance(value, str) else value


def _is_string_field(field: Any) -> bool:
    return field is not None and field.annotation in (str, str | None)


def get_setting_description(key: str) -> str:
    """Return the help text of the dotted `key`."""
    *parents, leaf_key = key.split(".")
    return resolve_section_model(Draft, parents).model_fields[leaf_key].description or ""


def _read_draft_text(study: Study) -> str:
    """Return the text of draft.toml or, if it is missing, a draft rendered from the latest frozen plan."""
    if study.draft_file.exists():
        content = study.draft_file.read_bytes()
        parse_toml(content, study.get_relative_path(study.draft_file))
        return content.decode("utf-8-sig")
    frozen = to_document(study.read_latest_plan())
    return render_draft(
        validate_document(
            Draft, {key: frozen[key] for key in Draft.model_fields if key in frozen}, "The latest plan"
        )
    )


def read_draft(study: Study) -> Draft:
    """Return the validated draft of `study`, or raise `InputError`."""
    return validate_document(
        Draft, tomllib.loads(_read_draft_text(study)), study.get_relative_path(study.draft_file)
    )


def edit_draft(study: Study, edits: Mapping[str, Any]) -> Draft:
    """Apply edits to the draft and save it.

    Args:
        study: The study whose draft is edited.
        edits: New values by dotted key. None removes a key.

    Returns:
        The edited draft.

    Raises:
        InvalidPlanError: The edited draft is invalid. The file is unchanged.
    """
    text = _read_draft_text(study)
    edited = tomllib.loads(text)
    for key, value in edits.items():
        set_dotted_key(edited, key, deepcopy(value))
    draft = validate_document(Draft, edited, study.get_relative_path(study.draft_file))
    document = tomlkit.parse(text)
    for key, value in edits.items():
        section = getattr(draft, key, None)
        if isinstance(section, BaseModel):
            document[key] = tomlkit.table()
            _add_settings(document[key], section)
        else:
            set_dotted_key(document, key, None if value is None else _to_toml_item(value))
    study.save_locations()
    write_atomically(study.draft_file, tomlkit.dumps(document))
    return draft
