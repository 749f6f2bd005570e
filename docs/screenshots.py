"""Generate the screenshots in docs/images from a real run: `python docs/screenshots.py`.

The script drafts the demo study in a temporary directory, then freezes, runs and audits it in the app.
"""

import asyncio
import re
import tempfile
from pathlib import Path

from textual.pilot import Pilot

from probeshift.study.draft import DraftOptions, write_new_draft
from probeshift.study.project import Project
from probeshift_tui.app import ProbeShiftApp

IMAGE_DIRECTORY = Path(__file__).parent / "images"
TERMINAL_SIZE = (132, 36)

_FONT_FACE_PATTERN = re.compile(r"@font-face \{.*?\}", re.DOTALL)
_TIMEOUT_SECONDS = 3600


async def press_and_wait(pilot: Pilot[None], key: str | None, *texts: str) -> None:
    """Press `key`, if given, and wait until the screen displays all of `texts`."""
    if key:
        await pilot.press(key)
    async with asyncio.timeout(_TIMEOUT_SECONDS):
        while not all(text in pilot.app.export_screenshot().replace("&#160;", " ") for text in texts):
            await pilot.pause(1)
    await pilot.pause(0.5)


def save_screenshot(pilot: Pilot[None], name: str) -> None:
    """Save the screen as `name`.svg, without web fonts, so that viewing it makes no network request."""
    svg = _FONT_FACE_PATTERN.sub("", pilot.app.export_screenshot(simplify=True))
    svg = svg.replace("Fira Code", "DejaVu Sans Mono, Menlo, Consolas")
    svg = svg.replace("<svg ", '<svg xml:space="preserve" ', 1)  # Some viewers drop leading spaces.
    (IMAGE_DIRECTORY / f"{name}.svg").write_text(svg, encoding="utf-8")


async def capture_screens(directory: Path) -> None:
    """Drive the demo study in `directory` through the app and save each screenshot."""
    async with ProbeShiftApp(directory, "demo").run_test(size=TERMINAL_SIZE) as pilot:
        await press_and_wait(pilot, None, "▸Data")
        for step in ("Models", "H1", "H2", "H3", "H4", "H5", "H6", "A1 to A5", "Privacy"):
            await press_and_wait(pilot, "enter", f"▸{step}")
            if step in ("H2", "Privacy"):
                save_screenshot(pilot, f"draft-{step.lower()}")
        await press_and_wait(pilot, "ctrl+r", "passes its check")
        await press_and_wait(pilot, "enter", "Freeze demo?")
        await press_and_wait(pilot, "enter", "is frozen")
        await press_and_wait(pilot, "enter", "exhausted", "Done benchmark")
        save_screenshot(pilot, "run")
        await press_and_wait(pilot, None, "Press enter to read them")
        await press_and_wait(pilot, "enter", "what was studied")
        await press_and_wait(pilot, "space", "Holm p")
        await press_and_wait(pilot, "down", "H2:")
        save_screenshot(pilot, "verdicts")
        for name, expected_text in {
            "leaderboard": "Predictor",
            "heat-map": "less stable",
            "curves": "against n",
        }.items():
            await press_and_wait(pilot, "space", expected_text)
            save_screenshot(pilot, name)
        await press_and_wait(pilot, "a", "Planned")
        save_screenshot(pilot, "audit")


def main() -> None:
    """Capture the screenshots from a demo study in a temporary repository."""
    IMAGE_DIRECTORY.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory() as directory:
        project = Project.create(Path(directory))
        project.repository.set_identity("ProbeShift demo", "demo@example.invalid")
        write_new_draft(project.create_study("demo"), DraftOptions(preset="demo"))
        asyncio.run(capture_screens(project.root))


if __name__ == "__main__":
    main()
