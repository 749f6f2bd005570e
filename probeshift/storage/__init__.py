"""The git adapter, paths, manifests and stored JSON."""
