"""Wraps `encode` in a Keras model for serving."""

import keras

from keras_pmd._arrays import Nest, Shape, Tensor, get_density_dtype, map_arrays
from keras_pmd.vae.joint import VAEJoint


class _PosteriorMean(keras.layers.Layer):
    """Computes the posterior mean, and tracks only the variables that the computation reads."""

    def __init__(self, joint: VAEJoint) -> None:
        super().__init__(dtype=get_density_dtype(), name="embedding")
        self.joint = joint
        self.joint_variables = joint.variables

    def call(self, inputs: Nest) -> Tensor:
        with keras.StatelessScope([(v, v.value) for v in self.joint_variables]):
            return self.joint.compute_posterior_mean(inputs)

    def compute_output_shape(self, input_shape: Nest) -> Shape:
        return (None, self.joint.latent_dim)


def make_embedding_model(joint: VAEJoint) -> keras.Model:
    """Return a model that maps the VAE's input, `(n, ...)`, to posterior means, `(n, d)`."""
    example = joint.spec.example
    inputs = map_arrays(lambda a: keras.Input(a.shape[1:], dtype=get_density_dtype()), example)
    model = keras.Model(inputs, _PosteriorMean(joint)(inputs))
    model(example)  # Keras' ONNX export requires a model that has been called.
    return model
