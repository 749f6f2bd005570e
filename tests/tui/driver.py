"""A test driver that sends key presses to the app and reads the rendered screen."""

import asyncio
import time
from contextlib import asynccontextmanager
from dataclasses import dataclass

from textual.events import Key
from textual.pilot import Pilot

from probeshift_tui.app import ProbeShiftApp
from probeshift_tui.widgets.status_line import StatusLine

_TIMEOUT_SECONDS = 120
_KEY_CHARACTERS = {"space": " ", "enter": "\r", "tab": "\t"}


@dataclass
class AppDriver:
    pilot: Pilot
    key_press_count: int = 0

    @property
    def app(self):
        return self.pilot.app

    @property
    def screen(self):
        return "\n".join(strip.text for strip in self.app.screen._compositor.render_strips())

    @property
    def normalized_text(self):
        """The screen's text with whitespace and borders collapsed, so that phrases match across lines."""
        return " ".join(self.screen.replace("│", " ").split())

    async def press_keys(self, *keys):
        self.key_press_count += len(keys)
        for key in keys:
            self.app.post_message(Key(key, _KEY_CHARACTERS.get(key)))
            await self.drain_messages()

    async def drain_messages(self):
        """Wait until no widget has a pending message; Pilot's idle detection sleeps 20 ms to 1 s per call."""
        while True:
            await self.pilot._wait_for_screen()
            self.app.screen._on_timer_update()  # Apply pending layout changes, as Pilot.pause does.
            nodes = [self.app, *self.app.screen.walk_children(with_self=True)]
            if not any(node.message_queue_size for node in nodes):
                return

    async def type_text(self, text):
        """Replace the focused input's value with `text`, one key event per character."""
        await self.press_keys("end", "ctrl+u")
        await self.wait_until(lambda: not self.app.focused.value, "an empty input")
        for character in text:
            self.app.post_message(Key(character, character))
        self.key_press_count += len(text)
        await self.wait_until(lambda: self.app.focused.value == text, repr(text))

    async def wait_until(self, predicate, description):
        deadline, poll_interval = time.monotonic() + _TIMEOUT_SECONDS, 0.01
        while True:
            assert self.app._exception is None, "the app crashed"
            if predicate():
                break
            assert time.monotonic() < deadline, f"timed out waiting for {description} on\n{self.screen}"
            await asyncio.sleep(poll_interval)
            poll_interval = min(1.5 * poll_interval, 0.25)  # Each poll renders the whole screen.
        await self.drain_messages()

    async def wait_for_text(self, *texts):
        await self.wait_until(lambda: all(map(self.normalized_text.__contains__, texts)), texts)

    async def wait_until_idle(self):
        """Wait until no status line is busy."""
        await self.drain_messages()
        while any(status_line.is_busy for status_line in self.app.screen.query(StatusLine)):
            await asyncio.sleep(0.05)
        await self.drain_messages()

    async def navigate_to(self, key, *texts):
        await self.press_keys(key)
        await self.wait_for_text(*texts)

    async def open_step(self, name, *texts):
        """Advance the draft wizard to step `name` and wait for `texts`."""
        await self.wait_for_text("Steps", "▸")
        for _ in range(13):
            if f"▸{name}" in self.screen:
                break
            await self.navigate_to("ctrl+n", "▸")
        await self.wait_for_text(f"▸{name}", *texts)


@asynccontextmanager
async def open_app(directory, study=None, size=(80, 24), **options):
    async with ProbeShiftApp(directory, study, **options).run_test(size=size) as pilot:
        yield AppDriver(pilot)
