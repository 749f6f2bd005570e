"""The contents of each output format, and its escaping of user text."""

import csv
import io
import re
import shutil
import subprocess
from dataclasses import replace
from html.parser import HTMLParser

import pytest
from markdown_it import MarkdownIt

from probeshift.audit.findings import AuditResult, Finding
from probeshift.document.blocks import FigureBlock, Paragraph, TableBlock
from probeshift.document.listings import render_csv
from probeshift.experiments.cell_tables import read_cell_rows
from probeshift.plan.results import summarize_rows
from probeshift.report.formats import render_report_files
from probeshift.report.output_directory import write_report
from probeshift.report.sections import AUDIT_FAILURE_LABEL, build_report
from tests.report.variants import LABELS, copy_with_models, copy_with_reward_models


class ParsedPage(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.urls, self.texts = set(), [], []
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.urls += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, data):
        self.texts.append(data)


def parse_csv(content):
    return list(csv.DictReader(io.StringIO(content.decode("utf-8-sig"))))


@pytest.fixture(scope="module")
def markup_report(results, audit):
    """Render a report whose title, model names and reward model names contain markup characters."""
    plan = results.plan.model_copy(update={"title": " ".join(LABELS)})
    relabeled = copy_with_models(copy_with_reward_models(results, LABELS), LABELS)
    return render_report_files(build_report(plan, relabeled, audit))


def test_html_escapes_labels_and_is_self_contained(markup_report):
    html = markup_report["report.html"].decode()
    page = ParsedPage(html)
    assert set(LABELS) <= set(page.texts)
    assert not page.tags & {"script", "link", "iframe", "object"}
    assert {address.split(",")[0] for address in page.urls if address[0] != "#"} == {"data:image/png;base64"}
    assert not re.search(r"https?:|url\(|@import", html)


def test_markdown_escapes_labels(markup_report):
    page = ParsedPage(
        MarkdownIt("commonmark")
        .enable(["table", "strikethrough"])
        .render(markup_report["report.md"].decode())
    )
    assert {*LABELS, " ".join(LABELS)} <= set(page.texts)
    assert not page.tags & {"script", "a", "em", "code", "li", "s"}
    assert page.urls and set(page.urls) <= markup_report.keys()


def test_csv_preserves_numbers_and_escapes_formulas(markup_report, results):
    rows = parse_csv(markup_report["csv/cells.csv"])
    assert {row["model"] for row in rows} == {f"'{label}" if label[0] == "=" else label for label in LABELS}
    stored = [cell.rotation for cell in results.benchmark.cells]
    assert min(stored) < 0
    assert [float(row["rotation"]) for row in rows[: len(stored)]] == stored


def test_csv_splits_interval_into_two_columns():
    text = render_csv([{"name": "a", "interval": None}, {"name": "b", "interval": (-1.0, 2.0)}])
    assert text.splitlines() == ["\ufeffname,interval_lower,interval_upper", "a,,", "b,-1.0,2.0"]


@pytest.mark.skipif(
    not (shutil.which("pdflatex") and shutil.which("pdftotext")), reason="needs TeX and poppler"
)
def test_latex_compiles_within_margins_and_escapes_labels(markup_report, results, tmp_path):
    write_report(tmp_path, markup_report)
    command = ["pdflatex", "-interaction=nonstopmode", "-halt-on-error", "-no-shell-escape", "report.tex"]
    process = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, errors="replace")
    assert process.returncode == 0, process.stdout[-2000:]
    assert max(map(float, re.findall(r"Overfull \\[hv]box \(([\d.]+)pt", process.stdout)), default=0) < 6
    text = subprocess.run(
        ["pdftotext", "-raw", "report.pdf", "-"], cwd=tmp_path, capture_output=True, text=True
    ).stdout
    text = "".join(text.split())
    for label in [*LABELS[:3], "\\input{a}$#", "[U+4E2D]"]:
        assert label in text
    assert f"\\PSHTwoEstimate{results.hypotheses[1].estimate:.3g}" in text.replace("\N{MINUS SIGN}", "-")


def iter_floats(value):
    if isinstance(value, dict | list):
        for child in value.values() if isinstance(value, dict) else value:
            yield from iter_floats(child)
    elif isinstance(value, float):
        yield value


def test_every_stored_number_appears_in_a_table(results, audit):
    results = copy_with_models(copy_with_reward_models(results, ["one"]), ["small", "large"])
    table_blocks = [
        block
        for block in build_report(results.plan, results, audit).iter_blocks()
        if isinstance(block, TableBlock)
    ]
    written = {
        cell
        for block in table_blocks
        for row in parse_csv(render_csv(block.csv_rows).encode())
        for cell in row.values()
    }
    assert {str(value) for value in iter_floats(results.to_json())} - written == set()
    assert len({block.name for block in table_blocks}) == len(table_blocks)
    tests = next(block for block in table_blocks if block.name == "tests")
    assert {"raw p", "Holm p"} <= set(tests.table.header)
    assert len(tests.csv_rows) == sum(len(outcome.tests) for outcome in results.hypotheses)


def test_tables_show_display_names_and_csv_keeps_stored_names(results, audit):
    blocks = build_report(results.plan, results, audit).iter_blocks()
    block = next(block for block in blocks if isinstance(block, TableBlock) and block.name == "leaderboard")
    assert "P-StaT" in [row[0] for row in block.table.rows]
    assert "pstat" in [row["predictor"] for row in block.csv_rows]


def test_every_epsilon_states_sensitivity_basis(results, audit):
    lines = []
    for block in build_report(results.plan, results, audit).iter_blocks():
        if isinstance(block, TableBlock):
            table = block.table
            lines += [table.title, *table.note.splitlines()]
            lines += [
                " ".join(f"{name} {cell}" for name, cell in zip(table.header, row, strict=True))
                for row in table.rows
            ]
        else:
            lines.append(f"{block.lead} {block.text}" if isinstance(block, Paragraph) else block.caption)
    epsilon_lines = [line for line in lines if re.search(r"epsilon\b.*\d", line, re.IGNORECASE)]
    assert len(epsilon_lines) > 20
    assert [line for line in epsilon_lines if "assumed" not in line] == []
    assert any("results are not private" in line for line in lines)


def test_builtin_data_has_provenance_notice(results, audit, no_figures):
    pins = results.plan.pins
    builtin_pins = pins.model_copy(
        update={"concepts": [pin.model_copy(update={"path": "builtin:x"}) for pin in pins.concepts]}
    )
    for plan, expected in (
        (results.plan, False),
        (results.plan.model_copy(update={"pins": builtin_pins}), True),
    ):
        files = render_report_files(build_report(plan, results, audit))
        for name in ("report.html", "report.md", "plan.txt"):
            assert (b"model-written and model-labelled" in files[name]) == expected


def test_failed_audit_labels_every_result(results, audit):
    failed = AuditResult([*audit.findings, Finding("plan v1: seed", "violation", "0", "1")])
    report = build_report(results.plan, results, failed)
    assert report.sections[0].blocks[0].alert
    result_sections = report.sections[1:-3]
    for block in (block for section in result_sections for block in section.list_nonempty_blocks()):
        if isinstance(block, TableBlock):
            assert (
                AUDIT_FAILURE_LABEL in block.table.title
                and AUDIT_FAILURE_LABEL in render_csv(block.csv_rows).splitlines()[-1]
            )
        elif isinstance(block, FigureBlock):
            assert AUDIT_FAILURE_LABEL in block.caption
    assert all(
        AUDIT_FAILURE_LABEL in text for section in result_sections for text in section.macro_values.values()
    )
    deviations = next(block for block in report.iter_blocks() if getattr(block, "name", "") == "deviations")
    assert deviations.table.rows == [["violation", "plan v1: seed", "0", "1"]]


@pytest.mark.parametrize(
    ("removed_experiment", "id_prefix", "absent_table"),
    [("benchmark", "A", "cells"), ("alignment", "H", "curves")],
)
def test_report_of_single_experiment(results, audit, no_figures, removed_experiment, id_prefix, absent_table):
    plan = results.plan.model_copy(update={removed_experiment: None})
    outcomes = [outcome for outcome in results.hypotheses if outcome.id[0] == id_prefix]
    files = render_report_files(
        build_report(
            plan, replace(results, plan=plan, hypotheses=outcomes, **{removed_experiment: None}), audit
        )
    )
    assert {row["id"][0] for row in parse_csv(files["csv/verdicts.csv"])} == {id_prefix}
    assert (
        f"csv/{absent_table}.csv" not in files and f"figures/verdicts-{removed_experiment}.pdf" not in files
    )


def test_report_without_measurable_cells(results, audit):
    def build_unmeasured_row(row):
        required_fields = {
            name: getattr(row, name) for name, field in type(row).model_fields.items() if field.is_required()
        }
        return type(row)(**required_fields, status="not measurable", reason="too few rows")

    rows = sorted(
        map(build_unmeasured_row, read_cell_rows(results.run, results.manifest).values()),
        key=lambda row: row.cell,
    )
    empty = summarize_rows(results.plan, rows)
    results = replace(
        results, benchmark=empty.benchmark, alignment=empty.alignment, hypotheses=empty.list_outcomes()
    )
    files = render_report_files(build_report(results.plan, results, audit))
    assert {row["estimate"] for row in parse_csv(files["csv/verdicts.csv"])} == {""}
    assert b"too few rows" in files["report.html"]
    assert not [name for name in files if name.startswith("figures/")]
