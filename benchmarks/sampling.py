"""`pool sample` and `pool score` against plain batched transformers loops, at equal precision."""

import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import torch
from scipy import stats
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, AutoTokenizer

from benchmarks.timing import SpeedComparison, measure_interleaved, measure_time
from probeshift.data.locations import DataLocations
from probeshift.data.pools import read_pool
from probeshift.data.sources import PoolSource
from probeshift.models.devices import get_fastest_dtype
from probeshift.models.generation import TextSampler
from probeshift.models.pinning import pin_model
from probeshift.models.reward_models import RewardModel
from probeshift.synthesis.graders import GRADERS
from probeshift.synthesis.word_problems import generate_word_problems

POLICY = "HuggingFaceTB/SmolLM2-135M-Instruct"
DECODER = "EleutherAI/pythia-70m"
ENCODER = "cross-encoder/nli-MiniLM2-L6-H768"
LOCATIONS = DataLocations(Path.cwd())


def run_benchmark(large: bool) -> list[SpeedComparison]:
    """Compare sampling and scoring with their baselines; `large` uses more prompts and tokens."""
    pool = read_pool(PoolSource(path="builtin:arithmetic"), LOCATIONS)
    pairs = [(prompt.prompt, text) for prompt in pool.prompts[: 32 if large else 4] for text in prompt.texts]
    comparisons = [compare_sampling(prompts=4, new_tokens=256) if large else compare_sampling(2, 64)]
    with tempfile.TemporaryDirectory() as model_directory:
        # An untrained score layer costs the same as a trained one.
        torch.manual_seed(0)
        AutoModelForSequenceClassification.from_pretrained(
            DECODER, num_labels=1, pad_token_id=1, dtype=torch.float32
        ).save_pretrained(model_directory)
        AutoTokenizer.from_pretrained(DECODER, pad_token="<|padding|>").save_pretrained(model_directory)
        for dtype in dict.fromkeys(["float32", get_fastest_dtype("cpu")]):
            comparisons.append(compare_scoring("Pythia-70M", model_directory, None, dtype, pairs))
            comparisons.append(compare_scoring("MiniLM2", ENCODER, "entailment", dtype, pairs))
    return comparisons


def compare_sampling(prompts: int, new_tokens: int, count: int = 64) -> SpeedComparison:
    """Compare `TextSampler` with transformers, sampling `count` replies per prompt."""
    dtype = get_fastest_dtype("cpu")
    texts = [
        f"{task['prompt']}\n\n{GRADERS['number'].instruction}"
        for task in generate_word_problems(prompts, seed=1)
    ]
    tokenizer = AutoTokenizer.from_pretrained(POLICY)
    model = AutoModelForCausalLM.from_pretrained(POLICY, dtype=getattr(torch, dtype))
    sampler = TextSampler(pin_model(POLICY, LOCATIONS), LOCATIONS, dtype=dtype, device="cpu")

    def sample_with_baseline() -> list[str]:
        torch.manual_seed(0)
        replies = []
        for text in texts:
            messages = [{"role": "user", "content": text}]
            inputs = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
            tokens = model.generate(
                **inputs, do_sample=True, top_k=0, num_return_sequences=count, max_new_tokens=new_tokens
            )
            replies += tokenizer.batch_decode(
                tokens[:, inputs["input_ids"].shape[1] :], skip_special_tokens=True
            )
        return replies

    baseline_seconds, baseline_replies = measure_time(sample_with_baseline)
    seconds, reply_groups = measure_time(
        lambda: sampler.generate_replies(texts, count, seeds=range(prompts), max_new_tokens=new_tokens)
    )
    lengths = (
        [len(text.strip()) for text in baseline_replies],
        [len(reply.text) for group in reply_groups for reply in group],
    )
    p_value = stats.ks_2samp(*lengths).pvalue
    assert p_value > 0.001, "the replies' lengths are distributed differently"
    return SpeedComparison(
        f"Sampling {prompts} x {count} replies of up to {new_tokens} tokens, {dtype}, against generate",
        baseline_seconds,
        seconds,
        notes=f"mean lengths {np.mean(lengths[0]):.0f}, {np.mean(lengths[1]):.0f} (KS p = {p_value:.2f})",
    )


def compare_scoring(
    name: str, spec: str, label: str | None, dtype: str, pairs: list[tuple[str, str]]
) -> SpeedComparison:
    """Compare `RewardModel` with transformers on (prompt, reply) `pairs`."""
    tokenizer = AutoTokenizer.from_pretrained(spec)
    load_model = partial(AutoModelForSequenceClassification.from_pretrained, spec)
    model = load_model(dtype=getattr(torch, dtype))
    reward_model = RewardModel(pin_model(spec, LOCATIONS), LOCATIONS, dtype=dtype, device="cpu", label=label)

    @torch.inference_mode()
    def score_with_baseline(model) -> np.ndarray:
        batch_logits = []
        for start in range(0, len(pairs), 32):
            batch = pairs[start : start + 32]
            texts = (
                list(map(list, zip(*batch, strict=True)))
                if label
                else [["\n\n".join(pair) for pair in batch]]
            )
            batch_logits.append(model(**tokenizer(*texts, padding=True, return_tensors="pt")).logits.double())
        logits = torch.cat(batch_logits)
        return (logits.softmax(1)[:, model.config.label2id[label]].logit() if label else logits[:, 0]).numpy()

    (baseline_seconds, baseline_scores), (seconds, scores) = measure_interleaved(
        partial(score_with_baseline, model),
        lambda: [score.value for score in reward_model.score_replies(pairs)],
        rounds=2,
    )
    # The baseline is inaccurate in bfloat16, so both are compared with its float32 scores.
    float32_scores = (
        baseline_scores if dtype == "float32" else score_with_baseline(load_model(dtype=torch.float32))
    )
    correlation, baseline_correlation = np.corrcoef([float32_scores, scores, baseline_scores])[0, 1:]
    assert correlation > (0.999 if dtype == "float32" else 0.99), f"the correlation is only {correlation}"
    return SpeedComparison(
        f"Scoring {len(pairs)} replies, {name}, {dtype}, against padded batches of 32",
        baseline_seconds,
        seconds,
        notes=f"correlation with the loop in float32: "
        f"ProbeShift {correlation:.5f}, baseline {baseline_correlation:.5f}",
    )
