"""The draft screen: a wizard from data selection to the frozen plan."""

import asyncio
from collections.abc import Callable
from functools import partial

from textual import work
from textual.app import ComposeResult
from textual.binding import Binding
from textual.containers import Horizontal, Vertical, VerticalScroll
from textual.widgets import Button, OptionList, Static

from probeshift.plan.rule_text import describe_hypotheses
from probeshift.plan.schema import Draft
from probeshift.study.project import Study
from probeshift_tui.formatting import format_plain
from probeshift_tui.screens.base import StudyScreen
from probeshift_tui.screens.freeze import FreezeDialog, build_frozen_dialog
from probeshift_tui.subprocesses import EXPECTED_ERRORS
from probeshift_tui.widgets.draft.advanced_settings import AdvancedSettingsStep
from probeshift_tui.widgets.draft.data import DataStep
from probeshift_tui.widgets.draft.hypotheses import HypothesesStep, build_rule_table
from probeshift_tui.widgets.draft.models import ModelsStep
from probeshift_tui.widgets.draft.pilot import PilotStep
from probeshift_tui.widgets.draft.review import ReviewStep
from probeshift_tui.widgets.draft.setting_field import SettingField
from probeshift_tui.widgets.draft.state import DraftState
from probeshift_tui.widgets.draft.step import Step
from probeshift_tui.widgets.status_line import StatusLine
lazy from probeshift_tui.widgets.draft.privacy import PrivacyStep

_REVIEW_STEP = "Review"
_MIN_WIDTH_FOR_RULES = 150


def _build_step_factories(draft: Draft) -> dict[str, Callable[[DraftState], Step]]:
    """Return each step's constructor by name. This imports SciPy, so call it in a thread."""
    steps: dict[str, Callable[[DraftState], Step]] = {}
    has_experiment = bool(draft.benchmark or draft.alignment)
    if has_experiment:
        steps["Data"] = DataStep
    if draft.benchmark:
        steps["Models"] = ModelsStep
        for hypothesis in describe_hypotheses(draft.model_copy(update={"alignment": None})):
            steps[hypothesis.id] = partial(HypothesesStep, hypothesis_ids=[hypothesis.id])
    if draft.alignment:
        if ids := [hypothesis.id for hypothesis in describe_hypotheses(draft) if hypothesis.id not in steps]:
            steps[f"{ids[0]} to {ids[-1]}"] = partial(HypothesesStep, hypothesis_ids=ids)
        steps["Privacy"] = PrivacyStep
    if has_experiment:
        steps["Pilot"] = PilotStep
    return steps | {_REVIEW_STEP: ReviewStep, "Advanced": AdvancedSettingsStep}


class DraftScreen(StudyScreen):
    """Displays one step at a time, beside the list of steps."""

    SECTION = "draft"
    HELP = """
    Enter accepts a step and opens the next. Each valid change is saved immediately to the study's
    draft.toml, which you can also edit by hand. Nothing is binding until you freeze.
    """
    DEFAULT_CSS = """
    DraftScreen {
        & > StatusLine { padding: 0 1; }
        #steps { width: 14; height: 100%; }
        #step-container { width: 1fr; }
        #rules { display: none; width: 36%; }
        #step-footer { height: 2; padding: 0 1; }
        #hint { width: 1fr; color: $muted; }

        &.-narrow SettingField .description { display: none; }
        &.-narrow SettingField.-invalid .description { display: block; }
        &.-narrow SettingField.-long.-invalid { layout: vertical; }
        &.-wide #steps { width: 18; }
        &.-wide.-tall SettingField { margin-top: 1; }
    }
    """
    BINDINGS = [
        Binding("ctrl+n", "move_step(1)", "Next", show=False, tooltip="Go to the next step"),
        Binding("ctrl+b", "move_step(-1)", "Back", tooltip="Go to the previous step"),
        Binding("ctrl+r", "open_review", "Review", tooltip="Skip to the review, to freeze or amend"),
        Binding("up", "app.focus_previous", show=False),
        Binding("down", "app.focus_next", show=False),
    ]

    def __init__(self, study: Study) -> None:
        super().__init__(study)
        self._step_factories: dict[str, Callable[[DraftState], Step]] = {}
        self._step_index = 0
        self._step: Step | None = None
        self._status_line = StatusLine()
        self._step_list = OptionList(id="steps", classes="card")
        self._step_container = Vertical(id="step-container")
        self._hint = Static(id="hint")
        self._next_button = Button("Next", id="next", compact=True)

    def compose_body(self) -> ComposeResult:
        yield self._status_line
        with Horizontal(id="editor") as editor:
            editor.display = False
            yield self._step_list
            with self._step_container:
                yield Horizontal(self._hint, self._next_button, id="step-footer")
            with VerticalScroll(Static(), id="rules", classes="card", can_focus=False) as rules_panel:
                rules_panel.border_title = "Decision rules"

    async def on_mount(self) -> None:
        with self._status_line.show_activity("Reading the draft"):
            self._state = DraftState(self.study)
            self._step_factories = await asyncio.to_thread(_build_step_factories, self._state.draft)
            self._step_list.border_title = "Steps"
            self._step_list.add_options(f" {name}" for name in self._step_factories)
            if self.is_current:
                self.query_one("#editor").display = True
                await self._open_step(0)

    async def _open_step(self, index: int) -> None:
        try:
            self._state.reload()
        except EXPECTED_ERRORS as error:
            self._status_line.show_error(error)
            return
        self._status_line.show_message("")
        names = list(self._step_factories)
        self._step_list.replace_option_prompt_at_index(self._step_index, f" {names[self._step_index]}")
        self._step_list.replace_option_prompt_at_index(index, f"▸{names[index]}")
        self._step_index = self._step_list.highlighted = index
        async with self.batch():
            self.set_focus(None)
            await self.query(Step).remove()
            self._step = self._step_factories[names[index]](self._state)
            if self._step_container.is_attached:
                await self._step_container.mount(self._step, before=0)
        if not self.is_current:  # The screen was closed during the mount.
            return
        self.on_setting_field_saved()
        commit_label = "Amend" if self.study.list_versions() else "Freeze"
        self._next_button.label = {_REVIEW_STEP: commit_label, names[-1]: _REVIEW_STEP}.get(
            names[index], "Next"
        )
        self._next_button.refresh(layout=True)
        self.set_focus(self._step.get_initial_focus() or self._next_button, scroll_visible=False)

    def on_setting_field_saved(self) -> None:
        self.on_descendant_focus()
        rules_panel = self.query_one("#rules")
        rules_panel.display = self.size.width >= _MIN_WIDTH_FOR_RULES and isinstance(
            self._step, HypothesesStep
        )
        if rules_panel.display:
            rules_panel.query_one(Static).update(build_rule_table(self._state.draft))

    def on_resize(self) -> None:
        self.on_setting_field_saved()

    def on_descendant_focus(self) -> None:
        field = next(
            (node for node in (self.focused or self).ancestors if isinstance(node, SettingField)), None
        )
        if field and self.has_class("-narrow"):
            self._hint.update(format_plain(field.description))
        elif versions := self.study.list_versions():
            self._hint.update(f"Version {versions[-1]} is frozen. Changes apply once you amend.")
        else:
            self._hint.update("Changes are saved automatically. Enter continues.")

    def _focus_invalid_field(self) -> bool:
        """Focus the first invalid field, if any; continuing would silently freeze its previous value."""
        invalid_field = next((field for field in self.query(SettingField) if field.is_invalid), None)
        if invalid_field:
            invalid_field.control.focus()
            self._hint.update(format_plain("Fix this value to continue.", "bold red"))
        return invalid_field is not None

    async def action_move_step(self, offset: int) -> None:
        if self._step is None or (offset > 0 and self._focus_invalid_field()):
            return
        if offset > 0 and isinstance(self._step, ReviewStep):
            self._freeze_plan(self._step)
        elif self._step_index + offset == len(self._step_factories):
            await self.action_open_review()
        elif self._step_index + offset >= 0:
            await self._open_step(self._step_index + offset)

    async def action_open_review(self) -> None:
        if self._step_factories and not self._focus_invalid_field():
            await self._open_step(list(self._step_factories).index(_REVIEW_STEP))

    async def on_option_list_option_selected(self, event: OptionList.OptionSelected) -> None:
        await self._open_step(event.option_index)

    async def on_input_submitted(self) -> None:
        await self.action_move_step(1)

    async def on_button_pressed(self) -> None:
        await self.action_move_step(1)

    @work(group="freeze", exclusive=True)
    async def _freeze_plan(self, step: ReviewStep) -> None:
        await step.checked.wait()
        if step is not self._step or step.review is None:
            return
        if await self.app.push_screen_wait(FreezeDialog(self.study, step.review.changes)):
            should_run = await self.app.push_screen_wait(build_frozen_dialog(self.study))
            self.app.open_screen(self.study, "run", start=bool(should_run))
