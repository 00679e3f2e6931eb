"""Exported encoders reproduce `encode`."""

import keras
import numpy as np
import pytest
from helpers import BACKEND, WIDTH, make_networks, make_patterns, make_small_vae, tensorflow_only
from keras import layers

import keras_pmd as pmd

ONNX_CONVERTERS = {"tensorflow": "tf2onnx", "jax": "jax2onnx", "torch": "onnx"}


@pytest.fixture(scope="module")
def fitted_vae():
    keras.utils.set_random_seed(0)
    inputs = keras.Input((WIDTH,))
    mean, log_var = pmd.MixtureHead(2, 4)(layers.Dense(8, "tanh")(inputs))
    encoder = keras.Model(inputs, [mean, log_var, pmd.MixtureSampler()([mean, log_var])])
    vae = pmd.PMDVAE(encoder, make_networks(output=None)[1], "gaussian", allow_missing=True)
    vae.compile("adam")
    vae.fit(make_patterns(), verbose=0)
    return vae


def make_patterns_with_nan(row_count):
    return np.where(np.eye(row_count, WIDTH), np.nan, make_patterns(row_count))


@pytest.mark.core
@pytest.mark.skipif(BACKEND == "torch", reason="SavedModel export needs an extra package on Torch")
def test_saved_model_matches_encode_and_stores_only_inference_variables(fitted_vae, tmp_path):
    import tensorflow as tf

    fitted_vae.export_encoder(tmp_path, verbose=False)
    saved_model = tf.saved_model.load(tmp_path)
    for x in (make_patterns_with_nan(1), make_patterns_with_nan(7)):
        np.testing.assert_allclose(saved_model.serve(x), fitted_vae.encode(x), atol=1e-5)

    expected_variables = [
        *fitted_vae.encoder.variables,
        *fitted_vae.decoder.weights,
        *fitted_vae.likelihood.weights,
        fitted_vae.alpha,
        *fitted_vae.mean_fill.means,
    ]
    entries = tf.train.list_variables(str(tmp_path / "variables/variables"))
    stored_shapes = {tuple(shape) for name, shape in entries if "OBJECT_GRAPH" not in name}
    assert stored_shapes == {tuple(variable.shape) for variable in expected_variables}
    assert len(saved_model.variables) == len(expected_variables)


@pytest.mark.core
def test_onnx_model_matches_encode(fitted_vae, tmp_path):
    onnxruntime = pytest.importorskip("onnxruntime")
    pytest.importorskip(ONNX_CONVERTERS[BACKEND])
    path = tmp_path / "encoder.onnx"
    fitted_vae.export_encoder(path, format="onnx", verbose=False)
    session = onnxruntime.InferenceSession(path)
    for x in (make_patterns_with_nan(1), make_patterns_with_nan(7)):
        output = session.run(None, {session.get_inputs()[0].name: x})[0]
        np.testing.assert_allclose(output, fitted_vae.encode(x), atol=1e-5)


@tensorflow_only
def test_export_encoder_serves_encode_and_the_bare_encoder_serves_kernel_means(tmp_path):
    import tensorflow as tf

    vae = make_small_vae()
    x = make_patterns(7)
    vae.export_encoder(tmp_path / "embedding", verbose=False)
    vae.encoder.export(tmp_path / "kernels", verbose=False)
    embedding_model = tf.saved_model.load(tmp_path / "embedding")
    np.testing.assert_allclose(embedding_model.serve(x), vae.encode(x), atol=1e-5)
    kernel_model = tf.saved_model.load(tmp_path / "kernels")
    np.testing.assert_allclose(kernel_model.serve(x)[0], vae.posterior(x).means, atol=1e-5)
