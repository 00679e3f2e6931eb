"""Rejuvenates resampled particles by preconditioned MALA with an adaptive step size."""

import numpy as np

from keras_pmd.inference.mcmc import (
    TARGET_ACCEPTANCE,
    ChainState,
    ValueAndGradientFn,
    draw_noise,
    run_mala,
)

RANDOM_WALK_ACCEPTANCE = 0.25  # close to the optimum of 0.234 for random-walk Metropolis
_ADAPTATION_RATE = 1.5  # high, because a call may take only a few steps


def rejuvenate_particles(
    particles: np.ndarray,
    value_and_gradient_fn: ValueAndGradientFn,
    covariance: np.ndarray,
    step_size: float,
    rng: np.random.Generator,
    distance: float = 3.0,
    max_steps: int = 500,
) -> tuple[np.ndarray, float, float]:
    """Run MALA until the squared jumps of a whitened coordinate sum to `distance`.

    Args:
        particles: Equally weighted particles, `(m, d)`.
        value_and_gradient_fn: Maps positions to the log density and its gradient, which may be 0.
        covariance: The covariance of the particles, `(d, d)`.
        step_size: The initial step size, in whitened coordinates.
        rng: The generator of the proposal noise.
        distance: At 3, a Gaussian target leaves a correlation of about 0.2 with the initial state.
        max_steps: The maximum number of MALA steps.

    Returns:
        The particles `(m, d)`, the adapted step size, and the fraction of `distance` reached.
    """
    log_density, gradient = value_and_gradient_fn(particles)
    target = TARGET_ACCEPTANCE if gradient.any() else RANDOM_WALK_ACCEPTANCE
    factor = _compute_preconditioner(covariance, gradient)

    def evaluate_offsets(offsets: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        log_density, gradient = value_and_gradient_fn(particles + offsets @ factor.T)
        return log_density, gradient @ factor

    result = run_mala(
        ChainState(np.zeros_like(particles), log_density, gradient @ factor),
        evaluate_offsets,
        step_size,
        draw_noise(rng, particles, max_steps, jitter=True),
        rate=_ADAPTATION_RATE,
        target=target,
        distance=distance,
    )
    moved_particles = particles + result.chains.position @ factor.T
    return moved_particles, result.step_size.item(), result.distance / distance


def _compute_preconditioner(covariance: np.ndarray, gradient: np.ndarray) -> np.ndarray:
    """Compute a `(d, d)` covariance factor from the particles' covariance and `(m, d)` gradients.

    The covariance overestimates the width of a single mode, so its inverse is averaged with the
    gradients' second moment, which estimates the precision within a mode.
    """
    num_particles, dim = gradient.shape
    factor = np.linalg.cholesky(covariance)
    whitened = gradient @ factor
    precision = (np.eye(dim) + whitened.T @ whitened / num_particles) / 2
    eigenvalues, eigenvectors = np.linalg.eigh(precision)
    return factor @ eigenvectors / np.sqrt(eigenvalues)
