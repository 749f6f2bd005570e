"""Reward heads, private state and private selection."""
