"""Sequential minimal optimization (SMO) of the dual, equation (2.3) in the thesis.

    maximize Σ [λ_n + s_n log(1 − λ_n / (c s_n))] − ½ ‖Σ λ_n y_n x_n‖²,   λ ≥ 0,   Σ λ_n y_n = 0

Pairs are selected as in Fan, Chen and Lin, "Working Set Selection Using Second Order Information
for Training Support Vector Machines".
"""

import numpy as np
from sklearn.utils.extmath import row_norms

from keras_pmd._arrays import to_dense
from keras_pmd.classifiers.problem import LinearSolution, MarginProblem, Matrix

DEFAULT_MAX_ITER = 1_000_000
DEFAULT_TOL = 1e-4

# One step moves a multiplier by at most this fraction of its distance to the log barrier.
_MAX_SLACK_FRACTION = 0.5


def solve_dual_by_smo(problem: MarginProblem, max_iter: int, tol: float) -> LinearSolution:
    """Maximize the dual objective, for a standard normal prior.

    Args:
        problem: The problem to solve.
        max_iter: Maximum number of pair updates.
        tol: Convergence threshold on the largest violation of the optimality conditions.
    """
    X = problem.X
    y = problem.y
    weights = problem.weights
    squared_norms = row_norms(X, squared=True)
    multipliers = np.zeros(len(y))
    scores = np.zeros(len(y))  # These exclude the intercept.
    for iteration in range(1, max_iter + 1):  # noqa: B007
        inverse_slack = 1 / (problem.c - multipliers / weights)
        # The dual's gradient in λ_n y_n, which equals the intercept for each optimal λ_n > 0.
        gradient = y * (1 - inverse_slack) - scores
        up_gradient = np.where((y > 0) | (multipliers > 0), gradient, -np.inf)
        down_gradient = np.where((y < 0) | (multipliers > 0), gradient, np.inf)
        i = up_gradient.argmax()
        converged = bool(up_gradient[i] - down_gradient.min() < tol)
        if converged:
            break

        kernel_row = _compute_kernel_row(X, i)
        squared_distances = np.maximum(squared_norms[i] + squared_norms - 2 * kernel_row, 0)
        barrier_curvature = inverse_slack**2 / weights
        pair_curvatures = squared_distances + barrier_curvature[i] + barrier_curvature
        gains = np.maximum(up_gradient[i] - down_gradient, 0) ** 2 / pair_curvatures
        j = gains.argmax()

        # Take a Newton step along the pair, clipped to keep both multipliers feasible.
        pair = [i, j]
        directions = np.array([y[i], -y[j]])
        slack = problem.c * weights[pair] - multipliers[pair]
        max_step_sizes = np.where(directions > 0, _MAX_SLACK_FRACTION * slack, multipliers[pair])
        curvature = squared_distances[j] + barrier_curvature[pair].sum()
        step_size = min((gradient[i] - gradient[j]) / curvature, *max_step_sizes)
        multipliers[pair] += directions * step_size
        scores += step_size * (kernel_row - _compute_kernel_row(X, j))

    intercept = float(up_gradient.max() + down_gradient.min()) / 2
    return LinearSolution(X.T @ (multipliers * y), intercept, iteration, converged, multipliers)


def _compute_kernel_row(X: Matrix, index: np.intp) -> np.ndarray:
    """Return the inner product of each row of `X` with the row at `index`, `(n,)`."""
    return X @ to_dense(X[[index]])[0]
