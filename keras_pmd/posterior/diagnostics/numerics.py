"""Checks that the log-likelihood is a number, and is precise enough, near the posterior."""

import keras
import numpy as np
from scipy import special

from keras_pmd._arrays import Nest, to_dense
from keras_pmd.posterior.proposal.adaptive import PosteriorSample
from keras_pmd.posterior.target import PosteriorTarget

_MAX_CHECKED_ROWS = 500
_MAX_ROUNDING_PER_IQR = 3e-4  # the mean rounding error of a data column, over its IQR
_FLOAT64_RESOLUTION = 1e-17  # a smaller relative IQR is rounding error even in float64

_NUM_QUICK_DRAWS = 16
_PRIOR_CONTRACTIONS = (1, 0.1, 0.001)  # the draws of a vague prior may all overflow

# NaN is an error only inside the bulk of a non-negligible component; elsewhere it is overflow.
_NUM_NAN_PROBES = 2000
_COMPONENT_LOG_WEIGHT_RANGE = 4
_BULK_TAIL_PROBABILITY = 1e-8

_NUM_PRECISION_DRAWS = 256
_MAX_ROUNDING_PER_STD = 0.05  # the rounding error of a parameter, over its posterior std
_MIN_DISTINCT_DRAWS = 16  # with fewer, a small std is due to weight degeneracy
_NOISE_PROBE_STRIDE = 16
_NOISE_PROBE_STEP = 0.01  # in posterior standard deviations
_DIFFERENCE_ORDER = 4  # high enough to cancel the smooth part of the log density
_NOISE_GAIN = 5.6  # the median absolute fourth difference of standard normal noise
_MAX_NOISE = 0.2  # nats

_PRECISION_REMEDY = (
    "Subtract large offsets from the data and the parameters, or compute in float64 throughout: "
    "write the function in NumPy, or in `keras.ops` without float32 tensors."
)


class NumericalError(ValueError):
    """An error that float64 arithmetic may resolve."""


@np.errstate(all="ignore")
def check_float32_rounding(label: str, data: Nest) -> None:
    """Raise if rounding to float32 is not negligible against the IQR of a column of `data`."""
    for array in keras.tree.flatten(data):
        if array is None:
            continue
        rows = to_dense(array[:: 1 + array.shape[0] // _MAX_CHECKED_ROWS]).astype("float64")
        rows = rows.reshape(len(rows), -1)
        errors = np.abs(rows.astype("float32") - rows).mean(0)
        if not (errors > _MAX_ROUNDING_PER_IQR * _compute_iqr(rows)).any():
            continue
        # A column that mostly repeats one value has an IQR of zero, so use its distinct values.
        for column, error in zip(rows.T, errors, strict=True):
            distinct = np.unique(column)
            iqr = _compute_iqr(distinct)
            if error > _MAX_ROUNDING_PER_IQR * iqr > _FLOAT64_RESOLUTION * np.abs(distinct).max():
                raise NumericalError(
                    f"{label} must be accurately representable in float32, in which this model "
                    f"computes. Received: values near {np.median(distinct):g} with an "
                    f"interquartile range of {iqr:.2g}. {_PRECISION_REMEDY}"
                )


def check_prior_draws(target: PosteriorTarget) -> None:
    """Raise if the log-likelihood is NaN or −inf for all draws from the prior."""
    points = target.prior.pilot_points
    if np.isfinite(target.log_prob(points[:_NUM_QUICK_DRAWS])).any():
        return
    median = target.prior.median
    points = np.concatenate([median + scale * (points - median) for scale in _PRIOR_CONTRACTIONS])
    log_prob = target.compute_raw_log_prob(points)
    if np.isfinite(log_prob).any():
        return
    _raise_for_nan(target, points, log_prob)
    raise NumericalError(
        "`log_likelihood` must be finite for some particles. Received: -inf for all "
        f"{len(points)} draws from the prior. Choose a `prior` that covers the values of θ for "
        "which the data have a positive likelihood."
    )


@np.errstate(all="ignore")
def check_log_likelihood(sample: PosteriorSample) -> None:
    """Raise if the log-likelihood is NaN near `sample`, or is imprecise at the sample's scale."""
    if not sample.draws.compute_ess_fraction():
        return
    _check_for_nan(sample)
    points = sample.draws.resample_rows(sample.draws.flat_points, _NUM_PRECISION_DRAWS)
    _check_resolution(sample.proposal.target, points)
    _check_noise(sample, points[::_NOISE_PROBE_STRIDE])


def _compute_iqr(rows: np.ndarray) -> np.ndarray:
    lower, upper = np.quantile(rows, [0.25, 0.75], axis=0)
    return upper - lower


def _raise_for_nan(target: PosteriorTarget, points: np.ndarray, log_prob: np.ndarray) -> None:
    invalid_points = points[np.isnan(log_prob)]
    if not len(invalid_points):
        return
    values = target.prior.constrain_points(invalid_points[:1])[0]
    raise NumericalError(
        "`log_likelihood` must return finite numbers, or -inf where θ is impossible. Received: "
        f"NaN or +inf at θ = {target.prior.layout.unflatten_values(values)}. Check the data for "
        "NaN, and give each parameter a prior whose support is its set of valid values."
    )


def _check_for_nan(sample: PosteriorSample) -> None:
    proposal, draws = sample
    if draws.is_independent:
        points = draws.points[~np.isfinite(draws.log_weights)]
    else:
        points = proposal.make_defensive_mixture().sample(_NUM_NAN_PROBES, np.random.default_rng(0))
    log_weights = proposal.mixture.log_weights
    indices = np.flatnonzero(log_weights > log_weights.max() - _COMPONENT_LOG_WEIGHT_RANGE)
    whitened = proposal.mixture.select_components(indices).whiten_points(points)
    squared_distances = np.square(whitened).sum(2).min(0)
    target = proposal.target
    points = points[squared_distances < special.chdtri(target.dim, _BULK_TAIL_PROBABILITY)]
    if len(points):
        _raise_for_nan(target, points, target.compute_raw_log_prob(points))


def _check_resolution(target: PosteriorTarget, points: np.ndarray) -> None:
    """Raise if the spacing of floats is comparable to a parameter's posterior std."""
    values = target.prior.constrain_points(points)
    epsilon = target.likelihood.epsilon
    is_coarse = epsilon * np.abs(np.median(values, axis=0)) > _MAX_ROUNDING_PER_STD * values.std(0)
    if is_coarse.any() and len(np.unique(points, axis=0)) > _MIN_DISTINCT_DRAWS:
        name = target.prior.layout.get_coordinate_names()[is_coarse.argmax()]
        raise NumericalError(
            "The posterior must be wider than the rounding error of `log_likelihood`. Received: "
            f"{name}, whose median is over {_MAX_ROUNDING_PER_STD / epsilon:.0e} times its "
            f"standard deviation. {_PRECISION_REMEDY}"
        )


def _check_noise(sample: PosteriorSample, points: np.ndarray) -> None:
    """Raise if high-order differences along short lines from `(m, d)` points reveal noise."""
    target = sample.proposal.target
    mixture = sample.proposal.mixture
    components = mixture.compute_component_log_probs(mixture.whiten_points(points)).argmax(0)
    directions = np.random.default_rng(0).standard_normal(points.shape) / np.sqrt(target.dim)
    steps = _NOISE_PROBE_STEP * mixture.scale_noise(components, directions)
    lines = points[:, None] + np.arange(_DIFFERENCE_ORDER + 1)[:, None] * steps[:, None]
    log_prob = target.log_prob(lines.reshape(-1, target.dim)).reshape(len(points), -1)
    differences = np.nan_to_num(np.abs(np.diff(log_prob, _DIFFERENCE_ORDER)), posinf=0)
    noise = np.median(differences) / _NOISE_GAIN
    if noise > _MAX_NOISE:
        raise NumericalError(
            "`log_likelihood` must be a precise, deterministic function of each particle alone. "
            f"Received: noise of {noise:.2g} nats. Do not draw random numbers in it. "
            f"{_PRECISION_REMEDY}"
        )
