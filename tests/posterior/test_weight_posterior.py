"""The posterior over the weights of a Keras model."""

import copy

import keras
import numpy as np
import pytest
from posterior_helpers import make_logistic_model
from scipy import special

import keras_pmd as pmd


@pytest.mark.core
def test_predict_averages_over_particles_and_keeps_the_model_weights(rng):
    X = rng.normal(size=(100, 3))
    model = make_logistic_model()
    initial_kernel = model.get_weights()[0]
    posterior = pmd.weight_posterior(model, X, X[:, 0] > 0, verbose=0)
    probabilities = special.expit(X @ posterior.particles[:, :3].T + posterior.particles[:, 3])
    expected = probabilities @ posterior.weights
    np.testing.assert_allclose(posterior.predict(X)[:, 0], expected, atol=1e-4)
    np.testing.assert_allclose(copy.copy(posterior).predict(X)[:, 0], expected, atol=1e-4)
    assert posterior.mean()[0] > 2
    assert (model.get_weights()[0] == initial_kernel).all()


def test_linear_model_with_learned_noise_matches_least_squares(rng):
    X = rng.normal(size=(60, 12))
    y = X @ rng.normal(size=12) + rng.normal(size=60)
    model = keras.Sequential([keras.Input((12,)), keras.layers.Dense(1, use_bias=False)])
    prior = pmd.priors.Normal(scale=[10] * 12 + [1])
    posterior = pmd.weight_posterior(model, X, y, "gaussian", prior, verbose=0)
    coefficients, residual_sum = np.linalg.lstsq(X, y)[:2]
    standard_errors = np.sqrt(np.diag(np.linalg.inv(X.T @ X)) * residual_sum / (60 - 12))
    assert (np.abs(posterior.mean()[:-1] - coefficients) < 0.15 * standard_errors).all()
    np.testing.assert_allclose(posterior.std()[:-1], standard_errors, rtol=0.15)


@pytest.mark.core
def test_unused_variable_raises(rng):
    class DenseWithUnusedKernel(keras.layers.Dense):
        def call(self, x):
            return 2 * x + self.bias

    model = keras.Sequential([keras.Input((1,)), DenseWithUnusedKernel(1)])
    with pytest.raises(ValueError, match="ignores .*kernel"):
        pmd.weight_posterior(model, rng.normal(size=20), rng.normal(size=20), "gaussian")
