"""Initializes the `DataScale` layers at both ends of generated networks from training data."""

from collections.abc import Iterable
from typing import TypeGuard

import keras
import numpy as np
from scipy.special import logit

from keras_pmd._networks.data_scale import IDENTITY, LOG, LOG1P, DataScale
from keras_pmd._networks.introspection import find_sublayers
from keras_pmd.distributions.likelihoods import (
    Bernoulli,
    Categorical,
    Family,
    Likelihood,
    LogNormal,
    Multinomial,
)
from keras_pmd.distributions.likelihoods.binary import ProbabilityFamily, SoftmaxFamily
from keras_pmd.distributions.likelihoods.counts import RateFamily
from keras_pmd.distributions.likelihoods.scaled import MAX_TABULAR_WIDTH, ScaleFamily
from keras_pmd.vae.data.preparation import TrainingData
from keras_pmd.vae.data.spec import DataSpec
from keras_pmd.vae.dense.inputs import (
    ENCODER_BODY_NAME,
    EXPOSURE_SCALE_NAME,
    list_array_likelihoods,
)
from keras_pmd.vae.dense.moments import FeatureMoments
from keras_pmd.vae.dense.units import CONSTANT_RELATIVE_STD, choose_units

SAMPLE_ROWS = 4096  # Estimates each mean to 1/64 of a standard deviation.
LOGIT_GAIN = 2.0  # Bernoulli logits must grow large, so their effective learning rate is doubled.
LOG_SCALE_OUTPUT_GAIN = 0.3  # A log scale that learns faster would absorb the errors of the mean.
MIN_INPUT_STD = 0.5  # A smaller divisor would turn a rare discrete value into a huge input.
FALLBACK_RELATIVE_STD = 1e-3  # Keeps a large constant's rounding error small after scaling.

type ScaleSettings = dict[str, np.ndarray | float]


def enable_automatic_units(likelihood: Likelihood) -> None:
    """Let `initialize_from_data` choose the sharing of each noise scale that has the default."""
    for family in likelihood.get_families():
        if _has_shared_option(family) and family.shared is None:
            family.shared = None if family.built or family.source == "fixed" else "auto"


def _has_shared_option(family: Family) -> TypeGuard[ScaleFamily]:
    return isinstance(family, ScaleFamily) and "shared" in family.get_config()


def needs_data_initialization(decoder: keras.Layer) -> bool:
    """Return whether `decoder` has a `DataScale` layer that was never initialized."""
    return any(not layer.is_set.numpy() for layer in _find_scale_layers(decoder))


def initialize_from_data(
    encoder: keras.Model,
    decoder: keras.Model,
    likelihood: Likelihood,
    spec: DataSpec,
    chunks: Iterable[TrainingData],
) -> None:
    """Standardize the encoder's inputs, and match the decoder's outputs to the target's moments.

    Args:
        encoder: A generated encoder.
        decoder: A generated decoder.
        likelihood: The model's likelihood. Its learned noise scales are reset too.
        spec: The model's data specification.
        chunks: A sample of the training data, in dense chunks.
    """
    exposure_layers = [a for a in _find_scale_layers(encoder) if a.name == EXPOSURE_SCALE_NAME]
    input_moments = [FeatureMoments() for _ in likelihood.get_families()]
    target_moments = [FeatureMoments() for _ in likelihood.get_families()]
    exposures = []
    for chunk in chunks:
        x, condition = spec.split_inputs(chunk.inputs)
        parts = likelihood.split_parts(x, None)
        for moments, (family, values, _) in zip(input_moments, parts, strict=True):
            moments.add_rows(_transform_input(family, values))
        parts = likelihood.split_parts(spec.get_target(chunk.inputs, chunk.y), None)
        for moments, (family, values, _) in zip(target_moments, parts, strict=True):
            moments.add_rows(_transform_target(family, values))
        if exposure_layers:
            exposures.append(condition)

    _initialize_input_scales(encoder, likelihood, input_moments)
    mean_exposure = 1.0
    for layer in exposure_layers:
        exposure = np.concatenate(exposures)
        log_std = np.log(exposure).std()
        layer.assign_settings(
            {"offset": np.log(exposure).mean(), "scale": max(log_std, MIN_INPUT_STD)}
        )
        mean_exposure = exposure.mean()
    _initialize_output_scales(decoder, likelihood, target_moments, mean_exposure)


def _initialize_input_scales(
    encoder: keras.Model, likelihood: Likelihood, moments: list[FeatureMoments]
) -> None:
    body = next((layer for layer in encoder.layers if layer.name == ENCODER_BODY_NAME), encoder)
    scale_layers = _find_scale_layers(encoder)
    settings = map(_compute_input_settings, likelihood.get_families(), moments, strict=True)
    # `body.inputs` may end with the exposure, which has no likelihood.
    arrays = zip(list_array_likelihoods(likelihood), body.inputs, strict=False)
    for array_likelihood, symbolic_input in arrays:
        parts = [next(settings) for _ in array_likelihood.get_families()]
        for layer in scale_layers:
            if layer.input is symbolic_input:
                layer.assign_settings(
                    {key: array_likelihood.join_parts([p[key] for p in parts]) for key in parts[0]}
                )


def _initialize_output_scales(
    decoder: keras.Model,
    likelihood: Likelihood,
    moments: list[FeatureMoments],
    mean_exposure: float,
) -> None:
    output_settings = []
    for family, family_moments in zip(likelihood.get_families(), moments, strict=True):
        settings = _compute_output_settings(family, family_moments, mean_exposure)
        output_settings += settings
        if isinstance(family, ScaleFamily) and hasattr(family, "unit"):
            family.reset_scale(settings[0]["scale"], choose_units(family_moments).is_pooled)
    for output, layer_settings in zip(decoder.outputs, output_settings, strict=True):
        _find_scale_layers(keras.Model(decoder.input, output))[0].assign_settings(layer_settings)


def _find_scale_layers(network: keras.Layer) -> list[DataScale]:
    return [layer for layer in find_sublayers(network) if isinstance(layer, DataScale)]


def _transform_input(family: Family, x: np.ndarray) -> np.ndarray:
    """Return `x` as the encoder standardizes it: on a log scale for counts and log-normal data."""
    if isinstance(family, RateFamily | Multinomial):
        return np.log1p(np.abs(x))
    return family.transform_values(x) if isinstance(family, ScaleFamily) else x


def _transform_target(family: Family, target: np.ndarray) -> np.ndarray:
    """Return `target` in the shape and the space of the decoder's first output."""
    if isinstance(family, Categorical) and family.num_classes:
        labels = target if family.has_label_axis else target[..., None]
        return np.where(np.isnan(labels), np.nan, labels == np.arange(family.num_classes))
    return family.transform_values(target) if isinstance(family, ScaleFamily) else target


def _compute_std(family: Family, moments: FeatureMoments) -> np.ndarray:
    """Return a positive standard deviation of each feature."""
    if _has_shared_option(family):
        return choose_units(moments).scale
    # Discrete and already standardized data have a natural unit of 1.
    mean = moments.mean
    variance = moments.variance
    if mean.size > MAX_TABULAR_WIDTH:  # Pixels share one scale, since some are nearly constant.
        variance = np.full_like(mean, variance.mean())
    std = np.sqrt(variance)
    fallback_std = np.maximum(FALLBACK_RELATIVE_STD * np.abs(mean), 1)
    return np.where(std > CONSTANT_RELATIVE_STD * np.abs(mean), std, fallback_std)


def _compute_input_settings(family: Family, moments: FeatureMoments) -> ScaleSettings:
    """Return the settings that standardize a result of `_transform_input`."""
    form = LOG if isinstance(family, LogNormal) else IDENTITY
    if isinstance(family, RateFamily | Multinomial):
        form = LOG1P
    std = _compute_std(family, moments)
    if isinstance(family, RateFamily | Bernoulli | SoftmaxFamily):
        std = np.maximum(std, MIN_INPUT_STD)
    return {"offset": moments.mean, "scale": std, "form": np.full(std.shape, form)}


def _compute_output_settings(
    family: Family, moments: FeatureMoments, mean_exposure: float
) -> list[ScaleSettings]:
    """Return the settings for each decoder output of `family`, before the link function."""
    mean = moments.mean
    std = _compute_std(family, moments)
    min_mean = 1 / (moments.row_count + 2)  # Laplace's estimate for an event never observed
    if isinstance(family, RateFamily):
        effective_exposure = mean_exposure * (1 - getattr(family, "inflation", 0))
        return [{"offset": np.log(np.maximum(mean, min_mean) / effective_exposure)}]
    if isinstance(family, SoftmaxFamily):
        return [{"offset": np.log(np.maximum(mean, min_mean))}]
    if isinstance(family, ProbabilityFamily):
        probability = np.clip(mean / getattr(family, "total_count", 1), min_mean, 1 - min_mean)
        gain = LOGIT_GAIN if isinstance(family, Bernoulli) else 1.0
        return [{"offset": logit(probability), "scale": gain}]
    settings: list[ScaleSettings] = [{"offset": mean, "scale": std}]
    if isinstance(family, ScaleFamily) and family.source == "decoder":
        settings.append({"offset": np.log(std), "scale": LOG_SCALE_OUTPUT_GAIN})
    return settings
