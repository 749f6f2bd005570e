"""The report as Markdown, and the plan as plain text."""

import re
from collections.abc import Iterable, Iterator

from probeshift.document.blocks import FigureBlock, Paragraph, Report, ReportBlock, ReportSection
from probeshift.text import escape_control_characters

# Not escaped: an underscore inside a word, and a bracket that no link target follows.
_MARKUP_PATTERN = re.compile(
    r"[\\`*|~$#]|(?<![^\W_])_|_(?![^\W_])|(?<=\])[(:\[]|\[(?![-\d])|^[-+=](?![\d.]|$)"
)
_ENTITIES = str.maketrans({"&": "&amp;", "<": "&lt;", ">": "&gt;"})


def escape_markdown(text: str) -> str:
    """Escape `text` for Markdown, collapsing whitespace."""
    return _MARKUP_PATTERN.sub(r"\\\g<0>", " ".join(escape_control_characters(text).split())).translate(
        _ENTITIES
    )


def _format_row(cells: Iterable[str]) -> str:
    return f"| {' | '.join(cells)} |"


def _iter_paragraphs(block: ReportBlock) -> Iterator[str]:
    if isinstance(block, Paragraph):
        lead = f"**{escape_markdown(block.lead)}.** " if block.lead else ""
        yield ("> " if block.alert else "") + lead + escape_markdown(block.text)
    elif isinstance(block, FigureBlock):
        yield f"![{block.name}](figures/{block.name}.png)"
        yield escape_markdown(block.caption)
    else:
        table = block.table
        delimiter_row = _format_row(
            "--:" if is_numeric else "---" for is_numeric in table.get_numeric_flags()
        )
        yield f"### {escape_markdown(table.title)}"
        yield "\n".join(
            [
                _format_row(map(escape_markdown, table.header)),
                delimiter_row,
                *(_format_row(map(escape_markdown, row)) for row in table.rows),
            ]
        )
        yield from map(escape_markdown, table.note.splitlines())


def render_markdown(report: Report) -> str:
    """Render `report`, linking to the PNG files in `figures/`."""
    parts = [f"# {escape_markdown(report.title)}"]
    for section in report.sections:
        parts += [
            f"## {section.title}",
            *(part for block in section.list_nonempty_blocks() for part in _iter_paragraphs(block)),
        ]
    return "\n\n".join(parts) + "\n"


def render_plain_text(section: ReportSection) -> str:
    """Render the paragraphs of `section` without markup, for a pre-registration form."""
    paragraphs = (block for block in section.blocks if isinstance(block, Paragraph))
    return (
        escape_control_characters("\n\n".join(f"{block.lead}\n{block.text}" for block in paragraphs)) + "\n"
    )
