"""Chooses the gradient estimator of a training step."""

from typing import NamedTuple

import keras

from keras_pmd.inference.decoding import ParticleDecoder
from keras_pmd.inference.gradient_estimators import (
    AllParticlesEstimator,
    GradientEstimator,
    RefinedEstimator,
    ResampledEstimator,
)
from keras_pmd.inference.lattice import Lattice
from keras_pmd.inference.lattice_cache import LatticeCache
from keras_pmd.inference.loss_options import LossOptions
from keras_pmd.inference.objectives import LossBatch, ParticleDraws
from keras_pmd.inference.particle_schedule import ParticleSchedule
from keras_pmd.inference.single_particle import LatticeEstimator, SampledKernelEstimator


class EstimatorState(NamedTuple):
    """The state that `PMDLoss` keeps for its estimators. A part that the options omit is `None`."""

    seed: keras.random.SeedGenerator
    step: keras.Variable
    scored_row_count: int
    lattice_cache: LatticeCache | None
    particle_schedule: ParticleSchedule | None
    lattice: Lattice | None
    move_step_size: keras.Variable | None


def select_training_estimator(
    options: LossOptions,
    state: EstimatorState,
    decoder: ParticleDecoder,
    batch: LossBatch,
    draws: ParticleDraws,
) -> GradientEstimator:
    """Return the cheapest estimator that the options, the decoder and the batch allow."""
    particle_count = draws.z.shape[1]
    if options.allows_single_particle(particle_count) and not draws.is_point:
        return _select_single_particle_estimator(state, decoder, batch)
    backward_count = options.backward_particles or particle_count
    if options.prior_particles or options.move_steps:
        return RefinedEstimator(
            decoder,
            backward_count,
            state.seed,
            state.lattice,
            options.move_steps,
            state.move_step_size,
        )
    # A second pass of a random decoder would not reproduce the outputs that were scored.
    if backward_count < particle_count and not decoder.is_random:
        return ResampledEstimator(decoder, backward_count, state.seed)
    return AllParticlesEstimator(decoder, training=True)


def _select_single_particle_estimator(
    state: EstimatorState, decoder: ParticleDecoder, batch: LossBatch
) -> GradientEstimator:
    if decoder.is_random:
        return SampledKernelEstimator(decoder, state.scored_row_count, state.seed, schedule=None)
    cache = state.lattice_cache
    can_share_points = batch.condition is None and batch.cell_weights is None
    # A categorical likelihood is known to be linear only once it has seen the decoder's output.
    if cache is not None and can_share_points and decoder.likelihood.is_linear(cache.allow_missing):
        return LatticeEstimator(decoder, state.scored_row_count, state.seed, cache, state.step)
    return SampledKernelEstimator(
        decoder, state.scored_row_count, state.seed, state.particle_schedule
    )


def check_refinement_support(
    options: LossOptions, decoder: ParticleDecoder | None, batch: LossBatch, draws: ParticleDraws
) -> None:
    """Raise if `prior_particles` or `move_steps` is set for a model that cannot use it."""
    name = "prior_particles" if options.prior_particles else "move_steps"
    value = getattr(options, name)
    if not value:
        return
    if decoder is None or decoder.is_random:
        requirement = "the decoder itself, with no Dropout or other random layer"
    elif draws.is_point:
        requirement = "kernels with a density, not point particles"
    elif options.objective == "thesis":
        requirement = 'the objective "pmd" or "elbo"'
    elif options.prior_particles and batch.condition is not None:
        requirement = "a decoder with no condition; `move_steps` supports one"
    else:
        return
    raise ValueError(f"`{name}` needs {requirement}. Received: {name}={value}. Set it to 0.")
