"""A lattice of prior particles that is decoded every few steps, and weighted for every row."""

import math
from collections.abc import MutableMapping
from typing import NamedTuple

import keras
from keras import ops

from keras_pmd._arrays import Tensor, get_density_dtype
from keras_pmd._backends import backend
from keras_pmd._networks.state import add_state_weight, load_optional_value
from keras_pmd.distributions.likelihoods import Likelihood
from keras_pmd.distributions.likelihoods.pairwise import (
    PairwiseFactors,
    apply_pairwise_factors,
    compute_pairwise_factors,
)
from keras_pmd.distributions.likelihoods.scaled import ScaleFamily
from keras_pmd.distributions.priors import (
    GaussianMixture,
    LearnedMixture,
    LocationScale,
    Normal,
    Prior,
)
from keras_pmd.inference.batch_posterior import BatchPosterior
from keras_pmd.inference.decoding import POINTS_PER_CHUNK
from keras_pmd.inference.lattice import MIN_LOG_WEIGHT, Lattice
from keras_pmd.inference.resampling import resample_systematic

LATTICE_SIZES = {1: 256, 2: 1024}  # by latent dimension
MIN_LATTICE_SIZE = 128  # a smaller lattice would rarely beat the encoder
# The moments of other priors come from sampling, which is impossible while a step is traced.
SUPPORTED_PRIORS = (LocationScale, GaussianMixture, LearnedMixture)
LEARNED_PRIOR_SCALE = 1.5  # of the fixed lattice under a learned prior, which starts at about 1.2
# In a narrower row, a learned noise scale grows until it hides the lattice's spacing, and the
# encoder then has too small a lead to take over.
MIN_ROW_SIZE_TO_LEARN_NOISE = 64
MAX_CACHE_VALUES = 2**24  # of the decoded lattice, in a refresh
# A decoder's outputs over two latent dimensions lie close to a subspace, so the cache holds this
# many principal components of them. Scoring a row then costs less than decoding it.
RANK = 64
PROBE_NOISE = 1e-3  # the weight of new directions in the subspace iteration
BLOCK_SIZE = POINTS_PER_CHUNK  # points in a block of the two-level draw
MIN_RELATIVE_LOG_WEIGHT = -60  # a lower weight would be subnormal, which is slow
# Training rows between refreshes, for each point. A wide decoder dominates the cost of a step.
ROWS_PER_POINT = 2
WIDE_DECODER_ROWS_PER_POINT = 4
MAX_RELATIVE_AGE = 0.25  # of the steps so far, since the decoder changes fastest at the start
# The log odds of the lattice against the encoder start at this maximum. Once they are negative,
# the encoder takes over permanently. Mixing the two within a batch would let the rare rows of the
# encoder, whose gradients are far larger, dominate Adam's second moment.
MAX_LOG_ODDS = 8.0
MIRROR_STEP_SIZE = 0.03
MAX_ADVANTAGE = 10.0  # nats; limits the influence of one row on the log odds


class LatticeDraws(NamedTuple):
    """One lattice point for each row.

    Attributes:
        z: `(b, 1, d)`.
        log_q: The log density with which it was proposed, `(b, 1)`.
    """

    z: Tensor
    log_q: Tensor


def supports_lattice(
    likelihood: Likelihood, prior: Prior, row_size: int, allow_missing: bool
) -> bool:
    """Return whether a model with these distributions can train on the cached lattice."""
    learns_noise = any(
        isinstance(family, ScaleFamily) and family.trainable_weights
        for family in likelihood.get_families()
    )
    if learns_noise and row_size < MIN_ROW_SIZE_TO_LEARN_NOISE:
        return False
    return likelihood.is_linear(allow_missing) and isinstance(prior, SUPPORTED_PRIORS)


def choose_lattice_size(latent_dim: int, row_size: int, allow_missing: bool) -> int:
    """Return the size of the largest lattice that the cache may hold, or 0 if none is useful."""
    values_per_point = 2 * row_size if allow_missing else row_size
    size = min(LATTICE_SIZES.get(latent_dim, 0), MAX_CACHE_VALUES // values_per_point)
    return size - size % BLOCK_SIZE if size >= MIN_LATTICE_SIZE else 0


class LatticeCache(keras.layers.Layer):
    """The decoded lattice, and its weight as a proposal beside the encoder's mixture.

    Only the weight is saved. The decoded points are computed again in the first step after loading.

    Args:
        prior: One of `SUPPORTED_PRIORS`, in one or two dimensions.
        size: The number of points, from `choose_lattice_size`.
        row_size: The number of values in a row of x.
        allow_missing: Whether rows may have missing values.
    """

    def __init__(self, prior: Prior, size: int, row_size: int, allow_missing: bool) -> None:
        super().__init__(dtype=get_density_dtype(), name="lattice_cache")
        proposal = Normal(prior.dim, scale=LEARNED_PRIOR_SCALE) if prior.weights else prior
        self.lattice = Lattice("size", size, proposal)
        self.size = size
        self.allow_missing = allow_missing
        self.log_odds = add_state_weight(self, "log_odds", (), MAX_LOG_ODDS)
        self.steps_until_refresh = add_state_weight(self, "steps_until_refresh", ())
        self.standard_points = add_state_weight(self, "points", (size, len(self.lattice.loc)))
        self.center = add_state_weight(self, "center", (1, row_size))
        is_compressed = row_size > 2 * RANK
        rank = RANK if is_compressed else row_size
        self.coefficients = add_state_weight(self, "coefficients", (size, rank))
        self.basis = add_state_weight(self, "basis", (rank, row_size)) if is_compressed else None
        self.offsets = add_state_weight(self, "offsets", (size, row_size if allow_missing else 1))
        self.built = True

    def invalidate_points(self) -> None:
        """Make the next training step decode the lattice."""
        self.steps_until_refresh.assign(0.0)

    def is_active(self) -> Tensor:
        """Return whether the lattice is still the heavier proposal, a boolean scalar."""
        return ops.convert_to_tensor(self.log_odds) > 0

    def update_weight(self, advantages: Tensor) -> None:
        """Take a mirror step along `advantages`, the lattice's lead in nats in each row."""
        advantages = ops.where(ops.isnan(advantages), 0.0, ops.stop_gradient(advantages))
        step = MIRROR_STEP_SIZE * ops.mean(ops.clip(advantages, -MAX_ADVANTAGE, MAX_ADVANTAGE))
        log_odds = ops.convert_to_tensor(self.log_odds)
        updated = ops.minimum(log_odds + step, MAX_LOG_ODDS)
        self.log_odds.assign(ops.where(self.is_active(), updated, log_odds))

    def sample_posterior(
        self,
        posterior: BatchPosterior,
        row_count: Tensor,
        step: Tensor,
        seed: keras.random.SeedGenerator,
    ) -> LatticeDraws:
        """Draw one point for each row by its importance weight, after any refresh that is due."""
        latent_dim = len(self.lattice.loc)
        # A branch cannot advance the seed, so the shift and the rows' noise are drawn here.
        uniform = keras.random.uniform((row_count + 1, 2), dtype=self.dtype, seed=seed)
        is_active = self.is_active()
        shift = uniform[0, :latent_dim]
        standard_points, factors, basis = self._refresh_points(
            posterior, is_active, shift, row_count, step
        )

        def draw_points() -> tuple[Tensor, Tensor]:
            points = self.lattice.to_latent_points(standard_points)
            parts = posterior.decoder.likelihood.split_parts(posterior.batch.x, None)
            log_likelihood = apply_pairwise_factors(parts, factors, self.allow_missing, basis)
            log_proposal = self.lattice.compute_log_proposal(standard_points)
            log_weights = posterior.compute_log_density(log_likelihood, points) - log_proposal
            indices, log_prob = _sample_categorical(ops.stop_gradient(log_weights), uniform[1:])
            log_q = log_prob + math.log(self.size) + ops.take(log_proposal, indices)
            return ops.take(points, indices, axis=0), log_q

        def make_placeholders() -> tuple[Tensor, Tensor]:
            zeros = ops.zeros_like(uniform[1:, :1])
            return zeros[..., None] + self.lattice.loc, zeros

        z, log_q = ops.cond(is_active, draw_points, make_placeholders)
        return LatticeDraws(ops.stop_gradient(z), ops.stop_gradient(log_q))

    def _refresh_points(
        self,
        posterior: BatchPosterior,
        is_active: Tensor,
        shift: Tensor,
        row_count: Tensor,
        step: Tensor,
    ) -> tuple[Tensor, PairwiseFactors, Tensor | None]:
        """Return the standardized points, their factors and basis, decoded again if too old."""
        variables = [self.standard_points, self.center, self.coefficients, self.offsets]
        if self.basis is not None:
            variables.append(self.basis)
        cached = [ops.convert_to_tensor(variable) for variable in variables]

        def decode_points() -> list[Tensor]:
            points, standard_points = self.lattice.compute_points(shift)
            output = posterior.decoder.decode_shared_points(points)
            parts = posterior.decoder.likelihood.split_parts(None, output)
            factors = compute_pairwise_factors(parts, self.allow_missing)
            center, coefficients, offsets = map(ops.stop_gradient, factors)
            if self.basis is None:
                return [standard_points, center, coefficients, offsets]
            coordinates, basis = _factorize_matrix(coefficients, previous_basis=cached[-1])
            return [standard_points, center, coordinates, offsets, basis]

        countdown = ops.convert_to_tensor(self.steps_until_refresh)
        is_due = ops.logical_and(is_active, countdown <= 0)
        values = [ops.stop_gradient(a) for a in ops.cond(is_due, decode_points, lambda: cached)]
        for variable, value in zip(variables, values, strict=True):
            variable.assign(value)
        rows_per_point = (
            WIDE_DECODER_ROWS_PER_POINT if posterior.decoder.is_wide else ROWS_PER_POINT
        )
        interval = ops.minimum(
            rows_per_point * self.size / ops.cast(row_count, self.dtype),
            MAX_RELATIVE_AGE * ops.cast(step, self.dtype),
        )
        self.steps_until_refresh.assign(ops.where(is_due, interval, countdown) - 1)
        basis = None if self.basis is None else values[-1]
        return values[0], PairwiseFactors(*values[1:4]), basis

    def save_own_variables(self, store: MutableMapping[str, Tensor]) -> None:
        store["log_odds"] = self.log_odds

    def load_own_variables(self, store: MutableMapping[str, Tensor]) -> None:
        load_optional_value(self.log_odds, store, "log_odds", MAX_LOG_ODDS)
        self.invalidate_points()


def _factorize_matrix(matrix: Tensor, previous_basis: Tensor) -> tuple[Tensor, Tensor]:
    """Approximate an `(n, D)` matrix by `(n, RANK)` coordinates times a `(RANK, D)` basis.

    This is one step of subspace iteration. It starts from the last refresh's basis and from some
    rows of the matrix, which serve alone when that basis is zero or not finite.
    """
    previous_basis = ops.where(ops.isfinite(previous_basis), previous_basis, 0.0)
    probe = previous_basis + PROBE_NOISE * matrix[1 :: matrix.shape[0] // RANK][:RANK]
    coordinates, _ = ops.qr(backend.matmul_full_precision(matrix, ops.transpose(probe)))
    return coordinates, backend.matmul_full_precision(ops.transpose(coordinates), matrix)


def _sample_categorical(log_weights: Tensor, uniform: Tensor) -> tuple[Tensor, Tensor]:
    """Draw an index from each row of `(b, n)` log weights, with `(b, 2)` uniform noise.

    Drawing a block and then a point in it avoids a cumulative sum over all n weights.

    Returns:
        The indices and their log probabilities, each `(b, 1)`.
    """
    log_weights = ops.where(log_weights > MIN_LOG_WEIGHT, log_weights, MIN_LOG_WEIGHT)
    log_weights = log_weights - ops.max(log_weights, axis=1, keepdims=True)
    weights = ops.exp(ops.maximum(log_weights, MIN_RELATIVE_LOG_WEIGHT))
    blocks = ops.reshape(weights, (-1, weights.shape[1] // BLOCK_SIZE, BLOCK_SIZE))
    block_weights = ops.sum(blocks, axis=2)
    block_index = resample_systematic(block_weights, 1, uniform[:, :1])
    block = ops.take_along_axis(blocks, block_index[..., None], axis=1)[:, 0]
    point_index = resample_systematic(block, 1, uniform[:, 1:])
    weight = ops.take_along_axis(block, point_index, axis=1)
    log_prob = ops.log(weight / ops.sum(block_weights, axis=1, keepdims=True))
    return block_index * BLOCK_SIZE + point_index, log_prob
