"""File-to-file concept operations: rewriting and entailment filtering."""

from collections.abc import Callable, Collection
from pathlib import Path

from probeshift.data.concept import Concept
from probeshift.data.concepts import read_merged_concepts, write_concepts
from probeshift.data.formats import validate_new_path, validate_output_suffix
from probeshift.data.source_parsing import TableInput, get_cwd_locations
from probeshift.data.tables import pin_source
from probeshift.errors import InputError
from probeshift.models.batching import ProgressCallback
from probeshift.models.model_spec import ModelSpec
from probeshift.synthesis.entailment_filter import (
    EntailmentFilter,
    FilterYield,
    compute_filter_yields,
    filter_concepts,
)
from probeshift.synthesis.rewrite import RewriteJob, Rewriter, RewriteResult, RewriteSettings
from probeshift.synthesis.rewrite_journal import open_journal


def write_rewritten_concepts(
    table: TableInput,
    output_path: Path,
    settings: RewriteSettings,
    rewriter_factory: Callable[[], Rewriter],
    filter_model: ModelSpec,
    *,
    overwrite: bool,
    on_progress: ProgressCallback,
) -> RewriteResult:
    """Add rewritten shifts to concepts, resuming from the output's journal.

    Args:
        table: A concept table, or a directory of them.
        output_path: The JSON Lines file to write.
        settings: The shifts to generate.
        rewriter_factory: Called after the inputs are validated, since it may resolve a Hub model.
        filter_model: The entailment model.
        overwrite: Whether `output_path` may exist.
        on_progress: Called with (completed, total).

    Returns:
        The concepts, yields, draft counts and total cost.

    Raises:
        InputError: An input or the output path is invalid.
        IncompleteError: The spending cap or the retry limit was reached.
    """
    _validate_output(output_path, overwrite)
    job = RewriteJob(_read_table_concepts(table), settings)
    rewriter = rewriter_factory()
    entailment_filter = EntailmentFilter(filter_model)
    with open_journal(output_path) as journal:
        result = job.generate_rewrites(rewriter, entailment_filter, journal, on_progress)
        write_concepts(output_path, result.concepts)
    return result


def write_filtered_concepts(
    table: TableInput,
    output_path: Path,
    filter_model: ModelSpec,
    *,
    exempt: Collection[str],
    overwrite: bool,
    on_progress: ProgressCallback,
) -> list[FilterYield]:
    """Mark each rewrite with its entailment verdict, and write the concepts.

    Args:
        table: A concept table, or a directory of them.
        output_path: The JSON Lines file to write.
        filter_model: The entailment model.
        exempt: Names of concepts to leave unfiltered.
        overwrite: Whether `output_path` may exist.
        on_progress: Called with (completed, total).

    Returns:
        The yield per concept, shift and label.

    Raises:
        InputError: An input or the output path is invalid.
    """
    _validate_output(output_path, overwrite)
    concepts = filter_concepts(
        _read_table_concepts(table), EntailmentFilter(filter_model), exempt, on_progress
    )
    write_concepts(output_path, concepts)
    return compute_filter_yields(concepts)


def _validate_output(output_path: Path, overwrite: bool) -> None:
    validate_output_suffix(output_path)
    if not overwrite:
        validate_new_path(output_path, "Specify another file, or pass --force to overwrite it.")


def _read_table_concepts(table: TableInput) -> list[Concept]:
    locations = get_cwd_locations()
    sources = table.to_concept_sources(locations)
    concepts = read_merged_concepts(map(pin_source, sources), locations)
    if any(row.messages for concept in concepts for row in concept.rows):
        raise InputError(
            f"{table.path} contains conversations, which cannot be rewritten or filtered.",
            "Add another file as a natural shift, or use shift_by_length.",
        )
    return concepts
