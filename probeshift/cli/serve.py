"""`serve`: private Best-of-N behind an OpenAI-compatible API."""

from pathlib import Path
from typing import Annotated

import typer

from probeshift.cli.output import DeviceOption, JsonFlag, print_json, print_stdout
from probeshift.errors import InputError
from probeshift.server.config import MAX_CANDIDATE_COUNT, SERVER_API_KEY_VARIABLE, ServerSettings
lazy from probeshift.server.launch import run_server
lazy from probeshift.serving.config import DEFAULT_CANDIDATE_COUNT
lazy from probeshift.study.release import read_release_plan
lazy from probeshift.study.selector import Selector


def serve_answers(
    upstream: Annotated[
        str,
        typer.Option(
            metavar="URL", help="The policy's OpenAI-compatible base URL. It receives PROBESHIFT_API_KEY."
        ),
    ],
    name: Annotated[
        str | None,
        typer.Argument(metavar="[NAME]", help="The study's name, or the path of a frozen plan (vN.toml)."),
    ] = None,
    head: Annotated[
        Path | None, typer.Option(metavar="FILE", help="A released or public head, in place of NAME.")
    ] = None,
    host: Annotated[
        str, typer.Option(help=f"The address to bind. Any but loopback requires {SERVER_API_KEY_VARIABLE}.")
    ] = "127.0.0.1",
    port: Annotated[
        int, typer.Option(min=0, max=65535, help="The port to bind; 0 selects a free one.")
    ] = 8100,
    model: Annotated[
        str | None, typer.Option(help="The upstream model for every request. Default: the client's choice.")
    ] = None,
    candidate_count: Annotated[
        int | None,
        typer.Option(
            "--n", min=1, max=MAX_CANDIDATE_COUNT, help="With --head: replies per request. Default: 16."
        ),
    ] = None,
    gumbel_scale: Annotated[
        float | None, typer.Option(help="With --head: the scale of Gumbel noise on the scores. Default: 0.")
    ] = None,
    max_new_tokens: Annotated[
        int, typer.Option(min=1, help="Maximum tokens per reply. A client may request fewer.")
    ] = ServerSettings.max_new_tokens,
    max_body_bytes: Annotated[
        int, typer.Option(min=1, help="Maximum size of a request body.")
    ] = ServerSettings.max_body_bytes,
    max_concurrency: Annotated[
        int, typer.Option(min=1, help="Maximum chat requests in progress.")
    ] = ServerSettings.max_concurrency,
    timeout: Annotated[
        int, typer.Option(min=1, max=86_400, help="Seconds to wait for a request's upstream replies.")
    ] = ServerSettings.timeout_seconds,
    device: DeviceOption = None,
    as_json: JsonFlag = False,
) -> None:
    """Serve an OpenAI-compatible API that selects among an upstream's replies privately."""
    if (name is None) == (head is None):
        raise InputError("The server needs one reward head.", "Pass either a study's NAME or --head FILE.")
    if name is not None and (candidate_count is not None or gumbel_scale is not None):
        raise InputError(
            "--n and --gumbel-scale apply only to --head.", "A study's frozen plan sets them in [release]."
        )

    def open_selector() -> Selector:
        if head is None:
            return Selector.open(read_release_plan(str(name)), device=device, allow_release=False)
        return Selector.from_head(
            head,
            n=candidate_count or DEFAULT_CANDIDATE_COUNT,
            gumbel_scale=gumbel_scale or 0.0,
            device=device,
        )

    def print_address(url: str, selector: Selector) -> None:
        if as_json:
            print_json({"url": url, "mechanism": selector.mechanism, "n": selector.n})
        else:
            print_stdout(f"Serving {selector.mechanism} with n = {selector.n} at {url}")

    settings = ServerSettings(upstream, model, max_new_tokens, max_body_bytes, max_concurrency, timeout)
    run_server(open_selector, settings, host, port, print_address)
