import pytest

from probeshift.audit.study import audit_study
from probeshift.document.drawing import RenderedFigure
from probeshift.plan.results import read_results
from probeshift.storage.paths import StudyPaths


@pytest.fixture(scope="session")
def results(study_stages):
    return read_results(StudyPaths(study_stages / "finished", "tiny"))


@pytest.fixture(scope="session")
def audit(study_stages):
    return audit_study(StudyPaths(study_stages / "finished", "tiny"))


@pytest.fixture
def no_figures(monkeypatch):
    """Stub figure rendering, which dominates a report's run time and is tested separately."""
    monkeypatch.setattr(
        "probeshift.report.formats.render_figure", lambda block: RenderedFigure(b"pdf", b"png")
    )
