"""Converts the package's objects to and from the configs of a `.keras` file."""

from collections.abc import Callable, Mapping
from typing import cast

import keras

from keras_pmd._arrays import Config
from keras_pmd._checks import check_choice
from keras_pmd._saving.versions import FORMAT_VERSION, migrate_model_config

register = keras.saving.register_keras_serializable(package="keras_pmd")
serialize = keras.saving.serialize_keras_object
deserialize = keras.saving.deserialize_keras_object


def is_config(value: object) -> bool:
    """Return whether `value` is a serialized Keras object."""
    return isinstance(value, dict) and {"class_name", "config"} <= value.keys()


def deserialize_if_config[T](value: T | Config) -> T:
    """Deserialize `value` if it is a config, and return it unchanged otherwise."""
    return deserialize(value) if is_config(value) else cast(T, value)


def resolve_instance[T](
    name: str, value: object, base: type[T], by_name: Mapping[str, Callable[[], T]]
) -> T:
    """Convert the argument `name`, given as an instance, a config or a key of `by_name`."""
    if isinstance(value, base):
        return value
    if is_config(value):
        return deserialize(value)
    return by_name[check_choice(name, value, by_name)]()


def get_model_config(model: keras.Model) -> Config:
    """Return the config entries that `PMDVAE` and `ALMOND` have in common."""
    return {
        "name": model.name,
        "columns": model.columns.get_config(),
        "format_version": FORMAT_VERSION,
    }


def model_from_config[T](cls: type[T], config: Config, custom_objects: Config | None = None) -> T:
    """Construct a model of class `cls` from a config of any released format."""
    config = migrate_model_config(config)
    column_names = config.pop("columns")
    with keras.saving.custom_object_scope(custom_objects or {}):
        model: keras.Model = cls(**config)
    model.columns.load_config(column_names)
    return model
