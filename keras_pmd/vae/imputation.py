"""Imputes missing values from each row's posterior."""

import functools
import warnings

import numpy as np
from keras import tree

from keras_pmd._arrays import (
    Data,
    Nest,
    Verbose,
    count_rows,
    get_density_dtype,
    map_arrays,
    take_rows,
    to_dense,
)
from keras_pmd._checks import check_count
from keras_pmd._data.conversion import as_arrays
from keras_pmd._data.frames import as_frame, fill_frame
from keras_pmd.distributions.mixture import MAX_SAMPLE_VALUES
from keras_pmd.inference.evidence import DEFAULT_SAMPLES, summarize_posteriors
from keras_pmd.inference.joint import ExampleBlock
from keras_pmd.inference.weighted_samples import WeightedSamples
from keras_pmd.vae.data.spec import DataSpec
from keras_pmd.vae.joint import VAEJoint

DRAWS_PER_MEAN = 64  # Posterior draws that a point estimate averages over
IMPORTANCE_SAMPLES_PER_DRAW = 4  # Limits the duplicates among the resampled draws.
MAX_LATENT_VALUES = 2**20  # Limits the memory of one row's importance samples.


def impute_missing_values(
    joint: VAEJoint,
    x: Data,
    rows: Nest,
    num_samples: int | None,
    rng: np.random.Generator,
    verbose: Verbose,
) -> Nest:
    """Implement `PMDVAE.impute`. `x` is the user's argument, and `rows` its prepared form."""
    if num_samples is not None:
        max_samples = MAX_SAMPLE_VALUES // (count_rows(rows) * joint.row_size)
        check_count("num_samples", num_samples, maximum=max_samples)
    observed = _convert_without_rounding(joint.spec, x)
    completions = map_arrays(lambda a: np.repeat(a[:, None], num_samples or 1, axis=1), observed)

    has_nan = [np.isnan(a).reshape(len(a), -1).any(1) for a in tree.flatten(observed)]
    incomplete = np.flatnonzero(np.any(has_nan, axis=0))
    if len(incomplete):
        block = ExampleBlock(incomplete, take_rows(rows, incomplete))
        predictions = _predict_rows(joint, block, num_samples, rng, verbose)
        pairs = zip(tree.flatten(completions), tree.flatten(predictions), strict=True)
        for values, predicted in pairs:
            is_missing = np.isnan(values[incomplete])
            values[incomplete] = np.where(is_missing, predicted, values[incomplete])

    # A denoiser's `mean_fill` counts its inputs, which says nothing about its targets.
    if joint.mean_fill and not joint.denoises:
        unobserved_masks = joint.mean_fill.find_unobserved_features()
        _reset_unobserved_features(completions, observed, unobserved_masks)
    original_x, _ = joint.spec.split_inputs(x)
    return _restore_containers(original_x, completions, has_sample_axis=num_samples is not None)


def _convert_without_rounding(spec: DataSpec, x: Data) -> Nest:
    """Return the x in the user's input as dense arrays, in a dtype that preserves its values."""
    is_float32 = all(getattr(array, "dtype", None) == np.float32 for array in tree.flatten(x))
    inputs = as_arrays("x", x, spec.example, "float32" if is_float32 else "float64")
    return spec.split_inputs(to_dense(inputs))[0]


def _predict_rows(
    joint: VAEJoint,
    block: ExampleBlock,
    num_samples: int | None,
    rng: np.random.Generator,
    verbose: Verbose,
) -> Nest:
    """Return predictive draws, `(n, num_samples, ...)`, or point estimates, `(n, 1, ...)`."""
    if num_samples is None:
        summarize = functools.partial(_estimate_rows, joint)
    else:
        summarize = functools.partial(_draw_rows, joint, num_samples, rng)
    draw_count = num_samples or DRAWS_PER_MEAN
    sample_count = max(IMPORTANCE_SAMPLES_PER_DRAW * draw_count, DEFAULT_SAMPLES)
    sample_count = min(sample_count, MAX_LATENT_VALUES // joint.latent_dim)
    return summarize_posteriors(joint, [block], summarize, rng, verbose, num_samples=sample_count)


def _estimate_rows(joint: VAEJoint, rows: Nest, posteriors: WeightedSamples) -> Nest:
    z = posteriors.resample_points(DRAWS_PER_MEAN, None).astype(get_density_dtype())
    estimates = joint.map_rows(joint.estimate_missing_values, rows, z, points=DRAWS_PER_MEAN)
    return map_arrays(lambda a: a[:, None], estimates)


def _draw_rows(
    joint: VAEJoint,
    num_samples: int,
    rng: np.random.Generator,
    rows: Nest,
    posteriors: WeightedSamples,
) -> Nest:
    z = posteriors.resample_points(num_samples, rng).astype(get_density_dtype())
    outputs = joint.map_points(joint.decode_given_observed, rows, z)
    draws = joint.likelihood.sample(map_arrays(lambda a: a.reshape(-1, *a.shape[2:]), outputs), rng)
    return map_arrays(lambda a: a.reshape(len(z), num_samples, *a.shape[1:]), draws)


def _reset_unobserved_features(
    completions: Nest, observed: Nest, unobserved_masks: list[np.ndarray]
) -> None:
    """Reset imputed values to NaN, in place, in features that were always missing in training."""
    arrays = zip(tree.flatten(completions), tree.flatten(observed), unobserved_masks, strict=False)
    for values, observed_values, is_unobserved in arrays:
        is_unknown = np.isnan(observed_values) & is_unobserved
        if is_unknown.any():
            values[np.broadcast_to(is_unknown[:, None], values.shape)] = np.nan
            warnings.warn(
                f"Training never observed columns {np.flatnonzero(is_unknown.any(0))}, so their "
                "missing values cannot be imputed and remain NaN.",
                stacklevel=4,
            )


def _restore_containers(original: Data, completions: Nest, has_sample_axis: bool) -> Data:
    """Give `completions`, `(n, samples, ...)`, the container types of `original`.

    With `has_sample_axis`, a DataFrame becomes a list with one DataFrame for each sample.
    """
    if isinstance(completions, dict):
        return {
            key: _restore_containers(original[key], values, has_sample_axis)
            for key, values in completions.items()
        }
    if isinstance(completions, list | tuple):
        return [
            _restore_containers(item, values, has_sample_axis)
            for item, values in zip(original, completions, strict=True)
        ]
    if as_frame(original) is None:
        return completions if has_sample_axis else completions[:, 0]
    frames = [fill_frame(original, values) for values in completions.swapaxes(0, 1)]
    return frames if has_sample_axis else frames[0]
