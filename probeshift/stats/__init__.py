"""Confidence intervals, statistical tests and seeds."""
