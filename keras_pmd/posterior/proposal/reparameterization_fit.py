"""Estimates a `Reparameterization` that makes weighted points closer to Gaussian."""

import numpy as np
from scipy import linalg

from keras_pmd._arrays import numpy_ops
from keras_pmd.inference.mirror import compute_ess
from keras_pmd.posterior.priors.reparameterization import (
    ConditionalAffine,
    Reparameterization,
    compute_basis,
)
from keras_pmd.posterior.proposal.location_scale_regression import fit_location_scale

MAX_TRANSFORMS = 4
_MIN_ESS = 50  # with the term below, the smallest sample that determines the regressions
_MIN_ESS_PER_DIM = 3
_MIN_ENTROPY_GAIN = 0.04  # nats per point that a transform must gain, beyond the AIC penalty

# A conditioning coordinate's score is a sum of squared correlations, less its value under noise.
_NOISE_SCORE_PER_DIM = 3
_MIN_SCORE = 0.02
_MIN_RELATIVE_SCORE = 0.2

_MAX_Z_SCORE = 3  # clipping limits the influence of outliers
_MAX_LOG_SCALE_TILT = 4
_LOG_OFFSET = 0.01  # bounds the log of a squared standardized residual
_NUM_ROTATION_PASSES = 2  # the second pass weights the points by their fitted precision
_RELATIVE_JITTER = 1e-12  # keeps covariances positive definite
_TINY = 1e-300  # prevents division by zero for a constant coordinate


def fit_reparameterization(points: np.ndarray, log_weights: np.ndarray) -> Reparameterization:
    """Greedily add the transforms that reduce the entropy of a Gaussian fit significantly.

    Args:
        points: In the prior's unconstrained coordinates, `(m, d)`.
        log_weights: Unnormalized, `(m,)`.

    Returns:
        The reparameterization, which is the identity if no transform is significant.
    """
    weights = numpy_ops.softmax(log_weights)
    ess = float(compute_ess(log_weights))
    dim = points.shape[1]
    if dim < 2 or ess < _MIN_ESS + _MIN_ESS_PER_DIM * dim:
        return Reparameterization()
    conditioning_indices = _find_conditioning_indices(points, weights, ess)
    dependent_indices = np.setdiff1d(np.arange(dim), conditioning_indices)
    transforms = []
    for index in conditioning_indices:
        transform = _select_transform(points, weights, ess, index, dependent_indices)
        if transform is not None:
            transforms.append(transform)
            points = transform.inverse(points)[0]
    return Reparameterization(tuple(reversed(transforms)))


def _find_conditioning_indices(points: np.ndarray, weights: np.ndarray, ess: float) -> np.ndarray:
    """Find the coordinates that best predict the others' linear residuals or their magnitudes."""
    dim = points.shape[1]
    x = _standardize_columns(points, weights)
    residuals = np.linalg.solve(_compute_covariance(x, weights), x.T).T
    residuals = _standardize_columns(residuals, weights)
    x = _standardize_columns(_clip_z_scores(x), weights)
    residuals = _standardize_columns(_clip_z_scores(residuals), weights)
    log_magnitudes = _standardize_columns(np.log(residuals**2 + _LOG_OFFSET), weights)
    quadratic_terms = _standardize_columns(x**2 - x * (weights @ x**3), weights)
    scale_correlations = x.T * weights @ log_magnitudes
    loc_correlations = quadratic_terms.T * weights @ residuals
    explained = scale_correlations**2 + loc_correlations**2
    scores = explained.sum(1) - np.diag(explained) - _NOISE_SCORE_PER_DIM * dim / ess
    candidates = np.argsort(-scores)[: min(MAX_TRANSFORMS, dim // 2)]
    return candidates[scores[candidates] > max(_MIN_SCORE, _MIN_RELATIVE_SCORE * scores.max())]


def _select_transform(
    points: np.ndarray, weights: np.ndarray, ess: float, index: int, dependent_indices: np.ndarray
) -> ConditionalAffine | None:
    """Select the axis-aligned transform, the rotated one or neither, by penalized entropy."""
    best = None
    best_cost = _compute_gaussian_entropy(points, weights) - _MIN_ENTROPY_GAIN
    rotation_options = (False, True) if len(dependent_indices) > 1 else (False,)
    for rotate in rotation_options:
        transform = _fit_transform(points, weights, ess, index, dependent_indices, rotate=rotate)
        transformed, log_jacobian = transform.inverse(points)
        # The Gaussian fit already includes a linear location and a constant scale.
        parameter_count = float(np.count_nonzero(transform.loc_coefficients[2:]))
        parameter_count += np.count_nonzero(transform.log_scale_coefficients[1:])
        if rotate:
            parameter_count += len(dependent_indices) ** 2 / 2
        entropy = _compute_gaussian_entropy(transformed, weights) + weights @ log_jacobian
        cost = entropy + parameter_count / ess
        if cost < best_cost:
            best = transform
            best_cost = cost
    return best


def _fit_transform(
    points: np.ndarray,
    weights: np.ndarray,
    ess: float,
    index: int,
    dependent_indices: np.ndarray,
    *,
    rotate: bool,
) -> ConditionalAffine:
    """Regress the location and the scale of the dependent coordinates on coordinate `index`."""
    center = weights @ points[:, index]
    signed_std = np.sqrt(weights @ (points[:, index] - center) ** 2)
    t = (points[:, index] - center) / signed_std
    responses = points[:, dependent_indices]
    log_magnitudes = np.log(_standardize_columns(responses, weights) ** 2 + _LOG_OFFSET).sum(1)
    if (weights * t) @ log_magnitudes < 0:
        # Orient t so that a funnel's neck is at negative values, where the softplus terms vanish.
        t = -t
        signed_std = -signed_std
    basis = compute_basis(t)
    if rotate:
        log_tilt = -_clip_z_scores(t)
        for _ in range(_NUM_ROTATION_PASSES):
            rotation = _find_rotation(basis, responses, weights, log_tilt)
            loc, log_scale = fit_location_scale(basis, responses @ rotation, ess * weights)
            deviations = basis @ log_scale - weights @ basis @ log_scale
            log_tilt = -2 * np.clip(deviations, -_MAX_LOG_SCALE_TILT, _MAX_LOG_SCALE_TILT).mean(1)
    else:
        rotation = np.eye(len(dependent_indices))
        loc, log_scale = fit_location_scale(basis, responses, ess * weights)
    axes = np.linalg.inv(rotation)
    return ConditionalAffine(index, dependent_indices, center, signed_std, loc, log_scale, axes)


def _find_rotation(
    basis: np.ndarray, responses: np.ndarray, weights: np.ndarray, log_tilt: np.ndarray
) -> np.ndarray:
    """Find `(r, r)` axes that decorrelate the residuals in both the neck and the mouth of a funnel.

    `log_tilt`, `(m,)`, is large for the points in the neck.
    """
    neck = _compute_residual_covariance(basis, responses, weights * np.exp(log_tilt))
    mouth_weights = weights * np.exp(-_clip_z_scores(log_tilt))
    mouth = _compute_residual_covariance(basis, responses, mouth_weights)
    return linalg.eigh(neck, neck + mouth)[1]


def _compute_residual_covariance(
    basis: np.ndarray, responses: np.ndarray, weights: np.ndarray
) -> np.ndarray:
    root_weights = np.sqrt(weights)[:, None]
    coefficients = np.linalg.lstsq(root_weights * basis, root_weights * responses)[0]
    return _compute_covariance(responses - basis @ coefficients, weights)


def _clip_z_scores(z_scores: np.ndarray) -> np.ndarray:
    return np.clip(z_scores, -_MAX_Z_SCORE, _MAX_Z_SCORE)


def _standardize_columns(columns: np.ndarray, weights: np.ndarray) -> np.ndarray:
    centered = columns - weights @ columns
    return centered / (np.sqrt(weights @ centered**2) + _TINY)


def _compute_covariance(columns: np.ndarray, weights: np.ndarray) -> np.ndarray:
    covariance = np.atleast_2d(np.cov(columns.T, aweights=weights, ddof=0))
    return covariance + np.diag(_RELATIVE_JITTER * np.diag(covariance) + _TINY)


def _compute_gaussian_entropy(points: np.ndarray, weights: np.ndarray) -> float:
    """Compute the entropy of the moment-matched Gaussian, up to an additive constant."""
    return float(np.linalg.slogdet(_compute_covariance(points, weights))[1] / 2)
