"""Stored records of which rows a pilot, an exploration or a frozen plan uses.

Each file is named after a hash of its parsed content. Two clones therefore never write different content to one
path, a row set is stored once however often it is used, and reformatting changes no id.
"""

import json
from collections.abc import Iterable
from itertools import batched, groupby
from operator import itemgetter
from typing import Annotated, Literal

from pydantic import Field

from probeshift.digest import compute_digest
from probeshift.schema import Record

_ID_LENGTH = 20
_SUFFIX_LENGTH = 7

RecordId = Annotated[str, Field(pattern=rf"^[0-9a-f]{{{_ID_LENGTH}}}$")]


class ContentAddressedRecord(Record):
    format: Literal[1] = 1

    def to_json_text(self) -> str:
        """Return the file's content."""
        document = {"format": self.format} | self.model_dump(mode="json", exclude_defaults=True)
        return json.dumps(document, separators=(",", ":")) + "\n"

    def compute_id(self) -> str:
        """Return the file's stem. Default values are excluded, so a field that is added later changes no id."""
        digest = compute_digest(self.model_dump(mode="json", exclude_defaults=True))
        return digest.removeprefix("sha256:")[:_ID_LENGTH]


class RowSet(ContentAddressedRecord):
    """A set of row fingerprints."""

    suffixes: dict[
        Annotated[str, Field(pattern=r"^[A-Za-z0-9_-]$")], Annotated[str, Field(pattern=r"^[A-Za-z0-9_-]+$")]
    ]
    """By first character, the concatenated remaining characters of each fingerprint."""

    @classmethod
    def from_fingerprints(cls, fingerprints: Iterable[str]) -> RowSet:
        """Encode distinct 8-character `fingerprints`."""
        groups = groupby(sorted(fingerprints), key=itemgetter(0))
        return cls(suffixes={prefix: "".join(value[1:] for value in group) for prefix, group in groups})

    def decode_fingerprints(self) -> frozenset[str]:
        """Return the fingerprints."""
        return frozenset(
            prefix + "".join(suffix)
            for prefix, text in self.suffixes.items()
            for suffix in batched(text, _SUFFIX_LENGTH, strict=False)
        )


class DataSubset(Record):
    """One concept, or some prompts of one pool."""

    kind: Literal["concept", "pool"]
    name: str
    digest: str
    """The digest of the whole concept or pool."""
    prompt_ids: tuple[str, ...] = ()
    row_set: RecordId | None = None
    """None if format 1 recorded only `digest`, and the data is not available."""


class RunReference(Record):
    """An attempt at some plan."""

    study: str
    run: str
    plan_digest: str
    status: Literal["started", "complete", "abandoned"]


class ExposureRecord(ContentAddressedRecord):
    """The data that a pilot or an exploration accessed, or that each run of a frozen plan accesses."""

    command: Literal["pilot", "explore", "freeze"]
    at: str = ""
    studies: list[str] = []
    """The piloted or frozen study, or each study that had the explored rows."""
    data: list[DataSubset] = []
    """For a freeze, the dev data."""
    layers: dict[str, list[int]] = {}
    """By model id, the blocks that a pilot or an exploration probed."""
    poolings: list[str] = []
    plan_digest: str | None = None
    held_out: list[DataSubset] = []
    prior_runs: list[RunReference] = []
    """The attempts, under this study's name or on its held-out rows, that preceded the freeze."""


class Format1Pilot(Record):
    """One line of pilots.jsonl, which release 0.1.1 wrote."""

    format: Literal[1] = 1
    command: Literal["pilot", "explore"]
    at: str
    models: list[str] = []
    concepts: dict[str, str] = {}
    """By name, the digest of each accessed concept."""
    pools: dict[str, str] = {}
    prompts: dict[str, list[str]] = {}

    def to_exposure_record(self, study_name: str) -> ExposureRecord:
        """Return the equivalent record, without row sets."""
        data = [
            DataSubset(kind="concept", name=name, digest=digest) for name, digest in self.concepts.items()
        ]
        data += [
            DataSubset(kind="pool", name=name, digest=digest, prompt_ids=tuple(self.prompts.get(name, ())))
            for name, digest in self.pools.items()
        ]
        return ExposureRecord(command=self.command, at=self.at, studies=[study_name], data=data)
