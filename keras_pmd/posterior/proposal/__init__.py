"""Initializes and adapts the mixture that approximates the posterior."""
