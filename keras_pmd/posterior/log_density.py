"""Evaluates a user's log density for any number of particles, compiled if possible."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext, suppress
from functools import cached_property

import keras
import numpy as np
from keras import ops

from keras_pmd._arrays import Nest, Tensor, count_rows, map_arrays, to_numpy
from keras_pmd._backends import backend
from keras_pmd._backends.compiled import CompiledFunction
from keras_pmd._backends.precision import enable_double_precision

type TermsFn = Callable[[Tensor, Nest], Tensor]

# Long sums are accumulated by blocks on the device and then in float64, to limit rounding error.
_SUM_BLOCK_SIZE = 256
_MIN_BLOCKED_TERMS = 16 * _SUM_BLOCK_SIZE
_MAX_EXACT_FLOAT32_INTEGER = 2**24
_MAX_ERROR_TEXT_LENGTH = 160


class OutputShapeError(ValueError):
    """The function returned a wrong shape, which a fallback to NumPy would not correct."""


class BatchedLogDensity:
    """The sum of the terms that `terms_fn(theta, data)` returns for each row of θ.

    The function is compiled if it can be traced, and is called on NumPy arrays otherwise. Only the
    particles are split into chunks, so a term may depend on any row of the data.

    Args:
        terms_fn: Maps `(m, size)` values and the data to `(m, k)` terms.
        data: A nest of NumPy arrays, or `None`.
        example_theta: Values on which `terms_fn` is traced and tested, `(m, size)`.
        chunk_size: The number of particles in one call of `terms_fn`.
        dtype: The dtype of θ and of the floating-point arrays in `data`.

    Attributes:
        row_count: The number of rows of `data`, or 1 without data.
        notes: The reasons why the function is not compiled or not differentiated.
        is_float64: Whether the function computes in float64.
    """

    def __init__(
        self, terms_fn: TermsFn, data: Nest, example_theta: np.ndarray, chunk_size: int, dtype: str
    ) -> None:
        self._terms_fn = terms_fn
        self._example_theta = example_theta[:chunk_size]
        self._chunk_size = chunk_size
        self._dtype = dtype
        self._needs_x64 = dtype == "float64" or _has_large_integers(data)
        self._needs_floatx = False
        self._compiled: CompiledFunction | None = None
        self._constant_data: Nest = None
        self._tensor_arguments: list[Nest] = []
        self.row_count = 1 if data is None else count_rows(data)
        self.notes: list[str] = []
        try:
            self._compile_terms_with_retry(data)
        except OutputShapeError:
            raise
        except Exception as error:  # types vary by backend; a real bug recurs in the fallback
            reason = _format_error(error)
            self.notes.append(
                f"could not be traced, so it ran in NumPy, without gradients ({reason})"
            )
            self._fall_back_to_numpy(data)

    @np.errstate(all="ignore")  # the mode search evaluates points at which the function overflows
    def __call__(self, theta: np.ndarray) -> np.ndarray:
        """Compute the log density in float64: `(m, size)` to `(m,)`."""
        if self._compiled is None:
            terms = self._run_numpy(theta)
        else:
            terms = self._run_compiled(self._compiled, theta, self._chunk_size)
        self.is_float64 = terms.dtype == self._dtype == "float64"
        return terms.sum(1, dtype="float64")

    @property
    def epsilon(self) -> float:
        """The relative rounding error of the log density."""
        return float(np.finfo("float64" if self.is_float64 else "float32").eps)

    @cached_property
    def gradient_fn(self) -> Callable[[np.ndarray], np.ndarray] | None:
        """The gradient, `(m, size)` to `(m, size)`, or `None`. The first access compiles it."""
        if self._compiled is None:
            return None
        compiled = CompiledFunction(backend.disable_autograph(self._compute_tensor_gradient))
        chunk_size = max(self._chunk_size // 2, 1)  # the backward pass doubles the memory

        def compute_gradient(theta: np.ndarray) -> np.ndarray:
            return self._run_compiled(compiled, theta, chunk_size).astype("float64")

        try:
            if np.nan_to_num(compute_gradient(self._example_theta)).any():
                return compute_gradient
            reason = "its gradient is zero"
        except Exception as error:  # the forward pass succeeded, so an op lacks a gradient
            reason = _format_error(error)
        self.notes.append(f"could not be differentiated, so it ran without gradients ({reason})")
        return None

    def _compile_terms_with_retry(self, data: Nest) -> None:
        """Change Keras' global `floatx` only if the function cannot run in float64 without it."""
        if self._dtype == "float64":
            with suppress(Exception):
                self._compile_terms(data)
                return
            self._needs_floatx = True
            self._constant_data = None
        self._compile_terms(data)

    def _compile_terms(self, data: Nest) -> None:
        """Trace with the data as tensors, or else as constants, over which Python can iterate."""
        self._compiled = CompiledFunction(backend.disable_autograph(self._compute_partial_sums))
        if data is not None:
            with suppress(Exception):
                with self._make_precision_scope():
                    self._tensor_arguments = [map_arrays(self._to_tensor, data)]
                self(self._example_theta)
                return
            self._tensor_arguments = []
            self._constant_data = map_arrays(self._cast_floats, data)
        self(self._example_theta)

    def _fall_back_to_numpy(self, data: Nest) -> None:
        """Select float64, or the requested dtype if the function has float32 tensors of its own."""
        self._compiled = None
        requested_dtype = self._dtype
        if requested_dtype != "float64":
            with suppress(Exception):
                self._configure_numpy_dtype(data, "float64")
                return
        self._configure_numpy_dtype(data, requested_dtype)

    def _configure_numpy_dtype(self, data: Nest, dtype: str) -> None:
        """Cast the data to `dtype`, and call the function once so that it raises if it must."""
        self._dtype = dtype
        self._constant_data = map_arrays(self._cast_floats, data)
        self(self._example_theta)

    def _cast_floats(self, array: np.ndarray) -> np.ndarray:
        return array.astype(self._dtype, copy=False) if array.dtype.kind == "f" else array

    def _to_tensor(self, array: np.ndarray) -> Tensor:
        array = self._cast_floats(array)
        return ops.convert_to_tensor(array, array.dtype.name if self._needs_x64 else None)

    def _make_precision_scope(self) -> AbstractContextManager[None]:
        if not self._needs_x64:
            return nullcontext()
        return enable_double_precision(self._needs_floatx)

    def _compute_partial_sums(self, theta: Tensor, data: Nest = None) -> Tensor:
        """Sum the terms in blocks: `(m, size)` values to `(m, num_blocks)`."""
        terms = self._terms_fn(theta, self._constant_data if data is None else data)
        if not ops.is_tensor(terms):
            raise TypeError(f"The result must be a tensor. Received: {type(terms).__name__}.")
        term_count = terms.shape[1]
        if term_count is None or term_count < _MIN_BLOCKED_TERMS:
            return ops.sum(terms, axis=1, keepdims=True)
        blocked_count = term_count // _SUM_BLOCK_SIZE * _SUM_BLOCK_SIZE
        blocks = ops.reshape(terms[:, :blocked_count], (theta.shape[0], -1, _SUM_BLOCK_SIZE))
        remainder = ops.sum(terms[:, blocked_count:], axis=1, keepdims=True)
        return ops.concatenate([ops.sum(blocks, axis=2), remainder], axis=1)

    def _compute_tensor_gradient(self, theta: Tensor, data: Nest = None) -> Tensor:
        return backend.value_and_gradient(lambda x: self._compute_partial_sums(x, data), theta)[1]

    def _run_numpy(self, theta: np.ndarray) -> np.ndarray:
        boundaries = range(self._chunk_size, len(theta), self._chunk_size)
        chunks = np.split(theta.astype(self._dtype), boundaries)
        with self._make_precision_scope():
            terms = [to_numpy(self._terms_fn(chunk, self._constant_data)) for chunk in chunks]
        return np.concatenate(terms)

    def _run_compiled(
        self, compiled: CompiledFunction, theta: np.ndarray, chunk_size: int
    ) -> np.ndarray:
        with self._make_precision_scope():
            return compiled.map_batches(
                theta.astype(self._dtype), *self._tensor_arguments, batch_size=chunk_size
            )


def _has_large_integers(data: Nest) -> bool:
    """Return whether `data` holds an integer that float32 cannot represent exactly."""
    arrays = [array for array in keras.tree.flatten(data) if array is not None]
    integer_arrays = [array for array in arrays if array.dtype.kind in "iu"]
    return any(np.abs(array).max() > _MAX_EXACT_FLOAT32_INTEGER for array in integer_arrays)


def _format_error(error: Exception) -> str:
    text = " ".join(str(error).split())
    return f"{type(error).__name__}: {text[:_MAX_ERROR_TEXT_LENGTH]}"
