"""The fitted mixture, the initial proposals and the reparameterization."""

import numpy as np
import pytest
from keras import ops
from posterior_helpers import compute_normal_log_pdf
from scipy import special

from keras_pmd.distributions.priors import Normal
from keras_pmd.posterior.log_density import BatchedLogDensity
from keras_pmd.posterior.priors.joint import JointPrior
from keras_pmd.posterior.proposal.initialization import (
    fit_variational_proposal,
    make_laplace_proposal,
)
from keras_pmd.posterior.proposal.mixture_fit import fit_diagonal_gaussian, fit_mixture
from keras_pmd.posterior.proposal.modes import find_modes
from keras_pmd.posterior.proposal.reparameterization_fit import fit_reparameterization
from keras_pmd.posterior.target import PosteriorTarget


def test_mixture_fit_is_robust_to_an_outlier_between_modes(rng):
    points = rng.normal(rng.choice([-10, 10], (1000, 1)))
    points[-1] = 0
    mixture = fit_mixture(fit_diagonal_gaussian(points), points, np.zeros(1000))
    assert np.abs(mixture.sample(20_000, rng)).std() == pytest.approx(1, abs=0.12)


@pytest.mark.parametrize("use_gradients", [True, False])
def test_variational_fit_moves_from_the_mode_to_the_typical_set(use_gradients, rng):
    y = rng.normal(0, 2, 40)
    prior = JointPrior({"log_tau": Normal(), "z": Normal(40)})

    def compute_terms(theta, y):
        return -0.5 * (y - ops.exp(theta[:, :1]) * theta[:, 1:]) ** 2

    likelihood = BatchedLogDensity(compute_terms, y, prior.pilot_points, 256, "float32")
    target = PosteriorTarget(prior, likelihood, use_gradients)
    laplace = make_laplace_proposal(target, find_modes(target, rng))
    variational = fit_variational_proposal(laplace, rng)

    grid = np.linspace(-3, 3, 601)
    log_joint = compute_normal_log_pdf(y, 0, np.hypot(1, np.exp(grid))[:, None]).sum(1)
    weights = special.softmax(log_joint + compute_normal_log_pdf(grid, 0, 1))
    mean = weights @ grid
    std = np.sqrt(weights @ (grid - mean) ** 2)
    assert laplace.mixture.means[0, 0] > mean + 5 * std
    assert variational.mixture.means[0, 0] == pytest.approx(mean, abs=1.5 * std)


def test_reparameterization_has_a_consistent_inverse_jacobian_and_gradient(rng):
    t = rng.normal(size=(2000, 1))
    points = np.hstack([t, t**2 + np.exp(t) * rng.normal(size=(2000, 3))])
    reparameterization = fit_reparameterization(points, np.zeros(2000))
    assert [transform.conditioning_index for transform in reparameterization.transforms] == [0]

    step = 1e-6
    z = rng.normal(size=(1, 4))
    x, log_jacobian = reparameterization.forward(z)
    shifted_x, shifted_log_jacobian = reparameterization.forward(z + step * np.eye(4))
    jacobian = (shifted_x - x) / step
    np.testing.assert_allclose(reparameterization.inverse(x)[0], z)
    np.testing.assert_allclose(log_jacobian, np.linalg.slogdet(jacobian)[1], atol=1e-4)

    x_gradient = rng.normal(size=4)
    expected = jacobian @ x_gradient + (shifted_log_jacobian - log_jacobian) / step
    gradient = reparameterization.pull_back_gradient(z, x_gradient[None])[0]
    np.testing.assert_allclose(gradient, expected, atol=1e-3)
