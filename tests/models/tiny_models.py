"""Tiny, randomly initialized models of real architectures, saved to local directories."""

import random

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors
from transformers import AutoConfig, AutoModel, PreTrainedTokenizerFast

SPECIAL_TOKENS = {"bos_token": "<s>", "eos_token": "</s>", "pad_token": "<pad>", "sep_token": "<sep>"}
MODEL_DIMENSIONS = {
    "hidden_size": 32,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "intermediate_size": 64,
}
ARCHITECTURE_SETTINGS = {
    "llama": {"num_key_value_heads": 2},
    "qwen2": {"num_key_value_heads": 2},
    "gemma2": {"num_key_value_heads": 2, "head_dim": 8, "sliding_window": 5, "attn_logit_softcapping": 1.0},
    "deberta-v2": {
        "relative_attention": True,
        "position_buckets": 32,
        "share_att_key": True,
        "pos_att_type": ["p2c", "c2p"],
        "pooler_hidden_size": 32,
    },
}


def build_byte_tokenizer(template=None, **special_tokens):
    """Build a tokenizer with one token per byte. `template` defines the special tokens it adds."""
    vocabulary = [*SPECIAL_TOKENS.values(), *sorted(pre_tokenizers.ByteLevel.alphabet())]
    tokenizer = Tokenizer(models.BPE({name: index for index, name in enumerate(vocabulary)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    if template:
        tokenizer.post_processor = processors.TemplateProcessing(
            single=template, pair=f"{template} $B <sep>", special_tokens=[("<s>", 0), ("<sep>", 3)]
        )
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, **{**SPECIAL_TOKENS, **special_tokens})


def save_tiny_model(
    directory, model_type, *, auto_class=AutoModel, tokenizer=None, dtype=torch.float32, **settings
):
    torch.manual_seed(0)
    token_settings = {"vocab_size": 264, "bos_token_id": 0, "eos_token_id": 1, "pad_token_id": 2}
    defaults = {
        "max_position_embeddings": 128,
        "initializer_range": 0.2,
        **MODEL_DIMENSIONS,
        **ARCHITECTURE_SETTINGS.get(model_type, {}),
    }
    model = auto_class.from_config(
        AutoConfig.for_model(model_type, **{**defaults, **token_settings, **settings})
    )
    for name, parameter in model.named_parameters():
        if name.endswith("bias"):
            torch.nn.init.normal_(parameter, std=0.1)
    model.to(dtype).save_pretrained(directory)
    if tokenizer is None:
        is_encoder = model_type in ("bert", "roberta", "deberta-v2")
        tokenizer = (
            build_byte_tokenizer("<s> $A <sep>", cls_token="<s>") if is_encoder else build_byte_tokenizer()
        )
    tokenizer.save_pretrained(directory)
    return directory


def generate_shared_prefix_texts(count, seed=0):
    """Generate `count` distinct texts of 1 to 70 letters, many with common prefixes."""
    rng, texts = random.Random(seed), {"a": None}
    while len(texts) < count:
        parent = rng.choice(list(texts))
        text = parent[: rng.randint(0, len(parent))] + "".join(rng.choices("abc", k=rng.randint(0, 30)))
        if 0 < len(text) <= 70:
            texts[text] = None
    return list(texts)
