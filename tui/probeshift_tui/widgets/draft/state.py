"""State shared by the steps of the draft wizard."""

from typing import Any

from probeshift.plan.schema import Draft
from probeshift.study.background import ProcessHandle
from probeshift.study.draft_file import edit_draft, read_draft
from probeshift.study.draft_settings import get_setting_value
from probeshift.study.project import Study


class DraftState:
    """The last valid contents of the study's draft file, and the running pilot, if any."""

    def __init__(self, study: Study) -> None:
        self.study = study
        self.draft: Draft = read_draft(study)
        self.pilot_process: ProcessHandle | None = None

    def reload(self) -> None:
        """Read the draft and the data locations again, since another process may have changed them."""
        self.study = Study(self.study.root, self.study.name)
        self.draft = read_draft(self.study)

    def apply_edits(self, edits: dict[str, Any]) -> None:
        """Validate and save `edits`, which maps dotted keys to values."""
        self.draft = edit_draft(self.study, edits)

    def get_value(self, key: str) -> Any:
        """Return the value of the dotted `key`."""
        return get_setting_value(self.draft, key)
