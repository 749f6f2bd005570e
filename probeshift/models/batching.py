"""Batches of similar length under a token budget, split in half on an out-of-memory error."""

from collections.abc import Callable, Iterable, Iterator, Sequence

import torch

from probeshift.errors import InputError

ProgressCallback = Callable[[int, int], None]
"""Called with the completed count and the total count."""


def get_token_budget(device: torch.device) -> int:
    """Return the tokens per batch: small enough for CPU caches, or large enough to saturate a GPU."""
    return 1024 if device.type == "cpu" else 32_768


def build_length_batches(lengths: Sequence[int], token_budget: int) -> list[list[int]]:
    """Group rows by descending length.

    Args:
        lengths: The token count of each row.
        token_budget: The maximum padded size of a batch. A longer row forms a batch of one.

    Returns:
        The row indices of each batch.
    """
    batches: list[list[int]] = []
    for index in sorted(range(len(lengths)), key=lambda index: -lengths[index]):
        if batches and (len(batches[-1]) + 1) * lengths[batches[-1][0]] <= token_budget:
            batches[-1].append(index)
        else:
            batches.append([index])
    return batches


def run_batches[Result](
    process_batch: Callable[[list[int]], Result], batches: Iterable[list[int]]
) -> Iterator[tuple[list[int], Result]]:
    """Process batches in order. A batch that runs out of memory is retried as two halves.

    Args:
        process_batch: Computes the result for a list of row indices.
        batches: The row indices of each batch.

    Yields:
        The row indices that were processed together, and their result.

    Raises:
        InputError: If a single row runs out of memory.
    """
    for batch in batches:
        try:
            result = process_batch(batch)
        except (RuntimeError, MemoryError) as error:
            if not is_out_of_memory(error):
                raise
        else:
            yield batch, result
            continue
        # Retry outside the except block: the traceback keeps the failed batch's tensors alive.
        if len(batch) == 1:
            raise InputError(
                "The model runs out of memory on a single text.",
                "Use shorter texts, bfloat16, a smaller model or another --device.",
            )
        middle = len(batch) // 2
        yield from run_batches(process_batch, [batch[:middle], batch[middle:]])


def map_batches[Result](
    process_batch: Callable[[list[int]], Iterable[Result]],
    lengths: Sequence[int],
    token_budget: int,
    on_progress: ProgressCallback | None = None,
) -> list[Result]:
    """Batch rows by length, process them and restore their order.

    Args:
        process_batch: Returns one result per row index.
        lengths: The token count of each row.
        token_budget: The maximum padded size of a batch.
        on_progress: Called after each batch.

    Returns:
        One result per row, in input order.
    """
    return collect_in_row_order(
        run_batches(process_batch, build_length_batches(lengths, token_budget)), len(lengths), on_progress
    )


def collect_in_row_order[Result](
    batch_results: Iterable[tuple[list[int], Iterable[Result]]],
    row_count: int,
    on_progress: ProgressCallback | None = None,
) -> list[Result]:
    """Flatten (row indices, values) pairs into `row_count` values in row order, reporting progress."""
    results: dict[int, Result] = {}
    for batch, values in batch_results:
        results.update(zip(batch, values, strict=True))
        if on_progress:
            on_progress(len(results), row_count)
    return [results[index] for index in range(row_count)]


def pad_right(rows: Sequence[Sequence[int]], pad_value: int, device: torch.device) -> torch.Tensor:
    """Pad `rows` to [rows, max length]. Left padding would shift absolute positions, as in GPT-2."""
    max_length = max(map(len, rows))
    return torch.tensor([[*row, *[pad_value] * (max_length - len(row))] for row in rows], device=device)


def is_out_of_memory(error: BaseException) -> bool:
    """Return whether `error` reports a failed allocation on any device."""
    # Only CUDA raises a dedicated exception type.
    has_memory_message = any(
        fragment in str(error) for fragment in ("out of memory", "can't allocate memory", "not enough memory")
    )
    return has_memory_message or isinstance(error, torch.OutOfMemoryError | MemoryError)
