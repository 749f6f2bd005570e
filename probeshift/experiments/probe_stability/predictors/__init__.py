"""Predictors of probe stability."""
