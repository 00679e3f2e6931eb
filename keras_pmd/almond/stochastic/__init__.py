"""The VAE stage and the Langevin stage, which ascend stochastic gradients."""
