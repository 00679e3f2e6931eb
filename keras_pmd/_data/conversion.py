"""Converts user data to float arrays with a known structure and shape."""

import math
from collections.abc import Callable, Iterator

import keras
import numpy as np
from keras import ops, tree

from keras_pmd._arrays import (
    Data,
    Nest,
    Tensor,
    count_rows,
    get_density_dtype,
    map_arrays,
    take_rows,
    to_dense,
    to_numpy,
)
from keras_pmd._data.frames import as_frame, frame_to_array
from keras_pmd._data.lazy import cast_lazily

CHUNK_VALUES = 2**18  # 1 MiB of float32, which fits in a CPU cache


def is_stream(data: Data) -> bool:
    """Return whether `data` yields batches, like a dataset, a generator or a data loader."""
    if isinstance(data, keras.utils.PyDataset):
        return True
    is_in_memory = hasattr(data, "shape") or tree.is_nested(data) or as_frame(data) is not None
    return hasattr(data, "__iter__") and not is_in_memory


def as_array(
    name: str, value: Data, dtype: str | None = None, keep_integers: bool = False
) -> Tensor:
    """Convert an array, tensor, DataFrame or list to a float array. Sparse input becomes CSR.

    Args:
        name: The argument's name, for error messages.
        value: The data. Masked entries become NaN.
        dtype: The result's dtype; `get_density_dtype()` by default.
        keep_integers: Whether dense integer and boolean arrays keep their dtype.
    """
    dtype = dtype or get_density_dtype()
    if is_sparse(value):
        return value.tocsr().astype(dtype, copy=False)
    if is_stream(value) and not isinstance(value, str):
        raise ValueError(
            f"`{name}` must be an array, a tensor or a DataFrame. Received: a "
            f"{type(value).__name__}. Call this method on each batch, and concatenate the results."
        )
    frame = as_frame(value)
    if frame is not None:
        value = frame_to_array(name, frame)
    elif np.ma.isMaskedArray(value):
        value = np.ma.filled(value.astype(dtype), np.nan)
    elif ops.is_tensor(value):
        value = to_numpy(value)
    try:
        return _cast_array(np.asarray(value), dtype, keep_integers)
    except (TypeError, ValueError) as error:
        raise ValueError(
            f"`{name}` must be a rectangular array of real numbers. Received: {error}."
        ) from error


def _cast_array(array: np.ndarray, dtype: str, keep_integers: bool) -> np.ndarray:
    if array.dtype.kind not in "biufO":
        raise TypeError(f"dtype {array.dtype}")
    if keep_integers and array.dtype.kind in "biu":
        return array
    with np.errstate(over="ignore"):  # Validation rejects the resulting infinities.
        return np.asarray(array, dtype)


def as_arrays(
    name: str, data: Data, example: Nest = None, dtype: str | None = None, lazy: bool = False
) -> Nest:
    """Convert `data` to a nest of arrays with equal row counts.

    Args:
        name: The argument's name, for error messages.
        data: Anything that `as_array` accepts, or a nest of such values.
        example: Arrays with the expected structure and row shapes. Without it, the structure of
            `data` is kept, and a vector becomes a column.
        dtype: As in `as_array`.
        lazy: Whether a large NumPy array of another dtype may become a `LazyCastArray`.
    """

    def convert_leaf(value: Data) -> Tensor:
        if lazy and type(value) in (np.ndarray, np.memmap) and value.dtype.kind in "biuf":
            return np.asarray(value)  # It is cast after any reshaping.
        return as_array(name, value, dtype)

    def cast_leaf(array: Tensor) -> Tensor:
        is_dense = isinstance(array, np.ndarray)
        return cast_lazily(array, dtype or get_density_dtype()) if is_dense else array

    if example is not None:
        arrays = conform_structure(name, data, example, convert_leaf)
    else:
        # A nested list of numbers is one array, not a nest of scalars.
        has_array_leaves = any(len(getattr(leaf, "shape", ())) for leaf in tree.flatten(data))
        arrays = map_arrays(convert_leaf, data) if has_array_leaves else convert_leaf(data)
        arrays = map_arrays(lambda a: a[:, None] if a.ndim == 1 else a, arrays)
    return check_row_counts(name, map_arrays(cast_leaf, arrays) if lazy else arrays)


def check_row_counts(name: str, arrays: Nest) -> Nest:
    """Return `arrays` if they all have the same nonzero row count, and raise otherwise."""
    row_counts = {array.shape[0] if array.ndim else 0 for array in tree.flatten(arrays)}
    if len(row_counts) > 1 or 0 in row_counts:
        raise ValueError(
            f"`{name}` must have at least one row, and the same row count in each array. "
            f"Received: {' and '.join(map(str, sorted(row_counts)))} rows."
        )
    return arrays


def conform_structure(
    name: str, data: Data, example: Nest, convert_leaf: Callable[[Data], Tensor]
) -> Nest:
    """Convert each array of `data`, and give the result the structure and row shapes of `example`.

    Row shapes may differ from those of `example` only by axes of size 1.
    """
    if isinstance(example, dict) and isinstance(data, dict) and set(data) == set(example):
        return {
            key: conform_structure(f"{name}[{key!r}]", data[key], example[key], convert_leaf)
            for key in example
        }
    is_sequence = isinstance(data, list | tuple)
    if is_sequence and isinstance(example, list | tuple) and len(data) == len(example):
        return [
            conform_structure(f"{name}[{index}]", item, example[index], convert_leaf)
            for index, item in enumerate(data)
        ]
    if tree.is_nested(example) or isinstance(data, dict):
        row_shapes = tree.map_structure(lambda a: a.shape[1:], example)
        raise ValueError(
            f"`{name}` must be structured like the model's input, with rows of shape "
            f"{row_shapes}. Received: {describe_structure(data)}."
        )
    if is_sequence and len(data) == 1:
        # `[array]` wraps a whole batch, unless `array` has the shape of a single row.
        shape = tuple(getattr(data[0], "shape", ()))
        if len(shape) > 1 and shape != example.shape[1:]:
            data = data[0]
    return _reshape_rows(name, convert_leaf(data), example.shape[1:])


def describe_structure(data: Data) -> str:
    """Describe the top level of `data` for an error message, such as "a list of length 3"."""
    description = f"a {type(data).__name__}"
    if isinstance(data, dict):
        return f"{description} with keys {list(data)}"
    if isinstance(data, list | tuple):
        return f"{description} of length {len(data)}"
    if hasattr(data, "shape"):
        return f"one array of shape {tuple(data.shape)}"
    return description


def _reshape_rows(name: str, array: Tensor, row_shape: tuple[int, ...]) -> Tensor:
    """Add or remove axes of size 1, so that `array` has shape `(rows, *row_shape)`."""
    shape = tuple(array.shape)
    if shape and (shape[1:] == row_shape or shape[0] == 0):  # `check_row_counts` rejects zero rows.
        return array
    sizes = [size for size in shape[1:] if size != 1]
    expected_sizes = [size for size in row_shape if size != 1]
    is_compatible = len(sizes) == len(expected_sizes) and all(
        size in (None, expected) for size, expected in zip(sizes, expected_sizes, strict=True)
    )
    if not (shape and is_compatible):
        remedy = "Reshape it, or select the same columns."
        if shape == row_shape:
            remedy = "Add a batch axis, or call `.batch(32)` on a `tf.data.Dataset`."
        raise ValueError(
            f"`{name}` must have shape (rows, {', '.join(map(str, row_shape))}), as the model was "
            f"built for. Received: shape {shape}. {remedy}"
        )
    if isinstance(array, np.ndarray):
        return array.reshape(-1, *row_shape)
    return ops.reshape(array, (ops.shape(array)[0], *row_shape))


def count_chunk_rows(arrays: Nest, as_stored: bool = False) -> int:
    """Return the number of rows of `arrays` that hold about `CHUNK_VALUES`.

    With `as_stored`, only the stored values of a sparse matrix count.
    """
    row_size = sum(
        array.nnz / array.shape[0] if as_stored and is_sparse(array) else math.prod(array.shape[1:])
        for array in tree.flatten(arrays)
        if array is not None
    )
    return max(1, int(CHUNK_VALUES / max(row_size, 1)))


def iterate_chunks(arrays: Nest, as_stored: bool = False) -> Iterator[tuple[int, Nest]]:
    """Yield `(first_row_index, rows)` for consecutive chunks. `as_stored` keeps sparse rows."""
    chunk_rows = count_chunk_rows(arrays, as_stored)
    for start in range(0, count_rows(arrays), chunk_rows):
        rows = take_rows(arrays, slice(start, start + chunk_rows))
        yield start, map_arrays(lambda a: a if as_stored and is_sparse(a) else to_dense(a), rows)


def is_sparse(array: object) -> bool:
    """Return whether `array` is a SciPy sparse matrix."""
    return hasattr(array, "tocsr")


def pack_stored_values(array: Tensor) -> np.ndarray:
    """Return a few dense rows with the same set of values as the sparse `array`, in any order."""
    if not is_sparse(array):
        return array
    array = array.copy()
    array.sum_duplicates()
    row_count, column_count = array.shape
    values = array.data if array.nnz == row_count * column_count else np.append(array.data, 0)
    return np.resize(values, (math.ceil(len(values) / column_count), column_count))
