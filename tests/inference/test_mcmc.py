"""Invariance of the MCMC kernels, and the resampler that precedes them in SMC."""

from typing import NamedTuple

import numpy as np
import pytest
from helpers import to_array
from keras import ops
from scipy import stats

from keras_pmd.inference import mcmc
from keras_pmd.inference.mcmc import ChainState
from keras_pmd.inference.resampling import resample_systematic

NUM_CHAINS = 20_000


def compute_log_gamma_density(z):
    """Return the unnormalized log density of log x, for x ~ Gamma(3)."""
    return (3 * z - np.exp(z))[:, 0]


def compute_log_gamma_gradient(z):
    return 3 - np.exp(z)


def assert_is_log_gamma(z):
    assert stats.kstest(np.exp(z[:, 0]), stats.gamma(3).cdf).pvalue > 0.01


class ScalarPreconditioner(NamedTuple):
    scale: float

    def multiply(self, vectors):
        return self.scale * vectors

    def multiply_transpose(self, vectors):
        return self.scale * vectors


def test_systematic_resampling_is_unbiased_and_within_one_of_the_expected_counts(rng):
    weights = rng.dirichlet(np.ones(6))
    indices = resample_systematic(np.tile(weights, (4000, 1)), 10, rng.random((4000, 1)))
    counts = (indices[..., None] == np.arange(6)).sum(1)
    np.testing.assert_allclose(counts.mean(0), 10 * weights, atol=0.03)
    assert (np.abs(counts - 10 * weights) < 1).all()


def test_mala_preserves_the_target_and_decorrelates(rng):
    def compute_value_and_gradient(z):
        return compute_log_gamma_density(z), compute_log_gamma_gradient(z)

    initial = np.log(rng.gamma(3, size=(NUM_CHAINS, 1)))
    chains = ChainState(initial, *compute_value_and_gradient(initial))
    for _ in range(20):
        momentum = rng.normal(size=initial.shape)
        log_uniform = -rng.exponential(size=NUM_CHAINS)
        chains, _ = mcmc.hmc_step(chains, compute_value_and_gradient, 0.5, momentum, log_uniform)
    assert_is_log_gamma(chains.position)
    assert abs(np.corrcoef(initial[:, 0], chains.position[:, 0])[0, 1]) < 0.2


def test_independence_sampler_converges_to_the_target(rng):
    proposal = stats.norm(0, 2)
    initial = np.zeros((NUM_CHAINS, 1))
    chains = ChainState(initial, compute_log_gamma_density(initial))
    for _ in range(30):
        chains, _ = mcmc.independence_step(
            chains,
            compute_log_gamma_density,
            proposal.rvs(initial.shape, rng),
            lambda z: proposal.logpdf(z[:, 0]),
            -rng.exponential(size=NUM_CHAINS),
        )
    assert_is_log_gamma(chains.position)


def test_position_verlet_is_reversible_and_conserves_energy(rng):
    position, momentum = rng.normal(size=(2, 100, 1))
    settings = (compute_log_gamma_gradient, 0.02, 50, ScalarPreconditioner(0.5))
    end, end_momentum = mcmc.integrate_position_verlet(position, momentum, *settings)
    potential_loss = compute_log_gamma_density(end) - compute_log_gamma_density(position)
    kinetic_loss = mcmc.compute_kinetic_energy_loss(momentum, end_momentum)
    np.testing.assert_allclose(potential_loss + kinetic_loss, 0, atol=0.01)
    returned, _ = mcmc.integrate_position_verlet(end, -end_momentum, *settings)
    np.testing.assert_allclose(returned, position)


@pytest.mark.core
@pytest.mark.parametrize("convert", [np.asarray, ops.convert_to_tensor], ids=["numpy", "tensor"])
def test_metropolis_test_rejects_nan_and_improbable_proposals(convert):
    zeros = np.zeros(3, "float32")
    chains = ChainState(convert(zeros[:, None]), convert(zeros))
    proposed = ChainState(convert(zeros[:, None] + 1), convert(np.float32([0, np.nan, -5])))
    chains, is_accepted, _ = mcmc.accept_proposals(chains, proposed, 0.0, convert(zeros - 1))
    assert to_array(is_accepted).tolist() == [True, False, False]
    assert to_array(chains.position)[:, 0].tolist() == [1, 0, 0]
