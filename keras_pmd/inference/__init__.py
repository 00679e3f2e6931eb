"""Inference steps on explicit state: mirror descent, MCMC, gradient estimators and evidence."""
