"""Validation of the observations, and their conversion to standardized blocks."""
