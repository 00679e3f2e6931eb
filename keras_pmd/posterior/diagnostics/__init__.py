"""Convergence diagnostics, and numerical checks of the log-likelihood."""
