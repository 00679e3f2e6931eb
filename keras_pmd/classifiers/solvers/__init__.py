"""Solvers of one binary `MarginProblem`."""
