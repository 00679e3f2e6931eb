"""Each of the solver's three methods in isolation, and the errors for runs that fail."""

from dataclasses import replace

import numpy as np
import pytest
from posterior_helpers import compute_normal_log_pdf, fit_posterior

from keras_pmd.distributions.priors import Normal
from keras_pmd.posterior import solver
from keras_pmd.posterior.log_density import BatchedLogDensity
from keras_pmd.posterior.priors.joint import JointPrior
from keras_pmd.posterior.proposal.initialization import make_prior_proposal
from keras_pmd.posterior.solver import SolverOptions, StepHistory
from keras_pmd.posterior.target import PosteriorTarget
from keras_pmd.posterior.thresholds import SolverThresholds

# A standard normal prior in two dimensions, and one observation of each coordinate.
OBSERVATION = 2.0
NOISE_STD = 0.2
EXACT_MEAN = OBSERVATION / (1 + NOISE_STD**2)
EXACT_LOG_EVIDENCE = 2 * compute_normal_log_pdf(OBSERVATION, 0, np.hypot(1, NOISE_STD))
AUTO = SolverOptions(num_particles=512)
SMC_ONLY = replace(AUTO, representation="particles")


@pytest.fixture(scope="module")
def target():
    def compute_terms(theta, _):
        return compute_normal_log_pdf(OBSERVATION, np.asarray(theta), NOISE_STD)

    prior = JointPrior(Normal(2))
    likelihood = BatchedLogDensity(compute_terms, None, prior.pilot_points, 1024, "float32")
    return PosteriorTarget(prior, likelihood, use_gradients=False)


@pytest.fixture
def prior_sample(target, rng):
    return solver.draw_importance_batch(make_prior_proposal(target), AUTO, rng)


def assert_matches_posterior(sample, *, mean_tolerance, evidence_tolerance):
    mean, _ = sample.draws.estimate_mean(sample.compute_values())
    np.testing.assert_allclose(mean, EXACT_MEAN, atol=mean_tolerance)
    log_evidence = sample.estimate_log_evidence()
    assert log_evidence == pytest.approx(EXACT_LOG_EVIDENCE, abs=evidence_tolerance)


def test_importance_sampling_adapts_from_the_prior(prior_sample, rng):
    history = StepHistory()
    attempt = solver.run_adaptive_importance_sampling(prior_sample, AUTO, history, rng)
    assert attempt.is_converged
    assert set(history.representations) == {"kde"}
    assert history.ess_fractions[0] < 0.05 < 0.5 < history.ess_fractions[-1]
    assert_matches_posterior(attempt.sample, mean_tolerance=0.02, evidence_tolerance=0.05)


def test_importance_sampling_fails_at_the_adaptation_limit(prior_sample, rng):
    options = replace(AUTO, thresholds=SolverThresholds(max_adaptations=1))
    history = StepHistory()
    attempt = solver.run_adaptive_importance_sampling(prior_sample, options, history, rng)
    assert "did not converge" in attempt.failure
    assert history.step_count == 1


@pytest.mark.parametrize("has_mode", [True, False])
def test_pilot_smc_locates_the_mass_from_the_mode_or_the_prior(has_mode, target, rng):
    start = solver.make_laplace_start(target, SMC_ONLY, rng)._replace(has_mode=has_mode)
    history = StepHistory()
    attempt = solver.run_pilot_smc(start, start.sample, SMC_ONLY, history, rng)
    assert not attempt.is_converged
    assert (history.step_count == 1) == has_mode
    assert_matches_posterior(attempt.sample, mean_tolerance=0.05, evidence_tolerance=0.7)
    mixture = attempt.proposal.mixture
    np.testing.assert_allclose(np.exp(mixture.log_weights) @ mixture.means, EXACT_MEAN, atol=0.05)


def test_confirmed_smc_converges_after_two_runs(prior_sample, rng):
    history = StepHistory()
    attempt = solver.run_confirmed_smc(prior_sample.proposal, prior_sample, SMC_ONLY, history, rng)
    assert attempt.is_converged
    assert set(history.representations) == {"particles"}
    assert_matches_posterior(attempt.sample, mean_tolerance=0.02, evidence_tolerance=0.1)


def test_confirmed_smc_rejects_a_single_run(prior_sample, rng):
    options = replace(SMC_ONLY, thresholds=SolverThresholds(max_rounds=1))
    proposal = prior_sample.proposal
    attempt = solver.run_confirmed_smc(proposal, prior_sample, options, StepHistory(), rng)
    assert "no second run" in attempt.failure


def test_collapsed_particles_raise():
    def compute_degenerate_log_likelihood(theta, x):
        return np.where(np.asarray(theta) == np.max(theta), 0 * x, -np.inf)

    with pytest.raises(RuntimeError, match="collapsed"):
        fit_posterior(compute_degenerate_log_likelihood, Normal(1), np.ones(10))


def test_disagreeing_mode_searches_raise():
    def compute_multimodal_log_likelihood(theta):
        return 300 * np.cos(7 * np.asarray(theta) ** 2 + np.roll(theta, 1, axis=1) * 9).sum(1)

    with pytest.raises(RuntimeError, match="never agreed"):
        fit_posterior(
            compute_multimodal_log_likelihood,
            Normal(6),
            num_particles=20,
            representation="particles",
        )
