"""Divergence, non-finite gradients and badly scaled data raise, and leave the weights finite."""

import keras
import numpy as np
import pytest
from helpers import has_finite_weights, make_networks, make_patterns, make_small_vae, to_array
from keras import layers, ops
from vae_helpers import assert_weights_equal, make_correlated_data, make_gaussian_vae

import keras_pmd as pmd

pytestmark = pytest.mark.core


def test_divergence_raises_and_leaves_finite_weights(rng):
    vae = make_gaussian_vae()
    vae.compile(keras.optimizers.SGD(100.0))
    with pytest.raises(ValueError, match="lower the learning rate"):
        vae.fit(make_correlated_data(rng), epochs=20, verbose=0)
    assert has_finite_weights(vae)


def test_non_finite_gradient_is_not_applied():
    # The square root of 0 is finite, but its gradient is not.
    vae = make_small_vae(3, likelihood=lambda x, output: -ops.sqrt(0 * output))
    initial_weights = vae.decoder.get_weights()
    with pytest.raises(ValueError, match="gradient must be finite"):
        vae.train_on_batch(make_patterns(8))
    assert_weights_equal(vae.decoder, initial_weights)
    assert to_array(vae.optimizer.iterations) == 0


def test_unstandardized_columns_raise_unless_the_networks_normalize_them(rng):
    vae = make_gaussian_vae(allow_missing=True)
    standardized = make_correlated_data(rng, 640)
    for scale, offset in [(15000, 60000), (3600, 1.7e9), (0.1, -300), (1e-5, 0)]:
        x = standardized * [1, 1, scale, 1] + [0, 0, offset, 0]
        # The first two cases are passed as arrays, and the last two as streams.
        data = x if scale > 1 else (batch for batch in np.split(x, 10))
        with pytest.raises(ValueError, match="column 2.*Standardise"):
            vae.fit(data, verbose=0)

    x = standardized * [10, 15000, 1e-5, 5] + [40, 60000, 0, 70]
    moments = {"mean": x.mean(0), "variance": x.var(0)}
    inputs = keras.Input((4,))
    base_encoder, _ = make_networks(3, width=4)
    encoder = keras.Model(inputs, base_encoder(layers.Normalization(**moments)(inputs)))
    decoder = keras.Sequential(
        [keras.Input((3,)), layers.Dense(4), layers.Normalization(**moments, invert=True)]
    )
    vae = pmd.PMDVAE(encoder, decoder, pmd.likelihoods.Gaussian(0.3 * x.std(0)))
    vae.compile(keras.optimizers.Adam(0.03))
    vae.fit(x, epochs=5, verbose=0)
    assert (np.std(vae.predict_on_batch(x) - x, axis=0) < 0.6 * x.std(0)).all()
