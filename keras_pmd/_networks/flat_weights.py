"""Represents a network's trainable weights as one vector, for samplers and optimizers."""

from collections.abc import Callable, Sequence
from itertools import pairwise

import keras
import numpy as np
from keras import ops

from keras_pmd._arrays import Nest, Tensor, get_density_dtype, to_numpy


class FlatWeights:
    """The trainable variables of `layers`, flattened and concatenated.

    Attributes:
        variables: The trainable variables, in the vector's order. A shared one appears once.
        size: The length of the vector.
    """

    def __init__(self, *layers: keras.Layer) -> None:
        by_id = {id(variable): variable for layer in layers for variable in layer.variables}
        self.variables = [variable for variable in by_id.values() if variable.trainable]
        self._non_trainable = [variable for variable in by_id.values() if not variable.trainable]
        sizes = [int(np.prod(variable.shape)) for variable in self.variables]
        self._offsets = np.cumsum([0, *sizes]).tolist()
        self.size = self._offsets[-1]

    def split_vector(self, vector: Tensor) -> list[Tensor]:
        """Split `vector`, `(size,)`, into one array with the shape of each variable."""
        reshape = np.reshape if isinstance(vector, np.ndarray) else ops.reshape
        return [
            reshape(vector[start:stop], variable.shape)
            for variable, (start, stop) in zip(self.variables, pairwise(self._offsets), strict=True)
        ]

    def read_vector(self) -> np.ndarray:
        """Return the current values of the variables, `(size,)`."""
        values = [to_numpy(variable.value).ravel() for variable in self.variables]
        return np.concatenate(values, dtype=get_density_dtype())

    def write_vector(self, vector: np.ndarray) -> None:
        """Assign a copy of `vector`, `(size,)`, to the variables."""
        for variable, value in zip(self.variables, self.split_vector(vector), strict=True):
            variable.assign(value.copy())

    def get_mask(self, variables: Sequence[keras.Variable]) -> np.ndarray:
        """Return a boolean mask, `(size,)`, of the elements that belong to `variables`."""
        selected_ids = {id(variable) for variable in variables}
        is_selected = [id(variable) in selected_ids for variable in self.variables]
        return np.repeat(is_selected, np.diff(self._offsets))

    def make_scope(self, vector: Tensor) -> keras.StatelessScope:
        """Create a context in which the layers use `vector`, `(size,)`, as their weights."""
        mapping = list(zip(self.variables, self.split_vector(vector), strict=True))
        mapping += [(variable, variable.value) for variable in self._non_trainable]
        return keras.StatelessScope(mapping)

    def map_vectors(self, function: Callable[[], Nest], vectors: Tensor) -> Nest:
        """Call `function` with each row of `vectors`, `(m, size)`, as the weights.

        Returns:
            The results, stacked to `(m, ...)`.
        """

        def call_with_weights(vector: Tensor) -> Nest:
            with self.make_scope(vector):
                return function()

        return ops.vectorized_map(call_with_weights, vectors)
