"""Detects and serializes TensorFlow Probability (TFP) objects. TFP is imported lazily."""

import inspect
from types import ModuleType
from typing import Any, Protocol

import keras
import numpy as np

from keras_pmd._arrays import Config, Data, Tensor, to_numpy


class Distribution(Protocol):
    """The structural type of a TFP distribution, for annotations that must not import TFP."""

    def log_prob(self, value: Tensor) -> Tensor: ...


def import_tfp() -> ModuleType:
    """Import `tensorflow_probability`, or raise an `ImportError` with the installation command."""
    try:
        import tensorflow_probability
    except ImportError as error:
        raise ImportError(
            "This operation requires `tensorflow_probability`, which could not be imported. Run "
            "`pip install '.[tfp]'` in the project directory."
        ) from error
    return tensorflow_probability


def is_tfp(value: object) -> bool:
    """Return whether `value` is a TFP object or class, without importing TFP."""
    cls = value if isinstance(value, type) else type(value)
    return any(base.__module__.startswith("tensorflow_probability.") for base in cls.__mro__)


def require_tensorflow(argument: str) -> None:
    """Raise unless the backend is TensorFlow. `argument` names the argument that uses TFP."""
    if keras.config.backend() != "tensorflow":
        raise ValueError(
            f"`{argument}` can be a TFP distribution only on the TensorFlow backend. Received: "
            f"backend {keras.config.backend()!r}. Set KERAS_BACKEND=tensorflow."
        )


def to_config(value: Any) -> Any:
    """Convert a TFP distribution or bijector, or a constructor argument of one, to JSON data."""
    if is_tfp(value):
        return _serialize_tfp_object(value)
    if isinstance(value, list | tuple):
        return [to_config(item) for item in value]
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if hasattr(value, "as_numpy_dtype"):  # a `tf.DType`
        return value.name
    if not (isinstance(value, np.ndarray | np.generic) or keras.ops.is_tensor(value)):
        raise _make_serialization_error(f"an argument of type {type(value).__name__}")
    array = to_numpy(value)
    return {"values": array.tolist(), "dtype": array.dtype.name}


def from_config(config: Any) -> Any:
    """Reconstruct the value that `to_config` converted to `config`."""
    if isinstance(config, list | tuple):
        return [from_config(item) for item in config]
    if not isinstance(config, dict):
        return config
    if "values" in config:
        return np.array(config["values"], config["dtype"])
    arguments = {key: from_config(item) for key, item in config["arguments"].items()}
    return _get_tfp_class(config["module"], config["name"])(**arguments)


def _serialize_tfp_object(value: Data) -> Config:
    """Return the class name and non-default arguments of `value`, if they reconstruct it."""
    module_name = "distributions" if hasattr(value, "log_prob") else "bijectors"
    class_name = type(value).__name__.lstrip("_")
    _get_tfp_class(module_name, class_name)  # raises for a user-defined subclass
    parameters = inspect.signature(type(value).__init__).parameters
    arguments = {
        key: to_config(item)
        for key, item in value.parameters.items()
        if key in parameters and key != "parameters" and item is not parameters[key].default
    }
    config = {"module": module_name, "name": class_name, "arguments": arguments}
    try:
        from_config(config)
    except (TypeError, ValueError) as error:
        raise _make_serialization_error(
            f"a {class_name} that cannot be reconstructed from its `parameters`"
        ) from error
    return config


def _get_tfp_class(module_name: str, class_name: str) -> type:
    """Look up a built-in TFP distribution or bijector, the only classes a saved file may name."""
    tfp = import_tfp()
    module, base_class = {
        "distributions": (tfp.distributions, tfp.distributions.Distribution),
        "bijectors": (tfp.bijectors, tfp.bijectors.Bijector),
    }[module_name]
    cls = getattr(module, class_name, None)
    if not (isinstance(cls, type) and issubclass(cls, base_class)):
        raise _make_serialization_error(f"a {class_name}, which is not in `tfp.{module_name}`")
    return cls


def _make_serialization_error(received: str) -> ValueError:
    return ValueError(
        "To be saved, a TFP `prior` must consist of TFP's built-in distributions and bijectors, "
        f"and numbers. Received: {received}. Implement the prior as a subclass of "
        "`keras_pmd.priors.Prior`, or use `save_weights`."
    )
