"""Textual user interface for ProbeShift."""
