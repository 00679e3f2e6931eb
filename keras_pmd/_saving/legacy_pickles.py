"""Resolves the private classes that pickles of formats 1 to 3 name.

Each old class is replaced by a record of its pickled state. The `__setstate__` of the public class
passes those records to a migration, which converts them to the current format.
"""

import importlib
import sys
from collections.abc import Iterable, Mapping
from types import ModuleType
from typing import Self

from keras_pmd._arrays import Config


class LegacyRecord:
    """The pickled state of an object whose class no longer exists.

    `type(record).__name__` is the name of that class.

    Attributes:
        fields: The values of a named tuple, in order; empty for other classes.
        attributes: The instance dictionary, or the result of `__getstate__`.
    """

    fields: tuple[object, ...]
    attributes: Config

    def __new__(cls, *fields: object) -> Self:
        record = super().__new__(cls)
        record.fields = fields
        record.attributes = {}
        return record

    def __setstate__(self, state: Config) -> None:
        self.attributes = state


def register_legacy_classes(class_names: Mapping[str, Iterable[str]]) -> None:
    """Unpickle each class, listed under its old module's name, as a `LegacyRecord`."""
    for module_name, names in class_names.items():
        for name in names:
            record_class = type(name, (LegacyRecord,), {"__module__": module_name})
            register_legacy_name(module_name, name, record_class)


def register_legacy_name(module_name: str, name: str, value: object) -> None:
    """Unpickle the global `module_name.name` as `value`."""
    try:
        module = importlib.import_module(module_name)
    except ModuleNotFoundError as error:
        if not f"{module_name}.".startswith(f"{error.name}."):
            raise
        module = sys.modules[module_name] = ModuleType(module_name)
    if name in vars(module):
        raise RuntimeError(
            f"`{module_name}.{name}` must be reserved for old pickles. Received: a current "
            "definition with that name. Rename that definition or its module."
        )
    setattr(module, name, value)
