"""Batches prepared data for Keras, and converts one batch to the tensors of a step."""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
from keras import ops, tree

from keras_pmd._arrays import Data, Nest, Tensor, map_arrays, take_rows, to_dense, to_density_dtype
from keras_pmd._checks import check_count
from keras_pmd._data import batching
from keras_pmd._data.conversion import conform_structure, count_chunk_rows
from keras_pmd.vae.data.preparation import TrainingData, convert_arrays, prepare_arrays
from keras_pmd.vae.data.sample_weights import split_sample_weight
from keras_pmd.vae.data.spec import TARGET_NAME, DataSpec, is_target_present

DEFAULT_BATCH_SIZE = 32  # Keras' default
MAX_BUFFERED_VALUES = 2**25  # 128 MiB of float32


class StepBatch(NamedTuple):
    """The dense float tensors of one training or test step.

    Attributes:
        inputs: The model's input; each tensor is `(b, ...)`.
        target: What the likelihood scores, with NaN at masked steps.
        has_y: Whether `target` came from `y` rather than from `inputs`.
        row_weights: The weight of each row's loss, `(b,)`, or `None`.
        cell_weights: Weights of log-likelihood terms that broadcast to `target`, or `None`.
    """

    inputs: Nest
    target: Nest
    has_y: bool
    row_weights: Tensor | None
    cell_weights: Nest


def make_keras_batches(
    spec: DataSpec,
    data: TrainingData,
    batch_size: int | None,
    steps: int | None,
    seed: int | None,
    *,
    check_batch_size: Callable[[int], None],
    is_multiprocess: bool,
) -> Data:
    """Return `data` as a stream for `keras.Model.fit` or `evaluate`.

    Args:
        spec: The model's data specification.
        data: A result of `prepare_data`.
        batch_size: The rows in a batch of in-memory data.
        steps: The number of batches, which determines `batch_size` if that is `None`.
        seed: The shuffling seed, or `None` to keep the order.
        check_batch_size: Raises if a batch of the given size exceeds the memory limit.
        is_multiprocess: Whether several processes shard the batches.
    """
    if data.stream is not None:
        # Sharding requires the same batch order in every process.
        return convert_stream(spec, data.stream, 0 if is_multiprocess and seed else seed)
    if is_multiprocess:
        raise ValueError(
            "With several processes, `x` must be a stream that Keras can shard. Received: "
            f"in-memory arrays with {data.row_count} rows. Pass the same batched "
            "`tf.data.Dataset` in each process."
        )
    if not batch_size:
        batch_size = math.ceil(data.row_count / steps) if steps else DEFAULT_BATCH_SIZE
    batch_size = check_count("batch_size", batch_size)
    check_batch_size(min(batch_size, data.row_count))
    return batching.make_batches(data.to_tuple(), batch_size, seed)


def convert_stream(spec: DataSpec, stream: Data, seed: int | None = None) -> Data:
    """Convert the batches of `stream` lazily. The compiled step validates their values."""
    return batching.map_stream(stream, functools.partial(_convert_stream_batch, spec), seed)


def _convert_stream_batch(spec: DataSpec, batch: Data) -> Nest:
    data = convert_arrays(spec, *batching.unpack_batch(batch))
    has_only_inputs = data.y is None and data.sample_weight is None
    return tree.lists_to_tuples(to_dense((data.inputs,) if has_only_inputs else data.to_tuple()))


def sample_chunks(
    spec: DataSpec, data: TrainingData, row_count: int
) -> tuple[Iterator[TrainingData], TrainingData]:
    """Return about `row_count` rows in dense chunks, and `data` with no batch consumed.

    In-memory rows are sampled at random, with a fixed seed. A stream gives its first batches.
    """
    if data.stream is None:
        rng = np.random.default_rng(0)
        rows = np.sort(rng.choice(data.row_count, min(data.row_count, row_count), replace=False))
        return _iterate_dense_chunks(data, rows), data
    # An iterator's batches are kept for training, so their total size is limited.
    row_size = sum(array.size for array in tree.flatten(spec.example))
    row_count = min(row_count, MAX_BUFFERED_VALUES // row_size)
    consumed_batches = []
    parts = []
    for batch in batching.iterate_batches(data.stream):
        consumed_batches.append(batch)
        parts.append(prepare_arrays(spec, *batch))
        row_count -= parts[-1].row_count
        if row_count <= 0:
            break
    chunks = (c for part in parts for c in _iterate_dense_chunks(part, np.arange(part.row_count)))
    stream = batching.prepend_batches(consumed_batches, data.stream)
    return chunks, dataclasses.replace(data, stream=stream)


def _iterate_dense_chunks(data: TrainingData, rows: np.ndarray) -> Iterator[TrainingData]:
    arrays = [data.inputs, data.y]
    chunk_rows = count_chunk_rows(arrays)
    for start in range(0, len(rows), chunk_rows):
        yield TrainingData(*to_dense(take_rows(arrays, rows[start : start + chunk_rows])))


def to_step_batch(spec: DataSpec, x: Nest, y: Nest, sample_weight: Nest) -> StepBatch:
    """Convert the arguments of `compute_loss` or `compute_metrics` to tensors."""
    inputs = to_input_tensors(spec, x)
    has_y = is_target_present(y)
    y = conform_structure(TARGET_NAME, y, spec.x_example, _to_dense_tensor) if has_y else None
    target = spec.get_target(inputs, y)
    if sample_weight is None:
        return StepBatch(inputs, target, has_y, row_weights=None, cell_weights=None)
    sample_weight = map_arrays(_to_dense_tensor, sample_weight)
    row_weights, cell_weights = split_sample_weight(sample_weight, spec.x_example)
    return StepBatch(inputs, target, has_y, row_weights, cell_weights)


def to_input_tensors(spec: DataSpec, x: Nest) -> Nest:
    """Convert `x` to dense float tensors with the structure and row shapes of the input."""
    return conform_structure("x", x, spec.example, _to_dense_tensor)


def _to_dense_tensor(values: Tensor) -> Tensor:
    return to_density_dtype(ops.convert_to_tensor(values, sparse=False))
