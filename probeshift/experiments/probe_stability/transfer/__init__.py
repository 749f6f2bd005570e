"""Intervals for single concepts, layer selection, the domain matrix and custom hypotheses."""
