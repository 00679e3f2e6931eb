"""Prior particles on a lattice, which all rows share."""

import keras
import numpy as np
from keras import ops

from keras_pmd._arrays import LOG_2PI, Tensor, map_arrays
from keras_pmd.distributions.priors import Prior
from keras_pmd.inference.batch_posterior import BatchPosterior
from keras_pmd.inference.resampling import resample_systematic

MAX_LATTICE_DIM = 2
GOLDEN_RATIO_CONJUGATE = (5**0.5 - 1) / 2
QUANTILE_MARGIN = 1e-6  # keeps the normal quantile function finite in float32
MIN_LOG_WEIGHT = -1e30  # replaces NaN and -inf, so that the softmax is defined


class Lattice:
    """`size` prior particles, which are decoded once for all rows and weighted for each.

    They are a randomly shifted golden-ratio lattice, as in Martinez and Williams, "Quasi Monte
    Carlo methods enable extremely low-dimensional deep generative models", mapped through the
    quantile function of a normal with the prior's moments. Importance weights correct for the
    difference between that normal and the prior.

    Args:
        argument_name: The user's argument that gave `size`, for error messages.
        size: The number of points.
        prior: A prior in at most `MAX_LATTICE_DIM` dimensions.
    """

    def __init__(self, argument_name: str, size: int, prior: Prior) -> None:
        loc, scale = prior.get_moments()
        self.loc = np.array(loc, prior.dtype)
        self.scale = np.array(scale, prior.dtype)
        latent_dim = len(loc)
        if latent_dim > MAX_LATTICE_DIM:
            raise ValueError(
                f"`{argument_name}` needs at most {MAX_LATTICE_DIM} latent dimensions. Received: "
                f"latent_dim={latent_dim}. Use `move_steps`, and set `{argument_name}` to 0."
            )
        generating_vector = [1 / size, GOLDEN_RATIO_CONJUGATE][:latent_dim]
        self.unit_points = (np.arange(size)[:, None] * generating_vector % 1).astype(prior.dtype)

    def compute_points(self, shift: Tensor) -> tuple[Tensor, Tensor]:
        """Return the points shifted on the unit torus, and their standard scores; `(size, d)`."""
        centered = 2 * ops.mod(ops.add(self.unit_points, shift), 1) - 1
        standard = 2**0.5 * ops.erfinv(ops.clip(centered, QUANTILE_MARGIN - 1, 1 - QUANTILE_MARGIN))
        return self.to_latent_points(standard), standard

    def to_latent_points(self, standard: Tensor) -> Tensor:
        """Map `(n, d)` standard scores to latent points."""
        return ops.add(self.loc, ops.multiply(self.scale, standard))

    def compute_log_proposal(self, standard: Tensor) -> Tensor:
        """Return the log density of the normal that the points follow, `(n,)`."""
        log_normalizer = float(np.sum(np.log(self.scale) + LOG_2PI / 2))
        return -0.5 * ops.sum(ops.square(standard), axis=1) - log_normalizer

    def sample_posterior(
        self, posterior: BatchPosterior, count: int, seed: keras.random.SeedGenerator
    ) -> Tensor:
        """Resample `count` points for each row by their importance weights, `(b, count, d)`."""
        decoder = posterior.decoder
        dtype = self.unit_points.dtype.name
        shift = keras.random.uniform(self.loc.shape, dtype=dtype, seed=seed)
        points, standard = self.compute_points(shift)
        with decoder.freeze_weights():
            output = decoder.decode_rows(points, training=True)
            if posterior.batch.cell_weights is None:
                log_likelihood = decoder.likelihood.compute_pairwise_log_prob(
                    posterior.batch.x, output, posterior.objective.allow_missing, True
                )
            else:
                log_likelihood = posterior.score_output(map_arrays(lambda a: a[None], output))
        log_proposal = self.compute_log_proposal(standard)
        log_weights = posterior.compute_log_density(log_likelihood, points) - log_proposal
        log_weights = ops.where(log_weights > MIN_LOG_WEIGHT, log_weights, MIN_LOG_WEIGHT)
        weights = ops.softmax(ops.stop_gradient(log_weights), axis=1)
        uniform = keras.random.uniform((ops.shape(weights)[0], 1), dtype=dtype, seed=seed)
        return ops.take(points, resample_systematic(weights, count, uniform), axis=0)
