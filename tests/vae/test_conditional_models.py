"""Models whose decoder takes a condition in addition to z."""

import keras
import numpy as np
import pytest
from helpers import WIDTH, make_patterns
from keras import layers
from scipy import stats
from vae_helpers import concatenate_flattened, save_and_load

import keras_pmd as pmd

pytestmark = pytest.mark.core


def test_samples_and_log_prob_depend_on_the_condition(tmp_path):
    data_input = keras.Input((WIDTH,))
    latent_input = keras.Input((2,))
    label_input = keras.Input((1,))
    encoder_inputs = [data_input, label_input]
    decoder_inputs = [latent_input, label_input]
    encoder_outputs = pmd.MixtureHead(2, 3)(layers.Concatenate()(encoder_inputs))
    decoder_outputs = layers.Dense(WIDTH, "sigmoid")(layers.Concatenate()(decoder_inputs))
    encoder = keras.Model(encoder_inputs, encoder_outputs)
    vae = pmd.PMDVAE(encoder, keras.Model(decoder_inputs, decoder_outputs))
    # A constant encoder prevents z from encoding the label.
    encoder.set_weights([0 * weight for weight in encoder.get_weights()])
    encoder.trainable = False
    labels = np.arange(64) % 2 * 2.0 - 1
    x = np.repeat(labels[:, None] > 0, WIDTH, axis=1)
    vae.compile(keras.optimizers.Adam(0.1))
    vae.fit([x, labels], validation_data=[x, labels], epochs=30, verbose=0)

    loaded = save_and_load(vae, tmp_path)
    assert loaded.sample(50, condition=[1]).mean() > 0.7
    assert loaded.sample(50, condition=[-1]).mean() < 0.3
    assert (loaded.log_prob([x, labels]) > loaded.log_prob([x, -labels]) + 3).all()


def test_invalid_embedding_id_raises():
    data_input = keras.Input((WIDTH,))
    latent_input = keras.Input((2,))
    id_input = keras.Input((1,), dtype="int32")
    features = concatenate_flattened(latent_input, layers.Embedding(3, 2)(id_input))
    decoder = keras.Model([latent_input, id_input], layers.Dense(WIDTH, "sigmoid")(features))
    vae = pmd.PMDVAE(keras.Model(data_input, pmd.MixtureHead(2, 2)(data_input)), decoder)
    assert vae.sample(2, condition=[2]).shape == (2, WIDTH)
    for invalid_id in (3, -1, 0.5):
        with pytest.raises(ValueError, match="`Embedding`'s ids"):
            vae.encode([make_patterns(1), [invalid_id]])
        with pytest.raises(ValueError, match="`Embedding`'s ids"):
            vae.sample(1, condition=[invalid_id])


def test_conditions_may_be_lists_dicts_or_decoder_only_inputs(rng, tmp_path):
    x = keras.Input((3,), name="x")
    z = keras.Input((1,), name="z")
    u = keras.Input((1,), name="u")
    v = keras.Input((2,), name="v")
    output_layer = layers.Dense(3)
    decoder_output = output_layer(concatenate_flattened(z, u, v))

    data_list = [rng.normal(size=(5, width)) for width in (3, 1, 2)]
    data_dict = dict(zip("xuv", data_list, strict=True))
    x_values, *condition_list = data_list
    condition_dict = {"u": data_dict["u"], "v": data_dict["v"]}
    matrix = output_layer.get_weights()[0]
    expected_mean = np.hstack(condition_list) @ matrix[1:]
    residual_distribution = stats.multivariate_normal(cov=matrix[:1].T @ matrix[:1] + np.eye(3))
    expected_log_prob = residual_distribution.logpdf(x_values - expected_mean)

    cases = [
        ([x, u, v], [z, u, v], data_list, condition_list),
        ({"x": x, "u": u, "v": v}, {"z": z, "u": u, "v": v}, data_dict, condition_dict),
        ({"x": x, "u": u, "v": v}, [z, v, u], data_dict, condition_dict),
        (x, [z, u, v], data_list, condition_list),
        (x, {"z": z, "u": u, "v": v}, [x_values, condition_dict], condition_dict),
    ]
    for encoder_inputs, decoder_inputs, data, condition in cases:
        features = concatenate_flattened(*keras.tree.flatten(encoder_inputs), x)
        encoder = keras.Model(encoder_inputs, pmd.MixtureHead(1, 2)(features))
        decoder = keras.Model(decoder_inputs, decoder_output)
        vae = pmd.PMDVAE(encoder, decoder, pmd.likelihoods.Gaussian(1.0))
        vae.compile(keras.optimizers.SGD(0.0), run_eagerly=True)
        vae.fit(data, validation_data=data, verbose=0)
        loaded = save_and_load(vae, tmp_path)
        np.testing.assert_allclose(loaded.log_prob(data), expected_log_prob, atol=0.01)
        decoded = loaded.decode(np.zeros((5, 1)), condition)
        np.testing.assert_allclose(decoded, expected_mean, atol=1e-5)
