"""Schemas of the four table types: roles, column name aliases and size limits."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Self

READER_VERSION = 2
"""Raised when a file that an earlier version accepted is read differently or refused. Plans store it."""

COLUMN_SEPARATOR = "\n\n"
"""Joins the columns of one role, as in `prompt=Body+Question`."""

MEGABYTE = 2**20
MAX_LINE_CHARACTERS = 64 * MEGABYTE
MAX_JSON_DOCUMENT_BYTES = 512 * MEGABYTE
MAX_WORKBOOK_BYTES = 512 * MEGABYTE
MAX_TEXT_CHARACTERS = 1_000_000
MAX_NAME_CHARACTERS = 1_000
MAX_COLUMNS = 2_000
MAX_CLASSES = 1_000
MAX_CONCEPTS = 1_000
MAX_SHIFTS = 100
MAX_PROMPTS = 200_000
MAX_CANDIDATES = 20_000_000
MAX_POOL_VALUES = 200_000_000


@lru_cache(maxsize=4096)
def normalize_column_name(name: str) -> str:
    """Return `name` case-folded, with each run of spaces, hyphens and underscores as one underscore."""
    return re.sub(r"[\s_-]+", "_", name.strip().casefold())


def list_joined_columns(expression: str, columns: Iterable[str]) -> list[str]:
    """Return the columns that `A+B` names, or nothing if one is absent or a column has that exact name."""
    if "+" not in expression:
        return []
    column_by_key = {normalize_column_name(column): column for column in columns}
    keys = [normalize_column_name(part) for part in expression.split("+")]
    if normalize_column_name(expression) in column_by_key or not column_by_key.keys() >= set(keys):
        return []
    return [column_by_key[key] for key in keys]


@dataclass(frozen=True)
class TableSchema:
    display_name: str
    aliases_by_role: Mapping[str, tuple[str, ...]]
    """The alternative column names of each role."""
    required_role_groups: tuple[tuple[str, ...], ...]
    """A table needs at least one role from each group."""
    max_rows: int
    max_bytes: int
    """Applies both on disk and after decompression."""
    is_loaded_in_memory: bool = True
    """False if rows are compressed while streaming, which bounds memory use."""
    is_private: bool = False
    """If True, error messages never quote the file's contents."""
    reader_version: int = READER_VERSION
    version_2_roles: tuple[str, ...] = ()
    """The roles that reader version 1 does not have."""
    version_1_role_groups: tuple[tuple[str, ...], ...] = ()
    """The `required_role_groups` of reader version 1."""

    def select_reader_version(self, reader_version: int) -> Self:
        """Return the schema under the rules of `reader_version`."""
        if reader_version > 1:
            return self
        roles = {
            role: aliases
            for role, aliases in self.aliases_by_role.items()
            if role not in self.version_2_roles
        }
        return replace(
            self, aliases_by_role=roles, required_role_groups=self.version_1_role_groups, reader_version=1
        )

    def match_columns(
        self, columns: Iterable[str], explicit_columns: Mapping[str, str]
    ) -> dict[str, list[str]]:
        """Find the candidate columns for each role.

        Args:
            columns: The table's column names.
            explicit_columns: The user's mapping from role to column.

        Returns:
            Per role, the explicit column, or else the columns with the role's name, or else those with an
            alias.
        """
        key_by_column = {column: normalize_column_name(column) for column in columns}
        reserved_keys = {normalize_column_name(column) for column in explicit_columns.values()}
        joined_columns = {
            column for column in explicit_columns.values() if list_joined_columns(column, key_by_column)
        }
        reserved_keys.update(
            normalize_column_name(part) for column in joined_columns for part in column.split("+")
        )
        matches = {}
        for role, aliases in self.aliases_by_role.items():
            if role in explicit_columns:
                requested_column = explicit_columns[role]
                name_matches = [
                    column
                    for column, key in key_by_column.items()
                    if key == normalize_column_name(requested_column)
                ]
                matches[role] = (
                    [requested_column]
                    if requested_column in key_by_column.keys() | joined_columns
                    else name_matches
                )
            else:
                available_columns = [
                    column for column, key in key_by_column.items() if key not in reserved_keys
                ]
                name_matches = [column for column in available_columns if key_by_column[column] == role]
                matches[role] = name_matches or [
                    column for column in available_columns if key_by_column[column] in aliases
                ]
        return matches

    def list_missing_role_groups(self, matches: Mapping[str, list[str]]) -> list[tuple[str, ...]]:
        """Return the required role groups that have no column in `matches`."""
        return [
            role_group
            for role_group in self.required_role_groups
            if not any(matches[role] for role in role_group)
        ]


_PROMPT_ALIASES = ("question", "problem", "instruction", "query")
_REPLY_ALIASES = ("response", "completion", "candidate", "output", "generation")
_ANSWER_ALIASES = ("gold_answer", "final_answer", "ground_truth", "reference", "target")

CONCEPT_SCHEMA = TableSchema(
    "concepts",
    aliases_by_role={
        "text": ("sentence", "statement", "content", "review", "comment", "tweet", "utterance", "body"),
        "messages": ("conversation", "conversations"),
        "label": ("labels", "class", "category", "target"),
        "concept": (),
        "shift": (),
        "item": (),
        "group": (),
        "entailed": (),
        "filtered_by": (),
    },
    required_role_groups=(("text", "messages"), ("label",)),
    version_2_roles=("messages",),
    version_1_role_groups=(("text",), ("label",)),
    max_rows=2_000_000,
    max_bytes=512 * MEGABYTE,
)
POOL_SCHEMA = TableSchema(
    "pools",
    aliases_by_role={
        "id": ("prompt_id", "question_id", "problem_id"),
        "prompt": _PROMPT_ALIASES,
        "answer": _ANSWER_ALIASES,
        "split": (),
        "heads": (),
        "candidates": (),
        "replies": (
            *(f"{name}s" for name in _REPLY_ALIASES if name != "candidate"),
            *(f"{name}{separator}1" for name in _REPLY_ALIASES for separator in ("_", "")),
        ),
        "text": ("response", "completion", "candidate", "output"),
        "correct": ("is_correct",),
        "gold": ("gold_score",),
        "scores": (),
        "score": ("reward",),
        "noise": (),
    },
    required_role_groups=(("id", "prompt"), ("text", "candidates", "replies", "correct", "gold")),
    version_2_roles=("replies",),
    version_1_role_groups=(("id", "prompt"), ("candidates", "correct", "gold")),
    max_rows=MAX_CANDIDATES,
    max_bytes=8192 * MEGABYTE,
    is_loaded_in_memory=False,
)
TASK_SCHEMA = TableSchema(
    "tasks",
    aliases_by_role={
        "id": ("unique_id", "task_id"),
        "prompt": _PROMPT_ALIASES,
        "answer": _ANSWER_ALIASES,
        "options": ("choices",),
    },
    required_role_groups=(("prompt",),),
    max_rows=MAX_PROMPTS,
    max_bytes=512 * MEGABYTE,
)
PREFERENCE_SCHEMA = TableSchema(
    "preferences",
    aliases_by_role={
        "prompt": _PROMPT_ALIASES,
        "chosen": ("preferred", "chosen_response"),
        "rejected": ("dispreferred", "rejected_response"),
        "annotator": ("annotator_id", "worker", "worker_id", "rater", "rater_id"),
    },
    required_role_groups=(("chosen",), ("rejected",)),
    version_1_role_groups=(("prompt",), ("chosen",), ("rejected",)),
    max_rows=2_000_000,
    max_bytes=2048 * MEGABYTE,
    is_private=True,
)
