"""`log_prob`, `encode`, `posterior`, `sample` and `diagnostics` against closed forms."""

import keras
import numpy as np
import pytest
from helpers import (
    WIDTH,
    make_linear_gaussian,
    make_networks,
    make_patterns,
    make_small_vae,
    to_array,
)
from keras import layers
from scipy import special, stats

import keras_pmd as pmd

pytestmark = pytest.mark.core


@pytest.mark.parametrize(
    ("dim", "method", "kernel", "scale", "tolerance"),
    [
        (1, "auto", "gaussian", 0.5, 0.005),
        (2, "auto", "point", 0.01, 0.03),
        (2, "sampling", "gaussian", 0.5, 0.05),
        (10, "auto", "gaussian", 0.1, 0.08),
        (5, "auto", "point", 0.5, 0.05),
    ],
)
def test_log_prob_matches_the_closed_form_with_an_untrained_encoder(
    dim, method, kernel, scale, tolerance
):
    vae, marginal, _ = make_linear_gaussian(dim, width=20, scale=scale, kernel=kernel)
    x = marginal.rvs(60)
    log_prob, ess = vae.log_prob(x, method=method, return_ess=True)
    assert np.abs(log_prob - marginal.logpdf(x)).mean() < tolerance
    assert ess.min() > 5


def test_probabilities_sum_to_one_over_all_binary_vectors():
    x = (np.arange(64)[:, None] >> np.arange(6)) & 1
    vae = make_small_vae(width=6)
    vae.decoder.set_weights([4 * weight for weight in vae.decoder.get_weights()])
    assert np.exp(vae.log_prob(x)).sum() == pytest.approx(1, abs=2e-3)


def test_encode_and_posterior_weight_the_particles_per_example():
    vae, marginal, matrix = make_linear_gaussian(2, kernel="point")
    x = marginal.rvs(20).astype("float32")
    z = to_array(vae.encoder(x)[0])
    log_likelihood = stats.norm.logpdf(x[:, None], z @ matrix + marginal.mean, 0.5).sum(-1)
    weights = special.softmax(log_likelihood - (z**2).sum(-1) / 2, axis=1)
    np.testing.assert_allclose(vae.posterior(x).weights, weights, atol=1e-3)
    np.testing.assert_allclose(vae.encode(x), (weights[..., None] * z).sum(1), atol=1e-3)


def test_sample_covariance_matches_the_marginal():
    vae, marginal, _ = make_linear_gaussian(2)
    samples = vae.sample(20_000, noise=True, seed=0)
    np.testing.assert_allclose(np.cov(samples.T), marginal.cov, atol=0.1)


def test_diagnostics_count_the_active_latent_units():
    inputs = keras.Input((WIDTH,))
    mean = layers.Dense(3, kernel_initializer="ones")(inputs) * np.array([1, 0, 1], "float32")
    vae = pmd.PMDVAE(keras.Model(inputs, [mean, 0 * mean]), make_networks(3)[1])
    expected = {
        "effective_particles": 1,
        "effective_particles_per_example": 1,
        "kernel_spread": 0,
        "kernel_scale": 1,
        "active_units": 2,
    }
    assert vae.diagnostics(make_patterns()) == pytest.approx(expected)
