"""Input texts for model benchmarks."""

import os
from pathlib import Path

from probeshift.data.concept import Concept
from probeshift.data.concepts import read_concepts
from probeshift.data.locations import DataLocations, list_builtin_files
from probeshift.data.sources import ConceptSource


def _read_concept_files(paths: list[Path]) -> list[Concept]:
    sources = [ConceptSource(path=str(path)) for path in paths]
    return [concept for source in sources for concept in read_concepts(source, DataLocations(Path.cwd()))]


def load_builtin_concepts() -> list[Concept]:
    """Read every built-in concept file."""
    return _read_concept_files(list(list_builtin_files("concepts").values()))


def load_natural_concepts() -> list[Concept]:
    """Load the concepts under PROBESHIFT_PUBLIC_DATA if it is set, else the built-in ones."""
    data_directory = os.environ.get("PROBESHIFT_PUBLIC_DATA")
    return (
        _read_concept_files(sorted(Path(data_directory).glob("concepts/*.jsonl")))
        if data_directory
        else load_builtin_concepts()
    )
