"""The demo: a new repository with one frozen study on built-in data."""

from pathlib import Path

from probeshift.errors import InputError
from probeshift.storage.paths import list_study_names
from probeshift.study.draft import DraftOptions, write_new_draft
from probeshift.study.freeze import freeze_study, read_latest_committed_plan
from probeshift.study.project import Project, Study

DEMO_STUDY_NAME = "demo"

_GIT_IDENTITY = ("ProbeShift demo", "demo@example.invalid")


def set_up_demo(directory: Path) -> Study:
    """Create, draft and freeze the demo study. A repeated call skips the completed steps.

    Args:
        directory: A new or empty directory, or an earlier demo.

    Returns:
        The frozen study.

    Raises:
        InputError: `directory` contains other files.
    """
    directory = directory.resolve()
    is_empty = not directory.exists() or (
        directory.is_dir() and all(path.name == ".git" for path in directory.iterdir())
    )
    if not is_empty and not (
        list_study_names(directory) == [DEMO_STUDY_NAME] and (directory / ".git").exists()
    ):
        raise InputError(f"{directory} is not empty.", "Specify a new directory: `probeshift demo DIR`.")
    project = Project.create(directory)
    if not project.repository.has_identity():
        project.repository.set_identity(*_GIT_IDENTITY)
    if is_empty:
        write_new_draft(
            project.create_study(DEMO_STUDY_NAME),
            DraftOptions(preset="demo", settings={"title": "The ProbeShift demo"}),
        )
    study = project.get_study(DEMO_STUDY_NAME)
    if read_latest_committed_plan(study) is None:
        freeze_study(study)
    return study
