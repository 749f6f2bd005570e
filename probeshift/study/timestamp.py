"""Obtaining an RFC 3161 timestamp for a frozen plan."""

from datetime import datetime

from probeshift.errors import InputError
from probeshift.runner.attempts import read_committed_plan
from probeshift.storage.timestamps import parse_timestamp_time, request_timestamp
from probeshift.study.project import Study


def timestamp_plan(study: Study, authority: str) -> datetime:
    """Request a timestamp for the latest version and commit the response.

    Args:
        study: A frozen study.
        authority: The timestamp authority's URL.

    Returns:
        The attested time.

    Raises:
        InputError: The version already has a timestamp, or the request failed.
    """
    plan = read_committed_plan(study, study.read_latest_plan().version)
    path = study.get_timestamp_file(plan.version)
    if path.exists():
        raise InputError(
            f"Version {plan.version} of {study.name} already has a timestamp.",
            "The first timestamp is final.",
        )
    study.repository.require_committable()
    response = request_timestamp(plan.digest, authority)
    study.repository.commit_files({path: response}, f"Timestamp version {plan.version} of {study.name}")
    return parse_timestamp_time(response, plan.digest)
