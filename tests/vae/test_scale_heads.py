"""Tests of how `PMDVAE.from_vae` reads an encoder's heads, and copies shared layers."""

import keras
import numpy as np
import pytest
from helpers import WIDTH, make_networks, make_patterns, to_array
from keras import layers, ops

import keras_pmd as pmd

pytestmark = pytest.mark.core

# The head's activation, and the sampling layer's map from the head to the standard deviation.
FORMS = {
    "log_variance": (None, lambda head: ops.exp(head / 2)),
    "log_std": (None, ops.exp),
    "std": ("softplus", lambda head: head),
    "variance": ("softplus", ops.sqrt),
    "inverse_softplus_std": (None, ops.softplus),
    "small_noise": (None, lambda head: 0.1 * ops.exp(head)),
}
X = make_patterns(5)


class Sampling(layers.Layer):
    def __init__(self, compute_std, **kwargs):
        super().__init__(**kwargs)
        self.compute_std = compute_std
        self.seed_generator = keras.random.SeedGenerator(0)

    def call(self, mean, head):
        noise = keras.random.normal(ops.shape(mean), seed=self.seed_generator)
        return mean + self.compute_std(head) * noise


@keras.saving.register_keras_serializable("tests")
class LogStdEncoder(layers.Layer):
    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.heads = layers.Dense(4)
        self.sampling = Sampling(ops.exp)

    def call(self, x):
        mean, log_std = ops.split(self.heads(x), 2, axis=1)
        return self.sampling(mean, log_std), mean, log_std


class SharedLayerNetwork(keras.Model):
    def __init__(self, shared, width, **kwargs):
        super().__init__(**kwargs)
        self.stack = [layers.Dense(8), shared, layers.Dense(width)]

    def call(self, x):
        for layer in self.stack:
            x = layer(x)
        return x

    def get_config(self):
        return {"shared": self.stack[1], "width": self.stack[2].units}


def assert_posterior(vae, mean, std, rtol=1e-4):
    posterior = vae.posterior(X)
    np.testing.assert_allclose(posterior.means[:, -1], to_array(mean), atol=1e-5)
    np.testing.assert_allclose(posterior.scales[:, -1], to_array(std), rtol=rtol)


def convert_encoder(encoder, **options):
    return pmd.PMDVAE.from_vae(encoder, make_networks()[1], **options)


@pytest.mark.parametrize("form", FORMS)
def test_scale_form_and_output_order_are_measured_from_z(form):
    keras.utils.set_random_seed(0)
    activation, compute_std = FORMS[form]
    inputs = keras.Input((WIDTH,))
    features = layers.Dense(8, "relu")(inputs)
    mean = layers.Dense(2, name="misleading_log_var")(features)
    head = layers.Dense(2, activation)(features)
    encoder = keras.Model(inputs, [head, mean, Sampling(compute_std)(mean, head)])
    head, mean, _ = encoder(X)
    rtol = 0.05 if form == "small_noise" else 1e-4
    assert_posterior(convert_encoder(encoder), mean, compute_std(head), rtol)


def test_measured_form_of_subclassed_encoder_is_saved(tmp_path):
    encoder = LogStdEncoder()
    _, mean, log_std = encoder(X)
    convert_encoder(encoder).save(tmp_path / "vae.keras")
    assert_posterior(keras.saving.load_model(tmp_path / "vae.keras"), mean, ops.exp(log_std))


@pytest.mark.parametrize("options", [{"activation": "softplus"}, {"name": "z_sigma"}])
def test_doubtful_head_without_z_requires_argument(options):
    inputs = keras.Input((WIDTH,))
    encoder = keras.Model(inputs, [layers.Dense(2)(inputs), layers.Dense(2, **options)(inputs)])
    with pytest.raises(ValueError, match="Pass `scale_head`"):
        convert_encoder(encoder)
    mean, head = encoder(X)
    assert_posterior(convert_encoder(encoder, scale_head="log_std"), mean, ops.exp(head))


def test_single_head_is_split_into_mean_and_log_variance(tmp_path):
    encoder = keras.Sequential([keras.Input((WIDTH,)), layers.Dense(8, "relu"), layers.Dense(4)])
    mean, log_var = ops.split(encoder(X), 2, axis=1)
    convert_encoder(encoder).save(tmp_path / "vae.keras")
    assert_posterior(keras.saving.load_model(tmp_path / "vae.keras"), mean, ops.exp(log_var / 2))
    with pytest.raises(ValueError, match="a mean and a scale"):
        convert_encoder(keras.Sequential([keras.Input((WIDTH,)), layers.Dense(2)]))


@pytest.mark.parametrize("is_subclassed", [False, True])
def test_shared_layer_stays_tied_in_copies(is_subclassed, tmp_path):
    shared = layers.Dense(8, "relu")
    encoder = keras.Sequential([keras.Input((WIDTH,)), layers.Dense(8), shared, layers.Dense(4)])
    decoder = SharedLayerNetwork(shared, WIDTH)
    if not is_subclassed:
        z = keras.Input((2,))
        decoder = keras.Model(z, decoder.call(z))
    decoder(np.zeros((1, 2), "float32"))
    vae = pmd.PMDVAE.from_vae(encoder, decoder, likelihood="bernoulli_logits")
    models = [vae, vae.copy()]
    if not is_subclassed:
        vae.save(tmp_path / "vae.keras")
        models.append(keras.saving.load_model(tmp_path / "vae.keras"))
    for model in models:
        tied_ids = set(map(id, model.encoder.weights)) & set(map(id, model.decoder.weights))
        assert len(tied_ids) == 2
        assert id(shared.kernel) not in tied_ids
        np.testing.assert_allclose(model.encode(X), to_array(encoder(X))[:, :2], atol=1e-5)
        expected = to_array(ops.sigmoid(decoder(X[:, :2])))
        np.testing.assert_allclose(model.decode(X[:, :2]), expected, atol=1e-5)
