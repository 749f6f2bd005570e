"""Check an RFC 3161 timestamp against the plan digest that it must cover."""

from collections.abc import Iterator
from pathlib import Path

from probeshift.audit.findings import Finding
from probeshift.audit.history import FileHistory
from probeshift.plan.schema import Plan
from probeshift.storage.paths import StudyPaths
lazy from probeshift.storage.timestamps import parse_timestamp_time, verify_signature


def check_timestamp(
    study: StudyPaths, plan: Plan, history: FileHistory, root_certificate_path: Path | None
) -> Iterator[Finding]:
    """Check the timestamp file of `plan`, if it has one. The signature needs `root_certificate_path`."""
    path, check = study.get_timestamp_file(plan.version), f"plan v{plan.version} timestamp"
    response = path.read_bytes() if path.is_file() else None
    committed_versions = history.list_versions(path)
    if committed_versions and response != committed_versions[0].content:
        yield Finding(
            check, "violation", "the timestamp first committed", "deleted" if response is None else "changed"
        )
    if response is None:
        return
    expected = f"an authority's signature on {plan.digest}"
    try:
        time = parse_timestamp_time(response, plan.digest).isoformat(timespec="seconds")
    except ValueError as error:
        yield Finding(check, "violation", expected, f"not a timestamp of this plan: {error}")
        return
    # A root certificate that ships with the study proves nothing, so the auditor must supply one.
    if root_certificate_path is None:
        yield Finding(
            check, "listed", expected, f"states {time}, unverified: pass the authority's root with --trust"
        )
    elif (status := verify_signature(response, plan.digest, root_certificate_path)) == "trusted":
        yield Finding(check, "as registered", expected, f"the plan existed by {time}")
    elif status == "incomplete chain":
        reason = (
            f"not signed under {root_certificate_path.name} as far as its chain goes, which lacks an issuer: "
            "add the authority's intermediate and root certificates to that file"
        )
        yield Finding(check, "could not check", expected, reason)
    else:
        yield Finding(check, "violation", expected, f"not signed under {root_certificate_path.name}")
