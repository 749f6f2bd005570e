"""The step that edits the privacy settings and displays the resulting cost per query and query counts."""

from rich.text import Text
from textual.app import ComposeResult
from textual.binding import Binding
from textual.containers import Vertical
from textual.widgets import Input, Static

from probeshift.errors import InputError
from probeshift.privacy.accounting import ACCOUNTANTS
from probeshift.privacy.limits import MechanismLimits, compute_mechanism_limits, validate_privacy_settings
from probeshift.privacy.mechanism import MECHANISMS
from probeshift.study.draft_settings import format_setting_value
from probeshift.text import format_count, format_epsilon, format_significant
from probeshift_tui.formatting import build_column_table, format_plain
from probeshift_tui.widgets.draft.setting_field import SettingField
from probeshift_tui.widgets.draft.state import DraftState
from probeshift_tui.widgets.draft.step import Step


def _build_setting_labels() -> dict[str, str]:
    """Return the label of each setting by key, including those of every registered mechanism."""
    labels = {
        "privacy.epsilon": "Total epsilon",
        "privacy.sensitivity": "Sensitivity",
        "privacy.rule": "Accounting rule",
    }
    for name in MECHANISMS.list_names():
        mechanism = MECHANISMS.get(name)
        field_names = dict.fromkeys(
            [*mechanism.sigma_fields, "max_query_epsilon", *mechanism.settings_class.model_fields]
        )
        for index, field_name in enumerate(field_names):
            prefix = mechanism.display_name if index == 0 else " "
            labels[f"privacy.{name}.{field_name}"] = f"{prefix} {field_name}"
    return labels | {"privacy.delta": "Delta"}


class PrivacyStep(Step):
    """Privacy setting fields above a table of each mechanism's limits."""

    HELP = """
    More noise (sigma) lowers the cost of a query and the quality of its answer. The cost grows with the
    sensitivity. The table updates as you type: the worst-case epsilon per query, the minimum sigma that
    meets the maximum epsilon per query, and the number of worst-case queries that each accounting rule
    allows. * marks the plan's rule. Under fsrc, PrivITP usually answers more, since few queries reach the
    worst case.
    """
    DEFAULT_CSS = """
    PrivacyStep {
        SettingField .label { width: 24; }
        #limits { dock: bottom; height: auto; border-top: solid $card-border; background: $background; }
    }
    """
    BINDINGS = [
        Binding(
            "ctrl+l",
            "minimize_sigma",
            "Minimum sigma",
            tooltip="Set each sigma to the minimum that meets the maximum epsilon per query",
        )
    ]

    def __init__(self, state: DraftState) -> None:
        super().__init__(state, "The privacy budget")
        self._table = Static()

    def compose(self) -> ComposeResult:
        for key, label in _build_setting_labels().items():
            yield SettingField(self.state, key, label)
        yield Vertical(self._table, self.status_line, id="limits")

    @property
    def _deploy_n(self) -> int:
        assert self.state.draft.alignment is not None
        return self.state.draft.alignment.deploy_n

    def _compute_limits(self) -> dict[str, MechanismLimits]:
        return compute_mechanism_limits(self.state.draft.privacy, self._deploy_n)

    def on_mount(self) -> None:
        self.on_setting_field_saved()

    def on_setting_field_saved(self) -> None:
        privacy, limits = self.state.draft.privacy, self._compute_limits()
        rules = [f"{rule}*" if rule == privacy.rule else rule for rule in ACCOUNTANTS.list_names()]
        table = build_column_table(
            ["", "ε per query", " Min sigma", " Queries:", *rules],
            map(self._build_row, limits.values()),
            column_gap=1,
        )
        self._table.update(table)
        try:
            validate_privacy_settings(privacy, self._deploy_n)
        except InputError as error:
            self.status_line.show_error(error)
        else:
            self.status_line.show_message("")

    def _build_row(self, limits: MechanismLimits) -> list[Text | str]:
        symbol, color = ("✓", "green") if limits.is_within_max_query_epsilon else ("✗", "red")
        plan_rule = self.state.draft.privacy.rule
        return [
            format_plain(MECHANISMS.get(limits.mechanism).display_name, "bold"),
            format_plain(f"{symbol} {format_epsilon(limits.worst_epsilon)}", f"bold {color}"),
            f" {format_significant(limits.min_sigma)}",
            "",
            *(
                format_plain(format_count(count), "bold cyan" if rule == plan_rule else "")
                for rule, count in limits.query_counts.items()
            ),
        ]

    def action_minimize_sigma(self) -> None:
        fields = {field.key: field for field in self.query(SettingField)}
        for name, limits in self._compute_limits().items():
            for field_name in MECHANISMS.get(name).sigma_fields:
                fields[f"privacy.{name}.{field_name}"].query_one(Input).value = format_setting_value(
                    limits.min_sigma
                )
