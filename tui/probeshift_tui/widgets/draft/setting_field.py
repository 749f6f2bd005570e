"""A form field that validates and saves one setting of the draft."""

from typing import Any

from textual.message import Message
from textual.widgets import Input, Select

from probeshift.plan.serialization import InvalidPlanError
from probeshift.study.draft_file import get_setting_description, parse_setting_value
from probeshift.study.draft_settings import format_setting_value, list_setting_choices
from probeshift_tui.subprocesses import EXPECTED_ERRORS
from probeshift_tui.widgets.draft.state import DraftState
from probeshift_tui.widgets.form_field import FormField


class SettingField(FormField):
    """Saves each valid change to the setting `key`, or displays the validation error."""

    DEFAULT_CSS = """
    SettingField {
        .label { width: 19; }
        Input, Select { width: 18; }
        &.-long Input { width: 40; }
    }
    """

    class Saved(Message):
        """Posted after a valid value is saved."""

    def __init__(self, state: DraftState, key: str, label: str | None = None) -> None:
        self.state, self.key = state, key
        value = state.get_value(key)
        control: Input | Select[str]
        if choices := [] if isinstance(value, list) else list_setting_choices(key):
            control = Select.from_values(choices, value=value, allow_blank=False, compact=True)
        else:
            control = Input(format_setting_value(value), compact=True)
        super().__init__(label or key.rpartition(".")[2], control, get_setting_description(key))
        self.set_class(isinstance(value, str | list) and not choices, "-long")

    @property
    def is_invalid(self) -> bool:
        return self.has_class("-invalid")

    def on_input_changed(self, event: Input.Changed) -> None:
        self._save_value(parse_setting_value(self.key, event.value.strip()))

    def on_select_changed(self, event: Select.Changed) -> None:
        self._save_value(event.value)

    def _save_value(self, value: Any) -> None:
        saved_value = self.state.get_value(self.key)
        try:
            if format_setting_value(value) != format_setting_value(saved_value):
                self.state.apply_edits({self.key: value})
        except InvalidPlanError as error:
            self.set_error(
                f"{'; '.join(error.field_errors.values())}. The draft keeps {format_setting_value(saved_value)}."
            )
        except EXPECTED_ERRORS as error:
            self.set_error(str(error))
        else:
            self.set_error(None)
            self.post_message(self.Saved())
