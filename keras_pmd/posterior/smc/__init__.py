"""Tempered sequential Monte Carlo (SMC) from a base distribution to the posterior."""
