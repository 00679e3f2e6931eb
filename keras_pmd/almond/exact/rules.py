"""Quadrature rules for integrands that are approximately standard normal."""

import functools
from typing import NamedTuple

import numpy as np
from scipy import special

from keras_pmd._arrays import LOG_2PI
from keras_pmd.almond.arrays import Array

MAX_GRID_DIM = 3  # a grid in more dimensions has too many points
SINH_SCALE = 3.0  # the distance beyond which the grid's spacing grows exponentially
SOBOL_OFFSET = 2.0**-32  # keeps the points above 0, where the normal quantile is infinite


class QuadratureRule(NamedTuple):
    """∫ g(ε) dε ≈ Σ exp(log_weights) · g(points)."""

    points: Array  # (d, m)
    log_weights: Array  # (m,)

    @property
    def num_points(self) -> int:
        return len(self.log_weights)


@functools.cache
def make_level_rule(dim: int, level: int) -> QuadratureRule:
    """Return a rule whose resolution and radius grow with `level`.

    Up to `MAX_GRID_DIM` it is the trapezoidal rule after a sinh transform, and then a Sobol rule.
    """
    if dim > MAX_GRID_DIM:
        return make_sobol_rule(dim, 64 * 4**level)
    spacing = 0.95 * 0.6**level
    radius = 5.0 + 2 * level
    coordinates = spacing * np.arange(-(radius // spacing), radius // spacing + 1)
    grid = np.stack(np.meshgrid(*[coordinates] * dim)).reshape(dim, -1)
    grid = grid[:, np.linalg.norm(grid, axis=0) <= radius] / SINH_SCALE
    return QuadratureRule(SINH_SCALE * np.sinh(grid), np.log(spacing * np.cosh(grid)).sum(0))


@functools.cache
def make_sigma_point_rule(dim: int) -> QuadratureRule:
    """Return 2 `dim` points that are exact for a Gaussian's mass, mean and covariance."""
    return _make_antithetic_rule(np.sqrt(dim) * np.eye(dim))


@functools.cache
def make_sobol_rule(dim: int, min_points: int) -> QuadratureRule:
    """Return Sobol points, whitened to be exact for a Gaussian's mass, mean and covariance."""
    from scipy.stats import qmc  # deferred, because the import is slow

    num_pairs = 2 ** int(np.ceil(np.log2(max(min_points / 2, 2 * dim))))
    points = special.ndtri(qmc.Sobol(dim, seed=0).random(num_pairs).T + SOBOL_OFFSET)
    eigenvalues, eigenvectors = np.linalg.eigh(points @ points.T / num_pairs)
    return _make_antithetic_rule(eigenvectors / np.sqrt(eigenvalues) @ eigenvectors.T @ points)


def _make_antithetic_rule(points: Array) -> QuadratureRule:
    """Treat `points` and their negatives as an equally weighted standard normal sample."""
    points = np.hstack([points, -points])
    return QuadratureRule(points, 0.5 * (points**2 + LOG_2PI).sum(0) - np.log(points.shape[1]))
