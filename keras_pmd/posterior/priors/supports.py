"""Bijections from unconstrained vectors onto the support of a prior."""

from typing import Any, NamedTuple, Protocol

import numpy as np
from scipy import special

LOG_LIMIT = 300.0  # larger logs and logits have zero density, so that squared values stay finite
_MIN_RELATIVE_SCALE = 1e-12  # a smaller scale vanishes in the rounding error of loc + scale · u


class SupportTransform(Protocol):
    """A bijection between `(m, k)` unconstrained points and `(m, size)` values."""

    def constrain_points(self, points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the values, and `(m, k)` terms that sum to the log Jacobian determinant."""

    def unconstrain_values(self, values: np.ndarray) -> np.ndarray:
        """Return the points, which are NaN for values outside the support."""


class AffineTransform(NamedTuple):
    """Maps u to loc + scale · u."""

    loc: np.ndarray | float = 0.0
    scale: np.ndarray | float = 1.0

    def constrain_points(self, points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        is_degenerate = np.abs(self.scale) < _MIN_RELATIVE_SCALE * np.abs(self.loc)
        values = np.where(is_degenerate, np.nan, self.loc) + self.scale * points
        return values, np.broadcast_to(np.log(self.scale), points.shape)

    def unconstrain_values(self, values: np.ndarray) -> np.ndarray:
        return (values - self.loc) / self.scale


class IntervalTransform(NamedTuple):
    """Applies a scaled sigmoid between two finite bounds, and an exponential from a single one."""

    low: np.ndarray
    high: np.ndarray

    def constrain_points(self, points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        exponential = np.exp(np.where(np.abs(points) <= LOG_LIMIT, points, np.nan))
        width = self.high - self.low
        values = self._select_by_bounds(
            both=self.low + width * exponential / (1 + exponential),
            lower=self.low + exponential,
            upper=self.high - exponential,
            neither=points,
        )
        log_jacobian = self._select_by_bounds(
            both=np.log(width) + points - 2 * np.log1p(exponential),
            lower=points,
            upper=points,
            neither=np.zeros(1),
        )
        return values, log_jacobian

    def unconstrain_values(self, values: np.ndarray) -> np.ndarray:
        log_distances = [np.log(values - self.low), np.log(self.high - values)]
        from_low, from_high = np.clip(log_distances, -LOG_LIMIT / 2, LOG_LIMIT / 2)
        return self._select_by_bounds(
            both=from_low - from_high, lower=from_low, upper=from_high, neither=values
        )

    def _select_by_bounds(
        self, *, both: np.ndarray, lower: np.ndarray, upper: np.ndarray, neither: np.ndarray
    ) -> np.ndarray:
        """Select an argument for each coordinate, according to which of its bounds are finite."""
        has_upper_bound = np.isfinite(self.high)
        return np.where(
            np.isfinite(self.low),
            np.where(has_upper_bound, both, lower),
            np.where(has_upper_bound, upper, neither),
        )


class SimplexTransform(NamedTuple):
    """Maps each group of `size` − 1 coordinates to the softmax of those logits and a zero."""

    size: int

    def constrain_points(self, points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        logits = np.pad(points.reshape(-1, self.size - 1), [(0, 0), (0, 1)])
        log_values = special.log_softmax(logits, axis=1)
        log_jacobian = log_values[:, :-1] + log_values[:, -1:] / (self.size - 1)
        return np.exp(log_values).reshape(len(points), -1), log_jacobian.reshape(points.shape)

    def unconstrain_values(self, values: np.ndarray) -> np.ndarray:
        log_values = np.maximum(np.log(values), -LOG_LIMIT).reshape(-1, self.size)
        return (log_values[:, :-1] - log_values[:, -1:]).reshape(len(values), -1)


class BijectorTransform(NamedTuple):
    """Applies a TFP bijector whose output has the event shape `shape`."""

    bijector: Any  # TFP has no type annotations
    shape: tuple[int, ...]
    dtype: type

    def constrain_points(self, points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        input_shape = tuple(self.bijector.inverse_event_shape(self.shape))
        inputs: np.ndarray = points.reshape(len(points), *input_shape).astype(self.dtype)
        values = np.asarray(self.bijector.forward(inputs), "float64").reshape(len(points), -1)
        log_jacobian = np.asarray(self.bijector.forward_log_det_jacobian(inputs, len(input_shape)))
        return values, np.broadcast_to(log_jacobian.reshape(-1, 1) / points.shape[1], points.shape)

    def unconstrain_values(self, values: np.ndarray) -> np.ndarray:
        outputs: np.ndarray = values.reshape(len(values), *self.shape).astype(self.dtype)
        points = np.asarray(self.bijector.inverse(outputs), "float64").reshape(len(values), -1)
        # A value on the boundary maps to a point whose exponential is finite in float32.
        return np.where(np.isinf(points), np.sign(points) * LOG_LIMIT / 10, points)
