from collections import Counter
from itertools import product

import numpy as np
import pytest
import torch
from scipy import stats
from transformers import AutoConfig, AutoModelForCausalLM

from probeshift.models.decoding import BatchDecoder, SoftmaxSampler, can_batch_prompts, sample_tokens

MODEL_DIMENSIONS = {
    "hidden_size": 16,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "intermediate_size": 16,
}
ARCHITECTURES = {
    "llama": {"num_key_value_heads": 2},
    "gpt2": {},
    "gpt_neox": {"rotary_pct": 0.5},
    "phi3": {"sliding_window": 64},
    "gemma2": {"num_key_value_heads": 2, "head_dim": 4, "sliding_window": 3, "attn_implementation": "eager"},
    "bloom": {},
    "mamba": {},
}


def build_tiny_model(model_type, vocabulary_size=11):
    torch.manual_seed(0)
    tokens = {"vocab_size": vocabulary_size, "pad_token_id": 0, "bos_token_id": 0, "eos_token_id": 0}
    config = AutoConfig.for_model(
        model_type, initializer_range=0.3, **MODEL_DIMENSIONS, **tokens, **ARCHITECTURES[model_type]
    )
    return AutoModelForCausalLM.from_config(config).eval().requires_grad_(False)


def compute_reference_logits(model, text):
    return model(torch.tensor([text]), use_cache=False).logits[0, -1]


@pytest.mark.parametrize("model_type", ARCHITECTURES)
def test_decoder_logits_match_reference_after_branching_and_reordering(model_type):
    model, rng = build_tiny_model(model_type), np.random.RandomState(0)
    texts = [[1, 2, 3, 4, 5], [6], [7, 8, 9]] if can_batch_prompts(model, [[1]], 5) else [[7, 8, 9]]
    decoder = BatchDecoder(model, texts, max_rows=6, max_new_tokens=5)
    for size in (6, 2, 5, 5, 1):
        parents, tokens = rng.randint(len(texts), size=size), rng.randint(11, size=size)
        decoder.append_tokens(parents, tokens)
        texts = [[*texts[parent], token] for parent, token in zip(parents, tokens, strict=True)]
        expected = torch.stack([compute_reference_logits(model, text) for text in texts])
        torch.testing.assert_close(decoder.logits, expected, atol=2e-4, rtol=1e-4)


def test_sampler_matches_full_softmax_without_top_k():
    torch.manual_seed(0)
    logits, point_count = torch.randn(2, 700) / 2, 20_000
    sampler, row = SoftmaxSampler(2, 700, logits.device), torch.ones(point_count, dtype=int)
    grid = (torch.arange(point_count) + 0.5) / point_count
    # A regular grid replaces each uniform in turn, so the frequencies have no sampling error.
    blocks = sampler.draw_tokens(logits, row, torch.stack([grid, grid], 1)) // 256
    frequencies = np.zeros(700)
    for block in blocks.unique():
        block_uniforms = grid[blocks == block].median().expand(point_count)
        tokens = sampler.draw_tokens(logits, row, torch.stack([block_uniforms, grid], 1))
        frequencies += (
            np.bincount(tokens, minlength=700) / point_count * (blocks == block).float().mean().item()
        )
    np.testing.assert_allclose(frequencies, logits[1].softmax(0), atol=2e-5)
    assert frequencies.min() > 0


def test_boundary_uniforms_never_select_zero_probability_token():
    logits = torch.full((1, 700), -torch.inf)
    logits[0, [300, 301, 600]] = 0
    uniforms = torch.tensor([[0, 0], [1 - 2**-24, 1 - 2**-24]])
    assert SoftmaxSampler(1, 700, logits.device).draw_tokens(
        logits, torch.zeros(2, dtype=int), uniforms
    ).tolist() == [
        600,
        300,
    ]


def test_reply_frequencies_match_exact_probabilities():
    model, prompts, samples_per_prompt = build_tiny_model("llama", vocabulary_size=3), [[1, 2, 2], [2]], 4000
    uniforms = np.random.default_rng(0).random((2 * samples_per_prompt, 3, 2), np.float32)
    samples = sample_tokens(model, prompts, np.repeat([0, 1], samples_per_prompt), uniforms, {0})
    possible_replies = {
        reply[: reply.index(0) + 1] if 0 in reply else reply for reply in product(range(3), repeat=3)
    }
    for prompt_index, prompt in enumerate(prompts):
        observed_counts = Counter(
            map(tuple, samples[prompt_index * samples_per_prompt : (prompt_index + 1) * samples_per_prompt])
        )
        probabilities = [
            np.prod(
                [
                    compute_reference_logits(model, [*prompt, *reply[:i]]).double().softmax(0)[reply[i]]
                    for i in range(len(reply))
                ]
            )
            for reply in possible_replies
        ]
        assert (
            stats.chisquare(
                [observed_counts[reply] for reply in possible_replies],
                np.array(probabilities) * samples_per_prompt,
            ).pvalue
            > 0.01
        )


def test_sample_is_independent_of_batch_composition():
    model, prompts = build_tiny_model("gpt2"), [[1, 2, 3], [4], [5, 6]]
    prompt_indices, uniforms = (
        np.repeat([0, 1, 2], 8),
        np.random.default_rng(1).random((24, 9, 2), np.float32),
    )
    unbatched = [
        sample_tokens(model, [prompts[prompt_index]], np.array([0]), uniforms[[sample]], {0, 1})[0]
        for sample, prompt_index in enumerate(prompt_indices)
    ]
    assert sample_tokens(model, prompts, prompt_indices, uniforms, {0, 1}) == unbatched
    assert len(set(map(len, unbatched))) > 3
