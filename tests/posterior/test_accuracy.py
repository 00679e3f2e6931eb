"""Posterior moments and log evidence against closed forms and quadrature."""

import numpy as np
import pytest
import tied_mixture
from keras import ops
from posterior_helpers import (
    HALF_LOG_2PI,
    SCHOOL_EFFECTS,
    SCHOOL_ERRORS,
    compute_normal_log_pdf,
    fit_posterior,
)
from scipy import special, stats

from keras_pmd.distributions.priors import Normal


def make_conjugate_regression(rng, row_count, dim):
    """Return the data, and the exact posterior mean, standard deviation and log evidence."""
    X = rng.normal(size=(row_count, dim)) + rng.normal(size=(row_count, 1))
    y = X @ rng.normal(size=dim) + rng.normal(size=row_count)
    precision = np.eye(dim) + X.T @ X
    mean = np.linalg.solve(precision, X.T @ y)
    penalty = (mean @ mean + np.linalg.slogdet(precision)[1]) / 2
    log_evidence = stats.norm.logpdf(y - X @ mean).sum() - penalty
    return (X, y), mean, np.sqrt(np.diag(np.linalg.inv(precision))), log_evidence


def compute_regression_log_likelihood(theta, data, xp=ops):
    X, y = data
    return -0.5 * (y - xp.matmul(theta, xp.transpose(X))) ** 2 - HALF_LOG_2PI


def compute_grid_moments(grid, log_joint):
    weights = special.softmax(log_joint)
    mean = (weights * grid).sum()
    return mean, np.sqrt((weights * (grid - mean) ** 2).sum())


def integrate_log_noise_posterior(X, y, coefficient_scale, log_noise_scale):
    """Return the mean and std of log σ and the log evidence, with the coefficients marginalized."""
    grid, spacing = np.linspace(-6, 10, 4001, retstep=True)
    eigenvalues, eigenvectors = np.linalg.eigh(coefficient_scale**2 * X @ X.T)
    stds = np.sqrt(np.maximum(eigenvalues, 0) + np.exp(2 * grid)[:, None])
    log_joint = compute_normal_log_pdf(y @ eigenvectors, 0, stds).sum(1)
    log_joint += compute_normal_log_pdf(grid, 0, log_noise_scale)
    return *compute_grid_moments(grid, log_joint), special.logsumexp(log_joint) + np.log(spacing)


@pytest.mark.core
@pytest.mark.parametrize(
    ("row_count", "dim", "representation"),
    [(5000, 20, "auto"), (300, 3, "kde"), (300, 3, "particles")],
)
def test_conjugate_regression_matches_closed_form(row_count, dim, representation, rng):
    data, mean, std, log_evidence = make_conjugate_regression(rng, row_count, dim)
    posterior = fit_posterior(
        compute_regression_log_likelihood, Normal(dim), data, representation=representation
    )
    assert (np.abs(posterior.mean() - mean) < 0.2 * std).all()
    np.testing.assert_allclose(posterior.std(), std, rtol=0.15)
    np.testing.assert_allclose(posterior.sample(5000, seed=0).std(0), std, rtol=0.15)
    assert posterior.log_evidence == pytest.approx(log_evidence, abs=1)
    assert posterior.ess_history[-1] > 300
    assert representation == "auto" or set(posterior.moves) == {representation}


@pytest.mark.core
def test_numpy_likelihood_matches_closed_form_without_gradients(rng):
    data, mean, std, log_evidence = make_conjugate_regression(rng, 500, 4)

    def compute_log_likelihood(theta, data):
        arrays = [np.asarray(array) for array in data]
        return compute_regression_log_likelihood(np.asarray(theta), arrays, xp=np)

    posterior = fit_posterior(compute_log_likelihood, Normal(4), data)
    assert (np.abs(posterior.mean() - mean) < 0.2 * std).all()
    assert abs(posterior.log_evidence - log_evidence) < 1


@pytest.mark.parametrize(
    ("row_count", "dim"), [pytest.param(50, 10, marks=pytest.mark.core), (16, 12)]
)
def test_regression_with_unknown_noise_and_vague_priors_matches_quadrature(row_count, dim, rng):
    X = rng.normal(size=(row_count, dim))
    y = X @ rng.normal(size=dim) + rng.normal(size=row_count)

    def compute_log_likelihood(theta, data):
        X, y = data
        log_noise = theta[:, -1:]
        residuals = y - ops.matmul(theta[:, :-1], ops.transpose(X))
        return -0.5 * (residuals * ops.exp(-log_noise)) ** 2 - log_noise - HALF_LOG_2PI

    posterior = fit_posterior(compute_log_likelihood, Normal(scale=[1000] * dim + [2.5]), (X, y))
    mean, std, log_evidence = integrate_log_noise_posterior(X, y, 1000, 2.5)
    assert posterior.mean()[-1] == pytest.approx(mean, abs=0.1 * std)
    assert posterior.std()[-1] == pytest.approx(std, rel=0.1)
    assert posterior.log_evidence == pytest.approx(log_evidence, abs=0.1)


@pytest.mark.core
@pytest.mark.parametrize("errors", [SCHOOL_ERRORS, SCHOOL_ERRORS / 100], ids=["weak", "precise"])
def test_hierarchical_model_matches_quadrature(errors):
    prior = {
        "mu": Normal(scale=5),
        "tau": stats.halfcauchy(scale=5),
        "theta": lambda mu, tau: Normal(8, mu, tau),
    }

    def compute_log_likelihood(theta, data):
        assert theta["tau"].shape[1:] == (1,)
        assert theta["theta"].shape[1:] == (8,)
        effects, errors = data
        return -0.5 * ((effects - theta["theta"]) / errors) ** 2 - ops.log(errors) - HALF_LOG_2PI

    posterior = fit_posterior(compute_log_likelihood, prior, (SCHOOL_EFFECTS, errors))
    mu, tau = np.meshgrid(np.arange(-20, 30, 0.25), np.arange(0.05, 80, 0.1))
    marginal_stds = np.hypot(tau[..., None], errors)
    log_joint = stats.norm.logpdf(SCHOOL_EFFECTS, mu[..., None], marginal_stds).sum(-1)
    log_joint += stats.norm.logpdf(mu, 0, 5) + prior["tau"].logpdf(tau)
    for name, grid in (("mu", mu), ("tau", tau)):
        mean, std = compute_grid_moments(grid, log_joint)
        assert posterior.mean()[name] == pytest.approx(mean, abs=0.1 * std)
        assert posterior.std()[name] == pytest.approx(std, rel=0.1)
    log_evidence = special.logsumexp(log_joint) + np.log(0.25 * 0.1)
    assert posterior.log_evidence == pytest.approx(log_evidence, abs=0.06)


@pytest.mark.core
def test_tied_mixture_has_the_exact_mass_in_both_modes():
    x = tied_mixture.simulate_data(0)
    exact = tied_mixture.compute_exact_posterior(x)
    posterior = fit_posterior(tied_mixture.log_likelihood, Normal(2), x)
    assert tied_mixture.compute_total_variation(posterior, exact) < 0.16
    upper_mass = posterior.weights[posterior.particles[:, 1] > 0].sum()
    assert upper_mass == pytest.approx(exact[tied_mixture.GRID[:, 1] > 0].sum(), abs=0.08)


def test_narrow_mode_in_the_prior_tail_has_the_exact_mass():
    def compute_log_likelihood(theta):
        theta = np.asarray(theta)
        broad = compute_normal_log_pdf(theta, 0, 1).sum(1)
        narrow = 25 + compute_normal_log_pdf(theta, 5, 0.05).sum(1)
        return np.logaddexp(broad, narrow)

    posterior = fit_posterior(compute_log_likelihood, Normal(2))
    broad_log_mass = 2 * compute_normal_log_pdf(0, 0, np.sqrt(2))
    narrow_log_mass = 25 + 2 * compute_normal_log_pdf(5, 0, np.hypot(1, 0.05))
    log_evidence = np.logaddexp(broad_log_mass, narrow_log_mass)
    draws = posterior.sample(20_000, seed=0)
    is_narrow = draws[:, 0] > 4
    assert is_narrow.mean() == pytest.approx(np.exp(narrow_log_mass - log_evidence), abs=0.02)
    assert draws[is_narrow].std() == pytest.approx(0.05, rel=0.1)
    assert posterior.log_evidence == pytest.approx(log_evidence, abs=0.03)
    points = np.array([[0, 0], [5, 5], [4.95, 5]])
    log_joint = compute_log_likelihood(points) + compute_normal_log_pdf(points, 0, 1).sum(1)
    np.testing.assert_allclose(posterior.log_prob(points), log_joint - log_evidence, atol=0.2)


def test_spike_and_slab_includes_the_slab_that_has_no_mode():
    def compute_log_likelihood(theta):
        spike = compute_normal_log_pdf(np.asarray(theta), 0, 0.001).sum(1)
        slab = compute_normal_log_pdf(np.asarray(theta), 0, 0.1).sum(1)
        return np.logaddexp(spike, slab)

    posterior = fit_posterior(compute_log_likelihood, Normal(6, scale=10))
    log_evidence = np.log(2) + 6 * compute_normal_log_pdf(0, 0, 10)
    assert posterior.log_evidence == pytest.approx(log_evidence, abs=0.1)
    np.testing.assert_allclose(posterior.std(), 0.1 / np.sqrt(2), rtol=0.1)


def test_funnel_has_the_exact_tail_quantiles():
    def compute_log_likelihood(theta):
        theta = np.asarray(theta)
        log_conditional = compute_normal_log_pdf(theta[:, 1:], 0, np.exp(theta[:, :1] / 2))
        return (log_conditional - compute_normal_log_pdf(theta[:, 1:], 0, 300)).sum(1)

    posterior = fit_posterior(compute_log_likelihood, Normal(scale=[3] + [300] * 4))
    quantiles = posterior.quantile([0.025, 0.5, 0.975])[:, 0]
    np.testing.assert_allclose(quantiles, [-5.88, 0, 5.88], atol=0.4)
    assert posterior.log_evidence == pytest.approx(0, abs=0.05)


def test_ordering_constraint_yields_order_statistics():
    def compute_log_indicator(theta):
        return np.where((np.diff(np.asarray(theta)) > 0).all(1), 0.0, -np.inf)

    posterior = fit_posterior(compute_log_indicator, Normal(6))
    exact_draws = np.sort(np.random.default_rng(0).normal(size=(100_000, 6)))
    np.testing.assert_allclose(posterior.mean(), exact_draws.mean(0), atol=0.06)
    np.testing.assert_allclose(posterior.std(), exact_draws.std(0), rtol=0.1)
    assert posterior.log_evidence == pytest.approx(-np.log(720), abs=0.15)


def test_evidence_is_exact_under_prior_data_conflict(rng):
    y = rng.normal(500, 1, 100)
    posterior = fit_posterior(lambda theta, y: -0.5 * (y - theta) ** 2, Normal(1), y)
    log_evidence = -0.5 * (y @ y - y.sum() ** 2 / 101 + np.log(101))
    assert posterior.log_evidence == pytest.approx(log_evidence, abs=0.05)
