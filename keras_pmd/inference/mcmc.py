"""Metropolis-Hastings kernels and step-size adaptation for a batch of chains.

Each step is a pure function of the state and of noise that the caller draws. It accepts NumPy
arrays or backend tensors, so the same code runs on the host and inside a compiled training step.
"""

from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple, Protocol

import numpy as np

from keras_pmd._arrays import Tensor, get_namespace

TARGET_ACCEPTANCE = 0.574  # optimal for MALA (Roberts and Rosenthal)
_LOG_JITTER_RANGE = (-1, 0.5)  # skewed to short steps, which regions of high curvature require

type LogDensityFn = Callable[[Tensor], Tensor]
type ValueAndGradientFn = Callable[[Tensor], tuple[Tensor, Tensor]]


class ChainState(NamedTuple):
    """The positions of the chains, with the target's log density and gradient there."""

    position: Tensor  # (..., d)
    log_density: Tensor  # (...)
    gradient: Tensor = None  # (..., d); only `hmc_step` requires it


class StepNoise(NamedTuple):
    """The random inputs of one `hmc_step`."""

    normal: Tensor  # (..., d)
    log_uniform: Tensor | None  # (...); `None` skips the Metropolis correction
    jitter: Tensor = 1.0  # multiplies the step size


class MCMCResult(NamedTuple):
    """The final state of `run_mala`, and statistics over its steps."""

    chains: ChainState
    step_size: Tensor
    acceptance: Tensor  # (..., 1, 1), the mean over steps and chains
    distance: Tensor  # the mean squared jump of a coordinate, summed over steps


class Preconditioner(Protocol):
    """A linear map L for each chain, such that L Lᵀ is the inverse mass matrix."""

    def multiply(self, vectors: Tensor) -> Tensor:
        """Compute L v for each chain: `(..., d)` to `(..., d)`."""

    def multiply_transpose(self, vectors: Tensor) -> Tensor:
        """Compute Lᵀ v for each chain: `(..., d)` to `(..., d)`."""


def accept_proposals(
    chains: ChainState, proposed: ChainState, log_correction: Tensor, log_uniform: Tensor | None
) -> tuple[ChainState, Tensor, Tensor]:
    """Apply the Metropolis-Hastings test to each chain. A NaN ratio rejects the proposal.

    Args:
        chains: The current state.
        proposed: The proposed state. The result has a gradient only if this state has one.
        log_correction: log q(current | proposed) − log q(proposed | current), `(...)`.
        log_uniform: The log of a uniform draw, `(...)`. `None` accepts every finite proposal.

    Returns:
        The new state, the boolean acceptance mask `(...)`, and the log acceptance ratio `(...)`.
    """
    xp = get_namespace(proposed.position)
    log_ratio = proposed.log_density - chains.log_density + log_correction
    log_ratio = xp.where(xp.isnan(log_ratio), -float("inf"), log_ratio)
    is_accepted = xp.isfinite(log_ratio) if log_uniform is None else log_uniform < log_ratio
    position = xp.where(is_accepted[..., None], proposed.position, chains.position)
    log_density = xp.where(is_accepted, proposed.log_density, chains.log_density)
    gradient = None
    if proposed.gradient is not None:
        gradient = xp.where(is_accepted[..., None], proposed.gradient, chains.gradient)
    return ChainState(position, log_density, gradient), is_accepted, log_ratio


def independence_step(
    chains: ChainState,
    log_density_fn: LogDensityFn,
    proposals: Tensor,
    proposal_log_prob_fn: LogDensityFn,
    log_uniform: Tensor,
) -> tuple[ChainState, Tensor]:
    """Take one step of the independence sampler, which can move a chain between modes.

    Args:
        chains: The current state. Its gradient is ignored.
        log_density_fn: Maps positions `(..., d)` to the target's log density `(...)`.
        proposals: Draws from a distribution q that does not depend on the positions, `(..., d)`.
        proposal_log_prob_fn: Maps positions `(..., d)` to log q `(...)`, up to a constant.
        log_uniform: The log of a uniform draw for each chain, `(...)`.

    Returns:
        The new state, without a gradient, and the boolean acceptance mask `(...)`.
    """
    log_correction = proposal_log_prob_fn(chains.position) - proposal_log_prob_fn(proposals)
    proposed = ChainState(proposals, log_density_fn(proposals))
    chains, is_accepted, _ = accept_proposals(chains, proposed, log_correction, log_uniform)
    return chains, is_accepted


def hmc_step(
    chains: ChainState,
    value_and_gradient_fn: ValueAndGradientFn,
    step_size: Tensor,
    noise: Tensor,
    log_uniform: Tensor | None,
    leapfrog_count: int = 1,
) -> tuple[ChainState, Tensor]:
    """Take one step of Hamiltonian Monte Carlo with a diagonal mass matrix.

    With one leapfrog step this is MALA, which proposes z + γ ∇log p(z) + √(2γ) · noise. If
    `value_and_gradient_fn` returns zero gradients, it is random-walk Metropolis.

    Args:
        chains: The current state, with its gradient.
        value_and_gradient_fn: Maps positions to the log density `(...)` and its gradient.
        step_size: γ. It broadcasts to the positions, so it may differ between coordinates.
        noise: The initial momentum, standard normal, `(..., d)`.
        log_uniform: The log of a uniform draw for each chain, `(...)`. `None` accepts every finite
            proposal, which gives the unadjusted Langevin algorithm.
        leapfrog_count: The number of leapfrog steps.

    Returns:
        The new state, and the acceptance probability of each chain, `(...)`.
    """
    xp = get_namespace(noise)
    half_step = (step_size / 2) ** 0.5
    position, log_density, gradient = chains
    momentum = noise
    for _ in range(leapfrog_count):
        momentum = momentum + half_step * gradient
        position = position + 2 * half_step * momentum
        log_density, gradient = value_and_gradient_fn(position)
        momentum = momentum + half_step * gradient
    proposed = ChainState(position, log_density, gradient)
    log_correction = compute_kinetic_energy_loss(noise, momentum)
    chains, _, log_ratio = accept_proposals(chains, proposed, log_correction, log_uniform)
    return chains, xp.exp(xp.minimum(log_ratio, 0))


def integrate_position_verlet(
    position: Tensor,
    momentum: Tensor,
    gradient_fn: Callable[[Tensor], Tensor],
    step_size: Tensor,
    num_steps: int,
    preconditioner: Preconditioner,
) -> tuple[Tensor, Tensor]:
    """Simulate Hamiltonian dynamics by leapfrog steps that begin and end with a position update.

    Unlike the integrator of `hmc_step`, this form needs no gradient at the initial position and no
    log density along the trajectory. It is cheaper when no gradient is cached between steps.

    Args:
        position: The initial positions, `(..., d)`.
        momentum: The initial momenta in whitened coordinates, `(..., d)`.
        gradient_fn: Maps positions to the gradient of the log density. Non-finite entries are
            replaced by zero, which keeps the map reversible and volume-preserving.
        step_size: The time step, which broadcasts to the positions.
        num_steps: The number of leapfrog steps.
        preconditioner: Maps whitened coordinates to those of the positions.

    Returns:
        The final positions and momenta, each `(..., d)`.
    """
    xp = get_namespace(momentum)
    for _ in range(num_steps):
        position = position + preconditioner.multiply(step_size / 2 * momentum)
        gradient = preconditioner.multiply_transpose(gradient_fn(position))
        momentum = momentum + step_size * xp.where(xp.isfinite(gradient), gradient, 0)
        position = position + preconditioner.multiply(step_size / 2 * momentum)
    return position, momentum


def compute_kinetic_energy_loss(initial_momentum: Tensor, final_momentum: Tensor) -> Tensor:
    """Compute the Hastings correction of a Hamiltonian trajectory: `(..., d)` to `(...)`."""
    difference = initial_momentum * initial_momentum - final_momentum * final_momentum
    return 0.5 * get_namespace(initial_momentum).sum(difference, axis=-1)


def adapt_step_size(
    step_size: Tensor, acceptance: Tensor, rate: float = 1.0, target: float = TARGET_ACCEPTANCE
) -> Tensor:
    """Move the log step size by `rate` times the excess of `acceptance` over `target`."""
    return step_size * get_namespace(acceptance).exp(rate * (acceptance - target))


def draw_noise(
    rng: np.random.Generator, position: np.ndarray, num_steps: int, jitter: bool = False
) -> Iterator[StepNoise]:
    """Yield the noise of `num_steps` MALA steps for chains at `position`, `(..., d)`.

    With `jitter`, each chain's step size is randomized, so that a chain in a region of high
    curvature is not rejected at every step.
    """
    batch_shape = position.shape[:-1]
    for _ in range(num_steps):
        factor = np.exp(rng.uniform(*_LOG_JITTER_RANGE, (*batch_shape, 1))) if jitter else 1.0
        normal = rng.standard_normal(position.shape, position.dtype)
        yield StepNoise(normal, -rng.exponential(size=batch_shape), factor)


def run_mala(
    chains: ChainState,
    value_and_gradient_fn: ValueAndGradientFn,
    step_size: Tensor,
    noise: Iterable[StepNoise],
    rate: float = 1.0,
    target: float = TARGET_ACCEPTANCE,
    distance: float | None = None,
) -> MCMCResult:
    """Take one MALA step for each item of `noise`, and adapt the step size after each.

    Args:
        chains: The initial state, with positions `(..., chains, d)`. The chains along the second
            last axis share one step size.
        value_and_gradient_fn: Maps positions to the log density and its gradient.
        step_size: The initial step size, which broadcasts to `(..., 1, d)`.
        noise: The result of `draw_noise`, or `StepNoise` records of tensors.
        rate: The adaptation rate of the step size; 0 disables adaptation.
        target: The target acceptance rate.
        distance: Stop early once the summed mean squared jump reaches this value. NumPy only.

    Returns:
        The final state and step size, the mean acceptance probability, and the distance moved.
    """
    xp = get_namespace(chains.position)
    acceptance_rates = []
    total_distance = 0.0
    for normal, log_uniform, jitter in noise:
        previous_position = chains.position
        with np.errstate(invalid="ignore", over="ignore"):
            chains, acceptance = hmc_step(
                chains, value_and_gradient_fn, step_size * jitter, normal, log_uniform
            )
        acceptance_rates.append(xp.mean(acceptance, axis=-1)[..., None, None])
        if rate:
            step_size = adapt_step_size(step_size, acceptance_rates[-1], rate, target)
        total_distance = total_distance + xp.mean(xp.square(chains.position - previous_position))
        if distance is not None and total_distance >= distance:
            break
    mean_acceptance = sum(acceptance_rates) / len(acceptance_rates)
    return MCMCResult(chains, step_size, mean_acceptance, total_distance)
