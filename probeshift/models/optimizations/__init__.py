"""Patches that speed up a loaded model."""
