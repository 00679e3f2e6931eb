"""Standardized examples, stacked in rectangular arrays."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from keras_pmd.almond.arrays import Array, BoolArray, IndexArray, matmul

MAX_PADDING_RATIO = 1.5  # of a block's padded size to its number of real rows
PADDING_ALLOWANCE = 2000  # rows of padding that cost less than the overhead of another block


class StandardizedBlock(NamedTuple):
    """b examples of r values each, with η = offset + fixed @ effects + random @ v.

    Outside a mixed model r equals q, and `random` holds only the diagonal, as `(b, r, 1)`.
    """

    indices: IndexArray  # (b,), of the examples in the data
    x: Array  # (b, r, 1), 0 if missing; for a Gaussian likelihood the offset is subtracted
    observed: Array  # (b, r, 1), 0 or 1
    size: Array  # (b, r, 1), the scale, the number of trials or the dispersion
    offset: Array  # (b, r, 1)
    working_response: Array  # (b, r, 1), the estimate of η − offset from each value alone
    precision: Array  # (b, r, 1), of `working_response`
    fixed: Array  # (b, r, k)
    random: Array  # (b, r, q)

    def take_examples(self, positions: IndexArray | slice) -> StandardizedBlock:
        return StandardizedBlock(*(array[positions] for array in self))

    def iterate_chunks(self, chunk_size: int) -> Iterator[StandardizedBlock]:
        chunk_size = max(chunk_size, 1)
        for start in range(0, len(self.indices), chunk_size):
            yield self.take_examples(slice(start, start + chunk_size))

    def apply_design(self, v: Array) -> Array:
        """Compute `random @ v`: `(..., b, q, m)` to `(..., b, r, m)`."""
        return self.random * v if self.random.shape[2] == 1 else self.random @ v

    def apply_design_transpose(self, values: Array, output_dim: int) -> Array:
        """Compute `random.T @ values`: `(..., b, r, m)` to `(..., b, output_dim, m)`."""
        if self.random.shape[2] < output_dim:
            return self.random * values
        return matmul(self.random.mT, values)


def count_block_examples(blocks: list[StandardizedBlock]) -> int:
    return sum(len(block.indices) for block in blocks)


def select_examples(blocks: list[StandardizedBlock], mask: BoolArray) -> list[StandardizedBlock]:
    """Keep the examples for which `mask`, `(n,)`, is true. Their indices are unchanged."""
    selected = []
    for block in blocks:
        positions = np.flatnonzero(mask[block.indices])
        if len(positions):
            selected.append(block.take_examples(positions))
    return selected


class GroupBucket(NamedTuple):
    """The row indices of some groups of similar size, padded to one length."""

    groups: IndexArray  # (b,)
    rows: IndexArray  # (b, r); a shorter group repeats its last row
    is_real: BoolArray  # (b, r, 1), false for padding


def bucket_groups(group_indices: IndexArray) -> list[GroupBucket]:
    """Partition the groups by size, given the group index of each row."""
    sizes = np.bincount(group_indices)
    sorted_rows = np.argsort(group_indices, kind="stable")
    starts = np.cumsum(sizes) - sizes
    pending = np.argsort(sizes, kind="stable")
    buckets = []
    while len(pending):
        padded_sizes = sizes[pending] * np.arange(1, len(pending) + 1)
        size_limits = MAX_PADDING_RATIO * np.cumsum(sizes[pending]) + PADDING_ALLOWANCE
        num_groups = np.flatnonzero(padded_sizes <= size_limits)[-1] + 1
        groups = np.sort(pending[:num_groups])
        pending = pending[num_groups:]
        positions = np.arange(sizes[groups].max())
        lengths = sizes[groups, None]
        rows = sorted_rows[starts[groups, None] + np.minimum(positions, lengths - 1)]
        buckets.append(GroupBucket(groups, rows, (positions < lengths)[..., None]))
    return buckets
