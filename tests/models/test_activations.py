import gc
import weakref

import numpy as np
import pandas as pd
import pytest
import torch
from transformers import AutoModel, AutoTokenizer

import probeshift
from probeshift.data.locations import DataLocations
from probeshift.errors import InputError
from probeshift.models.activations import ActivationEncoder
from probeshift.models.config import ActivationSettings
from probeshift.models.pinning import pin_model, resolve_model_directory
from tests.models.tiny_models import build_byte_tokenizer, generate_shared_prefix_texts, save_tiny_model

SENTENCES = [
    "The",
    "The river burst its banks.",
    "The river burst its banks and flooded the lower meadow, as it had in each of the nine springs before.",
    "Zwölf Boxkämpfer jagen Viktor 🥊",
    "  spaces,\ttabs\nand lines ",
]


def build_encoder(model, root, **settings):
    locations = DataLocations(root)
    return ActivationEncoder(
        pin_model(str(model), locations), ActivationSettings(**settings), locations, use_cache=False
    )


@torch.inference_mode()
def compute_reference_states(directory, texts, layer, start=0, end=()):
    """Return transformers' unbatched hidden states, without the start and end tokens."""
    model = AutoModel.from_pretrained(directory, dtype=torch.float32, attn_implementation="eager")
    tokenizer = AutoTokenizer.from_pretrained(directory)
    states = []
    for text in texts:
        content = tokenizer.encode(text, add_special_tokens=False, split_special_tokens=True)
        output = model(torch.tensor([[start, *content, *end]]), output_hidden_states=True)
        states.append(output.hidden_states[layer][0, 1 : 1 + len(content)].numpy())
    return states


def assert_rows_close(actual, expected, tolerance=1e-4):
    assert actual.dtype == np.float32
    relative_errors = np.linalg.norm(actual - np.array(expected), axis=1) / np.linalg.norm(expected, axis=1)
    assert relative_errors.max() < tolerance


@pytest.mark.parametrize(
    "model_type", ["gpt2", "gpt_neox", "llama", "qwen2", "gemma2", "bloom", "bert", "deberta-v2"]
)
def test_batched_activations_match_reference_hidden_states(tmp_path, model_type):
    directory, texts = save_tiny_model(tmp_path, model_type), generate_shared_prefix_texts(24)
    states = compute_reference_states(directory, texts, layer=2, end=[3] if "bert" in model_type else [])
    assert_rows_close(
        build_encoder(directory, tmp_path).encode_texts(texts).values,
        [text_states.mean(0) for text_states in states],
    )
    assert_rows_close(
        build_encoder(directory, tmp_path, pooling="last").encode_texts(texts).values,
        [text_states[-1] for text_states in states],
    )


@pytest.mark.parametrize(
    ("name", "layer", "start"), [("EleutherAI/pythia-70m", 3, 0), ("openai-community/gpt2", 6, 50256)]
)
def test_real_models_match_reference_batched_and_unbatched(tmp_path, name, layer, start):
    encoder = build_encoder(name, tmp_path)
    batched = encoder.encode_texts(SENTENCES).values
    states = compute_reference_states(
        resolve_model_directory(encoder.pin, DataLocations(tmp_path)), SENTENCES, layer, start
    )
    assert_rows_close(batched, [rows.mean(0) for rows in states])
    assert_rows_close(
        np.concatenate([encoder.encode_texts([text]).values for text in SENTENCES]), batched, 1e-5
    )


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_activations_are_bitwise_independent_of_batch_composition(tmp_path, dtype):
    encoder, texts = (
        build_encoder(save_tiny_model(tmp_path, "gpt_neox"), tmp_path, dtype=dtype),
        generate_shared_prefix_texts(150),
    )
    batched = encoder.encode_texts(texts).values
    np.testing.assert_array_equal(encoder.encode_texts(texts[::-3]).values, batched[::-3])
    np.testing.assert_array_equal(encoder.encode_texts(texts[7:8]).values, batched[7:8])


def test_pythia_late_blocks_are_accurate_in_bfloat16():
    texts = [
        f"The {number} letters were sent on a {day}." for number in range(8) for day in ("Monday", "whim")
    ]
    exact, rounded = (
        probeshift.activations("EleutherAI/pythia-70m", texts, depth=0.75, dtype=dtype)
        for dtype in ("float32", "bfloat16")
    )
    assert 0 < np.sqrt(np.mean(((exact - rounded) / exact.std(0)) ** 2)) < 0.1


@pytest.mark.parametrize("model_type", ["llama", "gemma2"])
def test_last_block_output_precedes_final_norm(tmp_path, model_type):
    directory = save_tiny_model(tmp_path, model_type)
    [actual] = build_encoder(directory, tmp_path, depth=1, pooling="last").encode_texts(["abc"]).values
    [normalized] = compute_reference_states(directory, ["abc"], layer=-1)
    assert not np.allclose(actual, normalized[-1], atol=0.05)
    final_norm = AutoModel.from_pretrained(directory).norm
    np.testing.assert_allclose(final_norm(torch.tensor(actual)).detach(), normalized[-1], atol=1e-4)


def test_float16_checkpoint_runs_in_requested_dtype(tmp_path):
    directory = save_tiny_model(tmp_path, "gpt_neox", dtype=torch.float16)
    expected = [states.mean(0) for states in compute_reference_states(directory, SENTENCES, layer=2)]
    assert_rows_close(build_encoder(directory, tmp_path).encode_texts(SENTENCES).values, expected, 1e-5)
    rounded = build_encoder(directory, tmp_path, dtype="bfloat16").encode_texts(SENTENCES).values
    assert_rows_close(rounded, expected, 0.05)
    assert not np.allclose(rounded, expected, atol=1e-4)


@pytest.mark.parametrize(
    ("options", "start"),
    [({"template": "<s> $A"}, 0), ({"bos_token": None}, 1), ({"pad_token": None, "padding_side": "left"}, 0)],
    ids=["automatic BOS", "no BOS", "left padding"],
)
def test_input_has_exactly_one_start_token(tmp_path, options, start):
    directory = save_tiny_model(tmp_path, "gpt2", tokenizer=build_byte_tokenizer(**options))
    texts = [*SENTENCES, "<s> spelled out </s><pad>"]
    expected = [states.mean(0) for states in compute_reference_states(directory, texts, layer=2, start=start)]
    assert_rows_close(build_encoder(directory, tmp_path).encode_texts(texts).values, expected)


def test_texts_are_truncated_at_max_tokens_or_context_length(tmp_path):
    directory = save_tiny_model(tmp_path, "gpt2")
    values, truncated = build_encoder(directory, tmp_path, max_tokens=4).encode_texts(
        ["abcd", "abcde", "abcd"]
    )
    assert truncated.tolist() == [False, True, False]
    np.testing.assert_array_equal(values[0], values[1])
    assert build_encoder(directory, tmp_path).encode_texts(["a" * 127, "a" * 128]).truncated.tolist() == [
        False,
        True,
    ]


@pytest.mark.parametrize("model_type", ["gpt_neox", "gpt2", "bert"])
def test_deleting_encoder_frees_weights_without_garbage_collection(tmp_path, model_type):
    encoder = build_encoder(save_tiny_model(tmp_path, model_type), tmp_path, dtype="bfloat16")
    gc.disable()  # the collector may not run before the next model is loaded
    try:
        encoder.encode_texts(["abc"])
        weights = [weakref.ref(weight) for weight in encoder._extractor._model.parameters()]
        del encoder
        assert weights and not any(weight() is not None for weight in weights)
    finally:
        gc.enable()


def test_non_finite_activations_raise(tmp_path):
    model = AutoModel.from_pretrained(save_tiny_model(tmp_path / "valid", "gpt2"))
    model.wte.weight.data.fill_(torch.inf)
    model.save_pretrained(tmp_path / "broken")
    build_byte_tokenizer().save_pretrained(tmp_path / "broken")
    with pytest.raises(InputError, match="not finite"):
        build_encoder(tmp_path / "broken", tmp_path).encode_texts(["abc"])


def test_activations_returns_one_row_per_text_and_validates_arguments(tmp_path):
    directory = save_tiny_model(tmp_path, "gpt2")
    rows = probeshift.activations(directory, iter(["b", "a", "b"]), depth=0.75)
    assert_rows_close(
        rows, [states.mean(0) for states in compute_reference_states(directory, "bab", layer=3)]
    )
    assert probeshift.activations(directory, []).shape == (0, 32)
    column = pd.Series(["c", "a"], index=[1, 0])
    assert (
        probeshift.activations(directory, column, depth=0.75, device=torch.device("cpu"))[1] == rows[1]
    ).all()
    with pytest.raises(InputError, match="`model` is a list"):
        probeshift.activations(["a"], ["a"])
    for texts, options, message in [
        (["ab", "abcde"], {"max_tokens": 4}, r"texts\[1\].*longer than 4"),
        ("abc", {}, "one string"),
        (pd.DataFrame({"text": ["a", "b"]}), {}, "is a DataFrame"),
        ({"text": ["a", "b"]}, {}, "is a dict"),
        ({"a", "b"}, {}, "is a set"),
        (None, {}, "is a NoneType"),
        (["a", float("nan")], {}, r"texts\[1\] is a float"),
        (["a", ""], {}, "no token"),
        (["a\ud800"], {}, "not valid Unicode"),
        (["a"], {"depth": 2}, "depth cannot be 2"),
        (["a"], {"dtype": "float16"}, "dtype cannot be"),
        (["new"], {"device": "cuda:99"}, "no device"),
    ]:
        with pytest.raises(InputError, match=message):
            probeshift.activations(directory, texts, **options)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "layer", "start", "end"),
    [
        ("cross-encoder/nli-MiniLM2-L6-H768", 3, 0, [2]),
        ("cross-encoder/nli-deberta-v3-xsmall", 6, 1, [2]),
        ("HuggingFaceTB/SmolLM2-135M-Instruct", 15, 1, []),
    ],
)
def test_other_real_architectures_match_reference(tmp_path, name, layer, start, end):
    encoder = build_encoder(name, tmp_path)
    states = compute_reference_states(
        resolve_model_directory(encoder.pin, DataLocations(tmp_path)), SENTENCES, layer, start, end
    )
    assert_rows_close(encoder.encode_texts(SENTENCES).values, [rows.mean(0) for rows in states])
