"""Custom objects as a user would register them. The saved fixtures fix their names."""

import keras
from keras import layers, ops

import keras_pmd as pmd


@keras.saving.register_keras_serializable("tests")
class Logistic(pmd.kernels.Kernel):
    def log_prob(self, noise):
        return -noise - 2 * ops.softplus(-noise)

    def sample(self, shape, seed):
        uniform = keras.random.uniform(shape, 1e-6, 1 - 1e-6, seed=seed)
        return ops.log(uniform / (1 - uniform))


@keras.saving.register_keras_serializable("tests")
def laplace(x, output):
    return -ops.abs(x - output) / 0.5


@keras.saving.register_keras_serializable("tests")
def tfp_normal(output):
    import tensorflow_probability as tfp

    return tfp.distributions.Normal(output, 0.5)


@keras.saving.register_keras_serializable("tests")
class SubclassedEncoder(layers.Layer):
    def __init__(self, latent_dim, **kwargs):
        super().__init__(**kwargs)
        self.mean = layers.Dense(latent_dim)
        self.log_var = layers.Dense(latent_dim)

    def call(self, x):
        return self.mean(x), self.log_var(x)
