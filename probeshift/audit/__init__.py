"""Read-only checks of results against the frozen plan."""
