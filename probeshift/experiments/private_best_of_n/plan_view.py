"""The plan fields that the alignment experiment reads. `Draft` and `Plan` satisfy these protocols."""

from typing import Protocol

from probeshift.experiments.plan_view import DraftFields, FrozenFields
from probeshift.experiments.private_best_of_n.config import AlignmentSettings
from probeshift.privacy.config import PrivacySettings


class AlignmentDraft(DraftFields, Protocol):
    @property
    def alignment(self) -> AlignmentSettings | None: ...

    @property
    def privacy(self) -> PrivacySettings: ...


class AlignmentPlan(AlignmentDraft, FrozenFields, Protocol):
    """A frozen plan."""


def list_private_mechanisms(plan: AlignmentPlan) -> list[str]:
    """Return the plan's mechanisms that have a `[privacy.NAME]` table. This reads no registry."""
    configured = plan.privacy.list_configured_mechanisms()
    return [name for name in plan.components.mechanisms if name in configured]
