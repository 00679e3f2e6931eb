"""Elliptical distributions in NumPy: z = mean + factor @ ε, where ε is spherically symmetric.

A factor is any square root of the covariance (or scale) matrix, and need not be triangular.
"""

from math import lgamma
from typing import NamedTuple

import numpy as np


class GaussianFactors(NamedTuple):
    """A batch of k Gaussians in d dimensions, each with covariance `factor @ factor.T`."""

    mean: np.ndarray  # (k, d)
    factor: np.ndarray  # (k, d, d)

    def select_rows(self, index: np.ndarray) -> GaussianFactors:
        """Return the Gaussians at an integer or boolean `index`."""
        return GaussianFactors(self.mean[index], self.factor[index])

    def transform_noise(self, noise: np.ndarray) -> np.ndarray:
        """Map standard noise, `(k, n, d)` or `(n, d)`, to points of shape `(k, n, d)`."""
        return self.mean[:, None] + noise @ self.factor.mT

    def compute_log_determinant(self) -> np.ndarray:
        """Return log |det factor|, `(k,)`, which is half that of the covariance."""
        return np.linalg.slogdet(self.factor)[1]


def whiten_points(points: np.ndarray, mean: np.ndarray, inverse_factor: np.ndarray) -> np.ndarray:
    """Invert `GaussianFactors.transform_noise`.

    Args:
        points: Shape `(k, n, d)`, or `(n, d)` if all k distributions share them.
        mean: Shape `(k, d)`.
        inverse_factor: Shape `(k, d, d)`.

    Returns:
        The noise ε, `(k, n, d)`. Its squared norm is the squared Mahalanobis distance.
    """
    return (points - mean[:, None]) @ inverse_factor.mT


def compute_student_t_log_normalizer(df: float, dim: int) -> float:
    """Return the log density at the origin of the standard multivariate t distribution.

    The log density at z is this constant, plus `compute_student_t_log_kernel`, minus
    log |det factor|. The terms are separate so that callers can sum the per-component constants
    before broadcasting them over the points.

    Args:
        df: Degrees of freedom.
        dim: Number of dimensions.
    """
    return lgamma((df + dim) / 2) - lgamma(df / 2) - dim / 2 * np.log(df * np.pi)


def compute_student_t_log_kernel(
    squared_distances: np.ndarray, df: float | np.ndarray, dim: int
) -> np.ndarray:
    """Return the unnormalized log density of the multivariate t distribution.

    Args:
        squared_distances: Squared Mahalanobis distances from the mean, of any shape.
        df: Degrees of freedom, a scalar or an array that broadcasts with `squared_distances`.
        dim: Number of dimensions.
    """
    return -(df + dim) / 2 * np.log1p(squared_distances / df)
