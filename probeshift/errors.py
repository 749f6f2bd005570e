"""The exception hierarchy and the process exit codes."""

from enum import IntEnum


class ExitCode(IntEnum):
    SUCCESS = 0
    VIOLATION = 1
    BAD_INPUT = 2
    INCOMPLETE = 3
    BUDGET_EXHAUSTED = 4
    INTERNAL_ERROR = 5


class ProbeShiftError(Exception):
    """An error that the user can fix. It is printed without a traceback.

    Args:
        message: The cause.
        hint: The fix.
    """

    exit_code = ExitCode.BAD_INPUT

    def __init__(self, message: str, hint: str = "") -> None:
        super().__init__(message, hint)
        self.message = message
        self.hint = hint

    def __str__(self) -> str:
        return f"{self.message} {self.hint}".strip()


class InputError(ProbeShiftError):
    """Invalid usage, or an invalid file, setting or model."""


class UnsupportedFormatError(InputError):
    """A stored file has a `format` that this release does not read."""

    @classmethod
    def from_version(cls, origin: str, version: object, supported_versions: str) -> UnsupportedFormatError:
        """Return the error for the file `origin`. `supported_versions` is text such as `1 or 2`."""
        return cls(
            f"{origin} has format {version!r:.40}; this release reads format {supported_versions}.",
            "If a later release wrote the file, upgrade ProbeShift.",
        )


class UnknownComponentError(InputError):
    """A component name or method version is not registered in this release."""


class InvalidRequestError(InputError):
    """A selection request is malformed. The message holds nothing private."""


class RequestConflictError(InvalidRequestError):
    """A request id was already used with different content."""


class HeldOutDataError(InputError):
    """An exploration would access rows that a study holds out."""


class IncompleteError(ProbeShiftError):
    """The work has not finished, or could not be checked."""

    exit_code = ExitCode.INCOMPLETE


class BudgetExhausted(ProbeShiftError):
    """The next query's worst-case cost exceeds the remaining privacy budget."""

    exit_code = ExitCode.BUDGET_EXHAUSTED


def format_error(error: BaseException) -> str:
    """Return the error's message, prefixed with its type unless it is a `ProbeShiftError`."""
    return str(error) if isinstance(error, ProbeShiftError) else f"{type(error).__name__}: {error}"
