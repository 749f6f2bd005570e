"""One module per private mechanism. Each registers a `Mechanism` subclass in `MECHANISMS`."""
