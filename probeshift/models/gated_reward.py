"""ArmoRM (arXiv 2406.12845) without its own code, which transformers 5 cannot import.

A linear head rates the reply on several objectives. An MLP on the prompt's last state weights them.
"""

from itertools import pairwise
from typing import Any

import torch
from torch import nn
from transformers import LlamaModel, LlamaPreTrainedModel

from probeshift.errors import InputError

GATED_REWARD_CLASS_NAME = "LlamaForRewardModelWithGating"
REPLY_HEADER = "<|eot_id|><|start_header_id|>assistant<|end_header_id|>\n\n"
"""Precedes a reply in Llama 3's chat template. The weights are computed from its first token."""


class GatedRewardModel(LlamaPreTrainedModel):
    """Its attribute names are the tensor names of the checkpoint."""

    def __init__(self, config: Any) -> None:
        super().__init__(config)
        objective_count = getattr(config, "num_objectives", 19)
        hidden_widths = [getattr(config, "gating_hidden_dim", 1024)] * getattr(config, "gating_n_hidden", 3)
        widths = [config.hidden_size, *hidden_widths, objective_count]
        self.model = LlamaModel(config)
        self.regression_layer = nn.Linear(config.hidden_size, objective_count, bias=False)
        self.reward_transform_matrix = nn.Parameter(torch.empty(objective_count, objective_count))
        self.gating: Any = nn.Module()
        self.gating.logit_scale = nn.Parameter(torch.empty(1))
        self.gating.layers = nn.ModuleList(nn.Linear(*shape) for shape in pairwise(widths))
        self.post_init()  # type: ignore[no-untyped-call]

    def score_states(self, prompt_states: torch.Tensor, reply_states: torch.Tensor) -> torch.Tensor:
        """Return the float32 rewards [rows] from the final states [rows, width] of prompts and of replies."""
        logits = prompt_states.float()
        for index, layer in enumerate(self.gating.layers):
            logits = nn.functional.linear(
                logits.relu() if index else logits, layer.weight.float(), layer.bias.float()
            )
        weights = (logits / getattr(self.config, "gating_temperature", 10)).softmax(
            1
        ) * self.gating.logit_scale
        ratings = reply_states.float() @ self.regression_layer.weight.float().T
        rewards: torch.Tensor = (ratings @ self.reward_transform_matrix.float() * weights).sum(1)
        return rewards


def find_prompt_end(tokens: list[int], header_tokens: list[int]) -> int:
    """Return the index at which the last `header_tokens` start in `tokens`, or raise `InputError`."""
    for index in reversed(range(len(tokens))):
        if tokens[index : index + len(header_tokens)] == header_tokens:
            return index
    raise InputError(
        "A reply fills the reward model's context, or its chat template is not Llama 3's.",
        "Sample shorter replies, or choose another reward model.",
    )
