"""The posterior of each coordinate of U for each example, as a mixture of normals."""

from typing import NamedTuple

import numpy as np
from scipy import special

from keras_pmd.almond.arrays import TINY, Array

KERNEL_BANDWIDTH = 0.1  # relative to the points' standard deviation
MIN_COMPONENT_SCALE = 1e-150  # lets a point mass be treated as a normal
PRUNING_WEIGHT = 1e-12  # a component under it in every example is dropped
MIN_BRACKETING_WEIGHT = 1e-15  # a lighter component does not affect a quantile
QUANTILE_TOLERANCE = 1e-6  # relative to the smaller tail probability
MAX_ROOT_ITERATIONS = 100


class PosteriorMarginals(NamedTuple):
    """Arrays that broadcast to `(b, q, m)`: examples, coordinates and mixture components."""

    weights: Array
    means: Array
    variances: Array

    @classmethod
    def from_points(cls, weights: Array, points: Array) -> PosteriorMarginals:
        """Return a kernel density estimate, shrunk so that it has the variance of `points`."""
        points = np.where(weights > 0, points, 0)
        mean, variance = cls(weights, points, np.zeros(1)).normalize_weights().compute_moments()
        mean = mean[..., None]
        means = mean + np.sqrt(1 - KERNEL_BANDWIDTH**2) * (points - mean)
        return cls(weights, means, KERNEL_BANDWIDTH**2 * variance[..., None])

    def normalize_weights(self) -> PosteriorMarginals:
        totals = np.maximum(self.weights.sum(-1, keepdims=True), TINY)
        return self._replace(weights=self.weights / totals)

    def merge_components(self) -> PosteriorMarginals:
        """Return one normal with the total weight and the moments of the components."""
        mean, variance = self.normalize_weights().compute_moments()
        total_weight = self.weights.sum(-1, keepdims=True)
        return PosteriorMarginals(total_weight, mean[..., None], variance[..., None])

    def prune_components(self) -> PosteriorMarginals:
        weights, means, variances = np.broadcast_arrays(*self)
        is_kept = weights.max((0, 1)) > PRUNING_WEIGHT
        return PosteriorMarginals(
            weights[..., is_kept], means[..., is_kept], variances[..., is_kept]
        )

    def add_variance(self, variance: Array) -> PosteriorMarginals:
        """Convolve with a normal of this `variance`, `(b, q)`."""
        return self._replace(variances=self.variances + variance[..., None])

    def compute_moments(self) -> tuple[Array, Array]:
        """Compute the mean and the variance, each `(b, q)`."""
        mean = (self.weights * self.means).sum(-1)
        second_moments = (self.means - mean[..., None]) ** 2 + self.variances
        return mean, (self.weights * second_moments).sum(-1)

    def compute_survival(self, threshold: Array) -> Array:
        """Compute P(U > threshold), `(b, q)`."""
        z_scores = (self.means - threshold[..., None]) / self._compute_scales()
        return np.minimum((self.weights * special.ndtr(z_scores)).sum(-1), 1)

    def compute_quantile(self, probability: float) -> Array:
        """Invert the distribution function at `probability`, `(b, q)`.

        It uses Newton's method, with bisection for a step that leaves the bracket. SciPy's
        `find_root` cannot use the density, and makes `predict_interval` a quarter slower.
        """
        scales = self._compute_scales()
        standard_quantile = special.ndtri(probability)
        component_quantiles = self.means + standard_quantile * scales
        has_weight = self.weights > MIN_BRACKETING_WEIGHT
        lower = np.where(has_weight, component_quantiles, np.inf).min(-1)
        upper = np.where(has_weight, component_quantiles, -np.inf).max(-1)
        mean, variance = self.compute_moments()
        quantile = np.clip(mean + standard_quantile * np.sqrt(variance), lower, upper)
        tolerance = QUANTILE_TOLERANCE * min(probability, 1 - probability)
        for _ in range(MAX_ROOT_ITERATIONS):
            with np.errstate(all="ignore"):
                z_scores = (quantile[..., None] - self.means) / scales
                excess = (self.weights * special.ndtr(z_scores)).sum(-1) - probability
                density = (self.weights / scales * np.exp(-(z_scores**2) / 2)).sum(-1)
                proposal = quantile - excess * np.sqrt(2 * np.pi) / density
            has_converged = (np.abs(excess) < tolerance) | (lower == upper)
            if has_converged.all():
                break
            lower = np.where(excess < 0, quantile, lower)
            upper = np.where(excess < 0, upper, quantile)
            is_bracketed = (lower < proposal) & (proposal < upper)
            proposal = np.where(is_bracketed, proposal, (lower + upper) / 2)
            quantile = np.where(has_converged, quantile, proposal)
        return quantile

    def _compute_scales(self) -> Array:
        return np.sqrt(self.variances) + MIN_COMPONENT_SCALE
