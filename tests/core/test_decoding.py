"""Checks that the optimized decoding paths are equivalent to calling the decoder."""

import itertools

import keras
import numpy as np
import pytest
from helpers import BACKEND, make_patterns, to_array
from keras import layers, ops

import keras_pmd as pmd
from keras_pmd._networks.transposed_convolution import call_as_matmul
from keras_pmd.inference.decoding import MAX_BATCHED_WIDTH, ParticleDecoder

pytestmark = pytest.mark.core


def make_recurrent_layers():
    return [layers.RepeatVector(3), layers.LSTM(2, "sigmoid", return_sequences=True)]


def make_rematerialized_layers():
    if BACKEND == "tensorflow":
        pytest.skip("`keras.Model.fit` cannot train rematerialized layers on TensorFlow")
    with keras.RematScope(mode="full"):
        return [layers.Dense(8, "tanh"), layers.Dense(6, "sigmoid"), layers.Reshape((3, 2))]


def make_regularized_layers():
    return [
        layers.Dense(8, activity_regularizer="l2"),
        layers.Dense(6, "sigmoid", activity_regularizer="l2"),
        layers.Reshape((3, 2)),
    ]


def make_sequences(row_count):
    """Create binary data with shape `(row_count, 3, 2)`."""
    return make_patterns(row_count)[:, :6].reshape(-1, 3, 2)


def make_large_conditional_decoder():
    """Create a decoder with a nested model, stateful and stochastic layers, and two outputs."""
    named_inputs = {"z": keras.Input((2,), name="z"), "label": keras.Input((1,), name="label")}
    nested_model = keras.Model(named_inputs, layers.Concatenate()(list(named_inputs.values())))
    z = keras.Input((2,))
    label = keras.Input((1,))
    hidden = nested_model({"z": z, "label": label})
    hidden = layers.Dense(64, activity_regularizer="l2")(hidden)
    hidden = layers.Dropout(0.1)(layers.BatchNormalization()(hidden))
    hidden = layers.Conv2DTranspose(40, 4, strides=4)(layers.Reshape((4, 4, 4))(hidden))
    hidden = layers.GlobalAveragePooling2D()(layers.Conv2D(8, 1)(hidden))
    return keras.Model([z, label], [layers.Dense(3, "sigmoid")(hidden), layers.Dense(1)(hidden)])


def make_conditional_encoder():
    x = [keras.Input((3,)), keras.Input((1,))]
    label = keras.Input((1,))
    return keras.Model([x, label], pmd.MixtureHead(2, 3)(layers.Concatenate()([*x, label])))


@pytest.mark.skipif(BACKEND != "jax", reason="only JAX uses `call_as_matmul`")
def test_call_as_matmul_matches_transposed_convolution(rng):
    import jax

    x = rng.normal(size=(2, 3, 4, 5)).astype("float32")
    cases = itertools.product([(1, 2), (3, 4), (5, 7)], [(1, 1), (2, 3), (3, 2)], ["same", "valid"])
    for index, (kernel_size, strides, padding) in enumerate(cases):
        layer = layers.Conv2DTranspose(
            filters=(1, 4, 7)[index % 3],
            kernel_size=kernel_size,
            strides=strides,
            padding=padding,
            activation="tanh",
            use_bias=index % 4 > 0,
            bias_initializer="random_normal",
        )
        expected = layer(x)
        actual = jax.jit(lambda x, layer=layer: call_as_matmul(layer, x))(x)
        np.testing.assert_allclose(actual, expected, atol=1e-5)


def test_large_decoder_preserves_particle_order(rng):
    decoder_layers = [
        layers.Dense(16 * 16 * 4),
        layers.Reshape((16, 16, 4)),
        layers.Conv2DTranspose(9, 3, strides=2, padding="same"),
        layers.Conv2D(1, 1, activation="sigmoid"),
    ]
    decoder = keras.Sequential([keras.Input((2,)), *decoder_layers])
    particle_decoder = ParticleDecoder(decoder, pmd.likelihoods.Bernoulli())
    z = rng.normal(size=(4, 3, 2)).astype("float32")
    output = particle_decoder.decode_without_gradient(ops.convert_to_tensor(z), None)

    assert particle_decoder.width > MAX_BATCHED_WIDTH
    assert all("call" not in vars(layer) for layer in decoder_layers), "a layer was patched"
    expected = to_array(decoder(z.reshape(-1, 2))).reshape(4, 3, 32, 32, 1)
    mean = particle_decoder.likelihood.mean(output)
    np.testing.assert_allclose(to_array(mean), expected, atol=1e-5)


@pytest.mark.parametrize("dtype_policy", ["float32", "mixed_bfloat16"])
def test_large_stateful_conditional_decoder_reduces_loss(dtype_policy):
    keras.config.set_dtype_policy(dtype_policy)
    try:
        decoder = make_large_conditional_decoder()
        encoder = make_conditional_encoder()
        vae = pmd.PMDVAE(encoder, decoder, ["bernoulli", pmd.likelihoods.Gaussian(1.0)])
    finally:
        keras.config.set_dtype_policy("float32")
    vae.compile(keras.optimizers.Adam(0.03))
    labels = np.arange(20.0)[:, None] % 2
    x = [labels * np.ones(3), 3 * labels]
    losses = vae.fit([x, labels], batch_size=8, epochs=12, verbose=0).history["loss"]
    assert vae.joint.particle_decoder.width > MAX_BATCHED_WIDTH
    assert losses[-1] < losses[0] - 1


@pytest.mark.parametrize(
    "make_layers", [make_recurrent_layers, make_rematerialized_layers, make_regularized_layers]
)
def test_decoder_with_special_layers_trains_and_decodes(make_layers):
    decoder = keras.Sequential([keras.Input((2,)), *make_layers()])
    inputs = keras.Input((3, 2))
    encoder = keras.Model(inputs, pmd.MixtureHead(2, 3)(layers.Flatten()(inputs)))
    vae = pmd.PMDVAE(encoder, decoder)
    vae.compile("sgd")
    initial_weights = decoder.get_weights()
    history = vae.fit(make_sequences(32), verbose=0).history

    for initial, trained in zip(initial_weights, decoder.get_weights(), strict=True):
        assert (initial != trained).any()
    activity_loss = history["loss"][0] - history["reconstruction_loss"][0] - history["kl_loss"][0]
    assert (activity_loss > 0.01) == (make_layers is make_regularized_layers)
    z = np.eye(2, dtype="float32")
    np.testing.assert_allclose(vae.decode(z), to_array(decoder(z)), atol=1e-6)


def test_logits_are_used_only_if_final_sigmoid_is_separable():
    z = keras.Input((2,))
    label = keras.Input((2,))
    shared_layer = layers.Dense(2, "sigmoid")
    nested = keras.Sequential([layers.Dense(4), layers.Activation("sigmoid"), layers.Flatten()])
    cases = [
        (keras.Model([z, label], nested(layers.Concatenate()([z, label]))), True),
        (keras.Model(z, layers.Dense(2, "sigmoid")(z)), True),
        (keras.Model(z, layers.Dense(2, "sigmoid")(z) / 2), False),
        (keras.Model(z, shared_layer(shared_layer(z))), False),
    ]
    points = ops.array([[3.0, -2.0]])
    for decoder, expects_logits in cases:
        particle_decoder = ParticleDecoder(decoder, pmd.likelihoods.Bernoulli())
        condition = points + 1 if len(decoder.inputs) > 1 else None
        mean = particle_decoder.likelihood.mean(particle_decoder.decode_rows(points, condition))
        expected = decoder(points if condition is None else [points, condition])
        np.testing.assert_allclose(to_array(mean), to_array(expected), atol=1e-6)
        assert particle_decoder.likelihood.from_logits == expects_logits


def test_activity_losses_do_not_accumulate_in_custom_training_loop():
    decoder = keras.Sequential([keras.Input((2,)), *make_regularized_layers()])
    x = make_sequences(5)
    z = ops.ones((5, 3, 2))
    loss = pmd.PMDLoss()
    for _ in range(3):
        loss(x, decoder, z, z, z, training=True)
    assert len(decoder.losses) == 2
