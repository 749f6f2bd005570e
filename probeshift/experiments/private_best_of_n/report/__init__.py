"""Report sections and figures of the private Best-of-N experiment."""
