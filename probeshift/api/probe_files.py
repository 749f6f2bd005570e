"""Fitting and applying saved probes on tables."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from probeshift.api.probes import Probe, fit_probe
from probeshift.data.concept_tables import parse_row_content
from probeshift.data.concepts import read_merged_concepts, select_concept
from probeshift.data.formats import validate_new_path
from probeshift.data.shifts import IN_DISTRIBUTION
from probeshift.data.source_parsing import TableInput, get_cwd_locations
from probeshift.data.table_schemas import CONCEPT_SCHEMA
from probeshift.data.tables import read_table

_TEXT_SCHEMA = replace(
    CONCEPT_SCHEMA,
    display_name="texts",
    aliases_by_role={role: CONCEPT_SCHEMA.aliases_by_role[role] for role in ("text", "messages")},
    required_role_groups=(("text", "messages"),),
)


def fit_probe_on_tables(
    tables: Sequence[TableInput], concept_name: str | None, output_path: Path, **options: Any
) -> Probe:
    """Fit a probe on all in-distribution rows of one concept, and save it.

    Args:
        tables: The concept's tables.
        concept_name: The concept to select if the tables have several.
        output_path: A file that does not exist yet.
        options: The keyword arguments of `fit_probe`.

    Returns:
        The probe.

    Raises:
        InputError: A table or an option is invalid, or `output_path` exists.
    """
    validate_new_path(output_path)
    locations = get_cwd_locations()
    sources = [source for table in tables for source in table.to_concept_sources(locations)]
    concept = select_concept(read_merged_concepts(sources, locations), concept_name)
    rows = [row for row in concept.retained_rows if row.shift == IN_DISTRIBUTION]
    probe = fit_probe([row.model_input for row in rows], [row.label for row in rows], **options)
    probe.save(output_path)
    return probe


def apply_probe_to_table(probe: Probe, table: TableInput) -> list[dict[str, Any]]:
    """Classify each row of `table`, which needs no labels.

    Args:
        probe: The probe.
        table: A table with a text or messages column.

    Returns:
        In input order, each row's `row` number, `text`, `prediction` and `probabilities` by class. The last two
        are None for a row without text.

    Raises:
        InputError: The table is invalid, or a text is too long.
    """
    locations = get_cwd_locations()
    source = table.to_data_source(locations)
    contents = [
        (row.row_number, *parse_row_content(row, source.columns))
        for row in read_table(source, locations, _TEXT_SCHEMA)
    ]
    inputs = [conversation or text for _, text, conversation in contents if text]
    probability_rows = iter(probe.predict_proba(inputs))
    records = []
    for row_number, text, _ in contents:
        record: dict[str, Any] = {"row": row_number, "text": text, "prediction": None, "probabilities": None}
        if text:
            probabilities = next(probability_rows)
            record["prediction"] = probe.classes[probabilities.argmax()]
            record["probabilities"] = dict(zip(probe.classes, probabilities.tolist(), strict=True))
        records.append(record)
    return records
