"""The likelihood of a table's numeric columns: a logistic distribution integrated over bins."""

from collections.abc import Mapping, Sequence
from typing import Self

import numpy as np
from keras import ops

from keras_pmd._arrays import Config, Nest, Tensor, to_numpy
from keras_pmd._saving.serialization import register
from keras_pmd._saving.tables import migrate_binned_config
from keras_pmd.distributions.likelihoods.scaled import ScaleFamily
from keras_pmd.tables.transform import ColumnTransform

MIN_NOISE_STD = 0.02  # in standard deviations of the column
UNIT_VARIANCE_SCALE = 3**0.5 / np.pi  # the logistic scale at which the variance is 1
UNBOUNDED_WIDTH = 1e4  # replaces infinity in standardized units, and keeps gradients finite
BOUND_TOLERANCE = 1e-5  # absorbs the float32 rounding of a standardized bound
MAX_LINEARIZED_WIDTH = 0.01  # below this, a difference of asinh values loses too many digits
QUADRATURE_NODE_COUNT = 8


def _compute_quadrature_nodes() -> np.ndarray:
    """Return equally weighted quantiles with the variance of the standard logistic distribution."""
    probabilities = (np.arange(QUADRATURE_NODE_COUNT) + 0.5) / QUADRATURE_NODE_COUNT
    quantiles = np.log(probabilities / (1 - probabilities))
    return quantiles / quantiles.std() / UNIT_VARIANCE_SCALE


QUADRATURE_NODES = _compute_quadrature_nodes()


@register
class Binned(ScaleFamily):
    """The probability that a logistic variable falls in the bin of each value.

    x is standardized by each column's `ColumnTransform`, and the decoder returns
    `[location, scale]` in the same units. The bin of a value at a bound extends to infinity. One
    family therefore covers counts, ratings, zero-inflated amounts and real values, and its density
    is always finite.

    Args:
        bin_parameters: One value for each column under each of these keys: `asinh_mean` and
            `asinh_std`, as in `ColumnTransform`; `half_step`, half the bin width divided by the
            linear threshold; `low` and `high`, the standardized range; and `has_lower_bound` and
            `has_upper_bound`, each 0 or 1.
    """

    def __init__(self, bin_parameters: Mapping[str, Sequence[float]], **kwargs: object) -> None:
        super().__init__("decoder", None, **kwargs)
        self.bin_parameters = {
            name: np.array(values, self.dtype) for name, values in bin_parameters.items()
        }

    @classmethod
    def from_transforms(cls, transforms: Sequence[ColumnTransform]) -> Self:
        """Construct the likelihood of the columns that have these transforms."""
        columns = [_compute_bin_parameters(transform) for transform in transforms]
        return cls({name: [column[name] for column in columns] for name in columns[0]})

    def update_statistics(self, x: Tensor) -> None:
        """Skip the estimation of each column's resolution, which `bin_parameters` provides."""

    def log_density(self, x: Tensor, output: Nest) -> Tensor:
        below, above = self._compute_bin_extents(x)
        residual = x - output[0]
        scale = self._compute_scale(output)
        # σ(b) − σ(a) = σ(b) σ(−a) (1 − exp(a − b)), which is accurate in both tails.
        log_cdf = ops.log_sigmoid((residual + above) / scale)
        log_survival = ops.log_sigmoid((below - residual) / scale)
        return log_cdf + log_survival + ops.log(-ops.expm1(-(below + above) / scale))

    def compute_mean(self, output: Nest) -> Tensor:
        """Return the mean before the asinh transform, where averaging is linear in column units."""
        asinh_mean, asinh_std, low, high = self._get_parameters(
            "asinh_mean", "asinh_std", "low", "high"
        )
        scale = self._compute_scale(output)
        points = [
            ops.minimum(ops.maximum(output[0] + float(node) * scale, low), high)
            for node in QUADRATURE_NODES
        ]
        return sum(ops.sinh(asinh_mean + asinh_std * point) for point in points) / len(points)

    def compute_point_estimate(self, mean: Tensor) -> Tensor:
        """Convert a result of `compute_mean` to standardized units."""
        asinh_mean, asinh_std = self._get_parameters("asinh_mean", "asinh_std")
        return (ops.arcsinh(mean) - asinh_mean) / asinh_std

    def format_mean(self, mean: Tensor) -> Tensor:
        return self.compute_point_estimate(mean)

    def draw(self, output: Nest, rng: np.random.Generator) -> np.ndarray:
        """Sample within the training range, reflecting at an extreme that is not a bound."""
        location, scale = to_numpy((output[0], self._compute_scale(output)))
        low = self.bin_parameters["low"]
        high = self.bin_parameters["high"]
        reflects_at_low = self.bin_parameters["has_lower_bound"] == 0
        reflects_at_high = self.bin_parameters["has_upper_bound"] == 0
        samples = rng.logistic(location, scale, location.shape)
        samples = np.where((samples < low) & reflects_at_low, 2 * low - samples, samples)
        samples = np.where((samples > high) & reflects_at_high, 2 * high - samples, samples)
        return samples.clip(low, high)

    def get_config(self) -> Config:
        bin_parameters = {name: values.tolist() for name, values in self.bin_parameters.items()}
        return {"name": self.name, "trainable": self.trainable, "bin_parameters": bin_parameters}

    @classmethod
    def from_config(cls, config: Config) -> Self:
        return cls(**migrate_binned_config(config))

    def _get_parameters(self, *names: str) -> list[Tensor]:
        return [ops.convert_to_tensor(self.bin_parameters[name]) for name in names]

    def _compute_scale(self, output: Nest) -> Tensor:
        std = MIN_NOISE_STD + ops.minimum(output[1], UNBOUNDED_WIDTH)
        return float(UNIT_VARIANCE_SCALE) * std

    def _compute_bin_extents(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Return the distances from `x` to its bins' lower and upper edges, shaped like `x`."""
        asinh_mean, asinh_std, half_step = self._get_parameters(
            "asinh_mean", "asinh_std", "half_step"
        )
        low, high, has_lower_bound, has_upper_bound = self._get_parameters(
            "low", "high", "has_lower_bound", "has_upper_bound"
        )
        asinh_values = asinh_mean + asinh_std * x
        scaled_values = ops.sinh(asinh_values)
        linearized = half_step / ops.cosh(asinh_values) / asinh_std

        def compute_extent(shift: Tensor) -> Tensor:
            exact = ops.abs(ops.arcsinh(scaled_values + shift) - asinh_values) / asinh_std
            return ops.where(linearized < MAX_LINEARIZED_WIDTH, linearized, exact)

        is_at_lower_bound = (has_lower_bound > 0) & (x <= low + BOUND_TOLERANCE)
        is_at_upper_bound = (has_upper_bound > 0) & (x >= high - BOUND_TOLERANCE)
        below = ops.where(is_at_lower_bound, UNBOUNDED_WIDTH, compute_extent(-half_step))
        above = ops.where(is_at_upper_bound, UNBOUNDED_WIDTH, compute_extent(half_step))
        return below, above


def _compute_bin_parameters(transform: ColumnTransform) -> dict[str, float]:
    low, high = transform.transform(np.array(transform.value_range))
    return {
        "asinh_mean": transform.asinh_mean,
        "asinh_std": transform.asinh_std,
        "half_step": transform.bin_width / transform.linear_threshold / 2,
        "low": low,
        "high": high,
        "has_lower_bound": transform.is_bounded[0],
        "has_upper_bound": transform.is_bounded[1],
    }
