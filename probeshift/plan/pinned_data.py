"""Read the data that a plan pins, and verify its digests."""

from dataclasses import dataclass

from probeshift.data.concept import Concept
from probeshift.data.concept_tables import read_concept_parts
from probeshift.data.concepts import (
    build_source_pin,
    compute_concept_digest,
    merge_concept_parts,
    read_merged_concepts,
)
from probeshift.data.locations import DataLocations
from probeshift.data.pins import SourcePin
from probeshift.data.pool import Pool
from probeshift.data.pools import compute_pool_digest, read_pool
from probeshift.data.sources import BUILTIN_PREFIX, ConceptSource, PoolSource
from probeshift.data.table_schemas import READER_VERSION
from probeshift.digest import shorten_digest
from probeshift.errors import InputError
from probeshift.plan.schema import Draft, Plan


class DataChangedError(InputError):
    """A concept's or pool's digest differs from the pinned one."""

    def __init__(self, name: str, path: str, expected_digest: str, actual_digest: str | None) -> None:
        super().__init__(
            f"{name} in {path} is not what the plan froze: its digest is {shorten_digest(actual_digest or 'missing')}, "
            f"not {shorten_digest(expected_digest)}.",
            "Restore the file, point to an identical copy with `probeshift data locate`, or amend the plan.",
        )
        self.expected_digest, self.actual_digest = expected_digest, actual_digest


@dataclass(frozen=True)
class StudyData:
    concepts: dict[str, Concept]
    pools: dict[str, Pool]


def list_data_sources(plan: Draft) -> list[ConceptSource | PoolSource]:
    """Return the concept sources of `plan`, then its pool sources."""
    return [
        *(plan.benchmark.data if plan.benchmark else []),
        *(plan.alignment.pools if plan.alignment else []),
    ]


def _verify_digests(
    path: str, expected_digests: set[tuple[str, str]], actual_digests: dict[str, str], is_complete: bool
) -> None:
    """Compare (name, digest) pairs. Unless `is_complete`, only the names in `actual_digests` are checked."""
    digest_by_name = dict(sorted(expected_digests))
    for name in {**actual_digests, **digest_by_name} if is_complete else actual_digests:
        if (name, actual_digests.get(name)) not in expected_digests:
            raise DataChangedError(name, path, digest_by_name.get(name, "absent"), actual_digests.get(name))


def read_pinned_source(plan: Plan, source: ConceptSource | PoolSource, locations: DataLocations) -> StudyData:
    """Read and verify one source of a plan, without its other sources.

    Args:
        plan: The plan that pins `source`.
        source: A concept table or a pool.
        locations: Resolves `source.path`.

    Returns:
        The pool, or the concepts. A concept with several sources has only the ungrouped rows of this one:
        `read_pinned_concepts` returns it whole.

    Raises:
        DataChangedError: A digest differs from the pinned one.
    """
    data = StudyData({}, {})
    if isinstance(source, ConceptSource):
        merged_names = {pin.name for pin in plan.pins.concepts if pin.sources}
        expected_digests = {
            (pin.name, source_pin.digest)
            for pin in plan.pins.concepts
            for source_pin in pin.sources or [SourcePin(path=pin.path, digest=pin.digest)]
            if source_pin.path == source.path
        }
        actual_digests = {}
        for part in read_concept_parts(source, locations, plan.pins.reader_version):
            if part.name in merged_names:
                data.concepts[part.name] = Concept(part.name, tuple(part.rows))
                actual_digests[part.name] = build_source_pin(part).digest
            else:
                data.concepts[part.name] = merge_concept_parts([part]).require_valid_concept()
                actual_digests[part.name] = compute_concept_digest(data.concepts[part.name])
    else:
        pool = read_pool(source, locations, plan.pins.reader_version)
        data.pools[pool.name], actual_digests = pool, {pool.name: compute_pool_digest(pool)}
        expected_digests = {(pin.name, pin.digest) for pin in plan.pins.pools if pin.path == source.path}
    # If several sources read one file, such as a workbook's sheets, check only the names that this one yields.
    reader_count = sum(
        type(other) is type(source) and other.path == source.path for other in list_data_sources(plan)
    )
    _verify_digests(source.path, expected_digests, actual_digests, is_complete=reader_count == 1)
    return data


def describe_misread(plan: Plan, source: ConceptSource | PoolSource, locations: DataLocations) -> str | None:
    """Compare the current reading of a verified source with the earlier reading that its plan pins.

    Args:
        plan: The plan that pins `source`.
        source: A source for which `read_pinned_source` succeeds.
        locations: Resolves `source.path`.

    Returns:
        How the current reader version disagrees, or None if it reads the same records.
    """
    if plan.pins.reader_version >= READER_VERSION or source.path.startswith(BUILTIN_PREFIX):
        return None
    pins = plan.pins.model_copy(update={"reader_version": READER_VERSION})
    if isinstance(source, PoolSource):
        source = source.model_copy(update={"missing_score": None})  # The migration set it, not the author.
    try:
        read_pinned_source(plan.model_copy(update={"pins": pins}), source, locations)
    except DataChangedError:
        return "this release reads other records from it; `probeshift data check` shows them"
    except InputError as error:
        return f"this release refuses it: {error.message}"
    return None


def read_pinned_concepts(plan: Plan, locations: DataLocations) -> dict[str, Concept]:
    """Read the concepts of `plan` by name, with merged sources, or raise `DataChangedError`."""
    sources = plan.benchmark.data if plan.benchmark else []
    concepts = {
        concept.name: concept
        for concept in read_merged_concepts(sources, locations, plan.pins.reader_version)
    }
    pins = {pin.name: pin for pin in plan.pins.concepts}
    for name in {**concepts, **pins}:
        concept, pin = concepts.get(name), pins.get(name)
        actual_digest = compute_concept_digest(concept) if concept else None
        if pin is None or actual_digest != pin.digest:
            changed_paths = [
                source_pin.path
                for source_pin in (concept.source_pins if concept and pin else ())
                if pin and source_pin not in pin.sources
            ]
            paths = changed_paths or (concept.paths if concept else [pins[name].path])
            raise DataChangedError(name, ", ".join(paths), pin.digest if pin else "absent", actual_digest)
    return concepts


def read_pinned_data(plan: Plan, locations: DataLocations) -> StudyData:
    """Read and verify every concept and pool of `plan`, or raise `DataChangedError`."""
    data = StudyData(read_pinned_concepts(plan, locations), {})
    for source in plan.alignment.pools if plan.alignment else []:
        data.pools.update(read_pinned_source(plan, source, locations).pools)
    return data
