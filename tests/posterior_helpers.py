"""Models and wrappers that the posterior tests share.

The saved posteriors in `tests/saved` refer to `make_effect_prior` by its module and name.
"""

import keras
import numpy as np

import keras_pmd as pmd

HALF_LOG_2PI = 0.9189385
SCHOOL_EFFECTS = np.array([28.0, 8, -3, 7, -1, 1, 18, 12])
SCHOOL_ERRORS = np.array([15.0, 10, 16, 11, 9, 11, 10, 18])


def fit_posterior(*args, **options):
    return pmd.particle_mirror_descent(*args, verbose=0, **options)


def compute_normal_log_pdf(x, mean, std):
    return -0.5 * ((x - mean) / std) ** 2 - np.log(std) - HALF_LOG_2PI


def compute_constant_log_likelihood(theta):
    """Return zero for each particle of a named prior, so that the posterior is the prior."""
    first_entry = next(iter(theta.values()))
    return np.zeros(len(np.asarray(first_entry)))


def make_effect_prior(mu, tau):
    """Return a dependent prior entry. Unlike a lambda, this function can be pickled."""
    return pmd.priors.Normal(3, mu, tau)


def make_logistic_model():
    return keras.Sequential([keras.Input((3,)), keras.layers.Dense(1, "sigmoid")])
