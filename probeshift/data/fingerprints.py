"""Short hashes that identify rows by content, whatever their file name, order, ids or labels.

Exposure records store them, so the encoding must not change.
"""

import hashlib
from base64 import urlsafe_b64encode
from collections.abc import Iterable

from probeshift.data.concept import Concept
from probeshift.data.groups import normalize_text
from probeshift.data.pool import PoolPrompt

_FINGERPRINT_BYTES = 6


def _hash_content(kind: bytes, content: str) -> str:
    encoded = normalize_text(content).encode(errors="surrogatepass")
    return urlsafe_b64encode(hashlib.sha256(kind + encoded).digest()[:_FINGERPRINT_BYTES]).decode()


def compute_concept_fingerprints(concept: Concept) -> frozenset[str]:
    """Return an 8-character fingerprint for each distinct text of `concept`."""
    return frozenset(_hash_content(b"concept ", row.text) for row in concept.rows)


def _compute_prompt_fingerprint(prompt: PoolPrompt) -> str:
    if content := prompt.prompt or "\n".join(sorted(filter(None, prompt.texts))):
        return _hash_content(b"prompt ", content)
    # With the minimum over reward models, most fingerprints persist when one is added or removed.
    rewards = sorted(prompt.true_reward.tolist())
    return min(
        (
            _hash_content(b"scores ", f"{rewards} {sorted(f'{score:.5g}' for score in scores)}")
            for scores in prompt.scores.values()
        ),
        default=_hash_content(b"id ", prompt.id),
    )


def compute_prompt_fingerprints(prompts: Iterable[PoolPrompt]) -> frozenset[str]:
    """Return a fingerprint of each prompt's text, or else of its candidates' texts, or else of their scores."""
    return frozenset(map(_compute_prompt_fingerprint, prompts))
