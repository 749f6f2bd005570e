"""Widgets: shared ones here, and screen-specific ones in subpackages."""
