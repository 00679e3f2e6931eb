"""Likelihoods, priors, kernels and the weighted mixture."""
