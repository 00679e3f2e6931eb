"""Converts the `prior` argument to a density on unconstrained vectors."""
