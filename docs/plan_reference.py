"""Generate docs/plan-reference.md from the schema: `python docs/plan_reference.py`."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Literal, get_args, get_origin

from pydantic import BaseModel
from pydantic.fields import FieldInfo

from probeshift.plan.schema import Draft
from probeshift.plan.serialization import get_section_model

PAGE = Path(__file__).with_name("plan-reference.md")

INTRODUCTION = """# Plan reference

Every setting of `prereg/NAME/draft.toml`, generated from the schema by `python docs/plan_reference.py`. Set one in the
file, in the app, or with `probeshift new NAME --set privacy.privbon.sigma=0.3`. A preset overrides a few defaults.
[Stored files](formats.md) describes what freezing adds.
"""

_COMPARISON_SYMBOLS = {"gt": ">", "ge": ">=", "lt": "<", "le": "<="}


def _format_allowed_values(field: FieldInfo) -> str:
    choices = [
        f"`{choice}`"
        for annotation in (field.annotation, *get_args(field.annotation))
        if get_origin(annotation) is Literal
        for choice in get_args(annotation)
    ]
    bounds = [
        f"{symbol} {getattr(constraint, name):.16g}"
        for constraint in field.metadata
        for name, symbol in _COMPARISON_SYMBOLS.items()
        if hasattr(constraint, name)
    ]
    return ", ".join(choices + bounds)


def _format_default(field: FieldInfo) -> str:
    if field.is_required():
        return "required"
    return "unset" if field.default is None else f"`{json.dumps(field.default)}`"


def _format_section(section: type[BaseModel], key: str, heading: str) -> Iterator[str]:
    subsections = {name: get_section_model(field.annotation) for name, field in section.model_fields.items()}
    yield f"\n## {heading}\n\n| Key | Default | Allowed | Meaning |\n|---|---|---|---|"
    for name, field in section.model_fields.items():
        if subsections[name] is None:
            description = (field.description or "").replace("|", "&#124;")
            yield f"| `{name}` | {_format_default(field)} | {_format_allowed_values(field)} | {description} |"
    for name, table in subsections.items():
        if table is not None:
            dotted_key = f"{key}.{name}".lstrip(".")
            is_array = get_origin(section.model_fields[name].annotation) is list
            yield from _format_section(
                table, dotted_key, f"`[[{dotted_key}]]`" if is_array else f"`[{dotted_key}]`"
            )


def build_page() -> str:
    """Return the plan reference as Markdown."""
    return INTRODUCTION + "\n".join(_format_section(Draft, "", "Top level")) + "\n"


if __name__ == "__main__":
    PAGE.write_text(build_page(), encoding="utf-8")
