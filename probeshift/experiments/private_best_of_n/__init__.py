"""The private Best-of-N experiment: selection curves, noise sweeps and simulated deployment."""
