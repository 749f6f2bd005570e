"""A private head with fixed weights in a real state directory, and a process that releases it."""

import os
import signal
import sys

import numpy as np

from probeshift.models.config import ModelPin
from probeshift.privacy import noise  # noqa: F401  (preloaded, so that forked workers start immediately)
from probeshift.privacy.config import PrivacySettings
from probeshift.privacy.ledger import OpenEvent
from probeshift.serving.config import HeadParameters
from probeshift.serving.dataset_ledger import initialize_ledger, open_ledger
from probeshift.serving.head_release import release_head
from probeshift.serving.heads import HeadMetadata, RewardHead, save_head
from probeshift.serving.state import PopulationDeclaration, PrivateState

PIN = ModelPin(id="none", revision="none", family="none", parameters=1, blocks=1, width=1)
TERMS = OpenEvent.from_settings(PrivacySettings(rule="zcdp", epsilon=1.0), "", simulated=False, proven=True)
_TRACED_FILES = ("head_release.py", "shared_ledger.py", "checkpoint.py", "durability.py", "files.py")


def get_terms(dataset):
    return TERMS.model_copy(update={"label": dataset.id})


def create_dataset(state_directory):
    dataset = PrivateState(state_directory).register_dataset({bytes(16)}, PopulationDeclaration())
    initialize_ledger(dataset, get_terms(dataset))
    return dataset


def build_private_head(weights, units=100):
    public = {"unit": "person", "encoder": "", "revision": "", "dtype": "float32", "reference": ""}
    metadata = HeadMetadata(
        parameters=HeadParameters(kind="linear", units=units, **public), pin=PIN, data_id="x"
    )
    return RewardHead(metadata, np.zeros(len(weights)), np.ones(len(weights)), weights[None], np.zeros(1))


def release_weights(dataset, head_id="a", rho=None, weights=None):
    head = build_private_head(np.arange(8.0) if weights is None else weights)
    ledger = open_ledger(dataset, get_terms(dataset))
    return release_head(head, head_id, dataset, ledger, rho=rho, method_version=2)


def export_head(dataset, head_id, rho, path, kill_line_count=None):
    """Release a head to `path`. Send SIGKILL to this process after `kill_line_count` lines of the release code.

    Returns the number of lines that ran.
    """
    line_count = 0

    def count_line(frame, event, argument):
        nonlocal line_count
        line_count += event == "line"
        if line_count == kill_line_count:
            os.kill(os.getpid(), signal.SIGKILL)
        return count_line

    previous_trace = sys.gettrace()
    sys.settrace(lambda frame, *_: count_line if frame.f_code.co_filename.endswith(_TRACED_FILES) else None)
    try:
        save_head(release_weights(dataset, head_id, rho)[0], path)
    finally:
        sys.settrace(previous_trace)
    return line_count
