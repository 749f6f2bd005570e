"""Downloads from a mock Hub on the loopback interface, in new processes with an empty cache."""

import hashlib
import json
import os
import re
import subprocess
import sys
from http.server import BaseHTTPRequestHandler
from urllib.parse import urlsplit

import numpy as np
import pytest
from safetensors.numpy import save

from probeshift.models import download_progress
from tests.loopback import serve_http

COMMIT = "c" * 40
CONFIG = {"model_type": "gpt2", "n_layer": 1, "n_embd": 500, "vocab_size": 1000}
FILES = {
    "models": {
        "config.json": json.dumps(CONFIG).encode(),
        "tokenizer.json": b"{}",
        "model.safetensors": save({"wte.weight": np.ones((1000, 500), np.float32)}),
    },
    "datasets": {"README.md": b"# Rows\n", "train.csv": b"text,label\na,0\nb,1\n"},
}


class HubHandler(BaseHTTPRequestHandler):
    """HTTP/1.0, so every request opens a connection and uses the connect timeout."""

    def send_body(self, body, status=200, headers=()):
        self.send_response(status)
        for name, value in {"Content-Length": str(len(body)), **dict(headers)}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    def do_GET(self):
        path = urlsplit(self.path).path
        files = FILES["datasets" if "/datasets/" in path else "models"]
        entries = [
            {"type": "file", "path": name, "size": len(body), "oid": hashlib.sha1(body).hexdigest()}
            for name, body in files.items()
        ]
        if "/paths-info/" in path:
            form = self.rfile.read(int(self.headers["Content-Length"])).decode()
            self.send_body(json.dumps([entry for entry in entries if entry["path"] in form]).encode())
        elif path.endswith(f"/tree/{COMMIT}"):
            self.send_body(json.dumps(entries).encode())
        elif path.startswith("/api/") and "/tree/" not in path:
            siblings = [{"rfilename": name} for name in files]
            self.send_body(json.dumps({"id": "owner/name", "sha": COMMIT, "siblings": siblings}).encode())
        elif (body := files.get(path.rpartition("/")[2])) is None:
            self.send_body(b"", 404, {"X-Error-Code": "EntryNotFound"})
        else:
            headers = {"X-Repo-Commit": COMMIT, "ETag": hashlib.sha1(body).hexdigest()}
            if byte_range := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", "")):
                self.send_body(body[int(byte_range[1]) : int(byte_range[2]) + 1], 206, headers)
            else:
                self.send_body(body, headers=headers)

    do_HEAD = do_POST = do_GET


@pytest.fixture
def run_with_large_timeouts(tmp_path):
    def run_script(script):
        environment = os.environ | {
            "HF_ENDPOINT": url,
            "HF_HOME": str(tmp_path),
            "HF_HUB_CACHE": str(tmp_path / "hub"),
            "HF_DATASETS_CACHE": str(tmp_path / "datasets"),
            "HF_TOKEN": "",
            "HF_HUB_OFFLINE": "0",
            "HF_DATASETS_OFFLINE": "0",
            "HF_UPDATE_DOWNLOAD_COUNTS": "0",
            "HF_HUB_DISABLE_TELEMETRY": "1",
            "HF_HUB_ETAG_TIMEOUT": "1500000000",
            "HF_HUB_DOWNLOAD_TIMEOUT": "1500000000",
        }
        result = subprocess.run(
            [sys.executable, "-c", script], env=environment, capture_output=True, text=True
        )
        assert result.returncode == 0, result.stderr
        return result

    with serve_http(HubHandler) as url:
        yield run_script


def test_model_downloads_with_large_timeouts_and_reports_progress_once(run_with_large_timeouts):
    script = """
import pathlib
from huggingface_hub import HfApi  # Binds the unclamped timeouts as default arguments.
from probeshift.models.pinning import DataLocations, resolve_model_directory, pin_model
locations = DataLocations(pathlib.Path())
pin = pin_model("owner/name", locations)
print(pin.parameters, (resolve_model_directory(pin, locations) / "model.safetensors").stat().st_size)
"""
    first, cached = run_with_large_timeouts(script), run_with_large_timeouts(script)
    assert first.stdout == cached.stdout == f"500000 {len(FILES['models']['model.safetensors'])}\n"
    lines = first.stderr.splitlines()
    assert (lines[0], lines[-1]) == ("Downloading owner/name.", "Downloaded owner/name (2 MB).")
    assert cached.stderr == ""


def test_dataset_downloads_with_large_timeouts(run_with_large_timeouts):
    script = f"""
from probeshift.data.hub import read_dataset_records
from probeshift.data.table_schemas import CONCEPT_SCHEMA
from probeshift.data.sources import HUB_PREFIX, ConceptSource
source = ConceptSource(path=HUB_PREFIX + "owner/name", revision="{COMMIT}")
print(list(read_dataset_records(source, CONCEPT_SCHEMA, None)))
"""
    output = run_with_large_timeouts(script).stdout
    assert "'a'" in output
    assert "'b'" in output


def test_progress_lines_show_percentage_without_duplicates(monkeypatch, capsys):
    monkeypatch.setattr(download_progress, "_REPORT_INTERVAL_SECONDS", 0)
    with download_progress.report_download("owner/name") as bar_class:
        received, written = (bar_class(unit="B", total=200e6) for _ in range(2))
        bar_class(total=3).update()
        for byte_count in (10e6, 40e6, 1, 100e6):
            received.update(byte_count)
            written.update(byte_count)
        written.update(50e6)
    assert capsys.readouterr().err.splitlines() == [
        "Downloading owner/name.",
        "Downloading owner/name: 25% (50 MB).",
        "Downloading owner/name: 75% (150 MB).",
        "Downloading owner/name: 100% (200 MB).",
        "Downloaded owner/name (200 MB).",
    ]


def test_partial_cache_is_completed_or_refused_offline(run_with_large_timeouts, monkeypatch):
    files = FILES["models"] | {
        "generation_config.json": b'{"eos_token_id": [1, 2]}',
        "model.safetensors.index.json": b'{"weight_map": {"wte.weight": "part.safetensors"}}',
    }
    files["part.safetensors"] = files.pop("model.safetensors")
    monkeypatch.setitem(FILES, "models", files)
    script = """
import os
import huggingface_hub as hub
from probeshift.models.hub_snapshots import InputError, clamp_hub_timeouts, fetch_snapshot
clamp_hub_timeouts()
def print_files():
    try:
        directory = fetch_snapshot("owner/name", "c" * 40, optional_files=["generation_config.json"])
        print(*sorted(os.listdir(directory)))
    except InputError as error:
        print(error.message)
names = ["config.json", "tokenizer.json", "model.safetensors.index.json", "part.safetensors"]
paths = [hub.hf_hub_download("owner/name", name) for name in names]
hub.constants.HF_HUB_OFFLINE = True
print_files()
hub.constants.HF_HUB_OFFLINE = False
os.remove(paths[-1])
print_files()
hub.constants.HF_HUB_OFFLINE = True
print_files()
"""
    offline, online, offline_again = run_with_large_timeouts(script).stdout.splitlines()
    assert "lacks generation_config.json" in offline
    assert online == offline_again == " ".join(sorted(files))
