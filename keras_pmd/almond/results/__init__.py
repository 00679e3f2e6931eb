"""Posterior queries, standard errors and the summary of a fitted model."""
