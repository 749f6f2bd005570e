"""Incremental reading of an append-only JSON Lines file."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import BinaryIO


@dataclass
class JsonlTail:
    """A read position at the end of the last consumed line."""

    offset: int = 0
    last_line: bytes = b""

    def is_intact(self, stream: BinaryIO) -> bool:
        """Return whether the last consumed line is unchanged, which detects truncation and rewriting."""
        stream.seek(self.offset - len(self.last_line))
        return stream.read(len(self.last_line)) == self.last_line

    def peek_lines(self, stream: BinaryIO) -> Iterator[bytes]:
        """Yield the newline-terminated lines after `offset` without consuming them."""
        stream.seek(self.offset)
        return (line for line in stream if line.endswith(b"\n"))

    def read_lines(self, stream: BinaryIO) -> Iterator[bytes]:
        """Consume and yield the newline-terminated lines after `offset`."""
        for line in self.peek_lines(stream):
            self.consume_line(line)
            yield line

    def consume_line(self, line: bytes) -> None:
        """Advance `offset` past `line`."""
        self.offset += len(line)
        self.last_line = line
