"""Loads the variables of likelihoods from files of any released format."""

from collections.abc import Mapping, Sequence

import keras

from keras_pmd._arrays import Tensor


def load_scale_variables(variables: Sequence[keras.Variable], store: Mapping[str, Tensor]) -> None:
    """Assign the `variables` of a location-scale likelihood from `store`, which is keyed by index.

    Format 1 has no entry for the variable `resolution`, which then keeps its current value.
    """
    stored_keys = set(store.keys())
    for index, variable in enumerate(variables):
        key = str(index)
        if variable.name == "resolution" and key not in stored_keys:
            continue
        variable.assign(store[key])
