"""Executing, resuming and sharding the work units of a frozen plan."""
