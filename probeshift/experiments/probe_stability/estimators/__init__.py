"""Probe estimators."""
