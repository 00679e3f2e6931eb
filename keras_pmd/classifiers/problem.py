"""The binary problem of maximum entropy discrimination, with the random margins integrated out.

    minimize KL(q ‖ p0) + Σ_n s_n φ(u_n),    u_n = 1 − y_n E_q[L(x_n)]
    φ(u) = c·u − 1 − log(c·u) if c·u > 1, else 0

s_n is the sample weight of row n, and u_n is its margin violation. The Lagrange multipliers are
λ_n = s_n φ'(u_n), and the dual coefficients are λ_n y_n. A row with λ_n > 0 is a support vector.
"""

from typing import NamedTuple

import numpy as np
import scipy.sparse

type Matrix = np.ndarray | scipy.sparse.csr_array


class LinearSolution(NamedTuple):
    """The result of a solver.

    Attributes:
        coef: Posterior mean of the weights, `(d,)`.
        intercept: Intercept of the score.
        num_iterations: Number of iterations that the solver ran.
        converged: Whether the solver met its tolerance.
        multipliers: Lagrange multipliers, `(n,)`, or `None` from a primal solver.
    """

    coef: np.ndarray
    intercept: float
    num_iterations: int
    converged: bool = True
    multipliers: np.ndarray | None = None


class MarginProblem(NamedTuple):
    """A one-vs-rest problem with the score `offset + X @ coef + intercept`.

    The prior of `coef` is Gaussian, so KL(q ‖ p0) = ½ Σ prior_precision · (coef − prior_mean)².

    Attributes:
        X: Scaled features, `(n, d)`.
        y: Labels of −1 or 1, `(n,)`.
        weights: Positive sample weights, `(n,)`.
        c: Rate of the margins' prior.
        prior_mean: A scalar or `(d,)`.
        prior_precision: A scalar or `(d,)`.
        offset: Fixed term of each row's score, `(n,)`, or `None` for zero.
    """

    X: Matrix
    y: np.ndarray
    weights: np.ndarray
    c: float
    prior_mean: np.ndarray | float = 0.0
    prior_precision: np.ndarray | float = 1.0
    offset: np.ndarray | None = None

    def select_rows(self, indices: np.ndarray | slice) -> MarginProblem:
        """Return the problem restricted to the rows at `indices`."""
        offset = None if self.offset is None else self.offset[indices]
        return self._replace(
            X=self.X[indices], y=self.y[indices], weights=self.weights[indices], offset=offset
        )

    def compute_scores(self, solution: LinearSolution) -> np.ndarray:
        """Return the score of each row, `(n,)`."""
        scores = self.X @ solution.coef + solution.intercept
        return scores if self.offset is None else scores + self.offset

    def compute_violations(self, scores: np.ndarray) -> np.ndarray:
        """Return the margin violations u, `(n,)`, for `scores`, `(n,)`."""
        return 1 - self.y * scores


def compute_penalty(violations: np.ndarray, weights: np.ndarray, c: float) -> float:
    """Return Σ s_n φ(u_n) for `violations` and `weights` of shape `(n,)`."""
    scaled_violations = np.maximum(c * violations, 1)
    return float(weights @ (scaled_violations - 1 - np.log(scaled_violations)))


def compute_multipliers(violations: np.ndarray, weights: np.ndarray, c: float) -> np.ndarray:
    """Return the first derivative of each row's penalty, s_n φ'(u_n), `(n,)`."""
    return weights * (c - c / np.maximum(c * violations, 1))


def compute_curvatures(violations: np.ndarray, weights: np.ndarray, c: float) -> np.ndarray:
    """Return the second derivative of each row's penalty, s_n φ''(u_n), `(n,)`."""
    is_support = c * violations > 1
    return weights * is_support / np.maximum(violations, 1 / c) ** 2


class SolvedProblem(NamedTuple):
    """A problem and its solution, with the score and the multiplier of each row, both `(n,)`."""

    problem: MarginProblem
    solution: LinearSolution
    scores: np.ndarray
    multipliers: np.ndarray

    @classmethod
    def from_solution(cls, problem: MarginProblem, solution: LinearSolution) -> SolvedProblem:
        """Compute the scores, and the multipliers if the solver did not return them."""
        scores = problem.compute_scores(solution)
        multipliers = solution.multipliers
        if multipliers is None:
            violations = problem.compute_violations(scores)
            multipliers = compute_multipliers(violations, problem.weights, problem.c)
        return cls(problem, solution, scores, multipliers)

    def compute_duality_gap(self) -> float:
        """Return the primal objective minus the dual objective, for a standard normal prior.

        The dual is evaluated at the solution's intercept, so the gap is nonnegative even if the
        multipliers violate Σ λ_n y_n = 0.
        """
        c = self.problem.c
        violations = self.problem.compute_violations(self.scores)
        support = np.flatnonzero((violations > 1 / c) | (self.multipliers > 0))
        problem = self.problem.select_rows(support)
        violations = violations[support]
        multipliers = self.multipliers[support]

        residual = self.solution.coef - (multipliers * problem.y) @ problem.X
        barrier = problem.weights @ np.log1p(-multipliers / (c * problem.weights))
        penalty = compute_penalty(violations, problem.weights, c)
        penalty_gap = penalty - multipliers @ violations - barrier
        return float(residual @ residual / 2 + penalty_gap)
