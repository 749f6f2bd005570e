"""Model loading and inference: the only package that imports transformers."""
