"""Validates the networks of a PMDVAE, and infers its shapes by calling them symbolically."""

from typing import NamedTuple

import keras

from keras_pmd._arrays import Config, Shape, get_density_dtype, get_shapes, map_arrays
from keras_pmd._networks.introspection import find_sublayers
from keras_pmd._saving.serialization import deserialize_if_config
from keras_pmd.distributions import kernels
from keras_pmd.distributions.likelihoods import Likelihood
from keras_pmd.inference.decoding import pack_decoder_inputs
from keras_pmd.layers import MixtureSampler
from keras_pmd.vae.conversion.introspection import infer_output_order
from keras_pmd.vae.data.spec import DataSpec
from keras_pmd.vae.joint import parse_encoder_output


class EncoderSignature(NamedTuple):
    """A result of `infer_output_order`, and the shape `(batch, m, d)` of each encoder output."""

    output_order: list[int]
    z_shape: Shape


def as_network(name: str, network: keras.Layer | Config) -> keras.Layer:
    """Return the argument `name` as a Keras layer, deserializing it if it is a config."""
    network = deserialize_if_config(network)
    if not isinstance(network, keras.Layer):
        raise ValueError(f"`{name}` must be a Keras model or layer. Received: {name}={network!r}.")
    return network


def resolve_kernel(
    encoder: keras.Layer, kernel: kernels.Spec | None
) -> tuple[kernels.Kernel, bool]:
    """Return the model's kernel, and whether the encoder's own z is a draw from that kernel.

    Only a `MixtureSampler` is trusted. Another sampler may use a different scale or a fixed seed,
    or add no noise outside training.
    """
    samplers = [layer for layer in find_sublayers(encoder) if isinstance(layer, MixtureSampler)]
    encoder_kernel = samplers[0].kernel if samplers else kernels.GaussianKernel()
    resolved = encoder_kernel if kernel is None else kernels.get(kernel)
    return resolved, bool(samplers) and resolved.is_equivalent(encoder_kernel)


def has_unresolved_columns(likelihood: Likelihood) -> bool:
    """Return whether `likelihood` selects columns by name and has not yet seen a DataFrame."""
    return any(
        getattr(layer, "has_unresolved_names", False) for layer in find_sublayers(likelihood)
    )


def trace_networks(
    encoder: keras.Layer, decoder: keras.Layer, likelihood: Likelihood, spec: DataSpec
) -> EncoderSignature:
    """Build both networks for the input of `spec`, and check the shapes of their outputs."""
    dtype = get_density_dtype()
    inputs = map_arrays(lambda a: keras.KerasTensor(get_shapes(a), dtype), spec.example)
    outputs = encoder(spec.layout.select_encoder_inputs(inputs))
    encoder_example = spec.layout.select_encoder_inputs(spec.example)
    output_order = infer_output_order(encoder, outputs, encoder_example)
    z_shape = parse_encoder_output(outputs, output_order).mean.shape

    x, condition = spec.split_inputs(inputs)
    z = keras.KerasTensor((None, z_shape[2]), dtype)
    likelihood.bind_output_shapes(x, decoder(pack_decoder_inputs(decoder, z, condition)))
    return EncoderSignature(output_order, z_shape)
