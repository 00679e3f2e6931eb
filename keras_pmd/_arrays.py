"""Type aliases and array functions that work on both NumPy arrays and backend tensors."""

from collections.abc import Callable
from typing import Any, Literal, cast

import keras
import numpy as np
from keras import ops, tree

type Tensor = Any  # a backend tensor or a NumPy array
type Nest = Any  # a tensor, or a nested list, tuple or dict of tensors
type Data = Any  # user input: an array, tensor, DataFrame or list, or a nest of them
type Config = dict[str, Any]  # JSON-serializable data
type Shape = tuple[int | None, ...]
type Verbose = int | Literal["auto"]
type Seed = int | np.random.Generator | None

LOG_2PI = float(np.log(2 * np.pi))

_MAX_SMALL_ARRAY_SIZE = 256  # up to this size, NumPy's call overhead exceeds the arithmetic
_MIN_RELATIVE_LOG_WEIGHT = -60  # keeps `exp` away from subnormal results, which are slow
_MAX_INTEGER_SEED = 2**31 - 1  # every backend accepts an int32 seed


class _NumpyOps:
    """The NumPy namespace, extended with the `keras.ops` functions that NumPy lacks."""

    def __getattr__(self, name: str) -> Any:
        return getattr(np, name)

    @staticmethod
    def cast(x: np.ndarray, dtype: str) -> np.ndarray:
        return np.asarray(x, dtype)

    @staticmethod
    def logsumexp(x: np.ndarray, axis: int = -1, keepdims: bool = False) -> np.ndarray:
        if x.size <= _MAX_SMALL_ARRAY_SIZE:
            with np.errstate(invalid="ignore"):
                total = np.logaddexp.reduce(x, axis, keepdims=True)
        else:
            weights, maximum = compute_relative_weights(x, axis)
            total = np.log(weights.sum(axis, keepdims=True)) + maximum
        return total if keepdims else total.squeeze(axis)

    def log_softmax(self, x: np.ndarray, axis: int = -1) -> np.ndarray:
        return x - self.logsumexp(x, axis, keepdims=True)

    def softmax(self, x: np.ndarray, axis: int = -1) -> np.ndarray:
        return np.exp(self.log_softmax(x, axis))


numpy_ops = _NumpyOps()


def compute_relative_weights(
    log_weights: np.ndarray, axis: int = -1
) -> tuple[np.ndarray, np.ndarray]:
    """Exponentiate `log_weights` relative to their maximum along `axis`.

    Returns:
        exp(log_weights − maximum), clipped from below to avoid underflow, and the maximum, in
        which `axis` has length 1.
    """
    maximum = log_weights.max(axis, keepdims=True)
    shifted = log_weights - np.where(np.isfinite(maximum), maximum, 0)
    np.maximum(shifted, _MIN_RELATIVE_LOG_WEIGHT, out=shifted)
    return np.exp(shifted, out=shifted), maximum


def get_namespace(*arrays: Tensor) -> Any:
    """Return `numpy_ops` if all of `arrays` are NumPy arrays, and `keras.ops` otherwise."""
    is_numpy = all(isinstance(array, np.ndarray | np.generic) for array in arrays)
    return numpy_ops if is_numpy else ops


def get_density_dtype() -> Literal["float32", "float64"]:
    """Return the dtype of densities and log weights, which need at least single precision."""
    return "float64" if keras.config.floatx() == "float64" else "float32"


def to_density_dtype(nest: Nest) -> Nest:
    """Convert every array of `nest` to a tensor of dtype `get_density_dtype()`."""
    dtype = get_density_dtype()
    return map_arrays(lambda array: ops.cast(ops.convert_to_tensor(array), dtype), nest)


def to_numpy(nest: Nest) -> Nest:
    """Convert every tensor of `nest` to a NumPy array. NumPy arrays are not copied."""
    return map_arrays(_to_numpy_array, nest)


def _to_numpy_array(array: Tensor) -> np.ndarray:
    return array if isinstance(array, np.ndarray) else ops.convert_to_numpy(array)


def to_dense(arrays: Nest) -> Nest:
    """Convert every SciPy sparse matrix in `arrays` to a NumPy array."""
    return map_arrays(lambda array: array.toarray() if hasattr(array, "toarray") else array, arrays)


def map_arrays(function: Callable[..., object], nest: Nest, *others: Nest) -> Nest:
    """Apply `function` to the corresponding leaves of `nest` and `others`.

    Unlike `tree.map_structure`, this preserves `None` leaves, and a list matches a tuple.
    """
    if hasattr(nest, "shape") and not others:  # a tree traversal costs more than a small operation
        return function(nest)
    leaf_groups = zip(*map(tree.flatten, (nest, *others)), strict=True)
    results = [None if leaves[0] is None else function(*leaves) for leaves in leaf_groups]
    return tree.pack_sequence_as(nest, results)


def take_rows(nest: Nest, rows: slice | list[int] | np.ndarray) -> Nest:
    """Index the first axis of every array of `nest` with `rows`."""
    return map_arrays(lambda array: array[rows], nest)


def count_rows(nest: Nest) -> int:
    """Return the length of the first axis of the first array of `nest`."""
    return tree.flatten(nest)[0].shape[0]


def flatten_rows(x: Tensor, leading: int) -> Tensor:
    """Reshape `x` so that all axes after the first `leading` axes become one."""
    row_size = int(np.prod(tuple(x.shape)[leading:]))
    return ops.reshape(x, (*ops.shape(x)[:leading], row_size))


def append_axes(x: Tensor, rank: int) -> Tensor:
    """Append axes of length 1 to `x` until it has `rank` axes."""
    new_axes = (None,) * (rank - len(x.shape))
    return x[..., *new_axes]


def average_particles(weights: Tensor, values: Nest) -> Nest:
    """Compute Σ_i weights_i · values_i: `(b, m)` and `(b, m, ...)` to `(b, ...)`."""

    def compute_weighted_sum(array: Tensor) -> Tensor:
        return ops.sum(append_axes(weights, len(array.shape)) * array, axis=1)

    return map_arrays(compute_weighted_sum, values)


def get_row_shape(shape: Shape) -> tuple[int, ...]:
    """Return `shape` without the batch axis, the only axis whose size may be unknown."""
    return cast(tuple[int, ...], tuple(shape[1:]))


def get_shapes(nest: Nest) -> Nest:
    """Return the shape of each array of `nest`, with `None` for the batch size."""
    return map_arrays(lambda array: (None, *array.shape[1:]), nest)


def make_zero_batch(shapes: Nest) -> Nest:
    """Create an array of zeros with batch size 1 for each `(batch, ...)` shape in `shapes`."""
    return tree.map_shape_structure(
        lambda shape: np.zeros((1, *shape[1:]), get_density_dtype()), tree.lists_to_tuples(shapes)
    )


def make_integer_seed(seed: Seed) -> int:
    """Derive an integer seed for `keras.random` from `seed`.

    `seed=None` draws from NumPy's global state, which `keras.utils.set_random_seed` sets.
    """
    if seed is None:
        return int(np.random.randint(_MAX_INTEGER_SEED))  # noqa: NPY002
    return int(np.random.default_rng(seed).integers(_MAX_INTEGER_SEED))


def make_rng(seed: Seed) -> np.random.Generator:
    """Create a NumPy generator. With `seed=None`, `keras.utils.set_random_seed` controls it."""
    if seed is None:
        seed = make_integer_seed(None)
    return np.random.default_rng(seed)
