import pytest
import torch
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from probeshift.data.locations import DataLocations
from probeshift.errors import InputError
from probeshift.models.pinning import pin_model
from probeshift.models.reward_models import RewardModel
from tests.models.chat_models import build_character_tokenizer, save_gated_reward_model, save_model

PAIRS = [
    ("1+1", "2"),
    ("1+1", "22+a+b+c+d" * 3),
    ("12+30", "42"),
    ("1+1", "2"),
    ("12+30", "4"),
    ("7", ""),
]
SMALL_HEADS = {"head_dim": 8, "num_key_value_heads": 1}
CUSTOM_MODEL_CODE = """
from transformers import LlamaForSequenceClassification
from transformers.modeling_outputs import SequenceClassifierOutput

class Doubled(LlamaForSequenceClassification):
    def forward(self, input_ids, attention_mask):
        logits = super().forward(input_ids=input_ids, attention_mask=attention_mask).logits
        return SequenceClassifierOutput(logits=2 * logits[:, 0])
"""


def save_reward_model(directory, model_type, tokenizer=None, **settings):
    return save_model(
        directory, model_type, AutoModelForSequenceClassification, tokenizer, **{"num_labels": 1} | settings
    )


def score_pairs(directory, pairs=PAIRS, **options):
    locations = DataLocations(directory.parent)
    pin = pin_model(str(directory), locations)
    return RewardModel(pin, locations, device="cpu", **{"dtype": "float32"} | options).score_replies(pairs)


def compute_reference_scores(model, texts):
    encode = build_character_tokenizer().encode
    return [model(torch.tensor([encode(text, add_special_tokens=False)])).logits.item() for text in texts]


def format_chats():
    return [f"<s>u:{prompt}</s>a:{reply}</s>" for prompt, reply in PAIRS]


@pytest.mark.parametrize(
    ("model_type", "settings"),
    [
        ("llama", {"num_key_value_heads": 1}),
        ("llama", {"pad_token_id": 2}),
        ("llama", {"pad_token_id": None}),
        ("gpt2", {}),
        ("gpt_neox", {}),
        ("qwen2", {"num_key_value_heads": 1}),
        ("gemma", SMALL_HEADS),
        ("gemma2", SMALL_HEADS | {"pad_token_id": None}),
        ("mistral", SMALL_HEADS | {"sliding_window": 4}),
    ],
)
def test_chat_scores_match_unbatched_reference(tmp_path, model_type, settings):
    model = save_reward_model(tmp_path, model_type, **settings)
    assert [score.value for score in score_pairs(tmp_path)] == pytest.approx(
        compute_reference_scores(model, format_chats()), abs=1e-4
    )


def test_decoder_without_template_concatenates_prompt_and_reply(tmp_path):
    model = save_reward_model(tmp_path, "llama", build_character_tokenizer(template=None))
    expected = compute_reference_scores(model, [f"<s>{prompt}\n\n{reply}" for prompt, reply in PAIRS])
    assert [score.value for score in score_pairs(tmp_path)] == pytest.approx(expected, abs=1e-4)


def test_classifier_requires_label_and_returns_its_log_odds(tmp_path):
    tokenizer = build_character_tokenizer(template=None, pairs=True)
    model = save_reward_model(
        tmp_path, "bert", tokenizer, num_labels=3, id2label={0: "bad", 1: "good", 2: "odd"}
    )
    with pytest.raises(InputError, match="3 outputs: bad, good, odd"):
        score_pairs(tmp_path)
    logits = [model(**tokenizer([prompt], [reply], return_tensors="pt")).logits[0] for prompt, reply in PAIRS]
    expected = [row.softmax(0)[1].logit().item() for row in logits]
    assert [score.value for score in score_pairs(tmp_path, label="good")] == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("model_type", ["gpt2", "bert"])
def test_text_over_context_length_is_flagged(tmp_path, model_type):
    save_reward_model(
        tmp_path,
        model_type,
        build_character_tokenizer(template=None, pairs=model_type == "bert"),
        max_position_embeddings=20,
    )
    assert [score.truncated for score in score_pairs(tmp_path)] == [False, True, False, False, False, False]


def test_custom_code_requires_trust_remote_code(tmp_path):
    model = save_reward_model(tmp_path, "llama")
    model.config.auto_map = {"AutoModelForSequenceClassification": "custom.Doubled"}
    model.config.save_pretrained(tmp_path)
    (tmp_path / "custom.py").write_text(CUSTOM_MODEL_CODE)
    with pytest.raises(InputError, match="--trust-remote-code"):
        score_pairs(tmp_path)
    actual = [score.value / 2 for score in score_pairs(tmp_path, trust_remote_code=True)]
    assert actual == pytest.approx(compute_reference_scores(model, format_chats()), abs=1e-4)


def test_model_without_score_weights_is_rejected(tmp_path):
    save_model(tmp_path)
    with pytest.raises(InputError, match="lacks weights"):
        score_pairs(tmp_path)


def test_bfloat16_scores_have_no_ties(tmp_path):
    save_reward_model(tmp_path, "llama")
    actual = score_pairs(tmp_path, [("1+1", str(reply)) for reply in range(300)], dtype="bfloat16")
    assert len(set(actual)) == 300


@pytest.mark.parametrize("model_type", ["bert", "roberta"])
def test_truncated_pair_keeps_the_end_of_the_reply(tmp_path, model_type):
    tokenizer = build_character_tokenizer(template=None, pairs=True)
    save_reward_model(tmp_path, model_type, tokenizer, max_position_embeddings=20)
    first, other_end, other_start = score_pairs(
        tmp_path, [("1+1", f"{start}{'abcd' * 9}{end}") for start, end in ("02", "03", "12")]
    )
    assert first.truncated and first.value == pytest.approx(other_start.value) != other_end.value


def test_tuple_output_is_read_or_refused(tmp_path):
    model = save_reward_model(tmp_path, "llama")
    model.config.auto_map = {"AutoModelForSequenceClassification": "custom.Doubled"}
    model.config.save_pretrained(tmp_path)
    output = "SequenceClassifierOutput(logits=2 * logits[:, 0])"
    (tmp_path / "custom.py").write_text(CUSTOM_MODEL_CODE.replace(output, "(None, logits, input_ids)"))
    actual = [score.value for score in score_pairs(tmp_path, trust_remote_code=True)]
    assert actual == pytest.approx(compute_reference_scores(model, format_chats()), abs=1e-4)
    (tmp_path / "custom.py").write_text(CUSTOM_MODEL_CODE.replace(output, "(input_ids, logits)"))
    with pytest.raises(InputError, match="no `logits`"):
        score_pairs(tmp_path, trust_remote_code=True)


def test_armorm_is_scored_without_its_code(tmp_path):
    backbone, head = save_gated_reward_model(tmp_path)
    tokenizer, expected = AutoTokenizer.from_pretrained(tmp_path), []
    for prompt, reply in PAIRS:
        chat = [{"role": "user", "content": prompt}, {"role": "assistant", "content": reply}]
        tokens = tokenizer.apply_chat_template(chat, return_dict=False)
        states = backbone(torch.tensor([tokens])).last_hidden_state[0].detach()
        hidden = states[tokens.index(tokenizer.convert_tokens_to_ids("<|eot_id|>"))]
        hidden = (head["gating.layers.0.weight"] @ hidden + head["gating.layers.0.bias"]).clamp(min=0)
        weights = torch.softmax(
            (head["gating.layers.1.weight"] @ hidden + head["gating.layers.1.bias"]) / 10, 0
        )
        objectives = head["reward_transform_matrix"].T @ head["regression_layer.weight"] @ states[-1]
        expected.append(float(head["gating.logit_scale"] * weights @ objectives))
    assert [score.value for score in score_pairs(tmp_path)] == pytest.approx(expected, rel=1e-4)
