"""The default gradient estimators, which decode about one particle for each row.

The loss of a row is −log p(x|z) + β · (log q(z|x) − log p(z)) at its one particle z, where q is
the distribution that z was drawn from. All m particles are decoded for only the first few rows,
from which the callback updates α.
"""

from dataclasses import dataclass

import keras
from keras import ops

from keras_pmd._arrays import Tensor, map_arrays, take_rows
from keras_pmd.distributions.mixture import Mixture
from keras_pmd.inference.batch_posterior import BatchPosterior
from keras_pmd.inference.decoding import ParticleDecoder
from keras_pmd.inference.gradient_estimators import (
    GradientEstimate,
    replace_gradient,
    sample_selection,
    score_without_gradient,
)
from keras_pmd.inference.lattice_cache import LatticeCache
from keras_pmd.inference.objectives import (
    LossBatch,
    Objective,
    ParticleDraws,
    ScoredParticles,
    score_particles,
    select_particles,
)
from keras_pmd.inference.particle_schedule import ParticleSchedule

# Added to one random kernel's log weight at a lattice point. Kernels that start out identical, as
# after `from_vae`, would otherwise get identical gradients and never separate.
LOG_ALPHA_JITTER = 1.0


@dataclass
class SampledKernelEstimator:
    """Decodes the particle of one kernel drawn from α, an unbiased estimate of the mixture's ELBO.

    Once a `schedule` has switched, the particle is resampled by its importance weight instead, as
    in `ResampledEstimator`.
    """

    decoder: ParticleDecoder
    scored_row_count: int
    seed: keras.random.SeedGenerator
    schedule: ParticleSchedule | None

    def estimate_loss(
        self, objective: Objective, batch: LossBatch, draws: ParticleDraws
    ) -> GradientEstimate:
        first_batch, first_draws = _take_first_rows(batch, draws, self.scored_row_count)
        output = self.decoder.decode_for_scoring(first_draws.z, first_batch.condition)
        scored = score_particles(
            objective, first_batch, first_draws, self.decoder.likelihood, output
        )
        weights = self._compute_selection_weights(objective, batch, draws)
        selection = sample_selection(weights, 1, self.seed)
        z = select_particles(draws.z, selection)
        log_q = draws.compute_log_q(selection, differentiate_kernels=not objective.path_gradient)
        posterior = BatchPosterior(objective, batch, self.decoder, draws.prior)
        # Selecting a particle by weights r instead of α multiplies its density by r / α.
        log_ratio = ops.log(select_particles(weights / ops.exp(draws.log_alpha), selection))
        estimate = _to_estimate(posterior, scored, weights, z, log_q + log_ratio)
        if self.schedule is not None:
            self.schedule.record_losses(ops.mean(sum(estimate.split_loss())), _compute_gap(scored))
        # In the objective, β does not multiply that ratio.
        return estimate._replace(loss=estimate.loss + (1 - objective.kl_weight) * log_ratio[:, 0])

    def _compute_selection_weights(
        self, objective: Objective, batch: LossBatch, draws: ParticleDraws
    ) -> Tensor:
        alpha = _broadcast_alpha(draws)
        if self.schedule is None:
            return alpha

        def compute_responsibilities() -> Tensor:
            constants = draws.map_particles(ops.stop_gradient)
            return score_without_gradient(
                objective, batch, constants, self.decoder
            ).responsibilities

        has_switched = self.schedule.has_switched()
        return ops.stop_gradient(ops.cond(has_switched, compute_responsibilities, lambda: alpha))


@dataclass
class LatticeEstimator:
    """Draws each row's particle from the cached lattice, or else from the encoder's mixture.

    At a lattice point the decoder and the prior take a lagged EM step, and the encoder maximizes
    log q(z|x). Mirror descent learns the lattice's weight by comparing the posterior density at
    its points with that at the encoder's modes. If the lattice is too coarse, the encoder takes
    over.
    """

    decoder: ParticleDecoder
    scored_row_count: int
    seed: keras.random.SeedGenerator
    cache: LatticeCache
    step: keras.Variable

    def estimate_loss(
        self, objective: Objective, batch: LossBatch, draws: ParticleDraws
    ) -> GradientEstimate:
        posterior = BatchPosterior(objective, batch, self.decoder, draws.prior)
        row_count = ops.shape(draws.z)[0]
        lattice = self.cache.sample_posterior(posterior, row_count, self.step.value, self.seed)
        is_lattice = self.cache.is_active()
        weights = _broadcast_alpha(draws)
        selection = sample_selection(weights, 1, self.seed)
        z = ops.where(is_lattice, lattice.z, select_particles(draws.z, selection))

        # At a lattice point, the encoder learns through the parameters of its kernels.
        def mask_gradient(values: Tensor) -> Tensor:
            if not objective.path_gradient:
                return values
            return ops.where(is_lattice, values, ops.stop_gradient(values))

        mean = mask_gradient(draws.mean)
        scale = mask_gradient(draws.scale)
        log_alpha = draws.log_alpha + ops.where(is_lattice, LOG_ALPHA_JITTER * selection[:, 0], 0)
        log_q = Mixture(log_alpha, mean, scale, draws.kernel).log_prob(z)
        encoder_loss = ops.where(is_lattice, -log_q, 0)[:, 0]
        scored = self._compare_proposals(posterior, draws, lattice.z)
        log_proposal = ops.where(is_lattice, lattice.log_q, log_q)
        estimate = _to_estimate(posterior, scored, weights, z, log_proposal)
        return estimate._replace(loss=replace_gradient(estimate.loss, estimate.loss + encoder_loss))

    def _compare_proposals(
        self, posterior: BatchPosterior, draws: ParticleDraws, lattice_z: Tensor
    ) -> ScoredParticles:
        """Score the first rows' particles, and update the lattice's weight on those rows.

        The encoder competes with its mode. Its draws could never win, because kernels that are
        fitted to lattice points are as wide as the lattice's spacing.
        """
        objective = posterior.objective
        batch, draws = _take_first_rows(posterior.batch, draws, self.scored_row_count)
        rivals = ops.concatenate([lattice_z[: self.scored_row_count], _find_mode(draws)], axis=1)
        output = self.decoder.decode_for_scoring(ops.concatenate([rivals, draws.z], axis=1), None)
        rival_output = map_arrays(lambda array: array[:, :2], output)
        log_likelihood = posterior._replace(batch=batch).score_output(rival_output)
        log_density = posterior.compute_log_density(log_likelihood, rivals)
        # A Gaussian posterior's mode exceeds an exact draw by d / 2 nats on average.
        self.cache.update_weight(log_density[:, 0] - log_density[:, 1] + draws.z.shape[2] / 2)
        kernel_output = map_arrays(lambda array: array[:, 2:], output)
        return score_particles(objective, batch, draws, self.decoder.likelihood, kernel_output)


def _take_first_rows(
    batch: LossBatch, draws: ParticleDraws, row_count: int
) -> tuple[LossBatch, ParticleDraws]:
    rows = slice(row_count)
    first_batch = LossBatch(*(take_rows(field, rows) for field in batch))
    return first_batch, draws.map_particles(lambda array: ops.stop_gradient(array[rows]))


def _broadcast_alpha(draws: ParticleDraws) -> Tensor:
    """Return α for each row, `(b, m)`."""
    return ops.exp(draws.log_alpha) + ops.zeros_like(draws.z[..., 0])


def _find_mode(draws: ParticleDraws) -> Tensor:
    """Return the mean of the kernel with the highest weighted peak in each row, `(b, 1, d)`."""
    log_peaks = draws.log_alpha - ops.sum(ops.log(draws.scale), axis=2)
    return ops.take_along_axis(draws.mean, ops.argmax(log_peaks, axis=1)[:, None, None], axis=1)


def _compute_gap(scored: ScoredParticles) -> Tensor:
    """Return by how many nats the objective is tighter than the ELBO, averaged over the rows."""
    elbo = ops.sum(ops.exp(scored.draws.log_alpha) * scored.log_weights, axis=1)
    return ops.mean(-scored.loss - elbo)


def _to_estimate(
    posterior: BatchPosterior, scored: ScoredParticles, weights: Tensor, z: Tensor, log_q: Tensor
) -> GradientEstimate:
    """Decode the `(b, 1, d)` particles z, which were drawn with the log density `log_q`."""
    log_likelihood, output = posterior.compute_log_likelihood(z)
    reconstruction_loss = -log_likelihood[:, 0]
    kl_loss = (log_q - posterior.prior.log_prob(z))[:, 0]
    return GradientEstimate(
        loss=reconstruction_loss + posterior.objective.kl_weight * kl_loss,
        split_loss=lambda: (reconstruction_loss, kl_loss),
        responsibilities=weights,
        scored=scored,
        output=output,
        output_weights=ops.ones((1, 1), scored.likelihood.dtype),
    )
