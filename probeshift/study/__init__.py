"""The study operations that the CLI, the TUI and Python users call."""
