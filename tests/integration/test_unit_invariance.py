"""Tests that `log_prob` is a log probability or a density, in any units."""

import keras
import numpy as np
import pytest
from helpers import WIDTH, make_networks, make_patterns, make_small_vae
from keras import layers

import keras_pmd as pmd
from keras_pmd.vae.dense.moments import FeatureMoments
from keras_pmd.vae.dense.units import choose_units

JACOBIAN_ATOL = 0.05  # in nats; the tolerance of the quadrature


def make_signals(shape):
    rng = np.random.default_rng(0)
    loadings = rng.normal(size=(2, *shape))
    return np.tensordot(rng.normal(size=(64, 2)), loadings, 1) + rng.normal(0, 0.3, (64, *shape))


def fit_dense_vae(x, source):
    likelihood = pmd.likelihoods.Gaussian(source)
    vae = pmd.PMDVAE.dense(x.shape[1:], 2, (8,), likelihood=likelihood, seed=0)
    vae.compile(keras.optimizers.SGD(1e-4))
    vae.fit(x, verbose=0)
    return vae


@pytest.mark.parametrize(
    ("shape", "source"),
    [((6,), "learned"), ((6,), "decoder"), ((300,), "learned"), ((150, 2), "learned")],
)
def test_change_of_units_changes_log_prob_by_jacobian(shape, source, tmp_path):
    x = make_signals(shape)
    if len(shape) == 1:
        x[:, 0] = x[:, 0].round()
        x[:, 1] = 3.0
    factors = np.resize([2.0**12, 2.0**-20], shape[-1])
    log_jacobian = np.log(np.broadcast_to(factors, shape)).sum()
    expected = fit_dense_vae(x, source).log_prob(x[:4]) - log_jacobian
    fit_dense_vae(x * factors, source).save(tmp_path / "vae.keras")
    actual = keras.saving.load_model(tmp_path / "vae.keras").log_prob(x[:4] * factors)
    np.testing.assert_allclose(actual, expected, atol=JACOBIAN_ATOL)


def compute_units(x):
    moments = FeatureMoments()
    moments.add_rows(x)
    return choose_units(moments)


def test_unit_of_zero_column_follows_other_columns():
    x = make_signals((5,)) * [1, 1, 1, 1, 0]
    np.testing.assert_allclose(compute_units(1e-3 * x).scale, 1e-3 * compute_units(x).scale)


def test_rarely_set_pixels_share_one_unit_unless_ranges_differ():
    rng = np.random.default_rng(0)
    images = (rng.random((2000, 300)) < np.geomspace(1e-3, 0.5, 300)) + rng.random(
        (2000, 300)
    ) / 256
    assert np.ptp(compute_units(images).scale) == 0
    assert not compute_units(images * np.resize([1, 1, 1e3], 300)).is_pooled


def test_log_prob_rejects_gray_levels_under_bernoulli_likelihood():
    vae = make_small_vae()
    x = make_patterns()
    x[50, 3] = 0.25
    vae.fit(x, verbose=0)
    with pytest.raises(ValueError, match="must be binary.*0.25"):
        vae.log_prob(x)
    assert np.isfinite(vae.log_prob(x, allow_nonbinary=True)).all()


@pytest.mark.parametrize("activation", ["sigmoid", "tanh", "relu", "softplus"])
def test_fit_rejects_data_outside_range_of_last_activation(activation):
    x = make_signals((WIDTH,))
    x = (x - x.mean(0)) / x.std(0)
    vae = make_small_vae(output=activation, likelihood="gaussian")
    with pytest.raises(ValueError, match="within the range of the decoder's output"):
        vae.fit(x, epochs=0, verbose=0)
    noisy_patterns = make_patterns() + np.random.default_rng(0).normal(0, 0.1, (96, WIDTH))
    vae.fit(noisy_patterns, epochs=0, verbose=0)


@pytest.mark.parametrize(
    "make_layer", [lambda: layers.Rescaling(10, -5), lambda: layers.Dense(WIDTH, use_bias=False)]
)
def test_layer_after_bounded_activation_extends_accepted_range(make_layer):
    encoder, decoder = make_networks()
    vae = pmd.PMDVAE(encoder, keras.Sequential([decoder, make_layer()]), "gaussian")
    vae.compile("adam")
    vae.fit(make_signals((WIDTH,)), epochs=0, verbose=0)
