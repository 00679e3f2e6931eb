"""Newton's method on the dual, for wide sparse data such as text.

The rows of such data are nearly orthogonal, so the dual is well conditioned and almost quadratic.
Each iteration predicts which multipliers are positive and solves for those, as in Hintermüller, Ito
and Kunisch, "The Primal-Dual Active Set Strategy as a Semismooth Newton Method".
"""

import numpy as np
import scipy.sparse
from sklearn.utils.extmath import row_norms

from keras_pmd.classifiers.problem import LinearSolution, MarginProblem, Matrix, SolvedProblem
from keras_pmd.classifiers.solvers.hessian import MAX_CHOLESKY_FEATURES

# Conjugate gradients stop when the squared residual has fallen by this factor.
_CG_SQUARED_RTOL = 0.01
_CG_MAX_ITER = 50
# One iteration leaves a multiplier at least this fraction of its distance to the log barrier.
_MIN_SLACK_FRACTION = 0.2


def is_applicable(problem: MarginProblem) -> bool:
    """Return whether `problem` is wide and sparse, with an isotropic prior and no offset."""
    is_wide = scipy.sparse.issparse(problem.X) and problem.X.shape[1] > MAX_CHOLESKY_FEATURES
    return is_wide and np.isscalar(problem.prior_precision) and problem.offset is None


def solve_dual_by_active_set(
    problem: MarginProblem, max_iter: int, tol: float, warm_start: LinearSolution | None
) -> LinearSolution:
    """Maximize the dual objective.

    Args:
        problem: A problem for which `is_applicable` is true.
        max_iter: Maximum number of iterations.
        tol: Convergence threshold on the estimated duality gap, relative to the sum of the
            multipliers, which approximates the objective.
        warm_start: Initial solution, or `None` to start from zero.
    """
    X = problem.X
    y = problem.y
    weights = problem.weights
    prior_variance = 1 / float(problem.prior_precision)
    kernel_diagonal = prior_variance * row_norms(X, squared=True)
    prior_scores = _compute_prior_scores(problem)
    multipliers = np.zeros(len(y))
    intercept = 0.0
    if warm_start is not None:
        multipliers = SolvedProblem.from_solution(problem, warm_start).multipliers
        intercept = warm_start.intercept
    coef_shift = X.T @ (prior_variance * multipliers * y)  # coef − prior_mean

    for iteration in range(1, max_iter + 1):  # noqa: B007
        slack = problem.c - multipliers / weights
        barrier_curvature = 1 / (weights * slack**2)
        hessian_diagonal = kernel_diagonal + barrier_curvature
        # The value of `X @ coef_shift` at which each multiplier would be stationary.
        target_scores = y * (1 - 1 / slack) - prior_scores - intercept
        gradient = y * (target_scores - X @ coef_shift)
        gap = _estimate_duality_gap(multipliers, y, gradient, barrier_curvature, hessian_diagonal)
        converged = bool(gap <= tol * multipliers.sum())
        free_rows = np.flatnonzero(multipliers + gradient / hessian_diagonal > 0)
        if converged or not len(free_rows):
            break

        free_X = X[free_rows]
        dual_coef = (multipliers * y)[free_rows]
        dual_coef, intercept_step = _solve_newton_system(
            free_X,
            prior_variance,
            barrier_curvature[free_rows],
            hessian_diagonal[free_rows],
            rhs=target_scores[free_rows] + barrier_curvature[free_rows] * dual_coef,
            initial_dual_coef=dual_coef,
        )
        intercept += intercept_step
        upper_bounds = weights * (problem.c - _MIN_SLACK_FRACTION * slack)
        multipliers = np.zeros(len(y))
        multipliers[free_rows] = np.minimum(dual_coef * y[free_rows], upper_bounds[free_rows])
        coef_shift = free_X.T @ (prior_variance * multipliers * y)[free_rows]

    coef = problem.prior_mean + coef_shift
    return LinearSolution(coef, intercept, iteration, converged, np.maximum(multipliers, 0))


def _compute_prior_scores(problem: MarginProblem) -> np.ndarray:
    """Return the scores at the prior mean, `(n,)`."""
    num_rows, num_features = problem.X.shape
    if not np.any(problem.prior_mean):
        return np.zeros(num_rows)
    return problem.X @ np.full(num_features, problem.prior_mean)


def _estimate_duality_gap(
    multipliers: np.ndarray,
    y: np.ndarray,
    gradient: np.ndarray,
    barrier_curvature: np.ndarray,
    hessian_diagonal: np.ndarray,
) -> float:
    """Return a second-order estimate of the duality gap. All arguments have shape `(n,)`."""
    # The distance from each multiplier to the one that its row's current score implies.
    errors = np.maximum(gradient / barrier_curvature, -multipliers)
    row_gaps = np.abs(errors * (gradient - barrier_curvature * errors / 2))
    constraint_gap = (multipliers @ y) ** 2 / (1 / hessian_diagonal).sum()
    return row_gaps.sum() + constraint_gap


def _solve_newton_system(
    X: Matrix,
    prior_variance: float,
    barrier_curvature: np.ndarray,
    hessian_diagonal: np.ndarray,
    rhs: np.ndarray,
    initial_dual_coef: np.ndarray,
) -> tuple[np.ndarray, float]:
    """Approximately solve H a + b = rhs subject to Σ a = 0, by projected conjugate gradients.

    H is prior_variance · X Xᵀ + diag(barrier_curvature), and its diagonal is the preconditioner.
    The scalar b absorbs the weighted mean of each residual, which maintains the constraint.

    Returns:
        The dual coefficients a, `(n,)`, and the change b in the intercept.
    """
    transposed_X = X.T
    preconditioner = 1 / hessian_diagonal
    projection_weights = preconditioner / preconditioner.sum()

    def multiply_by_hessian(vector: np.ndarray) -> np.ndarray:
        return prior_variance * (X @ (transposed_X @ vector)) + barrier_curvature * vector

    dual_coef = initial_dual_coef - initial_dual_coef.sum() * projection_weights
    intercept_step = 0.0
    residual = rhs - multiply_by_hessian(dual_coef)
    direction = np.zeros(len(dual_coef))
    previous_squared_norm = np.inf
    for iteration in range(_CG_MAX_ITER):
        residual_mean = projection_weights @ residual
        residual = residual - residual_mean
        intercept_step += float(residual_mean)
        squared_norm = preconditioner @ residual**2
        if iteration == 0:
            tolerance = _CG_SQUARED_RTOL * squared_norm
        if squared_norm <= tolerance:
            break
        direction = preconditioner * residual + squared_norm / previous_squared_norm * direction
        product = multiply_by_hessian(direction)
        step_size = squared_norm / (direction @ product)
        dual_coef = dual_coef + step_size * direction
        residual = residual - step_size * product
        previous_squared_norm = squared_norm
    return dual_coef, intercept_step
