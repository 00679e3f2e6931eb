"""Posteriors as weighted samples, the result type of both quadrature and importance sampling."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from keras_pmd._arrays import Nest, compute_relative_weights, map_arrays, numpy_ops
from keras_pmd.inference.resampling import resample_systematic

# Relative rounding error of a float32 log density. Tolerances grow by this times its magnitude.
FLOAT32_RELATIVE_ERROR = 1e-6


class WeightedSamples(NamedTuple):
    """The posteriors of b examples. The weights of an example sum to its evidence p(x)."""

    rows: np.ndarray  # (b,), row indices of the examples within their block
    points: np.ndarray  # (b, n, d), or (1, n, d) if the examples share them
    log_weights: np.ndarray  # (b, n)
    converged: np.ndarray | bool = True  # (b,)

    def compute_log_evidence(self) -> np.ndarray:
        """Return log p(x) for each example, `(b,)`."""
        return numpy_ops.logsumexp(self.log_weights)

    def resample_points(self, count: int, rng: np.random.Generator | None) -> np.ndarray:
        """Draw equally weighted posterior samples by systematic resampling.

        Args:
            count: Number of samples per example.
            rng: Random generator for the offsets and the order of the samples. With `None`, the
                result is deterministic: the samples are at evenly spaced cumulative weights.

        Returns:
            Samples of shape `(b, count, d)`.
        """
        weights = compute_relative_weights(self.log_weights)[0].astype("float64", order="C")
        weights /= weights.sum(1, keepdims=True)
        offset_shape = (len(weights), 1)
        if rng is None:
            indices = resample_systematic(weights, count, np.full(offset_shape, 0.5))
        else:
            indices = resample_systematic(weights, count, rng.random(offset_shape))
            indices = rng.permuted(indices, axis=1)
        return np.take_along_axis(self.points, indices[..., None], axis=1)


def collect_summaries(batches: Iterable[tuple[np.ndarray, Nest]]) -> Nest:
    """Concatenate posterior summaries that were computed in batches, in any order of examples.

    Args:
        batches: Pairs of example indices, `(b,)`, and their summary, a nest of `(b, ...)` arrays.

    Returns:
        A nest of `(n, ...)` arrays, sorted by example index.
    """
    indices, summaries = zip(*batches, strict=True)
    order = np.argsort(np.concatenate(indices))
    return map_arrays(lambda *parts: np.concatenate(parts)[order], *summaries)
