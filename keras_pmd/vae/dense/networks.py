"""The fully connected hidden layers of `PMDVAE.dense`."""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence

import keras
import numpy as np
from keras import initializers, layers, tree

from keras_pmd._arrays import Nest, Tensor, make_integer_seed
from keras_pmd._checks import check_count
from keras_pmd.distributions.likelihoods import Likelihood
from keras_pmd.inference.lattice import MAX_LATTICE_DIM
from keras_pmd.vae.dense.defaults import is_binary
from keras_pmd.vae.dense.heads import apply_mixture_head, make_decoder_model
from keras_pmd.vae.dense.inputs import (
    list_array_likelihoods,
    make_encoder_model,
    make_inputs,
    scale_exposure,
    scale_input,
)
from keras_pmd.vae.exposure import make_exposure_input

# Adam's step size is the same for every weight, so a layer with a small fan-in learns slowly.
# Multiplying its input by a gain, and dividing its initial weights by that gain, multiplies its
# effective learning rate. The gain is `UNIT_GAIN_FAN_IN / fan_in`, within [1, `MAX_INPUT_GAIN`].
UNIT_GAIN_FAN_IN = 256
MAX_INPUT_GAIN = 4
RELU_MEAN = 0.4  # E[relu(u)] for a standard normal u
HE_VARIANCE_SCALE = 2.0
FIRST_LAYER_BIAS_STDDEV = 1.5  # With zero biases, every ReLU boundary would pass through z = 0.

type Activation = str | Callable[[Tensor], Tensor]
type Regularizer = keras.regularizers.Regularizer | str | None


@dataclasses.dataclass(frozen=True, kw_only=True)
class DenseNetworkBuilder:
    """Builds an encoder and a mirrored decoder, whose initial weights depend only on `rng`.

    The other attributes are the arguments of `PMDVAE.dense`.
    """

    shape: Nest
    latent_dim: int
    hidden: Sequence[int]
    activation: Activation
    likelihood: Likelihood
    skip: bool
    kernel_regularizer: Regularizer
    exposure: bool
    rng: np.random.Generator

    @property
    def is_reparameterized(self) -> bool:
        """Whether layers get input gain and centring, which would distort a weight penalty."""
        return is_binary(self.likelihood) and self.kernel_regularizer is None

    def build_encoder(self, num_particles: int) -> keras.Model:
        """Return a model from x, or `[x, exposure]`, to the kernels' `[mean, log_var]`."""
        inputs = make_inputs(self.shape, self.likelihood)
        pairs = zip(tree.flatten(inputs), list_array_likelihoods(self.likelihood), strict=True)
        parts = [_flatten_features(scale_input(x, likelihood)) for x, likelihood in pairs]
        if self.exposure:
            exposure = make_exposure_input()
            inputs = [inputs, exposure]
            parts.append(scale_exposure(exposure))
        input_features = layers.Concatenate()(parts) if len(parts) > 1 else parts[0]
        features = input_features
        for units in self.hidden:
            features = self._apply_dense(features, units, self.activation, HE_VARIANCE_SCALE)
            features = self._rescale_features(features)
        features = self._add_skip_connection(features, input_features)
        outputs = apply_mixture_head(features, self.latent_dim, num_particles, self.rng)
        return make_encoder_model(inputs, outputs)

    def build_decoder(self) -> keras.Model:
        """Return a model from z, or `[z, exposure]`, to the likelihood's parameters."""
        z = keras.Input((self.latent_dim,))
        if self.is_reparameterized and self.hidden:
            # Nesting changes the weight paths, so weights saved without the gain fail to load.
            body_input = keras.Input((self.latent_dim,))
            body_output = self._apply_decoder_layers(body_input)
            features = keras.Model(body_input, body_output, name="decoder_body")(z)
        else:
            features = self._apply_decoder_layers(z)
        project = functools.partial(self._project_features, self._add_skip_connection(features, z))
        return make_decoder_model(z, project, self.shape, self.likelihood, self.exposure)

    def _apply_decoder_layers(self, z: Tensor) -> Tensor:
        features = z
        for index, units in enumerate(reversed(self.hidden)):
            variance_scale, bias_stddev = self._get_decoder_initialization(index)
            input_gain = self._compute_input_gain(features.shape[1])
            features = self._rescale_features(features, input_gain, is_activation=index > 0)
            features = self._apply_dense(
                features, units, self.activation, variance_scale, bias_stddev, input_gain
            )
        return self._rescale_features(features, is_activation=features is not z)

    def _get_decoder_initialization(self, layer_index: int) -> tuple[float | None, float]:
        """Return the `variance_scale` and `bias_stddev` of one of the decoder's hidden layers."""
        if self.latent_dim > MAX_LATTICE_DIM:
            return HE_VARIANCE_SCALE, 0.0
        if layer_index == 0:
            return self.latent_dim, FIRST_LAYER_BIAS_STDDEV
        return None, 0.0

    def _compute_input_gain(self, fan_in: int) -> float:
        if not self.is_reparameterized:
            return 1
        return max(1, min(UNIT_GAIN_FAN_IN / fan_in, MAX_INPUT_GAIN))

    def _rescale_features(
        self, features: Tensor, input_gain: float = 1.0, *, is_activation: bool = True
    ) -> Tensor:
        """Centre ReLU activations and apply `input_gain`, to condition the next layer better."""
        is_centred = (
            self.is_reparameterized
            and is_activation
            and self.activation == "relu"
            and self.latent_dim > MAX_LATTICE_DIM
        )
        if input_gain == 1 and not is_centred:
            return features
        offset = -input_gain * RELU_MEAN if is_centred else 0.0
        return layers.Rescaling(input_gain, offset)(features)

    def _apply_dense(
        self,
        features: Tensor,
        units: int,
        activation: Activation | None,
        variance_scale: float | None,
        bias_stddev: float = 0.0,
        input_gain: float = 1.0,
    ) -> Tensor:
        """Apply a new `Dense` layer to `features`, which were multiplied by `input_gain`.

        The initial weights have the variance `variance_scale / fan_in`, or Glorot's for `None`,
        and are then divided by `input_gain`.
        """
        units = check_count("hidden", units)
        fan_in = features.shape[1]
        variance = variance_scale / fan_in if variance_scale else 2 / (fan_in + units)
        seed = make_integer_seed(self.rng)
        bias_initializer = "zeros"
        if bias_stddev:
            bias_initializer = initializers.RandomNormal(0, bias_stddev, seed + 1)
        return layers.Dense(
            units,
            activation,
            kernel_initializer=initializers.RandomNormal(0, variance**0.5 / input_gain, seed),
            bias_initializer=bias_initializer,
            kernel_regularizer=self.kernel_regularizer,
        )(features)

    def _project_features(
        self, features: Tensor, output_shape: tuple[int, ...], variance_scale: float | None
    ) -> Tensor:
        """Map `features` linearly to `(batch, *output_shape)`."""
        values = self._apply_dense(features, math.prod(output_shape), None, variance_scale)
        return layers.Reshape(output_shape)(values) if len(output_shape) > 1 else values

    def _add_skip_connection(self, features: Tensor, network_input: Tensor) -> Tensor:
        if not self.skip or features is network_input:
            return features
        return layers.Concatenate()([features, network_input])


def _flatten_features(features: Tensor) -> Tensor:
    return layers.Flatten()(features) if len(features.shape) > 2 else features
