"""Subsampling of the tasks for a pool."""

from collections.abc import Sequence

from probeshift.data.tasks import Task
from probeshift.stats.seeds import derive_seed


def select_tasks(tasks: Sequence[Task], limit: int | None, seed: int) -> list[Task]:
    """Return at most `limit` tasks in their order. `seed` draws the subset, since tables are often sorted."""
    selected_tasks = set(sorted(tasks, key=lambda task: derive_seed(seed, "tasks", task.id))[:limit])
    return [task for task in tasks if task in selected_tasks]
