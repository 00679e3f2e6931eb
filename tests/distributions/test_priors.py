"""Mixture prior densities, gradients and samples, compared with SciPy."""

import numpy as np
import pytest
from helpers import to_array
from keras import ops
from scipy import special, stats

from keras_pmd import priors
from keras_pmd._backends import backend
from keras_pmd._backends.compiled import CompiledFunction

pytestmark = pytest.mark.core


def test_gaussian_mixture_matches_scipy(rng):
    means = rng.normal(size=(3, 2))
    scales = np.array([0.5, 1, 2])
    weights = [0.2, 0.3, 0.5]
    z = rng.normal(size=(9, 2))
    component_log_probs = stats.norm.logpdf(z[:, None], means, scales[:, None]).sum(-1)
    expected = special.logsumexp(component_log_probs, axis=1, b=weights)

    prior = priors.GaussianMixture(means, scales, weights)
    for points in (z, ops.array(z, "float32")):
        np.testing.assert_allclose(to_array(prior.log_prob(points)), expected, rtol=1e-5)
    np.testing.assert_allclose(prior.sample(40_000, seed=0).mean(0), weights @ means, atol=0.04)


def test_compiled_log_prob_and_gradient_are_accurate_for_narrow_components(rng):
    scale = 2**-10
    means = rng.normal(100, 10, (40, 8)).astype("float32")
    z = means[:6, None] + rng.normal(0, scale, (6, 3, 8)).astype("float32")
    prior = priors.GaussianMixture(means, scale)
    function = CompiledFunction(lambda z: backend.value_and_gradient(prior.log_prob, z), xla=True)
    log_prob, gradient = function(z)

    # The components are far apart, so only the nearest one contributes to the density.
    noise = (z.astype(float) - means[:6, None]) / scale
    expected = (stats.norm.logpdf(noise) - np.log(scale)).sum(-1) - np.log(len(means))
    np.testing.assert_allclose(log_prob, expected, atol=1e-3)
    np.testing.assert_allclose(gradient, -noise / scale, atol=0.01)
