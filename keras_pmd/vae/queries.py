"""The queries of a PMDVAE, as functions of its `VAEJoint`. `PMDVAE` documents their arguments."""

import itertools
from collections.abc import Iterable

import keras
import numpy as np

from keras_pmd._arrays import (
    Data,
    Nest,
    count_rows,
    get_density_dtype,
    map_arrays,
    take_rows,
    to_numpy,
)
from keras_pmd._checks import check_count
from keras_pmd._data.batching import EMPTY_STREAM_MESSAGE, iterate_batches
from keras_pmd._data.conversion import as_arrays, is_stream, iterate_chunks, pack_stored_values
from keras_pmd.distributions.likelihoods import Bernoulli
from keras_pmd.distributions.mixture import MAX_SAMPLE_VALUES
from keras_pmd.inference.mirror import compute_ess
from keras_pmd.vae.data.preparation import prepare_condition, prepare_inputs
from keras_pmd.vae.joint import VAEJoint

ACTIVE_UNIT_VARIANCE = 0.01  # The threshold of Burda, Grosse and Salakhutdinov (2016)
BINARY_TOLERANCE = 1e-5  # Allows for rounding error in the user's rescaling to [0, 1].
PREDICT_BATCH_SIZE = 4096  # Sets only the callback frequency; `map_rows` sizes its own batches.
MAX_GENERATED_VALUES = 4 * MAX_SAMPLE_VALUES  # The memory limit for the result of `sample`


def prepare_rows(joint: VAEJoint, x: Data, as_target: bool) -> Nest:
    """Convert and validate `x`, and check the decoder's outputs for its first rows."""
    rows = prepare_inputs(joint.spec, x, check_support=as_target or not joint.denoises)
    joint.check_decoder_outputs(rows)
    return rows


def check_binary_values(joint: VAEJoint, rows: Nest) -> None:
    """Raise if a Bernoulli likelihood would score gray levels, for which it is not normalized."""
    if not any(isinstance(family, Bernoulli) for family in joint.likelihood.get_families()):
        return
    can_pack = joint.spec.has_uniform_constraints
    for _, chunk in iterate_chunks(rows, as_stored=can_pack):
        target = joint.spec.get_target(map_arrays(pack_stored_values, chunk))
        for family, values, _ in joint.likelihood.split_parts(target, None):
            if not isinstance(family, Bernoulli):
                continue
            gray_levels = values[np.abs(values - values.round()) > BINARY_TOLERANCE]
            if gray_levels.size:
                raise ValueError(
                    "`x` must be binary for `log_prob` under a Bernoulli likelihood, which would "
                    "rank black and white rows above all gray ones. Received: the value "
                    f"{gray_levels[0]:g}. Train with `likelihood='gaussian'`, or binarize `x`. "
                    "For a negative cross-entropy, pass `allow_nonbinary=True`."
                )


def make_prediction_batches(
    joint: VAEJoint, x: Data, batch_size: int | None, steps: int | None
) -> tuple[Iterable[Nest], int | None]:
    """Return at most `steps` batches `[rows, search points]`, and their number if it is known."""
    if is_stream(x):
        raw_batches = itertools.islice(iterate_batches(x), steps)
        row_batches = (prepare_rows(joint, batch.x, as_target=False) for batch in raw_batches)
        return ([rows, joint.search_lattice(rows)] for rows in row_batches), steps
    rows = prepare_rows(joint, x, as_target=False)
    batch_size = batch_size or PREDICT_BATCH_SIZE
    if steps:
        rows = take_rows(rows, slice(steps * batch_size))
    arrays = [rows, joint.search_lattice(rows)]
    starts = range(0, count_rows(rows), batch_size)
    return (take_rows(arrays, slice(start, start + batch_size)) for start in starts), len(starts)


def reconstruct_batches(
    joint: VAEJoint, batches: Iterable[Nest], callbacks: keras.callbacks.CallbackList
) -> Nest:
    """Return the concatenated reconstructions of `batches`, and call Keras' prediction hooks."""
    callbacks.on_predict_begin()
    outputs = []
    for index, batch in enumerate(batches):
        callbacks.on_predict_batch_begin(index)
        outputs.append(joint.map_rows(joint.reconstruct_rows, *batch, points=joint.num_particles))
        callbacks.on_predict_batch_end(index, {"outputs": outputs[-1]})
    callbacks.on_predict_end()
    if not outputs:
        raise ValueError(EMPTY_STREAM_MESSAGE)
    return map_arrays(lambda *arrays: np.concatenate(arrays), *outputs)


def encode_rows(joint: VAEJoint, rows: Nest) -> np.ndarray:
    """Return the posterior mean of each prepared row, `(n, d)`."""
    return joint.map_mixtures(joint.compute_posterior_mean, rows)


def decode_points(joint: VAEJoint, z: Data, condition: Data) -> Nest:
    """Return E[x | z], `(n, ...)`, for `z` of shape `(n, d)`."""
    z = as_arrays("z", z, np.zeros((1, joint.latent_dim)))
    return joint.map_rows(joint.decode_mean, z, prepare_condition(joint.spec, condition, len(z)))


def generate_samples(
    joint: VAEJoint, num_samples: int, condition: Data, noise: bool, rng: np.random.Generator
) -> Nest:
    """Draw z from the prior, and return E[x | z], or with `noise` a draw from p(x | z)."""
    check_count("num_samples", num_samples, maximum=MAX_GENERATED_VALUES // joint.row_size)
    z = joint.prior.sample(num_samples, rng).astype(get_density_dtype())
    if not noise:
        return decode_points(joint, z, condition)
    condition = prepare_condition(joint.spec, condition, num_samples)
    return joint.likelihood.sample(
        joint.map_rows(joint.particle_decoder.decode_rows, z, condition), rng
    )


def compute_diagnostics(joint: VAEJoint, rows: Nest) -> dict[str, float]:
    """Return summary statistics of α and of the mixtures of the prepared `rows`."""
    posterior = joint.compute_proposal(rows)
    posterior_means = posterior.mean()
    weights = posterior.weights[..., None]
    offsets = posterior.means - posterior_means[:, None]
    return {
        "effective_particles": float(1 / np.square(to_numpy(joint.alpha.value)).sum()),
        "effective_particles_per_example": float(compute_ess(posterior.log_weights).mean()),
        "kernel_spread": float(np.sqrt((weights * offsets**2).sum(1).mean())),
        "kernel_scale": float(np.sqrt((weights * posterior.scales**2).sum(1).mean())),
        "active_units": int((posterior_means.var(0) > ACTIVE_UNIT_VARIANCE).sum()),
    }
