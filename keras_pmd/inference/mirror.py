"""The mirror descent step q' ∝ q^(1 − γ) · target^γ, and the choice of its step size γ."""

import numpy as np

from keras_pmd._arrays import Tensor, get_namespace, numpy_ops

# The bisection runs on log γ, because the first step from a diffuse prior can be tiny.
MIN_LOG_STEP_SIZE = -100.0
BISECTION_STEPS = 13  # resolves γ to about 1%


def take_mirror_step(current: Tensor, target: Tensor, step_size: Tensor) -> Tensor:
    """Return (1 − γ) · current + γ · target, for log densities or natural parameters."""
    return (1 - step_size) * current + step_size * target


def update_log_weights(log_weights: Tensor, score: Tensor, step_size: float) -> Tensor:
    """Take a mirror step on the simplex, and normalize the log weights along the last axis."""
    unnormalized = take_mirror_step(log_weights, score, step_size)
    return get_namespace(log_weights).log_softmax(unnormalized, axis=-1)


def compute_ess(log_weights: np.ndarray) -> np.ndarray:
    """Return the effective sample size (Σ w)² / Σ w² of unnormalized weights on the last axis."""
    return 1 / np.square(numpy_ops.softmax(log_weights)).sum(-1)


def find_max_step_size(
    log_weights: np.ndarray, change: np.ndarray, ess_fraction: float = 0.5
) -> float:
    """Find the largest γ ≤ 1 at which `log_weights + γ · change` retains enough of its ESS.

    Args:
        log_weights: Current log weights, `(n,)`.
        change: Increment of the log weights for a full step, `(n,)`.
        ess_fraction: Fraction of the effective sample size to retain.
    """
    # A particle with a non-finite increment has zero weight for every γ > 0.
    log_weights = np.where(np.isfinite(change), log_weights, -np.inf)
    min_ess = ess_fraction * compute_ess(log_weights)
    if compute_ess(log_weights + change) >= min_ess:
        return 1.0
    low = MIN_LOG_STEP_SIZE
    high = 0.0
    for _ in range(BISECTION_STEPS):
        middle = (low + high) / 2
        if compute_ess(log_weights + np.exp(middle) * change) >= min_ess:
            low = middle
        else:
            high = middle
    return float(np.exp(low))
