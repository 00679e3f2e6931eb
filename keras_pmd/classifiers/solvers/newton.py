"""Newton's method on the primal, for a Gaussian prior. Time is linear in the number of rows."""

import numpy as np

from keras_pmd.classifiers.problem import (
    LinearSolution,
    MarginProblem,
    compute_curvatures,
    compute_multipliers,
    compute_penalty,
)
from keras_pmd.classifiers.solvers import active_set
from keras_pmd.classifiers.solvers.hessian import PrimalHessian

DEFAULT_MAX_ITER = 2000
DEFAULT_TOL = 1e-7

# The active-set method can cycle, so the primal solver takes over after this many iterations.
_MAX_ACTIVE_SET_ITER = 40

# Above this c, few rows enter the support in each step, so a smaller c provides a warm start.
_MAX_COLD_START_C = 100
_CONTINUATION_EXPONENT = 0.8
_CONTINUATION_MAX_ITER = 200

# With many rows, a few steps on a subsample provide a warm start.
_SUBSAMPLE_MIN_ROWS = 5000
_SUBSAMPLE_MIN_ROWS_PER_FEATURE = 50
_SUBSAMPLE_STRIDE = 16
_SUBSAMPLE_MAX_ITER = 6
_SUBSAMPLE_TOL = 1e-2

_MAX_STEP_SIZE = 2.0
_LINE_SEARCH_MAX_ITER = 50
# The line search stops when the directional derivative is this small, or the bracket this narrow.
_LINE_SEARCH_RTOL = 0.05
_LINE_SEARCH_ATOL = 1e-14
_MAX_BRACKET_RATIO = 0.9
# Prevents division by zero along a direction without curvature.
_CURVATURE_EPSILON = 1e-300


def solve_primal(
    problem: MarginProblem, max_iter: int, tol: float, warm_start: LinearSolution | None = None
) -> LinearSolution:
    """Minimize the primal objective. Wide sparse problems are first tried in the dual.

    Args:
        problem: The problem to solve.
        max_iter: Maximum number of Newton steps.
        tol: Convergence threshold on the squared Newton decrement, relative to the objective.
        warm_start: Initial solution. By default it is zero, or the solution of an easier problem.
    """
    if active_set.is_applicable(problem):
        max_dual_iter = min(max_iter, _MAX_ACTIVE_SET_ITER)
        warm_start = active_set.solve_dual_by_active_set(problem, max_dual_iter, tol, warm_start)
        if warm_start.converged:
            return warm_start
    if warm_start is None:
        warm_start = _compute_warm_start(problem)

    precision = np.broadcast_to(problem.prior_precision, problem.X.shape[1])
    hessian = PrimalHessian(problem.X, precision)
    coef = warm_start.coef
    intercept = warm_start.intercept
    violations = problem.compute_violations(problem.compute_scores(warm_start))
    for iteration in range(1, max_iter + 1):
        prior_gradient = precision * (coef - problem.prior_mean)
        gradient, curvatures = _compute_derivatives(problem, violations, prior_gradient)
        step = -hessian.solve_system(curvatures, gradient)
        coef_step = step[:-1]
        intercept_step = step[-1]
        violation_steps = -problem.y * (problem.X @ coef_step + intercept_step)

        # The other rows have zero penalty at every step size up to the maximum.
        max_violations = np.maximum(violation_steps, 0) * _MAX_STEP_SIZE + violations
        candidates = np.flatnonzero(max_violations > 1 / problem.c)
        candidate_violations = violations[candidates]
        candidate_weights = problem.weights[candidates]
        step_size = _search_step_size(
            candidate_violations,
            violation_steps[candidates],
            candidate_weights,
            problem.c,
            prior_derivative=prior_gradient @ coef_step,
            prior_curvature=precision @ coef_step**2,
        )
        divergence = prior_gradient @ (coef - problem.prior_mean) / 2
        objective = divergence + compute_penalty(candidate_violations, candidate_weights, problem.c)

        coef = coef + step_size * coef_step
        intercept = intercept + step_size * intercept_step
        violations = violations + step_size * violation_steps
        if -gradient @ step <= tol * objective:
            return LinearSolution(coef, float(intercept), iteration)
    return LinearSolution(coef, float(intercept), max_iter, converged=False)


def _compute_warm_start(problem: MarginProblem) -> LinearSolution:
    """Return the solution for a smaller `c`, or for a subsample of the rows, or zero."""
    if problem.c > _MAX_COLD_START_C:
        softer_problem = problem._replace(c=problem.c**_CONTINUATION_EXPONENT)
        return solve_primal(softer_problem, _CONTINUATION_MAX_ITER, DEFAULT_TOL)
    num_rows, num_features = problem.X.shape
    subsample = slice(None, None, _SUBSAMPLE_STRIDE)
    is_large = num_rows > max(_SUBSAMPLE_MIN_ROWS, _SUBSAMPLE_MIN_ROWS_PER_FEATURE * num_features)
    if is_large and np.ptp(problem.y[subsample]) > 0:
        return solve_primal(problem.select_rows(subsample), _SUBSAMPLE_MAX_ITER, _SUBSAMPLE_TOL)
    return LinearSolution(np.zeros(num_features), intercept=0.0, num_iterations=0)


def _compute_derivatives(
    problem: MarginProblem, violations: np.ndarray, prior_gradient: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the gradient in [coef, intercept], `(d + 1,)`, and each row's curvature, `(n,)`."""
    support = np.flatnonzero(violations > 1 / problem.c)
    support_violations = violations[support]
    support_weights = problem.weights[support]
    multipliers = compute_multipliers(support_violations, support_weights, problem.c)
    dual_coef = multipliers * problem.y[support]
    gradient = np.append(prior_gradient - dual_coef @ problem.X[support], -dual_coef.sum())
    curvatures = np.zeros(len(violations))
    curvatures[support] = compute_curvatures(support_violations, support_weights, problem.c)
    return gradient, curvatures


def _search_step_size(
    violations: np.ndarray,
    violation_steps: np.ndarray,
    weights: np.ndarray,
    c: float,
    *,
    prior_derivative: float,
    prior_curvature: float,
) -> float:
    """Find an approximate root of the directional derivative, by Newton's method with bisection.

    Args:
        violations: Margin violations at step size 0, `(n,)`.
        violation_steps: Their change per unit of step size, `(n,)`.
        weights: Sample weights, `(n,)`.
        c: Rate of the margins' prior.
        prior_derivative: Directional derivative of the KL term at step size 0.
        prior_curvature: Second directional derivative of the KL term, a constant.
    """
    initial_derivative = (
        prior_derivative + compute_multipliers(violations, weights, c) @ violation_steps
    )
    tolerance = _LINE_SEARCH_RTOL * abs(initial_derivative) + _LINE_SEARCH_ATOL
    lower = 0.0
    upper = _MAX_STEP_SIZE
    step_size = 1.0
    for _ in range(_LINE_SEARCH_MAX_ITER):
        trial_violations = violations + step_size * violation_steps
        penalty_derivative = compute_multipliers(trial_violations, weights, c) @ violation_steps
        derivative = prior_derivative + step_size * prior_curvature + penalty_derivative
        if abs(derivative) <= tolerance or lower > _MAX_BRACKET_RATIO * upper:
            break
        if derivative < 0:
            lower = step_size
        else:
            upper = step_size
        penalty_curvature = compute_curvatures(trial_violations, weights, c) @ violation_steps**2
        step_size -= derivative / (prior_curvature + penalty_curvature + _CURVATURE_EPSILON)
        if not lower < step_size < upper:
            step_size = (lower + upper) / 2
    return step_size
