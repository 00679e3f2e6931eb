"""Gaussian variational approximation of a posterior mode, by mirror steps on natural parameters.

Each iteration evaluates the gradient of log p(x, z) at a few probe points from a trial Gaussian.
Regressing the gradients on the probes gives the target of the next mirror step, which is exact for
a Gaussian posterior. A step that lowers the ELBO is retried with a smaller step size.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from keras_pmd.distributions.elliptical import GaussianFactors
from keras_pmd.inference.mirror import take_mirror_step
from keras_pmd.inference.weighted_samples import FLOAT32_RELATIVE_ERROR

MAX_MIRROR_STEPS = 20
MIN_RELATIVE_PROBE_SCALE = 10 * FLOAT32_RELATIVE_ERROR  # keeps probes distinct in float32
ELBO_TOLERANCE = 1  # nats; a smaller decrease may be Monte Carlo noise, so the step is accepted
MIN_CURVATURE = 0.05  # in whitened coordinates; limits the growth of the variance in one step

STEP_SIZE_GROWTH = 2  # after an accepted step
STEP_SIZE_REDUCTION = 4  # after a rejected step
FINAL_STEP_DAMPING = 0.6  # averages the noise of the last two targets

# A fit stops when any of these three criteria holds.
KL_TOLERANCE = 0.05  # nats per dimension, from the target to the best Gaussian
MIN_STEP_SIZE = 0.01
MAX_STALLS = 2  # consecutive full steps that gain less than `MIN_ELBO_GAIN`
MIN_ELBO_GAIN = 0.02  # nats per dimension

# Maps row indices, `(b,)`, and points, `(b, n, d)`, to log p(x, z), `(b, n)`, and its gradient.
type ValueAndGradientFn = Callable[[np.ndarray, np.ndarray], tuple[np.ndarray, np.ndarray]]


class _GaussianFitState(NamedTuple):
    """The state of b independent fits. The steps below update its arrays in place."""

    best: GaussianFactors  # the last accepted Gaussians
    trial: GaussianFactors  # the Gaussians to evaluate next, or the results of finished fits
    elbo: np.ndarray  # (b,), of `best`
    # The target, in coordinates where `best` is standard normal and the Hessian is diagonal.
    gradient: np.ndarray  # (b, d)
    curvature: np.ndarray  # (b, d)
    step_size: np.ndarray  # (b,)
    stall_count: np.ndarray  # (b,)


class _TrialEvaluation(NamedTuple):
    """Estimates from n probes of k trial Gaussians. Derivatives are in whitened coordinates."""

    gaussians: GaussianFactors
    elbo: np.ndarray  # (k,), up to a constant
    gradients: np.ndarray  # (k, n, d)
    hessian: np.ndarray  # (k, d, d), not symmetrized


def count_probes(dim: int) -> int:
    """Return the number of probes per iteration: a multiple of 8 above 4/3 · `dim`, at least 16."""
    return 8 * max(dim // 6 + 1, 2)


def fit_gaussians(
    value_and_gradient_fn: ValueAndGradientFn,
    rows: np.ndarray,
    initial: GaussianFactors,
    rng: np.random.Generator,
) -> GaussianFactors:
    """Fit one Gaussian to the posterior of each row, near its initial Gaussian.

    Args:
        value_and_gradient_fn: Maps row indices, `(k,)`, and points, `(k, n, d)`, to log p(x, z),
            `(k, n)`, and its gradient in z, `(k, n, d)`.
        rows: Row indices to pass to `value_and_gradient_fn`, `(b,)`.
        initial: The b initial Gaussians.
        rng: Random generator for the probe points.

    Returns:
        The b fitted Gaussians, in float64.
    """
    state = _initialize_state(initial)
    active = np.arange(len(initial.mean))
    for _ in range(MAX_MIRROR_STEPS):
        trial = state.trial.select_rows(active)
        evaluation = _evaluate_trial(value_and_gradient_fn, rows[active], trial, rng)
        _accept_or_reject_trial(state, active, evaluation)
        converged = _has_converged(state, active)
        _propose_trial(state, active, converged)
        active = active[~converged]
        if not len(active):
            break
    # The last trial of an unconverged fit was never evaluated, so discard it.
    state.trial.mean[active] = state.best.mean[active]
    state.trial.factor[active] = state.best.factor[active]
    return state.trial


def _initialize_state(initial: GaussianFactors) -> _GaussianFitState:
    count, dim = initial.mean.shape
    best = GaussianFactors(initial.mean.astype("float64"), initial.factor.astype("float64"))
    return _GaussianFitState(
        best=best,
        trial=GaussianFactors(best.mean.copy(), best.factor.copy()),
        elbo=np.full(count, -np.inf),
        gradient=np.zeros((count, dim)),
        curvature=np.ones((count, dim)),
        step_size=np.ones(count),
        stall_count=np.zeros(count, int),
    )


def _draw_probes(dim: int, rng: np.random.Generator) -> np.ndarray:
    """Draw `(n, d)` points whose sample mean is exactly 0 and sample covariance exactly I."""
    probes = rng.standard_normal((count_probes(dim), dim))
    return np.linalg.qr(probes - probes.mean(0))[0] * np.sqrt(len(probes))


def _evaluate_trial(
    value_and_gradient_fn: ValueAndGradientFn,
    rows: np.ndarray,
    trial: GaussianFactors,
    rng: np.random.Generator,
) -> _TrialEvaluation:
    """Estimate the ELBO and the Hessian of log p(x, z) under each of k trial Gaussians."""
    probes = _draw_probes(trial.mean.shape[1], rng)
    # Far from the origin, probes as narrow as the posterior would all round to one point.
    min_scale = np.linalg.norm(trial.factor, axis=1).min(1)
    inflation = np.maximum(MIN_RELATIVE_PROBE_SCALE * np.abs(trial.mean).max(1) / min_scale, 1)
    points = trial.transform_noise(inflation[:, None, None] * probes)
    log_joint, gradients = value_and_gradient_fn(rows, points)
    with np.errstate(invalid="ignore"):
        gradients = gradients @ trial.factor
        hessian = gradients.mT @ probes / (len(probes) * inflation[:, None, None])
        inflation_bias = 0.5 * (inflation**2 - 1) * np.trace(hessian, axis1=1, axis2=2)
        expected_log_joint = log_joint.mean(1, dtype="float64") - inflation_bias
        elbo = expected_log_joint + trial.compute_log_determinant()
    return _TrialEvaluation(trial, elbo, gradients, hessian)


def _accept_or_reject_trial(
    state: _GaussianFitState, active: np.ndarray, evaluation: _TrialEvaluation
) -> None:
    """Update the best Gaussians, the targets and the step sizes of the `active` fits."""
    dim = state.gradient.shape[1]
    previous_elbo = state.elbo[active]
    step_size = state.step_size[active]
    tolerance = ELBO_TOLERANCE + FLOAT32_RELATIVE_ERROR * np.abs(evaluation.elbo)
    accepted = evaluation.elbo > previous_elbo - tolerance
    accepted &= np.isfinite(evaluation.gradients).all((1, 2))

    # The curvature estimates of a ReLU network are too noisy to meet `KL_TOLERANCE`.
    stalled = accepted & (step_size == 1) & (evaluation.elbo < previous_elbo + MIN_ELBO_GAIN * dim)
    state.stall_count[active] = np.where(stalled, state.stall_count[active] + 1, 0)
    state.step_size[active] = np.where(
        accepted, np.minimum(STEP_SIZE_GROWTH * step_size, 1), step_size / STEP_SIZE_REDUCTION
    )

    updated = active[accepted]
    hessian = evaluation.hessian[accepted]
    eigenvalues, eigenvectors = np.linalg.eigh(-0.5 * (hessian + hessian.mT))
    mean_gradient = evaluation.gradients[accepted].mean(1)
    state.best.mean[updated] = evaluation.gaussians.mean[accepted]
    state.best.factor[updated] = evaluation.gaussians.factor[accepted] @ eigenvectors
    state.gradient[updated] = (mean_gradient[:, None] @ eigenvectors)[:, 0]
    state.curvature[updated] = np.maximum(np.abs(eigenvalues), MIN_CURVATURE)
    state.elbo[updated] = evaluation.elbo[accepted]


def _has_converged(state: _GaussianFitState, active: np.ndarray) -> np.ndarray:
    """Return whether each of the `active` fits meets a stopping criterion, `(k,)`."""
    curvature = state.curvature[active]
    newton_step = state.gradient[active] / curvature
    kl_divergence = 0.5 * (newton_step**2 + 1 / curvature - 1 + np.log(curvature)).sum(1)
    return (
        (kl_divergence < KL_TOLERANCE * curvature.shape[1])
        | (state.step_size[active] < MIN_STEP_SIZE)
        | (state.stall_count[active] >= MAX_STALLS)
    )


def _propose_trial(state: _GaussianFitState, active: np.ndarray, converged: np.ndarray) -> None:
    """Set each `active` trial to one mirror step from the best Gaussian toward the target."""
    step_size = (state.step_size[active] * np.where(converged, FINAL_STEP_DAMPING, 1))[:, None]
    precision = take_mirror_step(1, state.curvature[active], step_size)
    shift = take_mirror_step(0, state.gradient[active], step_size) / precision
    best = state.best.select_rows(active)
    state.trial.mean[active] = best.mean + (best.factor @ shift[..., None])[..., 0]
    state.trial.factor[active] = best.factor / np.sqrt(precision)[:, None]
