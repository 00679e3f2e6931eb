"""Tests that saving loses nothing, and that queries follow the model's current weights."""

import os
from concurrent.futures import ThreadPoolExecutor

import keras
import numpy as np
import pytest
from helpers import BACKEND, WIDTH, make_networks, make_patterns, make_small_vae, to_array
from keras import layers

import keras_pmd as pmd

pytestmark = pytest.mark.core

X = make_patterns(16)
Z = np.random.default_rng(0).normal(size=(20, 2)).astype("float32")


def build_normalized_vae(mean):
    normalization = layers.Normalization(invert=True)
    normalization.adapt(np.random.default_rng(0).normal(mean, 1, (64, WIDTH)))
    decoder = keras.Sequential([keras.Input((2,)), layers.Dense(WIDTH), normalization])
    return pmd.PMDVAE(make_networks()[0], decoder, "gaussian")


@pytest.mark.parametrize(
    ("method", "name"), [("save", "vae.keras"), ("save_weights", "vae.weights.h5")]
)
def test_interrupted_save_preserves_existing_file(method, name, tmp_path, monkeypatch):
    vae = pmd.PMDVAE(*make_networks())
    path = tmp_path / name
    getattr(vae, method)(path)
    contents = path.read_bytes()

    def interrupt_saving(self, store):
        raise KeyboardInterrupt

    monkeypatch.setattr(pmd.PMDLoss, "save_own_variables", interrupt_saving)
    with pytest.raises(KeyboardInterrupt):
        getattr(vae, method)(path)
    assert path.read_bytes() == contents
    assert os.listdir(tmp_path) == [name]

    path.write_bytes(contents[: len(contents) // 2])
    with pytest.raises(ValueError, match="damaged or truncated"):
        vae.load_weights(path)


def test_save_supports_links_directories_and_shards(tmp_path):
    vae = pmd.PMDVAE(*make_networks())
    stored = tmp_path / "stored.keras"
    stored.touch(0o600)
    (tmp_path / "link.keras").symlink_to(stored)
    vae.save(tmp_path / "link.keras")
    assert (tmp_path / "link.keras").is_symlink()
    assert stored.stat().st_mode & 0o777 == 0o600

    directory = tmp_path / "unzipped"
    directory.mkdir()
    (directory / "notes.txt").touch()
    vae.save(directory, zipped=False)
    assert (directory / "notes.txt").exists()

    for source in (stored, directory):
        np.testing.assert_array_equal(keras.saving.load_model(source).alpha, vae.alpha)
    vae.save_weights(tmp_path / "vae.weights.json", max_shard_size=2e-6)
    vae.load_weights(tmp_path / "vae.weights.json")


def test_weights_file_restores_kl_settings(tmp_path):
    vae = pmd.PMDVAE(*make_networks(), kl_weight=0.1)
    vae.kl_weight = 0.75
    vae.kl_warmup_steps = 7
    vae.save_weights(tmp_path / "vae.weights.h5")
    resumed = pmd.PMDVAE(*make_networks(), kl_weight=0.1)
    resumed.load_weights(tmp_path / "vae.weights.h5")
    assert (resumed.kl_weight, resumed.kl_warmup_steps) == (0.75, 7)


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_queries_follow_quantized_decoder():
    vae = pmd.PMDVAE(*make_networks())
    expected = vae.log_joint(X, Z)
    vae.quantize("int8", verbose=False)
    np.testing.assert_allclose(vae.decode(Z), to_array(vae.decoder(Z)), atol=1e-5)
    np.testing.assert_allclose(vae.log_joint(X, Z), expected, atol=0.1)


def test_queries_and_copies_follow_normalization_statistics(tmp_path):
    vae = build_normalized_vae(mean=0)
    vae.decode(Z)
    source = build_normalized_vae(mean=10)
    source.save_weights(tmp_path / "vae.weights.h5")
    vae.load_weights(tmp_path / "vae.weights.h5")
    for model in (vae, vae.copy()):
        np.testing.assert_allclose(model.decode(Z), to_array(source.decoder(Z)), atol=1e-4)


@pytest.mark.parametrize("method", ["fit", "evaluate"])
def test_query_succeeds_in_any_thread_during_run(method):
    vae = make_small_vae(rate=0.0)
    expected = vae.decode(Z)
    results = []

    def run_queries(batch, logs):
        with ThreadPoolExecutor(1) as executor:
            results.append(executor.submit(vae.decode, Z).result())
        results.append(vae.decode(Z))

    callback = keras.callbacks.LambdaCallback(
        on_train_batch_begin=run_queries, on_test_batch_end=run_queries
    )
    getattr(vae, method)(X, batch_size=8, callbacks=[callback], verbose=0)
    assert len(results) == 4
    np.testing.assert_allclose(results, [expected] * 4, atol=1e-6)


def test_fit_accepts_weights_of_mixed_dtypes():
    inputs = keras.Input((WIDTH,))
    dtype = "float64" if BACKEND == "tensorflow" else "bfloat16"
    features = layers.Dense(8, "relu", dtype=dtype)(inputs)
    vae = pmd.PMDVAE(keras.Model(inputs, pmd.MixtureHead(2, 4)(features)), make_networks()[1])
    vae.compile("adam")
    assert np.isfinite(vae.train_on_batch(X, return_dict=True)["loss"])


@pytest.mark.skipif(BACKEND != "torch", reason="needs Torch's backend")
def test_log_joint_is_unaffected_by_tf32_setting(request):
    import torch

    vae = pmd.PMDVAE(*make_networks())
    expected = vae.log_joint(X, Z)
    settings = torch.backends.cuda.matmul
    previous = settings.fp32_precision
    request.addfinalizer(lambda: setattr(settings, "fp32_precision", previous))
    settings.fp32_precision = "tf32"
    np.testing.assert_allclose(vae.log_joint(X, Z), expected, atol=1e-2)
