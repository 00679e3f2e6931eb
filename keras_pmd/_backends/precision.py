"""Enables 64-bit tensors temporarily. By default, Keras downcasts them to 32 bits."""

import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import keras

from keras_pmd._arrays import Tensor
from keras_pmd._backends import backend

_CONFIG_LOCK = threading.RLock()  # `keras.config` is global, so threads must not interleave changes


@contextmanager
def enable_double_precision(floats: bool) -> Iterator[None]:
    """Preserve 64-bit dtypes inside the context. With `floats=True`, `floatx` is float64 too."""
    with _CONFIG_LOCK, backend.enable_x64():
        previous_mode = keras.config.x64_mode()
        previous_floatx = keras.config.floatx()
        _set_precision_config("explicit_x64", "float64" if floats else previous_floatx)
        try:
            yield
        finally:
            _set_precision_config(previous_mode, previous_floatx)


def wrap_double_precision(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """Wrap `function` so that it can use 64-bit tensors in its forward and backward passes."""
    return backend.wrap_x64_gradient(enable_double_precision(floats=False)(function))


def _set_precision_config(x64_mode: str, floatx: str) -> None:
    with warnings.catch_warnings():
        # Keras warns if `x64_mode` differs from JAX's x64 flag, which is intended here.
        warnings.filterwarnings("ignore", ".*x64_mode")
        keras.config.set_x64_mode(x64_mode)
    keras.config.set_floatx(floatx)
