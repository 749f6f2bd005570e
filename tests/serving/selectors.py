"""A selector that parses each candidate's text as its reward, and a worker process that uses it."""

import itertools
import json
import os
import time
from contextlib import suppress

from probeshift.errors import BudgetExhausted
from probeshift.privacy import noise  # noqa: F401  (preloaded, so that forked workers start immediately)
from probeshift.privacy.budget import Budget
from probeshift.privacy.ledger import OpenEvent
from probeshift.privacy.shared_ledger import SharedLedger
from probeshift.serving.selector import BudgetedSelector

CANDIDATES = ["0.1", "0.4", "0.7", "0.9"]


def parse_scores(prompt, replies):
    return [float(reply) for reply in replies]


def open_ledger(path, privacy):
    ledger = SharedLedger(path, OpenEvent.from_settings(privacy, "test", simulated=False, proven=True))
    ledger.create_file()
    return ledger


def open_selector(path, privacy, name="privitp", scorer=parse_scores, n=4, method_version=None):
    ledger, mechanism = open_ledger(path, privacy), privacy.build_mechanism(name, n)
    budget = Budget(ledger, mechanism, privacy.get_max_query_epsilon(name), method_version)
    return BudgetedSelector(ledger, budget, scorer, n=n, reward_max=privacy.reward_max)


def serve_until_exhausted(path, privacy, worker_index, delay_seconds):
    """Answer until the budget is exhausted, logging each answer immediately after its release."""

    def score_with_delay(prompt, replies):
        time.sleep(delay_seconds)
        return parse_scores(prompt, replies)

    selector = open_selector(path, privacy, scorer=score_with_delay)
    log_descriptor = os.open(path.with_name("released.jsonl"), os.O_WRONLY | os.O_APPEND | os.O_CREAT)
    with suppress(BudgetExhausted):
        for count in itertools.count():
            # Every third request id is also used by other workers.
            request_id = f"{worker_index}-{count}" if count % 3 else f"common-{worker_index // 4}-{count}"
            answer = selector.answer("prompt", CANDIDATES, request_id)
            os.write(
                log_descriptor,
                json.dumps([request_id, answer.index, answer.accepted_at, answer.threshold]).encode() + b"\n",
            )
