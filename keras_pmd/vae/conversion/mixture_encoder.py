"""Converts a plain VAE's encoder to a mixture encoder that initially has the same posterior."""

from collections.abc import Sequence

import keras
from keras import ops

from keras_pmd._arrays import Config, Nest, Tensor, get_shapes, make_zero_batch
from keras_pmd._networks.introspection import get_declared_inputs
from keras_pmd._saving.serialization import deserialize_if_config, register, serialize
from keras_pmd.layers import KernelOffsets
from keras_pmd.vae.conversion.copying import copy_networks
from keras_pmd.vae.conversion.heads import HeadLayout, infer_head_layout, split_heads


@register
class WidenedEncoder(keras.Model):
    """The mixture encoder for a subclassed encoder, whose hidden features are not accessible.

    The kernels' offsets are functions of the mean and the log variance.

    Args:
        encoder: A plain VAE's encoder.
        num_particles: The number of kernels, m.
        scale_head: As in `PMDVAE.from_vae`. The default applies to configs without this key.
        layout: The fields of a `HeadLayout`, or `None` to infer them in `build`.
    """

    def __init__(
        self,
        encoder: keras.Layer,
        num_particles: int,
        scale_head: str | None = "log_variance",
        layout: Sequence[Nest] | None = None,
        **kwargs: object,
    ) -> None:
        super().__init__(**kwargs)
        self.encoder = deserialize_if_config(encoder)
        self.num_particles = num_particles
        self.scale_head = scale_head
        self.layout_fields = layout

    def build(self, input_shape: Nest) -> None:
        outputs = self.encoder(keras.tree.map_shape_structure(keras.KerasTensor, input_shape))
        if self.layout_fields is None:
            example = make_zero_batch(input_shape)
            layout = infer_head_layout(self.encoder, outputs, example, self.scale_head)
            self.layout_fields = list(layout)
        mean, _ = self._compute_parameters(outputs)
        self.offsets = KernelOffsets(mean.shape[1], self.num_particles, initial_log_var=0)
        self.offsets.build([(None, 2 * mean.shape[1]), mean.shape, mean.shape])

    def call(self, inputs: Nest, training: bool | None = None) -> tuple[Tensor, Tensor]:
        mean, log_var = self._compute_parameters(self.encoder(inputs, training=training))
        return self.offsets([ops.concatenate([mean, log_var], axis=-1), mean, log_var])

    def _compute_parameters(self, outputs: Nest) -> tuple[Tensor, Tensor]:
        return HeadLayout._make(self.layout_fields or ()).compute_parameters(split_heads(outputs))

    def get_config(self) -> Config:
        return {
            **super().get_config(),
            "encoder": serialize(self.encoder),
            "num_particles": self.num_particles,
            "scale_head": self.scale_head,
            "layout": self.layout_fields and list(self.layout_fields),
        }


def convert_networks(
    encoder: keras.Layer, decoder: keras.Layer, num_particles: int, scale_head: str | None
) -> tuple[keras.Model, keras.Layer]:
    """Copy both networks, and give the encoder `num_particles` kernels equal to its Gaussian."""
    inputs = get_declared_inputs(encoder)
    if inputs is None:
        encoder_copy, decoder_copy = copy_networks(encoder, decoder)
        converted = WidenedEncoder(encoder_copy, num_particles, scale_head)
        build_config = encoder.get_build_config() if encoder.built else None
        if build_config:
            converted.build(build_config["input_shape"])
        return converted, decoder_copy

    _check_single_head(encoder.outputs, decoder)
    example = make_zero_batch(get_shapes(inputs))
    layout = infer_head_layout(encoder, encoder.outputs, example, scale_head)
    # The sampling layer is dropped, so copying and loading do not need its class.
    parameters = list(layout.compute_parameters(split_heads(encoder.outputs)))
    model_inputs = encoder.input if isinstance(encoder, keras.Function) else inputs
    gaussian_encoder = keras.Model(model_inputs, parameters, name=encoder.name)
    encoder_copy, decoder_copy = copy_networks(gaussian_encoder, decoder)
    return _add_kernel_offsets(encoder_copy, num_particles), decoder_copy


def _check_single_head(outputs: list[Tensor], decoder: keras.Layer) -> None:
    """Raise if the encoder's only output is z itself, as in a deterministic autoencoder."""
    z = get_declared_inputs(decoder)
    if len(outputs) == 1 and outputs[0].shape == getattr(z, "shape", None):
        raise ValueError(
            "`encoder` must be a plain VAE's encoder, which returns a mean and a scale. Received: "
            f"one output with the shape of the decoder's input, {z.shape}. Return both heads."
        )


def _add_kernel_offsets(encoder: keras.Model, num_particles: int) -> keras.Model:
    """Compute the offsets from the input of the last `Dense` layer, if that is a feature vector."""
    mean, log_var = encoder.outputs
    dense_layers = [layer for layer in encoder.layers if isinstance(layer, keras.layers.Dense)]
    if dense_layers and len(dense_layers[-1].input.shape) == 2:
        features = dense_layers[-1].input
    else:
        features = ops.concatenate([mean, log_var], axis=-1)
    offsets = KernelOffsets(mean.shape[1], num_particles, initial_log_var=0)
    return keras.Model(encoder.input, list(offsets([features, mean, log_var])), name=encoder.name)
