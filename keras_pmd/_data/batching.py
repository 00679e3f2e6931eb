"""Batches in-memory arrays, and adapts the streams that users pass to `fit` and `evaluate`."""

import itertools
import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import keras
import numpy as np

from keras_pmd._arrays import Data, Nest, count_rows, take_rows, to_dense
from keras_pmd._backends import BACKEND_NAME

EMPTY_STREAM_MESSAGE = "`x` must have at least one row. Received: a stream with no batches."


class RawBatch(NamedTuple):
    """One batch of a stream, before conversion. An absent `y` or `sample_weight` is `None`."""

    x: Data
    y: Data = None
    sample_weight: Data = None


class ArrayDataset(keras.utils.PyDataset):
    """Dense batches of `arrays`, reshuffled after each epoch unless `seed` is `None`."""

    def __init__(self, arrays: Nest, batch_size: int, seed: int | None) -> None:
        super().__init__()
        self.arrays = arrays
        self.batch_size = batch_size
        self.row_order = np.arange(count_rows(arrays))
        self.rng = None if seed is None else np.random.default_rng(seed)
        self.on_epoch_end()

    def __len__(self) -> int:
        return math.ceil(len(self.row_order) / self.batch_size)

    def __getitem__(self, index: int) -> Nest:
        rows = slice(index * self.batch_size, (index + 1) * self.batch_size)
        return to_dense(take_rows(self.arrays, rows if self.rng is None else self.row_order[rows]))

    def __iter__(self) -> Iterator[Nest]:
        return (self[index] for index in range(len(self)))

    def on_epoch_end(self) -> None:
        if self.rng is not None:
            self.rng.shuffle(self.row_order)


class MappedDataset(keras.utils.PyDataset):
    """The batches of `source` after `convert_batch`, shuffled unless `seed` is `None`."""

    def __init__(
        self, source: keras.utils.PyDataset, convert_batch: Callable[[Data], Nest], seed: int | None
    ) -> None:
        super().__init__(source.workers, source.use_multiprocessing, source.max_queue_size)
        self.source = source
        self.convert_batch = convert_batch
        self.batch_order: np.ndarray | None = None
        # An infinite dataset has no `num_batches`, so it cannot be permuted.
        self.rng = None if seed is None or not source.num_batches else np.random.default_rng(seed)

    @property
    def num_batches(self) -> int | None:
        return self.source.num_batches

    def __getitem__(self, index: int) -> Nest:
        if self.batch_order is not None:
            index = int(self.batch_order[index])
        batch = self.source[index]
        return self.convert_batch(tuple(batch) if isinstance(batch, list) else batch)

    def on_epoch_begin(self) -> None:
        self.source.on_epoch_begin()
        if self.rng is not None:
            self.batch_order = self.rng.permutation(self.source.num_batches)

    def on_epoch_end(self) -> None:
        self.source.on_epoch_end()


def make_batches(arrays: Nest, batch_size: int, seed: int | None) -> Data:
    """Return a dataset of batches of `arrays`, shuffled unless `seed` is `None`.

    Keras' own array adapter is not used, because it repeats the same row order in every `fit`.
    """
    if BACKEND_NAME != "tensorflow":
        return ArrayDataset(arrays, batch_size, seed)
    from keras_pmd._backends.tensorflow import make_dataset

    return make_dataset(arrays, batch_size, seed)


def map_stream(stream: Data, convert_batch: Callable[[Data], Nest], seed: int | None) -> Data:
    """Apply `convert_batch` lazily to the batches of an iterator or of a user's `PyDataset`.

    Other streams, such as a `tf.data.Dataset`, already yield tensors and are returned unchanged.
    """
    if isinstance(stream, Iterator):
        return (convert_batch(batch) for batch in stream)
    is_converted = isinstance(stream, ArrayDataset | MappedDataset)
    if isinstance(stream, keras.utils.PyDataset) and not is_converted:
        return MappedDataset(stream, convert_batch, seed)
    return stream


def unpack_batch(batch: Data) -> RawBatch:
    """Interpret a tuple as `(x,)`, `(x, y)` or `(x, y, sample_weight)`, and anything else as x."""
    if not isinstance(batch, tuple):
        return RawBatch(batch)
    if not 1 <= len(batch) <= 3:
        raise ValueError(
            "Each batch of a stream must be x, (x, y) or (x, y, sample_weight). Received: a tuple "
            f"of {len(batch)} items. For a model with several inputs, put their arrays in a list."
        )
    return RawBatch(*batch)


def iterate_batches(stream: Data) -> Iterator[RawBatch]:
    """Yield the unpacked batches of `stream`.

    As in Keras, a list is x if an iterator yields it, and `(x, y, ...)` if a dataset does.
    """
    for batch in stream:
        is_tuple_like = isinstance(batch, list) and not isinstance(stream, Iterator)
        yield unpack_batch(tuple(batch) if is_tuple_like else batch)


def prepend_batches(batches: list[RawBatch], stream: Data) -> Data:
    """Undo the consumption of `batches` from `stream`. A dataset restarts, so it is unchanged."""
    return itertools.chain(batches, stream) if isinstance(stream, Iterator) else stream


def peek_first_batch(stream: Data) -> tuple[RawBatch, Data]:
    """Return the first batch of `stream`, and a stream that still starts with that batch."""
    first_batch = next(iterate_batches(stream), None)
    if first_batch is None:
        raise ValueError(EMPTY_STREAM_MESSAGE)
    return first_batch, prepend_batches([first_batch], stream)
