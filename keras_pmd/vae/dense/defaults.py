"""The default options of a generated model, chosen for held-out likelihood per training time."""

import numpy as np

from keras_pmd._arrays import Config, make_integer_seed
from keras_pmd.distributions.likelihoods import Bernoulli, Likelihood
from keras_pmd.distributions.priors import LearnedMixture
from keras_pmd.inference.lattice import MAX_LATTICE_DIM


def is_binary(likelihood: Likelihood) -> bool:
    """Return whether every family of `likelihood` is Bernoulli."""
    return all(isinstance(family, Bernoulli) for family in likelihood.get_families())


def get_default_num_particles(latent_dim: int, likelihood: Likelihood) -> int:
    return 4 if latent_dim <= MAX_LATTICE_DIM or is_binary(likelihood) else 10


def make_default_options(
    latent_dim: int, likelihood: Likelihood, rng: np.random.Generator
) -> Config:
    """Return keyword arguments for `PMDVAE`.

    A decoder that trains on the lattice has modes that the encoder misses, which `search_points`
    finds. With real values and counts, an initial kernel can be wide enough for its particle's loss
    to overflow. Scoring every particle gives such a particle no weight.
    """
    if not is_binary(likelihood):
        prior = LearnedMixture(32, seed=make_integer_seed(rng))
        return {"prior": prior, "forward_particles": "all"}
    if latent_dim <= MAX_LATTICE_DIM:
        return {"search_points": 1024}
    return {"prior": LearnedMixture(256, seed=make_integer_seed(rng))}
