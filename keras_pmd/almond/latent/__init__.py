"""The model: latent distributions, their networks, and the likelihood families."""
