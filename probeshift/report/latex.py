"""The report as LaTeX: one file per table, a macro file and a main document."""

import re
from collections.abc import Iterable
from itertools import batched
from math import ceil
from statistics import fmean

from probeshift.document.blocks import FigureBlock, Paragraph, Report, ReportBlock, TableBlock
from probeshift.document.table import TextTable
from probeshift.text import escape_control_characters

# Lengths are in characters.
_MAX_WORD_LENGTH = 16
_MAX_UNWRAPPED_LENGTH = 24
_MAX_COLUMN_WEIGHT = 48
_MAX_LINE_LENGTHS = {"small": 100, "footnotesize": 110, "scriptsize": 122}  # by font size, at 6.5 inches
_MAX_FLOAT_LINES = 36
_MAX_ROWS_PER_ENVIRONMENT = 300  # xltabular keeps an environment's rows in TeX's fixed-size memory

_ESCAPES = {character: f"\\{character}" for character in "#$%&_{}"} | {
    "\\": r"\textbackslash{}",
    "^": r"\textasciicircum{}",
    "~": r"\textasciitilde{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "`": r"\textasciigrave{}",
    '"': r"\textquotedbl{}",
    # After \\ these would start an optional argument.
    "[": "{[}",
    "*": "{*}",
}
_DIGIT_NAMES = ("Zero", "One", "Two", "Three", "Four", "Five", "Six", "Seven", "Eight", "Nine")

_MACRO_PREAMBLE = r"""\usepackage{array,booktabs,xltabular}
% pdfLaTeX fails on an undefined character, so print its code point instead.
\DeclareRobustCommand{\PScharacter}[2]{\ifdefined\Umathchar#2\else
  \ifcsname u8:\detokenize{#2}\endcsname#2\else[U+#1]\fi\fi}
"""
_PREAMBLE = r"""\documentclass{article}
\usepackage[T1]{fontenc}
\usepackage{lmodern,graphicx,float}
\usepackage[margin=1in]{geometry}
\input{macros}
\floatplacement{table}{H}
\floatplacement{figure}{H}
\setlength{\parindent}{0pt}
\setlength{\parskip}{0.6em}
\setlength{\LTcapwidth}{\linewidth}
\raggedbottom
\sloppy
\begin{document}
"""


def _escape_word(word: str) -> str:
    """Escape `word`, allowing line breaks after separators and every `_MAX_WORD_LENGTH` characters."""
    parts, run_length = [], 0
    for index, character in enumerate(word):
        literal = (
            character if character.isascii() else rf"\PScharacter{{{ord(character):04X}}}{{{character}}}"
        )
        if word[index - 1 : index + 1] in ("--", "''", ",,"):
            parts.append("{}")  # prevents a ligature
        parts.append(_ESCAPES.get(character, literal))
        run_length += 1 if character.isascii() else _MAX_WORD_LENGTH
        follows_separator = character in "/_-:" and run_length > 2
        if index + 1 < len(word) and (follows_separator or run_length >= _MAX_WORD_LENGTH):
            parts.append(r"\allowbreak{}")
            run_length = 0
    return "".join(parts)


def escape_latex(text: str) -> str:
    """Escape `text` for LaTeX, collapsing whitespace."""
    return " ".join(map(_escape_word, escape_control_characters(text).split()))


def _escape_number(text: str) -> str:
    """Escape `text` with mathematical minus signs, and an en dash for a missing value."""
    return "--" if text == "-" else re.sub(r"(?<![\w-])-(?=\d)", r"\\ensuremath{-}", escape_latex(text))


def _format_row(cells: Iterable[str]) -> str:
    return " & ".join(cells) + r" \\"


def _format_header_cell(name: str, is_numeric: bool) -> str:
    """Stack the words, so that a header does not widen its column."""
    words = r"\\".join(map(escape_latex, name.split()))
    return rf"\begin{{tabular}}[b]{{@{{}}{'r' if is_numeric else 'l'}@{{}}}}{words}\end{{tabular}}"


def _select_layout(table: TextTable) -> tuple[str, str]:
    """Return the font size and the column specification. Long text wraps in `X` columns."""
    column_lengths = [max(map(len, cells)) for cells in zip(*table.rows, strict=True)]
    weights = [min(length, _MAX_COLUMN_WEIGHT) for length in column_lengths]
    wrapped_weights = [weight for weight in weights if weight > _MAX_UNWRAPPED_LENGTH]
    specifications, line_length = [], 0
    for name, weight, is_numeric in zip(table.header, weights, table.get_numeric_flags(), strict=True):
        line_length += max(min(weight, _MAX_UNWRAPPED_LENGTH), *map(len, name.split())) + 2
        if weight > _MAX_UNWRAPPED_LENGTH:
            factor = weight / fmean(wrapped_weights)
            specifications.append(rf">{{\hsize={factor:.4f}\hsize\raggedright\arraybackslash}}X")
        else:
            specifications.append("r" if is_numeric else "l")
    font = next((font for font, max_length in _MAX_LINE_LENGTHS.items() if line_length <= max_length), "tiny")
    return font, "".join(specifications)


def _render_table(block: TableBlock) -> str:
    """Render a short table as a float, which suits any page layout, and a long one as an `xltabular`."""
    table, numeric_flags = block.table, block.table.get_numeric_flags()
    font, columns = _select_layout(table)
    caption = rf"\caption{{{escape_latex(table.title)}}}\label{{tab:{block.name}}}"
    head = [
        r"\toprule",
        _format_row(map(_format_header_cell, table.header, numeric_flags, strict=True)),
        r"\midrule",
    ]
    body = [
        _format_row(
            _escape_number(cell) if is_numeric else escape_latex(cell)
            for cell, is_numeric in zip(row, numeric_flags, strict=True)
        )
        for row in table.rows
    ]
    setup = rf"\{font}\setlength{{\tabcolsep}}{{3pt}}"
    note = [rf"{{\raggedright\footnotesize {escape_latex(line)}\par}}" for line in table.note.splitlines()]
    line_count = sum(ceil(max(1, *map(len, row)) / _MAX_UNWRAPPED_LENGTH) for row in table.rows)
    if line_count + len(table.note) / _MAX_LINE_LENGTHS["small"] <= _MAX_FLOAT_LINES:
        lines = [r"\begin{table}", caption, rf"\smallskip\centering{setup}"]
        environment, width = ("tabularx", r"{\linewidth}") if "X" in columns else ("tabular", "")
        lines += [rf"\begin{{{environment}}}{width}{{{columns}}}", *head, *body, r"\bottomrule"]
        lines += [rf"\end{{{environment}}}\par\smallskip", *note, r"\end{table}"]
    else:
        lines = [rf"\begingroup{setup}"]
        for index, rows in enumerate(batched(body, _MAX_ROWS_PER_ENVIRONMENT, strict=False)):
            lines.append(rf"\begin{{xltabular}}{{\linewidth}}{{{columns}}}")
            if index == 0:
                lines += [caption + r" \\", *head, r"\endfirsthead"]
            lines += [*head, r"\endhead", *rows, r"\bottomrule", r"\end{xltabular}"]
        lines += [*note, r"\endgroup"]
    return "\n".join(["% Requires macros.tex in the preamble.", *lines, ""])


def _build_macro_name(words: str) -> str:
    """Convert `H2 p holm` to \\PSHTwoPHolm, since a macro name may contain only letters."""
    name = "".join(word.capitalize() for word in re.findall(r"[A-Za-z0-9]+", words))
    return "\\PS" + re.sub(r"\d", lambda digit: _DIGIT_NAMES[int(digit[0])], name)


def _render_block(block: ReportBlock) -> str:
    if isinstance(block, Paragraph):
        text = (rf"\textbf{{{escape_latex(block.lead)}.}} " if block.lead else "") + escape_latex(block.text)
        return (
            rf"\fbox{{\parbox{{\dimexpr\linewidth-2\fboxsep-2\fboxrule}}{{{text}}}}}" if block.alert else text
        )
    if isinstance(block, FigureBlock):
        return "\n".join(
            [
                r"\begin{figure}\centering",
                rf"\includegraphics[width=\linewidth,height=0.88\textheight,keepaspectratio]{{figures/{block.name}.pdf}}",
                rf"\caption{{{escape_latex(block.caption)}}}\label{{fig:{block.name}}}",
                r"\end{figure}",
            ]
        )
    return rf"\input{{tables/{block.name}}}"


def render_latex_files(report: Report) -> dict[str, str]:
    """Return the contents of every LaTeX file, keyed by path relative to the output directory."""
    macro_values = {
        _build_macro_name(words): text
        for section in report.sections
        for words, text in section.macro_values.items()
    }
    parts = [rf"{{\LARGE\bfseries {escape_latex(report.title)}\par}}"]
    for section in report.sections:
        parts += [rf"\section{{{section.title}}}", *map(_render_block, section.list_nonempty_blocks())]
    parts += [r"\twocolumn\section{Macros for a paper}", r"{\small\raggedright\setlength{\parskip}{0pt}"]
    parts += [rf"\texttt{{\string{name}}}\quad {name}" for name in macro_values]
    macros = "".join(
        f"\\newcommand{{{name}}}{{{_escape_number(text)}}}\n" for name, text in macro_values.items()
    )
    return {
        "report.tex": _PREAMBLE + "\n\n".join(parts) + "\\par}\n\\end{document}\n",
        "macros.tex": _MACRO_PREAMBLE + macros,
        **{
            f"tables/{block.name}.tex": _render_table(block)
            for block in report.iter_blocks()
            if isinstance(block, TableBlock)
        },
    }
