"""`run_task` under a running Textual app, where `sys.stderr.fileno()` is -1."""

import asyncio
import multiprocessing
import os
import time

import pytest
from textual.app import App

from probeshift.errors import InputError
from probeshift.plan.serialization import InvalidPlanError
from probeshift.study.project import Study
from probeshift.study.subprocess_tasks import run_task


def execute_action(study, action):
    if action == "raise":
        raise InvalidPlanError("draft.toml", {"seed": "is negative"})
    if action == "exit":
        os._exit(1)
    if action == "sleep":
        time.sleep(600)
    return study.name, os.getpid()


def test_task_returns_raises_and_is_terminated_on_cancellation(tmp_path):
    async def run_tasks(study):
        async with App().run_test():
            name, pid = await run_task(study, execute_action, "return")
            assert name == "tiny" and pid != os.getpid()
            with pytest.raises(InputError, match="seed: is negative"):
                await run_task(study, execute_action, action="raise")
            with pytest.raises(InputError, match="execute_action failed"):
                await run_task(study, execute_action, "exit")
            with pytest.raises(TimeoutError):
                await asyncio.wait_for(run_task(study, execute_action, "sleep"), 0.5)
            async with asyncio.timeout(30):
                while multiprocessing.active_children():
                    await asyncio.sleep(0.05)

    asyncio.run(run_tasks(Study(tmp_path, "tiny")))
