"""Activations that another tool extracted: reading, alignment with table rows, and pinning."""
