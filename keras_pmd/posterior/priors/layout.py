"""Converts between named parameter values and flat vectors."""

from collections.abc import Mapping
from math import prod
from typing import NamedTuple

import numpy as np

from keras_pmd._arrays import Nest, Tensor, get_namespace, to_numpy

UNNAMED_KEY = "theta"  # names the single entry of a prior that is not a dict


class NamedLayout(NamedTuple):
    """The position of each named value in a flat vector.

    Attributes:
        entries: The name, the shape and the slice of each value.
        is_named: Whether values are dicts. Otherwise the flat vector is the value itself.
    """

    entries: tuple[tuple[str, tuple[int, ...], slice], ...]
    is_named: bool

    def unflatten_values(self, values: Tensor, scalar_shape: tuple[int, ...] = ()) -> Nest:
        """Convert `(..., size)` to a dict of `(..., *shape)`, with `scalar_shape` for scalars."""
        if not self.is_named:
            return values
        xp = get_namespace(values)
        batch_shape = tuple(values.shape[:-1])
        return {
            name: xp.reshape(values[..., index], (*batch_shape, *(shape or scalar_shape)))
            for name, shape, index in self.entries
        }

    def flatten_values(self, theta: Nest) -> np.ndarray:
        """Validate `theta`, broadcast its batch axes, and convert it to `(..., size)`."""
        names = [name for name, _, _ in self.entries]
        is_mapping = isinstance(theta, Mapping)
        named_values = theta if is_mapping else {UNNAMED_KEY: theta}
        if is_mapping != self.is_named or set(named_values) != set(names):
            expected = f"a dict with the keys {names}" if self.is_named else "an array"
            raise ValueError(
                f"`theta` must be {expected}, to match the prior. Received: theta={theta!r}."
            )
        blocks = [
            _flatten_entry(name, named_values[name], shape) for name, shape, _ in self.entries
        ]
        batch_shape = np.broadcast_shapes(*(block.shape[:-1] for block in blocks))
        blocks = [np.broadcast_to(block, (*batch_shape, block.shape[-1])) for block in blocks]
        return np.concatenate(blocks, axis=-1)

    def get_coordinate_names(self) -> list[str]:
        """Return a name for each coordinate, such as "sigma" or "beta[0]"."""
        return [
            f"{name}[{','.join(map(str, index))}]" if shape else name
            for name, shape, _ in self.entries
            for index in np.ndindex(shape)
        ]


def _flatten_entry(name: str, value: Tensor, shape: tuple[int, ...]) -> np.ndarray:
    """Convert `(..., *shape)` to a float64 array of shape `(..., prod(shape))`."""
    array = np.asarray(to_numpy(value) if hasattr(value, "shape") else value, "float64")
    batch_rank = max(array.ndim - len(shape), 0)
    if array.shape[batch_rank:] != shape:
        raise ValueError(
            f"`{name}` must have shape (..., {', '.join(map(str, shape))}). "
            f"Received: shape {array.shape}."
        )
    return array.reshape(*array.shape[:batch_rank], prod(shape))
