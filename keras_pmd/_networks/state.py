"""Non-trainable state that a layer updates inside a training step."""

from collections.abc import Mapping

import keras
import numpy as np

from keras_pmd._arrays import Shape, Tensor


def add_state_weight(
    layer: keras.Layer, name: str, shape: Shape, value: float = 0.0, dtype: str | None = None
) -> keras.Variable:
    """Add a weight filled with `value`. With several replicas, the first one's update is kept."""
    return layer.add_weight(
        shape,
        keras.initializers.Constant(value),
        dtype,
        trainable=False,
        autocast=False,
        aggregation="only_first_replica",
        name=name,
    )


def load_optional_value(
    variable: keras.Variable, store: Mapping[str, Tensor], key: str, default: float
) -> None:
    """Assign `store[key]`, or `default` if the weights were saved by a model without that state."""
    stored_keys = store.keys()  # Keras' stores do not implement `in`
    value = store[key] if key in stored_keys else np.full(variable.shape, default, variable.dtype)
    variable.assign(value)
