"""Conversion, validation and batching of user data."""
