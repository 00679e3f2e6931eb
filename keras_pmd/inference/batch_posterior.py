"""The posterior of each row of a training batch, as an unnormalized density over z."""

from typing import NamedTuple

import keras
from keras import ops

from keras_pmd._arrays import Nest, Tensor
from keras_pmd._backends import backend
from keras_pmd.distributions.priors import Prior
from keras_pmd.inference.decoding import ParticleDecoder
from keras_pmd.inference.mcmc import ChainState, adapt_step_size, hmc_step
from keras_pmd.inference.objectives import LossBatch, Objective

MIN_KL_WEIGHT = 1e-3  # keeps the inverse temperature finite at β = 0
TARGET_ACCEPTANCE = 0.7
ADAPTATION_RATE = 0.05
STEP_SIZE_RANGE = (1e-6, 10.0)
# Trajectory lengths vary, because half an orbit would only reflect the encoder's error.
STEP_JITTER_RANGE = (0.2, 1.4)


class BatchPosterior(NamedTuple):
    """p(z) · p(x|z)^(1/β), which is the optimal q(z|x) under a KL weight β."""

    objective: Objective
    batch: LossBatch
    decoder: ParticleDecoder
    prior: Prior

    def score_output(self, output: Nest) -> Tensor:
        """Return log p(x|z), `(b, k)`, from the decoder's `(b, k, ...)` output."""
        part_log_probs = self.decoder.likelihood.compute_part_log_probs(
            self.batch.x, output, self.objective.allow_missing, self.batch.cell_weights
        )
        return sum(part_log_probs)

    def compute_log_likelihood(self, z: Tensor) -> tuple[Tensor, Nest]:
        """Return log p(x|z) at `(b, k, d)` points, and the decoder's output there."""
        output = self.decoder.decode_particles(z, self.batch.condition, training=True)
        return self.score_output(output), output

    def compute_log_density(self, log_likelihood: Tensor, z: Tensor) -> Tensor:
        """Return the tempered log posterior at z, up to a constant in each row."""
        temperature = ops.maximum(self.objective.kl_weight, MIN_KL_WEIGHT)
        return log_likelihood / temperature + self.prior.log_prob(z)

    def compute_log_density_and_gradient(self, z: Tensor) -> tuple[Tensor, Tensor]:
        """Return the log density, `(b, k)`, and its gradient in z, both as constants."""

        def evaluate_density(points: Tensor) -> Tensor:
            return self.compute_log_density(self.compute_log_likelihood(points)[0], points)

        with self.decoder.freeze_weights(*self.prior.variables):
            value, gradient = backend.value_and_gradient(evaluate_density, ops.stop_gradient(z))
        return ops.stop_gradient(value), ops.stop_gradient(gradient)


def move_particles(
    posterior: BatchPosterior,
    state: ChainState,
    scale: Tensor,
    step_size: keras.Variable,
    leapfrog_steps: int,
    seed: keras.random.SeedGenerator,
) -> Tensor:
    """Take one HMC step from `(b, k, d)` particles, and adapt `step_size` to its acceptance rate.

    `scale`, the width of each particle's kernel, is the diagonal preconditioner.
    """
    shape = ops.shape(state.position)
    dtype = step_size.dtype
    momentum = keras.random.normal(shape, dtype=dtype, seed=seed)
    log_uniform = ops.log(keras.random.uniform(shape[:2], dtype=dtype, seed=seed))
    jitter = keras.random.uniform((*shape[:2], 1), *STEP_JITTER_RANGE, dtype, seed)
    step_sizes = ops.convert_to_tensor(step_size) * ops.square(jitter * scale)
    state, acceptance = hmc_step(
        state,
        posterior.compute_log_density_and_gradient,
        step_sizes,
        momentum,
        log_uniform,
        leapfrog_steps,
    )
    adapted = adapt_step_size(
        step_size.value, ops.mean(acceptance), ADAPTATION_RATE, TARGET_ACCEPTANCE
    )
    step_size.assign(ops.stop_gradient(ops.clip(adapted, *STEP_SIZE_RANGE)))
    return state.position
