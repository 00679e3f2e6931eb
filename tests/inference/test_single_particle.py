"""The default training estimators, against closed forms and the all-particle objectives."""

import contextlib
import zipfile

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
from keras import layers, ops
from scipy import stats

import keras_pmd as pmd
from keras_pmd.inference.lattice_cache import MAX_CACHE_VALUES, choose_lattice_size
from keras_pmd.inference.particle_schedule import ParticleSchedule

pytestmark = pytest.mark.core


def sample_particles(rng, row_count, latent_dim):
    """Return `z, mean, log_var` for rows that all have the same three kernels."""
    mean, log_var = np.repeat(rng.normal(size=(2, 1, 3, latent_dim)), row_count, axis=1)
    z = mean + np.exp(log_var / 2) * rng.normal(size=mean.shape)
    return [array.astype("float32") for array in (z, mean, log_var)]


def compute_training_loss(vae, x):
    """Return the loss of each row in one training call, with no gradient step."""
    x = ops.convert_to_tensor(x, "float32")
    mean, log_var = vae.encoder(ops.nan_to_num(x))
    z = vae.sampler(mean, log_var)
    return to_array(vae.pmd_loss(x, vae.decoder, z, mean, log_var, training=True))


def test_sampled_kernel_is_unbiased_for_the_mixture_elbo_and_its_gradient(rng):
    x = np.repeat(make_patterns(1), 20_000, axis=0)
    decoder = make_networks(latent_dim=3)[1]
    z, mean, log_var = sample_particles(rng, len(x), 3)
    results = []
    for options in ({}, {"objective": "elbo", "backward_particles": None}):
        loss = pmd.PMDLoss(**options)
        loss.build(x.shape, z.shape)
        loss.alpha.assign([0.6, 0.3, 0.1])

        def compute_mean_loss(z, loss=loss):
            return ops.mean(loss(ops.array(x), decoder, z, mean, log_var, training=True))

        gradient = to_array(ops.grad(compute_mean_loss)(ops.array(z))).sum(0)
        results.append(np.append(gradient, to_array(compute_mean_loss(ops.array(z)))))
    np.testing.assert_allclose(*results, atol=0.05)


@pytest.mark.parametrize("latent_dim", [1, 2])
@pytest.mark.parametrize("allow_missing", [False, True])
def test_lattice_loss_matches_closed_form_with_an_untrained_encoder(latent_dim, allow_missing):
    prior = pmd.priors.Normal(latent_dim, loc=0.0, scale=1.0)
    vae, marginal, _ = make_linear_gaussian(latent_dim, prior=prior, allow_missing=allow_missing)
    x = marginal.rvs(300)
    if allow_missing:
        x[:, :2] = np.nan
        marginal = stats.multivariate_normal(marginal.mean[2:], marginal.cov[2:, 2:])
    expected = -marginal.logpdf(x[:, 2:] if allow_missing else x)
    assert np.median(np.abs(compute_training_loss(vae, x) - expected)) < 0.02


def test_compressed_lattice_matches_log_prob_for_wide_rows(rng):
    vae = make_small_vae(width=300)
    vae.decoder.set_weights([3 * weight for weight in vae.decoder.get_weights()])
    x = vae.sample(40, noise=True, seed=0)
    assert vae.pmd_loss.lattice_cache.basis is not None
    errors = compute_training_loss(vae, x) + vae.log_prob(x, verbose=0)
    assert np.median(np.abs(errors)) < 0.05


def test_lattice_loss_matches_log_prob_for_mixed_columns_under_a_shifted_prior(rng):
    gaussian = pmd.likelihoods.Gaussian(1.0)
    groups = [("bernoulli", range(4)), ("poisson", range(4, 8)), (gaussian, range(8, 12))]
    prior = pmd.priors.Normal(2, loc=[1.0, -2.0], scale=[0.5, 2.0])
    vae = make_small_vae(likelihood=pmd.likelihoods.Columns(groups), prior=prior)
    x = make_patterns(40)
    losses = compute_training_loss(vae, x)
    np.testing.assert_allclose(losses, -vae.log_prob(x, verbose=0), atol=0.05)


@pytest.mark.parametrize("latent_dim", [2, 8])
def test_training_decodes_fewer_than_two_particles_for_each_row(latent_dim, rng):
    decoded_counts = []
    matrix = rng.normal(size=(latent_dim, WIDTH)).astype("float32")

    def decode_and_count(z):
        decoded_counts.append(z.shape[0])
        return ops.matmul(z, matrix)

    x = make_patterns(256)
    particles = sample_particles(rng, len(x), latent_dim)
    loss = pmd.PMDLoss("bernoulli_logits")
    loss.build(x.shape, particles[0].shape)
    loss.step.assign(1000)
    # JAX would trace both branches of a condition, and count the one that does not run.
    with disable_tracing():
        for _ in range(16):
            loss(x, decode_and_count, *particles, training=True)
    assert 1 <= sum(decoded_counts) / (16 * len(x)) < 2
    assert decoded_counts.count(len(x)) == 16


def disable_tracing():
    if keras.config.backend() != "jax":
        return contextlib.nullcontext()
    return pytest.importorskip("jax").disable_jit()


@pytest.mark.parametrize(("noise_scale", "is_too_coarse"), [(0.5, False), (0.002, True)])
def test_encoder_takes_over_only_where_the_lattice_is_too_coarse(noise_scale, is_too_coarse):
    linear_vae, marginal, _ = make_linear_gaussian(2, scale=noise_scale)
    inputs = keras.Input((6,))
    encoder = keras.Model(inputs, pmd.MixtureHead(2, offset_scale=0.1)(inputs))
    vae = pmd.PMDVAE(encoder, linear_vae.decoder, linear_vae.likelihood)
    vae.decoder.trainable = False
    vae.compile(keras.optimizers.Adam(keras.optimizers.schedules.CosineDecay(0.02, 1200)))
    vae.fit(marginal.rvs(3200), epochs=12, verbose=0)
    assert bool(to_array(vae.pmd_loss.lattice_cache.is_active())) != is_too_coarse


def test_lattice_is_not_saved_and_is_decoded_again_after_loading(tmp_path):
    vae, marginal, _ = make_linear_gaussian(2)
    x = marginal.rvs(200)
    vae.pmd_loss.step.assign(1000)
    compute_training_loss(vae, x)
    vae.save(tmp_path / "vae.keras")
    weights_file = zipfile.ZipFile(tmp_path / "vae.keras").read("model.weights.h5")
    assert to_array(vae.pmd_loss.lattice_cache.coefficients)[5].tobytes() not in weights_file

    other = make_linear_gaussian(2)[0]
    other.decoder.set_weights([-weight for weight in other.decoder.get_weights()])
    other.pmd_loss.step.assign(1000)
    compute_training_loss(other, x)
    other.load_weights(tmp_path / "vae.keras")
    assert np.median(np.abs(compute_training_loss(other, x) + marginal.logpdf(x))) < 0.02


@pytest.mark.parametrize("row_size", [784, 12_288, 49_152, 10**6])
@pytest.mark.parametrize("allow_missing", [False, True])
def test_cache_size_is_bounded_for_wide_rows(row_size, allow_missing):
    size = choose_lattice_size(2, row_size, allow_missing)
    assert size * row_size * (1 + allow_missing) <= MAX_CACHE_VALUES
    assert (size > 0) == (row_size < 10**6)


@pytest.mark.parametrize("obstacle", ["dropout", "nonlinear_likelihood", "cell_weights"])
def test_kernels_take_over_where_the_lattice_does_not_apply(obstacle):
    encoder, decoder = make_networks()
    if obstacle == "dropout":
        decoder = keras.Sequential([keras.Input((2,)), layers.Dropout(0.1), decoder])
    likelihood = "student_t" if obstacle == "nonlinear_likelihood" else "bernoulli"
    x = make_patterns()
    weights = np.ones_like(x) if obstacle == "cell_weights" else None
    vae = pmd.PMDVAE(encoder, decoder, likelihood)
    vae.compile(keras.optimizers.Adam(0.02), jit_compile=False)
    losses = vae.fit(x, sample_weight=weights, epochs=10, verbose=0).history["loss"]
    assert losses[-1] < losses[0] - 1
    assert to_array(vae.alpha).std() > 0


@pytest.mark.parametrize(("progress", "has_switched"), [(5.0, False), (0.2, True)])
def test_schedule_switches_once_progress_is_small_beside_the_gap(progress, has_switched):
    """`progress` is the fall of the loss in each e-fold increase of the step count."""
    schedule = ParticleSchedule()
    schedule.state.assign([990, 0, 100 + progress / 8, 100 + progress / 3, 3])
    for step in range(991, 1020):
        loss = 100 - progress * np.log(step / 990)
        schedule.record_losses(ops.array(loss, "float32"), ops.array(3.0))
        schedule.record_losses(ops.array(np.nan, "float32"), ops.array(3.0))
    assert bool(to_array(schedule.has_switched())) == has_switched


@pytest.mark.parametrize("kl_weight", [1.0, 0.3])
def test_switched_schedule_gives_the_importance_weighted_objective(kl_weight, rng):
    x = make_patterns(8)
    decoder = make_networks(latent_dim=3)[1]
    particles = sample_particles(rng, len(x), 3)
    loss = pmd.PMDLoss(kl_weight=kl_weight)
    expected = to_array(loss(x, decoder, *particles))
    loss.particle_schedule.state.assign([0, 1, 0, 0, 0])
    np.testing.assert_allclose(
        to_array(loss(x, decoder, *particles, training=True)), expected, 1e-4
    )
