"""Report sections and figures of the probe-stability benchmark."""
