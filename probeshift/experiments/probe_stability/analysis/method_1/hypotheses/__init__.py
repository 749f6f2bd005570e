"""The decision rules of method 1, one module each."""
