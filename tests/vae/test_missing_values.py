"""Missing and masked values are marginalized in the loss and the queries, and can be imputed."""

import keras
import numpy as np
import pytest
from helpers import (
    WIDTH,
    has_finite_weights,
    make_linear_gaussian,
    make_networks,
    make_patterns,
    make_small_vae,
)
from keras import layers
from scipy import stats
from vae_helpers import make_correlated_data, make_gaussian_vae

import keras_pmd as pmd

pytestmark = pytest.mark.core


@pytest.mark.parametrize("dim", [2, 4])
def test_log_prob_and_impute_match_the_gaussian_conditional(dim):
    vae, marginal, _ = make_linear_gaussian(dim, allow_missing=True)
    x = marginal.rvs(30)
    x[:, 4:] = np.nan
    observed_marginal = stats.multivariate_normal(marginal.mean[:4], marginal.cov[:4, :4])
    np.testing.assert_allclose(vae.log_prob(x), observed_marginal.logpdf(x[:, :4]), atol=0.2)

    coefficients = np.linalg.solve(marginal.cov[:4, :4], marginal.cov[:4, 4:])
    expected_mean = marginal.mean[4:] + (x[:, :4] - marginal.mean[:4]) @ coefficients
    expected_std = np.sqrt(np.diag(marginal.cov[4:, 4:] - marginal.cov[4:, :4] @ coefficients))
    imputed = vae.impute(x)
    samples = vae.impute(x, num_samples=200)
    assert np.abs((imputed[:, 4:] - expected_mean) / expected_std).mean() < 0.1
    np.testing.assert_allclose(samples[..., 4:].std(1).mean(0), expected_std, rtol=0.07)
    assert (imputed[:, :4] == x[:, :4]).all()
    assert (samples[..., :4] == x[:, None, :4]).all()


def test_masked_timesteps_are_treated_as_missing(rng):
    inputs = keras.Input((6, 1))
    outputs = pmd.MixtureHead(1, 2)(layers.GRU(3)(layers.Masking(-99.0)(inputs)))
    decoder = keras.Sequential([keras.Input((1,)), layers.Dense(6), layers.Reshape((6, 1))])
    vae = pmd.PMDVAE(keras.Model(inputs, outputs), decoder, pmd.likelihoods.Gaussian(1.0))
    x = rng.normal(size=(8, 6, 1))
    x[:, 4:] = -99
    matrix = decoder.get_weights()[0]
    marginal = stats.multivariate_normal(np.zeros(4), (matrix.T @ matrix + np.eye(6))[:4, :4])
    np.testing.assert_allclose(vae.log_prob(x), marginal.logpdf(x[:, :4, 0]), atol=0.01)

    vae.compile("sgd")
    vae.train_on_batch(x)
    bias = decoder.get_weights()[1]
    assert (bias != 0).tolist() == [True] * 4 + [False] * 2
    with pytest.raises(ValueError, match="allow_missing"):
        vae.log_prob(x * np.nan)


def test_compiled_losses_and_metrics_exclude_missing_values(rng):
    x = np.where(rng.random((32, 4)) < 0.3, np.nan, make_correlated_data(rng, 32))
    inputs = keras.Input((4,))
    # A single point particle makes the loss deterministic.
    encoder = keras.Model(inputs, layers.Dense(3)(inputs))
    _, decoder = make_networks(3, width=4, output=None)
    vae = pmd.PMDVAE(encoder, decoder, "gaussian", allow_missing=True)
    vae.compile("adam", loss="mse", metrics=["mae"])
    assert vae.train_on_batch(x, return_dict=True)
    logs = vae.test_on_batch(x, return_dict=True)
    errors = vae.predict_on_batch(x) - x
    compiled_loss = logs["loss"] - logs["reconstruction_loss"] - logs["kl_loss"]
    assert logs["mae"] == pytest.approx(np.nanmean(np.abs(errors)), rel=1e-4)
    assert has_finite_weights(vae)
    assert compiled_loss == pytest.approx(np.nansum(errors**2) / x.size, rel=1e-3)


def test_partially_observed_one_hot_vector_is_marginalized_and_imputed():
    vae = make_small_vae(1, width=3, output="softmax", likelihood="categorical", allow_missing=True)
    nan = np.nan
    x = np.array([[1, nan, nan], [0, 0, nan], [0, nan, nan], [nan, nan, nan], [1, 0, 0], [0, 0, 1]])
    probabilities = np.exp(vae.log_prob(x))
    first_class, last_class = probabilities[4:]
    expected = [first_class, last_class, 1 - first_class, 1]
    np.testing.assert_allclose(probabilities[:4], expected, atol=2e-3)
    for imputed in (vae.impute(x), *vae.impute(x, num_samples=20).swapaxes(0, 1)):
        assert (np.sort(imputed) == [0, 0, 1]).all()
        assert ((imputed == x) | np.isnan(x)).all()
    with pytest.raises(ValueError, match="one-hot"):
        vae.log_prob([[1, 1, nan]])


def test_constant_columns_and_fully_missing_rows_keep_the_loss_finite():
    x = make_patterns()
    x[:, 0] = 3
    x[:, 1] = np.nan
    x[:40] = np.nan
    vae = make_small_vae(output=None, likelihood="gaussian", allow_missing=True, rate=0.05)
    assert np.isfinite(vae.fit(x, epochs=40, verbose=0).history["loss"]).all()
    assert has_finite_weights(vae)
    np.testing.assert_allclose(vae.log_prob(np.full((1, WIDTH), np.nan)), 0, atol=0.01)


def test_discrete_columns_keep_a_minimum_scale_and_unobserved_columns_are_not_imputed(rng):
    x = make_correlated_data(rng)
    x[:, 0] = 2.0
    x[:, 1] = 0.5 * (x[:, 2] > 0)
    x[:, 3] = np.nan
    vae = make_gaussian_vae(allow_missing=True, rate=0.1)
    vae.fit(x, epochs=25, verbose=0)
    rounding_std = 12**-0.5  # of a uniform distribution with width 1
    np.testing.assert_allclose(vae.likelihood.scale[0], rounding_std, rtol=0.1)
    assert vae.likelihood.scale[1] > 0.5 * rounding_std
    assert vae.log_prob([[3, 0, 0, np.nan]]) > -20
    with pytest.warns(UserWarning, match=r"never observed columns \[3\]"):
        imputed = vae.impute([[2, np.nan, 1, np.nan]])
    assert np.isnan(imputed).tolist() == [[False, False, False, True]]
