"""Constrained particle mirror descent for a linear discriminant."""

import numpy as np

from keras_pmd.classifiers.problem import LinearSolution, MarginProblem, SolvedProblem
from keras_pmd.classifiers.solvers import newton
from keras_pmd.classifiers.solvers.particles import TiltedParticles
from keras_pmd.distributions.priors import Normal
from keras_pmd.inference.mirror import take_mirror_step

DEFAULT_MAX_ITER = 200

# One step moves the mean of a weight by at most this many standard deviations.
_MAX_MEAN_SHIFT = 0.5
# Averaging starts when the mean squared shift is below this value plus the sampling noise.
_STATIONARY_SQUARED_SHIFT = (_MAX_MEAN_SHIFT / 2) ** 2
_SAMPLING_NOISE_FACTOR = 4
_NUM_AVERAGED_ITERATES = 30
# The first of this many equal parts of the averaged iterates is discarded as burn-in.
_BURN_IN_DIVISOR = 3
# Consecutive solutions this close are a fixed point, which needs no averaging.
_FIXED_POINT_ATOL = 1e-6
# The subproblems must be solved accurately enough to detect that fixed point.
_SUBPROBLEM_TOL = 1e-11


def solve_with_normal_prior(problem: MarginProblem, prior: Normal) -> SolvedProblem:
    """Solve `problem` in one exact mirror step, since tilting a Gaussian only shifts its mean."""
    problem = problem._replace(
        prior_mean=prior.loc.item(), prior_precision=prior.scale.item() ** -2
    )
    solution = newton.solve_primal(problem, newton.DEFAULT_MAX_ITER, newton.DEFAULT_TOL)
    return SolvedProblem.from_solution(problem, solution._replace(num_iterations=1))


def solve_by_mirror_descent(
    problem: MarginProblem, particles: TiltedParticles, max_iter: int
) -> SolvedProblem:
    """Solve `problem` under the prior of `particles`, which are updated in place.

    Each iteration approximates q by the Gaussian with the particles' moments, solves that
    subproblem by Newton's method, and takes a mirror step toward its solution. The final iterates
    are averaged to reduce the sampling error.

    Returns:
        The last Gaussian subproblem, with the averaged solution.
    """
    stationary_threshold = (
        _STATIONARY_SQUARED_SHIFT + _SAMPLING_NOISE_FACTOR / particles.num_particles
    )
    previous: LinearSolution | None = None
    iterates: list[np.ndarray] = []
    for iteration in range(1, max_iter + 1):  # noqa: B007
        mean, variance = particles.estimate_moments()
        prior_mean = mean - variance * particles.tilt  # The Gaussian's mean at zero tilt.
        subproblem = problem._replace(prior_mean=prior_mean, prior_precision=1 / variance)
        solution = newton.solve_primal(
            subproblem, newton.DEFAULT_MAX_ITER, _SUBPROBLEM_TOL, previous
        )

        shifts = np.abs(solution.coef - mean) / np.sqrt(variance)
        step_sizes = _MAX_MEAN_SHIFT / np.maximum(shifts, _MAX_MEAN_SHIFT)
        target_tilt = (solution.coef - prior_mean) / variance
        particles.update_tilt(take_mirror_step(particles.tilt, target_tilt, step_sizes))
        particles.resample_and_move(variance)

        if iterates or np.mean(shifts**2) < stationary_threshold:
            iterates.append(np.append(solution.coef, solution.intercept))
        is_fixed_point = (
            previous is not None and np.abs(solution.coef - previous.coef).max() < _FIXED_POINT_ATOL
        )
        has_reached_fixed_point = is_fixed_point and shifts.max() < _MAX_MEAN_SHIFT
        if has_reached_fixed_point or len(iterates) == _NUM_AVERAGED_ITERATES:
            break
        previous = solution

    if is_fixed_point or not iterates:
        solution = solution._replace(num_iterations=iteration, converged=is_fixed_point)
    else:
        average = np.mean(iterates[len(iterates) // _BURN_IN_DIVISOR :], axis=0)
        solution = LinearSolution(average[:-1], average[-1], iteration)
    return SolvedProblem.from_solution(subproblem, solution)
