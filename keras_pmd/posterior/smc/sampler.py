"""Runs tempered SMC from the base distribution to the posterior."""

from collections.abc import Callable

import numpy as np

from keras_pmd.posterior.draws import GroupedDraws
from keras_pmd.posterior.proposal.adaptive import AdaptiveProposal, PosteriorSample
from keras_pmd.posterior.proposal.mixture import StudentTMixture
from keras_pmd.posterior.smc.tempering import (
    TemperedSMCState,
    TemperingPath,
    initialize_particles,
    make_collapse_error,
    take_tempering_step,
)

MAX_TEMPERING_STEPS = 500
_MAX_COPIES_PER_PARTICLE = 10  # on average; more duplicates mean that the moves do not mix
_PCN_WARMUP_PER_GENERATION = 2  # pCN reaches the tails more slowly than HMC


def run_tempered_smc(
    path: TemperingPath,
    mixture: StudentTMixture,
    num_particles: int,
    rng: np.random.Generator,
    *,
    num_generations: int = 0,
    on_step: Callable[[float], None],
) -> PosteriorSample:
    """Temper the particles along `path` until β = 1.

    Args:
        path: The base, the target, and the settings of the moves.
        mixture: A rough approximation of the base.
        num_particles: The number of particles, which is rounded up to fill the groups.
        rng: The generator of all randomness.
        num_generations: The number of further steps at β = 1 whose particles are collected. With
            0, the result holds the particles of the last tempering step.
        on_step: Receives the ESS fraction of each tempering step.

    Raises:
        RuntimeError: If the particles collapse.
    """
    state = initialize_particles(path, mixture, num_particles, rng)
    for _ in range(MAX_TEMPERING_STEPS):
        state, info = take_tempering_step(state, path, rng)
        on_step(info.ess_fraction)
        if state.beta == 1:
            break
    else:
        raise make_collapse_error(
            f"the inverse temperature is {state.beta:.2g} after {MAX_TEMPERING_STEPS} steps"
        )
    _check_diversity(state, num_particles)

    num_warmup_steps = 0 if path.use_gradient else _PCN_WARMUP_PER_GENERATION * num_generations
    for _ in range(num_warmup_steps):
        state, _ = take_tempering_step(state, path, rng)
    generations = []
    for _ in range(num_generations):
        state, _ = take_tempering_step(state, path, rng)
        generations.append(state.points)
    points = np.concatenate(generations, axis=1) if generations else state.points
    log_weights = np.repeat(state.log_evidence[:, None], points.shape[1], axis=1)
    draws = GroupedDraws(points, log_weights, is_independent=False)
    return PosteriorSample(AdaptiveProposal(path.target, state.mixtures[0]), draws)


def _check_diversity(state: TemperedSMCState, num_particles: int) -> None:
    distinct_count = len(np.unique(state.points.reshape(-1, state.points.shape[2]), axis=0))
    if distinct_count < num_particles / _MAX_COPIES_PER_PARTICLE:
        raise make_collapse_error(f"only {distinct_count} of {num_particles} are distinct")
