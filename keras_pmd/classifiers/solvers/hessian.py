"""Solves linear systems in the primal Hessian, precision + Σ_n curvature_n · [x_n, 1] [x_n, 1]ᵀ."""

import numpy as np
import scipy.linalg
import scipy.sparse
from scipy.sparse.linalg import LinearOperator, cg

from keras_pmd.classifiers.problem import Matrix

# With more features, conjugate gradients replace the `(d, d)` Cholesky factorization.
MAX_CHOLESKY_FEATURES = 1000

# A row's term is updated when its curvature has changed by more than this fraction.
_CURVATURE_UPDATE_RTOL = 0.4
# Below this fraction of the largest total curvature so far, cancellation error would dominate.
_MIN_CURVATURE_FRACTION = 1e-4
# A bound on the Gram matrix's relative rounding error, which is added to its diagonal.
_GRAM_JITTER = 1e-11
# Prevents division by zero when there are no support vectors.
_INTERCEPT_CURVATURE_EPSILON = 1e-10

# An inexact Newton direction is sufficient.
_CG_RTOL = 0.05
_CG_MAX_ITER = 200
# The full Jacobi preconditioner would disperse the many eigenvalues that equal the prior precision.
_JACOBI_WEIGHT = 0.01

# Above this density, a product with dense blocks is faster than a sparse-sparse product.
_MAX_SPARSE_PRODUCT_DENSITY = 0.08
# Blocks of this size fit in the CPU cache.
_BLOCK_VALUES = 2**17
_MIN_BLOCK_ROWS = 256


class PrimalHessian:
    """An approximate Hessian that is updated incrementally between Newton steps.

    Only the terms of the rows whose curvature has changed substantially are recomputed.

    Args:
        X: Features, `(n, d)`.
        precision: Prior precision of each weight, `(d,)`.
    """

    def __init__(self, X: Matrix, precision: np.ndarray) -> None:
        self._X = X
        self._precision = precision
        self._uses_cholesky = X.shape[1] <= MAX_CHOLESKY_FEATURES
        self._reset_sums()

    def solve_system(self, curvatures: np.ndarray, gradient: np.ndarray) -> np.ndarray:
        """Update the Hessian H to `curvatures`, `(n,)`, and return H⁻¹ `gradient`, `(d + 1,)`.

        The intercept, which is the last coordinate, is eliminated first. The Schur complement is
        the Hessian for features centered at their curvature-weighted means.
        """
        self._update_sums(curvatures)
        total = self._curvatures.sum()
        means = self._feature_sums / total if total else np.zeros_like(self._feature_sums)
        rhs = gradient[:-1] - means * gradient[-1]
        if self._uses_cholesky:
            coef_part = self._solve_by_cholesky(means, total, rhs)
        else:
            coef_part = self._solve_by_conjugate_gradients(means, total, rhs)
        intercept_part = gradient[-1] / (total + _INTERCEPT_CURVATURE_EPSILON) - means @ coef_part
        return np.append(coef_part, intercept_part)

    def _reset_sums(self) -> None:
        num_rows, num_features = self._X.shape
        self._curvatures = np.zeros(num_rows)
        self._feature_sums = np.zeros(num_features)
        self._max_total_curvature = 0.0
        if self._uses_cholesky:
            self._gram = np.zeros((num_features, num_features))
            self._jitter = np.zeros(num_features)

    def _update_sums(self, curvatures: np.ndarray) -> None:
        total = curvatures.sum()
        if total < _MIN_CURVATURE_FRACTION * self._max_total_curvature:
            self._reset_sums()
        self._max_total_curvature = max(self._max_total_curvature, total)

        changes = curvatures - self._curvatures
        stale_rows = np.flatnonzero(np.abs(changes) > _CURVATURE_UPDATE_RTOL * curvatures)
        stale_X = self._X[stale_rows]
        self._curvatures[stale_rows] = curvatures[stale_rows]
        self._feature_sums += stale_X.T @ changes[stale_rows]
        if self._uses_cholesky:
            self._gram += _compute_weighted_gram(stale_X, changes[stale_rows])
            self._jitter = np.maximum(self._jitter, _GRAM_JITTER * self._gram.diagonal())

    def _solve_by_cholesky(self, means: np.ndarray, total: float, rhs: np.ndarray) -> np.ndarray:
        matrix = self._gram - np.outer(total * means, means)
        matrix[np.diag_indices_from(matrix)] += self._precision + self._jitter
        # The transpose is in Fortran order, so LAPACK factorizes it without a copy.
        factor = scipy.linalg.cho_factor(matrix.T, lower=True, overwrite_a=True, check_finite=False)
        return scipy.linalg.cho_solve(factor, rhs, check_finite=False)

    def _solve_by_conjugate_gradients(
        self, means: np.ndarray, total: float, rhs: np.ndarray
    ) -> np.ndarray:
        support = np.flatnonzero(self._curvatures)
        X = self._X[support]
        curvatures = self._curvatures[support]

        def multiply_by_hessian(vector: np.ndarray) -> np.ndarray:
            return self._precision * vector + X.T @ (curvatures * (X @ vector - means @ vector))

        data_diagonal = np.maximum((X**2).T @ curvatures - total * means**2, 0)
        preconditioner = scipy.sparse.diags(1 / (self._precision + _JACOBI_WEIGHT * data_diagonal))
        operator = LinearOperator((len(means), len(means)), multiply_by_hessian, dtype=float)
        solution, _ = cg(operator, rhs, rtol=_CG_RTOL, maxiter=_CG_MAX_ITER, M=preconditioner)
        return solution


def _compute_weighted_gram(X: Matrix, weights: np.ndarray) -> np.ndarray:
    """Return Σ_n weights_n x_n x_nᵀ, `(d, d)`, for `X`, `(n, d)`, and `weights`, `(n,)`."""
    num_rows, num_features = X.shape
    block_size = max(_MIN_BLOCK_ROWS, _BLOCK_VALUES // num_features)
    blocks = [slice(start, start + block_size) for start in range(0, num_rows, block_size)]
    if isinstance(X, np.ndarray):
        products = ((X[block].T * weights[block]) @ X[block] for block in blocks)
    else:
        values = X.data * np.repeat(weights, np.diff(X.indptr))
        weighted_X = scipy.sparse.csr_array((values, X.indices, X.indptr), X.shape)
        if X.nnz < _MAX_SPARSE_PRODUCT_DENSITY * num_rows * num_features:
            return (X.T @ weighted_X).toarray()
        if len(blocks) == 1:  # Slicing a sparse matrix would copy it.
            return weighted_X.T @ X.toarray()
        products = (weighted_X[block].T @ X[block].toarray() for block in blocks)
    gram = np.zeros((num_features, num_features))
    for product in products:
        gram += product
    return gram
