"""Utilities that inspect and run Keras networks, and access their weights."""
