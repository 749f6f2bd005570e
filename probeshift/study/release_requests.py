"""Private selection over a JSON Lines stream of requests."""

import json
from collections.abc import Iterable, Iterator
from dataclasses import asdict
from typing import Any

from probeshift.errors import InputError
lazy from probeshift.study.release import build_policy_sampler, read_release_plan
lazy from probeshift.study.selector import Selector

REQUEST_SYNTAX = '{"id": "r1", "prompt": "...", "candidates": ["...", "..."]}'


def answer_requests(
    plan_name: str, lines: Iterable[bytes], *, policy: str | None, max_new_tokens: int, device: str | None
) -> Iterator[dict[str, Any]]:
    """Select one candidate per request, charging the plan's privacy budget.

    Args:
        plan_name: A study name, or the path of a frozen plan.
        lines: One request per line, as in `REQUEST_SYNTAX`.
        policy: The model that samples candidates for requests without any.
        max_new_tokens: The token limit of `policy`.
        device: The compute device.

    Yields:
        The request's `id` and the answer's fields, before the next line is read.

    Raises:
        InputError: The plan or a request is invalid.
        BudgetExhausted: The next query's worst-case cost exceeds the remaining budget.
    """
    selector = Selector.open(read_release_plan(plan_name), device=device)
    sampler = build_policy_sampler(policy, device, max_new_tokens) if policy else None
    for line_number, line in enumerate(lines, start=1):
        if not line.strip():
            continue
        try:
            request = _parse_request(line)
            candidates = request.get("candidates", sampler)
            if candidates is None:
                raise InputError(
                    "This request has no candidates.", "Add `candidates`, or pass --policy MODEL."
                )
            request_id = request.get("id")
            answer = selector.answer(
                request["prompt"], candidates, str(request_id) if type(request_id) is int else request_id
            )
        except InputError as error:
            raise InputError(f"Line {line_number}: {error.message}", error.hint) from None
        yield {"id": request_id, **asdict(answer)}


def _parse_request(line: bytes) -> dict[str, Any]:
    try:
        request = json.loads(line)
    except ValueError:
        request = None
    # Unknown keys are rejected: with a misspelled `id`, every retry would be charged again.
    if not isinstance(request, dict) or not {"prompt"} <= set(request) <= {"id", "prompt", "candidates"}:
        raise InputError(
            "This is not a request.", f"Write one per line, with no other keys: {REQUEST_SYNTAX}"
        )
    return request
