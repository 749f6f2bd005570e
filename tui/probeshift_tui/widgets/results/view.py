"""The base class of the results views."""

from textual.containers import Vertical


class ResultsView(Vertical):
    """Calls `update_content` on mount, and when the window width or a selected option changes."""

    window_width = 0

    def update_content(self) -> None:
        """Render the content for `window_width` and the selected options."""

    def on_mount(self) -> None:
        self.on_resize()

    def on_resize(self) -> None:
        if self.window_width != self.app.size.width:
            self.window_width = self.app.size.width
            self.update_content()

    def on_option_switcher_changed(self) -> None:
        self.update_content()
