"""Parse, validate and serialize plans as TOML."""

import difflib
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Any, get_args

import tomli_w
from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails

from probeshift.digest import compute_plan_digest
from probeshift.errors import InputError
from probeshift.plan.migrations import migrate_plan_document
from probeshift.plan.schema import Draft, Plan
from probeshift.privacy.config import PrivacySettings
from probeshift.privacy.mechanism import MECHANISMS

_FROZEN_HEADER = "# A frozen pre-registration. Never edit it: change draft.toml and run `probeshift amend`.\n"


class InvalidPlanError(InputError):
    """A plan fails schema validation. `field_errors` maps each dotted key to its error message."""

    def __init__(self, origin: str, field_errors: dict[str, str]) -> None:
        lines = "".join(f"\n  {key}: {message}" for key, message in field_errors.items())
        super().__init__(f"{origin} is not valid:{lines}", "Correct that and try again.")
        self.field_errors = field_errors


def parse_toml(content: bytes, origin: str) -> dict[str, Any]:
    """Parse UTF-8 TOML. `origin` is the file's name in error messages.

    Raises:
        InputError: `content` is not UTF-8 or not TOML.
    """
    try:
        return tomllib.loads(content.decode("utf-8-sig"))
    except UnicodeDecodeError:
        raise InputError(f"{origin} is not UTF-8 text.", "Save it as UTF-8.") from None
    except (ValueError, RecursionError) as error:
        raise InputError(
            f"{origin} is not valid TOML: {error}.",
            'Put text in straight "quotes", write decimals with a point, and write paths with forward slashes.',
        ) from None


def get_section_model(annotation: Any) -> type[BaseModel] | None:
    """Return the model class in a field's `annotation`, which may be optional or a list, or None."""
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        return annotation
    return next(filter(None, map(get_section_model, get_args(annotation))), None)


def resolve_section_model(schema: type[BaseModel], keys: list[str]) -> type[BaseModel]:
    """Return the model class of the table at the path `keys` in `schema`. Unknown keys are skipped."""
    for key in keys:
        if key in schema.model_fields:
            schema = get_section_model(schema.model_fields[key].annotation) or schema
        elif schema is PrivacySettings and key in MECHANISMS:
            schema = MECHANISMS.get(key).settings_class
    return schema


def _format_validation_error(schema: type[BaseModel], error: ErrorDetails) -> str:
    if error["type"] == "extra_forbidden":
        *parents, key = map(str, error["loc"])
        valid_keys = list(resolve_section_model(schema, parents).model_fields)
        close_matches = difflib.get_close_matches(key.lower(), valid_keys, n=1)
        return (
            f"unknown key; did you mean {close_matches[0]}?"
            if close_matches
            else f"unknown key; use {', '.join(valid_keys)}"
        )
    if error["type"] == "missing":
        return "is missing; add it"
    if error["type"] == "list_type" and isinstance(error["input"], dict):
        return f"is a list of tables; head each with [[{'.'.join(map(str, error['loc']))}]]"
    if error["type"] == "list_type":
        return f"should be a list in [square brackets], not {error['input']!r:.60}"
    if error["type"] == "value_error":
        return error["msg"].removeprefix("Value error, ")
    return f"{error['msg'].removeprefix('Input ')}, not {error['input']!r:.60}"


def validate_document[Schema: Draft](
    schema: type[Schema], document: Mapping[str, Any], origin: str
) -> Schema:
    """Validate a parsed document against `schema`. `origin` is its name in error messages.

    Raises:
        InvalidPlanError: The document is invalid.
    """
    try:
        return schema.model_validate(document)
    except ValidationError as error:
        field_errors = {
            ".".join(map(str, detail["loc"])) or "study": _format_validation_error(schema, detail)
            for detail in error.errors()
        }
        raise InvalidPlanError(origin, field_errors) from None


def to_document(settings: BaseModel) -> dict[str, Any]:
    """Return `settings` as TOML-compatible values, with defaults and without None values."""
    return settings.model_dump(mode="json", exclude_none=True)


def serialize_with_digest(document: Mapping[str, Any]) -> str:
    """Return the text of a frozen plan file, starting with the digest of `document`."""
    body = {key: value for key, value in document.items() if key != "digest"}
    return _FROZEN_HEADER + tomli_w.dumps({"digest": compute_plan_digest(body), **body})


def read_plan(path: Path) -> Plan:
    """Read a frozen plan, verify its digest, and migrate it to the current format in memory.

    Raises:
        InputError: The file is missing, modified or invalid, or has an unsupported format.
    """
    if not path.is_file():
        raise InputError(
            f"{path.parent.name} has no frozen plan {path.name}.",
            "`probeshift status` names the latest version. If the file was deleted, restore it with git.",
        )
    document = parse_toml(path.read_bytes(), str(path))
    return validate_document(Plan, migrate_plan_document(document, str(path)), str(path))
