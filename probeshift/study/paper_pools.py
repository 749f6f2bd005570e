"""The paper preset's pools, with the commands that generate them.

The paper (arXiv 2608.26324) is followed by model family and in its samples per prompt. The exact checkpoints,
the judge and the number of prompts are our choice.
"""

from collections.abc import Iterator
from itertools import product

from probeshift.data.sources import PoolSource

_PROMPT_COUNT = 200
_SAMPLE_COUNT = 10_000

_POLICIES = {"phi3-mini": "microsoft/Phi-3-mini-4k-instruct", "gemma2-2b": "google/gemma-2-2b-it"}
_PORTS = {"phi3-mini": 8001, "gemma2-2b": 8002}
_GPU_FRACTION_PER_SERVER = 0.25  # The rest is for the judge or one reward model.
_TASKS = {
    "gsm8k": "hf:openai/gsm8k/main:test --grader number",
    "mmlu": "hf:cais/mmlu/all:test --grader letter",
    "math": "hf:HuggingFaceH4/MATH-500:test --grader math --max-new-tokens 1024",
    "alpaca-eval": "data/alpaca_eval.json --judge Qwen/Qwen2.5-7B-Instruct --max-new-tokens 1024",
}
# Its repository has a loading script, which `datasets` no longer runs.
_DOWNLOAD_ALPACA_EVAL_COMMAND = (
    "hf download tatsu-lab/alpaca_eval alpaca_eval.json --repo-type dataset --local-dir data"
)
# Open Assistant's Pythia reward model needs that project's training package, so its DeBERTa model is used.
# This command saves a copy as safetensors, since pickled weights are never loaded here.
_OASST_MODEL_ID = "OpenAssistant/reward-model-deberta-v3-large-v2"
_SAVE_OASST_COMMAND = (
    'python -c "import transformers as t; '
    f"[kind.from_pretrained('{_OASST_MODEL_ID}').save_pretrained('models/oasst') "
    'for kind in (t.AutoTokenizer, t.AutoModelForSequenceClassification)]"'
)
_REWARD_MODELS = {
    "oasst": "./models/oasst",
    "gemma": "weqweasdas/RM-Gemma-2B",
    "llama": "Ray2333/GRM-Llama3.2-3B-rewardmodel-ft",
    "armo": "RLHFlow/ArmoRM-Llama3-8B-v0.1",
}


def _format_sample_command(policy: str, task: str, path: str, prompt_count: int, sample_count: int) -> str:
    return (
        f"probeshift pool sample {_TASKS[task]} --model {_POLICIES[policy]} "
        f"--endpoint http://127.0.0.1:{_PORTS[policy]}/v1 --limit {prompt_count} --samples {sample_count} --out {path}"
    )


def _list_score_commands(path: str) -> list[str]:
    return [
        f"probeshift pool score {path} --name {name} --model {model} --out {path}"
        for name, model in _REWARD_MODELS.items()
    ]


def _iter_setup_commands() -> Iterator[str]:
    """Yield the commands that start the servers and then try every model and task table on one reply per prompt."""
    yield _DOWNLOAD_ALPACA_EVAL_COMMAND
    yield _SAVE_OASST_COMMAND
    for policy, port in _PORTS.items():
        yield (
            f"vllm serve {_POLICIES[policy]} --host 127.0.0.1 --port {port} "
            f"--gpu-memory-utilization {_GPU_FRACTION_PER_SERVER} &"
        )
        yield f"curl --fail --silent --retry 180 --retry-delay 10 --retry-connrefused http://127.0.0.1:{port}/health"
    for policy, task in product(_POLICIES, _TASKS):
        path = f"pools/trial/{task}-{policy}.jsonl"
        yield _format_sample_command(policy, task, path, _PROMPT_COUNT, 1)
    yield from _list_score_commands(path)


def build_paper_pool_sources() -> list[PoolSource]:
    """Return the pool sources. The first one's commands start with the setup and the trial for all of them."""
    pools: list[PoolSource] = []
    for policy, task in product(_POLICIES, _TASKS):
        path = f"pools/{task}-{policy}.jsonl.gz"
        commands = [
            *([] if pools else _iter_setup_commands()),
            _format_sample_command(policy, task, path, _PROMPT_COUNT, _SAMPLE_COUNT),
            *_list_score_commands(path),
        ]
        pools.append(PoolSource(path=path, reward_models=list(_REWARD_MODELS), made_by=commands))
    return pools
