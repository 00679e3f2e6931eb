"""Fits a Gaussian mixture to weighted points by expectation-maximization (EM) with splitting."""

from dataclasses import replace

import numpy as np

from keras_pmd._arrays import compute_relative_weights, numpy_ops
from keras_pmd.inference.mirror import compute_ess
from keras_pmd.posterior.priors.joint import NORMAL_IQR
from keras_pmd.posterior.proposal.mixture import NEARLY_GAUSSIAN, StudentTMixture

MAX_COMPONENTS = 24
_EM_TOLERANCE = 2e-3  # nats per point
_INITIAL_EM_ITERATIONS = 8
_EM_ITERATIONS_PER_SPLIT = 12
_LOG_WEIGHT_RANGE = 15  # points further below the largest log weight do not affect the fit
_MIN_COMPONENT_ESS = 2  # a smaller component has no defined covariance
_SHRINKAGE_PSEUDOCOUNT = 2  # the weight of the previous covariance, in points
_JITTER = 1e-12  # keeps covariances positive definite
_TINY = 1e-300  # prevents division by zero

_MIN_SPLIT_GAIN = 0.01  # nats per point, in addition to the AIC penalty
_MIN_SPLIT_ESS_PER_DIM = 20  # leaves enough points to estimate two covariances
# The offset and the reduced standard deviation preserve the variance: 0.8² + (1 − 0.4)² = 1.
_SPLIT_OFFSET = 0.8
_SPLIT_CONTRACTION = 0.4


def fit_diagonal_gaussian(points: np.ndarray) -> StudentTMixture:
    """Fit one axis-aligned component to the quartiles of `(m, d)` points."""
    lower, median, upper = np.quantile(points, [0.25, 0.5, 0.75], axis=0)
    std = np.where(upper > lower, (upper - lower) / NORMAL_IQR, points.std(0) + _JITTER)
    return StudentTMixture(np.zeros(1), median[None], np.diag(std)[None])


def fit_mixture(
    initial: StudentTMixture, points: np.ndarray, log_weights: np.ndarray
) -> StudentTMixture:
    """Run EM from `initial`, and split components while the gain exceeds the AIC penalty.

    Args:
        initial: The starting point of EM.
        points: Shape `(m, d)`.
        log_weights: Unnormalized, `(m,)`.
    """
    is_relevant = log_weights > log_weights.max() - _LOG_WEIGHT_RANGE
    points = points[is_relevant]
    log_weights = log_weights[is_relevant]
    dim = points.shape[1]
    penalty_per_component = (dim + 1) * (dim + 2) / 2 / compute_ess(log_weights)
    best, best_score = run_em(initial, points, log_weights, _INITIAL_EM_ITERATIONS)
    for use_skewness in (True, False):
        while True:
            split = _split_components(best, points, log_weights, use_skewness=use_skewness)
            if split is None:
                break
            candidate, score = run_em(split, points, log_weights, _EM_ITERATIONS_PER_SPLIT)
            added_count = max(candidate.num_components - best.num_components, 1)
            if score - best_score < _MIN_SPLIT_GAIN + penalty_per_component * added_count:
                break
            best = candidate
            best_score = score
    return best


def run_em(
    initial: StudentTMixture, points: np.ndarray, log_weights: np.ndarray, max_iterations: int
) -> tuple[StudentTMixture, float]:
    """Run weighted EM with Gaussian components, and drop those that become empty.

    Args:
        initial: The starting point. Its tails are ignored.
        points: Shape `(m, d)`.
        log_weights: Unnormalized, `(m,)`.
        max_iterations: The maximum number of EM iterations.

    Returns:
        The mixture, and the weighted mean log density at the last E-step.
    """
    weights = numpy_ops.softmax(log_weights)
    ess = float(compute_ess(log_weights))
    mixture = replace(initial, tails=NEARLY_GAUSSIAN)
    score = -np.inf
    for _ in range(max_iterations):
        whitened = mixture.whiten_points(points)
        log_probs = mixture.compute_component_log_probs(whitened)
        responsibilities, max_log_prob = compute_relative_weights(log_probs, axis=0)
        normalizer = responsibilities.sum(0)
        previous_score = score
        score = float(weights @ (np.log(normalizer) + max_log_prob[0]))
        if abs(score - previous_score) < _EM_TOLERANCE:
            break
        responsibilities *= weights / normalizer
        mixture = _update_components(mixture, whitened, responsibilities, ess)
    return mixture, score


def _update_components(
    mixture: StudentTMixture, whitened: np.ndarray, responsibilities: np.ndarray, ess: float
) -> StudentTMixture:
    """Run the M-step on `(k, m, d)` whitened points and `(k, m)` weighted responsibilities."""
    masses = responsibilities.sum(1)
    is_kept = (masses * ess > _MIN_COMPONENT_ESS) | (masses == masses.max())
    masses = masses[is_kept]
    weights = responsibilities[is_kept] / masses[:, None]
    whitened = whitened[is_kept]
    factors = mixture.factors[is_kept]

    mean_shift = weights[:, None] @ whitened
    whitened -= mean_shift
    covariances = (whitened * weights[..., None]).mT @ whitened
    component_ess = np.minimum(1 / np.vecdot(weights, weights), masses * ess)
    covariances = _shrink_covariances(covariances, component_ess)

    means = mixture.means[is_kept] + (mean_shift @ factors.mT)[:, 0]
    factors = factors @ np.linalg.cholesky(covariances + _JITTER * np.eye(means.shape[1]))
    return StudentTMixture(np.log(masses / masses.sum()), means, factors)


def _shrink_covariances(covariances: np.ndarray, ess: np.ndarray) -> np.ndarray:
    """Shrink `(k, d, d)` whitened covariances by the ratio of sampling noise to signal.

    The target is a multiple of the identity, which is the component's previous shape.
    """
    dim = covariances.shape[1]
    ess = ess[:, None, None]
    mean_variance = np.trace(covariances, axis1=1, axis2=2)[:, None, None] / dim
    target_variance = (ess * mean_variance + _SHRINKAGE_PSEUDOCOUNT) / (
        ess + _SHRINKAGE_PSEUDOCOUNT
    )
    target = target_variance * np.eye(dim)
    signal = np.square(covariances - target).sum((1, 2), keepdims=True)
    noise = dim * (dim + 1) * mean_variance**2 / ess
    shrinkage = np.clip(noise / (signal + _TINY), 1 / ess**2, 1)
    return (1 - shrinkage) * covariances + shrinkage * target


def _split_components(
    mixture: StudentTMixture, points: np.ndarray, log_weights: np.ndarray, *, use_skewness: bool
) -> StudentTMixture | None:
    """Split each component that has enough points in two, or return `None` if none has."""
    min_ess = _MIN_SPLIT_ESS_PER_DIM * (points.shape[1] + 1)
    capacity = max(MAX_COMPONENTS - mixture.num_components, 0)
    heaviest = np.argsort(-mixture.log_weights)[:capacity]
    indices = heaviest[np.exp(mixture.log_weights[heaviest]) * compute_ess(log_weights) > min_ess]
    if not len(indices):
        return None
    whitened = mixture.whiten_points(points)
    weights = numpy_ops.softmax(mixture.compute_log_responsibilities(whitened) + log_weights)
    axes = _find_split_axes(whitened[indices], weights[indices], use_skewness=use_skewness)
    offsets = mixture.factors[indices] @ axes[..., None]

    component_log_weights, means, factors = (
        np.concatenate([array, array[indices]])
        for array in (mixture.log_weights, mixture.means, mixture.factors)
    )
    copies = slice(mixture.num_components, None)
    for half, sign in ((indices, 1), (copies, -1)):
        component_log_weights[half] -= np.log(2)
        means[half] += sign * _SPLIT_OFFSET * offsets[..., 0]
        factors[half] -= _SPLIT_CONTRACTION * offsets * axes[:, None]
    return StudentTMixture(component_log_weights, means, factors)


def _find_split_axes(
    whitened: np.ndarray, weights: np.ndarray, *, use_skewness: bool
) -> np.ndarray:
    """Find the `(k, d)` unit axes of largest skewness, or else of smallest kurtosis.

    Args:
        whitened: The points in each component's coordinates, `(k, m, d)`.
        weights: The normalized weights of the points in each component, `(k, m)`.
        use_skewness: Selects the criterion. Low kurtosis indicates two symmetric modes.
    """
    max_squared_norm = 4 * whitened.shape[2] + 10  # limits the influence of outliers
    squared_norms = np.minimum(np.vecdot(whitened, whitened), max_squared_norm)
    third_moments = (weights * squared_norms)[..., None] * whitened
    if use_skewness:
        axes = third_moments.sum(1)
    else:
        axes = np.linalg.eigh(third_moments.mT @ whitened).eigenvectors[..., 0]
    return axes / (np.linalg.norm(axes, axis=1, keepdims=True) + _TINY)
