"""Pinning the alignment experiment's pools at freeze."""

from probeshift.data.locations import DataLocations
from probeshift.data.pins import PoolPin
from probeshift.data.pool import Pool
from probeshift.data.pools import compute_pool_digest, read_pool, split_prompts
from probeshift.data.sources import PoolSource
from probeshift.errors import InputError
from probeshift.experiments.private_best_of_n.plan_view import AlignmentDraft
from probeshift.experiments.protocol import PinnedInputs
from probeshift.experiments.source_pinning import make_source_portable, validate_distinct_names


def _read_existing_pool(source: PoolSource, locations: DataLocations) -> Pool:
    path = locations.resolve_path(source.path)
    if source.made_by and path and not path.exists():
        raise InputError(
            f"The pool {source.path} has not been generated yet.",
            "\n  ".join(["Run these in order, and stop if one fails:", *source.made_by]),
        )
    return read_pool(source, locations)


def _pin_pool(pool: Pool, source: PoolSource, dev_fraction: float, seed: int) -> PoolPin:
    if not pool.reward_models:
        raise InputError(
            f"The pool {pool.name} has no scores.",
            'Give each candidate "scores": {"MODEL": 1.2}, or add them with `probeshift pool score`.',
        )
    dev_ids, held_out_ids = split_prompts(pool.study_prompt_ids, dev_fraction, seed)
    return PoolPin(
        name=pool.name,
        path=source.path,
        digest=compute_pool_digest(pool),
        reward_models=list(dict.fromkeys(source.reward_models or pool.reward_models)),
        dev=dev_ids,
        held_out=held_out_ids,
    )


def pin_alignment_inputs(draft: AlignmentDraft, locations: DataLocations) -> PinnedInputs:
    """Read the pools, pin their digests and split their prompts into dev and held-out sets.

    Args:
        draft: The draft to freeze. It may omit the `[alignment]` table.
        locations: Resolves paths, and registers those outside the repository.

    Returns:
        The pins, the resolved settings and the parsed pools.

    Raises:
        InputError: A pool is missing, unreadable or unscored, or two pools have the same name.
    """
    if draft.alignment is None:
        return PinnedInputs()
    sources = [make_source_portable(source, locations) for source in draft.alignment.pools]
    pools = [_read_existing_pool(source, locations) for source in sources]
    validate_distinct_names((pool.name for pool in pools), "alignment.pools", 'Rename one with name = "...".')
    pins = [
        _pin_pool(pool, source, draft.alignment.dev_fraction, draft.seed)
        for pool, source in zip(pools, sources, strict=True)
    ]
    return PinnedInputs(
        pins={"pools": pins},
        settings={
            "alignment.pools": [source.model_dump(mode="json", exclude_none=True) for source in sources],
            "alignment.compare_n": draft.alignment.get_compare_n(),
        },
        pools={pool.name: pool for pool in pools},
    )
