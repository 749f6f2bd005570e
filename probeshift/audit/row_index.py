"""The row fingerprints of data subsets, and the overlap of accessed data with held-out data."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress

from probeshift.audit.history import FileHistory
from probeshift.audit.inputs import is_available_locally
from probeshift.data.concept import Concept
from probeshift.data.concepts import compute_concept_digest, read_merged_concepts
from probeshift.data.fingerprints import compute_concept_fingerprints, compute_prompt_fingerprints
from probeshift.data.locations import DataLocations
from probeshift.data.pools import compute_pool_digest, read_pool
from probeshift.data.sources import BUILTIN_PREFIX, ConceptSource, PoolSource
from probeshift.errors import InputError
from probeshift.plan.pinned_data import StudyData
from probeshift.plan.schema import Plan
from probeshift.storage.exposure_records import DataSubset, ExposureRecord, RowSet
from probeshift.storage.json_records import parse_valid_record
from probeshift.storage.paths import EXPOSURE_DIRECTORY, ROW_SET_DIRECTORY_NAME
from probeshift.text import pluralize


class RowIndex:
    """The row sets of a project, read on demand from the working tree or from any ref."""

    def __init__(self, history: FileHistory) -> None:
        self._history = history
        self._fingerprints: dict[str, frozenset[str] | None] = {}

    def add_fingerprints(self, fingerprints: frozenset[str]) -> str:
        """Keep `fingerprints` in memory, and return their row set's id."""
        row_set_id = RowSet.from_fingerprints(fingerprints).compute_id()
        self._fingerprints[row_set_id] = fingerprints
        return row_set_id

    def _iterate_stored_contents(self, row_set_id: str) -> Iterator[bytes]:
        for prefix in self._history.project_prefixes:
            path = (
                self._history.root
                / prefix
                / EXPOSURE_DIRECTORY
                / ROW_SET_DIRECTORY_NAME
                / f"{row_set_id}.json"
            )
            if path.is_file():
                yield path.read_bytes()
            yield from (version.content for version in self._history.list_versions(path, all_refs=True))

    def get_fingerprints(self, subset: DataSubset) -> frozenset[str] | None:
        """Return the fingerprints of `subset`, or None if it has no row set or no intact copy of it exists."""
        if (row_set_id := subset.row_set) is None:
            return None
        if row_set_id not in self._fingerprints:
            row_sets = (
                parse_valid_record(RowSet, content) for content in self._iterate_stored_contents(row_set_id)
            )
            intact = next((rows for rows in row_sets if rows and rows.compute_id() == row_set_id), None)
            self._fingerprints[row_set_id] = intact.decode_fingerprints() if intact else None
        return self._fingerprints[row_set_id]

    def add_concept(self, concept: Concept) -> DataSubset:
        """Index `concept`, and return the subset of all its rows."""
        return DataSubset(
            kind="concept",
            name=concept.name,
            digest=compute_concept_digest(concept),
            row_set=self.add_fingerprints(compute_concept_fingerprints(concept)),
        )

    def _attach_rows(self, subset: DataSubset, data: StudyData) -> DataSubset:
        if subset.kind == "concept" and subset.name in data.concepts:
            fingerprints = compute_concept_fingerprints(data.concepts[subset.name])
        elif subset.kind == "pool" and subset.name in data.pools:
            prompt_ids = set(subset.prompt_ids)
            prompts = data.pools[subset.name].prompts
            fingerprints = compute_prompt_fingerprints(
                prompt for prompt in prompts if prompt.id in prompt_ids
            )
        else:
            return subset
        return subset.model_copy(update={"row_set": self.add_fingerprints(fingerprints)})

    def build_freeze_record(self, plan: Plan, data: StudyData) -> ExposureRecord:
        """Return the dev and held-out subsets of `plan`, with a row set for each one that `data` contains."""
        subsets: dict[str, list[DataSubset]] = {"dev": [], "held_out": []}
        for pin in plan.pins.concepts:
            subsets[pin.role].append(DataSubset(kind="concept", name=pin.name, digest=pin.digest))
        for pool in plan.pins.pools:
            for role, ids in (("dev", pool.dev), ("held_out", pool.held_out)):
                subsets[role].append(
                    DataSubset(kind="pool", name=pool.name, digest=pool.digest, prompt_ids=tuple(ids))
                )
        return ExposureRecord(
            command="freeze",
            studies=[plan.name],
            plan_digest=plan.digest,
            data=[self._attach_rows(subset, data) for subset in subsets["dev"]],
            held_out=[self._attach_rows(subset, data) for subset in subsets["held_out"]],
        )

    def find_rows(self, subset: DataSubset) -> DataSubset:
        """Give a format 1 `subset` its row set, if a built-in or repository file has its name and digest."""
        repository, locations = self._history.repository, DataLocations(self._history.root)
        paths = repository.find_files(subset.name) if repository else []
        for path in [BUILTIN_PREFIX + subset.name, *paths]:
            if not is_available_locally(path, locations):
                continue
            with suppress(InputError):
                if subset.kind == "concept":
                    for concept in read_merged_concepts(
                        [ConceptSource(path=path)], locations, reader_version=1
                    ):
                        if compute_concept_digest(concept) == subset.digest:
                            return self._attach_rows(subset, StudyData({subset.name: concept}, {}))
                elif (
                    compute_pool_digest(
                        pool := read_pool(PoolSource(path=path, missing_score=0), locations, reader_version=1)
                    )
                    == subset.digest
                ):
                    return self._attach_rows(subset, StudyData({}, {subset.name: pool}))
        return subset

    def combine_fingerprints(self, subsets: Iterable[DataSubset]) -> set[str]:
        """Return the union of the known fingerprints of `subsets`."""
        return set[str]().union(*(self.get_fingerprints(subset) or () for subset in subsets))

    def describe_overlap(
        self, accessed: Sequence[DataSubset], freeze: ExposureRecord, *, match_names: bool = False
    ) -> list[str]:
        """Describe each held-out subset of `freeze` that shares rows with `accessed`.

        Args:
            accessed: The data of a pilot, an exploration or a run.
            freeze: The record of a plan.
            match_names: Whether a subset of `accessed` with unknown rows matches by name as well as by digest.

        Returns:
            Phrases such as `concept tense (12 rows)` and `3 prompts of pool arithmetic`.
        """
        # The plan's own dev data is not an access, even if a pool repeats a held-out prompt's text under a dev id.
        dev_ids = {subset.digest: set(subset.prompt_ids) for subset in freeze.data}
        accessed_rows = self.combine_fingerprints(
            subset
            for subset in accessed
            if not (subset.digest in dev_ids and dev_ids[subset.digest].issuperset(subset.prompt_ids))
        )
        descriptions = []
        for subset in freeze.held_out:
            count = len(accessed_rows.intersection(self.get_fingerprints(subset) or ()))
            identical_subsets = [
                other
                for other in accessed
                if other.digest == subset.digest
                or (
                    match_names
                    and other.row_set is None
                    and (other.kind, other.name) == (subset.kind, subset.name)
                )
            ]
            if subset.kind == "pool":
                accessed_ids = {prompt_id for other in identical_subsets for prompt_id in other.prompt_ids}
                if count := max(count, len(accessed_ids.intersection(subset.prompt_ids))):
                    descriptions.append(f"{pluralize(count, 'prompt')} of pool {subset.name}")
            elif identical_subsets:
                descriptions.append(f"concept {subset.name}")
            elif count:
                descriptions.append(f"concept {subset.name} ({pluralize(count, 'row')})")
        return list(dict.fromkeys(descriptions))
