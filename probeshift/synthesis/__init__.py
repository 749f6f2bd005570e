"""Data generation: rewrites, pool sampling, grading and scoring."""
