"""Dicts of priors: supports, dependent entries, and results by name."""

import numpy as np
import pytest
from helpers import tensorflow_only
from keras import ops
from posterior_helpers import compute_constant_log_likelihood, fit_posterior
from scipy import special, stats

from keras_pmd.distributions.priors import GaussianMixture, Normal
from keras_pmd.posterior.priors.joint import JointPrior


@pytest.fixture(scope="module")
def posterior():
    """A posterior that equals its prior, which has every kind of support."""
    prior = {
        "rate": stats.gamma(3, scale=2),
        "fraction": stats.beta([2, 5], 3),
        "negative": stats.weibull_max(2),
        "simplex": stats.dirichlet([2, 3, 5]),
        "dependent": lambda rate: stats.uniform(0, rate),
        "pair": stats.multivariate_normal([1, -1], [[1, 0.5], [0.5, 2]]),
        "random_variable": stats.Normal(mu=3, sigma=2),
    }
    return fit_posterior(compute_constant_log_likelihood, prior)


def test_support_transforms_preserve_the_prior(posterior):
    levels = np.array([0.1, 0.5, 0.9])
    quantiles = posterior.quantile(levels)
    for name in ("rate", "fraction", "negative"):
        cdf = posterior.prior[name].cdf(quantiles[name]).T
        np.testing.assert_allclose(cdf, np.broadcast_to(levels, cdf.shape), atol=0.03)
    mean = posterior.mean()
    np.testing.assert_allclose(mean["simplex"], [0.2, 0.3, 0.5], atol=0.01)
    other_means = [*mean["pair"], mean["random_variable"], mean["dependent"]]
    np.testing.assert_allclose(other_means, [1, -1, 3, 3], atol=0.2)
    assert posterior.log_evidence == pytest.approx(0, abs=0.05)


def test_results_are_named_and_in_natural_units(posterior):
    draws = posterior.sample(500, seed=0)
    assert draws["rate"].shape == (500,)
    assert (draws["dependent"] < draws["rate"]).all()
    assert posterior.particles["simplex"].shape == (1000, 3)
    assert posterior.names[:2] == ["rate", "fraction[0]"]
    mean = posterior.mean()["rate"]
    assert posterior.weights @ posterior.particles["rate"] == pytest.approx(mean)
    row = next(line for line in posterior.summary().splitlines() if line.startswith("rate"))
    assert float(row.split()[1]) == pytest.approx(mean, abs=0.01)


def test_invalid_query_arguments_raise(posterior):
    with pytest.raises(ValueError, match="must be in"):
        posterior.quantile(90)
    with pytest.raises(ValueError, match="must be a dict"):
        posterior.log_prob(np.zeros(11))


def test_to_arviz_keeps_names_and_shapes(posterior):
    pytest.importorskip("arviz")
    draws = posterior.to_arviz().posterior
    assert draws["simplex"].shape == (4, 250, 3)
    assert float(draws["rate"].mean()) == pytest.approx(6, abs=0.4)


@tensorflow_only
def test_tfp_priors_match_the_conjugate_posterior(tfd):
    prior = {
        "p": tfd.Dirichlet([1.0, 1.0, 1.0]),
        "scale": tfd.Gamma(20.0, 10.0),
        "offset": lambda scale: tfd.Normal(np.zeros(2), scale),
    }
    posterior = fit_posterior(
        lambda theta, counts: counts * ops.log(theta["p"]), prior, [9.0, 0.0, 3.0]
    )
    exact = stats.dirichlet([10, 1, 4])
    np.testing.assert_allclose(posterior.mean()["p"], exact.mean(), atol=0.01)
    np.testing.assert_allclose(posterior.std()["offset"], np.sqrt(4.2), rtol=0.08)
    log_evidence = special.gammaln([3, 10, 4]).sum() - special.gammaln(15)
    assert posterior.log_evidence == pytest.approx(log_evidence, abs=0.05)


@pytest.mark.parametrize("is_noncentered", [False, True])
def test_gradient_matches_central_differences(is_noncentered, rng):
    prior = JointPrior(
        {
            "tau": stats.gamma(3),
            "simplex": stats.dirichlet([2, 3, 4]),
            "theta": lambda tau: stats.t(5, np.zeros(2), tau),
            "mixture": GaussianMixture([[0.0, 1.0], [2.0, 0.0]]),
        }
    )
    if is_noncentered:
        prior = prior.to_noncentered()

    def compute_log_joint(points):
        values, log_prior = prior.compute_values_and_log_prob(points)
        return log_prior + np.sin(values).sum(1)

    point = rng.normal(size=(1, 7))
    steps = 0.01 * np.eye(7)
    expected = (compute_log_joint(point + steps) - compute_log_joint(point - steps)) / 0.02
    np.testing.assert_allclose(prior.compute_gradient(point, np.cos)[0], expected, atol=2e-3)


@pytest.mark.parametrize(
    ("prior", "message"),
    [
        ({}, "at least one"),
        ({"k": stats.poisson(3)}, "continuous"),
        ({"a": stats.norm}, "arguments filled in"),
        ({"a": 1.0}, r"prior\['a'\]"),
        ({"a": stats.norm(0, -1)}, "Check its arguments"),
        ({"a": lambda b: Normal(loc=b), "b": Normal()}, "earlier entries"),
        ({"a": Normal(), "c": lambda b: Normal(loc=b)}, "earlier entries"),
        ({"a": Normal(3000)}, "2,000"),
        (Normal(), "how many parameters"),
    ],
)
def test_invalid_prior_raises(prior, message):
    with pytest.raises(ValueError, match=message):
        fit_posterior(compute_constant_log_likelihood, prior)
