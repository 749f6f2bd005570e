"""Tests that newly registered components appear in the app."""

from dataclasses import dataclass

import pytest

from probeshift.privacy.accountants.basic import BasicAccountant
from probeshift.privacy.accounting import ACCOUNTANTS
from probeshift.privacy.mechanism import MECHANISMS
from probeshift.privacy.mechanisms.privbon import PrivBoN
from probeshift.study.draft_file import read_draft
from probeshift.study.draft_settings import list_setting_choices
from probeshift.study.project import Study
from probeshift_tui.widgets.draft.setting_field import SettingField
from tests.tui.driver import open_app


@dataclass(frozen=True, kw_only=True)
class CustomMechanism(PrivBoN):
    name = "custom"
    display_name = "Custom"


class CustomAccountant(BasicAccountant):
    rule = "linear"


@pytest.fixture
def custom_components():
    MECHANISMS.register("custom", CustomMechanism)
    ACCOUNTANTS.register("linear", CustomAccountant)
    yield
    MECHANISMS.unregister("custom")
    ACCOUNTANTS.unregister("linear")


async def test_privacy_step_edits_registered_mechanism_and_lists_registered_rule(drafted, custom_components):
    assert "linear" in list_setting_choices("privacy.rule")
    async with open_app(drafted, "tiny", size=(100, 40)) as driver:
        await driver.open_step("Privacy", "Custom sigma", "Custom ✓ 0.8", "linear")
        fields = {field.key: field for field in driver.app.screen.query(SettingField)}
        driver.app.screen.set_focus(fields["privacy.custom.sigma"].control)
        await driver.type_text("0.5")
        await driver.wait_for_text("Custom ✓ 0.4", "PrivBoN ✓ 0.8")
    assert dict(read_draft(Study(drafted, "tiny")).privacy.get_mechanism_settings("custom"))["sigma"] == 0.5
