"""PMDVAE, the variational autoencoder with a mixture posterior."""
