"""Tests of `PMDVAE.from_vae`, and of `PMDVAE` on the encoder of a plain VAE."""

import keras
import numpy as np
import pytest
from custom_objects import SubclassedEncoder
from helpers import WIDTH, make_networks, make_patterns, to_array
from keras import layers, ops

import keras_pmd as pmd

pytestmark = pytest.mark.core

CONSTRUCTORS = [pmd.PMDVAE, pmd.PMDVAE.from_vae]
CONSTANT_PENALTY = 7
MEAN_ATOL = 1e-5  # Allows for float32 rounding in the weighted sum of identical kernel means.
LOSS_ATOL = 1e-3  # Allows for float32 rounding in the difference of three logged losses.
MIN_KERNEL_SPREAD = 0.02  # Identical kernels, as before training, have a spread of zero.


class FixedSeedSampling(layers.Layer):
    def call(self, inputs):
        mean, log_var = inputs
        return mean + ops.exp(log_var / 2) * keras.random.normal(ops.shape(mean), seed=0)


class PenalizedSampling(layers.Layer):
    """Samples z. If `kl_weight` is nonzero, it adds a KL loss and a constant loss."""

    def __init__(self, kl_weight=0.0, **kwargs):
        super().__init__(**kwargs)
        self.kl_weight = kl_weight
        self.seed_generator = keras.random.SeedGenerator(0)

    def call(self, inputs):
        mean, log_var = inputs
        if self.kl_weight:
            kl_loss = ops.sum(mean**2 + ops.exp(log_var) - 1 - log_var, axis=-1) / 2
            self.add_loss(self.kl_weight * ops.mean(kl_loss))
            self.add_loss(CONSTANT_PENALTY + 0 * ops.mean(mean))
        noise = keras.random.normal(ops.shape(mean), seed=self.seed_generator)
        return mean + ops.exp(log_var / 2) * noise


class SampleFirstEncoder(SubclassedEncoder):
    """Returns `(z, mean, log_var)`."""

    def __init__(self, latent_dim, kl_weight=0.0, **kwargs):
        super().__init__(latent_dim, **kwargs)
        self.sampling = PenalizedSampling(kl_weight)

    def call(self, x):
        mean, log_var = super().call(x)
        return self.sampling((mean, log_var)), mean, log_var


def build_functional_encoder():
    inputs = keras.Input((WIDTH,))
    features = layers.Dense(16, "tanh")(inputs)
    mean = layers.Dense(2)(features)
    log_var = layers.Dense(2)(features)
    return keras.Model(inputs, [mean, log_var, FixedSeedSampling()([mean, log_var])])


def build_subclassed_encoder():
    return SubclassedEncoder(2)


def build_decoder(latent_dim=2):
    _, decoder = make_networks(latent_dim)
    return decoder


@pytest.mark.parametrize("build_encoder", [build_functional_encoder, build_subclassed_encoder])
def test_from_vae_lowers_initial_loss_and_preserves_original_networks(build_encoder, tmp_path):
    encoder = build_encoder()
    decoder = build_decoder()
    x = make_patterns(1000)
    plain_vae = pmd.PMDVAE(encoder, decoder, objective="thesis", kernel="gaussian")
    plain_vae.compile(keras.optimizers.Adam(0.02))
    plain_vae.fit(x, epochs=3, verbose=0)
    original_weights = [*encoder.get_weights(), *decoder.get_weights()]

    mixture_vae = pmd.PMDVAE.from_vae(encoder, decoder, num_particles=6)
    mixture_vae.compile(keras.optimizers.Adam(0.01))
    np.testing.assert_allclose(mixture_vae.encode(x), to_array(encoder(x)[0]), atol=MEAN_ATOL)
    assert mixture_vae.evaluate(x, verbose=0)[0] < plain_vae.evaluate(x, verbose=0)[0]

    mixture_vae.fit(x, epochs=2, verbose=0)
    assert mixture_vae.diagnostics(x)["kernel_spread"] > MIN_KERNEL_SPREAD
    current_weights = [*encoder.get_weights(), *decoder.get_weights()]
    for current, original in zip(current_weights, original_weights, strict=True):
        assert np.array_equal(current, original)

    path = tmp_path / "mixture.keras"
    mixture_vae.save(path)
    np.testing.assert_array_equal(keras.saving.load_model(path).encode(x), mixture_vae.encode(x))


@pytest.mark.parametrize("construct_vae", CONSTRUCTORS)
@pytest.mark.parametrize("output_order", ["z-mean-log_var", "log_var-z-mean"])
def test_functional_encoder_with_lambdas_may_order_outputs_freely(output_order, construct_vae):
    inputs = keras.Input((WIDTH,))
    centered = layers.Lambda(lambda values: 2 * values - 1)(inputs)
    features = layers.Dense(8, activation=lambda values: values * values)(centered)
    mean = layers.Dense(2)(features)
    log_var = layers.Dense(2, name="z_log_var")(features)
    sampling = layers.Lambda(lambda pair: pair[0] + ops.exp(pair[1] / 2), output_shape=(2,))
    outputs = {"mean": mean, "log_var": log_var, "z": sampling([mean, log_var])}
    encoder = keras.Model(inputs, [outputs[name] for name in output_order.split("-")])
    x = make_patterns(5)
    expected = to_array(keras.Model(inputs, mean)(x))

    vae = construct_vae(encoder, build_decoder())
    np.testing.assert_allclose(vae.encode(x), expected, atol=MEAN_ATOL)


@pytest.mark.parametrize("construct_vae", CONSTRUCTORS)
def test_subclassed_encoder_may_return_sample_first(construct_vae):
    encoder = SampleFirstEncoder(2)
    x = make_patterns(5)
    _, expected, _ = encoder(x)

    vae = construct_vae(encoder, build_decoder())
    np.testing.assert_allclose(vae.encode(x), to_array(expected), atol=MEAN_ATOL)


@pytest.mark.parametrize("construct_vae", CONSTRUCTORS)
def test_encoder_kl_loss_is_dropped_and_other_losses_are_kept(construct_vae):
    encoder = SampleFirstEncoder(3, kl_weight=0.5)
    x = make_patterns(32)
    encoder(x)  # Builds the encoder's weights.

    with pytest.warns(UserWarning, match="adds a KL term"):
        vae = construct_vae(encoder, build_decoder(3))
        vae.compile("adam")
        logs = vae.train_on_batch(x, return_dict=True)
    extra_loss = logs["loss"] - logs["reconstruction_loss"] - logs["kl_loss"]
    assert extra_loss == pytest.approx(CONSTANT_PENALTY, abs=LOSS_ATOL)
