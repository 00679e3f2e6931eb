"""Systematic resampling, for NumPy arrays and for tensors."""

import numpy as np
from keras import ops

from keras_pmd._arrays import Tensor, get_namespace


def resample_systematic(weights: Tensor, count: int, uniform: Tensor) -> Tensor:
    """Draw `count` particle indices, with an expected `count · weights[i]` copies of index i.

    Args:
        weights: Normalized weights, `(..., m)`.
        count: Number of indices to draw.
        uniform: Random offsets in [0, 1), `(..., 1)`.

    Returns:
        Indices in ascending order, `(..., count)`.
    """
    xp = get_namespace(weights)
    cdf = xp.cumsum(weights, axis=-1)
    positions = (uniform + xp.arange(count, dtype=uniform.dtype)) / count * cdf[..., -1:]
    if xp is ops:
        # `keras.ops` has no batched binary search, and m is small, so compare all pairs.
        indices = ops.sum(ops.cast(cdf[..., None, :] <= positions[..., None], "int32"), axis=-1)
    else:
        rows = zip(cdf.reshape(-1, cdf.shape[-1]), positions.reshape(-1, count), strict=True)
        row_indices = [np.searchsorted(row_cdf, values, side="right") for row_cdf, values in rows]
        indices = np.reshape(row_indices, positions.shape)
    return xp.minimum(indices, weights.shape[-1] - 1)
