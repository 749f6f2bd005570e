"""Rewrites from a local model."""

from collections.abc import Callable, Mapping
from functools import cached_property

from probeshift.errors import InputError
from probeshift.models.generation import TextSampler
from probeshift.models.model_spec import ModelSpec
from probeshift.stats.seeds import derive_seed
from probeshift.synthesis.responses import load_sampler
from probeshift.synthesis.rewrite_journal import JournalEntry, RewriteDraft, RewriteJournal

_PROMPTS_PER_BATCH = 64


class LocalRewriter:
    """A `Rewriter` that samples from a local causal language model."""

    def __init__(self, model: ModelSpec, max_new_tokens: int) -> None:
        self.cache_key: list[str | int] = [*model.cache_key, max_new_tokens]
        self._model = model
        self._max_new_tokens = max_new_tokens

    @cached_property
    def _sampler(self) -> TextSampler:
        sampler = load_sampler(self._model)
        # Reject a `max_new_tokens` that leaves no context for any prompt.
        sampler.encode_prompt("Text", self._max_new_tokens)
        return sampler

    def generate_drafts(
        self, prompts: Mapping[str, str], journal: RewriteJournal, on_reply: Callable[[int], None]
    ) -> None:
        """Generate the drafts of `prompts` that `journal` lacks, in batches sorted by length."""
        # Batches are formed before the journal is read, so that resuming does not change rounding.
        requests = sorted(prompts, key=lambda request: len(prompts[request]))
        for start in range(0, len(requests), _PROMPTS_PER_BATCH):
            batch = requests[start : start + _PROMPTS_PER_BATCH]
            if any(request not in journal.drafts for request in batch):
                journal.append_entries(
                    *self._generate_entries({request: prompts[request] for request in batch})
                )
            on_reply(start + len(batch))

    def _generate_entries(self, prompts: Mapping[str, str]) -> list[JournalEntry]:
        sampler = self._sampler
        drafts = dict.fromkeys(prompts, RewriteDraft(flaw="cut off"))
        valid_requests = [
            request for request, prompt in prompts.items() if self._fits_context(sampler, prompt)
        ]
        reply_lists = sampler.generate_replies(
            [prompts[request] for request in valid_requests],
            seeds=[derive_seed(request) for request in valid_requests],
            max_new_tokens=self._max_new_tokens,
        )
        for request, [reply] in zip(valid_requests, reply_lists, strict=True):
            drafts[request] = RewriteDraft(text=reply.text, flaw=None if reply.is_finished else "cut off")
        return [JournalEntry(request=request, draft=draft) for request, draft in drafts.items()]

    def _fits_context(self, sampler: TextSampler, prompt: str) -> bool:
        """Return whether `prompt` fits. An oversized prompt is skipped instead of failing every resume."""
        try:
            sampler.encode_prompt(prompt, self._max_new_tokens)
        except InputError:
            return False
        return True
