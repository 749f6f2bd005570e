"""Predictors and estimators from outside the package."""
