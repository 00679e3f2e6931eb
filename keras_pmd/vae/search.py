"""Finds each row's most probable points of a lattice, which move its kernels to missed modes.

In shapes, b counts rows, n lattice points, k selected points and d latent dimensions.
"""

import numpy as np
from keras import ops

from keras_pmd._arrays import Nest, Tensor, map_arrays, to_numpy
from keras_pmd._backends.compiled import iterate_padded_batches
from keras_pmd.distributions.likelihoods.pairwise import (
    PairwiseFactors,
    apply_pairwise_factors,
    compute_pairwise_factors,
)
from keras_pmd.inference.decoding import ParticleDecoder
from keras_pmd.inference.joint import Joint, get_max_values_per_call
from keras_pmd.inference.lattice import Lattice
from keras_pmd.vae.data.spec import DataSpec

# A chunk of points or of rows holds this multiple of `get_max_values_per_call()`. Larger chunks
# amortize the transfer of the other operand of the matrix product.
CHUNK_SIZE_FACTOR = 4
MAX_BATCH_ROWS = 256  # bounds the padding of a query with few rows


class LatticeSearch:
    """Scores the points of a fixed lattice against rows, by one matrix product.

    Args:
        joint: The model's density, which provides the prior and compiles the functions.
        decoding: The model's decoder and linear likelihood.
        spec: The model's data specification.
        point_count: n, the size of the lattice.
        allow_missing: Whether NaN marks a missing value.

    Attributes:
        selected_count: k, the number of kernels that move to the lattice.
    """

    def __init__(
        self,
        joint: Joint,
        decoding: ParticleDecoder,
        spec: DataSpec,
        point_count: int,
        allow_missing: bool,
    ) -> None:
        self._joint = joint
        self._decoding = decoding
        self._spec = spec
        self._allow_missing = allow_missing
        self.selected_count = joint.num_particles - joint.num_particles // 2
        lattice = Lattice("search_points", point_count, joint.prior)
        points, standard_points = lattice.compute_points(0.5 / point_count)
        # A learned prior's initial moments are not saved, so results must not depend on them.
        self._points = to_numpy(standard_points if joint.prior.weights else points)

    def select_points(self, rows: Nest) -> Tensor:
        """Return the best points for a batch of tensors, `(b, k, d)`, in a single graph."""
        points = ops.convert_to_tensor(self._points)
        _, indices = self._rank_points(rows, *self._decode_points(points))
        return ops.take(points, indices, axis=0)

    def search_rows(self, rows: Nest) -> np.ndarray:
        """Return the best points for any number of NumPy rows, `(b, k, d)`.

        Each chunk of points is decoded once, and then scored against all rows.
        """
        joint = self._joint
        max_values = CHUNK_SIZE_FACTOR * get_max_values_per_call()
        point_count = len(self._points)
        chunk_size = max(max_values // joint.estimate_work_per_point(), self.selected_count)
        chunk_size = min(chunk_size, point_count)
        batch_size = int(np.clip(max_values // joint.count_values_per_point(), 1, MAX_BATCH_ROWS))
        decode_points = joint.get_compiled(self._decode_points)
        rank_points = joint.get_compiled(self._rank_points)
        best = None
        for chunk, is_valid in iterate_padded_batches(np.arange(point_count), chunk_size):
            # Scores are relative to the first point, so every chunk starts with the same one.
            chunk = np.append(0, chunk)
            factors, log_prior = decode_points([self._points[chunk]])
            log_prior = np.where(np.append(False, is_valid), log_prior, -np.inf)
            shared = map_arrays(ops.convert_to_tensor, [factors, log_prior])
            scores, indices = rank_points.map_batches([rows], *shared, batch_size=batch_size)
            candidates = (scores, chunk[indices])
            best = candidates if best is None else _merge_best(best, candidates)
        assert best is not None
        return self._points[best[1]]

    def _decode_points(self, points: Tensor) -> tuple[PairwiseFactors, Tensor]:
        """Return the likelihood's factors at `points`, `(n, d)`, and their log prior, `(n,)`."""
        parts = self._decoding.likelihood.split_parts(None, self._decoding.decode_rows(points))
        factors = compute_pairwise_factors(parts, self._allow_missing)
        return factors, self._joint.prior.log_prob(points)

    def _rank_points(
        self, rows: Nest, factors: PairwiseFactors, log_prior: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Return each row's k largest values of log p(x, z) + constant, and their indices."""
        parts = self._decoding.likelihood.split_parts(self._spec.get_target(rows), None)
        log_ratios = apply_pairwise_factors(parts, factors, self._allow_missing)
        scores, indices = ops.top_k(log_ratios + log_prior, self.selected_count)
        return scores, indices


def _merge_best(
    first: tuple[np.ndarray, np.ndarray], second: tuple[np.ndarray, np.ndarray]
) -> tuple[np.ndarray, np.ndarray]:
    """Merge two pairs of scores and indices, each `(b, k)`, into the k best of each row."""
    scores, indices = map(np.hstack, zip(first, second, strict=True))
    order = np.argsort(-scores, axis=1, kind="stable")[:, : first[0].shape[1]]
    return np.take_along_axis(scores, order, 1), np.take_along_axis(indices, order, 1)
