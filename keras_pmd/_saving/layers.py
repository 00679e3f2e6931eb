"""Loads the weights of a `MixtureHead` that was saved with other constant factors."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from keras_pmd._arrays import Tensor

FORMAT_3_LARGE_LATENT_LOG_VAR = -3  # the default `initial_log_var` at 20 or more dimensions


class HeadConstants(NamedTuple):
    """The constants of a `MixtureHead` whose defaults differ between formats."""

    mean_gain: float
    initial_log_var: float


def get_format_3_constants(
    gain: float, initial_log_var: float | None, latent_size_fraction: float
) -> HeadConstants:
    """Return the constants that formats 1 to 3 derived from the same constructor arguments."""
    if initial_log_var is None:
        initial_log_var = FORMAT_3_LARGE_LATENT_LOG_VAR * latent_size_fraction
    return HeadConstants(gain, initial_log_var)


def convert_head_weights(
    store: Mapping[str, Tensor],
    constants: HeadConstants,
    format_3_constants: HeadConstants,
    gain: float,
    latent_dim: int,
) -> tuple[np.ndarray, np.ndarray]:
    """Return the kernel and bias with which a head computes the function that was saved.

    Weights-only files and subclassed models do not store a head's config, so the head that loads
    them may have been constructed with newer defaults.
    """
    stored_keys = store.keys()
    saved = format_3_constants
    if "constants" in stored_keys:
        saved = HeadConstants(*np.asarray(store["constants"]).tolist())
    kernel = np.array(store["0"])
    bias = np.array(store["1"])
    shared_mean = slice(latent_dim)
    shared_log_var = slice(len(bias) // 2, len(bias) // 2 + latent_dim)
    kernel[:, shared_mean] *= saved.mean_gain / constants.mean_gain
    bias[shared_mean] *= saved.mean_gain / constants.mean_gain
    bias[shared_log_var] += (saved.initial_log_var - constants.initial_log_var) / gain
    return kernel, bias
