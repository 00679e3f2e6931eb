"""The evidence estimators against closed forms, on narrow, distant and multimodal posteriors."""

import keras
import numpy as np
import pytest
from helpers import make_linear_gaussian, make_networks, make_patterns
from keras import layers, ops
from scipy import stats

import keras_pmd as pmd
from keras_pmd import likelihoods

pytestmark = [pytest.mark.core, pytest.mark.filterwarnings("error::keras_pmd.UnconvergedWarning")]


def compute_linear_gaussian_log_prob(x, vae, scale):
    """Return the exact log p(x). The SVD keeps it accurate for a very small noise `scale`."""
    matrix, bias = (weight.astype(float) for weight in vae.decoder.get_weights())
    _, singular_values, basis = np.linalg.svd(matrix)
    std = np.hypot(np.pad(singular_values, (0, len(basis) - len(singular_values))), scale)
    return stats.norm.logpdf((x.astype(float) - bias) @ basis.T, 0, std).sum(1)


def make_absolute_value_vae(dim, scale, **options):
    """Return the model x = |z| + noise, whose posterior has 2^dim modes."""
    decoder = keras.Sequential(
        [keras.Input((dim,)), layers.Dense(2 * dim, "relu"), layers.Dense(dim)]
    )
    eye = np.eye(dim)
    decoder.set_weights([np.c_[eye, -eye], np.zeros(2 * dim), np.r_[eye, eye], np.zeros(dim)])
    inputs = keras.Input((dim,))
    size_fraction = np.log10(dim / 2)
    head = pmd.MixtureHead(dim, 4, gain=0.3**size_fraction, initial_log_var=-3 * size_fraction)
    encoder = keras.Model(inputs, head(layers.Dense(16, "tanh")(inputs)))
    return pmd.PMDVAE(encoder, decoder, likelihoods.Gaussian(scale), **options)


@pytest.mark.parametrize(("dim", "scale"), [(1, 1e-4), (2, 1e-4), (2, 0.3), (4, 1e-3)])
def test_log_prob_is_accurate_for_narrow_posteriors_and_outliers(dim, scale, rng):
    vae, marginal, matrix = make_linear_gaussian(dim, scale=scale)
    latent_scales = np.repeat([1, 1, 10, 100 if scale < 0.1 else 3000], 4)[:, None]
    x = latent_scales * rng.normal(size=(16, dim)) @ matrix + marginal.mean
    x = (x + scale * rng.normal(size=x.shape)).astype("float32")
    x[0, 0] = 99999
    x[1, 3] = -999999
    tolerance = 0.05 if dim <= 2 and scale > 0.1 else 0.3
    expected = compute_linear_gaussian_log_prob(x, vae, scale)
    np.testing.assert_allclose(vae.log_prob(x), expected, atol=tolerance, rtol=2e-5)


@pytest.mark.parametrize("dim", [2, 4])
def test_log_prob_includes_every_posterior_mode(dim, rng):
    x = np.abs(rng.normal(size=(40, dim))) + 0.05 * rng.normal(size=(40, dim))
    expected = stats.skewnorm.logpdf(x, 20, 0, np.hypot(1, 0.05)).sum(1)
    errors = make_absolute_value_vae(dim, 0.05).log_prob(x) - expected
    assert abs(errors.mean()) < 0.1
    assert np.abs(errors).max() < 0.75


def test_unconverged_warning_lists_the_row_indices(monkeypatch):
    monkeypatch.setattr("keras_pmd.inference.importance.RESTART_COUNTS", (8,))
    vae = make_absolute_value_vae(3, 0.05, allow_missing=True)
    with pytest.warns(pmd.UnconvergedWarning, match=r"rows \[1\]") as records:
        vae.log_prob([[np.nan] * 3, [1, 1, 1]])
    assert records.pop(pmd.UnconvergedWarning).message.rows.tolist() == [1]


def test_sample_count_grows_until_the_minimum_ess_is_reached():
    vae, marginal, _ = make_linear_gaussian(3)
    x = marginal.rvs(50)
    log_prob, ess = vae.log_prob(x, num_samples=4, return_ess=True)
    assert ess.min() >= 9.9
    assert np.abs(log_prob - marginal.logpdf(x)).mean() < 0.15


def test_quadrature_is_accurate_with_a_reduced_precision_matmul(monkeypatch):
    def round_to_tf32(x):  # float16 has the same 10-bit mantissa as TensorFloat-32
        return ops.cast(ops.cast(x, "float16"), "float32")

    def multiply_in_tf32(left, right):
        return ops.einsum("...ij,...jk->...ik", round_to_tf32(left), round_to_tf32(right))

    vae, marginal, _ = make_linear_gaussian(2, width=20, scale=0.1)
    monkeypatch.setattr(ops, "matmul", multiply_in_tf32)
    x = marginal.rvs(30)
    np.testing.assert_allclose(vae.log_prob(x), marginal.logpdf(x), atol=0.02)


@pytest.mark.parametrize("dim", [2, 3])
def test_nan_from_a_network_raises(dim):
    square_root = layers.Lambda(lambda z: ops.sqrt(z + 1.5), output_shape=(dim,))
    encoder, decoder = make_networks(dim)
    encoder.set_weights([0 * weight for weight in encoder.get_weights()])
    vae = pmd.PMDVAE(encoder, keras.Sequential([keras.Input((dim,)), square_root, decoder]))
    with pytest.raises(ValueError, match="NaN for row"):
        vae.log_prob(make_patterns(3))

    encoder.set_weights([np.nan * weight for weight in encoder.get_weights()])
    for query in (vae.encode, vae.predict_on_batch):
        with pytest.raises(ValueError, match="NaN for row 0"):
            query(make_patterns(3))
