"""Fits the standardizing transform of a numeric column, with its grid and its bounds."""

from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np

from keras_pmd._arrays import Config

SCALES = ("linear", "log")

# Choosing the scale.
MIN_LOG_SCALE_GAIN = 0.5  # nats per value by which the log scale must beat the linear scale
LOG_SCALE_PENALTY = 4  # further nats in total, for the two parameters that the log scale selects
LINEAR_THRESHOLD_RATIO = 100.0  # a threshold of this many data ranges makes asinh linear
ENDPOINT_THRESHOLD_EXPONENTS = range(-6, 3)  # candidates are 2**exponent median deviations
MEDIAN_THRESHOLD_EXPONENTS = range(3)
MAX_QUANTILE_COUNT = 2048  # limits the cost of scoring the candidates
MAX_ASINH = 30.0  # keeps an extreme outlier finite in float32

# An extreme value is a bound if it has a point mass of at least this fraction and this count.
MIN_POINT_MASS_FRACTION = 0.02
MIN_POINT_MASS_COUNT = 3
IQR_TO_WIDTH = 1.5  # the width of a uniform distribution about as dense as the data

# A column is restricted to its observed levels if they are few and almost none is a singleton.
MAX_LEVEL_COUNT = 20
MAX_SINGLETON_FRACTION = 0.01

# Detecting a grid.
MAX_DECIMALS = 6
MAX_EXACT_INTEGER = 2**53  # in float64
MAX_GRID_POINTS = 1e6  # a finer grid could fit continuous values by chance
GRID_TOLERANCE = 0.01  # in steps
CONTINUOUS_BIN_WIDTH = 1e-3  # relative to the column's scale; too narrow to affect the density
BOUND_TOLERANCE = 1e-3  # in bin widths


class _AsinhCandidate(NamedTuple):
    center: float
    linear_threshold: float


@dataclass(frozen=True)
class ColumnTransform:
    """The map u = (asinh((x − center) / linear_threshold) − asinh_mean) / asinh_std.

    The map is linear within `linear_threshold` of `center` and logarithmic beyond, and u has mean 0
    and variance 1. It is fitted in float64 and from ratios, so u is invariant to the column's unit
    and origin.

    Attributes:
        value_range: The minimum and maximum of the training values.
        is_bounded: Whether the minimum and the maximum have a point mass, as zeros often do.
        point_mass_widths: The bin width at each bound; see `_compute_point_mass_widths`.
        step: The spacing of the grid that the values lie on, or 0 if there is none.
        decimals: The number of decimal places that represents every value, if there is one.
        levels: The distinct values if there are few, and otherwise empty.
    """

    center: float
    linear_threshold: float
    asinh_mean: float
    asinh_std: float
    value_range: tuple[float, float]
    is_bounded: tuple[bool, bool]
    point_mass_widths: tuple[float, float]
    step: float
    decimals: int | None
    levels: tuple[float, ...]

    @classmethod
    def fit(cls, x: np.ndarray, scale: str | None = None) -> Self:
        """Fit the transform.

        Args:
            x: `(rows,)` finite values, at least two of them distinct.
            scale: One of `SCALES`, or `None` to select it by likelihood.
        """
        unique_values, counts = np.unique(x, return_counts=True)
        extremes = unique_values[[0, -1]]
        extreme_counts = counts[[0, -1]]
        value_range = (float(extremes[0]), float(extremes[1]))
        is_bounded = extreme_counts >= max(MIN_POINT_MASS_FRACTION * len(x), MIN_POINT_MASS_COUNT)
        decimals = _count_decimals(unique_values)
        step = _find_grid_step(unique_values, decimals)

        quantiles = _select_quantiles(x, excluded_values=extremes[is_bounded])
        center, linear_threshold = _select_asinh_parameters(quantiles, value_range, step, scale)
        asinh_values = np.arcsinh((x - center) / linear_threshold)

        point_mass_widths = (0.0, 0.0)  # integers are scored by probability, not by density
        if decimals != 0:
            point_mass_widths = _compute_point_mass_widths(x, extreme_counts * is_bounded)
        has_levels = len(unique_values) <= MAX_LEVEL_COUNT
        has_levels &= bool(np.sum(counts == 1) <= MAX_SINGLETON_FRACTION * len(x))
        return cls(
            center=center,
            linear_threshold=linear_threshold,
            asinh_mean=float(asinh_values.mean()),
            asinh_std=float(asinh_values.std()),
            value_range=value_range,
            is_bounded=(bool(is_bounded[0]), bool(is_bounded[1])),
            point_mass_widths=point_mass_widths,
            step=step,
            decimals=decimals,
            levels=tuple(unique_values.tolist()) if has_levels else (),
        )

    @property
    def scale(self) -> str:
        """The element of `SCALES` that describes the fitted map."""
        return "log" if self.asinh_std > 1 / LINEAR_THRESHOLD_RATIO else "linear"

    @property
    def bin_width(self) -> float:
        """The width of the interval that a value represents, in the column's units."""
        return self.step or CONTINUOUS_BIN_WIDTH * self.linear_threshold * min(self.asinh_std, 1)

    @property
    def bounds(self) -> np.ndarray:
        """The lower and upper bound of the support, infinite where there is no point mass."""
        return np.where(self.is_bounded, self.value_range, (-np.inf, np.inf))

    def compute_bin_widths(self, x: np.ndarray) -> np.ndarray:
        """Return the widths that convert each value's bin probability to a density."""
        low, high = self.bounds
        tolerance = BOUND_TOLERANCE * self.bin_width
        is_at_bound = [x <= low + tolerance, x >= high - tolerance]
        return np.maximum(np.select(is_at_bound, self.point_mass_widths), self.bin_width)

    def is_out_of_bounds(self, x: np.ndarray) -> np.ndarray:
        return np.abs(x - x.clip(*self.bounds)) > BOUND_TOLERANCE * self.bin_width

    def transform(self, x: np.ndarray) -> np.ndarray:
        """Map values in the column's units to standardized values u."""
        asinh_values = np.arcsinh((x - self.center) / self.linear_threshold)
        return (asinh_values.clip(-MAX_ASINH, MAX_ASINH) - self.asinh_mean) / self.asinh_std

    def inverse_transform(self, u: np.ndarray) -> np.ndarray:
        """Map standardized values u to the column's units."""
        asinh_values = self.asinh_mean + self.asinh_std * np.asarray(u, float)
        asinh_values = asinh_values.clip(-MAX_ASINH, MAX_ASINH)
        return self.center + self.linear_threshold * np.sinh(asinh_values)

    def round_to_grid(self, x: np.ndarray) -> np.ndarray:
        """Round to the nearest level, or to the nearest grid point within `value_range`."""
        if self.levels:
            levels = np.array(self.levels)
            midpoints = (levels[1:] + levels[:-1]) / 2
            return levels[np.searchsorted(midpoints, x)]
        low, high = self.value_range
        if self.step:
            x = low + self.step * np.round((x - low) / self.step)
        if self.decimals is not None:
            x = x.round(self.decimals)
        return x.clip(low, high)

    def to_config(self) -> Config:
        return {
            "center": self.center,
            "linear_threshold": self.linear_threshold,
            "asinh_mean": self.asinh_mean,
            "asinh_std": self.asinh_std,
            "value_range": self.value_range,
            "is_bounded": self.is_bounded,
            "point_mass_widths": self.point_mass_widths,
            "step": self.step,
            "decimals": self.decimals,
            "levels": self.levels,
        }

    @classmethod
    def from_config(cls, config: Config) -> Self:
        return cls(**config)


def _compute_point_mass_widths(x: np.ndarray, counts: np.ndarray) -> tuple[float, float]:
    """Return the bin widths that give each point mass about the density of the other values.

    A narrow bin is an equally valid density, but the number of zeros would then dominate a row's
    score. `counts`, of shape `(2,)`, holds the number of values at the lower and upper bound.
    """
    interior = np.sort(x)[counts[0] : len(x) - counts[1]]
    if not len(interior):
        return 0.0, 0.0
    interior_width = IQR_TO_WIDTH * np.ptp(np.quantile(interior, [0.25, 0.75]))
    lower_width, upper_width = interior_width * np.minimum(counts / len(interior), 1)
    return float(lower_width), float(upper_width)


def _count_decimals(values: np.ndarray) -> int | None:
    """Return the fewest decimal places that represent all `values`, or `None` if too many."""
    with np.errstate(over="ignore"):
        dtype = "float32" if (values.astype("float32") == values).all() else "float64"
    for decimals in range(MAX_DECIMALS + 1):
        if (values.round(decimals).astype(dtype) == values).all():
            return decimals
    return None


def _find_grid_step(unique_values: np.ndarray, decimals: int | None) -> float:
    """Return the spacing of the grid that the sorted `unique_values` lie on, or 0."""
    gaps = np.diff(unique_values)
    if decimals is not None and np.abs(unique_values).max() * 10.0**decimals < MAX_EXACT_INTEGER:
        integer_gaps = np.round(gaps * 10.0**decimals).astype(int)
        return float(np.gcd.reduce(integer_gaps) / 10**decimals)
    # The step need not be a short decimal: standardized counts also lie on a grid.
    multiples = np.round(gaps / gaps.min())
    step = gaps.sum() / multiples.sum()
    if multiples.sum() >= MAX_GRID_POINTS:
        return 0.0
    is_on_grid = (np.abs(gaps / step - multiples) < GRID_TOLERANCE).all()
    return float(step) if is_on_grid else 0.0


def _select_quantiles(x: np.ndarray, excluded_values: np.ndarray) -> np.ndarray:
    """Return evenly spaced order statistics of `x`, without its point masses if enough remain."""
    sorted_values = np.sort(x[~np.isin(x, excluded_values)])
    if len(np.unique(sorted_values)) <= 2:
        sorted_values = np.sort(x)
    count = min(len(sorted_values), MAX_QUANTILE_COUNT)
    return sorted_values[np.linspace(0, len(sorted_values) - 1, count).astype(int)]


def _select_asinh_parameters(
    x: np.ndarray, value_range: tuple[float, float], step: float, scale: str | None
) -> _AsinhCandidate:
    """Return the center and linear threshold under which `x` is closest to normal."""
    median = float(np.median(x))
    low, high = value_range
    linear = _AsinhCandidate(median, LINEAR_THRESHOLD_RATIO * (high - low))
    if scale == "linear":
        return linear
    deviation = float(np.median(np.abs(x[x != median] - median)))
    # A center at an extreme removes skew, and a center at the median shortens both tails.
    candidates = [
        _AsinhCandidate(center, max(deviation * 2.0**exponent, step))
        for center, exponents in (
            (low, ENDPOINT_THRESHOLD_EXPONENTS),
            (high, ENDPOINT_THRESHOLD_EXPONENTS),
            (median, MEDIAN_THRESHOLD_EXPONENTS),
        )
        for exponent in exponents
    ]
    best = max(candidates, key=lambda candidate: _compute_log_likelihood(x, candidate))
    gain = _compute_log_likelihood(x, best) - _compute_log_likelihood(x, linear)
    if scale == "log" or gain > MIN_LOG_SCALE_GAIN + LOG_SCALE_PENALTY / len(x):
        return best
    return linear


def _compute_log_likelihood(x: np.ndarray, candidate: _AsinhCandidate) -> float:
    """Return the mean log-likelihood, up to a constant, of a normal fitted after the transform."""
    scaled = (x - candidate.center) / candidate.linear_threshold
    log_std = np.log(np.arcsinh(scaled).std() * candidate.linear_threshold)
    return float(-log_std - np.log(np.hypot(1, scaled)).mean())
