"""The rating screen for H5's human check: label rewrites without seeing their labels or sources."""

import asyncio

from textual import work
from textual.app import ComposeResult
from textual.binding import Binding
from textual.containers import Vertical, VerticalScroll
from textual.widgets import OptionList, Static

from probeshift.study.project import Study
from probeshift.study.rating import NO_MATCHING_LABEL, RatingQuestion, RatingSheet
from probeshift_tui.formatting import draw_progress_bar, format_plain, truncate_right
from probeshift_tui.screens.base import StudyScreen
from probeshift_tui.screens.identity import ensure_identity
from probeshift_tui.widgets.status_line import StatusLine


class RatingScreen(StudyScreen):
    """Displays one unrated rewrite at a time, and commits the ratings on exit."""

    SECTION = "results"
    HELP = """
    H5 asks whether a rewrite keeps its label, and only a person can settle that. You see each rewrite without
    its label, its source or its kind of shift. A rating is saved at once and can never be changed. You may
    stop at any time and resume later; leaving commits the ratings so far.
    """
    DEFAULT_CSS = """
    RatingScreen {
        StatusLine { padding: 0 1; }
        #sheet { display: none; padding: 1 2; max-width: 110; }
        #text { height: auto; max-height: 45%; padding: 1 2; margin: 1 0; }
        OptionList { height: auto; max-height: 40%; }
    }
    """
    BINDINGS = [
        Binding(
            "escape",
            "open_screen('results')",
            "Commit and stop",
            tooltip="Commit the ratings so far, and go back",
        ),
        Binding("q", "open_screen('results')", show=False),
    ]

    def __init__(self, study: Study) -> None:
        super().__init__(study)
        self._sheet: RatingSheet | None = None
        self._pending_questions: list[RatingQuestion] = []
        self._status_line = StatusLine()
        self._label_list = OptionList(classes="card")

    def compose_body(self) -> ComposeResult:
        self._label_list.border_title, self._label_list.border_subtitle = (
            "Which label fits?",
            "↑ ↓ then enter; it is final",
        )
        yield self._status_line
        with Vertical(id="sheet"):
            yield Static(id="progress")
            yield VerticalScroll(Static(), id="text", classes="card")
            yield self._label_list

    @work
    async def on_mount(self) -> None:
        with self._status_line.show_activity("Sampling the rewrites"):
            self._sheet = await asyncio.to_thread(RatingSheet, self.study)
            self._pending_questions = self._sheet.list_pending_questions()
        if self._sheet:
            self._show_question(self._sheet)

    def _show_question(self, sheet: RatingSheet) -> None:
        self.query_one("#sheet").display = bool(self._pending_questions)
        if not self._pending_questions:
            self._status_line.show_message(
                f"✓ All {sheet.question_count} rewrites are rated. Press escape to see H5's verdict.", "green"
            )
            return
        question, rated_count = (
            self._pending_questions[0],
            sheet.question_count - len(self._pending_questions),
        )
        progress = draw_progress_bar(rated_count / sheet.question_count, 30, "blue") + format_plain(
            f" {rated_count} of {sheet.question_count} rated"
        )
        self.query_one("#progress", Static).update(progress)
        self.query_one("#text").border_title = truncate_right(f"Concept: {question.concept}", 66)
        self.query_one("#text Static", Static).update(format_plain(question.text, "bold"))
        self._label_list.set_options(format_plain(label) for label in [*question.labels, NO_MATCHING_LABEL])
        # With no initial highlight, key repeat records no rating and no label is suggested.
        self._label_list.highlighted = None
        self._label_list.focus()

    def on_option_list_option_selected(self, event: OptionList.OptionSelected) -> None:
        if self._sheet is None or self._label_list.highlighted is None:
            return
        question = self._pending_questions[0]
        with self._status_line.show_activity("Saving"):
            self._sheet.record_rating(question, [*question.labels, None][event.option_index])
            del self._pending_questions[0]
            self._show_question(self._sheet)

    @work(group="close_screen")
    async def _commit_and_navigate(self, screen_name: str | None) -> None:
        """Commit the ratings, then open `screen_name`, or the study list if it is None."""
        with self._status_line.show_activity("Committing the ratings"):
            sheet, self._sheet = self._sheet, None  # Lets the user exit after a failed commit.
            if sheet and await ensure_identity(self.app, self.study):
                await asyncio.to_thread(sheet.commit_ratings)
            if screen_name:
                super().action_open_screen(screen_name)
            else:
                super().action_close_screen()

    def action_open_screen(self, screen_name: str) -> None:
        if not (self._status_line.is_busy and self._pending_questions):
            self._commit_and_navigate(screen_name)

    def action_close_screen(self) -> None:
        if not (self._status_line.is_busy and self._pending_questions):
            self._commit_and_navigate(None)
