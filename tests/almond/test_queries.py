"""Posterior queries, compared with Bayes' rule."""

import matplotlib.pyplot as plt
import numpy as np
import pytest
from almond_helpers import fit_almond, fit_linear, make_bimodal_data
from scipy import special, stats

import keras_pmd as pmd
from keras_pmd.almond.results.marginals import PosteriorMarginals


def test_bimodal_fit_recovers_distribution_and_follows_bayes_rule():
    x, u = make_bimodal_data()
    model = fit_almond(x, 1, pmd.likelihoods.Gaussian(scale=1.0))
    samples = model.sample_latent(200_000, seed=0)
    assert samples.shape == (200_000, 1)
    assert stats.wasserstein_distance(samples[:, 0], u) < 0.2
    assert np.isnan(model.acceptance_rates).all()  # the exact fit runs no chains
    likelihoods = stats.norm.pdf(x[:20] - samples)
    np.testing.assert_allclose(model.log_prob(x[:20]), np.log(likelihoods.mean(0)), atol=0.02)
    expected_means = (likelihoods * samples).sum(0) / likelihoods.sum(0)
    np.testing.assert_allclose(model.predict(x[:20])[:, 0], expected_means, atol=0.04)
    np.testing.assert_allclose(model.posterior(x[:20]).mean(), model.encode(x[:20]), atol=1e-4)
    assert stats.spearmanr(model.encode(x)[:, 0], x).statistic > 0.999


def test_three_dimensional_posteriors_match_factor_analysis(rng):
    x = rng.normal(size=(600, 3)) @ rng.normal(size=(3, 5)) + rng.normal(size=(600, 5))
    x[0, :2] = np.nan
    model = fit_almond(x, 3, transform="linear", allow_missing=True)
    mean = model.decode(np.zeros((1, 3)))
    loading = model.decode(np.eye(3)) - mean
    covariance = np.linalg.inv(np.eye(3) + loading @ loading.T)
    assert np.abs(model.encode(x[1:]) - (x[1:] - mean) @ loading.T @ covariance).mean() < 0.08
    variances = model.posterior(x[1:200]).sample(200, 0).var(1).mean(0)
    np.testing.assert_allclose(variances, np.diag(covariance), rtol=0.1)
    np.testing.assert_allclose(loading.T @ loading + np.eye(5), np.cov(x[1:].T), atol=0.35)


def test_plug_in_intervals_and_tails_match_gaussian_posterior(rng):
    x = rng.normal(3, 2, 400)
    model = fit_linear(x, likelihood=None)
    shrinkage = 1 - 1 / x.var()
    posterior = stats.norm(x.mean() + shrinkage * (x[:, None] - x.mean()), np.sqrt(shrinkage))
    interval = model.predict_interval(x, 0.8, plug_in=True)
    np.testing.assert_allclose(interval, posterior.interval(0.8), atol=1e-3)
    tail = model.tail_probability(x, 1, plug_in=True)
    np.testing.assert_allclose(tail, posterior.sf(1), atol=1e-4)


def test_plug_in_intervals_and_tails_match_weighted_samples_for_counts(rng):
    model = fit_almond(pmd.Observations(rng.poisson(rng.gamma(2, 2, 1000))), 1, "poisson")
    samples = model.sample_latent(10**6, 0)[:, 0]
    for count in (0, 9):
        weights = stats.poisson.pmf(count, samples)
        expected = np.quantile(samples, [0.05, 0.95], weights=weights, method="inverted_cdf")
        interval = model.predict_interval([count], 0.9, plug_in=True)
        np.testing.assert_allclose(np.ravel(interval), expected, rtol=0.02)
        tail = model.tail_probability([count], 2, plug_in=True)
        assert tail == pytest.approx(np.average(samples > 2, weights=weights), abs=0.003)
    assert model.tail_probability([0], -1) == pytest.approx(1)


@pytest.mark.parametrize("probability", [1e-4, 0.05, 0.7, 0.95])
def test_mixture_quantile_inverts_cdf_and_handles_point_masses(probability):
    weights = np.array([0.4, 0.6])
    # Two separated normals, two equal normals, two point masses, and one point mass.
    means = np.array([[-3.0, 5.0], [1.0, 1.0], [2.0, 7.0], [0.0, 0.0]])
    variances = np.array([[1.0, 0.01], [4.0, 4.0], [0.0, 0.0], [0.0, 0.0]])
    marginals = PosteriorMarginals(weights, means[:, None], variances[:, None])
    quantiles = marginals.compute_quantile(probability)
    cdf = stats.norm.cdf(quantiles[:2], means[:2], np.sqrt(variances[:2])) @ weights
    np.testing.assert_allclose(cdf, probability, rtol=1e-5)
    np.testing.assert_allclose(quantiles[2:, 0], [2 if probability < 0.4 else 7, 0], atol=1e-9)


def test_log_joint_integrates_to_log_prob(rng):
    x = rng.exponential(2, 500) + rng.normal(size=500)
    model = fit_almond(x)
    z, spacing = np.linspace(-8, 8, 1601, retstep=True)
    integral = special.logsumexp(model.log_joint(x[:9], z), axis=1) + np.log(spacing)
    np.testing.assert_allclose(model.log_prob(x[:9]), integral, atol=1e-5)
    np.testing.assert_allclose(model.log_prob(x[:9], 4096, "sampling"), integral, atol=0.05)


def test_bootstrap_band_matches_sampling_error(rng):
    x = rng.normal(0, 2, 400)
    model = fit_linear(x, likelihood=None)
    means = model.bootstrap_latent(x, num_samples=2000).mean((1, 2))
    assert means.std() == pytest.approx(x.std() / 20, rel=0.15)
    ax = pmd.plots.latent_density(model, x=x, num_resamples=50)
    u, density = ax.lines[0].get_data()
    band = ax.collections[0].get_paths()[0]
    expected = stats.norm.pdf(u, x.mean(), np.sqrt(x.var() - 1))
    np.testing.assert_allclose(density, expected, atol=0.01)
    assert band.contains_points(np.column_stack([u, density])[20:-20]).all()
    assert not band.contains_point((u[100], 1.3 * density[100]))
    plt.close("all")
