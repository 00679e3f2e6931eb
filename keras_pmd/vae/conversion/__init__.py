"""Adapts user networks to a PMDVAE: introspection, copying, and conversion of plain encoders."""
