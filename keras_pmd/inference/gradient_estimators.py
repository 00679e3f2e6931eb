"""Estimators of the objective's gradient, which differ in the particles that they decode."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import keras
from keras import ops

from keras_pmd._arrays import Nest, Tensor
from keras_pmd.distributions.likelihoods import Likelihood
from keras_pmd.inference.batch_posterior import BatchPosterior, move_particles
from keras_pmd.inference.decoding import ParticleDecoder, add_particle_axis
from keras_pmd.inference.lattice import Lattice
from keras_pmd.inference.mcmc import ChainState
from keras_pmd.inference.objectives import (
    LossBatch,
    Objective,
    ParticleDraws,
    ScoredParticles,
    score_particles,
    select_particles,
)
from keras_pmd.inference.resampling import resample_systematic


class GradientEstimate(NamedTuple):
    """The result of a `GradientEstimator`.

    Attributes:
        loss: `(b,)`. Its value estimates the objective, and its gradient that of the objective.
        split_loss: Returns the reconstruction loss and the unweighted KL term, each `(b,)`.
        responsibilities: The weight of each kernel in each row, which broadcasts to `(b, m)`.
        scored: The rows from which α is updated.
        output: The decoder's differentiable output, `(b, k, ...)`.
        output_weights: The weights of those k outputs in the reconstruction.
    """

    loss: Tensor
    split_loss: Callable[[], tuple[Tensor, Tensor]]
    responsibilities: Tensor
    scored: ScoredParticles
    output: Nest
    output_weights: Tensor


class GradientEstimator(Protocol):
    """Decodes some particles of a batch, and returns a differentiable loss."""

    def estimate_loss(
        self, objective: Objective, batch: LossBatch, draws: ParticleDraws
    ) -> GradientEstimate: ...


@dataclass
class DecodedOutputEstimator:
    """The exact gradient, from an `output` that the caller decoded at every particle."""

    likelihood: Likelihood
    output: Nest

    def estimate_loss(
        self, objective: Objective, batch: LossBatch, draws: ParticleDraws
    ) -> GradientEstimate:
        output = add_particle_axis(batch.x, self.output, draws.z.shape[1])
        return _to_exact_estimate(score_particles(objective, batch, draws, self.likelihood, output))


@dataclass
class AllParticlesEstimator:
    """The exact gradient, by backpropagation through every particle."""

    decoder: ParticleDecoder
    training: bool

    def estimate_loss(
        self, objective: Objective, batch: LossBatch, draws: ParticleDraws
    ) -> GradientEstimate:
        output = self.decoder.decode_particles(draws.z, batch.condition, self.training)
        scored = score_particles(objective, batch, draws, self.decoder.likelihood, output)
        return _to_exact_estimate(scored)


@dataclass
class ResampledEstimator:
    """An unbiased gradient: scores every particle, and differentiates `count` resampled ones."""

    decoder: ParticleDecoder
    count: int
    seed: keras.random.SeedGenerator

    def estimate_loss(
        self, objective: Objective, batch: LossBatch, draws: ParticleDraws
    ) -> GradientEstimate:
        scored = score_without_gradient(objective, batch, draws, self.decoder)
        selection = sample_selection(scored.responsibilities, self.count, self.seed)
        log_q = draws.compute_log_q(selection, differentiate_kernels=not objective.path_gradient)
        divergence = draws.compute_divergence(objective.name, log_q, selection)
        posterior = BatchPosterior(objective, batch, self.decoder, draws.prior)
        z = select_particles(draws.z, selection)
        return _to_surrogate_estimate(posterior, scored, z, divergence)


@dataclass
class RefinedEstimator:
    """Trains the decoder and the prior at posterior draws that improve on the encoder's.

    The encoder is trained at its resampled particles, as by `ResampledEstimator`. For the rest of
    the model, each is replaced by a draw from any `lattice`, and then moved by an HMC step if
    `leapfrog_steps` is positive.
    """

    decoder: ParticleDecoder
    count: int
    seed: keras.random.SeedGenerator
    lattice: Lattice | None
    leapfrog_steps: int
    step_size: keras.Variable

    def estimate_loss(
        self, objective: Objective, batch: LossBatch, draws: ParticleDraws
    ) -> GradientEstimate:
        scored = score_without_gradient(objective, batch, draws, self.decoder)
        selection = sample_selection(scored.responsibilities, self.count, self.seed)
        log_q = draws.compute_log_q(selection, differentiate_kernels=not objective.path_gradient)
        posterior = BatchPosterior(objective, batch, self.decoder, draws.prior)
        z = select_particles(draws.z, selection)
        state = ChainState(ops.stop_gradient(z), *posterior.compute_log_density_and_gradient(z))
        # Linear in z, so that the encoder gets its gradient with no further decoder pass.
        encoder_loss = log_q - ops.sum(state.gradient * z, axis=2)
        scale = ops.stop_gradient(select_particles(draws.scale, selection))
        refined_z = ops.stop_gradient(self._refine_particles(posterior, state, scale))
        divergence = encoder_loss - draws.prior.log_prob(refined_z)
        return _to_surrogate_estimate(posterior, scored, refined_z, divergence)

    def _refine_particles(
        self, posterior: BatchPosterior, state: ChainState, scale: Tensor
    ) -> Tensor:
        if self.lattice is not None:
            z = self.lattice.sample_posterior(posterior, self.count, self.seed)
            if not self.leapfrog_steps:
                return z
            state = ChainState(z, *posterior.compute_log_density_and_gradient(z))
        return move_particles(
            posterior, state, scale, self.step_size, self.leapfrog_steps, self.seed
        )


def score_without_gradient(
    objective: Objective, batch: LossBatch, draws: ParticleDraws, decoder: ParticleDecoder
) -> ScoredParticles:
    """Decode and score every particle in a forward pass that keeps no activations."""
    output = decoder.decode_without_gradient(draws.z, batch.condition)
    return score_particles(objective, batch, draws, decoder.likelihood, output)


def sample_selection(weights: Tensor, count: int, seed: keras.random.SeedGenerator) -> Tensor:
    """Resample `count` particles of each row by `(b, m)` weights; one-hot, `(b, count, m)`."""
    dtype = keras.backend.standardize_dtype(weights.dtype)
    uniform = keras.random.uniform(ops.shape(weights)[:1], dtype=dtype, seed=seed)
    indices = resample_systematic(weights, count, uniform[:, None])
    return ops.one_hot(indices, weights.shape[1], dtype=dtype)


def replace_gradient(value: Tensor, surrogate: Tensor) -> Tensor:
    """Return a tensor that equals `value` and has the gradient of `surrogate`."""
    return ops.stop_gradient(value) + (surrogate - ops.stop_gradient(surrogate))


def _to_exact_estimate(scored: ScoredParticles) -> GradientEstimate:
    weights = scored.responsibilities
    return GradientEstimate(scored.loss, scored.split_loss, weights, scored, scored.output, weights)


def _to_surrogate_estimate(
    posterior: BatchPosterior, scored: ScoredParticles, z: Tensor, divergence: Tensor
) -> GradientEstimate:
    """Combine the value of `scored` with the gradient at `(b, k, d)` equally weighted points."""
    log_likelihood, output = posterior.compute_log_likelihood(z)
    surrogate = -ops.mean(log_likelihood - posterior.objective.kl_weight * divergence, axis=1)
    count = z.shape[1]
    return GradientEstimate(
        loss=replace_gradient(scored.loss, surrogate),
        split_loss=scored.split_loss,
        responsibilities=scored.responsibilities,
        scored=scored,
        output=output,
        output_weights=ops.full((1, count), 1 / count, scored.likelihood.dtype),
    )
