"""Fits the map from out-of-fold scores to class probabilities.

Two classes use Platt's sigmoid ("Probabilistic Outputs for Support Vector Machines"). More classes
use a softmax of linearly mixed scores. Weak priors keep both finite on separable data.
"""

from typing import NamedTuple

import numpy as np
from scipy.optimize import minimize

from keras_pmd.classifiers.cross_validation import CalibrationData
from keras_pmd.classifiers.links import ProbabilityLink, SigmoidLink, SoftmaxLink

# The rate of the gamma prior, of shape 2, on the standard deviation of the logits.
_LOGIT_STD_PRIOR_RATE = 0.3
# That rate doubles at this sample size, since the MAP estimate is overconfident on few rows.
_SMALL_SAMPLE_SIZE = 20
# The scale of the Cauchy prior on each bias.
_BIAS_PRIOR_SCALE = 0.5
# The limit on the prior variance of the mixing correction, for scores of unit variance.
_MAX_MIXING_PRIOR_VARIANCE = 0.5
# The mixing correction has little effect on the log loss beyond this relative tolerance.
_MIXING_OPTIONS = {"maxiter": 100, "ftol": 1e-4}
# Above this number of rows, binary scores are pooled in histogram bins for speed.
_MAX_UNBINNED_ROWS = 4000
_NUM_BINS = 1000
# These prevent division by zero when all scores are equal.
_VARIANCE_EPSILON = 1e-6
_RANGE_EPSILON = 1e-12
# Logits are clipped here, since `exp` is slow when it underflows.
_MIN_LOGIT = -60

_MAX_NEWTON_STEPS = 100
# Newton's method stops when no step is predicted to lower the loss by this many nats.
_MIN_NEWTON_DECREMENT = 1e-3
# A step reduces the slope by at most this fraction, which keeps it positive.
_MAX_SLOPE_REDUCTION = 0.9
# Keeps the Hessian positive definite in spite of rounding error.
_HESSIAN_JITTER = 1e-12


class ScoreCalibration(NamedTuple):
    """The probabilities are `link(mixing @ scores + biases)`.

    Attributes:
        mixing: `(problems, problems)`; the identity for two classes.
        biases: `(problems,)`; zero for two classes.
        link: The map from mixed scores to probabilities.
    """

    mixing: np.ndarray
    biases: np.ndarray
    link: ProbabilityLink

    def mix_intercepts(self, intercepts: np.ndarray) -> np.ndarray:
        """Map the problems' intercepts to those of the mixed scores, both `(problems,)`."""
        return self.mixing @ intercepts + self.biases


def fit_calibration(data: CalibrationData, num_features: int) -> ScoreCalibration:
    """Fit a sigmoid to the scores of one problem, or a mixing matrix to those of several."""
    if data.scores.shape[1] == 1:
        return ScoreCalibration(np.eye(1), np.zeros(1), _fit_sigmoid(data))
    mixing, biases = _fit_mixing(data, num_features)
    return ScoreCalibration(mixing, biases, SoftmaxLink())


def _fit_sigmoid(data: CalibrationData) -> SigmoidLink:
    if len(data.scores) > _MAX_UNBINNED_ROWS:
        data = _bin_binary_scores(data)
    scores = data.scores[:, 0]
    class_scores = np.stack([np.zeros_like(scores), scores])
    slope, biases = _fit_slope_and_biases(class_scores, data.labels, data.weights)
    return SigmoidLink(slope, float(biases[1] - biases[0]))


def _bin_binary_scores(data: CalibrationData) -> CalibrationData:
    """Replace the rows of each class in each histogram bin by their weighted mean."""
    scores = data.scores[:, 0]
    compressed = np.arcsinh(scores)  # Keeps the bins narrow near the decision boundary.
    bins_per_unit = _NUM_BINS / (np.ptp(compressed) + _RANGE_EPSILON)
    bin_indices = ((compressed - compressed.min()) * bins_per_unit).astype(int)
    keys = 2 * bin_indices + data.labels
    total_weights = np.bincount(keys, data.weights)
    total_scores = np.bincount(keys, data.weights * scores)
    used_keys = np.flatnonzero(total_weights)
    mean_scores = total_scores[used_keys] / total_weights[used_keys]
    return CalibrationData(mean_scores[:, None], used_keys % 2, total_weights[used_keys])


def _fit_mixing(data: CalibrationData, num_features: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the matrix and the biases of softmax(matrix @ scores + biases).

    One-vs-rest scores are not comparable: a class that lies between others gets a nearly constant
    score. The matrix is a multiple of the identity plus a correction for that effect. The variance
    of the correction's normal prior grows with the ratio of classes to features.
    """
    scores = np.ascontiguousarray(data.scores.T)
    weights = data.weights
    num_classes = len(scores)
    slope, biases = _fit_slope_and_biases(scores, data.labels, weights)

    # The correction is fitted in the principal components of the standardized scores.
    mean = scores @ weights / weights.sum()
    centered = scores - mean[:, None]
    covariance = (centered * weights) @ centered.T / weights.sum()
    std = np.sqrt(covariance.diagonal() + _VARIANCE_EPSILON)
    basis = np.linalg.eigh(covariance / np.outer(std, std)).eigenvectors.T / std
    design = np.vstack([basis @ centered, np.ones(len(weights))])

    # If the scores are uninformative, a correction would only fit noise.
    signal_strength = min(1, 2 * slope * std.mean())
    max_variance = min(2 * num_classes / num_features, _MAX_MIXING_PRIOR_VARIANCE)
    correction = _fit_logit_correction(
        logits=slope * scores + biases[:, None],
        design=design,
        labels=data.labels,
        weights=weights,
        prior_variance=signal_strength**2 * max_variance,
    )
    matrix_correction = correction[:, :-1] @ basis
    matrix = slope * np.eye(num_classes) + matrix_correction
    return matrix, biases + correction[:, -1] - matrix_correction @ mean


def _fit_logit_correction(
    logits: np.ndarray,
    design: np.ndarray,
    labels: np.ndarray,
    weights: np.ndarray,
    prior_variance: float,
) -> np.ndarray:
    """Return the MAP estimate of W, `(classes, k)`, in softmax(logits + W @ design).

    `logits` is `(classes, n)` and `design` is `(k, n)`.
    """
    one_hot_labels = np.arange(len(logits))[:, None] == labels
    _, probabilities = _compute_log_loss(logits, labels, weights)
    curvature = (weights * probabilities * (1 - probabilities)) @ (design**2).T
    preconditioner = (curvature + 1 / prior_variance) ** -0.5

    def compute_loss_and_gradient(parameters: np.ndarray) -> tuple[float, np.ndarray]:
        correction = preconditioner * parameters.reshape(preconditioner.shape)
        loss, probabilities = _compute_log_loss(logits + correction @ design, labels, weights)
        loss += np.vdot(correction, correction) / (2 * prior_variance)
        residuals = weights * (probabilities - one_hot_labels)
        gradient = residuals @ design.T + correction / prior_variance
        return loss, (preconditioner * gradient).ravel()

    result = minimize(
        compute_loss_and_gradient,
        np.zeros(preconditioner.size),
        jac=True,
        method="L-BFGS-B",
        options=_MIXING_OPTIONS,
    )
    return preconditioner * result.x.reshape(preconditioner.shape)


def _fit_slope_and_biases(
    scores: np.ndarray, labels: np.ndarray, weights: np.ndarray
) -> tuple[float, np.ndarray]:
    """Return the MAP estimate for softmax(slope · scores + biases), by Newton's method.

    `scores` is `(classes, n)`. The slope has a gamma prior, and each bias has a Cauchy prior. The
    objective is therefore not convex, and on small or separable data `scipy.optimize.minimize` can
    stop at a much worse point than these majorized Newton steps do.
    """
    total_weight = weights.sum()
    mean = scores @ weights / total_weight
    variance = 2 * ((scores - mean[:, None]) ** 2).mean(axis=0) @ weights / total_weight
    std = np.sqrt(variance + _VARIANCE_EPSILON)
    slope_rate = _LOGIT_STD_PRIOR_RATE * (1 + _SMALL_SAMPLE_SIZE / total_weight) * std
    relative_scores = scores - scores[labels, np.arange(len(labels))]
    class_totals = np.bincount(labels, weights, len(scores))

    def compute_loss(parameters: np.ndarray) -> tuple[float, np.ndarray]:
        slope = parameters[0]
        biases = parameters[1:]
        logits = slope * relative_scores + biases[:, None]
        loss, probabilities = _compute_log_loss(logits, labels, weights)
        loss += slope_rate * slope - np.log(slope)
        return loss + np.log1p((biases / _BIAS_PRIOR_SCALE) ** 2).sum(), probabilities

    def compute_derivatives(
        parameters: np.ndarray, probabilities: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        slope = parameters[0]
        biases = parameters[1:]
        weighted = probabilities * weights
        predicted_totals = weighted.sum(axis=1)
        centered = relative_scores - (probabilities * relative_scores).sum(axis=0)
        # The Cauchy prior is not log-concave, so the Hessian uses its quadratic upper bound.
        bias_precision = 2 / (_BIAS_PRIOR_SCALE**2 + biases**2)
        slope_gradient = np.vdot(weighted, relative_scores) + slope_rate - 1 / slope
        bias_gradient = predicted_totals - class_totals + bias_precision * biases

        hessian = np.empty((len(parameters), len(parameters)))
        hessian[0, 0] = np.vdot(weighted, centered**2) + 1 / slope**2
        hessian[0, 1:] = np.vecdot(weighted, centered)
        hessian[1:, 0] = hessian[0, 1:]
        diagonal = predicted_totals * (1 + _HESSIAN_JITTER) + bias_precision
        hessian[1:, 1:] = np.diag(diagonal) - weighted @ probabilities.T
        return np.append(slope_gradient, bias_gradient), hessian

    initial_biases = np.log(class_totals + 1) - mean / std
    parameters = np.append(1 / std, initial_biases - initial_biases.mean())
    loss, probabilities = compute_loss(parameters)
    for _ in range(_MAX_NEWTON_STEPS):
        gradient, hessian = compute_derivatives(parameters, probabilities)
        step = -np.linalg.solve(hessian, gradient)
        step /= max(1, -step[0] / (_MAX_SLOPE_REDUCTION * parameters[0]))
        while -gradient @ step > _MIN_NEWTON_DECREMENT:  # Backtracking line search.
            trial_loss, probabilities = compute_loss(parameters + step)
            if trial_loss < loss:
                break
            step /= 2
        else:
            break  # No step with a significant decrement lowers the loss.
        parameters = parameters + step
        loss = trial_loss
    return float(parameters[0]), parameters[1:]


def _compute_log_loss(
    logits: np.ndarray, labels: np.ndarray, weights: np.ndarray
) -> tuple[float, np.ndarray]:
    """Return the weighted sum of log losses, and the softmax of `logits`, `(classes, n)`."""
    logits = logits - logits.max(axis=0)
    unnormalized = np.exp(np.maximum(logits, _MIN_LOGIT))
    normalizer = unnormalized.sum(axis=0)
    losses = np.log(normalizer) - logits[labels, np.arange(len(labels))]
    return float(weights @ losses), unnormalized / normalizer
