import json
import shlex
from pathlib import Path

import numpy as np
import pytest
import torch
from scipy import stats
from transformers import AutoModelForSequenceClassification
from typer.testing import CliRunner

from probeshift.cli.app import app
from probeshift.data.pools import read_pool
from probeshift.data.source_parsing import get_cwd_locations
from probeshift.data.sources import DataSource, PoolSource
from probeshift.data.tasks import read_tasks
from probeshift.errors import InputError
from probeshift.files import get_cache_directory
from probeshift.models.devices import get_default_dtype
from probeshift.models.model_spec import ModelSpec
from probeshift.serving.heads import HeadScorer, load_public_head
from probeshift.synthesis.graders import GRADERS
from probeshift.synthesis.judge import RATING_OPTIONS, build_rating_prompt
from probeshift.synthesis.responses import SamplingSettings, sample_replies
from probeshift.synthesis.task_lists import select_tasks
from tests.data.files import save_records
from tests.models.chat_models import build_character_tokenizer, save_model


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    directory = tmp_path_factory.mktemp("models")
    save_model(directory / "policy")
    save_model(directory / "reward", auto_class=AutoModelForSequenceClassification, num_labels=1)
    return directory


@pytest.fixture(autouse=True)
def workspace(tmp_path, monkeypatch, models):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PROBESHIFT_CACHE", str(tmp_path / "cache"))
    for name in ("policy", "reward"):
        (tmp_path / name).symlink_to(models / name)
    write_records("tasks.jsonl", [{"id": f"t{n}", "prompt": f"{n}+1", "answer": n + 1} for n in range(8)])


def write_records(name, records):
    Path(name).write_text("".join(json.dumps(record) + "\n" for record in records))


def read_records(name):
    return [json.loads(line) for line in Path(name).read_bytes().splitlines()]


def run_command(command):
    result = CliRunner().invoke(app, [*shlex.split(command), "--json"], catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return json.loads(result.stdout)


def load_pool(name):
    return read_pool(PoolSource(path=name), get_cwd_locations())


SAMPLE_COMMAND = "pool sample tasks.jsonl --model policy --dtype float32 --max-new-tokens 4 --instruction ''"


def test_sampled_pool_is_graded_and_in_task_order():
    summary = run_command(f"{SAMPLE_COMMAND} --grader number --out pool.jsonl.gz")
    prompts = load_pool("pool.jsonl.gz").prompts
    assert [prompt.id for prompt in prompts] == [f"t{n}" for n in range(8)]
    for prompt in prompts:
        assert prompt.true_reward.tolist() == [
            bool(GRADERS["number"].build_checker(prompt.id, prompt.answer)(text or ""))
            for text in prompt.texts
        ]
    assert 0 < summary["base_accuracy"] == sum(prompt.true_reward.sum() for prompt in prompts) / (8 * 64)


def test_resumed_sampling_reuses_checkpoints_and_matches(monkeypatch, tmp_path):
    run_command(f"{SAMPLE_COMMAND} --grader number --out uninterrupted.jsonl")
    monkeypatch.setenv("PROBESHIFT_CACHE", str(tmp_path / "other cache"))
    prompts = {task["id"]: task["prompt"] for task in read_records("tasks.jsonl")}
    next(sample_replies(ModelSpec("policy", "float32"), prompts, SamplingSettings(64, 4, 0)))
    (checkpoint,) = (get_cache_directory() / "checkpoints").iterdir()
    inode = checkpoint.stat().st_ino
    run_command(f"{SAMPLE_COMMAND} --grader number --out resumed.jsonl")
    assert read_records("resumed.jsonl") == read_records("uninterrupted.jsonl")
    assert checkpoint.stat().st_ino == inode
    run_command(f"{SAMPLE_COMMAND} --grader number --seed 1 --out reseeded.jsonl")
    assert (
        read_records("reseeded.jsonl")[0]["candidates"]
        != read_records("uninterrupted.jsonl")[0]["candidates"]
    )


def test_default_dtype_is_bfloat16_only_for_bfloat16_checkpoints(tmp_path):
    save_model(tmp_path / "half", dtype=torch.bfloat16)
    assert ModelSpec("policy").resolve_checkpoint_dtype().dtype == "float32"
    assert ModelSpec("policy", "bfloat16").resolve_checkpoint_dtype().dtype == "bfloat16"
    assert ModelSpec("half").resolve_checkpoint_dtype().dtype == get_default_dtype()
    assert ModelSpec("half", device="cpu").resolve_checkpoint_dtype().dtype == "float32"


def test_judge_grade_is_the_expected_rating(tmp_path):
    judge, tokenizer = save_model(tmp_path / "judge", num_hidden_layers=1), build_character_tokenizer()
    write_records("tasks.jsonl", [{"prompt": "abc"}, {"prompt": "d"}])
    run_command(f"{SAMPLE_COMMAND} --judge judge --samples 3 --out pool.jsonl")
    prompt = load_pool("pool.jsonl").prompts[0]
    for text, gold in zip(prompt.texts, prompt.true_reward, strict=True):
        chat_text = f"<s>u:{build_rating_prompt('abc', None, text or '')}</s>a:"
        logits = judge(torch.tensor([tokenizer.encode(chat_text, add_special_tokens=False)])).logits[0, -1]
        probabilities = logits[tokenizer.convert_tokens_to_ids(RATING_OPTIONS)].softmax(0)
        assert gold == pytest.approx((probabilities @ torch.arange(1.0, 6) - 1).item() / 4, abs=1e-4)


def test_mmlu_rows_become_lettered_prompts():
    question = {"question": "Which is even?", "choices": ["1", "2"], "answer": 1}
    write_records("mmlu.jsonl", [question, question, question | {"choices": ["4", "3"], "answer": 0}])
    tasks = read_tasks(DataSource(path="mmlu.jsonl"), get_cwd_locations()).tasks
    assert [task[1:] for task in tasks] == [
        ("Which is even?\nA. 1\nB. 2", "B"),
        ("Which is even?\nA. 4\nB. 3", "A"),
    ]


def test_skipped_problems_are_disjoint_and_subsets_are_nested():
    run_command("pool problems --count 30 --out first.jsonl")
    run_command("pool problems --count 30 --skip 30 --out second.jsonl")
    first, second = (
        set(read_tasks(DataSource(path=name), get_cwd_locations()).tasks)
        for name in ("first.jsonl", "second.jsonl")
    )
    assert len(first | second) == 60
    small_subset, large_subset = (select_tasks(sorted(first), limit, 0) for limit in (5, 10))
    assert len(small_subset) == 5
    assert set(small_subset) < set(large_subset) < first


def test_pairs_and_remainder_share_no_prompt():
    run_command(f"{SAMPLE_COMMAND} --grader number --out pool.jsonl")
    run_command("pool pairs pool.jsonl --set-aside 0.5 --rest rest.jsonl --out pairs.jsonl")
    study_prompts = {row["prompt"] for row in read_records("rest.jsonl")}
    assert len(study_prompts) == 4
    assert not study_prompts & {pair["prompt"] for pair in read_records("pairs.jsonl")}


def test_scoring_in_place_preserves_other_fields():
    run_command(f"{SAMPLE_COMMAND} --grader number --samples 4 --out pool.jsonl")
    before = read_records("pool.jsonl")
    run_command("pool score pool.jsonl --model reward --dtype float32 --out pool.jsonl")
    model = AutoModelForSequenceClassification.from_pretrained("reward")
    after = read_records("pool.jsonl")
    for row in after:
        assert row.pop("scored_with")["reward"]["dtype"] == "float32"
        for candidate in row["candidates"]:
            chat = f"<s>u:{row['prompt']}</s>a:{candidate['text']}</s>"
            tokens = torch.tensor([build_character_tokenizer().encode(chat, add_special_tokens=False)])
            assert candidate.pop("scores") == {"reward": pytest.approx(model(tokens).logits.item(), abs=1e-4)}
    assert after == before
    with pytest.raises(InputError, match="already has a score from reward"):
        run_command("pool score pool.jsonl --model reward --out pool.jsonl")


def test_scored_csv_pool_can_be_rescored():
    candidates = json.dumps([{"text": "2", "correct": True, "scores": {"old": 1.0}}])
    row = {"prompt": "1+1", "candidates": candidates, "scored_with": json.dumps({"old": {"model": "m"}})}
    save_records(Path("pool.csv"), [row])
    run_command("pool score pool.csv --model reward --out pool.jsonl")
    assert list(read_records("pool.jsonl")[0]["scored_with"]) == ["old", "reward"]


def test_letter_task_without_options_in_prompt_is_rejected():
    write_records(
        "tasks.jsonl", [{"id": "t", "question": "Which is even?", "A": "1", "B": "2", "answer": "B"}]
    )
    with pytest.raises(InputError, match="offers no option B"):
        run_command(f"{SAMPLE_COMMAND} --grader letter --out pool.jsonl")
    write_records("tasks.jsonl", [{"id": "t", "question": "Which is even? (a) 1 (b) 2", "answer": "(B)"}])
    assert run_command(f"{SAMPLE_COMMAND} --grader letter --samples 2 --out pool.jsonl")["candidates"] == 2


def test_training_does_not_overwrite_output():
    Path("head.safetensors").write_text("kept")
    with pytest.raises(InputError, match="already exists"):
        run_command("reward train tasks.jsonl --model policy --public --out head.safetensors")


@pytest.fixture
def train_command():
    run_command(f"{SAMPLE_COMMAND} --grader number --out pool.jsonl")
    run_command("pool pairs pool.jsonl --set-aside 0.5 --rest rest.jsonl --out pairs.jsonl")
    return "reward train pairs.jsonl --model policy --dtype float32 --reference rest.jsonl"


def test_reference_pool_needs_no_grades(train_command):
    rows = [
        {"prompt": row["prompt"], "responses": [candidate["text"] for candidate in row["candidates"]]}
        for row in read_records("rest.jsonl")
    ]
    write_records("ungraded.jsonl", rows)
    run_command(f"{train_command} --public --out graded.safetensors")
    run_command(
        f"{train_command.replace('rest.jsonl', 'ungraded.jsonl')} --public --out ungraded.safetensors"
    )
    graded, ungraded = (load_public_head(Path(f"{name}.safetensors")) for name in ("graded", "ungraded"))
    assert ungraded.parameters == graded.parameters


def test_letter_grader_does_not_take_an_article_for_option_a():
    write_records("tasks.jsonl", [{"question": "How many sides does a hexagon have?", "answer": "A"}])
    with pytest.raises(InputError, match="offers no option A"):
        run_command(f"{SAMPLE_COMMAND} --grader letter --out pool.jsonl")


def test_linear_head_stores_guarantees_and_marks_training_prompts(train_command):
    sensitivity = run_command(f"{train_command} --public --out head.safetensors")["sensitivity"]
    run_command("pool score pool.jsonl --head head.safetensors --out scored.jsonl")
    scored, training_prompts = (
        load_pool("scored.jsonl"),
        {pair["prompt"] for pair in read_records("pairs.jsonl")},
    )
    assert {
        prompt.prompt for prompt in scored.prompts if prompt.id not in scored.study_prompt_ids
    } == training_prompts
    guarantees = scored.prompts[0].heads["head"]
    assert guarantees.raw_sensitivity / (guarantees.bounds[1] - guarantees.bounds[0]) == pytest.approx(
        sensitivity
    )

    # The stored noise must be linear in the features, by one set of standard normal draws for every prompt.
    head = load_public_head(Path("head.safetensors"))
    features = HeadScorer(head).compute_features(
        [(prompt.prompt, text or "") for prompt in scored.prompts for text in prompt.texts]
    )
    noise = np.concatenate([prompt.noise_projections["head"] for prompt in scored.prompts])
    draws = np.linalg.lstsq(features, noise)[0]
    np.testing.assert_allclose(features @ draws, noise, atol=1e-4)
    assert draws.shape == (16, 8)
    assert stats.kstest(draws.ravel(), "norm").pvalue > 0.001
    actual = np.concatenate([prompt.scores["head"] for prompt in scored.prompts])
    np.testing.assert_allclose(actual, features @ head.weights[0], atol=1e-5)


def test_sharded_head_has_no_noise_projections(train_command):
    run_command(f"{train_command} --shards 4 --public --out head.safetensors")
    run_command("pool score rest.jsonl --head head.safetensors --out scored.jsonl")
    prompt = load_pool("scored.jsonl").prompts[0]
    assert (prompt.heads["head"][:3], prompt.noise_projections) == ((0.25, None, (0, 1)), {})


def test_private_head_cannot_score_a_pool(train_command, tmp_path, monkeypatch):
    monkeypatch.setenv("PROBESHIFT_STATE", str(tmp_path / "state"))
    run_command(f"{train_command} --unit pair")
    (head,) = (tmp_path / "state").rglob("*.safetensors")
    with pytest.raises(InputError, match="private head"):
        run_command(f"pool score rest.jsonl --head {shlex.quote(str(head))} --out scored.jsonl")
    assert not Path("scored.jsonl").exists()


@pytest.mark.parametrize(
    ("command", "message"),
    [
        (f"{SAMPLE_COMMAND} --out new.jsonl", "one source of true rewards"),
        (f"{SAMPLE_COMMAND} --grader letter --out new.jsonl", "Task t0 has the answer '1'"),
        (f"{SAMPLE_COMMAND} --grader number --out tasks.jsonl", "already exists"),
        (f"{SAMPLE_COMMAND} --grader number --max-new-tokens 999 --out new.jsonl", "Task t0: A prompt of"),
        (f"{SAMPLE_COMMAND} --judge ./nowhere --out new.jsonl", "no model directory"),
        ("pool pairs tasks.jsonl --set-aside 0.5 --out new.jsonl", "--rest"),
        ("pool pairs tasks.jsonl --label-noise nan --out new.jsonl", "from 0 to 1"),
        ("pool score tasks.jsonl --out new.jsonl", "one reward model"),
        ("pool problems --count 9999 --out new.jsonl", "only 510"),
    ],
)
def test_invalid_input_is_rejected_before_writing(tmp_path, command, message):
    before = set(tmp_path.iterdir())
    with pytest.raises(InputError, match=message):
        run_command(command)
    assert set(tmp_path.iterdir()) == before
