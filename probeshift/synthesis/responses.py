"""Checkpointed sampling of replies."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial

from probeshift.errors import InputError
from probeshift.stats.seeds import derive_seed
lazy from probeshift.models.checkpoints import run_with_checkpoint
lazy from probeshift.models.generation import SAMPLING_BATCH_SIZE, SampledReply, TextSampler
lazy from probeshift.models.model_spec import ModelSpec


@dataclass(frozen=True)
class SamplingSettings:
    """Replies per task, token limit and seed. Pools store these fields in `sampled_with`."""

    count: int
    max_new_tokens: int
    seed: int


@dataclass(frozen=True)
class SampledPool:
    """The replies of a local model or an endpoint, before grading."""

    policy_provenance: dict[str, str]
    read_replies: Callable[[str], list[tuple[str, bool]]]
    """Returns (text, is_finished) for each reply of a task id."""
    skipped_tasks: dict[str, str] = field(default_factory=dict)
    """The endpoint's error message by task id, for the prompts that it rejected."""
    has_unknown_top_k: bool = False
    """Whether the endpoint accepts no top-k setting."""


def load_sampler(model: ModelSpec) -> TextSampler:
    """Create the text sampler for `model`."""
    return TextSampler(
        model.pin,
        model.locations,
        dtype=model.dtype,
        device=model.device,
        trust_remote_code=model.trust_remote_code,
    )


def sample_replies(
    policy: ModelSpec, prompts: Mapping[str, str], settings: SamplingSettings
) -> Iterator[tuple[str, list[SampledReply]]]:
    """Sample replies to each prompt, shortest prompt first.

    Batches are formed before checkpoints are read, so a resumed run uses identical batches.

    Args:
        policy: The model to sample from.
        prompts: The prompt text by task id.
        settings: Sample count, token limit and seed.

    Yields:
        (task id, replies) pairs.

    Raises:
        InputError: A prompt plus `max_new_tokens` exceeds the model's context.
    """
    sampler = load_sampler(policy)
    for task_id, prompt in prompts.items():
        try:
            sampler.encode_prompt(prompt, settings.max_new_tokens)
        except InputError as error:
            raise InputError(f"Task {task_id}: {error.message}", error.hint) from None

    def sample_batch(texts: list[str], seeds: list[int]) -> list[list[tuple[str, bool]]]:
        reply_lists = sampler.generate_replies(
            texts, settings.count, seeds=seeds, max_new_tokens=settings.max_new_tokens
        )
        return [[(reply.text, reply.is_finished) for reply in replies] for replies in reply_lists]

    task_ids = sorted(prompts, key=lambda task_id: (len(prompts[task_id]), task_id))
    tasks_per_batch = max(1, SAMPLING_BATCH_SIZE // settings.count)
    for batch_ids in (
        task_ids[start : start + tasks_per_batch] for start in range(0, len(task_ids), tasks_per_batch)
    ):
        texts = [prompts[task_id] for task_id in batch_ids]
        seeds = [derive_seed(settings.seed, "replies", task_id) for task_id in batch_ids]
        checkpoint_key = ["replies", policy.cache_key, texts, seeds, settings.count, settings.max_new_tokens]
        for task_id, replies in zip(
            batch_ids, run_with_checkpoint(checkpoint_key, partial(sample_batch, texts, seeds)), strict=True
        ):
            yield task_id, [SampledReply(*reply) for reply in replies]
