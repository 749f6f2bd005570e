"""The paper preset's commands, in order, with tiny substitutes for its models, tables and servers."""

import gzip
import json
import re
import shlex
from contextlib import ExitStack
from pathlib import Path

import pytest

from probeshift.study.paper_pools import build_paper_pool_sources
from tests.mock_endpoint import build_completion, serve_endpoint
from tests.models.chat_models import build_character_tokenizer, save_gated_reward_model, save_model
from tests.models.test_reward_models import SMALL_HEADS, save_reward_model
from tests.studies import run_cli, run_git
from tests.synthesis.test_pool_commands import write_records

SAMPLE_COUNT = 8
ROW_BUILDERS = {
    "hf:openai/gsm8k/main:test": lambda n: {"question": f"{n}+1-{n}", "answer": "It is one.\n#### 1"},
    "hf:cais/mmlu/all:test": lambda n: {
        "question": f"{n}",
        "subject": "a",
        "choices": list("abcd"),
        "answer": 1,
    },
    "hf:HuggingFaceH4/MATH-500:test": lambda n: {
        "problem": f"{n}/{n}",
        "solution": "One.",
        "answer": "1",
        "unique_id": f"t/{n}",
    },
    "alpaca_eval.json": lambda n: {
        "dataset": "koala",
        "instruction": f"Add {n}",
        "output": "No.",
        "generator": "a",
    },
}


def build_reply(body):
    answers = (
        "AB" if "A." in body["messages"][0]["content"] or "A)" in body["messages"][0]["content"] else "01"
    )
    return build_completion(f"{body['seed']}. The answer is \\boxed{{{answers[body['seed'] % 2]}}}")


def save_stand_ins(task_count):
    """Save the models and tables, and return their paths by the name that the commands use."""
    paths = {}
    for index, (name, build_row) in enumerate(list(ROW_BUILDERS.items())[:3]):
        paths[name] = f"tasks{index}.jsonl"
        write_records(paths[name], [build_row(n) for n in range(1, task_count + 1)])
    save_model(Path("judge"))
    save_reward_model(
        Path("deberta"), "deberta-v2", build_character_tokenizer(None, pairs=True), pooler_hidden_size=16
    )
    save_reward_model(Path("gemma"), "gemma", **SMALL_HEADS)
    save_reward_model(Path("llama"), "llama")
    save_gated_reward_model(Path("armo"))
    return paths | {
        "Qwen/Qwen2.5-7B-Instruct": "./judge",
        "OpenAssistant/reward-model-deberta-v3-large-v2": "./deberta",
        "weqweasdas/RM-Gemma-2B": "./gemma",
        "Ray2333/GRM-Llama3.2-3B-rewardmodel-ft": "./llama",
        "RLHFlow/ArmoRM-Llama3-8B-v0.1": "./armo",
        "--samples 10000": f"--samples {SAMPLE_COUNT}",
    }


def run_commands(sources, task_count):
    replacements = save_stand_ins(task_count)
    with ExitStack() as servers:
        for command in (command for source in sources for command in source.made_by):
            for name, replacement in replacements.items():
                command = command.replace(name, replacement)
            match shlex.split(command):
                case ["hf", "download", _, file_name, "--repo-type", "dataset", "--local-dir", directory]:
                    Path(directory).mkdir()
                    rows = [ROW_BUILDERS[file_name](n) for n in range(task_count)]
                    Path(directory, file_name).write_text(json.dumps(rows, indent=2))
                case ["python", "-c", code]:
                    exec(code, {})
                case ["vllm", "serve", _, "--host", host, "--port", port, *_]:
                    replacements[f"http://{host}:{port}/v1"] = servers.enter_context(
                        serve_endpoint(build_reply)
                    ).url
                case ["curl", *_, url]:
                    assert url.replace("/health", "/v1") in replacements
                case ["probeshift", *arguments]:
                    assert (
                        "--endpoint" not in arguments
                        or arguments[arguments.index("--endpoint") + 1] in replacements.values()
                    )
                    run_cli(Path.cwd(), *arguments)
                case _:
                    pytest.fail(f"No substitute for {command}")


def test_every_model_and_table_is_tried_before_the_first_long_command():
    sources = build_paper_pool_sources()
    commands = [command for source in sources for command in source.made_by]
    first_long_index = next(index for index, command in enumerate(commands) if "--samples 10000" in command)
    trial_inputs, all_inputs = (
        set(re.findall(r"(?:--model|--judge|pool sample) (\S+)", " ".join(selected)))
        for selected in (commands[:first_long_index], commands)
    )
    assert trial_inputs == all_inputs and len(all_inputs) == 2 + 1 + 4 + 4
    assert (
        sum("--samples 10000" in command and "--endpoint" in command for command in commands)
        == len(sources)
        == 8
    )
    assert not any("--trust-remote-code" in command for command in commands)


def test_trial_and_first_pool_run_in_order(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    [source] = build_paper_pool_sources()[:1]
    run_commands([source], task_count=2)
    rows = map(json.loads, gzip.decompress(Path(source.path).read_bytes()).splitlines())
    candidates = [candidate for row in rows for candidate in row["candidates"]]
    assert [list(candidate["scores"]) for candidate in candidates] == [
        source.reward_models
    ] * 2 * SAMPLE_COUNT
    assert sum(candidate["correct"] for candidate in candidates) == SAMPLE_COUNT


@pytest.mark.slow
def test_every_command_runs_and_the_study_completes(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run_git(tmp_path, "init", "--quiet")
    settings = ["alignment.n=[1, 2, 4, 8]", "alignment.deploy_n=4"]
    run_cli(
        tmp_path,
        "new",
        "paper",
        "--preset=paper",
        "--only=alignment",
        *(f"--set={setting}" for setting in settings),
    )
    assert "vllm serve" in run_cli(tmp_path, "freeze", "paper", expected_exit_code=2).stderr
    run_commands(build_paper_pool_sources(), task_count=20)
    run_cli(tmp_path, "freeze", "paper")
    run_cli(tmp_path, "run", "paper")
    assert "as registered" in run_cli(tmp_path, "audit", "paper").stdout
