"""Rejects real-valued data whose scale the untrained networks cannot fit, such as Unix times."""

import functools

import keras
import numpy as np
from keras import ops

from keras_pmd._arrays import (
    Nest,
    Tensor,
    get_density_dtype,
    map_arrays,
    take_rows,
    to_dense,
    to_numpy,
)
from keras_pmd.distributions.likelihoods.scaled import MAX_TABULAR_WIDTH, ScaleFamily
from keras_pmd.vae.data.preparation import TrainingData
from keras_pmd.vae.joint import VAEJoint

SAMPLE_ROWS = 1024  # Enough for the range and one quantile of each column.
MAX_SAMPLE_VALUES = 2**22  # Limits the sample's memory for wide rows.
PROBE_ROWS = 32  # The rows, and the prior samples, that pass through the networks.
# A column's sensitivity is the change in its decoded mean for a unit change in z or the biases.
MAX_RELATIVE_DISTANCE = 20.0  # From the decoded mean to the data, in sensitivities
MIN_RELATIVE_RANGE = 0.01  # Of the data, in sensitivities
MAX_LATENT_DISTANCE = 100.0  # From the prior's mean to the encoder's, in prior standard deviations
DISTANCE_QUANTILE = 0.9  # Keeps a few outliers from determining a column's scale.
CONSTANT_RELATIVE_RANGE = 1e-5  # Below this, a column's variation is float32 rounding error.
MIN_OBSERVED_VALUES = 8  # Fewer values give no reliable range.
SATURATING_BIAS = 30.0  # A bounded activation is at its limit here, and at twice this value.
SATURATION_TOLERANCE = 1e-3  # Relative to the output's variation between the probed biases
LIMIT_DECIMALS = 20  # Rounds a sigmoid's lower limit to 0.
MAX_UNREACHABLE_VARIANCE = 0.1  # Of the data's variance; allows for noise around a limit.

_REMEDY = (
    "Standardise each such column, as scikit-learn's `StandardScaler` does; or use `PMDVAE.dense`; "
    "or add adapted `Normalization` layers at both ends, the last with `invert=True`."
)


def check_data_scale(joint: VAEJoint, data: TrainingData) -> None:
    """Raise if `data` is far from the scale of the decoder's output or the encoder's input."""
    likelihood = joint.likelihood
    if not any(isinstance(family, ScaleFamily) for family in likelihood.get_families()):
        return
    row_count = np.clip(MAX_SAMPLE_VALUES // joint.row_size, PROBE_ROWS, SAMPLE_ROWS)
    rows = np.unique(np.linspace(0, data.row_count - 1, row_count).astype(int))
    inputs, y = to_dense(take_rows([data.inputs, data.y], rows))
    probe_inputs = take_rows(inputs, np.linspace(0, len(rows) - 1, PROBE_ROWS).astype(int))
    z = to_numpy(joint.prior.sample(PROBE_ROWS, 0)).astype(get_density_dtype())
    probe_networks = joint.compile_function(functools.partial(_probe_networks, joint))
    outputs, shifted_outputs, extreme_outputs, latent_means = probe_networks(probe_inputs, z)

    parts = likelihood.split_parts(joint.spec.get_target(inputs, y), outputs)
    shifted_parts = likelihood.split_parts(None, shifted_outputs)
    extreme_parts = likelihood.split_parts(None, extreme_outputs)
    for (family, x, output), shifted, extreme in zip(
        parts, shifted_parts, extreme_parts, strict=True
    ):
        if isinstance(family, ScaleFamily):
            _check_output_scale(
                type(family).__name__,
                x=_to_matrix(family.transform_values(x)),
                means=_to_matrix(family.get_location(output)),
                shifted_means=_to_matrix(family.get_location(shifted.output)),
            )
            _check_output_range(
                _to_matrix(family.transform_values(x)),
                _to_matrix(family.get_location(extreme.output)),
            )
    prior_mean, prior_std = joint.prior.get_moments()
    _check_latent_scale((latent_means - prior_mean) / prior_std)


def _probe_networks(joint: VAEJoint, inputs: Nest, z: Tensor) -> tuple[Nest, Nest, Nest, Tensor]:
    """Return the outputs at `z` under actual, raised and extreme biases, and the encoder's mean."""
    condition = joint.spec.get_condition(inputs)
    biases = [(v, v.value + 1) for v in joint.decoder.weights if v.name in ("bias", "beta")]
    with keras.StatelessScope([(v, v.value) for v in joint.variables] + biases):
        shifted_outputs = joint.particle_decoder.decode_rows(z, condition)
    outputs = joint.particle_decoder.decode_rows(z, condition)
    latent_means = ops.mean(joint.run_encoder(inputs).mean, axis=1)
    return outputs, shifted_outputs, _decode_extremes(joint, z[:2], condition), latent_means


def _decode_extremes(joint: VAEJoint, z: Tensor, condition: Nest) -> Nest:
    """Decode two points under each of the biases −2B, −B, B and 2B, for `SATURATING_BIAS` B.

    The other trainable weights are zero, so the last activation receives exactly that bias.
    """
    outputs = []
    for bias in SATURATING_BIAS * np.array([-2, -1, 1, 2]):
        values = [(v, v.value) for v in joint.variables]
        values += [
            (v, np.full(v.shape, bias if v.name in ("bias", "beta") else 0))
            for v in joint.decoder.trainable_weights
        ]
        with keras.StatelessScope(values):
            outputs.append(joint.particle_decoder.decode_rows(z, take_rows(condition, slice(2))))
    return map_arrays(lambda *arrays: ops.concatenate(arrays), *outputs)


def _check_output_range(x: np.ndarray, extremes: np.ndarray) -> None:
    """Compare `x`, `(n, k)`, with the limits in a result of `_decode_extremes`, `(8, k)`."""
    extremes = extremes.reshape(4, 2, -1)
    with np.errstate(invalid="ignore"):  # An exponential activation overflows.
        tolerance = SATURATION_TOLERANCE * np.minimum(extremes[2, 0] - extremes[1, 0], 1)
        has_low = np.ptp(extremes[:2], axis=(0, 1)) < tolerance
        has_high = np.ptp(extremes[2:], axis=(0, 1)) < tolerance
    if not (has_low | has_high).any():
        return
    low = np.where(has_low, extremes[0, 0].round(LIMIT_DECIMALS), -np.inf)
    high = np.where(has_high, extremes[3, 0], np.inf)
    x = np.ma.masked_invalid(x)
    excess = ((x - x.clip(low, high)) ** 2).mean(0).filled(0)
    variance = x.var(0).filled(0)
    is_mostly_outside = excess > np.maximum(variance, variance.mean())
    if excess.sum() > MAX_UNREACHABLE_VARIANCE * variance.sum() or is_mostly_outside.any():
        index = excess.argmax()
        raise ValueError(
            "`x` must lie within the range of the decoder's output. Received: column "
            f"{index}, from {x[:, index].min():.4g} to {x[:, index].max():.4g}, where the last "
            f"activation gives values from {low[index]:.4g} to {high[index]:.4g}. Remove that "
            "activation, or rescale `x` to its range."
        )


def _to_matrix(values: np.ndarray) -> np.ndarray:
    return values.reshape(len(values), -1).astype(float)


def _check_output_scale(
    family_name: str, x: np.ndarray, means: np.ndarray, shifted_means: np.ndarray
) -> None:
    """Compare each column of `x`, `(n, k)`, with the decoded means, `(PROBE_ROWS, k)`."""
    columns = np.flatnonzero(~np.isnan(x).all(0))
    x = x[:, columns]
    means = means[:, columns]
    bias_sensitivity = np.sqrt(np.mean((shifted_means[:, columns] - means) ** 2, axis=0))
    sensitivity = np.maximum(means.std(0), bias_sensitivity)
    observed_counts = np.sum(~np.isnan(x), axis=0)

    # `np.sort` puts NaN last, and is much faster than `np.nanquantile` for many columns.
    distances = np.sort(np.abs(x - means.mean(0)), axis=0)
    quantile_rows = (DISTANCE_QUANTILE * (observed_counts - 1)).astype(int)
    distance = distances[quantile_rows, np.arange(len(columns))]
    is_near = distance < MAX_RELATIVE_DISTANCE * np.maximum(sensitivity, 1)

    minimum = np.nanmin(x, axis=0)
    maximum = np.nanmax(x, axis=0)
    data_range = maximum - minimum
    if len(columns) > MAX_TABULAR_WIDTH:  # Pixels share one range, since some are nearly constant.
        data_range = np.full_like(data_range, data_range.max())
    min_range = MIN_RELATIVE_RANGE * np.minimum(sensitivity, np.maximum(means.std(0), 1))
    is_too_narrow = (
        (data_range < min_range)
        & (data_range > CONSTANT_RELATIVE_RANGE * np.abs(maximum))
        & (observed_counts >= MIN_OBSERVED_VALUES)
    )

    is_invalid = is_too_narrow | ~is_near
    if is_invalid.any():
        index = is_invalid.argmax()
        raise ValueError(
            f"With a {family_name} likelihood, `x` must be on the scale of the decoder's output. "
            f"Received: {family_name} column {columns[index]}, from {minimum[index]:.4g} to "
            f"{maximum[index]:.4g}, where the decoder's initial output has mean "
            f"{means[:, index].mean():.2g} and scale {sensitivity[index]:.2g}. {_REMEDY}"
        )


def _check_latent_scale(standardized_means: np.ndarray) -> None:
    """Raise if the encoder's means, `(PROBE_ROWS, d)` in prior standard deviations, are extreme."""
    distance = np.median(np.abs(standardized_means).max(1))
    if not distance < MAX_LATENT_DISTANCE:  # The negation also catches NaN.
        raise ValueError(
            f"The encoder must map `x` to within {MAX_LATENT_DISTANCE:g} standard deviations of "
            f"the prior's mean. Received: inputs with an initial distance of {distance:.3g}. "
            f"{_REMEDY}"
        )
