"""Parsing of command-line table arguments. Every command loads this module, so pydantic is imported lazily."""

import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from probeshift.data.shifts import IN_DISTRIBUTION
from probeshift.data.table_schemas import CONCEPT_SCHEMA
from probeshift.errors import InputError
from probeshift.files import expand_user_path
lazy from probeshift.data.locations import DataLocations
lazy from probeshift.data.sources import BUILTIN_PREFIX, HUB_PREFIX, ConceptSource, DataSource, PoolSource
lazy from probeshift.data.tables import list_data_files

HUB_DATASET_SYNTAX = "hf:OWNER/NAME[/CONFIG][@REVISION][:SPLIT]"

_HUB_DATASET_PATTERN = re.compile(
    r"(?P<path>hf:[\w.-]+/[\w.-]+)(/(?P<config>[^@:]+))?(@(?P<revision>[^:]+))?(:(?P<split>.+))?"
)
_NAMED_TABLE_PATTERN = re.compile(r"\s*(?P<concept>[^=:/\\]+?)\s*(:\s*(?P<shift>[^=]*?)\s*)?=\s*(?P<path>.+)")


def parse_key_value_pairs(flag: str, arguments: list[str] | None) -> dict[str, str]:
    """Parse `["a=b"]` to `{"a": "b"}`, or raise an InputError that names `flag`."""
    parsed: dict[str, str] = {}
    for argument in arguments or []:
        key, separator, value = (part.strip() for part in argument.partition("="))
        if not separator or not value:
            raise InputError(
                f"{flag} {argument!r} is not a KEY=VALUE pair.",
                "Separate them with `=`; --help has an example.",
            )
        if parsed.setdefault(key, value) != value:
            raise InputError(f"{flag} assigns two values to {key!r}.", "Remove one.")
    return parsed


def split_column_options(
    columns: list[str] | None, has_concepts: bool, has_pools: bool
) -> tuple[list[str], list[str]]:
    """Divide `ROLE=NAME` options into those for concepts and those for pools.

    With both kinds of table, a role that concepts have applies to concepts, unless it is written `pool.ROLE`.
    """
    concept_columns: list[str] = []
    pool_columns: list[str] = []
    for column in columns or []:
        role = re.split("[:=]", column)[0].strip()
        if has_concepts and (not has_pools or role in CONCEPT_SCHEMA.aliases_by_role):
            concept_columns.append(column)
        else:
            pool_columns.append(column.removeprefix("pool."))
    return concept_columns, pool_columns


def get_cwd_locations() -> DataLocations:
    """Return a resolver rooted at the working directory, for commands that need no study."""

    return DataLocations(Path.cwd().resolve())


def parse_table_source(
    table: str,
    locations: DataLocations,
    columns: list[str] | None = None,
    sheet: str | None = None,
    no_header: bool = False,
    encoding: str | None = None,
) -> DataSource:
    """Parse a table argument and its reader options.

    Args:
        table: A path relative to the working directory, `builtin:NAME`, or `HUB_DATASET_SYNTAX`.
        locations: Registers the path if it is external.
        columns: `ROLE=NAME` mappings.
        sheet: The sheet of an Excel workbook.
        no_header: Whether the first row is data.
        encoding: The encoding of a text file, or None for UTF-8.

    Returns:
        The source as a plan stores it.

    Raises:
        InputError: The file does not exist, or the syntax is invalid.
    """

    source_fields: dict[str, Any] = {"path": table}
    if table.startswith(HUB_PREFIX):
        match = _HUB_DATASET_PATTERN.fullmatch(table)
        if match is None:
            raise InputError(f"{table} is not a valid dataset name.", f"Write {HUB_DATASET_SYNTAX}.")
        source_fields = match.groupdict()
    elif not table.startswith(BUILTIN_PREFIX):
        path = expand_user_path(table)
        if not table or not path.exists():
            raise InputError(f"There is no file {table}.", "Check the path.")
        source_fields = {"path": locations.register_path(path)}
    return DataSource(
        **source_fields,
        columns=parse_key_value_pairs("--column", columns),
        sheet=sheet,
        header=not no_header,
        encoding=encoding,
    )


def split_concept_argument(argument: str) -> tuple[str | None, str | None, str]:
    """Split `[CONCEPT[:SHIFT]=]PATH` into its parts. A SHIFT without a type names a domain."""
    match = _NAMED_TABLE_PATTERN.fullmatch(argument)
    if match is None or argument.startswith(HUB_PREFIX) or expand_user_path(argument).exists():
        return None, None, argument
    shift = match["shift"]
    if shift is not None and ":" not in shift and shift.lower() != IN_DISTRIBUTION:
        shift = f"domain:{shift}"
    return match["concept"], shift, match["path"]


def list_concept_sources(
    source: DataSource, locations: DataLocations, shifts: list[str] | None = None
) -> list[ConceptSource]:
    """Return one source for a file, or one per table in a directory, with `VALUE=SHIFT` mappings."""

    directory = locations.resolve_path(source.path)
    if directory is None or not directory.is_dir():
        return [build_concept_source(source, shifts)]
    paths = [locations.register_path(path) for path in list_data_files(directory)]
    if not paths:
        raise InputError(
            f"{directory} contains no tables.", "Specify a JSON Lines, CSV, TSV, Excel or Parquet file."
        )
    return [build_concept_source(source.model_copy(update={"path": path}), shifts) for path in paths]


def build_concept_source(source: DataSource, shifts: list[str] | None = None) -> ConceptSource:
    """Add the `VALUE=SHIFT` mappings in `shifts` to `source`."""
    return ConceptSource(**source.model_dump(), shifts=parse_key_value_pairs("--shift", shifts))


def build_pool_source(source: DataSource) -> PoolSource:
    """Convert `source` to a pool source that selects all reward models."""
    return PoolSource(**source.model_dump())


@dataclass(frozen=True)
class TableInput:
    """A table argument and its reader options, unparsed. See `parse_table_source` for the syntax."""

    path: str
    columns: list[str] | None = None
    sheet: str | None = None
    no_header: bool = False
    shifts: list[str] | None = None
    encoding: str | None = None
    shift_by_length: float | None = None

    def to_data_source(self, locations: DataLocations) -> DataSource:
        """Parse the options, and register the path in `locations`."""
        return parse_table_source(
            self.path, locations, self.columns, self.sheet, self.no_header, self.encoding
        )

    def to_pool_source(self, locations: DataLocations) -> PoolSource:
        """Parse the options as a pool source."""
        return build_pool_source(self.to_data_source(locations))

    def to_concept_sources(self, locations: DataLocations) -> list[ConceptSource]:
        """Parse the options as one concept source per file. The path may be `CONCEPT[:SHIFT]=PATH`."""
        if self.shift_by_length is not None and not 0 < self.shift_by_length < 1:
            raise InputError(
                f"--shift-by-length must be between 0 and 1, got {self.shift_by_length:g}.",
                "0.25 moves the longest quarter.",
            )
        concept, shift, path = split_concept_argument(self.path)
        source = replace(self, path=path).to_data_source(locations)
        fields = {"concept": concept, "shift": shift, "shift_by_length": self.shift_by_length}
        return [
            concept_source.model_copy(update=fields)
            for concept_source in list_concept_sources(source, locations, self.shifts)
        ]
