"""Tiny random models with a character-level tokenizer."""

import json
import string

import torch
from safetensors.torch import save_file
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers, processors
from transformers import AutoModel, AutoModelForCausalLM, PreTrainedTokenizerFast

from tests.models.tiny_models import build_byte_tokenizer, save_tiny_model

SPECIAL_TOKENS = ["<pad>", "<s>", "</s>", "<unk>"]
CHAT_TEMPLATE = (
    "<s>{% for turn in messages %}{{ turn.role[0] }}:{{ turn.content }}</s>{% endfor %}"
    "{% if add_generation_prompt %}a:{% endif %}"
)


def build_character_tokenizer(template=CHAT_TEMPLATE, pairs=False):
    alphabet = [*SPECIAL_TOKENS, *string.digits, *"abcdu:+ \n"]
    backend = Tokenizer(models.WordLevel({token: index for index, token in enumerate(alphabet)}, "<unk>"))
    backend.pre_tokenizer = pre_tokenizers.Split(Regex("[\\s\\S]"), "isolated")
    backend.decoder = decoders.Fuse()
    backend.post_processor = processors.TemplateProcessing(
        single="<s> $A", pair="<s> $A </s> $B:1 </s>:1", special_tokens=[("<s>", 1), ("</s>", 2)]
    )
    options = dict(zip(["pad_token", "bos_token", "eos_token", "unk_token"], SPECIAL_TOKENS, strict=True))
    if pairs:
        options |= {
            "sep_token": "</s>",
            "model_input_names": ["input_ids", "token_type_ids", "attention_mask"],
        }
    return PreTrainedTokenizerFast(tokenizer_object=backend, chat_template=template, **options)


def save_model(directory, model_type="llama", auto_class=AutoModelForCausalLM, tokenizer=None, **settings):
    """Save a tiny model, and return it as unpatched transformers loads it, for use as a reference."""
    tokenizer = tokenizer or build_character_tokenizer()
    token_settings = {"vocab_size": len(tokenizer), "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
    dimensions = {"hidden_size": 16, "num_hidden_layers": 2, "max_position_embeddings": 400}
    save_tiny_model(
        directory,
        model_type,
        auto_class=auto_class,
        tokenizer=tokenizer,
        **token_settings | dimensions | settings,
    )
    return auto_class.from_pretrained(directory, attn_implementation="eager").requires_grad_(False)


def save_gated_reward_model(directory, **settings):
    """Save a tiny checkpoint in ArmoRM's layout, whose code cannot be imported. Return its backbone and head."""
    tokenizer = build_byte_tokenizer(
        chat_template="<s>{% for turn in messages %}<|start_header_id|>{{ turn.role }}<|end_header_id|>\n\n"
        "{{ turn.content }}<|eot_id|>{% endfor %}",
        extra_special_tokens=["<|start_header_id|>", "<|end_header_id|>", "<|eot_id|>"],
    )
    backbone = AutoModel.from_pretrained(save_tiny_model(directory, "llama", tokenizer=tokenizer, **settings))
    shapes = {
        "regression_layer.weight": (3, 32),
        "reward_transform_matrix": (3, 3),
        "gating.logit_scale": (1,),
        "gating.layers.0.weight": (8, 32),
        "gating.layers.0.bias": (8,),
        "gating.layers.1.weight": (3, 8),
        "gating.layers.1.bias": (3,),
    }
    head = {name: torch.randn(shape) for name, shape in shapes.items()}
    tensors = {f"model.{name}": tensor.clone() for name, tensor in backbone.state_dict().items()}
    (directory / "model.safetensors").unlink()
    save_file(tensors | head, directory / "model.safetensors")
    config = backbone.config.to_dict() | {
        "architectures": ["LlamaForRewardModelWithGating"],
        "auto_map": {"AutoModelForSequenceClassification": "modeling_custom.LlamaForRewardModelWithGating"},
        "num_objectives": 3,
        "gating_hidden_dim": 8,
        "gating_n_hidden": 1,
    }
    (directory / "config.json").write_text(json.dumps(config))
    (directory / "modeling_custom.py").write_text("raise ImportError('LLAMA_INPUTS_DOCSTRING')")
    return backbone, head
