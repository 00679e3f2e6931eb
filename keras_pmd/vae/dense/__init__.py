"""Builds the networks of `PMDVAE.dense`. Only `networks` depends on the type of hidden layer."""
