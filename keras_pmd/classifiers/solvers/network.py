"""Constrained particle mirror descent for a network, where q ∝ p0 · exp(Σ λ_n y_n L(x_n, θ))."""

from typing import NamedTuple

import numpy as np

from keras_pmd._arrays import numpy_ops
from keras_pmd.classifiers.discriminant import NetworkDiscriminant
from keras_pmd.classifiers.problem import MarginProblem, SolvedProblem
from keras_pmd.classifiers.solvers import newton
from keras_pmd.classifiers.solvers.particles import compute_log_prior_and_gradient, sample_prior
from keras_pmd.distributions.priors import Prior
from keras_pmd.inference.mirror import find_max_step_size, take_mirror_step
from keras_pmd.inference.moves import rejuvenate_particles
from keras_pmd.inference.resampling import resample_systematic

DEFAULT_NUM_STEPS = 15

_SUBPROBLEM_TOL = 1e-8
# The surrogate only provides scores for calibration, so it needs less accuracy.
_SURROGATE_TOL = 1e-4
_INITIAL_MALA_STEP_SIZE = 0.1
_MAX_MALA_STEPS = 8


class NetworkSolution(NamedTuple):
    """An ensemble with E_q[L(x)] ≈ Σ_i coefficients_i · L(x, particles_i) + intercept.

    Attributes:
        particles: Flattened network weights, `(m, weights)`.
        coefficients: Coefficient of each particle's score, `(m,)`.
        intercept: Intercept of the score.
        linear_surrogate: A linear model of the particles' scores, which is cheap to cross-validate.
    """

    particles: np.ndarray
    coefficients: np.ndarray
    intercept: float
    linear_surrogate: SolvedProblem


def solve_with_network(
    problem: MarginProblem,
    discriminant: NetworkDiscriminant,
    prior: Prior,
    num_particles: int,
    num_steps: int,
    rng: np.random.Generator,
) -> NetworkSolution:
    """Run `num_steps` mirror steps on particles of the network's weights.

    Each step approximates the scores as jointly Gaussian under q. That subproblem is linear in the
    particles' centered scores, and its multipliers are the target of the mirror step. The last
    subproblem is not followed by a move: its solution corrects the particles' mean score, to first
    order, for the remaining distance to the optimum and for sampling error.
    """
    particles = sample_prior(prior, (num_particles, discriminant.num_weights), rng)
    dual_coef = np.zeros(len(problem.y))
    mala_step_size = _INITIAL_MALA_STEP_SIZE

    def compute_log_density(particles: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return log q and its gradient, for the current value of `dual_coef`."""
        log_prior, prior_gradient = compute_log_prior_and_gradient(prior, particles)
        log_tilt, tilt_gradient = discriminant.compute_log_tilt(problem.X, dual_coef, particles)
        return log_prior.sum(axis=1) + log_tilt, prior_gradient + tilt_gradient

    for _ in range(num_steps - 1):
        scores = discriminant.compute_scores(problem.X, particles)
        solved = _solve_gaussian_subproblem(problem, scores, dual_coef)
        target_dual_coef = problem.y * solved.multipliers
        log_weight_changes = (target_dual_coef - dual_coef) @ scores
        step_size = find_max_step_size(np.zeros(num_particles), log_weight_changes)
        dual_coef = take_mirror_step(dual_coef, target_dual_coef, step_size)

        weights = numpy_ops.softmax(step_size * log_weight_changes)
        indices = resample_systematic(weights, num_particles, rng.random(1))
        covariance = np.diag(particles.var(axis=0))
        particles, mala_step_size, _ = rejuvenate_particles(
            particles[indices],
            compute_log_density,
            covariance,
            mala_step_size,
            rng,
            max_steps=_MAX_MALA_STEPS,
        )

    scores = discriminant.compute_scores(problem.X, particles)
    solved = _solve_gaussian_subproblem(problem, scores, dual_coef)
    coef = solved.solution.coef
    coefficients = 1 / num_particles + (coef - coef.mean()) / np.sqrt(num_particles)
    # The particles' mean score depends on every label, so the surrogate omits that offset.
    surrogate = problem._replace(X=solved.problem.X)
    surrogate_solution = newton.solve_primal(surrogate, newton.DEFAULT_MAX_ITER, _SURROGATE_TOL)
    return NetworkSolution(
        particles,
        coefficients,
        solved.solution.intercept,
        linear_surrogate=SolvedProblem.from_solution(surrogate, surrogate_solution),
    )


def _solve_gaussian_subproblem(
    problem: MarginProblem, scores: np.ndarray, dual_coef: np.ndarray
) -> SolvedProblem:
    """Solve the linear problem whose features are the centered particle `scores`, `(n, m)`."""
    mean_scores = scores.mean(axis=1)
    features = (scores - mean_scores[:, None]) / np.sqrt(scores.shape[1])
    subproblem = problem._replace(X=features, prior_mean=-dual_coef @ features, offset=mean_scores)
    solution = newton.solve_primal(subproblem, newton.DEFAULT_MAX_ITER, _SUBPROBLEM_TOL)
    return SolvedProblem.from_solution(subproblem, solution)
