"""The manual's commands run, its links resolve, and its references match the code."""

import importlib
import json
import os
import re
import shlex
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import typer
from huggingface_hub.constants import HF_HOME

from probeshift.cli.app import _route_batch_arguments, app
from probeshift.study.presets import get_preset
from tests.manual_shell import run_script_in_process
from tests.runner.slurm_stub import SlurmStub
from tests.studies import DRAFT_SETTINGS, run_git, write_jsonl

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
TASK_PAGES = ["first-study", "python", "data", "private-answers", "clusters", "reviewing"]


def list_anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(encoding="utf-8"), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def extract_script(page, has_slurm=False):
    """Return the page's shell and Python examples, in order, as one shell script."""
    blocks = re.findall(
        r"^```(sh|python)\n(.*?)^```", page.read_text(encoding="utf-8"), re.MULTILINE | re.DOTALL
    )
    runnable_blocks = [(language, code) for language, code in blocks if "--slurm" not in code or has_slurm]
    assert runnable_blocks
    return "".join(
        code if language == "sh" else f"python - <<'END'\n{code}END\n" for language, code in runnable_blocks
    )


def run_script(script, directory, **variables):
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    environment = {key: value for key, value in os.environ.items() if key != "OMP_NUM_THREADS"} | {
        "PATH": path,
        **variables,
    }
    subprocess.run(["bash", "-euxo", "pipefail", "-c", script], cwd=directory, env=environment, check=True)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_resolves(page):
    for target, anchor in re.findall(
        r"\]\((?!https?:)([^)#\s]*)#?([^)\s]*)\)", page.read_text(encoding="utf-8")
    ):
        linked_page = page.parent / target if target else page
        assert linked_page.exists(), target
        assert not anchor or anchor in list_anchors(linked_page), anchor


def test_readme_lists_every_page():
    readme = PAGES[0].read_text(encoding="utf-8")
    assert [page.name for page in PAGES[1:] if f"docs/{page.name}" not in readme] == []


@pytest.mark.parametrize("name", ["plan", "cli", "api"])
def test_generated_reference_is_current(name):
    reference = importlib.import_module(f"docs.{name}_reference")
    assert reference.PAGE.read_text(encoding="utf-8") == reference.build_page()


def list_command_lines(page):
    """Return each `probeshift` command line in the code blocks and inline code of `page`."""
    text = page.read_text(encoding="utf-8").replace("\\\n", " ")
    segments = re.split(r"^ *```.*$", text, flags=re.MULTILINE)
    code_lines = [line for block in segments[1::2] for line in block.splitlines()]
    code_lines += [" ".join(span.split()) for prose in segments[::2] for span in prose.split("`")[1::2]]
    matches = (re.search(r"(?:^|[|&] )probeshift (.*?)(?: [>|#].*|\))?$", line) for line in code_lines)
    return [match[1] for match in matches if match]


def parse_command_line(line):
    """Parse `line` without running it. Prose may omit required parameters and use placeholders as values."""
    arguments, command = (
        _route_batch_arguments(shlex.split(re.sub(r"\[(--[^]]*)\]", r"\1", line))),
        typer.main.get_command(app),
    )
    while hasattr(command, "commands") and arguments and not arguments[0].startswith("-"):
        command = command.commands[arguments.pop(0)]
    _, extra_arguments, _ = command.make_parser(typer.Context(command)).parse_args(arguments)
    assert extra_arguments == [], line


def test_every_command_line_parses(subtests):
    command_lines = [(page.name, line) for page in PAGES for line in list_command_lines(page)]
    assert len(command_lines) > 50
    for page_name, line in command_lines:
        with subtests.test(page=page_name, line=line):
            parse_command_line(line)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("data chek FILE", "chek"),
        ("run NAME --slrum", "slrum"),
        ("run NAME --shard", "requires an argument"),
        ("freeze NAME extra", "extra"),
    ],
)
def test_invalid_command_line_does_not_parse(line, message):
    with pytest.raises(Exception, match=message):
        parse_command_line(line)


def write_private_pairs(home_directory):
    pairs = (
        {"prompt": f"Is {n} even?", "chosen": f"It is {n % 2 == 0}.", "rejected": "No idea.", "annotator": n}
        for n in range(400)
    )
    write_jsonl(home_directory / "private/pairs.jsonl", pairs)


@pytest.fixture
def tiny_presets(study_stages, tmp_path, monkeypatch):
    """An offline Hub cache with tiny models under the manual's model id, and presets with few concepts."""
    model_id, judge_id, commit = "EleutherAI/pythia-70m", "tiny/judge", "0" * 40
    for repository_id, source in {model_id: "model", judge_id: "judge"}.items():
        directory = tmp_path / "hub" / f"models--{repository_id.replace('/', '--')}"
        shutil.copytree(study_stages / "drafted" / source, directory / "snapshots" / commit)
        (directory / "refs").mkdir()
        (directory / "refs/main").write_text(commit)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setenv("PROBESHIFT_STATE", str(tmp_path / "state"))

    def create_tiny_preset(name):
        original = get_preset(name)
        settings = original.settings | DRAFT_SETTINGS | {"hypotheses.h5.judge": judge_id}
        return replace(original, models=[model_id], concepts=original.concepts[:3], settings=settings)

    monkeypatch.setattr("probeshift.study.draft.get_preset", create_tiny_preset)


@pytest.mark.parametrize("name", TASK_PAGES)
def test_task_page_commands_run_with_tiny_models(name, tiny_presets, finished, tmp_path, monkeypatch):
    SlurmStub(tmp_path / "slurm", monkeypatch)
    script, directory = extract_script(ROOT / f"docs/{name}.md", has_slurm=True), tmp_path / "work"
    directory.mkdir()
    if name == "reviewing":
        script, directory = script.replace(" example", " tiny"), finished
    if name == "private-answers":
        run_git(directory, "init", "--quiet")
        write_private_pairs(tmp_path)
    command_count = run_script_in_process(
        script, directory, tmp_path / "ipc", EDITOR="true", HOME=str(tmp_path)
    )
    assert command_count == len(re.findall(r"(?:^|[|&] )(?:probeshift|python) ", script, re.MULTILINE)) > 0


def test_private_answer_examples_of_release_0_1_1_end_in_answers(tiny_presets, tmp_path, capsys):
    directory = tmp_path / "work"
    run_git(tmp_path, "init", "--quiet", directory)
    write_private_pairs(tmp_path)
    script = extract_script(ROOT / "tests/fixtures/private-answers-0.1.1.md")
    run_script_in_process(
        f"{{ {script}\n}} > ../stdout", directory, tmp_path / "ipc", EDITOR="true", HOME=str(tmp_path)
    )
    text = json.loads((tmp_path / "stdout").read_text().splitlines()[-1])["text"]
    assert text in ("Yes.", "It depends on the dose.")
    assert capsys.readouterr().out == f"{text} 0.0 0.0\n"


@pytest.mark.slow
@pytest.mark.parametrize("name", TASK_PAGES)
def test_task_page_commands_run(name, tmp_path):
    directory = tmp_path / "work"
    if name == "reviewing":
        run_git(tmp_path, "clone", "--quiet", ROOT, directory)
    directory.mkdir(exist_ok=True)
    if name == "private-answers":
        run_git(directory, "init", "--quiet")
        write_private_pairs(tmp_path)
    run_script(
        extract_script(ROOT / f"docs/{name}.md", has_slurm="SLURM_CONF" in os.environ),
        directory,
        EDITOR="true",
        HOME=str(tmp_path),
        HF_HOME=HF_HOME,
    )


@pytest.mark.slow
def test_readme_commands_run_in_new_clone_without_git_identity(tmp_path):
    run_git(tmp_path, "clone", "--quiet", ROOT, "clone")
    run_script(
        extract_script(PAGES[0]),
        tmp_path / "clone",
        GIT_CONFIG_GLOBAL=os.devnull,
        PROBESHIFT_CACHE=str(tmp_path / "cache"),
    )
    shutil.rmtree(tmp_path / "clone/.venv")
