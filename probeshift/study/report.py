"""Writing a study's report, and the anonymous bundle."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

from probeshift.audit.findings import AuditResult, FindingStatus
from probeshift.audit.study import audit_study
from probeshift.errors import InputError, ProbeShiftError
from probeshift.files import write_atomically
from probeshift.plan.results import StudyResults, read_results
from probeshift.plan.schema import Plan
from probeshift.report import bundle
from probeshift.report.anonymization import (
    AnonymityValidator,
    anonymize_audit,
    list_machine_identifiers,
    redact_local_paths,
)
from probeshift.report.formats import render_report_files
from probeshift.report.output_directory import write_report
from probeshift.report.sections import build_report
from probeshift.storage.paths import (
    PREREG_DIRECTORY_NAME,
    RUNS_DIRECTORY_NAME,
    StudyPaths,
    create_ignored_directory,
    find_git_root,
)
from probeshift.study.project import Study
lazy from probeshift.study import bundle_inputs


@dataclass(frozen=True)
class BundleOptions:
    """The optional content of an anonymous bundle."""

    include_history: bool = False
    include_activations: bool = False
    allowed_texts: Sequence[str] = ()
    """Text that looks identifying, but that the user allows."""
    device: str | None = None
    on_progress: Callable[[int, int], None] = lambda completed, total: None


@dataclass(frozen=True)
class ReportOutput:
    """The files that `generate_report` wrote. `report --json` prints these fields."""

    folder: Path
    files: list[str]
    bundle: Path | None
    audit: FindingStatus
    no_results: str | None
    """Why the report contains only the plan and its audit."""


def _read_results_or_reason(study: Study, plan: Plan) -> StudyResults | str:
    try:
        return read_results(study, plan.version)
    except ProbeShiftError as error:
        return redact_local_paths(error.message, study.locations)


def _stage_bundle(
    study: Study, plan: Plan, audit: AuditResult, options: BundleOptions, directory: Path
) -> None:
    """Write and check every bundle file except the report, whose only other source is the audit text."""
    contributors = (
        study.repository.list_contributor_identities(PREREG_DIRECTORY_NAME, RUNS_DIRECTORY_NAME)
        if find_git_root(study.root)
        else []
    )
    validator = AnonymityValidator(
        [*contributors, *list_machine_identifiers(study.locations)], options.allowed_texts
    )
    bundle.stage_records(study, directory, validator)
    audit_text = "\n".join(f"{finding.check} {finding.planned} {finding.found}" for finding in audit.findings)
    validator.validate_content("The audit", audit_text.encode(), is_author_written=True)
    if options.include_history:
        bundle.stage_history(study, directory, validator)
    if options.include_activations:
        activations_directory = StudyPaths(directory, study.name).activations_directory
        bundle_inputs.export_concepts(study, plan, activations_directory)
        for index, pin in enumerate(plan.pins.concepts):
            validator.validate_content(
                f"The concept {pin.name}",
                bundle_inputs.get_concept_file(activations_directory, index).read_bytes(),
                is_author_written=False,
            )
        bundle_inputs.export_activations(
            study, plan, activations_directory, options.device, options.on_progress
        )
    bundle.write_bundle_readme(study, plan.version, directory)


def _resolve_output_directory(study: Study, plan: Plan, requested_directory: Path | None) -> Path:
    directory = requested_directory or study.root / "reports" / f"{study.name}-v{plan.version}"
    if directory.is_file():
        raise InputError(f"{directory} is a file.", "Specify a directory with --out.")
    # An existing directory is not git-ignored, since the user may commit its files.
    return (
        directory.resolve()
        if requested_directory or directory.exists()
        else create_ignored_directory(directory)
    )


def generate_report(
    study: Study,
    version: int | None = None,
    output_directory: Path | None = None,
    bundle_options: BundleOptions | None = None,
) -> ReportOutput:
    """Write the report, which contains no local path and no commit id.

    Args:
        study: A frozen study.
        version: The plan version. None selects the latest.
        output_directory: None selects reports/NAME-vN.
        bundle_options: If given, also write the anonymous bundle.

    Returns:
        The written files and the audit status.

    Raises:
        InputError: The output path is unusable, or the bundle would identify its authors.
    """
    plan = study.read_latest_plan() if version is None else study.read_plan(version)
    directory = _resolve_output_directory(study, plan, output_directory)
    audit, results = (
        anonymize_audit(audit_study(study), study.locations),
        _read_results_or_reason(study, plan),
    )
    files = render_report_files(build_report(plan, results, audit))
    write_report(directory, files)
    archive = None
    if bundle_options:
        archive = directory / f"{study.name}-v{plan.version}-anonymous.zip"
        bundle.validate_archive_replaceable(archive)
        # Beside the archive, since activations may not fit in the system's temporary directory.
        with TemporaryDirectory(dir=directory, prefix=".") as staging_directory:
            _stage_bundle(study, plan, audit, bundle_options, Path(staging_directory))
            for name, content in files.items():
                write_atomically(Path(staging_directory, "report", name), content)
            bundle.write_zip_archive(Path(staging_directory), archive)
    return ReportOutput(
        directory, sorted(files), archive, audit.status, results if isinstance(results, str) else None
    )
