"""Minibatches with one shape for each block, so that each block needs one compilation."""

from typing import NamedTuple

import numpy as np

from keras_pmd._arrays import Nest, get_density_dtype, take_rows, to_dense
from keras_pmd._backends.compiled import iterate_padded_batches
from keras_pmd.almond.arrays import BoolArray, IndexArray
from keras_pmd.inference.joint import ExampleBlock


class BlockBatch(NamedTuple):
    """The examples of a minibatch that belong to one block. Padding has a weight of zero."""

    indices: IndexArray  # (b,)
    rows: Nest
    weights: np.ndarray  # (b,); their sum over a minibatch is 1 on average


type Minibatch = list[BlockBatch]


def make_minibatches(
    blocks: list[ExampleBlock], mask: BoolArray, batch_size: int
) -> list[Minibatch]:
    """Partition the examples for which `mask`, `(n,)`, is true into about `batch_size` each."""
    batch_fraction = 1 / -(-len(mask) // batch_size)
    positions = [np.flatnonzero(mask[block.examples]) for block in blocks]
    lengths = [int(np.ceil(batch_fraction * len(block.examples))) for block in blocks]
    num_batches = max(
        -(-len(rows) // length) for rows, length in zip(positions, lengths, strict=True)
    )
    minibatches: list[Minibatch] = [[] for _ in range(num_batches)]
    for block, rows, length in zip(blocks, positions, lengths, strict=True):
        for start, minibatch in enumerate(minibatches[: len(rows)]):
            padded_rows, is_real = next(iterate_padded_batches(rows[start::num_batches], length))
            weights = (is_real * num_batches / mask.sum()).astype(get_density_dtype())
            data = to_dense(take_rows(block.rows, padded_rows))
            minibatch.append(BlockBatch(block.examples[padded_rows], data, weights))
    return minibatches
