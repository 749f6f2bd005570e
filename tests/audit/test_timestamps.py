"""Timestamps from a real authority: `openssl ts` behind a server on loopback."""

import shutil
import ssl
import subprocess
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from tests.audit.tampering import list_findings
from tests.studies import run_cli, run_git

pytestmark = pytest.mark.skipif(not shutil.which("openssl"), reason="needs openssl")

AUTHORITY_CONFIG = """
[tsa]
default_tsa = here
[here]
serial = serial
signer_cert = signer.pem
signer_key = signer.key
signer_digest = sha256
default_policy = 1.2.3.4
digests = sha256
ess_cert_id_alg = sha256
certs = chain.pem
[signer]
extendedKeyUsage = critical,timeStamping
[intermediate]
basicConstraints = critical,CA:true
"""


def run_openssl(directory, arguments):
    subprocess.run(["openssl", *arguments.split()], cwd=directory, check=True, capture_output=True)


def sort_certificates_descending(reply, directory):
    certificates = [
        ssl.PEM_cert_to_DER_cert((directory / f"{name}.pem").read_text())
        for name in ("signer", "issuer", "root")
    ]
    start, size = min(map(reply.index, certificates)), sum(map(len, certificates))
    return reply[:start] + b"".join(sorted(certificates, reverse=True)) + reply[start + size :]


@pytest.fixture(scope="module")
def authority(tmp_path_factory):
    directory = tmp_path_factory.mktemp("authority")
    (directory / "tsa.cnf").write_text(AUTHORITY_CONFIG)
    (directory / "serial").write_text("01\n")
    key_options = "-newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes"
    for name in ("root", "untrusted"):
        run_openssl(directory, f"req -x509 {key_options} -keyout {name}.key -out {name}.pem -subj /CN={name}")
    run_openssl(directory, f"req {key_options} -keyout issuer.key -out issuer.csr -subj /CN=intermediate")
    run_openssl(
        directory,
        "x509 -req -in issuer.csr -CA root.pem -CAkey root.key -set_serial 3 "
        "-extfile tsa.cnf -extensions intermediate -out issuer.pem",
    )
    (directory / "chain.pem").write_text(
        (directory / "issuer.pem").read_text() + (directory / "root.pem").read_text()
    )
    (directory / "signer-only.cnf").write_text(AUTHORITY_CONFIG.replace("certs = chain.pem", ""))
    run_openssl(directory, f"req {key_options} -keyout signer.key -out signer.csr -subj /CN=signer")
    run_openssl(
        directory,
        "x509 -req -in signer.csr -CA issuer.pem -CAkey issuer.key -set_serial 2 "
        "-extfile tsa.cnf -extensions signer -out signer.pem",
    )

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            (directory / "query").write_bytes(self.rfile.read(int(self.headers["Content-Length"])))
            config = "signer-only.cnf" if self.path == "/signer-only" else "tsa.cnf"
            run_openssl(directory, f"ts -reply -config {config} -queryfile query -out reply")
            reply = (directory / "reply").read_bytes()
            status = {"/modified": b"\x01", "/rejected": b"\x02"}.get(self.path, b"\x00")
            reply = reply.replace(b"\x30\x03\x02\x01\x00", b"\x30\x03\x02\x01" + status, 1)
            if self.path == "/unsorted":
                reply = sort_certificates_descending(reply, directory)
            self.send_response(200)
            self.end_headers()
            self.wfile.write(b"<html>" if self.path == "/broken" else reply)

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}", directory
        server.shutdown()


def test_timestamp_verifies_offline_only_under_its_root_certificate(finished, authority):
    url, directory = authority
    run_cli(finished, "timestamp", "tiny", "--authority", url)
    assert run_git(finished, "status", "--porcelain") == ""
    findings = list_findings(
        finished, "as registered", "--trust", directory / "root.pem", expected_exit_code=0
    )
    assert any("timestamp" in line and "existed by" in line for line in findings)
    assert (
        "not signed"
        in list_findings(finished, "violation", "--trust", directory / "untrusted.pem", expected_exit_code=1)[
            0
        ]
    )
    assert "unverified" in list_findings(finished, "listed", expected_exit_code=0)[0]
    assert (
        "already has"
        in run_cli(finished, "timestamp", "tiny", "--authority", url, expected_exit_code=2).stderr
    )


def test_timestamp_of_other_plan_is_a_violation(finished, authority):
    run_cli(finished, "amend", "tiny", "--reason", "Again")
    run_cli(finished, "timestamp", "tiny", "--authority", authority[0])
    shutil.copy(finished / "prereg/tiny/v2.tsr", finished / "prereg/tiny/v1.tsr")
    assert "covers another digest" in list_findings(finished, "violation", expected_exit_code=1)[0]


@pytest.mark.parametrize("path", ["broken", "rejected"])
def test_invalid_response_stores_nothing(frozen, authority, path):
    assert (
        "no valid timestamp"
        in run_cli(
            frozen, "timestamp", "tiny", "--authority", f"{authority[0]}/{path}", expected_exit_code=2
        ).stderr
    )
    assert not (frozen / "prereg/tiny/v1.tsr").exists()


@pytest.mark.parametrize("path", ["unsorted", "modified"])
def test_timestamp_that_openssl_accepts_is_verified(frozen, authority, path):
    url, directory = authority
    run_cli(frozen, "timestamp", "tiny", "--authority", f"{url}/{path}")
    shutil.copy(frozen / "prereg/tiny/v1.tsr", directory / "stored")
    run_openssl(directory, "ts -verify -queryfile query -in stored -CAfile root.pem")
    findings = list_findings(frozen, "as registered", "--trust", directory / "root.pem", expected_exit_code=3)
    assert any("existed by" in line for line in findings)


def test_missing_intermediate_certificate_cannot_be_checked(frozen, authority):
    url, directory = authority
    run_cli(frozen, "timestamp", "tiny", "--authority", f"{url}/signer-only")
    findings = list_findings(
        frozen, "could not check", "--trust", directory / "root.pem", expected_exit_code=3
    )
    assert "lacks an issuer" in findings[0]
    findings = list_findings(
        frozen, "as registered", "--trust", directory / "chain.pem", expected_exit_code=3
    )
    assert any("existed by" in line for line in findings)
