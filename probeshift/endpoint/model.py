"""A model that a server runs, as given on the command line."""

from dataclasses import dataclass

lazy from probeshift.endpoint.client import EndpointClient

DEFAULT_CONCURRENCY = 512
"""Twice a typical server's batch, so that a queued request fills each free slot at once."""
FIRST_MAX_ATTEMPTS = 6
"""For a command's first request: about 15 seconds of backoff."""
MAX_ATTEMPTS = 17
"""For later requests: about 10 minutes of backoff, in which a server can restart."""
_TIMEOUT_SECONDS = 3600  # A request may wait in the server's queue.


@dataclass(frozen=True)
class EndpointModel:
    url: str
    name: str
    concurrency: int = DEFAULT_CONCURRENCY

    @property
    def provenance(self) -> dict[str, str]:
        """The model metadata that is stored in a pool. It omits the URL, which may be private."""
        return {"model": self.name, "source": "endpoint"}

    def create_client(self) -> EndpointClient:
        """Return an unopened client, or raise InputError if `url` is invalid."""
        return EndpointClient(self.url, _TIMEOUT_SECONDS)
