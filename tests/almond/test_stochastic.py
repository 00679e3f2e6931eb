"""The Langevin gradient estimator. Complete stochastic fits are integration tests."""

import numpy as np
import pytest
from almond_helpers import fit_almond, fit_linear, make_bimodal_data
from helpers import make_patterns, make_small_vae
from scipy import special, stats

import keras_pmd as pmd
from keras_pmd._networks.flat_weights import FlatWeights
from keras_pmd.almond.data.observations import convert_observations
from keras_pmd.almond.data.standardization import standardize_table
from keras_pmd.almond.stochastic.gradients import LangevinGradient, PersistentChains
from keras_pmd.almond.stochastic.minibatches import make_minibatches


def make_langevin_estimator(model, x, num_chains, rng):
    """Return a full-batch estimator without smoothing, and the fitted model's flat weights."""
    estimate = model._estimate
    table = convert_observations(x, model.likelihood, allow_missing=False)
    standardized = standardize_table(table, estimate.link, estimate.standardization)
    blocks = estimate.to_joint_blocks(standardized, smoothing_width=0.0)
    weights = FlatWeights(estimate.joint.prior)
    estimator = LangevinGradient(
        estimate.joint,
        weights,
        make_minibatches(blocks, np.ones(len(x), bool), len(x)),
        rng,
        PersistentChains.from_proposal(estimate.joint, blocks, num_chains, rng),
        is_adjusted=True,
        num_mala_steps=1,
    )
    return estimator, weights.read_vector()


@pytest.mark.core
def test_langevin_gradient_matches_quadrature(rng):
    x, _ = make_bimodal_data()
    model = fit_almond(x, 1, pmd.likelihoods.Gaussian(scale=1.0))
    estimator, vector = make_langevin_estimator(model, x[:200], 32, rng)
    standardization = model._estimate.standardization
    names = ("loc", "loading", "scales", "logits")
    indices = [model._estimate.parameters.get_slice(name).start for name in names]
    vector[indices[:3]] += 0.3
    gradient = np.mean([estimator.estimate_gradient(vector) for _ in range(200)][50:], axis=0)

    def compute_log_likelihood(vector):
        distribution = estimator.joint.prior.unpack_parameters(vector.astype(float)).distribution
        z = np.linspace(-6, 6, 2001)[:, None]
        densities = stats.norm.pdf(z, distribution.means.T, distribution.scales.T)
        prior = densities @ special.softmax(distribution.logits)
        v = distribution.loc + z * distribution.loading
        u = standardization.origin + standardization.scale * v
        return np.log(prior @ stats.norm.pdf(x[:200] - u)).mean()

    expected = [
        (compute_log_likelihood(vector + step) - compute_log_likelihood(vector - step)) / 0.02
        for step in 0.01 * np.eye(len(vector), dtype="float32")[indices]
    ]
    assert np.abs(expected).max() > 0.2
    np.testing.assert_allclose(gradient[indices], expected, atol=0.02)


def test_nonstationary_chain_of_large_count_does_not_dominate_gradient(rng):
    counts = np.append(rng.poisson(3, 499), 5000)
    model = fit_linear(counts, "poisson")
    estimator, vector = make_langevin_estimator(model, counts, 4, rng)
    stationary_gradients = [estimator.estimate_gradient(vector) for _ in range(200)][150:]
    vector[model._estimate.parameters.get_slice("loading")] *= np.exp(0.1)
    gradient = estimator.estimate_gradient(vector)
    assert np.abs(gradient).max() < 3 * np.abs(stationary_gradients).max()


def test_refinement_without_langevin_stage_keeps_weights():
    vae = make_small_vae()
    x = make_patterns()
    vae.fit(x, verbose=0)
    model = pmd.ALMOND.from_vae(vae, langevin=None)
    model.fit(x, verbose=0)
    pairs = zip(model.vae.decoder.get_weights(), vae.decoder.get_weights(), strict=True)
    for actual, expected in pairs:
        np.testing.assert_array_equal(actual, expected)
