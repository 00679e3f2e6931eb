"""The base class of location-scale families, and helpers for per-feature parameters."""

from collections.abc import Callable, Mapping

import keras
import numpy as np
from keras import ops
from numpy.typing import ArrayLike

from keras_pmd._arrays import Config, Nest, Shape, Tensor, get_row_shape, to_numpy
from keras_pmd._checks import check_choice
from keras_pmd._saving.likelihoods import load_scale_variables
from keras_pmd.distributions.likelihoods.base import Family

MIN_SCALE = 1e-4  # bounds a scale that is not fixed, so a constant column has a finite density
MAX_TABULAR_WIDTH = 256  # a larger row is treated like an image, whose features share one scale
MAX_CHANNELS = 16  # a longer last axis is treated as spatial
# Adam changes a weight by about one learning rate per step, which is too slow for a parameter in
# log space. Such a parameter is therefore this multiple of its weight.
LOG_SCALE_GAIN = 5.0

_MAX_RESOLUTION = 1.0  # the spacing of integers; a larger gap is not attributed to quantization
_RELATIVE_TIE_TOLERANCE = 1e-5  # a smaller relative difference is float32 rounding error
_MAX_TIE_UNITS = 1e-3  # caps that tolerance for a column with a large offset, such as a timestamp
_SQRT_12 = 12**0.5  # uniform quantization error has standard deviation resolution / √12


class ScaleFamily(Family):
    """A family in which `transform_values(x)` = location + scale · noise.

    `Gaussian` documents the arguments.

    Attributes:
        source: The source of the scale: `"fixed"`, `"learned"` or `"decoder"`.
        log_scale: The trainable weight of a learned scale: log(scale / unit) / `LOG_SCALE_GAIN`.
        unit: The non-trainable factor of a learned scale, which `reset_scale` sets. With
            `shared="auto"`, it also multiplies the lower bound of a scale from the decoder.
        is_pooled: With `shared="auto"`, 1 if the features of each channel share their scale.
        resolution: The smallest nonzero difference between training values, or 0 before training.
            It determines the lower bound of a scale that is not fixed.
    """

    def __init__(
        self, scale: ArrayLike = "learned", shared: bool | str | None = None, **kwargs: object
    ) -> None:
        super().__init__(**kwargs)
        if isinstance(scale, str):
            self.source = check_choice("scale", scale, ("learned", "decoder"))
        else:
            self.source = "fixed"
            self.fixed_scale = to_positive_array("scale", scale)
        self.shared = (
            check_choice("shared", shared, ["auto"]) if isinstance(shared, str) else shared
        )
        if self.source == "decoder":
            self.num_outputs = 2
            self.output_range = "a scale of at least 0. Use a softplus activation for that output"

    def build(self, input_shape: Shape) -> None:
        shape = get_row_shape(input_shape)
        if self.source == "fixed":
            check_broadcast("scale", self.fixed_scale, shape)
            return
        is_shared = np.prod(shape) > MAX_TABULAR_WIDTH if self.shared is None else self.shared
        if self.source == "learned":
            if is_shared and self.shared != "auto":
                shape = ()
            self.log_scale = self.add_weight(shape, "zeros", name="log_scale", autocast=False)
        if self.source == "learned" or self.shared == "auto":
            self.unit = self.add_weight(shape, "ones", trainable=False, name="unit", autocast=False)
        self.resolution = add_statistic_weight(self, "resolution", shape)
        if self.shared == "auto":
            self.is_pooled = add_statistic_weight(self, "is_pooled", ())

    def update_statistics(self, x: Tensor) -> None:
        """Update `resolution`, which keeps the scale of a discrete column from collapsing to 0."""
        if self.source == "fixed" or not self.trainable:
            return
        axes = tuple(range(len(x.shape) - self.resolution.ndim))
        x = self.transform_values(x)
        differences = ops.abs(x[1:] - x[:-1])
        tolerance = _RELATIVE_TIE_TOLERANCE * ops.abs(x[1:])
        limit = _MAX_RESOLUTION
        if self.shared == "auto":  # Neither bound may depend on the data's unit or offset.
            tolerance = ops.minimum(tolerance, _MAX_TIE_UNITS * ops.convert_to_tensor(self.unit))
            limit = np.inf
        is_distinct = differences > tolerance
        batch_resolution = ops.min(ops.where(is_distinct, differences, limit), axes, initial=limit)
        batch_resolution = self._pool_features(batch_resolution, ops.min)
        previous = ops.convert_to_tensor(self.resolution)
        updated = ops.where(previous > 0, ops.minimum(previous, batch_resolution), batch_resolution)
        has_observed_pair = ops.any(differences >= 0, axes)  # the comparison is false for NaN
        is_known = ops.logical_and(has_observed_pair, updated < np.inf)
        self.resolution.assign(ops.where(is_known, updated, previous))

    def _pool_features(self, values: Tensor, reduce: Callable[..., Tensor]) -> Tensor:
        """Replace `values`, shaped like a row, by their reduction over each channel if pooled."""
        if self.shared != "auto":
            return values
        pooled = reduce(values, get_pooled_axes(tuple(values.shape)), keepdims=True)
        return ops.where(ops.convert_to_tensor(self.is_pooled) > 0, pooled, values)

    def load_own_variables(self, store: Mapping[str, Tensor]) -> None:
        load_scale_variables(self.weights, store)

    def reset_scale(self, unit: ArrayLike, is_pooled: bool = False) -> None:
        """Reinitialize a learned scale to `unit`, which also multiplies the bound `MIN_SCALE`.

        A shared scale uses the root mean square of `unit`. `is_pooled` applies to `shared="auto"`.
        """
        if self.unit.ndim == 0:
            unit = np.sqrt(np.mean(np.square(unit)))
        self.unit.assign(np.full(self.unit.shape, np.asarray(unit), self.dtype))
        if self.source == "learned":
            self.log_scale.assign(np.zeros(self.unit.shape, self.dtype))
        if self.shared == "auto":
            self.is_pooled.assign(np.array(is_pooled, self.dtype))

    @property
    def scale(self) -> np.ndarray:
        """The fixed or learned scale."""
        if self.source == "decoder":
            raise AttributeError(
                "The attribute `scale` requires a fixed or learned scale. Received: "
                "scale='decoder'. Read the scale from the decoder's second output."
            )
        return to_numpy(self._compute_scale(output=None))

    def _compute_scale(self, output: Nest) -> Tensor:
        """Compute the scale, which broadcasts to the location. Only `"decoder"` reads `output`."""
        if self.source == "fixed":
            return ops.convert_to_tensor(self.fixed_scale.astype(self.dtype))
        if not self.built and self.source == "decoder":
            return ops.maximum(output[1], MIN_SCALE)
        resolution = ops.convert_to_tensor(self.resolution)
        min_scale = MIN_SCALE
        if self.shared == "auto":
            unit = ops.convert_to_tensor(self.unit)
            resolution = ops.where(resolution > 0, resolution, unit)  # A constant feature has none.
            min_scale = MIN_SCALE * unit
        quantization_std = resolution / _SQRT_12
        if self.source == "decoder":
            return ops.maximum(output[1], min_scale + quantization_std)
        log_scale = self._pool_features(ops.convert_to_tensor(self.log_scale), ops.mean)
        return (MIN_SCALE + ops.exp(LOG_SCALE_GAIN * log_scale)) * self.unit + quantization_std

    def transform_values(self, x: Tensor) -> Tensor:
        """Map `x`, a tensor or a NumPy array, to the space of the location parameter."""
        return x

    def get_location(self, output: Nest) -> Tensor:
        """Return the location parameter from the decoder's output."""
        return output[0] if self.source == "decoder" else output

    def compute_mean(self, output: Nest) -> Tensor:
        return self.get_location(output)

    def has_uniform_support(self) -> bool:
        return True

    def find_invalid_outputs(self, output: Nest) -> Tensor | None:
        return output[1] < 0 if self.source == "decoder" else None

    def get_config(self) -> Config:
        scale = self.fixed_scale.tolist() if self.source == "fixed" else self.source
        return {**super().get_config(), "scale": scale, "shared": self.shared}


def get_pooled_axes(row_shape: tuple[int, ...]) -> tuple[int, ...]:
    """Return the axes over which a scale is pooled: all but a last axis of channels."""
    has_channels = len(row_shape) > 1 and row_shape[-1] <= MAX_CHANNELS
    return tuple(range(len(row_shape) - 1 if has_channels else len(row_shape)))


def add_statistic_weight(family: Family, name: str, shape: tuple[int, ...]) -> keras.Variable:
    """Add a zero-initialized, non-trainable weight that `family.update_statistics` assigns."""
    return family.add_weight(
        shape, "zeros", trainable=False, autocast=False, aggregation="only_first_replica", name=name
    )


def to_positive_array(name: str, value: ArrayLike) -> np.ndarray:
    """Convert the argument `name` to a float64 array, and raise unless it is positive."""
    array = np.array(value, "float64")
    if not (np.isfinite(array) & (array > 0)).all():
        raise ValueError(f"`{name}` must be positive and finite. Received: {name}={value!r}.")
    return array


def check_broadcast(name: str, value: np.ndarray, row_shape: tuple[int, ...]) -> None:
    """Raise unless the argument `name` broadcasts to `row_shape`."""
    trailing_sizes = zip(value.shape[::-1], row_shape[::-1], strict=False)
    has_mismatch = any(size not in (1, expected) for size, expected in trailing_sizes)
    if value.ndim > len(row_shape) or has_mismatch:
        raise ValueError(
            f"`{name}` must be a number or broadcast to a row of `x`, {row_shape}. Received: "
            f"shape {value.shape}. For one value per row in ALMOND, pass it to `Observations`."
        )
