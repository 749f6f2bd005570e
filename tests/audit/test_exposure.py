"""An access to held-out rows is rejected or disclosed, whatever the name and order of the data."""

import json
import random
import shutil
import string
import zipfile
from contextlib import chdir

import pytest

from probeshift.data.concept import Concept, ConceptRow
from probeshift.data.fingerprints import compute_concept_fingerprints
from probeshift.data.pools import split_prompts
from probeshift.errors import HeldOutDataError
from probeshift.storage.exposure_records import ExposureRecord, RowSet
from probeshift.study.exposure import record_exploration
from tests.audit.minimal_study import (
    build_minimal_rows,
    clone_repository,
    complete_study,
    create_study,
    expire_reflog,
    get_deviations,
    get_listed_findings,
    set_draft_value,
    write_pool,
)
from tests.audit.tampering import list_findings, list_violations, replace_in_file
from tests.studies import NEW_STUDY_ARGUMENTS, build_concept_rows, commit_all, run_cli, run_git, write_jsonl

EXPLORE_OPTIONS = ["--set=benchmark.seeds=1", '--set=benchmark.estimators=["mass_mean"]']


def build_concept(texts):
    return Concept("in memory", tuple(ConceptRow(text, "a", "none", None, text) for text in texts))


def explore_rows(directory, concept_index, row_count=None, **options):
    texts = [row["text"] for row in build_concept_rows(concept_index)]
    with chdir(directory):
        return record_exploration([build_concept(texts[::-1][:row_count])], **options)


def get_unrun_deviations(directory):
    return "\n".join(list_findings(directory, "disclosed deviation", expected_exit_code=3))


def write_format_1_pilot(directory, study_name, time, **fields):
    line = json.dumps({"format": 1, "command": "pilot", "at": time, **fields}) + "\n"
    (directory / "prereg" / study_name).mkdir(exist_ok=True)
    with (directory / "prereg" / study_name / "pilots.jsonl").open("a") as stream:
        stream.write(line)
    commit_all(directory)


@pytest.mark.parametrize("omitted_key", [None, "prompt"])
def test_piloted_prompts_cannot_be_held_out_under_other_names(minimal_drafted, omitted_key):
    rows = [{key: value for key, value in row.items() if key != omitted_key} for row in build_minimal_rows()]
    write_pool(minimal_drafted / "pool.jsonl", rows)
    set_draft_value(minimal_drafted, "s", "dev_fraction", 0.99)
    run_cli(minimal_drafted, "pilot", "s")
    renamed_rows = [row | {"id": f"new{index}"} for index, row in enumerate(rows[:4:-1])]
    write_pool(minimal_drafted / "other.jsonl", renamed_rows)
    set_draft_value(minimal_drafted, "s", "dev_fraction", 0.2)
    set_draft_value(minimal_drafted, "s", "path", "other.jsonl")
    assert "prompts of pool other" in run_cli(minimal_drafted, "freeze", "s", expected_exit_code=2).stderr


def test_format_1_pilot_is_matched_through_the_available_data(minimal_drafted, minimal_frozen):
    plan_text = (minimal_frozen / "prereg/s/v1.toml").read_text()
    digest = plan_text.partition("[[pins.pools]]")[2].partition('digest = "')[2][:71]
    prompt_ids = [row["id"] for row in build_minimal_rows()][1:]
    write_format_1_pilot(minimal_drafted, "s", "2020", pools={"pool": digest}, prompts={"pool": prompt_ids})
    write_pool(minimal_drafted / "other.jsonl", build_minimal_rows()[::-1])
    set_draft_value(minimal_drafted, "s", "path", "other.jsonl")
    assert "prompts of pool other" in run_cli(minimal_drafted, "freeze", "s", expected_exit_code=2).stderr


def test_prompt_repeated_across_the_split_does_not_block_the_freeze(minimal_drafted):
    rows = build_minimal_rows()
    dev_ids, held_out_ids = split_prompts([row["id"] for row in rows], 0.2, 0)
    repeated_ids = {dev_ids[0], held_out_ids[0]}
    write_pool(
        minimal_drafted / "pool.jsonl",
        [row | {"prompt": "Repeated"} if row["id"] in repeated_ids else row for row in rows],
    )
    run_cli(minimal_drafted, "pilot", "s")
    run_cli(minimal_drafted, "freeze", "s")


def test_dev_copies_do_not_hide_piloted_prompts(minimal_drafted):
    set_draft_value(minimal_drafted, "s", "dev_fraction", 0.99)
    run_cli(minimal_drafted, "pilot", "s")
    copies = [row | {"id": f"{row['id']}-{index}"} for row in build_minimal_rows() for index in range(16)]
    write_pool(minimal_drafted / "pool.jsonl", copies)
    set_draft_value(minimal_drafted, "s", "dev_fraction", 0.6)
    assert "prompts of pool pool" in run_cli(minimal_drafted, "freeze", "s", expected_exit_code=2).stderr


def test_exploration_is_checked_against_the_frozen_plan(frozen):
    replace_in_file(frozen / "prereg/tiny/draft.toml", "concepts/concept0.jsonl", "builtin:tense")
    with pytest.raises(HeldOutDataError, match="tiny holds out concept concept0"):
        explore_rows(frozen, 0)
    assert explore_rows(frozen, 0, row_count=7, allow_held_out=True) == ["tiny"]
    run_git(frozen, "checkout", "--quiet", "--", "prereg/tiny/draft.toml")
    assert "held-out concept concept0 (7 rows)" in get_unrun_deviations(frozen)


def test_exploration_from_outside_before_any_study_is_disclosed(drafted):
    shutil.rmtree(drafted / "prereg")
    write_jsonl(drafted / "copy.jsonl", list(build_concept_rows(0))[::-1])
    arguments = [f"{drafted.name}/copy.jsonl", f"--model={drafted / 'model'}", *EXPLORE_OPTIONS]
    assert "Recorded fingerprints" in run_cli(drafted.parent, "explore", *arguments).stderr
    assert run_git(drafted, "log", "-1", "--format=%s") == "Record an exploration"
    assert str(drafted.parent) not in run_git(drafted, "show")
    run_cli(drafted, *NEW_STUDY_ARGUMENTS)
    assert "The audit will disclose" in run_cli(drafted, "freeze", "tiny").stderr
    assert "held-out concept concept0 (180 rows)" in get_unrun_deviations(clone_repository(drafted))


def test_exploration_that_git_cannot_commit_is_committed_by_the_freeze(drafted):
    draft = (drafted / "prereg/tiny").rename(drafted / "outside")
    run_git(drafted, "switch", "--quiet", "--detach")
    explore_rows(drafted, 0)
    run_git(drafted, "switch", "--quiet", "main")
    draft.rename(drafted / "prereg/tiny")
    run_cli(drafted, "freeze", "tiny")
    assert "concept0" in get_unrun_deviations(clone_repository(drafted))


def test_exploring_held_out_rows_needs_consent(drafted, monkeypatch):
    arguments = ["explore", "concepts/concept0.jsonl", "--model=model", *EXPLORE_OPTIONS]
    assert "--allow-held-out" in run_cli(drafted, *arguments, expected_exit_code=2).stderr
    monkeypatch.setattr("sys.stdin.isatty", lambda: True)
    monkeypatch.setattr("builtins.input", lambda prompt="": "n")
    monkeypatch.setattr("sys.stdin.readline", lambda: "n\n")
    assert "Nothing was explored" in run_cli(drafted, *arguments, expected_exit_code=2).stderr
    assert not (drafted / "prereg/_exposure").exists()
    assert explore_rows(drafted, 2) == ["tiny"]


@pytest.mark.parametrize("is_deleted", [False, True])
@pytest.mark.parametrize("command", ["pilot", "run"])
def test_second_study_on_accessed_rows_is_disclosed(minimal_drafted, command, is_deleted):
    directory = minimal_drafted
    if command == "pilot":
        set_draft_value(directory, "s", "dev_fraction", 0.99)
    else:
        run_cli(directory, "freeze", "s")
    run_cli(directory, command, "s")
    if is_deleted:
        shutil.rmtree(directory / "prereg")
        shutil.rmtree(directory / "runs", ignore_errors=True)
        commit_all(directory)
    write_pool(directory / "other.jsonl", build_minimal_rows()[:9:-1])
    assert "The audit will disclose" in complete_study(directory, "second", pool="other.jsonl")
    deviations = get_deviations(directory, "second")
    assert " of s" in deviations and "prompts of pool other" in deviations


def test_later_study_does_not_affect_an_earlier_one(minimal_finished):
    create_study(minimal_finished, "later", seed=5)
    run_cli(minimal_finished, "pilot", "later")
    run_cli(minimal_finished, "freeze", "later")
    run_cli(minimal_finished, "run", "later")
    listed = get_listed_findings(minimal_finished, "s")
    assert "after this study's run" in listed and "after the freeze" in listed


def restart_study(directory):
    run_git(directory, "reset", "--quiet", "--hard", "HEAD~3")
    shutil.rmtree(directory / "runs")
    shutil.rmtree(directory / "prereg")


@pytest.mark.parametrize("ref", ["refs/remotes/origin/main", "refs/tags/first", "reflog"])
def test_run_discarded_by_a_reset_is_disclosed(minimal_finished, ref):
    directory = minimal_finished
    first_digest = run_cli(directory, "status", "--json").json["studies"][0]["digest"]
    if ref != "reflog":
        run_git(directory, "update-ref", ref, "HEAD")
    restart_study(directory)
    if ref != "reflog":
        expire_reflog(directory)
    complete_study(directory, "s", **{"hypotheses.a2.margin": 0.2})
    assert f"run v1-1 of s, plan {first_digest[7:19]}" in get_deviations(directory)
    assert first_digest[7:19] in get_deviations(clone_repository(directory))
    examined = run_cli(directory, "audit", "--json").json["examined"]
    assert examined["reflog_entries"] > 0 and (ref == "reflog" or ref in examined["refs"])


def test_reset_that_nothing_records_is_a_stated_limitation(minimal_finished):
    backup = clone_repository(minimal_finished, "backup")
    restart_study(minimal_finished)
    expire_reflog(minimal_finished)
    complete_study(minimal_finished, "s", **{"hypotheses.a2.margin": 0.2})
    output = run_cli(minimal_finished, "audit", "--strict").stdout
    assert "`git reset`" in output and "examined HEAD, 1 local ref and " in output
    run_git(minimal_finished, "fetch", "--quiet", backup, "main:refs/remotes/backup/main")
    assert "run v1-1 of s" in get_deviations(minimal_finished)


def test_other_results_of_the_same_plan_are_disclosed(minimal_finished, monkeypatch):
    run_git(minimal_finished, "reset", "--quiet", "--hard", "HEAD~2")
    shutil.rmtree(minimal_finished / "runs")
    monkeypatch.setattr("probeshift.plan.results.StoredResults.serialize", lambda self: "{}")
    run_cli(minimal_finished, "run", "s")
    run_git(minimal_finished, "reset", "--quiet", "--hard", "HEAD@{3}")
    assert "also completed with other results" in get_deviations(minimal_finished)


@pytest.mark.parametrize("rewrite", ["reset", "rebase"])
def test_amendment_moved_before_the_run_is_still_after_results(minimal_finished, rewrite):
    directory = minimal_finished
    freeze, start, end = run_git(directory, "rev-list", "--reverse", "HEAD~3..").split()
    if rewrite == "reset":
        run_git(directory, "reset", "--quiet", "--hard", freeze)
    run_cli(directory, "amend", "s", "--reason", "Easier")
    if rewrite == "rebase":
        amendment = run_git(directory, "rev-parse", "HEAD")
        run_git(directory, "reset", "--quiet", "--hard", freeze)
        run_git(directory, "cherry-pick", amendment, start, end)
    for repository in (directory, clone_repository(directory)):
        assert "timing :: before any run :: after results were seen" in get_unrun_deviations(repository)


def test_start_commit_moved_before_the_freeze_is_a_violation(minimal_finished):
    freeze, start, end = run_git(minimal_finished, "rev-list", "--reverse", "HEAD~3..").split()
    run_git(minimal_finished, "reset", "--quiet", "--hard", "HEAD~3")
    run_git(minimal_finished, "cherry-pick", start, freeze, end)
    assert "no earlier freeze covers this run" in list_violations(minimal_finished)


def test_changed_record_is_a_violation_and_missing_rows_cannot_be_checked(minimal_finished):
    run_cli(minimal_finished, "pilot", "s")
    for path in minimal_finished.glob("prereg/_exposure/*.json"):
        replace_in_file(path, '"name":"pool"', '"name":"other"')
    assert "never changed or removed :: changed" in list_violations(minimal_finished)
    run_git(minimal_finished, "checkout", "--quiet", ".")
    shutil.rmtree(minimal_finished / ".git")
    shutil.rmtree(minimal_finished / "prereg/_exposure/rows")
    assert "2 row sets missing" in list_findings(minimal_finished, "could not check", expected_exit_code=3)[1]


def test_added_freeze_record_cannot_hide_an_access(minimal_finished):
    (path,) = minimal_finished.glob("prereg/_exposure/*.json")
    freeze = ExposureRecord.model_validate_json(path.read_bytes())
    records = [ExposureRecord(command="explore", at="2020", data=freeze.held_out)]
    records += [
        freeze.model_copy(update={"at": str(index), "data": freeze.held_out, "held_out": []})
        for index in range(50)
    ]
    for record in records:
        path.with_stem(record.compute_id()).write_text(record.to_json_text())
    assert "explore at 2020" in get_deviations(minimal_finished)


@pytest.mark.parametrize("options", [[], ["--with-history"]])
def test_bundle_discloses_the_same_accesses_without_identifiers(minimal_finished, options, monkeypatch):
    directory = minimal_finished
    monkeypatch.setattr(
        "probeshift.study.report.render_report_files", lambda report: {"report.txt": repr(report).encode()}
    )
    run_git(directory, "branch", "private-branch")
    restart_study(directory)
    write_pool(directory / "private-file.jsonl")
    create_study(directory, "trial", pool="private-file.jsonl", seed=5)
    run_cli(directory, "pilot", "trial")
    complete_study(directory, "s", **{"hypotheses.a2.margin": 0.2})
    archive = run_cli(directory, "report", "s", "--bundle", "--json", *options).json["bundle"]
    exit_code = 0 if options else 3
    bundled = list_findings(
        directory, "disclosed deviation", "--archive", archive, expected_exit_code=exit_code
    )
    assert bundled == list_findings(directory, "disclosed deviation", "s", expected_exit_code=0)
    assert len(bundled) == 2
    with zipfile.ZipFile(archive) as zip_file:
        content = b"".join(map(zip_file.read, zip_file.namelist()))
    assert not [secret for secret in (b"private-branch", b"private-file", b"Question") if secret in content]


@pytest.mark.parametrize("concept_count", [2, pytest.param(134, marks=pytest.mark.slow)])
def test_records_are_small_and_store_each_row_set_once(minimal_drafted, concept_count):
    concepts = [
        build_concept([f"text {index} {row}" for row in range(2000)]) for index in range(concept_count)
    ]
    with chdir(minimal_drafted):
        record_exploration(concepts)
        record_exploration(concepts[::-1])
    size = sum(path.stat().st_size for path in minimal_drafted.glob("prereg/_exposure/**/*.json"))
    assert size / concept_count * 134 < 2.05e6


def test_row_set_round_trips_and_ignores_order_case_and_spacing():
    rng = random.Random(0)
    texts = ["".join(rng.choices(string.ascii_lowercase + "é ", k=20)) for _ in range(500)]
    fingerprints = compute_concept_fingerprints(build_concept(texts))
    assert len(fingerprints) == 500
    assert RowSet.from_fingerprints(fingerprints).decode_fingerprints() == fingerprints
    variants = [f" {text.upper()}\n" for text in rng.sample(texts, 100)]
    assert compute_concept_fingerprints(build_concept(variants)) < fingerprints
