"""Ancestry queries in memory, so that their cost does not grow with the number of branches and merges."""

from collections.abc import Iterable, Sequence


class CommitGraph:
    """The ancestry of selected commits, stored as one bit mask for each commit.

    Args:
        parent_lists: For every commit, its id followed by its parents' ids. Parents come first.
        selected_commits: The commits that a query may name as the ancestor.
    """

    def __init__(self, parent_lists: Iterable[Sequence[str]], selected_commits: Iterable[str]) -> None:
        self._bits = {commit: 1 << index for index, commit in enumerate(set(selected_commits))}
        self._ancestor_masks: dict[str, int] = {}
        for commit, *parents in parent_lists:
            mask = self._bits.get(commit, 0)
            for parent in parents:
                mask |= self._ancestor_masks.get(parent, 0)
            self._ancestor_masks[commit] = mask

    def is_ancestor(self, earlier: str, later: str) -> bool:
        """Return whether the selected commit `earlier` is an ancestor of, or equal to, `later`."""
        return bool(self._bits[earlier] & self._ancestor_masks.get(later, 0))

    def select_earliest_commits(self, commits: Iterable[str]) -> list[str]:
        """Return the distinct `commits` that descend from no other: one per unrelated branch."""
        bits = {commit: self._bits[commit] for commit in commits}
        combined_mask = sum(bits.values())
        return [commit for commit, bit in bits.items() if self._ancestor_masks[commit] & combined_mask == bit]
