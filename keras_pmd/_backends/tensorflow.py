"""The `Backend` interface for TensorFlow, which traces graphs and may replicate a step."""

import functools
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf

from keras_pmd._arrays import Nest, Tensor, count_rows, map_arrays, to_dense, to_numpy

MAX_MAPPINGS = 50_000  # memory mappings; Linux's default `vm.max_map_count` is 65,530


def compile_pure(
    function: Callable[..., Nest], variables: Sequence[keras.Variable], xla: bool
) -> Callable[..., Nest]:
    @functools.cache
    def get_graph_function(shapes: tuple[tuple[int, ...], ...]) -> Callable[..., Nest]:
        """Create one `tf.function` for each set of `shapes`, which avoids retracing warnings."""

        def call_stateless(*arguments: Nest) -> Nest:
            with keras.StatelessScope():
                return function(*arguments)

        # TensorFlow counts traces by code object. A `partial` has none, so it gets its own count.
        return tf.function(functools.partial(call_stateless), jit_compile=xla, autograph=False)

    def call_compiled(*arguments: Nest) -> Nest:
        shapes = tuple(np.shape(array) for array in keras.tree.flatten(arguments))
        return to_numpy(get_graph_function(shapes)(*arguments))

    return call_compiled


def can_compile_xla() -> bool:
    # TensorFlow never unmaps XLA's executables, and fails at the limit on memory mappings.
    maps_path = Path("/proc/self/maps")
    return not maps_path.exists() or maps_path.read_bytes().count(b"\n") < MAX_MAPPINGS


def value_and_gradient(function: Callable[[Tensor], Tensor], x: Tensor) -> tuple[Tensor, Tensor]:
    with tf.GradientTape(watch_accessed_variables=False) as tape:
        tape.watch(x)
        value = function(x)
    return value, tape.gradient(value, x, unconnected_gradients=tf.UnconnectedGradients.ZERO)


def matmul_full_precision(a: Tensor, b: Tensor) -> Tensor:
    # TensorFlow can disable TF32 only globally, so a GPU computes this product in float64.
    dtype = "float64" if tf.config.list_logical_devices("GPU") else a.dtype
    return tf.cast(tf.matmul(tf.cast(a, dtype), tf.cast(b, dtype)), a.dtype)


def disable_autograph(function: Callable[..., Nest]) -> Callable[..., Nest]:
    return tf.autograph.experimental.do_not_convert(function)


def enable_x64() -> AbstractContextManager[object]:
    return nullcontext()


def wrap_x64_gradient(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    return function


def run_step(model: keras.Model, step: Callable[[Nest], Nest], *arguments: Nest) -> Nest:
    return step(*arguments)


def compute_gradients(
    model: keras.Model, compute_loss: Callable[[], Tensor]
) -> tuple[Tensor, list[Tensor]]:
    with tf.GradientTape() as tape:
        loss = compute_loss()
        scaled_loss = model.optimizer.scale_loss(loss)
    return loss, tape.gradient(scaled_loss, model.trainable_variables)


def apply_gradients(model: keras.Model, gradients: list[Tensor], accept: Tensor) -> None:
    def update_weights(gradients: list[Tensor]) -> tf.Tensor:
        model.optimizer.apply(gradients, model.trainable_variables)
        return accept

    def mask_gradient(gradient: Tensor) -> Tensor:
        return tf.where(accept, gradient, tf.zeros_like(gradient))

    if not model.optimizer.built:
        model.optimizer.build(model.trainable_variables)
    if tf.distribute.has_strategy():  # replicas cannot synchronize inside `tf.cond`
        update_weights(map_arrays(mask_gradient, gradients))
    else:
        tf.cond(accept, lambda: update_weights(gradients), lambda: accept)


def read_variable(variable: keras.Variable) -> np.ndarray:
    return variable.value.value().numpy()


def write_variable(variable: keras.Variable, value: np.ndarray) -> None:
    variable.value.assign(value, read_value=False)


def is_multiprocess(model: keras.Model) -> bool:
    return isinstance(model.distribute_strategy, tf.distribute.MultiWorkerMirroredStrategy)


def make_dataset(arrays: Nest, batch_size: int, seed: int | None) -> tf.data.Dataset:
    """Create a dataset of batches of `arrays`, reshuffled every epoch unless `seed` is `None`.

    NumPy gathers the rows of each batch, because converting the arrays to tensors would copy all
    the data several times.
    """

    def gather_rows(array: np.ndarray, indices: tf.Tensor) -> tf.Tensor:
        batch = tf.numpy_function(
            lambda rows: to_dense(array[rows]), [indices], array.dtype, stateful=False
        )
        return tf.ensure_shape(batch, (None, *array.shape[1:]))

    def gather_batch(indices: tf.Tensor) -> Nest:
        return map_arrays(
            lambda array: gather_rows(array, indices), keras.tree.lists_to_tuples(arrays)
        )

    row_count = count_rows(arrays)
    row_indices = tf.data.Dataset.range(row_count)
    if seed is not None:
        row_indices = row_indices.shuffle(row_count, seed)
    return row_indices.batch(batch_size).map(disable_autograph(gather_batch))
