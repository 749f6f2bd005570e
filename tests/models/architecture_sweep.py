"""Comparisons of extraction, sampling and scoring with unpatched transformers, for any model type."""

import dataclasses

import numpy as np
import torch
import transformers
from transformers import (
    AutoConfig,
    AutoModel,
    AutoModelForCausalLM,
    AutoModelForSequenceClassification,
    AutoTokenizer,
)

from probeshift.data.locations import DataLocations
from probeshift.models.activations import ActivationEncoder
from probeshift.models.config import ActivationSettings
from probeshift.models.decoding import can_batch_prompts, create_decoder
from probeshift.models.generation import TextSampler
from probeshift.models.pinning import pin_model
from probeshift.models.reward_models import RewardModel
from tests.models.chat_models import build_character_tokenizer

_BLOCK_COUNT = 4
_MAX_PARAMETER_COUNT = 3_000_000
# Each is applied to the configs that have the key.
_TINY_SETTINGS = {
    **dict.fromkeys(
        ["hidden_size", "embedding_size", "pooler_hidden_size", "lru_width", "word_embed_proj_dim"], 32
    ),
    **dict.fromkeys(["intermediate_size", "ffn_dim", "hidden_dim", "ffn_hidden_size", "d_inner", "dff"], 32),
    **dict.fromkeys(
        ["moe_intermediate_size", "shared_expert_intermediate_size", "shared_intermediate_size"], 16
    ),
    **dict.fromkeys(["intermediate_size_mlp", "dense_intermediate_size", "attention_hidden_size"], 32),
    **dict.fromkeys(["num_experts", "num_local_experts", "n_routed_experts", "num_attention_heads"], 4),
    **dict.fromkeys(
        ["head_dim", "v_head_dim", "kv_lora_rank", "q_lora_rank", "qk_nope_head_dim", "qk_rope_head_dim"], 8
    ),
    **dict.fromkeys(
        ["linear_key_head_dim", "linear_value_head_dim", "global_head_dim", "hidden_size_per_layer_input"], 8
    ),
    **dict.fromkeys(
        ["num_key_value_heads", "num_experts_per_tok", "linear_num_key_heads", "linear_num_value_heads"], 2
    ),
    **dict.fromkeys(["n_group", "topk_group", "first_k_dense_replace"], 1),
    **dict.fromkeys(["vocab_size", "vocab_size_per_layer_input"], 24),
    **dict.fromkeys(["max_position_embeddings", "original_max_position_embeddings", "max_seq_len"], 64),
    **dict.fromkeys(["rotary_dim", "attention_window", "attention_window_size", "window_size"], 4),
    "num_hidden_layers": _BLOCK_COUNT,
    "initializer_range": 0.2,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
_VISION_SETTINGS = {
    **dict.fromkeys(["hidden_size", "intermediate_size", "image_size", "out_hidden_size"], 32),
    **dict.fromkeys(["num_hidden_layers", "depth"], _BLOCK_COUNT),
    **dict.fromkeys(["num_attention_heads", "num_heads"], 2),
    "patch_size": 8,
    "num_position_embeddings": 16,
}
_MAMBA_SETTINGS = {"mamba_n_heads": 4, "mamba_d_head": 16, "mamba_d_state": 4, "mamba_chunk_size": 8}
_SETTINGS_BY_TYPE = {
    "gpt_neo": {"attention_types": [[["global", "local"], 2]]},
    "mamba2": {"num_heads": 8, "n_groups": 1, "state_size": 4, "chunk_size": 8},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "bamba": _MAMBA_SETTINGS | {"attn_layer_indices": [1]},
    "falcon_h1": _MAMBA_SETTINGS | {"mamba_d_ssm": 64},
    "granitemoehybrid": _MAMBA_SETTINGS | {"layer_types": ["mamba", "attention"] * 2},
    "deepseek_v2": {"num_key_value_heads": 4},
    "deepseek_v3": {"num_key_value_heads": 4},
    "bart": {"decoder_layers": 2, "decoder_attention_heads": 4, "encoder_ffn_dim": 32, "decoder_ffn_dim": 32},
    "gemma3n_text": {"num_kv_shared_layers": 0, "laurel_rank": 4},
    "lfm2": {"full_attn_idxs": [1, 3]},
    "xlnet": {"d_head": 8, "max_position_embeddings": None},
}
# These report no embeddings before the first block's output.
_TYPES_WITHOUT_EMBEDDING_STATE = {"mamba", "falcon_mamba", "rwkv"}
TEXTS = ["abc", "abd", "a", "abc 12+34: ba", "dd1 12+34: bb", "abc 12+34: bad cab 5678"]
PAIRS = [("1+1", "2"), ("1+1", "22+a+b+c+d"), ("12+30", "42"), ("12+30", "4"), ("7", "1")]


def _select_settings(config, candidates):
    keys = {field.name for field in dataclasses.fields(config)}
    settings = {config.attribute_map.get(key, key): value for key, value in candidates.items()}
    return {key: value for key, value in settings.items() if key in keys}


def _build_text_settings(config):
    settings = _select_settings(config, _TINY_SETTINGS)
    if getattr(config, "sliding_window", None):
        settings["sliding_window"] = 5
    return settings | _SETTINGS_BY_TYPE.get(config.model_type, {})


def build_tiny_config(model_type, **settings):
    default = AutoConfig.for_model(model_type)
    if not hasattr(default, "text_config"):
        settings = _build_text_settings(default) | settings
        return AutoConfig.for_model(
            model_type, **{key: value for key, value in settings.items() if value is not None}
        )
    nested = {
        "text_config": {"model_type": default.text_config.model_type}
        | _build_text_settings(default.text_config)
    }
    if vision := getattr(default, "vision_config", None):
        nested["vision_config"] = {"model_type": vision.model_type} | _select_settings(
            vision, _VISION_SETTINGS
        )
    return AutoConfig.for_model(model_type, **nested | settings)


def save_architecture(directory, model_type, auto_class=AutoModel, **settings):
    """Save a tiny random model, and return it as unpatched transformers loads it."""
    config = build_tiny_config(model_type, **settings)
    with torch.device("meta"):
        assert auto_class.from_config(config).num_parameters() < _MAX_PARAMETER_COUNT
    torch.manual_seed(0)
    model = auto_class.from_config(config)
    for name, parameter in model.named_parameters():
        if name.endswith("bias") or not parameter.any():
            torch.nn.init.normal_(parameter, std=0.1)
    model.save_pretrained(directory)
    build_character_tokenizer().save_pretrained(directory)
    return auto_class.from_pretrained(directory, attn_implementation="eager", dtype=torch.float32)


def compute_relative_error(actual, expected):
    actual, expected = np.asarray(actual), np.asarray(expected)
    return (np.linalg.norm(actual - expected, axis=-1) / np.linalg.norm(expected, axis=-1)).max()


def _pin_directory(directory):
    locations = DataLocations(directory.parent)
    return pin_model(str(directory), locations), locations


def measure_extraction_error(directory, model_type, **settings):
    """Return the largest relative error over the texts, two poolings and every layer but the last."""
    reference = save_architecture(directory, model_type, **settings)
    pin, locations = _pin_directory(directory)
    activation_settings = ActivationSettings(layers=[1, 2, 3], pooling=["mean", "last"])
    grid = ActivationEncoder(pin, activation_settings, locations, use_cache=False).encode_grid(TEXTS)
    tokenizer, errors = AutoTokenizer.from_pretrained(directory), []
    for row, text in enumerate(TEXTS):
        tokens = torch.tensor([[1, *tokenizer.encode(text, add_special_tokens=False)]])
        with torch.inference_mode():
            hidden_states = reference(input_ids=tokens, output_hidden_states=True).hidden_states
        for (layer, pooling), rows in grid.items():
            states = hidden_states[layer - (model_type in _TYPES_WITHOUT_EMBEDDING_STATE)][0, 1:]
            errors.append(
                compute_relative_error(rows.values[row], states.mean(0) if pooling == "mean" else states[-1])
            )
    return np.max(errors)


def measure_sampling_error(directory, model_type, **settings):
    """Return the largest relative error of the logits while rows branch and are reordered, in two calls."""
    is_causal_lm = type(AutoConfig.for_model(model_type)) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    auto_class = AutoModelForCausalLM if is_causal_lm else transformers.AutoModelForImageTextToText
    reference = save_architecture(directory, model_type, auto_class, **settings)
    model = TextSampler(*_pin_directory(directory), dtype="float32", device="cpu")._model
    rng, errors = np.random.RandomState(0), []
    with torch.inference_mode():
        for prompts in ([[1, 5, 6, 7, 8, 9, 10], [1, 6], [1, 8, 9]], [[1, 4, 4]]):
            texts = prompts if can_batch_prompts(model, prompts, 3) else prompts[:1]
            decoder = create_decoder(model, texts, max_rows=4, max_new_tokens=3)
            for size in (4, 2, 3):
                parents, tokens = rng.randint(len(texts), size=size), rng.randint(4, 20, size=size)
                decoder.append_tokens(parents, tokens)
                texts = [[*texts[parent], token] for parent, token in zip(parents, tokens, strict=True)]
                expected = [
                    reference(input_ids=torch.tensor([text]), use_cache=False).logits[0, -1] for text in texts
                ]
                errors.append(compute_relative_error(decoder.logits, torch.stack(expected)))
    return np.max(errors)


def measure_classification_error(directory, model_type, **settings):
    """Return the relative error of the vector of rewards."""
    reference = save_architecture(
        directory, model_type, AutoModelForSequenceClassification, num_labels=1, **settings
    )
    scores = RewardModel(*_pin_directory(directory), dtype="float32", device="cpu").score_replies(PAIRS)
    texts = [f"<s>u:{prompt}</s>a:{reply}</s>" for prompt, reply in PAIRS]
    reference.config.use_cache, tokenizer = False, AutoTokenizer.from_pretrained(directory)
    with torch.inference_mode():
        sequences = tokenizer(texts, add_special_tokens=False)["input_ids"]
        expected = [reference(input_ids=torch.tensor([tokens]))[0].item() for tokens in sequences]
    return compute_relative_error([score.value for score in scores], expected)
