"""The hypotheses of the benchmark, one module each."""
