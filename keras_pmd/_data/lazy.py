"""Defers the conversion of a large array to floats until a batch of its rows is needed."""

import numpy as np
from numpy.typing import DTypeLike

MAX_EAGER_VALUES = 2**22  # 16 MiB of float32


class LazyCastArray:
    """The array `values` in another dtype. As for a sparse matrix, `toarray` materializes it."""

    def __init__(self, values: np.ndarray, dtype: DTypeLike) -> None:
        self._values = values
        self.dtype = np.dtype(dtype)
        self.shape = values.shape
        self.ndim = values.ndim

    def __len__(self) -> int:
        return len(self._values)

    def __getitem__(self, rows: slice | list[int] | np.ndarray) -> np.ndarray | LazyCastArray:
        return cast_lazily(self._values[rows], self.dtype)

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(self.toarray(), dtype)

    def toarray(self) -> np.ndarray:
        with np.errstate(over="ignore"):  # Validation rejects the resulting infinities.
            return np.asarray(self._values, self.dtype)


def cast_lazily(values: np.ndarray, dtype: DTypeLike) -> np.ndarray | LazyCastArray:
    """Convert `values` to `dtype`, at once unless that would copy a large array."""
    array = LazyCastArray(values, dtype)
    return array if values.size > MAX_EAGER_VALUES and values.dtype != dtype else array.toarray()
