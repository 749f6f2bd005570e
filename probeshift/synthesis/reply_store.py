"""On-disk storage of a pool's replies while they arrive from an endpoint."""

import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

from probeshift.errors import InputError

# Exclusive locking keeps a second command out, and lets the write-ahead log work on network file systems.
_SCHEMA = """
PRAGMA locking_mode = EXCLUSIVE;
PRAGMA journal_mode = WAL;
PRAGMA synchronous = NORMAL;
CREATE TABLE IF NOT EXISTS replies (
    task_key TEXT, reply_index INTEGER, text TEXT, is_finished INTEGER, PRIMARY KEY (task_key, reply_index)
);
"""


class ReplyStore:
    """Replies by task key and index. Each is committed on arrival, and an index holds at most one."""

    def __init__(self, connection: sqlite3.Connection) -> None:
        self._connection = connection

    def add_reply(self, task_key: str, reply_index: int, text: str, is_finished: bool) -> None:
        """Store one reply."""
        self._connection.execute(
            "INSERT INTO replies VALUES (?, ?, ?, ?)", (task_key, reply_index, text, is_finished)
        )

    def list_missing_indices(self, task_key: str, count: int) -> list[int]:
        """Return the indices below `count` that have no reply, in ascending order."""
        rows = self._connection.execute("SELECT reply_index FROM replies WHERE task_key = ?", (task_key,))
        return sorted(set(range(count)) - {reply_index for (reply_index,) in rows})

    def read_replies(self, task_key: str, count: int) -> list[tuple[str, bool]]:
        """Return (text, is_finished) of the replies with an index below `count`, in index order."""
        rows = self._connection.execute(
            "SELECT text, is_finished FROM replies WHERE task_key = ? AND reply_index < ? ORDER BY reply_index",
            (task_key, count),
        )
        return [(text, bool(is_finished)) for text, is_finished in rows]


@contextmanager
def open_reply_store(output_path: Path) -> Iterator[ReplyStore]:
    """Open the store next to `output_path`, and delete it if the block succeeds.

    Args:
        output_path: The pool that the block writes.

    Yields:
        The store, with the replies of any interrupted command.

    Raises:
        InputError: The store is locked, corrupt or not writable.
    """
    path = output_path.with_name(f"{output_path.name}.replies")
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        with closing(sqlite3.connect(path, timeout=0, autocommit=True)) as connection:
            connection.executescript(_SCHEMA)
            yield ReplyStore(connection)
    except sqlite3.DatabaseError as error:
        if error.sqlite_errorcode == sqlite3.SQLITE_BUSY:
            raise InputError(f"Another command is writing {output_path}.", "Wait for it to finish.") from None
        raise InputError(
            f"Cannot use the saved replies in {path}: {error}.",
            "Check the free disk space and permissions. If the file is corrupt, delete it to start again.",
        ) from None
    path.unlink()
