"""Evaluates a joint density on one block of data, in the NumPy arrays that the estimators use."""

import functools
import math
from collections.abc import Callable, Iterator

import numpy as np
from keras import tree

from keras_pmd._arrays import Nest, get_density_dtype, take_rows, to_dense, to_numpy
from keras_pmd.inference.joint import Joint, get_max_values_per_call, make_nan_error
from keras_pmd.inference.quadrature import PairwiseLogDensityFn

# Numbers of rows that share decoded points.
LARGE_GROUP_SIZE = 256
SMALL_GROUP_SIZE = 16  # where the likelihood creates a (rows, points, features) array
MAX_NARROW_WIDTH = 16  # features per row up to which that array is small enough for a large group
CONDITIONAL_GROUP_DIVISOR = 16  # shrinks the padding when few rows have the same condition

# Limits on -log p(x, z) at the reference point, which bounds the terms of the matrix product.
MAX_MATMUL_NATS = 3e4  # keeps the product's rounding error under 0.01 nat
MAX_MATMUL_NATS_PER_FEATURE = 20

POINTS_PER_CALL_FACTOR = 256  # times d³; bounds the padding of the last quadrature rounds
REFERENCE_POINT_COUNT = 16
NEGLIGIBLE_NATS = 50.0  # below the prior's median log density; NaN there is treated as overflow


class JointEvaluator:
    """A joint density bound to a block of data. Its methods take `rows`, indices into `data`.

    Args:
        joint: The density p(x, z).
        data: A nest of arrays with n rows.
        examples: The index of each row in the user's data, `(n,)`, for error messages.

    Attributes:
        proposal: The encoder's mixture for each row, in NumPy arrays.
    """

    def __init__(self, joint: Joint, data: Nest, examples: np.ndarray) -> None:
        self.joint = joint
        self.data = data
        self.examples = examples
        self.proposal = joint.compute_proposal(data)

    def hash_rows(self, rows: np.ndarray) -> np.ndarray:
        """Return a 31-bit hash of each row's values, `(b,)`."""
        arrays = tree.flatten(self._take_rows(rows))
        values = np.hstack([array.reshape(len(array), -1) for array in arrays])
        # Give -0.0 the bits of 0.0, and every NaN the bits of one arbitrary constant.
        bits = np.nan_to_num(values.astype("float32") + 0.0, nan=np.pi).view("uint32")
        multipliers = np.random.default_rng(0).integers(2**63, size=bits.shape[1], dtype="uint64")
        return ((bits @ multipliers) >> 33).astype(int)

    def compute_log_likelihood(self, rows: np.ndarray, z: np.ndarray) -> np.ndarray:
        """Return log p(x|z): `(b, n, d)` to `(b, n)`."""
        values = self.joint.map_points(self.joint.log_likelihood, self._take_rows(rows), z)
        return self._validate_log_density(values, rows, z)

    def compute_log_density_and_gradient(
        self, rows: np.ndarray, z: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return log p(x, z), `(b, n)`, and its gradient in z, `(b, n, d)`."""
        values, gradient = self.joint.map_points(
            self.joint.compute_log_density_and_gradient, self._take_rows(rows), z
        )
        return self._validate_log_density(values, rows, z), gradient

    def iterate_sharing_groups(self) -> Iterator[tuple[np.ndarray, PairwiseLogDensityFn]]:
        """Yield groups of rows that can share decoded points, and a log p(x, z) for each."""
        joint = self.joint
        width = joint.count_values_per_point(self.data)
        is_matmul = joint.pairwise_is_matmul
        group_size = SMALL_GROUP_SIZE
        if is_matmul or width <= MAX_NARROW_WIDTH:
            group_size = LARGE_GROUP_SIZE
        default_fn = functools.partial(
            self._compute_pairwise_log_density,
            function=joint.compute_pairwise_log_density,
            group_size=group_size,
            is_matmul=is_matmul,
        )
        direct_fn = functools.partial(
            self._compute_pairwise_log_density,
            function=joint.compute_pairwise_log_density_directly,
            group_size=SMALL_GROUP_SIZE,
            is_matmul=False,
        )
        min_log_density = -MAX_MATMUL_NATS - MAX_MATMUL_NATS_PER_FEATURE * width

        for rows in self._iterate_groups(group_size):
            if not is_matmul:
                yield rows, default_fn
                continue
            needs_direct = default_fn(rows, self._reference_points[:1])[0] < min_log_density
            if not needs_direct.all():
                yield rows[~needs_direct], default_fn
            for group in self._group_by_proximity(rows[needs_direct], SMALL_GROUP_SIZE):
                yield group, direct_fn

    @functools.cached_property
    def _reference_points(self) -> np.ndarray:
        """Fixed samples from the prior, `(REFERENCE_POINT_COUNT, d)`."""
        samples = self.joint.prior.sample(REFERENCE_POINT_COUNT, seed=0)
        return to_numpy(samples).astype(get_density_dtype())

    def _take_rows(self, rows: np.ndarray) -> Nest:
        return to_dense(take_rows(self.data, rows))

    def _validate_log_density(
        self, values: np.ndarray, rows: np.ndarray, z: np.ndarray
    ) -> np.ndarray:
        """Replace NaN and +inf in `values`, `(b, n)`, with -inf where the prior is negligible.

        The points `z` have shape `(b, n, d)`, or `(1, n, d)` if the rows share them.

        Raises:
            ValueError: If such a value occurs where the prior is not negligible.
        """
        if values.max() < np.inf:
            return values
        row_index, point_index = np.nonzero(~(values < np.inf))
        points = z[row_index % len(z), point_index].astype(get_density_dtype())
        prior = self.joint.prior
        median_log_prior = np.median(to_numpy(prior.log_prob(self._reference_points)))
        with np.errstate(all="ignore"):
            is_error = to_numpy(prior.log_prob(points)) > median_log_prior - NEGLIGIBLE_NATS
        if is_error.any():
            raise make_nan_error(self.examples[rows[row_index[is_error.argmax()]]])
        values[row_index, point_index] = -np.inf
        return values

    def _iterate_groups(self, max_size: int) -> Iterator[np.ndarray]:
        """Yield groups of at most `max_size` rows with one sharing label and nearby proposals."""
        labels = self.joint.get_sharing_labels(self.data)
        order = np.argsort(labels, kind="stable")
        for rows in np.split(order, np.flatnonzero(np.diff(labels[order])) + 1):
            yield from self._group_by_proximity(rows, max_size)

    def _group_by_proximity(self, rows: np.ndarray, max_size: int) -> list[np.ndarray]:
        """Partition `rows` by their proposal means, into groups of at most `max_size`."""
        if not len(rows):
            return []
        return [rows[leaf] for leaf in _partition_points(self.proposal[rows].mean(), max_size)]

    def _compute_pairwise_log_density(
        self,
        rows: np.ndarray,
        points: np.ndarray,
        *,
        function: Callable[..., Nest],
        group_size: int,
        is_matmul: bool,
    ) -> np.ndarray:
        """Return log p(x, z) for b rows at n shared points, `(n, b)`.

        Args:
            rows: Row indices, `(b,)`.
            points: Latent points, `(n, d)`.
            function: The method of `Joint` that computes the values from tensors.
            group_size: The row count to pad to, so that one compiled shape serves every call.
            is_matmul: Whether the memory that `function` needs is independent of the row count.
        """
        if self.joint.is_conditional and len(rows) <= group_size // CONDITIONAL_GROUP_DIVISOR:
            group_size //= CONDITIONAL_GROUP_DIVISOR
        chunk_size = self._compute_chunk_size(points.shape[1], 1 if is_matmul else group_size)
        padded_data = self._take_rows(np.resize(rows, group_size))
        compiled = self.joint.get_compiled(function)
        log_density = np.empty((len(points), len(rows)), get_density_dtype())
        for start in range(0, len(points), chunk_size):
            chunk = slice(start, start + chunk_size)
            # The matrix product is centered on the first point. Fixing that point makes a row's
            # rounding error independent of the points that other rows selected.
            batch = np.concatenate(
                [self._reference_points[:1], points[chunk]], dtype=log_density.dtype
            )
            values = compiled.map_batches([batch], padded_data, batch_size=chunk_size + 1)
            log_density[chunk] = values[1:, : len(rows)]
        return self._validate_log_density(log_density.T, rows, points[None]).T

    def _compute_chunk_size(self, dim: int, rows_in_memory: int) -> int:
        """Return the number of points per compiled call, not counting the reference point."""
        values_per_point = self.joint.count_values_per_point(self.data) * rows_in_memory
        max_points = min(
            get_max_values_per_call() // values_per_point,
            self.joint.compute_max_points_per_call(self.data),
            POINTS_PER_CALL_FACTOR * dim**3,
        )
        return max(int(max_points) - 1, 1)


def _partition_points(points: np.ndarray, leaf_size: int) -> list[np.ndarray]:
    """Return the indices of `points`, `(n, d)`, in each leaf of a k-d tree."""
    leaves = []
    stack = [np.arange(len(points))]
    while stack:
        indices = stack.pop()
        if len(indices) <= leaf_size:
            leaves.append(indices)
            continue
        widest_axis = points[indices].std(0).argmax()
        indices = indices[np.argsort(points[indices, widest_axis], kind="stable")]
        # Split at a multiple of `leaf_size`, so that at most one leaf needs padding.
        split = leaf_size * (math.ceil(len(indices) / leaf_size) // 2)
        stack += [indices[:split], indices[split:]]
    return leaves
