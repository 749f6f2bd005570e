"""The step that validates and summarizes the draft before it is frozen or amended."""

import asyncio

from rich.console import Group, RenderableType
from rich.text import Text
from textual import work
from textual.app import ComposeResult
from textual.widget import Widget
from textual.widgets import Static

from probeshift.plan.diff import FieldChange
from probeshift.study import subprocess_tasks
from probeshift_tui.formatting import build_key_value_table, format_muted, format_plain, join_lines
from probeshift_tui.widgets.draft.hypotheses import build_rule_table
from probeshift_tui.widgets.draft.state import DraftState
from probeshift_tui.widgets.draft.step import Step


def format_changes(changes: list[FieldChange]) -> Text:
    """Return `changes` as a diff, or an explanation if the list is empty."""
    if not changes:
        return format_muted(
            "No setting changes. Amending an unchanged plan allows a new run, as after a bug fix."
        )
    return join_lines(
        *(
            join_lines(
                format_plain(change.field, "bold"),
                format_plain(f"- {change.before}", "red"),
                format_plain(f"+ {change.after}", "green"),
            )
            for change in changes
        )
    )


class ReviewStep(Step, can_focus=True):
    """Validates the draft in a subprocess, and sets `checked` when validation ends."""

    HELP = """
    The draft, its data and its models are checked just as freezing will check them. Once frozen, a plan is
    never edited. A later change is an amendment: a new version, with a reason, that the audit discloses.
    """
    BINDINGS = [("enter", "screen.move_step(1)")]

    def __init__(self, state: DraftState) -> None:
        super().__init__(state, "Plan to be frozen")
        self.review: subprocess_tasks.DraftReview | None = None
        """None until validation succeeds."""
        self.checked = asyncio.Event()
        self._text = Static()

    def compose(self) -> ComposeResult:
        yield self.status_line
        yield self._text

    def get_initial_focus(self) -> Widget:
        return self

    @work
    async def on_mount(self) -> None:
        self._text.update(build_rule_table(self.state.draft))
        with self.status_line.show_activity("Checking the draft, its data and its models"):
            self.review = await subprocess_tasks.run_task(self.state.study, subprocess_tasks.review_draft)
            self._text.update(Group(*self._build_summary(self.review)))
        self.checked.set()

    def watch_show_vertical_scrollbar(self, is_visible: bool) -> None:
        self.border_subtitle = "↓ more" if is_visible else ""

    def _build_summary(self, review: subprocess_tasks.DraftReview) -> list[RenderableType]:
        renderables: list[RenderableType] = [format_plain("✓ The draft passes its check.", "bold green")]
        if review.warnings:
            renderables.append(
                build_key_value_table(
                    (("!", format_plain(warning, "yellow")) for warning in review.warnings), "yellow"
                )
            )
        if review.changes is not None:
            version = self.state.study.list_versions()[-1]
            renderables += [
                Text(),
                format_plain(f"Changes since version {version}", "bold blue"),
                format_changes(review.changes),
            ]
        return [
            *renderables,
            Text(),
            build_rule_table(self.state.draft),
            Text(),
            build_key_value_table(("•", line) for line in review.summary_lines),
        ]
