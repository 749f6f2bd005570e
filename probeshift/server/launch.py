"""Start-up of the server: validation, the listening socket and uvicorn."""

import logging
import socket
from collections.abc import Callable
from contextlib import suppress

import uvicorn
from yarl import URL

from probeshift.endpoint.client import EndpointClient, is_loopback_host, read_api_key
from probeshift.errors import InputError
from probeshift.server.config import MAX_CANDIDATE_COUNT, SERVER_API_KEY_VARIABLE, ServerSettings
lazy from probeshift.server.app import create_app
lazy from probeshift.study.selector import Selector

# Above the 60 seconds for which common load balancers reuse an idle connection.
_KEEPALIVE_SECONDS = 75


def run_server(
    open_selector: Callable[[], Selector],
    settings: ServerSettings,
    host: str,
    port: int,
    on_ready: Callable[[str, Selector], None],
) -> None:
    """Serve until SIGINT or SIGTERM, and then finish the requests in progress.

    Args:
        open_selector: Loads the head. It is called after the address and `settings` are validated.
        settings: The upstream and the limits.
        host: The address to bind.
        port: The port to bind. 0 selects a free one.
        on_ready: Called with the base URL and the selector, once connections are accepted.

    Raises:
        InputError: `host` is not loopback and no API key is set, the address is unavailable, the upstream
            URL is invalid, or the selector's `n` exceeds `MAX_CANDIDATE_COUNT`.
    """
    api_key = read_api_key(SERVER_API_KEY_VARIABLE)
    if not (api_key or is_loopback_host(host)):
        raise InputError(
            f"--host {host!r} is not a loopback address, so anyone who reaches it could use the head.",
            f"Set {SERVER_API_KEY_VARIABLE} to the key that clients must send.",
        )
    upstream_url = EndpointClient(settings.upstream_url, settings.timeout_seconds).base_url
    if upstream_url.port == port and is_loopback_host(upstream_url.host or ""):
        raise InputError(f"--upstream and --port both use port {port}.", "Choose another --port.")
    with _open_listener(host, port) as listener:
        selector = open_selector()
        if selector.n > MAX_CANDIDATE_COUNT:
            raise InputError(
                f"`release.n` must be at most {MAX_CANDIDATE_COUNT} for a server, got {selector.n}.",
                "Amend the plan.",
            )
        server = create_server(selector, settings, api_key)
        logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s")
        on_ready(
            str(URL.build(scheme="http", host=host, port=listener.getsockname()[1], path="/v1")), selector
        )
        with suppress(KeyboardInterrupt):
            server.run([listener])


def create_server(selector: Selector, settings: ServerSettings, api_key: str | None) -> uvicorn.Server:
    """Return an unstarted server for `create_app`. It writes no access log."""
    config = uvicorn.Config(
        create_app(selector, settings, api_key),
        lifespan="on",
        ws="none",
        log_config=None,
        access_log=False,
        server_header=False,
        proxy_headers=False,
        timeout_keep_alive=_KEEPALIVE_SECONDS,
    )
    return uvicorn.Server(config)


def _open_listener(host: str, port: int) -> socket.socket:
    try:
        listener = socket.create_server(
            (host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET
        )
    except OSError as error:
        raise InputError(
            f"Cannot listen on {host} port {port}: {error.strerror}.", "Choose another --host or --port."
        ) from None
    # Accepted connections inherit this. Without it, a response's body waits for the ACK of its headers.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener
