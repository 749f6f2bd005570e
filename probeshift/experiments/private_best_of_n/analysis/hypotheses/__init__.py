"""The hypotheses of the alignment experiment, one module each."""
