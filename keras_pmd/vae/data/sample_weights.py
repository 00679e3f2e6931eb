"""Interprets `sample_weight` as weights of rows or as weights of the values within rows."""

import numpy as np
from keras import ops, tree

from keras_pmd._arrays import Nest, Tensor, get_namespace, map_arrays
from keras_pmd._data.conversion import describe_structure


def align_sample_weight(sample_weight: Nest, x_example: Nest) -> Nest:
    """Return row weights, `(n,)`, or for each array of x the weights that broadcast to it."""
    if not tree.is_nested(sample_weight):
        if tuple(sample_weight.shape)[1:] in ((), (1,)):
            return get_namespace(sample_weight).reshape(sample_weight, (-1,))
        return map_arrays(lambda example: _expand_weights(example, sample_weight), x_example)
    if _list_keys(sample_weight) != _list_keys(x_example):
        raise ValueError(
            "`sample_weight` must be one array, or one array for each array of `x`, with keys or "
            f"indices {_list_keys(x_example)}. Received: {describe_structure(sample_weight)}."
        )
    return map_arrays(_expand_weights, x_example, sample_weight)


def split_sample_weight(sample_weight: Nest, x_example: Nest) -> tuple[Tensor, Nest]:
    """Return the row weights, `(b,)`, and the cell weights, or `None` if there are none.

    With cell weights, a row has weight 0 if all its cells do, and weight 1 otherwise.
    """
    weights = align_sample_weight(sample_weight, x_example)
    if not tree.is_nested(weights) and len(weights.shape) == 1:
        return weights, None
    row_maxima = [
        ops.max(ops.abs(array), axis=tuple(range(1, len(array.shape))))
        for array in tree.flatten(weights)
    ]
    return ops.sign(sum(row_maxima)), weights


def _expand_weights(example: np.ndarray, weights: Tensor) -> Tensor:
    """Append axes of size 1 to `weights`, until it has the rank of `example`."""
    shape = tuple(weights.shape)[1:]
    row_shape = example.shape[1:]
    if len(shape) > len(row_shape) or any(
        size not in (None, 1, expected) for size, expected in zip(shape, row_shape, strict=False)
    ):
        raise ValueError(
            "`sample_weight` must have shape (rows,), or (rows, ...) with the first axes of the "
            f"row shape of `x`, {row_shape}. Received: shape {tuple(weights.shape)}."
        )
    return weights[(..., *[None] * (len(row_shape) - len(shape)))]


def _list_keys(nest: Nest) -> list[object]:
    return sorted(nest) if isinstance(nest, dict) else list(range(len(tree.flatten(nest))))
