"""Models, data and assertions that the PMDVAE tests share."""

import keras
import numpy as np
import pytest
from helpers import WIDTH, make_small_vae
from keras import layers

import keras_pmd as pmd

# Keras warns at the end of any stream whose length it does not know.
ignore_end_of_stream = pytest.mark.filterwarnings("ignore:Your input ran out")


def make_correlated_data(rng, row_count=128):
    """Return four noisy columns with one common factor, `(row_count, 4)`."""
    factor = rng.normal(size=(row_count, 1))
    return factor * [1, -1, 1, 0.5] + 0.2 * rng.normal(size=(row_count, 4))


def make_gaussian_vae(**options):
    """Return a compiled model for the data of `make_correlated_data`."""
    return make_small_vae(3, width=4, output=None, likelihood="gaussian", **options)


def make_rescaled_vae(latent_dim):
    return pmd.PMDVAE.dense((WIDTH,), latent_dim, seed=0)


def make_unscaled_vae(latent_dim):
    """Return the same model without layer rescaling, which any regularizer disables."""
    regularizer = keras.regularizers.L2(0.0)
    return pmd.PMDVAE.dense((WIDTH,), latent_dim, seed=0, kernel_regularizer=regularizer)


def concatenate_flattened(*tensors):
    return layers.Concatenate()([layers.Flatten()(tensor) for tensor in tensors])


def save_and_load(model, directory):
    path = directory / "model.keras"
    model.save(path)
    return keras.saving.load_model(path)


def assert_weights_equal(model, expected_weights):
    for weight, expected in zip(model.get_weights(), expected_weights, strict=True):
        assert np.array_equal(weight, expected)
