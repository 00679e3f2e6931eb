"""Chooses the unit of each real-valued feature, so that no result depends on the data's units."""

from typing import NamedTuple

import numpy as np

from keras_pmd.distributions.likelihoods.scaled import MAX_TABULAR_WIDTH, get_pooled_axes
from keras_pmd.vae.dense.moments import FeatureMoments

CONSTANT_RELATIVE_STD = 1e-6  # Below this, a feature's variation is float32 rounding error.
# A constant feature has no spread of its own, so its unit is a fraction of another quantity.
CONSTANT_VALUE_FRACTION = 0.01  # of its value
ZERO_FEATURE_FRACTION = 0.1  # of the other features' median standard deviation, if its value is 0
# Near the border of an image, a pixel is rarely set, and its own standard deviation is too small.
RARE_FEATURE_KURTOSIS = 50.0  # that of a feature that is set in 2% of the rows
MIN_RARE_FRACTION = 0.1  # of the features
MIN_RARE_RELATIVE_RANGE = 0.25  # of the largest range; evidence that the features have one unit


class FeatureUnits(NamedTuple):
    """A positive scale for each feature, and whether the features of a channel share theirs."""

    scale: np.ndarray
    is_pooled: bool


def choose_units(moments: FeatureMoments) -> FeatureUnits:
    """Return each feature's standard deviation, or in a wide row, possibly its channel's."""
    variance = moments.variance
    magnitude = np.abs(moments.mean)
    axes = get_pooled_axes(variance.shape)
    has_channels = len(axes) < variance.ndim
    is_pooled = variance.size > MAX_TABULAR_WIDTH and (has_channels or _has_rare_features(moments))
    if is_pooled:
        variance = np.broadcast_to(variance.mean(axes), variance.shape)
        magnitude = np.broadcast_to(magnitude.mean(axes), variance.shape)
    std = np.sqrt(variance)
    is_varying = std > CONSTANT_RELATIVE_STD * magnitude
    zero_unit = ZERO_FEATURE_FRACTION * np.median(std[is_varying]) if is_varying.any() else 1.0
    constant_unit = np.where(magnitude > 0, CONSTANT_VALUE_FRACTION * magnitude, zero_unit)
    return FeatureUnits(np.where(is_varying, std, constant_unit), is_pooled)


def _has_rare_features(moments: FeatureMoments) -> bool:
    """Return whether many features rarely leave their baseline, yet span the others' range."""
    is_rare = moments.kurtosis > RARE_FEATURE_KURTOSIS
    if is_rare.mean() < MIN_RARE_FRACTION:
        return False
    return bool(np.median(moments.range[is_rare]) > MIN_RARE_RELATIVE_RANGE * moments.range.max())
