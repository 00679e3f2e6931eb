"""Migrates the pickled state of a `Posterior` from formats 1 to 3.

Those formats stored the instance dictionary, without a version and with private classes in it.
"""

import numpy as np
from scipy import special

from keras_pmd._arrays import LOG_2PI, Config, get_density_dtype
from keras_pmd._saving.legacy_pickles import (
    LegacyRecord,
    register_legacy_classes,
    register_legacy_name,
)
from keras_pmd._saving.versions import check_format_version

_LEGACY_CLASSES = {
    "keras_pmd.inference.kde": ["Density"],  # format 1
    "keras_pmd.posterior.density": ["Density"],
    "keras_pmd.posterior.parameters": ["Parameters"],
    "keras_pmd.posterior.warp": ["Bend", "Warp"],
}
_BEND_KEYS = (  # format 4's key for each field of a `Bend`, in order
    "conditioning_index",
    "dependent_indices",
    "center",
    "signed_std",
    "loc",
    "log_scale",
    "axes",
)

# The settings of format 1's kernel density estimate (KDE), which determine its `log_prob`.
_BANDWIDTH_RATIO = 0.7  # the bandwidth at level k is this value to the power k
_INITIAL_LEVEL = 2
_MAX_LEVEL = 25
_MAX_HELD_OUT_POINTS = 256
_OUTLIER_FRACTION = 0.05  # of the held-out points, which one broad Gaussian explains
_MIN_SHRINKAGE = 1e-10
_RELATIVE_JITTER = 1e-14
_GAUSSIAN_DF = 1e8  # a t distribution with these degrees of freedom stands in for a Gaussian


def register_legacy_posterior_classes(posterior_class: type) -> None:
    """Make the class names in old pickles resolvable."""
    register_legacy_classes(_LEGACY_CLASSES)
    register_legacy_name("keras_pmd.inference.pmd", "Posterior", posterior_class)


def migrate_posterior_state(state: Config) -> Config:
    """Check the version of a pickled state, and return it with the keys of the current format."""
    if "format_version" not in state:
        if "_parameters" in state:
            return _migrate_formats_2_and_3(state)
        if "particles" in state and "points" not in state:
            return _migrate_format_1(state)
    check_format_version(state.get("format_version"))
    return state


def _migrate_formats_2_and_3(state: Config) -> Config:
    parameters: LegacyRecord = state["_parameters"]
    source, dtype = parameters.fields
    (bends,) = parameters.attributes["warp"].fields
    density = state["_kernels"].attributes
    points, log_weights = state["_draws"]
    return {
        **_migrate_shared_entries(state, state["flat_particles"]),
        "log_evidence_error": state["log_evidence_error"],
        "notes": state["notes"],
        "prior": {
            "source": source,
            "dtype": dtype,
            "is_noncentered": parameters.attributes["_standardize"],
            "reparameterization": [
                dict(zip(_BEND_KEYS, bend.fields, strict=True)) for bend in bends
            ],
        },
        "mean_error": state["_mean_error"],
        "points": points,
        "log_weights": log_weights,
        "mixture": {key: density[key] for key in ("log_weights", "means", "factors", "tails")},
        "is_mixture_fitted": False,
    }


def _migrate_format_1(state: Config) -> Config:
    """Format 1 had only unconstrained vector priors, and no Monte Carlo error estimates."""
    has_weight = state["weights"] > 0
    points = state["particles"][has_weight]
    log_weights = np.log(state["weights"][has_weight])
    means, factor = _fit_kde(points, log_weights, _select_bandwidth_level(points, log_weights))
    return {
        **_migrate_shared_entries(state, state["particles"]),
        "log_evidence_error": np.nan,
        "notes": [],
        "prior": {
            "source": state["prior"],
            "dtype": get_density_dtype(),
            "is_noncentered": False,
            "reparameterization": [],
        },
        "mean_error": np.full(points.shape[1], np.nan),
        "points": points,
        "log_weights": log_weights,
        "mixture": {
            "log_weights": log_weights if len(means) > 1 else np.zeros(1),
            "means": means,
            "factors": np.broadcast_to(factor, (len(means), *factor.shape)),
            "tails": [(1.0, _GAUSSIAN_DF)],
        },
        "is_mixture_fitted": True,
    }


def _migrate_shared_entries(state: Config, particles: np.ndarray) -> Config:
    """Formats 1 to 3 computed the moments from the weighted particles."""
    weights = state["weights"]
    mean = weights @ particles
    return {
        "particles": particles,
        "weights": weights,
        "log_evidence": state["log_evidence"],
        "ess_history": state["ess_history"],
        "moves": state["moves"],
        "mean": mean,
        "std": np.sqrt(weights @ (particles - mean) ** 2),
    }


def _fit_kde(
    points: np.ndarray, log_weights: np.ndarray, level: int
) -> tuple[np.ndarray, np.ndarray]:
    """Fit a Gaussian KDE with Liu and West's shrinkage, which at level 0 is a single Gaussian.

    Returns:
        The kernels' means, `(m, d)` or `(1, d)`, and their shared covariance factor, `(d, d)`.
    """
    weights = special.softmax(log_weights)
    mean = weights @ points
    covariance = (points - mean).T * weights @ (points - mean)
    shrinkage = 1.0 if 1 / (weights @ weights) < 2 * len(mean) else _MIN_SHRINKAGE
    variances = np.diag(covariance) + _RELATIVE_JITTER * (mean**2 + _RELATIVE_JITTER)
    factor = np.linalg.cholesky((1 - shrinkage) * covariance + shrinkage * np.diag(variances))
    if level == 0:
        return mean[None], factor
    bandwidth = _BANDWIDTH_RATIO**level
    return mean + np.sqrt(1 - bandwidth**2) * (points - mean), bandwidth * factor


def _compute_kde_log_prob(
    queries: np.ndarray, points: np.ndarray, log_weights: np.ndarray, level: int
) -> np.ndarray:
    means, factor = _fit_kde(points, log_weights, level)
    inverse = np.linalg.inv(factor).T
    whitened_means = means @ inverse
    squared_distances = [np.square(query - whitened_means).sum(1) for query in queries @ inverse]
    kernel_log_weights = special.log_softmax(log_weights) if level else 0.0
    log_normalizer = np.linalg.slogdet(factor)[1] + len(factor) / 2 * LOG_2PI
    log_terms = kernel_log_weights - np.array(squared_distances) / 2
    return special.logsumexp(log_terms, axis=1) - log_normalizer


def _select_bandwidth_level(points: np.ndarray, log_weights: np.ndarray) -> int:
    """Maximize the log-likelihood of the last points, which are held out, by local search."""
    split = len(points) - min(_MAX_HELD_OUT_POINTS, len(points) // 2)
    held_out_weights = special.softmax(log_weights[split:])

    def compute_log_prob(level: int) -> np.ndarray:
        return _compute_kde_log_prob(points[split:], points[:split], log_weights[:split], level)

    outlier_log_prob = compute_log_prob(0) + np.log(_OUTLIER_FRACTION)
    scores: dict[int, float] = {}
    best = _INITIAL_LEVEL
    while True:
        neighbors = {max(best - 1, 0), best, min(best + 1, _MAX_LEVEL)} - scores.keys()
        if not neighbors:
            return best
        for level in neighbors:
            inlier_log_prob = compute_log_prob(level) + np.log1p(-_OUTLIER_FRACTION)
            scores[level] = held_out_weights @ np.logaddexp(inlier_log_prob, outlier_log_prob)
        best = max(scores, key=scores.__getitem__)
