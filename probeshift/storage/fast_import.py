"""The `git fast-import` stream of an anonymized history."""

import os
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple


class CommitSnapshot(NamedTuple):
    """The state of selected directories after one commit."""

    commit: str
    parents: list[str]
    files: dict[str, str]
    """The blob id at each path."""


def generate_import_stream(
    snapshots: Sequence[CommitSnapshot], blobs: Mapping[str, bytes]
) -> Iterator[bytes]:
    """Yield `git fast-import` input. Numbered messages keep commits with equal content distinct."""
    marks = {
        name: mark
        for mark, name in enumerate([*blobs, *(snapshot.commit for snapshot in snapshots)], start=1)
    }
    for blob, content in blobs.items():
        yield b"blob\nmark :%d\ndata %d\n%b\n" % (marks[blob], len(content), content)
    for step, (commit, parents, files) in enumerate(snapshots, start=1):
        lines = ["reset refs/heads/main", "commit refs/heads/main", f"mark :{marks[commit]}"]
        lines += ["committer Anonymous <> 946684800 +0000", "data <<END", f"Step {step}", "END"]
        lines += [f"{'merge' if index else 'from'} :{marks[parent]}" for index, parent in enumerate(parents)]
        lines.append("deleteall")
        for path, blob in files.items():
            quoted = "".join(f"\\{byte:03o}" for byte in os.fsencode(path))
            lines.append(f'M 100644 :{marks[blob]} "{quoted}"')
        yield "\n".join([*lines, "", ""]).encode()
