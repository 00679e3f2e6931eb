"""Compiles a function of tensors, and applies it to NumPy arrays in fixed-size batches."""

from collections.abc import Callable, Iterator, Sequence

import keras
import numpy as np
from keras import tree

from keras_pmd._arrays import Nest, count_rows, map_arrays, take_rows, to_dense
from keras_pmd._backends import BACKEND_NAME, backend
from keras_pmd._interrupts import defer_interrupts, raise_pending_interrupt

_COMPILES_PER_SHAPE = BACKEND_NAME != "torch"


class CompiledFunction:
    """A compiled function of NumPy arrays. Calls modify no variable, so they are thread-safe.

    Args:
        function: A function that takes and returns tensors, or nests of tensors.
        variables: The variables that `function` reads and that may change between calls.
        xla: Whether TensorFlow compiles with XLA. The other backends ignore it.
    """

    def __init__(
        self,
        function: Callable[..., Nest],
        variables: Sequence[keras.Variable] = (),
        xla: bool = False,
    ) -> None:
        self._function = backend.compile_pure(function, variables, xla)

    def __call__(self, *arguments: Nest) -> Nest:
        raise_pending_interrupt()
        with defer_interrupts():
            return self._function(*arguments)

    def map_batches(self, rows: Nest, *shared: Nest, batch_size: int) -> Nest:
        """Compute `function(rows, *shared)` in batches, and concatenate the results.

        Args:
            rows: Dense or sparse arrays with shape `(n, ...)`.
            *shared: Arguments that are passed unchanged with every batch.
            batch_size: The number of rows in each call.

        Returns:
            NumPy arrays with shape `(n, ...)`, or `None` if `n` is 0.
        """
        row_count = count_rows(rows)
        outputs = None
        for start in range(0, row_count, batch_size):
            stop = min(start + batch_size, row_count)
            results = self(_take_batch(rows, start, stop, batch_size), *shared)
            if row_count <= batch_size:
                return take_rows(results, slice(row_count))
            if outputs is None:
                outputs = _allocate_outputs(results, row_count)
            for output, result in zip(tree.flatten(outputs), tree.flatten(results), strict=True):
                output[start:stop] = result[: stop - start]
        return outputs


def _take_batch(rows: Nest, start: int, stop: int, batch_size: int) -> Nest:
    """Return `rows[start:stop]` as dense arrays, padded to `batch_size` to avoid recompilation."""
    if stop - start < batch_size and _COMPILES_PER_SHAPE:
        return to_dense(take_rows(rows, np.resize(np.arange(start, stop), batch_size)))
    return to_dense(take_rows(rows, slice(start, stop)))


def _allocate_outputs(results: Nest, row_count: int) -> Nest:
    """Create uninitialized arrays with the row shapes and dtypes of `results`."""
    return map_arrays(lambda array: np.empty((row_count, *array.shape[1:]), array.dtype), results)


def iterate_padded_batches(rows: np.ndarray, size: int) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Split the row indices `rows` into batches, and pad the last one by repeating its indices.

    Yields:
        The indices, `(size,)`, and a mask of the same shape that is false for the padding.
    """
    for start in range(0, len(rows), size):
        indices = np.resize(rows[start : start + size], size)
        is_valid = np.arange(size) < len(rows) - start
        yield indices, is_valid
