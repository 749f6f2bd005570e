"""The base class of every experiment's work units."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar
from urllib.parse import quote


@dataclass(frozen=True)
class BaseWorkUnit(ABC):
    """The smallest computation that a run stores, resumes, shards and reuses."""

    experiment_name: ClassVar[str]
    runs_in_worker_process: ClassVar[bool] = True
    """False for a unit that takes less time than a worker process needs to start."""

    id: str
    table_file_name: str
    """The file under cells/ that stores this unit's rows."""
    cell_ids: tuple[str, ...]

    @property
    @abstractmethod
    def stage_name(self) -> str:
        """The label of the progress bar that counts this unit."""


def get_table_file_name(prefix: str, name: str) -> str:
    """Return the cell table's file name, with `name` percent-encoded so that it is valid on every platform."""
    return f"{prefix}-{quote(name, safe='').replace('%2F', '+')}.jsonl"
