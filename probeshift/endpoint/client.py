"""Single requests to an OpenAI-compatible server.

Only the given key is sent: no OPENAI_* variable, .netrc entry or cookie is read, and no redirect is followed.
"""

import ipaddress
import os
import sys
import urllib.request
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, Self
lazy import resource

import aiohttp
from pydantic_core import from_json, to_json
from yarl import URL

from probeshift.endpoint.completions import Completion, parse_completion
from probeshift.endpoint.failures import EndpointError, parse_http_error
from probeshift.errors import InputError

API_KEY_VARIABLE = "PROBESHIFT_API_KEY"
MAX_RESPONSE_BYTES = 2**26
_MIN_OPEN_FILE_LIMIT = 8192
_CONNECT_TIMEOUT_SECONDS = 30
# Below the 5 seconds after which uvicorn and llama.cpp close an idle connection.
_KEEPALIVE_SECONDS = 4


def read_api_key(variable: str) -> str | None:
    """Return the key in the environment variable `variable`, or raise InputError if no header can hold it."""
    key = os.environ.get(variable, "").strip()
    if not (key.isascii() and key.isprintable()):
        raise InputError(f"{variable} contains a non-ASCII or control character.", "Copy the key again.")
    return key or None


def is_loopback_host(host: str) -> bool:
    """Return whether `host` is `localhost` or a loopback address. No name is resolved."""
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"


class EndpointClient:
    """A connection pool to one server, open inside `async with`. It never retries a failed request.

    Args:
        url: The base URL, such as `http://127.0.0.1:8000/v1`.
        timeout_seconds: The time limit of one request.

    Raises:
        InputError: `url` or the key in `PROBESHIFT_API_KEY` is invalid.
    """

    def __init__(self, url: str, timeout_seconds: float) -> None:
        self.base_url = _parse_base_url(url)
        self._timeout_seconds = timeout_seconds
        self._api_key = read_api_key(API_KEY_VARIABLE)
        host = self.base_url.host or ""
        uses_proxy = not (is_loopback_host(host) or urllib.request.proxy_bypass(host))
        self._proxy = urllib.request.getproxies().get(self.base_url.scheme) if uses_proxy else None
        self._token_limit_parameter = "max_tokens"

    async def __aenter__(self) -> Self:
        _raise_open_file_limit()
        headers = {"Content-Type": "application/json"}
        if self._api_key and not self.base_url.user:
            headers["Authorization"] = f"Bearer {self._api_key}"
        self._session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=_KEEPALIVE_SECONDS),
            headers=headers,
            cookie_jar=aiohttp.DummyCookieJar(),
            timeout=aiohttp.ClientTimeout(total=self._timeout_seconds, sock_connect=_CONNECT_TIMEOUT_SECONDS),
            proxy=self._proxy,
        )
        return self

    async def __aexit__(self, *exception_info: object) -> None:
        await self._session.close()

    async def create_completion(self, parameters: Mapping[str, Any], max_tokens: int) -> Completion:
        """Request a chat completion.

        Args:
            parameters: The request body, without its token limit.
            max_tokens: The token limit of each reply.

        Returns:
            The replies and token counts.

        Raises:
            EndpointError: The request failed, or the response is not a chat completion.
        """
        name = self._token_limit_parameter
        try:
            body = await self.send_request("chat/completions", {**parameters, name: max_tokens})
        except EndpointError as error:
            rejected_name = error.find_rejected_parameter((name,))
            is_name_rejected = error.parameter == name or "max_completion_tokens" in error.message
            if rejected_name != "max_tokens" or not is_name_rejected:
                raise
            # Some models require this name and some servers ignore it, so it is only a fallback.
            body = await self.send_request(
                "chat/completions", {**parameters, "max_completion_tokens": max_tokens}
            )
            self._token_limit_parameter = "max_completion_tokens"
        return parse_completion(body)

    async def send_request(self, path: str, body: Mapping[str, Any] | None = None) -> Any:
        """Send one request.

        Args:
            path: Relative to the base URL.
            body: The JSON body of a POST request. None sends a GET request.

        Returns:
            The parsed JSON response, or its text if it is not JSON.

        Raises:
            EndpointError: The connection failed or timed out, or the server returned an error.
        """
        url = self.base_url.joinpath(path).with_query(self.base_url.query)
        method, data = ("GET", None) if body is None else ("POST", to_json(body))
        content = bytearray()
        try:
            async with self._session.request(method, url, data=data, allow_redirects=False) as response:
                async for chunk in response.content.iter_any():
                    content += chunk
                    if len(content) > MAX_RESPONSE_BYTES:
                        raise EndpointError("malformed", f"the body exceeds {MAX_RESPONSE_BYTES:,} bytes")
        except TimeoutError:
            raise EndpointError("timeout", f"no response within {self._timeout_seconds:g} s") from None
        except aiohttp.ClientError as error:
            raise EndpointError("connection", str(error) or type(error).__name__) from None
        result = _parse_body(content.decode(errors="replace"))
        if response.status == 200 and not (isinstance(result, dict) and result.get("error")):
            return result
        failure = parse_http_error(response.status, response.headers, result)
        if self._api_key:
            failure.message = failure.message.replace(self._api_key, f"[{API_KEY_VARIABLE}]")
        raise failure


def _raise_open_file_limit() -> None:
    """Each request in flight needs a socket, and the default soft limit is 256 on macOS."""
    if sys.platform != "win32":
        soft_limit, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
        if 0 <= soft_limit < _MIN_OPEN_FILE_LIMIT:
            new_limit = min(hard_limit, _MIN_OPEN_FILE_LIMIT) if hard_limit >= 0 else _MIN_OPEN_FILE_LIMIT
            with suppress(ValueError, OSError):
                resource.setrlimit(resource.RLIMIT_NOFILE, (new_limit, hard_limit))


def _parse_body(text: str) -> Any:
    try:
        return from_json(text)
    except ValueError:
        return text


def _parse_base_url(text: str) -> URL:
    try:
        url = URL(text)
    except ValueError:
        url = URL()
    if url.scheme not in ("http", "https") or not url.host:
        raise InputError(
            f"{text!r} is not an endpoint URL.", "Specify the base URL, such as https://HOST/v1."
        )
    path = url.path.rstrip("/").removesuffix("/chat/completions")
    return url.with_path(path, keep_query=True)
