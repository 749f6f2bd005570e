"""`cache` and `cache prune`."""

from collections.abc import Sequence
from typing import Annotated

import typer

from probeshift.cli.output import JsonFlag, print_json, print_stdout, print_table
lazy from probeshift.files import get_cache_directory
lazy from probeshift.models.cache_usage import CacheEntry, iter_cache_entries, prune_cache

app = typer.Typer(rich_markup_mode=None)


@app.callback(invoke_without_command=True)
def show_cache(context: typer.Context, as_json: JsonFlag = False) -> None:
    """List or prune cache entries."""
    if context.invoked_subcommand is None:
        _print_entries("Cached", list(iter_cache_entries()), as_json)


@app.command("prune")
def prune_entries(
    unused_days: Annotated[
        float, typer.Option(min=0, help="Delete entries unused for this many days. 0 deletes all.")
    ] = 30,
    model: Annotated[str | None, typer.Option(help="Only this model's activations.")] = None,
    as_json: JsonFlag = False,
) -> None:
    """Delete cache entries. They are recomputed on demand."""

    _print_entries("Deleted", prune_cache(unused_days, model), as_json)


def _print_entries(title: str, entries: Sequence[CacheEntry], as_json: bool) -> None:

    total_bytes = sum(entry.bytes for entry in entries)
    if as_json:
        print_json({"folder": get_cache_directory(), "bytes": total_bytes, "entries": entries})
        return
    if entries:
        rows = (
            [entry.model or "-", entry.holds, f"{entry.bytes / 1e6:,.1f}", f"{entry.last_used:%Y-%m-%d}"]
            for entry in entries
        )
        print_table(title, ["model", "holds", "MB", "last used"], rows)
    print_stdout(f"{title}: {total_bytes / 1e6:,.1f} MB in {get_cache_directory()}")
