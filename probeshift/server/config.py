"""The server's settings and fixed limits."""

from dataclasses import dataclass

SERVER_API_KEY_VARIABLE = "PROBESHIFT_SERVER_API_KEY"
MAX_CANDIDATE_COUNT = 256
MAX_UPSTREAM_REQUESTS = 512
MAX_IDEMPOTENCY_KEY_LENGTH = 255
BODY_TIMEOUT_SECONDS = 30


@dataclass(frozen=True)
class ServerSettings:
    upstream_url: str
    model: str | None = None
    """The upstream model for every request. None forwards the client's choice."""
    max_new_tokens: int = 1024
    max_body_bytes: int = 2**20
    max_concurrency: int = 64
    timeout_seconds: int = 120
    """The time limit for all upstream requests of one client request."""
