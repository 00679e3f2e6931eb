"""A non-trainable standardization layer, which is set from the data before training."""

from collections.abc import Mapping

import keras
import numpy as np
from keras import ops

from keras_pmd._arrays import Config, Shape, Tensor, get_density_dtype
from keras_pmd._saving.serialization import register

# The values of `DataScale.form`. They are saved with the weights, so they must not change.
IDENTITY = 0
LOG1P = 1
LOG = 2

_LOG_EPSILON = 1e-37  # near the smallest normal float32; keeps log 0 finite


@register
class DataScale(keras.layers.Layer):
    """Computes (f(x) − offset) / scale elementwise, or offset + scale · x with `invert=True`.

    The weight `form` selects f for each feature: `IDENTITY`, `LOG1P` or `LOG`. Each call reads the
    weights, so, unlike with `keras.layers.Normalization`, new values apply to a compiled model.
    """

    def __init__(self, invert: bool = False, **kwargs: object) -> None:
        super().__init__(**{**kwargs, "dtype": get_density_dtype()})
        self.invert = invert

    def build(self, input_shape: Shape) -> None:
        row_shape = input_shape[1:]
        self.offset = self.add_weight(row_shape, "zeros", trainable=False, name="offset")
        self.scale = self.add_weight(row_shape, "ones", trainable=False, name="scale")
        self.form = self.add_weight(row_shape, "zeros", trainable=False, name="form")
        self.is_set = self.add_weight((), "zeros", trainable=False, name="is_set")

    def assign_settings(self, settings: Mapping[str, np.ndarray | float]) -> None:
        """Assign each value of `settings` to the weight of that name, and set `is_set` to 1."""
        for name, value in {**settings, "is_set": 1}.items():
            weight = getattr(self, name)
            weight.assign(np.broadcast_to(value, weight.shape).astype(self.dtype))

    def call(self, x: Tensor) -> Tensor:
        if self.invert:
            return x * self.scale + self.offset
        form = ops.convert_to_tensor(self.form)
        log_x = ops.log(ops.abs(x) + ops.where(form == LOG, _LOG_EPSILON, 1.0))
        return (ops.where(form > IDENTITY, log_x, x) - self.offset) / self.scale

    def get_config(self) -> Config:
        return {**super().get_config(), "invert": self.invert}
