"""Particle mirror descent for the parameters of any model."""
