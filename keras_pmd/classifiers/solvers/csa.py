"""Cooperative stochastic approximation (CSA): a corrected version of the thesis' Algorithm 1."""

from typing import NamedTuple

import numpy as np

from keras_pmd._arrays import to_dense
from keras_pmd.classifiers.problem import LinearSolution, MarginProblem, SolvedProblem
from keras_pmd.classifiers.solvers.particles import TiltedParticles
from keras_pmd.inference.mirror import take_mirror_step

DEFAULT_NUM_EPOCHS = 8

# The step size at step t is this value divided by √(t + number of weights).
_BASE_STEP_SIZE = 0.5


class CSAResult(NamedTuple):
    """The solution of CSA, and the number of steps of each type."""

    solved_problem: SolvedProblem
    num_objective_steps: int
    num_constraint_steps: int


def solve_by_csa(
    problem: MarginProblem, feature_means: np.ndarray, particles: TiltedParticles, num_epochs: int
) -> CSAResult:
    """Switch between steps on the KL objective and steps on a margin constraint.

    Each step samples one row. If its expected margin is at least 1, the step moves q toward the
    prior; otherwise it increases that margin. The solution averages the second half of the steps.

    Args:
        problem: The problem to solve; its `c` does not affect the solution.
        feature_means: Subtracted from each row, `(d,)`.
        particles: Filters for d + 1 weights, the last of which is the intercept. They are updated
            in place, and end with equal weights.
        num_epochs: The number of steps divided by the number of rows.
    """
    num_rows = len(problem.y)
    num_steps = num_epochs * num_rows
    num_burn_in_steps = num_steps // 2
    row_probabilities = problem.weights / problem.weights.sum()
    row_indices = particles.rng.choice(num_rows, num_steps, p=row_probabilities)

    average = np.zeros(len(particles.tilt))
    num_objective_steps = 0
    for step, index in enumerate(row_indices):
        centered_row = to_dense(problem.X[[index]])[0] - feature_means
        margin_gradient = problem.y[index] * np.append(centered_row, 1)
        mean, variance = particles.estimate_moments()
        step_size = _BASE_STEP_SIZE / np.sqrt(step + len(margin_gradient))
        if margin_gradient @ mean >= 1:
            particles.update_tilt(take_mirror_step(particles.tilt, 0, step_size))
            num_objective_steps += 1
        else:
            particles.update_tilt(particles.tilt + step_size * margin_gradient)
        if particles.has_low_ess():
            particles.resample_and_move(variance)
        if step >= num_burn_in_steps:
            average += mean / (num_steps - num_burn_in_steps)

    _, variance = particles.estimate_moments()
    particles.resample_and_move(variance)
    coef = average[:-1]
    solution = LinearSolution(coef, average[-1] - feature_means @ coef, num_steps)
    return CSAResult(
        SolvedProblem.from_solution(problem, solution),
        num_objective_steps,
        num_constraint_steps=num_steps - num_objective_steps,
    )
