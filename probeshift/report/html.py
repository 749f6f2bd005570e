"""The report as one self-contained HTML page, without scripts or network requests."""

from base64 import b64encode
from collections.abc import Mapping

from jinja2 import Environment, PackageLoader, StrictUndefined

from probeshift.document.blocks import Paragraph, Report, TableBlock
from probeshift.text import escape_control_characters


def render_html(report: Report, images: Mapping[str, bytes]) -> str:
    """Render `report`, embedding `images`, which maps each figure's name to its PNG bytes."""
    environment = Environment(
        loader=PackageLoader("probeshift.report"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.tests["paragraph"] = lambda block: isinstance(block, Paragraph)
    environment.tests["table_block"] = lambda block: isinstance(block, TableBlock)
    encoded_images = {name: b64encode(image).decode() for name, image in images.items()}
    return escape_control_characters(
        environment.get_template("report.html").render(report=report, images=encoded_images, zip=zip)
    )
