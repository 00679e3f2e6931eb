"""Matches a model that was never fitted to networks that were trained outside of it."""

import functools
import warnings
from collections.abc import Iterable, Sequence

import keras
import numpy as np
from keras import ops, tree

from keras_pmd._arrays import Config, Nest, Tensor, get_density_dtype, map_arrays, to_numpy
from keras_pmd._networks.training_records import get_training_record
from keras_pmd.distributions.kernels import log_var_to_scale
from keras_pmd.distributions.likelihoods import Family
from keras_pmd.distributions.likelihoods.scaled import ScaleFamily
from keras_pmd.losses import PMDLoss
from keras_pmd.vae.data.preparation import TrainingData
from keras_pmd.vae.dense.moments import FeatureMoments
from keras_pmd.vae.joint import VAEJoint

SAMPLE_ROWS = 1024  # Estimates each noise scale to about 2%.
MAX_BATCH_ROWS = 64  # Bounds the padding of a stream's small batches.
MIN_RELATIVE_SCALE = 1e-3  # of the largest scale; keeps an exactly fitted column's scale positive

_FROM_LOSS_REMEDY = "Wrap the networks with `PMDVAE.from_loss(encoder, decoder, pmd_loss)`"


def check_distributions(decoder: keras.Layer, loss: PMDLoss, arguments: Sequence[str]) -> None:
    """Raise if `decoder` was trained with other distributions than those of the unfitted `loss`.

    Args:
        decoder: The model's decoder.
        loss: The model's loss.
        arguments: Which of `"likelihood"` and `"prior"` the user gave by name or not at all.
    """
    record = get_training_record(decoder)
    if record is None or not loss.built or loss.step.numpy():
        return
    for argument in arguments:
        trained = getattr(record, argument)
        if not _is_same_distribution(trained, getattr(loss, argument)):
            raise ValueError(
                f"`{argument}` must be the one that the decoder was trained with, a "
                f"{type(trained).__name__} with its settings and weights. Received: a new "
                f"{type(getattr(loss, argument)).__name__}. {_FROM_LOSS_REMEDY}, or call `fit`."
            )


def check_assigned_alpha(joint: VAEJoint, loss: PMDLoss, arguments: Sequence[str]) -> None:
    """Warn if α was copied from a loss whose distributions cannot be compared with the model's."""
    if loss.step.numpy() or not np.ptp(loss.alpha.numpy()):
        return
    check_likelihood_fitted(joint, loss)
    if "likelihood" in arguments and get_training_record(joint.decoder) is None:
        warnings.warn(
            f"`alpha` was assigned from another model, but the {type(loss.likelihood).__name__} "
            f"likelihood was not, and may differ from the trained one. {_FROM_LOSS_REMEDY}.",
            stacklevel=4,
        )


def check_likelihood_fitted(joint: VAEJoint, loss: PMDLoss) -> None:
    """Raise if the networks are trained, but the likelihood's own parameters are not."""
    for family in find_unfitted_families(joint, loss):
        raise ValueError(
            f"The parameters of the {type(family).__name__} likelihood, such as a noise scale, "
            "must be fitted before it scores trained networks. Received: their initial values. "
            "Call `fit` (with `epochs=0`, it only estimates a noise scale), pass fixed values, as "
            "in `pmd.likelihoods.Gaussian(scale=0.1)`, or use `PMDVAE.from_loss`."
        )


def find_unfitted_families(joint: VAEJoint, loss: PMDLoss) -> list[Family]:
    """Return the families whose weights have their initial values, if the networks are trained."""
    if loss.step.numpy():
        return []
    families = [family for family in loss.likelihood.get_families() if _is_unfitted(family)]
    return families if families and _has_trained_weights(joint.encoder, joint.decoder) else []


def estimate_noise_scales(
    joint: VAEJoint, families: list[Family], chunks: Iterable[TrainingData]
) -> None:
    """Set each learned scale of `families` to the root mean square residual of the `chunks`.

    The residuals are taken at posterior draws, as in the M-step of expectation-maximization.
    """
    rng = np.random.default_rng(0)
    decode_draws = joint.compile_function(functools.partial(_decode_posterior_draws, joint))
    batch_size = min(joint.compute_max_points_per_call(), MAX_BATCH_ROWS)
    moments = {family: FeatureMoments() for family in families if isinstance(family, ScaleFamily)}
    for chunk in chunks:
        noise = rng.standard_normal((chunk.row_count, joint.latent_dim), get_density_dtype())
        output = decode_draws.map_batches([chunk.inputs, noise], batch_size=batch_size)
        target = joint.spec.get_target(chunk.inputs, chunk.y)
        for family, x, location in joint.likelihood.split_parts(target, output):
            if isinstance(family, ScaleFamily) and family in moments:
                moments[family].add_rows(family.transform_values(x) - location)
    for family, residuals in moments.items():
        scale = np.sqrt(residuals.variance + residuals.mean**2)
        family.reset_scale(np.maximum(scale, MIN_RELATIVE_SCALE * (scale.max() or 1.0)))


def _decode_posterior_draws(joint: VAEJoint, batch: list[Nest]) -> Nest:
    """Decode one draw for each row, from the kernel with the largest weight in α."""
    rows, noise = batch
    mean, log_var, _ = joint.run_encoder(rows)
    z = mean if log_var is None else mean + log_var_to_scale(log_var) * noise[:, None]
    z = ops.take(z, ops.argmax(joint.alpha), axis=1)
    return joint.particle_decoder.decode_rows(z, joint.spec.get_condition(rows))


def accepts_nan(encoder: keras.Layer, example: Nest) -> bool:
    """Return whether `encoder` handles missing values itself, for inputs like `example`.

    Its outputs must then be finite, and must still depend on the observed values.
    """
    rng = np.random.default_rng(0)

    def make_rows(array: np.ndarray) -> Tensor:
        rows = rng.random((2, *array.shape[1:])).astype(array.dtype)
        if array is tree.flatten(example)[0]:
            rows.reshape(2, -1)[:, 0] = np.nan
        return ops.convert_to_tensor(rows)

    with keras.StatelessScope([(v, v.value) for v in encoder.variables]):
        outputs = tree.flatten(to_numpy(encoder(map_arrays(make_rows, example))))
    return all(np.isfinite(output).all() and (output[0] != output[1]).any() for output in outputs)


def _is_unfitted(family: Family) -> bool:
    weights = family.trainable_weights
    if weights and isinstance(family, ScaleFamily) and (family.unit.numpy() != 1).any():
        return False
    return bool(weights) and not any(weight.numpy().any() for weight in weights)


def _has_trained_weights(*networks: keras.Layer) -> bool:
    """Return `False` if `networks` have biases and all are zero, as Keras initializes them."""
    biases = [v for network in networks for v in network.weights if v.name in ("bias", "beta")]
    return not biases or any(bias.numpy().any() for bias in biases)


def _is_same_distribution(first: keras.Layer, second: keras.Layer) -> bool:
    if first is second:
        return True
    if type(first) is not type(second) or _get_settings(first) != _get_settings(second):
        return False
    return all(map(np.array_equal, first.get_weights(), second.get_weights(), strict=True))


def _get_settings(layer: keras.Layer) -> Config:
    ignored_keys = ("name", "trainable", "dtype")
    return {key: value for key, value in layer.get_config().items() if key not in ignored_keys}
