"""Prior particles and moves, against the exact gradient of a linear Gaussian model."""

import keras
import numpy as np
import pytest
from helpers import make_linear_gaussian, make_networks, make_patterns, make_small_vae, to_array
from keras import layers
from scipy import stats

import keras_pmd as pmd
from keras_pmd.inference.mcmc import ChainState, hmc_step

pytestmark = pytest.mark.core


def measure_gradient_error(dim, beta=1, **options):
    """Return the error of the decoder bias' gradient under an untrained encoder, and the model."""
    keras.utils.set_random_seed(0)
    vae, distribution, matrix = make_linear_gaussian(dim, kl_weight=beta, **options)
    x = distribution.rvs(500) + 0.5
    loc, scale = vae.prior.get_moments()
    covariance = (scale**2 * matrix.T) @ matrix + beta * 0.25 * np.eye(6)
    exact = beta * np.linalg.solve(covariance, x.mean(0) - distribution.mean - loc @ matrix)
    vae.encoder.trainable = False
    vae.compile(keras.optimizers.SGD(1e-5))
    vae.fit(x, batch_size=500, epochs=60, verbose=0)
    before = vae.decoder.get_weights()[1]
    vae.fit(x, batch_size=500, epochs=20, verbose=0)
    return np.abs((vae.decoder.get_weights()[1] - before) / 2e-4 - exact).max(), vae


def test_prior_particles_approximate_exact_decoder_gradient():
    """With a poor encoder the bound's gradient is far from that of log p(x)."""
    error = measure_gradient_error(2, prior_particles=1024)[0]
    assert error < 0.1 and error < measure_gradient_error(2, forward_particles="all")[0] / 3
    prior = pmd.priors.Normal(1, loc=2, scale=3)
    assert measure_gradient_error(1, 4, prior=prior, prior_particles=256)[0] < 0.1


def test_cached_lattice_approximates_exact_decoder_gradient():
    assert measure_gradient_error(2)[0] < 0.1


def test_hmc_moves_reduce_gradient_bias_and_save_step_size(tmp_path):
    error, vae = measure_gradient_error(3, move_steps=3)
    assert error < measure_gradient_error(3, forward_particles="all")[0] / 2
    vae.save(tmp_path / "vae.keras")
    loaded = keras.saving.load_model(tmp_path / "vae.keras").pmd_loss
    assert to_array(loaded.move_size) == to_array(vae.pmd_loss.move_size) != np.float32(0.1)


def test_hmc_step_preserves_target_distribution(rng):
    def evaluate_density(z):
        return stats.logistic.logpdf(z).sum(-1), -np.tanh(z / 2)

    z = rng.logistic(size=(20000, 1))
    chains = ChainState(z, *evaluate_density(z))
    for _ in range(5):
        noise = rng.normal(size=z.shape), -rng.exponential(size=len(z))
        chains, accepted = hmc_step(chains, evaluate_density, 3.0, *noise, leapfrog_count=3)
    assert 0.5 < accepted.mean() < 0.9 and (chains.position != z).mean() > 0.95
    assert stats.kstest(chains.position[:, 0], "logistic").pvalue > 0.01


def test_search_points_recover_posterior_mean_with_untrained_encoder(tmp_path):
    vae, distribution, matrix = make_linear_gaussian(2, search_points=4096)
    x = distribution.rvs(50)
    loc, scale = vae.prior.get_moments()
    precision = np.diag(scale**-2.0) + matrix @ matrix.T / 0.25
    exact = loc + np.linalg.solve(precision, matrix @ (x - distribution.mean).T / 0.25).T
    without_search = make_linear_gaussian(2)[0].encode(x)
    assert np.abs(vae.encode(x) - exact).mean() < 0.05 < np.abs(without_search - exact).mean() / 4
    np.testing.assert_allclose(vae.posterior(x).mean(), vae.encode(x), atol=1e-5)
    vae.save(tmp_path / "vae.keras")
    loaded = keras.saving.load_model(tmp_path / "vae.keras")
    np.testing.assert_allclose(loaded.encode(x[:3]), vae.encode(x)[:3], atol=1e-5)
    with pytest.raises(ValueError, match="`search_points` needs at most 2"):
        make_small_vae(3, search_points=64)


def test_unsupported_refinement_option_raises():
    with pytest.raises(ValueError, match="Use `move_steps`"):
        make_small_vae(3, prior_particles=64)
    encoder, decoder = make_networks()
    stochastic_decoder = keras.Sequential([keras.Input((2,)), layers.Dropout(0.1), decoder])
    for message, vae in {
        "Dropout": pmd.PMDVAE(encoder, stochastic_decoder, prior_particles=64),
        "elbo": pmd.PMDVAE(encoder, decoder, objective="thesis", move_steps=1),
    }.items():
        vae.compile("sgd", run_eagerly=True)
        with pytest.raises(ValueError, match=message):
            vae.train_on_batch(make_patterns(4))
