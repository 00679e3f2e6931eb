"""The parts of a model that have Keras weights."""

from typing import Literal, NamedTuple

import keras
import numpy as np
from keras import layers

from keras_pmd._arrays import get_density_dtype
from keras_pmd.almond.latent.families import ExactFamily, make_link
from keras_pmd.distributions.likelihoods import Family
from keras_pmd.layers import MixtureHead

MAX_EXACT_DIM = 32  # the largest q for the exact likelihood; wider data uses the two stages
NUM_ENCODER_KERNELS = 4

type DecoderKind = Literal["residual", "custom", "format_1"]


class ModelNetworks(NamedTuple):
    """The optional layers of a model."""

    decoder_kind: DecoderKind | None = None
    decoder: keras.Layer | None = None  # its output is added to the parametric map from Z to v
    encoder: keras.Model | None = None
    likelihood: Family | None = None  # present only if there is no `ExactFamily` for it

    def get_layers(self) -> list[keras.Layer]:
        candidates = (self.decoder, self.encoder, self.likelihood)
        return [layer for layer in candidates if layer is not None]


def build_residual_network(latent_dim: int, output_dim: int) -> keras.Sequential:
    """Build a network from `(n, d)` to `(n, q)` whose initial output is zero."""
    output_layer = layers.Dense(output_dim, kernel_initializer="zeros", dtype=get_density_dtype())
    hidden_layers = reversed(_build_hidden_layers(output_dim))
    return keras.Sequential(
        [keras.Input((latent_dim,)), *hidden_layers, output_layer], name="residual"
    )


def build_encoder(latent_dim: int, output_dim: int) -> keras.Model:
    """Build a network from an example's summary statistics, `(n, 2 q)`, to a mixture over Z."""
    summary = keras.Input((2 * output_dim,))
    hidden = summary
    for layer in _build_hidden_layers(output_dim):
        hidden = layer(hidden)
    if output_dim <= MAX_EXACT_DIM:
        hidden = layers.Concatenate(dtype=get_density_dtype())([summary, hidden])
    head = MixtureHead(
        latent_dim, NUM_ENCODER_KERNELS, offset_scale=0.2, gain=0.5, initial_log_var=-1
    )
    return keras.Model(summary, head(hidden), name="encoder")


def reinitialize_weights(network: keras.Model, rng: np.random.Generator) -> keras.Model:
    """Resample a new network's nonzero weights from `rng` (Glorot uniform), and return it."""
    for variable, value in zip(network.weights, network.get_weights(), strict=True):
        if value.any():
            limit = np.sqrt(6 / sum(value.shape))
            variable.assign(rng.uniform(-limit, limit, value.shape).astype(value.dtype))
    return network


def clone_likelihood(template: Family, num_columns: int) -> Family:
    """Return a built copy of `template` with initial weights."""
    likelihood = type(template).from_config(template.get_config())
    likelihood.check_shapes((num_columns,), [(num_columns,)])
    likelihood.build_for_data(np.zeros((1, num_columns)))
    return likelihood


def make_trainable_likelihood(template: Family, num_columns: int) -> Family | None:
    """Return a copy of `template` for the two stages, or `None` if it has an `ExactFamily`."""
    if isinstance(make_link(template), ExactFamily):
        return None
    return clone_likelihood(template, num_columns)


def _build_hidden_layers(output_dim: int) -> list[keras.Layer]:
    sizes = (256, 128) if output_dim > MAX_EXACT_DIM else (32,)
    return [layers.Dense(size, "silu", dtype=get_density_dtype()) for size in sizes]
