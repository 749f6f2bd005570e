import json

from tests.report.test_bundle import create_bundle, extract_bundle
from tests.studies import run_cli
from tests.study import test_release
from tests.study.test_release import CANDIDATES, build_requests

frozen, service = test_release.frozen, test_release.service


def test_live_service_bundle_contains_no_private_data(service, tmp_path):
    run_cli(service.root, "budget", "live", "--init")
    service.answer_requests(build_requests(2))
    archive = create_bundle(service.root, "--with-history", name="live")
    bundle_directory = extract_bundle(archive, tmp_path / "unpacked")
    files = {
        path.relative_to(bundle_directory).as_posix(): path.read_bytes()
        for path in bundle_directory.rglob("*")
        if path.is_file()
    }
    (exposure_name,) = (name for name in files if name.startswith("prereg/_exposure/"))
    assert json.loads(files[exposure_name]).keys() == {"format", "command", "studies", "plan_digest"}
    assert {name for name in files if not name.startswith("report/")} == {
        exposure_name,
        "README.txt",
        "history.bundle",
        "prereg/live/v1.toml",
    }
    dataset = service.dataset
    secrets = [fingerprint.hex()[:12] for fingerprint in dataset.read_fingerprints()] + [
        dataset.id,
        *CANDIDATES,
    ]
    assert not [secret for secret in secrets if secret.encode() in b"".join(files.values())]
    assert b"Budget (proven sensitivity)" in files["report/plan.txt"]
    assert (
        "no probe benchmark"
        in run_cli(service.root, "report", "live", "--with-activations", expected_exit_code=2).stderr
    )
