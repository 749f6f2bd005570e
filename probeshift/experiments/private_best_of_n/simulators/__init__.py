"""One module per selection mechanism, private or not. Each registers a `Simulator` in `SIMULATORS`."""
