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
from keras import ops
from scipy import special, stats

import keras_pmd as pmd

pytestmark = pytest.mark.core


def sample_particles(rng, batch=5, m=3, dim=2):
    mean, log_var, noise = rng.normal(size=(3, batch, m, dim)).astype("f")
    return mean + np.exp(log_var / 2) * noise, mean, log_var


def build_loss(alpha, x, z, **options):
    loss = pmd.PMDLoss(**options)
    loss.build(x.shape, z.shape)
    loss.alpha.assign(alpha)
    return loss


@pytest.mark.parametrize("objective", ["pmd", "elbo", "thesis"])
def test_objectives_agree_with_tfp(objective, rng, tfd):
    x = make_patterns(5)
    z, mean, log_var = sample_particles(rng)
    alpha = np.array([0.2, 0.5, 0.3], "f")
    output = rng.uniform(0.05, 0.95, (5, 3, WIDTH)).astype("f")
    kernels = tfd.MultivariateNormalDiag(mean, np.exp(log_var / 2))
    prior = tfd.MultivariateNormalDiag(np.zeros(2, "f"))
    q = tfd.MixtureSameFamily(tfd.Categorical(probs=alpha), kernels)
    log_likelihood = tfd.Bernoulli(probs=output).log_prob(x[:, None]).numpy().sum(-1)
    log_w = log_likelihood + prior.log_prob(z).numpy() - q.log_prob(z.swapaxes(0, 1)).numpy().T
    expected = {
        "pmd": -special.logsumexp(log_w, axis=1, b=alpha),
        "elbo": -log_w @ alpha,
        "thesis": (kernels.kl_divergence(prior).numpy() - log_likelihood) @ alpha,
    }[objective]
    loss = build_loss(alpha, x, z, objective=objective)
    np.testing.assert_allclose(to_array(loss(x, output, z, mean, log_var)), expected, rtol=1e-4)
    flat = output.reshape(-1, WIDTH)
    np.testing.assert_allclose(to_array(loss(x, flat, z, mean, log_var)), expected, rtol=1e-4)


def test_single_kernel_matches_plain_vae_loss(rng):
    x = make_patterns(5)
    z, mean, log_var = sample_particles(rng, m=1)
    decoder = make_networks()[1]
    cross_entropy = -stats.bernoulli.logpmf(x, to_array(decoder(z[:, 0]))).sum(1)
    analytic = 0.5 * (mean**2 + np.exp(log_var) - 1 - log_var).sum((1, 2))
    sampled = (stats.norm.logpdf(z, mean, np.exp(log_var / 2)) - stats.norm.logpdf(z)).sum((1, 2))
    for objective, kl in {"pmd": sampled, "elbo": sampled, "thesis": analytic}.items():
        loss = pmd.PMDLoss(objective=objective)(x, decoder, z, mean, log_var)
        np.testing.assert_allclose(to_array(loss), cross_entropy + kl, rtol=1e-4)


def test_loss_bounds_closed_form_and_tightens_with_training():
    vae, distribution, _ = make_linear_gaussian(2)
    x = distribution.rvs(4000)
    vae.decoder.trainable = False
    vae.compile(keras.optimizers.Adam(0.02))
    before = vae.evaluate(x, batch_size=500, verbose=0, return_dict=True)["loss"]
    vae.fit(x, epochs=5, batch_size=100, verbose=0)
    after = vae.evaluate(x, batch_size=500, verbose=0, return_dict=True)["loss"]
    exact = -distribution.logpdf(x).mean()
    assert exact < after < exact + 0.5 < before


@pytest.mark.parametrize("width", [784, 100_000])
@pytest.mark.parametrize("likelihood", ["bernoulli", "gaussian"])
def test_log_weights_stay_finite(width, likelihood, rng):
    x = (rng.random((5, width)) < 0.5).astype("f")
    z, mean, log_var = sample_particles(rng)
    loss = pmd.PMDLoss(likelihood)
    values = loss(x, rng.random((5, 3, width), "f"), z, mean, log_var, training=True)
    buffer_values = to_array(loss.batch_buffer.values)
    assert np.isfinite(to_array(values)).all()
    assert loss.batch_buffer.consume_rows().log_weights.shape == (5, 3)
    loss.batch_buffer.values.assign(buffer_values)
    pmd.PMDCallback(1.0).step(loss)
    assert to_array(loss.alpha).min() > 0 and to_array(loss.alpha).sum() == pytest.approx(1)


def test_logits_and_probabilities_agree(rng):
    x = make_patterns(5)
    z, mean, log_var = sample_particles(rng)
    logits = rng.normal(size=(5, 3, WIDTH))
    first = pmd.PMDLoss("bernoulli_logits")(x, logits, z, mean, log_var)
    second = pmd.PMDLoss("bernoulli")(x, special.expit(logits), z, mean, log_var)
    np.testing.assert_allclose(to_array(first), to_array(second), rtol=1e-4)


def test_resampled_gradient_is_unbiased(rng):
    x = np.repeat(make_patterns(1), 20_000, axis=0)
    decoder = make_networks()[1]
    z, mean, log_var = (np.repeat(a, len(x), axis=0) for a in sample_particles(rng, batch=1))
    gradients = []
    for count in (None, 1):
        loss = pmd.PMDLoss(backward_particles=count, forward_particles="all")
        loss.build(x.shape, z.shape)

        def compute_total_loss(z, loss=loss):
            return ops.sum(loss(ops.array(x), decoder, z, mean, log_var, training=True))

        gradients.append(to_array(ops.grad(compute_total_loss)(ops.array(z))).mean(0))
    np.testing.assert_allclose(*gradients, atol=0.03)


@pytest.mark.parametrize("log_var", [-80, 80])
@pytest.mark.parametrize("objective", ["pmd", "thesis"])
def test_extreme_encoders_and_saturated_sigmoids_stay_finite(log_var, objective):
    vae = make_small_vae(objective=objective)
    head = vae.encoder.layers[-1]
    last = vae.decoder.layers[-1]
    head.bias.assign(np.repeat([0, log_var / 2], head.bias.shape[0] // 2))
    last.bias.assign(np.resize([200, -200], WIDTH))
    before = to_array(last.bias)
    history = vae.fit(make_patterns(32), verbose=0).history
    assert np.isfinite(history["loss"]).all()
    assert all(np.isfinite(w).all() for w in vae.get_weights())
    assert (to_array(last.bias) != before).all()


def test_warm_up_and_free_bits_apply_in_training_only(rng):
    x = make_patterns(5)
    z, mean, log_var = sample_particles(rng)
    output = np.full((5, 3, WIDTH), 0.5, "f")
    arguments = (x, output, z, mean, log_var)
    reconstruction_loss = WIDTH * np.log(2)
    full = to_array(pmd.PMDLoss(objective="thesis")(*arguments))
    warming = pmd.PMDLoss(objective="thesis", kl_warmup_steps=4)
    for weight in (0.25, 0.5, 0.75, 1, 1):
        np.testing.assert_allclose(to_array(warming(*arguments)), full, rtol=1e-5)
        value = to_array(warming(*arguments, training=True))
        np.testing.assert_allclose(
            value, reconstruction_loss + weight * (full - reconstruction_loss), rtol=1e-5
        )
    floored = pmd.PMDLoss(objective="thesis", free_bits=50)
    assert to_array(floored(*arguments, training=True)).mean() == pytest.approx(
        reconstruction_loss + 100, rel=1e-5
    )
    np.testing.assert_allclose(to_array(floored(*arguments)), full, rtol=1e-5)
