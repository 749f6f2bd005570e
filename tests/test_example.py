"""The stored example must open and verify in every release. Never regenerate it to make this pass."""

from pathlib import Path

from probeshift.audit.study import audit_directory
from tests.studies import run_cli

ROOT = Path(__file__).parent.parent


def test_example_study_passes_its_audit():
    audit = audit_directory(ROOT, "example")
    # A shallow clone or a source archive has no commit order, but every other check must pass.
    failed_findings = [
        finding
        for finding in audit.findings
        if finding.status not in ("as registered", "listed")
        and (finding.check, finding.status) != ("run v1-1 order", "could not check")
    ]
    assert failed_findings == []
    assert {"run v1-1 H2", "run v1-1 ledger", "data"} <= {finding.check for finding in audit.findings}


def test_example_study_loads_all_cells():
    results = run_cli(ROOT, "results", "example", "--json").json
    assert results["digest"] == "sha256:66e6cd14445c26e6d7698254271873bab0c12fe08aed55b3c6fcd85bafe56ad7"
    assert len(results["cells"]) == 24 * 3 * 3 * 3
