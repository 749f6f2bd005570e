"""Rendering of a report in every output format."""

from probeshift.document.blocks import FigureBlock, Report, TableBlock
from probeshift.document.drawing import render_figure
from probeshift.document.listings import render_csv
from probeshift.report import plan_page
from probeshift.report.html import render_html
from probeshift.report.latex import render_latex_files
from probeshift.report.markdown import render_markdown, render_plain_text


def render_report_files(report: Report) -> dict[str, bytes]:
    """Return the contents of every report file, keyed by path relative to the output directory."""
    figures = {
        block.name: render_figure(block) for block in report.iter_blocks() if isinstance(block, FigureBlock)
    }
    texts = {
        "report.html": render_html(report, {name: figure.png for name, figure in figures.items()}),
        "report.md": render_markdown(report),
        "plan.txt": render_plain_text(
            next(section for section in report.sections if section.title == plan_page.PLAN_SECTION_TITLE)
        ),
        **render_latex_files(report),
        **{
            f"csv/{block.name}.csv": render_csv(block.csv_rows)
            for block in report.iter_blocks()
            if isinstance(block, TableBlock)
        },
    }
    files = {name: text.encode() for name, text in texts.items()}
    for name, figure in figures.items():
        files |= {f"figures/{name}.pdf": figure.pdf, f"figures/{name}.png": figure.png}
    return files
