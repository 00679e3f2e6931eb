"""The output side of generated networks: the mixture head, and the likelihood's parameters."""

from collections.abc import Callable

import keras
import numpy as np
from keras import layers, ops

from keras_pmd._arrays import Nest, Tensor, map_arrays
from keras_pmd._networks.data_scale import DataScale
from keras_pmd.distributions.likelihoods import Bernoulli, Categorical, Columns, Likelihood, Outputs
from keras_pmd.distributions.likelihoods.binary import ProbabilityFamily, SoftmaxFamily
from keras_pmd.distributions.likelihoods.counts import RateFamily
from keras_pmd.distributions.likelihoods.scaled import ScaleFamily
from keras_pmd.layers import LARGE_LATENT_GAIN, MixtureHead, compute_latent_size_fraction
from keras_pmd.vae.dense.inputs import make_inputs
from keras_pmd.vae.exposure import make_exposure_decoder

MAX_EXPONENT = 40.0  # An overflow for one outlying particle would make every gradient NaN.
# Small initial weights keep the outputs near the data's mean. Otherwise the learned noise scale
# starts by absorbing the decoder's variation, and an exponential link gives extreme rates.
OUTPUT_VARIANCE_SCALE = 0.1
BERNOULLI_VARIANCE_SCALE = 0.05

# Standardized inputs and He initialization give large features, so the head can start wider and
# learn more slowly than by its defaults.
LARGE_LATENT_LOG_VAR = -3

# Maps `(output_shape, variance_scale)` to a new linear layer's output, `(batch, *output_shape)`.
# Its initial weights have the variance `variance_scale / fan_in`, or Glorot's for `None`.
type Projection = Callable[[tuple[int, ...], float | None], Tensor]


def apply_mixture_head(
    features: Tensor, latent_dim: int, num_particles: int, rng: np.random.Generator
) -> Nest:
    """Apply a `MixtureHead` to `features`, `(batch, width)`, with Glorot weights from `rng`."""
    size_fraction = compute_latent_size_fraction(latent_dim)
    head = MixtureHead(
        latent_dim,
        num_particles,
        gain=LARGE_LATENT_GAIN**size_fraction,
        initial_log_var=LARGE_LATENT_LOG_VAR * size_fraction,
    )
    outputs = head(features)
    variance = 2 / (head.kernel.shape[0] + latent_dim)
    head.kernel.assign(rng.normal(0, variance**0.5, head.kernel.shape))
    return outputs


def make_decoder_model(
    z: Tensor, project: Projection, shape: Nest, likelihood: Likelihood, has_exposure: bool
) -> keras.Model:
    """Return a decoder from `z` to the parameters of `likelihood`.

    Args:
        z: The symbolic latent input, `(batch, d)`.
        project: Applies a new linear layer to the decoder's last hidden features.
        shape: The row shape of x, or a nest of shapes.
        likelihood: Determines the number, shapes and link functions of the outputs.
        has_exposure: Whether the decoder takes `[z, exposure]`.
    """
    example = map_arrays(lambda a: np.zeros((1, *a.shape[1:])), make_inputs(shape, likelihood))
    outputs = _build_outputs(project, likelihood, example)
    if has_exposure:
        return make_exposure_decoder(z, outputs, likelihood)
    return keras.Model(z, outputs, name="decoder")


def _build_outputs(project: Projection, likelihood: Likelihood, example: Nest) -> Nest:
    """Return the symbolic parameters of `likelihood` for data shaped like `example`."""
    if isinstance(likelihood, Outputs):
        parts = zip(likelihood.members, likelihood.split_members("`shape`", example), strict=True)
        outputs = [_build_outputs(project, member, part) for member, part in parts]
        return likelihood.merge_members(outputs)
    if isinstance(likelihood, Columns):
        return [
            _build_outputs(project, member, np.zeros((*example.shape[:-1], len(columns))))
            for member, columns in zip(likelihood.members, likelihood.columns, strict=True)
        ]
    shape = _get_output_shape(likelihood, example.shape[1:])
    variance_scale = _get_variance_scale(likelihood)
    output = _apply_link(project(shape, variance_scale), _get_link(likelihood))
    if isinstance(likelihood, ScaleFamily) and likelihood.source == "decoder":
        return [output, _apply_link(project(shape, variance_scale), "exponential")]
    return output


def _get_output_shape(likelihood: Likelihood, row_shape: tuple[int, ...]) -> tuple[int, ...]:
    """Return `row_shape`, with a class axis if the data are integer labels."""
    if not (isinstance(likelihood, Categorical) and likelihood.num_classes):
        return row_shape
    label_shape = row_shape[:-1] if row_shape[-1] == 1 else row_shape
    return (*label_shape, likelihood.num_classes)


def _get_variance_scale(likelihood: Likelihood) -> float | None:
    if isinstance(likelihood, Bernoulli):
        return BERNOULLI_VARIANCE_SCALE
    return OUTPUT_VARIANCE_SCALE if isinstance(likelihood, ScaleFamily | RateFamily) else None


def _get_link(likelihood: Likelihood) -> str | None:
    """Return the name of the output activation, or `None` for a linear output."""
    if isinstance(likelihood, ProbabilityFamily) and not likelihood.from_logits:
        return "softmax" if isinstance(likelihood, SoftmaxFamily) else "sigmoid"
    if isinstance(likelihood, RateFamily) and not likelihood.from_log:
        return "exponential"
    return None


def _apply_link(values: Tensor, link: str | None) -> Tensor:
    """Map standardized `values` to the scale of the data, and apply the activation `link`."""
    values = DataScale(invert=True)(values)
    if link == "exponential":
        values = ops.minimum(values, MAX_EXPONENT)
    return layers.Activation(link)(values) if link else values
