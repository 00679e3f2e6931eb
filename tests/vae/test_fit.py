"""`PMDVAE.fit`: metrics, compilation, kinds of network and denoising targets."""

import os

import keras
import numpy as np
import pytest
from helpers import (
    WIDTH,
    make_networks,
    make_patterns,
    make_small_vae,
    tensorflow_only,
    to_array,
)
from keras import layers
from vae_helpers import save_and_load

import keras_pmd as pmd

METRIC_NAMES = {"loss", "reconstruction_loss", "kl_loss", "effective_particles"}


@pytest.mark.core
def test_fit_reduces_the_loss_and_reports_its_terms():
    vae = make_small_vae(rate=0.03)
    x = make_patterns(300)
    history = vae.fit(x, epochs=12, validation_split=0.2, verbose=0).history
    assert set(history) == METRIC_NAMES | {f"val_{name}" for name in METRIC_NAMES}
    assert history["val_loss"][-1] < 5 < history["loss"][0]
    sum_of_terms = np.add(history["reconstruction_loss"], history["kl_loss"])
    np.testing.assert_allclose(sum_of_terms, history["loss"], rtol=1e-4)
    assert history["effective_particles"][-1] > 3
    assert not vae.alpha.trainable
    assert ((vae.predict(x, verbose=0) > 0.5) == x).mean() > 0.9


def test_clone_model_keeps_the_options_and_shares_no_weights():
    vae = make_small_vae(objective="elbo")
    clone = keras.models.clone_model(vae)
    clone.compile("adam")
    clone.fit(make_patterns(), verbose=0)
    assert clone.pmd_loss.objective == "elbo"
    assert to_array(clone.alpha).std() > 0
    assert set(map(id, clone.weights)).isdisjoint(map(id, vae.weights))


@tensorflow_only
def test_second_fit_does_not_retrace(monkeypatch):
    vae = make_small_vae()
    vae.fit(make_patterns(), verbose=0)
    calls = []
    monkeypatch.setattr(type(vae), "compute_loss", lambda *_: calls.append(1))
    vae.fit(make_patterns(), epochs=3, verbose=0)
    assert not calls
    assert to_array(vae.pmd_loss.step) == 12


@tensorflow_only
def test_xla_is_disabled_near_the_memory_mapping_limit(monkeypatch):
    monkeypatch.setattr("keras_pmd._backends.tensorflow.MAX_MAPPINGS", 10)
    vae = pmd.PMDVAE(*make_networks())
    vae.compile("adam")
    assert vae.jit_compile == (not os.path.exists("/proc/self/maps"))
    assert np.isfinite(vae.fit(make_patterns(), verbose=0).history["loss"]).all()


@pytest.mark.core
def test_convolutional_decoder_trains_with_normalization_and_regularizers():
    inputs = keras.Input((4, 3, 1))
    outputs = pmd.MixtureHead(3, 4)(layers.Flatten()(layers.Conv2D(4, 2)(inputs)))
    decoder_layers = [
        keras.Input((3,)),
        layers.Dense(24, kernel_regularizer="l2"),
        layers.BatchNormalization(),
        layers.Dropout(0.1),
        layers.Reshape((3, 2, 4)),
        layers.Conv2DTranspose(1, 2, activation="sigmoid"),
    ]
    vae = pmd.PMDVAE(keras.Model(inputs, outputs), keras.Sequential(decoder_layers))
    vae.compile(keras.optimizers.Adam(0.02), metrics=["mae"])
    history = vae.fit(make_patterns().reshape(-1, 4, 3), epochs=10, verbose=0).history
    assert history["mae"][-1] < history["mae"][0] - 0.1
    assert history["loss"][-1] > history["reconstruction_loss"][-1] + history["kl_loss"][-1]
    assert vae.sample(2).shape == (2, 4, 3, 1)


@pytest.mark.core
def test_first_fit_builds_subclassed_networks():
    class UnbuiltEncoder(keras.Model):
        def __init__(self):
            super().__init__()
            self.head = pmd.MixtureHead(2, 3)

        def call(self, x):
            return self.head(x)

    vae = pmd.PMDVAE(UnbuiltEncoder(), keras.Sequential([layers.Dense(WIDTH, "sigmoid")]))
    vae.compile("adam")
    vae.fit(make_patterns(), verbose=0)
    assert vae.encode(make_patterns(5)).shape == (5, 2)
    assert to_array(vae.alpha).std() > 0


def test_default_estimator_reconstructs_a_target_that_differs_from_the_input():
    vae = make_small_vae(rate=0.05)
    x = make_patterns()
    vae.fit(x, np.ones_like(x), epochs=15, verbose=0)
    assert vae.predict(x, verbose=0).mean() > 0.9


def test_decoder_learns_a_target_that_differs_from_the_input():
    vae = make_small_vae(rate=0.05, forward_particles="all")
    x = make_patterns()
    vae.fit(x, np.ones_like(x), epochs=15, verbose=0)
    assert vae.sample(500).mean() > 0.9


@pytest.mark.core
def test_denoising_model_accepts_inputs_outside_the_likelihood_support(rng, tmp_path):
    vae = make_small_vae(3, rate=0.03)
    clean = make_patterns(640)
    noisy = clean + 0.5 * rng.normal(size=clean.shape)
    vae.fit(noisy, clean, epochs=6, verbose=0)
    denoised = save_and_load(vae, tmp_path).predict(noisy, verbose=0)
    assert np.mean((denoised > 0.5) != clean) < 0.7 * np.mean((noisy > 0.5) != clean)
