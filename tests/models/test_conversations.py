import json
from datetime import datetime

import numpy as np
import pytest
import torch
from transformers import AutoModel, AutoTokenizer

import probeshift
from probeshift.data.locations import DataLocations
from probeshift.data.messages import Message, parse_conversation
from probeshift.errors import InputError
from probeshift.experiments.probe_stability.augmentation import augment_input
from probeshift.models.chat_templates import ChatTemplate
from probeshift.models.pinning import pin_model, resolve_model_directory
from tests.models.test_activations import SENTENCES, assert_rows_close, build_encoder
from tests.models.tiny_models import build_byte_tokenizer, save_tiny_model
from tests.studies import run_cli, run_git

TEMPLATE = "{% for turn in messages %}<s>{{ turn.role }}\n{{ turn.content | trim }}</s>\n{% endfor %}"
POOLINGS = ["mean", "last", "assistant_mean"]


def build_chat(*contents):
    return [
        {"role": ("user", "assistant")[index % 2], "content": text} for index, text in enumerate(contents)
    ]


CHATS = [
    build_chat("Is Paris in France?", "Yes, it is."),
    build_chat("Is Paris in France?", "assistant", "user", "Zwölf Boxkämpfer 🥊"),
    [{"role": "system", "content": "Be brief."}, *build_chat("Yes", "Yes", "And then?")],
]


def save_chat_model(directory, model_type="llama", template=TEMPLATE, **settings):
    tokenizer = build_byte_tokenizer(chat_template=template)
    return save_tiny_model(
        directory, model_type, tokenizer=tokenizer, max_position_embeddings=256, **settings
    )


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    return save_chat_model(tmp_path_factory.mktemp("chat"))


def list_assistant_positions(tokenizer, chat):
    """Locate each reply by token counts: it ends before the last end-of-turn token of the chat so far."""
    positions = []
    for index, message in enumerate(chat):
        if message["role"] == "assistant":
            tokens = tokenizer.apply_chat_template(chat[: index + 1], return_dict=False)
            end = len(tokens) - 1 - tokens[::-1].index(tokenizer.eos_token_id)
            positions += range(end - len(tokenizer.encode(message["content"], add_special_tokens=False)), end)
    return positions


@torch.inference_mode()
def assert_every_layer_matches_transformers(model, directory, chats):
    """Compare plain texts and `chats` in every layer and pooling, with the last layer before the final norm."""
    reference = AutoModel.from_pretrained(directory, dtype=torch.float32, attn_implementation="eager")
    for name in ("norm", "ln_f", "final_layer_norm"):
        if hasattr(reference, name):
            setattr(reference, name, torch.nn.Identity())
    tokenizer, layers = (
        AutoTokenizer.from_pretrained(directory),
        range(1, reference.config.num_hidden_layers + 1),
    )
    # From block 4, Pythia-70M amplifies float32 rounding: transformers' own eager and SDPA kernels differ by 9e-5.
    precise_layer_count = 3 if model == "EleutherAI/pythia-70m" else len(layers)
    for inputs, poolings in ((SENTENCES, POOLINGS[:2]), (chats, POOLINGS)):
        actual = probeshift.activations(model, inputs, layers=layers, pooling=poolings)
        for row, value in enumerate(inputs):
            if isinstance(value, str):
                tokens = [tokenizer.bos_token_id, *tokenizer.encode(value, add_special_tokens=False)]
                positions = [slice(1, None), [-1]]
            else:
                tokens = tokenizer.apply_chat_template(value, return_dict=False)
                positions = [slice(1, None), [-1], list_assistant_positions(tokenizer, value)]
            states = torch.cat(reference(torch.tensor([tokens]), output_hidden_states=True).hidden_states[1:])
            for column, indices in enumerate(positions):
                vectors, expected = actual[:, column, row], states[:, indices].mean(1).numpy()
                assert_rows_close(vectors[:precise_layer_count], expected[:precise_layer_count])
                assert_rows_close(vectors, expected, 5e-4)


@pytest.mark.parametrize("model_type", ["llama", "qwen3", "gemma3_text"])
def test_tiny_models_match_transformers(tmp_path, model_type):
    save_chat_model(tmp_path, model_type, num_key_value_heads=2, head_dim=8)
    assert_every_layer_matches_transformers(tmp_path, tmp_path, CHATS)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "chats"),
    [
        ("EleutherAI/pythia-70m", []),
        ("openai-community/gpt2", []),
        ("HuggingFaceTB/SmolLM2-135M-Instruct", CHATS),
    ],
)
def test_real_models_match_transformers(tmp_path, name, chats):
    locations = DataLocations(tmp_path)
    assert_every_layer_matches_transformers(
        name, resolve_model_directory(pin_model(name, locations), locations), chats
    )


def test_rendered_template_is_refused_even_if_it_is_cached_as_text(directory):
    rendered = AutoTokenizer.from_pretrained(directory).apply_chat_template(CHATS, tokenize=False)
    as_text = probeshift.activations(directory, rendered, special_tokens="text")
    with pytest.raises(InputError, match="contains <s>, a special token"):
        probeshift.activations(directory, rendered)
    parsed = probeshift.activations(directory, rendered, special_tokens="parse")
    np.testing.assert_array_equal(parsed, probeshift.activations(directory, CHATS))
    assert not np.allclose(parsed, as_text, atol=0.01)
    other_texts = ["a <pad> and <b>", "plain"]
    for mode in ("stop", "parse"):
        np.testing.assert_array_equal(
            probeshift.activations(directory, other_texts, special_tokens=mode),
            probeshift.activations(directory, other_texts, special_tokens="text"),
        )


@pytest.mark.parametrize(
    ("template", "texts", "pooling", "message"),
    [
        (None, CHATS, "mean", "no chat template"),
        (TEMPLATE, ["plain"], "assistant_mean", "needs conversations"),
        (TEMPLATE, [build_chat("Hi", " ")], "assistant_mean", "has no assistant text"),
        (TEMPLATE, CHATS[0], "mean", r"texts\[0\] is a dict"),
        (TEMPLATE, [[{"role": "user"}]], "mean", "without `content`"),
        ("{{ raise_exception('Roles must alternate') }}", CHATS, "mean", "Roles must alternate"),
        ("{% if %}", CHATS, "mean", "chat template of .* fails"),
    ],
)
def test_invalid_conversation_raises(tmp_path, template, texts, pooling, message):
    with pytest.raises(InputError, match=message):
        probeshift.activations(save_chat_model(tmp_path, template=template), texts, pooling=pooling)


def test_truncation_that_removes_every_reply_is_never_pooled(directory):
    chats, settings = [parse_conversation(CHATS[0])], {"pooling": "assistant_mean", "max_tokens": 10}
    assert build_encoder(directory, directory.parent, **settings).encode_texts(chats).truncated.all()
    with pytest.raises(InputError, match="without assistant text"):
        build_encoder(directory, directory.parent, too_long="truncate", **settings).encode_texts(chats)


def test_template_sees_a_fixed_date():
    date_format = "%d %b %Y, %A %-m %B %H:%M"
    template = (
        "{%- if strftime_now is defined %}{%- set today = strftime_now('" + date_format + "') %}{%- endif %}"
        "{{ today }}|{{ messages[0].content }}"
    )
    rendered = ChatTemplate("model", build_byte_tokenizer(chat_template=template)).render(
        [Message("user", "%d")]
    )
    assert rendered == f"{datetime(2024, 7, 26):%d %b %Y, %A 7 %B %H:%M}|%d"


def test_augmentation_keeps_roles_system_messages_and_special_tokens():
    original = parse_conversation(CHATS[2])
    edited = augment_input(original, "case", 0, "stop")
    assert [message.role for message in edited] == [message.role for message in original]
    assert [first == second for first, second in zip(original, edited, strict=True)] == [
        True,
        False,
        False,
        False,
    ]
    for seed in range(5):
        assert (
            augment_input("<|im_start|>user ab <|im_end|>", "typos", seed, "parse")
            == "<|im_start|>user ba <|im_end|>"
        )


def test_study_reads_conversations_and_is_refused_without_a_template(tmp_path, directory):
    rng = np.random.RandomState(0)
    rows = [
        {
            "messages": build_chat(f"Question {index}", " ".join(rng.choice(words, 6))),
            "label": label,
            "shift": "none" if index < 60 else "domain:other",
        }
        for index in range(100)
        for label, words in [("yes", ["aa", "ab", "ba"]), ("no", ["xx", "xy", "yx"])]
    ]
    run_git(tmp_path, "init", "--quiet")
    (tmp_path / "chats.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    settings = [
        "benchmark.activations.pooling=assistant_mean",
        "benchmark.seeds=1",
        'benchmark.estimators=["mass_mean"]',
    ]
    options = [f"--set={setting}" for setting in settings]
    cells = run_cli(tmp_path, "explore", "chats.jsonl", "--model", str(directory), *options, "--json").json[
        "cells"
    ]
    assert [cell["id_accuracy"] > 0.9 for cell in cells] == [True]
    for name, model, exit_code in [
        ("chat", directory, 0),
        ("base", save_chat_model(tmp_path / "base", template=None), 2),
    ]:
        run_cli(
            tmp_path, "new", name, "--only=benchmark", "--concepts=chats.jsonl", f"--model={model}", *options
        )
        outcome = run_cli(tmp_path, "freeze", name, expected_exit_code=exit_code)
    assert "no chat template" in outcome.stderr
