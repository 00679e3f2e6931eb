"""MCMC moves that rejuvenate resampled particles, preconditioned by a fitted mixture.

Each particle draws a mixture component from its responsibilities and moves in that component's
coordinates. Separate modes, and the neck and the mouth of a funnel, thus get separate scales.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from keras_pmd._arrays import numpy_ops
from keras_pmd.inference import mcmc
from keras_pmd.inference.mcmc import ChainState
from keras_pmd.posterior.proposal.mixture import StudentTMixture, Tail, multiply_by_component

type PointFn = Callable[[np.ndarray], np.ndarray]  # takes (m, d) points

_COMPONENT_DF = 8.0  # heavy enough tails to cover outlying particles
_TRAJECTORY_LENGTH = 1.6  # about a quarter of the period of a standard Gaussian
_MAX_LEAPFROG_STEPS = 24
_HMC_ACCEPTANCE = 0.7
_PCN_ACCEPTANCE = 0.45
_ADAPTATION_RATE = 2.0  # high, because a call may take only a few sweeps
_MIN_INDEPENDENCE_ACCEPTANCE = 0.02  # at lower rates, independence steps are not worth their cost

# The log step size is jittered by a truncated exponential variable, which favors short steps.
_MAX_LOG_JITTER = 0.4
_MIN_LOG_JITTER = -4
_LOG_JITTER_SCALE = 0.5

_MAX_TAIL_RETENTION = 0.35  # the particles count as mixed below this value
_TAIL_PARTICLE_COUNT = 16
_TAIL_FRACTION_RANGE = (0.03, 0.2)


class _ComponentPreconditioner(NamedTuple):
    """The covariance factor of the component that each chain has drawn."""

    mixture: StudentTMixture
    components: np.ndarray  # (m,)

    def multiply(self, vectors: np.ndarray) -> np.ndarray:
        return self.mixture.scale_noise(self.components, vectors)

    def multiply_transpose(self, vectors: np.ndarray) -> np.ndarray:
        return multiply_by_component(vectors, self.mixture.factors, self.components)


@np.errstate(all="ignore")
def run_mcmc_sweeps(
    points: np.ndarray,
    mixture: StudentTMixture,
    step_size: float,
    rng: np.random.Generator,
    *,
    log_density_fn: PointFn,
    gradient_fn: PointFn | None,
    monitor_fn: PointFn,
    max_sweeps: int,
) -> tuple[np.ndarray, float]:
    """Alternate independence steps with HMC or pCN steps until the particles have mixed.

    Args:
        points: Equally weighted particles, `(m, d)`.
        mixture: An approximation of the target that was not fitted to `points`.
        step_size: The initial step size, in the standard deviations of a component.
        rng: The generator of the proposals.
        log_density_fn: Maps points to the target's log density, `(m,)`.
        gradient_fn: Maps points to its gradient, `(m, d)`. `None` selects pCN instead of HMC.
        monitor_fn: Maps points to the `(m, k)` quantities whose mixing is measured.
        max_sweeps: The maximum number of sweeps.

    Returns:
        The new particles, `(m, d)`, and the adapted step size.
    """

    def compute_statistics(chains: ChainState) -> np.ndarray:
        return np.column_stack([monitor_fn(chains.position), chains.log_density])

    mixture = replace(mixture, tails=(Tail(weight=1.0, df=_COMPONENT_DF),))
    target_acceptance = _PCN_ACCEPTANCE if gradient_fn is None else _HMC_ACCEPTANCE
    chains = ChainState(points, log_density_fn(points))
    initial_statistics = compute_statistics(chains)
    independence_acceptance = 1.0
    for _ in range(max_sweeps):
        if independence_acceptance > _MIN_INDEPENDENCE_ACCEPTANCE:
            proposals = mixture.sample(len(points), rng)
            chains, is_accepted = mcmc.independence_step(
                chains, log_density_fn, proposals, mixture.log_prob, _draw_log_uniform(chains, rng)
            )
            independence_acceptance = is_accepted.mean()
        if gradient_fn is None:
            proposals, log_correction = _propose_pcn(chains.position, mixture, step_size, rng)
        else:
            proposals, log_correction = _propose_hmc(
                chains.position, gradient_fn, mixture, step_size, rng
            )
        proposed = ChainState(proposals, log_density_fn(proposals))
        chains, is_accepted, _ = mcmc.accept_proposals(
            chains, proposed, log_correction, _draw_log_uniform(chains, rng)
        )
        step_size = mcmc.adapt_step_size(
            step_size, is_accepted.mean(), rate=_ADAPTATION_RATE, target=target_acceptance
        )
        step_size = min(step_size, _TRAJECTORY_LENGTH)
        retention = _compute_tail_retention(initial_statistics, compute_statistics(chains))
        if retention < _MAX_TAIL_RETENTION:
            break
    return chains.position, step_size


def _propose_pcn(
    points: np.ndarray, mixture: StudentTMixture, step_size: float, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Propose preconditioned Crank-Nicolson (pCN) steps, which leave `mixture` invariant.

    Returns:
        The proposals, `(m, d)`, and their Hastings corrections, `(m,)`.
    """
    count, dim = points.shape
    component_log_probs = mixture.compute_component_log_probs(mixture.whiten_points(points))
    components = _sample_components(component_log_probs, rng)
    offsets = points - mixture.means[components]
    whitened = multiply_by_component(offsets, mixture.inverse_factors.mT, components)
    # A t distribution is a Gaussian scale mixture, so the scale is drawn from its conditional.
    chi_square = rng.chisquare(_COMPONENT_DF + dim, count)
    scales = np.sqrt((_COMPONENT_DF + np.square(whitened).sum(1)) / chi_square)[:, None]
    step_sizes = np.minimum(_jitter_step_size(step_size, count, rng), 1)
    noise = mixture.scale_noise(components, scales * rng.standard_normal((count, dim)))
    proposals = (
        mixture.means[components] + np.sqrt(1 - step_sizes**2) * offsets + step_sizes * noise
    )
    log_correction = numpy_ops.logsumexp(component_log_probs, axis=0) - mixture.log_prob(proposals)
    return proposals, log_correction


def _propose_hmc(
    points: np.ndarray,
    gradient_fn: PointFn,
    mixture: StudentTMixture,
    step_size: float,
    rng: np.random.Generator,
) -> tuple[np.ndarray, np.ndarray]:
    """Propose the ends of Hamiltonian trajectories, each with the mass matrix of a component.

    Returns:
        The proposals, `(m, d)`, and their Hastings corrections, `(m,)`.
    """
    log_responsibilities = mixture.compute_log_responsibilities(mixture.whiten_points(points))
    components = _sample_components(log_responsibilities, rng)
    step_sizes = _jitter_step_size(step_size, len(points), rng)
    momentum = rng.standard_normal(points.shape)
    proposals, final_momentum = mcmc.integrate_position_verlet(
        points,
        momentum,
        gradient_fn,
        step_sizes,
        num_steps=min(int(np.ceil(_TRAJECTORY_LENGTH / step_size)), _MAX_LEAPFROG_STEPS),
        preconditioner=_ComponentPreconditioner(mixture, components),
    )
    # The component depends on the position, so its probability enters the acceptance ratio.
    final_log_responsibilities = mixture.compute_log_responsibilities(
        mixture.whiten_points(proposals)
    )
    log_ratios = final_log_responsibilities - log_responsibilities
    energy_loss = mcmc.compute_kinetic_energy_loss(momentum, final_momentum)
    return proposals, energy_loss + log_ratios[components, np.arange(len(points))]


def _draw_log_uniform(chains: ChainState, rng: np.random.Generator) -> np.ndarray:
    return -rng.exponential(size=len(chains.position))


def _sample_components(logits: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Draw a component for each point by the Gumbel-max trick: `(k, m)` to `(m,)`."""
    return (logits + rng.gumbel(size=logits.shape)).argmax(0)


def _jitter_step_size(step_size: float, count: int, rng: np.random.Generator) -> np.ndarray:
    """Draw `(count, 1)` step sizes, so that chains in regions of high curvature can also move."""
    log_jitter = _MAX_LOG_JITTER - rng.exponential(_LOG_JITTER_SCALE, (count, 1))
    return step_size * np.exp(np.maximum(log_jitter, _MIN_LOG_JITTER))


def _compute_tail_retention(initial: np.ndarray, current: np.ndarray) -> float:
    """Compute the largest fraction of particles that remain in a tail of any of `(m, k)` columns.

    The tails mix most slowly. By reversibility, particles enter them as slowly as they leave.
    """
    initial = np.hstack([initial, -initial])
    current = np.hstack([current, -current])
    tail_fraction = np.clip(_TAIL_PARTICLE_COUNT / len(initial), *_TAIL_FRACTION_RANGE)
    thresholds = np.quantile(initial, 1 - tail_fraction, axis=0, method="lower")
    was_in_tail = initial >= thresholds
    retention = (was_in_tail & (current >= thresholds)).sum(0) / was_in_tail.sum(0)
    has_tail = was_in_tail.mean(0) < 0.5  # false for a constant column
    return float(retention[has_tail].max(initial=0))
