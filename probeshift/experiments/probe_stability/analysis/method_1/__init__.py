"""The benchmark analysis of release 0.1.1, only where its numbers differ from the current ones."""
