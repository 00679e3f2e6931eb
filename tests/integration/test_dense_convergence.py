"""`PMDVAE.dense` converges to the true likelihood, for any family and any units of the data."""

import keras
import numpy as np
import pytest
from helpers import WIDTH, make_networks, make_patterns, to_array
from scipy import stats
from vae_helpers import make_rescaled_vae, make_unscaled_vae, save_and_load

import keras_pmd as pmd
from keras_pmd import likelihoods

pytestmark = pytest.mark.core


def compile_with_cosine_decay(vae, decay_steps):
    vae.compile(keras.optimizers.Adam(keras.optimizers.schedules.CosineDecay(0.01, decay_steps)))


def test_stream_fit_approaches_the_true_likelihood_and_saves_its_standardization(tmp_path):
    x_train = make_patterns(640)
    x_test = make_patterns(200, seed=1)
    vae = pmd.PMDVAE.dense((WIDTH,), latent_dim=2, hidden=(32,))
    compile_with_cosine_decay(vae, 600)
    stream = (batch for batch in np.split(np.tile(x_train, (60, 1)), 600))
    vae.fit(stream, epochs=60, steps_per_epoch=10, verbose=0)
    centers = np.random.default_rng(99).random((4, WIDTH)) < 0.5  # as in `make_patterns`
    true_log_prob = np.log(np.where(x_test[:, None] == centers, 0.95, 0.05).prod(2).mean(1))
    assert vae.log_prob(x_test).mean() > true_log_prob.mean() - 0.3
    assert vae.pmd_loss.step.numpy() == 600

    # A new model on the loaded networks must not standardize again from its own first batch.
    loaded = save_and_load(vae, tmp_path)
    rebuilt = pmd.PMDVAE(loaded.encoder, loaded.decoder)
    rebuilt.compile(keras.optimizers.SGD(0.0), run_eagerly=True)
    rebuilt.train_on_batch(1 - x_train[:8])
    np.testing.assert_allclose(rebuilt.decode(np.eye(2)), vae.decode(np.eye(2)), atol=1e-6)


def test_unstandardized_columns_reach_the_true_likelihood():
    scales = np.array([15000, 1e-4, 3600, 1])
    offsets = np.array([60000, 0, 1.7e9, -300])
    distribution = stats.multivariate_normal(np.zeros(4), 0.1 * np.eye(4) + 0.9, seed=0)
    x_train = distribution.rvs(640)
    x_test = distribution.rvs(100)
    vae = pmd.PMDVAE.dense(4, latent_dim=3, hidden=(16,), likelihood="gaussian")
    compile_with_cosine_decay(vae, 300)
    vae.fit(x_train * scales + offsets, batch_size=64, epochs=30, verbose=0)
    expected = distribution.logpdf(x_test).mean() - np.log(scales).sum()
    assert abs(vae.log_prob(x_test * scales + offsets).mean() - expected) < 0.3


def test_noise_scale_converges_for_a_narrow_posterior(rng):
    x = rng.normal(size=(2000, 2)) @ rng.normal(size=(2, 12)) + rng.normal(0, 0.01, (2000, 12))
    vae = pmd.PMDVAE.dense(12, latent_dim=2, hidden=(32,), likelihood="gaussian")
    compile_with_cosine_decay(vae, 1000)
    vae.fit(x, batch_size=50, epochs=25, verbose=0)
    # Lattice refinement would plateau at 0.05, and MCMC refinement at 0.2.
    assert vae.likelihood.scale.mean() < 0.04


def test_learned_scales_zero_inflation_and_totals_reach_their_true_values(rng):
    row_count = 640
    probabilities = [0.6, 0.3, 0.1]
    student_t = stats.t(4, 500, 20)
    log_normal = stats.lognorm(0.5, 0, 1e-4)
    shape = (row_count, 1)
    x = {
        "student_t": student_t.rvs(shape, random_state=rng),
        "log_normal": log_normal.rvs(shape, random_state=rng),
        "multinomial": rng.multinomial(30, probabilities, row_count),
        "zero_inflated_poisson": rng.poisson(20, shape) * (rng.random(shape) < 0.4),
    }
    counts = x["zero_inflated_poisson"][:, 0]
    true_log_prob = (
        student_t.logpdf(x["student_t"][:, 0])
        + log_normal.logpdf(x["log_normal"][:, 0])
        + stats.multinomial.logpmf(x["multinomial"], 30, probabilities)
        + np.log(0.6 * (counts == 0) + 0.4 * stats.poisson.pmf(counts, 20))
    )
    shapes = {name: values.shape[1:] for name, values in x.items()}
    vae = pmd.PMDVAE.dense(shapes, 1, (8,), likelihood={name: name for name in x})
    compile_with_cosine_decay(vae, 300)
    vae.fit(x, batch_size=64, epochs=30, verbose=0)
    assert abs(vae.log_prob(x).mean() - true_log_prob.mean()) < 0.15
    samples = vae.sample(2000, noise=True, seed=0)
    assert (samples["multinomial"].sum(1) == 30).all()
    assert np.mean(samples["zero_inflated_poisson"] == 0) == pytest.approx(0.6, abs=0.06)


def test_exposure_multiplies_the_poisson_rates(rng):
    rates = np.array([1e-4, 2e-3, 5e-4])
    exposure = rng.lognormal(9, 1, 640)
    x = rng.poisson(exposure[:, None] * rates)
    vae = pmd.PMDVAE.dense(3, 1, (8,), likelihood="poisson", exposure=True)
    compile_with_cosine_decay(vae, 400)
    vae.fit([x, exposure], batch_size=64, epochs=40, verbose=0)
    true_log_prob = stats.poisson.logpmf(x, exposure[:, None] * rates).sum(1)
    assert abs((vae.log_prob([x[:64], exposure[:64]]) - true_log_prob[:64]).mean()) < 0.15
    np.testing.assert_allclose(vae.sample(500, condition=[1e6]).mean(0), 1e6 * rates, rtol=0.1)

    encoder, decoder = make_networks(width=3, output=None)
    custom_vae = pmd.PMDVAE(encoder, decoder, likelihoods.Poisson(from_log=True), exposure=True)
    expected = 7 * np.exp(to_array(decoder(np.eye(2))))
    np.testing.assert_allclose(custom_vae.decode(np.eye(2), condition=[7.0]), expected, rtol=1e-5)
    with pytest.raises(ValueError, match="exposure must be above 0. Received: 0 in row 1"):
        custom_vae.log_prob([x[:2], np.array([1, 0])])


def test_rescaled_layers_converge_faster_on_binary_data():
    def compute_final_loss(vae):
        vae.compile("adam")
        return vae.fit(make_patterns(640), epochs=2, verbose=0).history["loss"][-1]

    rescaled_vae = make_rescaled_vae(5)
    unscaled_vae = make_unscaled_vae(5)
    assert compute_final_loss(rescaled_vae) < compute_final_loss(unscaled_vae) - 0.2
