"""Hugging Face datasets, read through `datasets` at a pinned commit."""

import re
from pathlib import Path
from typing import Any

lazy import datasets
lazy from datasets.packaged_modules.cache.cache import Cache
lazy from huggingface_hub import HfApi

from probeshift.data.cell_grids import NumberedRecords
from probeshift.data.formats import get_batch_size, read_arrow_records, validate_row_count
from probeshift.data.hub_timeouts import clamp_hub_timeouts
from probeshift.data.sources import HUB_PREFIX, DataSource
from probeshift.data.table_schemas import TableSchema
from probeshift.errors import InputError

_HUB_ACCESS_HINT = (
    "Check its name, revision and config. Log in with `hf auth login` if it is private or gated."
)


def resolve_dataset_commit(source: DataSource) -> str:
    """Return the commit hash of `source.revision`, or raise InputError if the Hub cannot resolve it."""
    if source.revision and re.fullmatch("[0-9a-f]{40}", source.revision):
        return source.revision

    clamp_hub_timeouts()
    try:
        return str(HfApi().dataset_info(source.path.removeprefix(HUB_PREFIX), revision=source.revision).sha)
    except Exception as error:  # The client also propagates transport errors.
        raise InputError(
            f"Could not find {source.path} on the Hub ({type(error).__name__}).", _HUB_ACCESS_HINT
        ) from None


def _load_splits(location: str, source: DataSource, is_local: bool) -> Any:
    """Load every split. Without the Hub, `datasets` would ignore `revision` and use its latest cached commit."""
    builder = datasets.load_dataset_builder(location, name=source.config, revision=source.revision)
    if isinstance(builder, Cache) and source.revision and not is_local:
        latest_directory = Path(builder.cache_dir)
        if not (latest_directory.parent / source.revision).is_dir():
            raise InputError(
                f"The Hub is unreachable, and revision {source.revision} of {source.path} is not cached.",
                "Run the command once with network access, and without HF_HUB_OFFLINE.",
            )
        builder = Cache(
            dataset_name=builder.dataset_name,
            config_name=builder.config.name,
            version=latest_directory.parent.name,
            hash=source.revision,
            repo_id=location,
        )
    builder.download_and_prepare()
    return builder.as_dataset()


def read_dataset_records(source: DataSource, schema: TableSchema, directory: Path | None) -> NumberedRecords:
    """Read one split of a dataset.

    Args:
        source: The dataset, config, revision and split.
        schema: Supplies the size limits.
        directory: A local copy of the dataset repository, or None to read from the Hub.

    Yields:
        (row number, record) pairs.

    Raises:
        InputError: The dataset cannot be loaded, or the split is unknown or ambiguous.
    """

    location = str(directory) if directory else source.path.removeprefix(HUB_PREFIX)
    if directory is None and Path(location).exists():
        raise InputError(
            f"The local directory {location} would be read instead of {source.path}.",
            f"Rename the directory, or specify it without {HUB_PREFIX} to read it.",
        )
    clamp_hub_timeouts()
    try:
        splits = _load_splits(location, source, is_local=directory is not None)
    except InputError:
        raise
    except Exception as error:  # `datasets` propagates arbitrary back-end errors.
        reason = type(error).__name__ if schema.is_private else " ".join(str(error).split())[:300]
        raise InputError(f"Could not load {source.path}: {reason}", _HUB_ACCESS_HINT) from None
    split = source.split or (next(iter(splits)) if len(splits) == 1 else None)
    if split not in splits:
        raise InputError(
            f"{source.path} has these splits: {', '.join(splits)}.",
            f"Choose one with `split` in the plan, or as {HUB_PREFIX}OWNER/NAME:SPLIT.",
        )
    dataset = splits[split]
    validate_row_count(source.path, dataset.num_rows, schema)
    batches = dataset.with_format("arrow").iter(get_batch_size(dataset.column_names, source))
    yield from read_arrow_records(source.path, dataset.features.arrow_schema, batches, schema)
