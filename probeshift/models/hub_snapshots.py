"""Reading a model's headers from the Hub, and downloading one commit's files completely."""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from glob import escape
from pathlib import Path

import huggingface_hub as hub
from huggingface_hub import constants as hub_constants
from huggingface_hub import errors as hub_errors

from probeshift.data.hub_timeouts import clamp_hub_timeouts
from probeshift.errors import InputError
from probeshift.models.download_progress import report_download
from probeshift.models.model_files import (
    DOWNLOAD_PATTERNS,
    REJECTED_FILE_NAMES,
    VOCABULARY_PATTERNS,
    TensorHeader,
    TensorHeaders,
    build_missing_config_error,
    list_matching_files,
    list_referenced_weight_names,
    list_weight_files,
    read_tensor_headers,
)

# The base class of request errors, from the HTTP library that huggingface_hub uses.
_HTTP_ERROR = hub_errors.HTTPError  # type: ignore[attr-defined]


def fetch_config(spec: str) -> Path:
    """Download config.json of `ID` or `ID@REVISION` and return its directory, or raise `InputError`."""
    repository, _, revision = spec.partition("@")
    clamp_hub_timeouts()
    with _translate_hub_errors(spec):
        return Path(hub.hf_hub_download(repository, "config.json", revision=revision or None)).parent


def fetch_headers(spec: str) -> tuple[Path, TensorHeaders]:
    """Download the config of `ID` or `ID@REVISION`, and read its tensor headers without its weights.

    Returns:
        The snapshot directory, whose name is the commit, and the headers.

    Raises:
        InputError: If the Hub does not supply the model, or it has no safetensors weights.
    """
    repository, directory = spec.partition("@")[0], fetch_config(spec)
    if _has_all_weights(directory):
        return directory, read_tensor_headers(directory)
    with _translate_hub_errors(spec):
        _download_files(repository, directory.name, ["config.json", *REJECTED_FILE_NAMES])
        # The default of `timeout` was bound on import, before it was clamped.
        files = hub.get_safetensors_metadata(
            repository, revision=directory.name, timeout=hub_constants.HF_HUB_DOWNLOAD_TIMEOUT
        ).files_metadata.values()
    return directory, {
        name: TensorHeader(tensor.shape, tensor.dtype)
        for file in files
        for name, tensor in file.tensors.items()
    }


def fetch_snapshot(
    repository: str, commit: str, *, needs_weights: bool = True, optional_files: Sequence[str] = ()
) -> Path:
    """Return the directory of `commit` in the Hub cache, after downloading the files that it lacks.

    Args:
        repository: The Hub id.
        commit: The full commit id.
        needs_weights: False downloads only the config and the tokenizer.
        optional_files: Files that a model need not have, but that change the caller's result if it does.

    Returns:
        The snapshot directory.

    Raises:
        InputError: If a file is missing, or may be, and the Hub is unreachable.
    """
    patterns = [pattern for pattern in DOWNLOAD_PATTERNS if needs_weights or ".safetensors" not in pattern]
    clamp_hub_timeouts()
    with _translate_hub_errors(repository):
        # With the commit's file list in the cache, this makes no request unless a file is missing.
        directory = _download_files(repository, commit, patterns)
        names = list_referenced_weight_names(directory)
        if needs_weights and names and not _has_all_weights(directory):
            _download_files(repository, commit, list(map(escape, names)))
    if needs_weights and not _has_all_weights(directory):
        raise _build_unreachable_error(repository)
    if not _has_file_list(repository, commit):  # offline, and another program fetched some of the files
        if not list_matching_files(directory, VOCABULARY_PATTERNS):
            raise _build_unreachable_error(repository)
        for name in optional_files:
            if hub.try_to_load_from_cache(repository, name, revision=commit) is None:
                raise InputError(
                    f"The Hub cache lacks {name} of {repository}, and the Hub did not supply it.",
                    "Run this once with a connection and without HF_HUB_OFFLINE.",
                )
    return directory


def _download_files(repository: str, commit: str, patterns: list[str]) -> Path:
    with report_download(repository) as tqdm_class:
        return Path(
            hub.snapshot_download(
                repository,
                revision=commit,
                allow_patterns=patterns,
                ignore_patterns="*/*",
                tqdm_class=tqdm_class,
            )
        )


def _has_file_list(repository: str, commit: str) -> bool:
    try:
        return bool(hub.get_cached_repo_tree(repository, revision=commit))
    except hub_errors.CachedRepoTreeNotFoundError:
        return False


def _has_all_weights(directory: Path) -> bool:
    weights = list_weight_files(directory)
    shard_match = re.search(r"-of-(\d+)", weights[0].name) if weights else None
    return len(weights) >= int(shard_match[1] if shard_match else 1) and all(map(Path.is_file, weights))


@contextmanager
def _translate_hub_errors(spec: str) -> Iterator[None]:
    """Convert huggingface_hub exceptions to `InputError`."""
    try:
        yield
    except hub_errors.GatedRepoError:
        raise InputError(
            f"The model {spec} is gated.", "Accept its terms on its Hub page, then run `hf auth login`."
        ) from None
    except hub_errors.RevisionNotFoundError:
        raise InputError(
            f"The Hub has no revision {spec}.", "After the @, give a branch, a tag or a full commit id."
        ) from None
    except hub_errors.RepositoryNotFoundError, hub_errors.HFValidationError:
        raise InputError(
            f"There is no model {spec}, as a directory or on the Hub.",
            "Check the spelling (OWNER/NAME). For a private model, run `hf auth login`.",
        ) from None
    except hub_errors.RemoteEntryNotFoundError:
        raise build_missing_config_error(spec) from None
    except hub_errors.NotASafetensorsRepoError:
        raise build_missing_weights_error(spec) from None
    except hub_errors.LocalEntryNotFoundError, hub_errors.OfflineModeIsEnabled, _HTTP_ERROR:
        raise _build_unreachable_error(spec) from None


def _build_unreachable_error(spec: str) -> InputError:
    return InputError(
        f"The model {spec} is not on this machine, and the Hub did not supply it.",
        "Check the spelling, your connection and HF_HUB_OFFLINE, or pass a local model directory.",
    )


def build_missing_weights_error(spec: str) -> InputError:
    """Return the error for a model `spec` that has no safetensors weights."""
    return InputError(
        f"{spec} has no model.safetensors, and pickled weights can run code when they are loaded.",
        "Use a revision that has safetensors weights (ID@REVISION), or convert it into a local directory.",
    )
