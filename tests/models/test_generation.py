import pytest
import torch

from probeshift.data.locations import DataLocations
from probeshift.errors import InputError
from probeshift.models.generation import TextSampler
from probeshift.models.model_spec import ModelSpec
from probeshift.models.pinning import pin_model
from probeshift.synthesis.judge import add_judge_scores
from tests.models.chat_models import build_character_tokenizer, save_model
from tests.models.tiny_models import build_byte_tokenizer


def load_sampler(directory):
    locations = DataLocations(directory.parent)
    return TextSampler(pin_model(str(directory), locations), locations, dtype="float32", device="cpu")


@pytest.fixture(scope="module")
def policy(tmp_path_factory):
    directory = tmp_path_factory.mktemp("policy")
    model = save_model(directory)
    # The checkpoint's generation config must not affect the distribution.
    model.generation_config.update(do_sample=True, top_k=1, temperature=0.1)
    model.generation_config.save_pretrained(directory)
    return model, load_sampler(directory)


def test_replies_depend_only_on_prompt_seed(policy):
    _, sampler = policy
    batched = sampler.generate_replies(["1+1", "12+345", "1+1"], 100, seeds=[7, 8, 9], max_new_tokens=12)
    assert sampler.generate_replies(["12+345"], 5, seeds=[8], max_new_tokens=12) == [batched[1][:5]]
    assert batched[0] != batched[2]
    assert len(set(batched[0])) > 80
    assert {reply.is_finished for reply in batched[0]} == {True, False}


def test_unseeded_calls_return_different_replies(policy):
    _, sampler = policy
    assert sampler.generate_replies(["1"], 8, max_new_tokens=8) != sampler.generate_replies(
        ["1"], 8, max_new_tokens=8
    )


def test_prompt_has_one_start_token_with_or_without_chat_template(policy, tmp_path):
    save_model(tmp_path, tokenizer=build_character_tokenizer(template=None))
    decode = build_character_tokenizer().decode
    assert decode(policy[1].encode_prompt("1+1", 4)) == "<s>u:1+1</s>a:"
    assert decode(load_sampler(tmp_path).encode_prompt("1+1", 4)) == "<s>1+1"


def test_prompt_over_context_length_is_rejected(policy):
    with pytest.raises(InputError, match="exceed the 400"):
        policy[1].generate_replies(["1" * 390], max_new_tokens=20)


@pytest.mark.parametrize("model_type", ["llama", "gemma2", "phi3", "gpt2", "mamba"])
def test_option_probabilities_match_reference(tmp_path, model_type):
    model, sampler = save_model(tmp_path, model_type), load_sampler(tmp_path)
    assert [len(replies) for replies in sampler.generate_replies(["1", "12"], 3, max_new_tokens=3)] == [3, 3]
    prompts, options = ["1", "abc abc abc"], ["1", "2", "5"]
    tokens = build_character_tokenizer().convert_tokens_to_ids(options)
    for prompt, actual in zip(prompts, sampler.compute_option_probabilities(prompts, options), strict=True):
        logits = model(torch.tensor([sampler.encode_prompt(prompt, 0)])).logits[0, -1]
        assert actual == pytest.approx(logits[tokens].softmax(0).tolist(), abs=1e-5)
    with pytest.raises(InputError, match="no single token"):
        sampler.compute_option_probabilities(prompts, ["10", "11"])


def test_non_finite_logits_raise(tmp_path):
    model = save_model(tmp_path)
    model.lm_head.weight[5] = torch.nan
    model.save_pretrained(tmp_path)
    with pytest.raises(InputError, match="not finite"):
        load_sampler(tmp_path).generate_replies(["1"], max_new_tokens=4)
    with pytest.raises(InputError, match="not finite"):
        load_sampler(tmp_path).compute_option_probabilities(["1"], ["1", "2"])


def test_options_with_almost_no_probability_are_refused(tmp_path):
    model = save_model(tmp_path, "phi")
    model.lm_head.bias[build_character_tokenizer().convert_tokens_to_ids("a")] = 25
    model.save_pretrained(tmp_path)
    with pytest.raises(
        InputError, match=r"starts its reply with 'a', and gives 1, 2 a probability of only \de-1\d"
    ):
        load_sampler(tmp_path).compute_option_probabilities(["1"], ["1", "2"])


@pytest.mark.parametrize(
    ("suffix", "expected"),
    [
        ("{% if enable_thinking is false %}<think></think>{% endif %}", "1<think></think>"),
        ("<think>", "1<think>\n</think>\n\n"),
    ],
)
def test_judge_prompt_closes_the_reasoning_block(tmp_path, suffix, expected):
    tokenizer = build_byte_tokenizer(chat_template="{{ messages[0].content }}" + suffix)
    save_model(tmp_path, tokenizer=tokenizer)
    assert tokenizer.decode(load_sampler(tmp_path).encode_prompt("1", 0, skips_reasoning=True)) == expected


def test_reply_keeps_reasoning_delimiters_that_are_special_tokens(tmp_path):
    tokenizer = build_byte_tokenizer(extra_special_tokens=["[THINK]", "[/THINK]"])
    save_model(tmp_path, tokenizer=tokenizer)
    decode_reply = load_sampler(tmp_path)._decode_reply
    assert decode_reply(tokenizer.encode("[THINK]3?[/THINK]4</s>")).text == "[THINK]3?[/THINK]4"
    assert decode_reply(tokenizer.encode("4<sep></s>")).text == "4"


def test_judge_grades_a_reply_without_its_reasoning(tmp_path):
    save_model(tmp_path)
    rows = [
        {
            "id": "1",
            "prompt": "2+2",
            "answer": None,
            "candidates": [{"text": text} for text in ("4", "<think>3</think>4", "3")],
        }
    ]
    [row] = add_judge_scores(rows, ModelSpec(str(tmp_path), device="cpu"))
    plain, with_reasoning, other = (candidate["gold"] for candidate in row["candidates"])
    assert plain == with_reasoning != other
