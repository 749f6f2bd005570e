"""An upper bound on the Hub client's timeouts."""

lazy from huggingface_hub import constants

# The client passes its connect timeout to `selectors`, which overflows above 2**31 ms (about 25 days).
_MAX_TIMEOUT_SECONDS = 24 * 60 * 60


def clamp_hub_timeouts() -> None:
    """Limit HF_HUB_ETAG_TIMEOUT and HF_HUB_DOWNLOAD_TIMEOUT to one day in this process.

    Call it before any Hub request. The client prefers these settings to an `etag_timeout` argument, and
    `datasets` uses the same client.
    """
    constants.HF_HUB_ETAG_TIMEOUT = min(constants.HF_HUB_ETAG_TIMEOUT, _MAX_TIMEOUT_SECONDS)
    constants.HF_HUB_DOWNLOAD_TIMEOUT = min(constants.HF_HUB_DOWNLOAD_TIMEOUT, _MAX_TIMEOUT_SECONDS)
