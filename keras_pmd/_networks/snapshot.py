"""A copy of variables' values, from which they can be restored."""

from collections.abc import Iterable

import keras
import numpy as np

from keras_pmd._backends import BACKEND_NAME


class VariableSnapshot:
    """The values that `variables` have at construction."""

    def __init__(self, variables: Iterable[keras.Variable]) -> None:
        # A JAX array is copied on its device, which preserves its sharding.
        self._entries = [
            (variable, variable.value.copy() if BACKEND_NAME == "jax" else variable.numpy().copy())
            for variable in variables
        ]

    def __len__(self) -> int:
        return len(self._entries)

    def restore_values(self) -> None:
        """Assign the recorded values. A snapshot can be restored more than once."""
        for variable, value in self._entries:
            variable.assign(value.copy())

    def make_scope(self) -> keras.StatelessScope:
        """Create a context in which the variables have the recorded values, for this thread."""
        return keras.StatelessScope(self._entries)

    def has_new_nan(self, variables: Iterable[keras.Variable]) -> bool:
        """Return whether one of `variables` has NaN where the snapshot has none or no entry."""
        recorded = {id(variable): value for variable, value in self._entries}
        return any(
            (np.isnan(variable.numpy()) & ~np.isnan(recorded.get(id(variable), 0))).any()
            for variable in variables
        )
