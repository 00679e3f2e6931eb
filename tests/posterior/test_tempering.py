"""The step of tempered SMC, on a Gaussian target."""

import numpy as np
import pytest
from posterior_helpers import compute_normal_log_pdf
from scipy import special, stats

from keras_pmd.posterior.proposal.mixture import StudentTMixture
from keras_pmd.posterior.smc.tempering import (
    NUM_GROUPS,
    TemperingPath,
    initialize_particles,
    take_tempering_step,
)


class GaussianTarget:
    """The density of N(3, 0.1²) in each coordinate, with a log evidence of 2."""

    def log_prob(self, points):
        return 2 + compute_normal_log_pdf(points, 3, 0.1).sum(1)

    def compute_gradient(self, points):
        return (3 - points) / 0.01


@pytest.mark.parametrize(("use_gradient", "max_sweeps"), [(False, 16), (True, 4)])
def test_steps_are_pure_and_converge_to_the_target(use_gradient, max_sweeps, rng):
    base = StudentTMixture(np.zeros(1), np.zeros((1, 3)), 2 * np.eye(3)[None])
    path = TemperingPath(base, GaussianTarget(), use_gradient, max_sweeps)
    state = initialize_particles(path, base, 2000, rng)
    initial_points = state.points.copy()
    first, _ = take_tempering_step(state, path, np.random.default_rng(1))
    second, _ = take_tempering_step(state, path, np.random.default_rng(1))
    assert (state.points == initial_points).all()
    assert (first.points == second.points).all()

    while state.beta < 1:
        state, info = take_tempering_step(state, path, rng)
        assert info.ess_fraction > 0.49
    assert stats.kstest(state.points.ravel(), stats.norm(3, 0.1).cdf).statistic < 0.03
    log_evidence = special.logsumexp(state.log_evidence) - np.log(NUM_GROUPS)
    assert log_evidence == pytest.approx(2, abs=0.2)
