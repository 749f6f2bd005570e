"""Removal and detection of identifying information in a bundle for anonymous review."""

import getpass
import re
import socket
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from probeshift.audit.findings import AuditResult, Finding
from probeshift.data.locations import DataLocations
from probeshift.errors import InputError

# Account and host names that identify no person and also occur as ordinary words.
_GENERIC_NAMES = {"admin", "dev", "localhost", "root", "runner", "test", "ubuntu", "user"}
_EMAIL_ADDRESS = r"[\w.+-]{1,64}@[\w-]+(?:\.[\w-]+)*\.[A-Za-z]{2,}"
_ABSOLUTE_PATH = r"""(?:(?<![\w./~)\]>}*-])|(?<=\\[nrt]))(?:~?/[\w.-]+/|[A-Za-z]:[\\/]|\\\\\\\\\w)[^\s"']*"""
_EMAIL_OR_PATH_PATTERN = re.compile(rf"(?<![\w.+-]){_EMAIL_ADDRESS}|{_ABSOLUTE_PATH}")
_COMMIT_SEQUENCE_PATTERN = re.compile(r"[0-9a-f]{10}(, then [0-9a-f]{10})+")
_COMMIT_PATTERN = re.compile(r"commit [0-9a-f]{10}")


def redact_local_paths(text: str, locations: DataLocations) -> str:
    """Replace absolute paths in `text` with the names that the plan uses for them."""
    for name, path in sorted(locations.external_paths.items(), key=lambda pair: -len(pair[1])):
        text = text.replace(path, name)
    return text.replace(str(locations.root), ".")


def anonymize_audit(audit: AuditResult, locations: DataLocations) -> AuditResult:
    """Remove local paths from `audit`, and commit ids and ref names, which could identify a public repository."""

    def anonymize_finding(finding: Finding) -> Finding:
        actual = _COMMIT_SEQUENCE_PATTERN.sub("committed in that order", finding.found)
        actual = _COMMIT_PATTERN.sub("a commit", actual)
        planned = redact_local_paths(finding.planned, locations)
        return replace(finding, planned=planned, found=redact_local_paths(actual, locations))

    return AuditResult(list(map(anonymize_finding, audit.findings)), audit.examined.remove_ref_names())


def list_machine_identifiers(locations: DataLocations) -> list[str]:
    """Return this machine's host names, user name and local paths."""
    host = socket.gethostname()
    names = [
        host,
        host.partition(".")[0],
        str(Path.home()),
        str(locations.root),
        *locations.external_paths.values(),
    ]
    with suppress(KeyError, OSError):  # A container's account may have no name.
        names.append(getpass.getuser())
    return names


class AnonymityValidator:
    """Rejects text that could identify the authors. Hashed records cannot be redacted instead."""

    def __init__(self, names: Iterable[str], allowed: Iterable[str]) -> None:
        self._allowed = {text.casefold() for text in allowed}
        identifying_names = {
            name for name in names if len(name) > 2 and name.casefold() not in _GENERIC_NAMES | self._allowed
        }
        alternation = (
            "|".join(re.escape(name) for name in sorted(identifying_names, key=len, reverse=True)) or "(?!)"
        )
        # In JSON a name may follow an escape such as \n, whose letter is not part of the word.
        self._name_pattern = re.compile(
            rf"(?:(?<![^\W_])|(?<=\\[nrt]))(?:{alternation})(?![^\W_])", re.IGNORECASE
        )

    def validate_content(self, origin: str, content: bytes, *, is_author_written: bool) -> None:
        """Check `content` for identifying strings.

        Args:
            origin: The content's name in the error message.
            content: The bytes to check.
            is_author_written: Also reject any email address or absolute path. Pass False for corpora, which
                contain third parties' addresses.

        Raises:
            InputError: If `content` contains an identifying string that is not allowed.
        """
        text = content.decode(errors="replace")
        for pattern in (
            (_EMAIL_OR_PATH_PATTERN, self._name_pattern) if is_author_written else (self._name_pattern,)
        ):
            for match in pattern.finditer(text):
                if match[0].casefold() not in self._allowed:
                    raise InputError(
                        f"{origin} contains {match[0]!r}, which could identify you, so no bundle was made.",
                        "It cannot be removed without breaking the study's digests. If it identifies nobody, "
                        "pass it to --allow.",
                    )
