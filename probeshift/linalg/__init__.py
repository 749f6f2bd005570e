"""Solvers and matrix multiplication."""
