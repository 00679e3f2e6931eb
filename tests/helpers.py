"""Small models and data that the tests share."""

import io
import os
import pickle
import subprocess
import sys
from pathlib import Path

import keras
import numpy as np
import pytest
from keras import layers
from scipy import stats

import keras_pmd as pmd

ROOT = Path(__file__).parent.parent
WIDTH = 12
BACKEND = keras.config.backend()
tensorflow_only = pytest.mark.skipif(BACKEND != "tensorflow", reason="needs TensorFlow's backend")


def to_array(tensor):
    return np.array(keras.ops.convert_to_numpy(tensor))


def make_patterns(count=96, seed=0):
    """Return `count` noisy copies of four binary patterns."""
    rng = np.random.default_rng(seed)
    prototypes = np.random.default_rng(99).random((4, WIDTH)) < 0.5
    return (prototypes[rng.integers(4, size=count)] ^ (rng.random((count, WIDTH)) < 0.05)).astype(
        "f"
    )


def make_networks(latent_dim=2, num_particles=4, width=WIDTH, output="sigmoid", hidden=16):
    x = keras.Input((width,))
    encoder = keras.Model(
        x, pmd.MixtureHead(latent_dim, num_particles)(layers.Dense(hidden, "tanh")(x))
    )
    body = [keras.Input((latent_dim,)), layers.Dense(hidden, "tanh"), layers.Dense(width, output)]
    return encoder, keras.Sequential(body)


def make_small_vae(
    latent_dim=2, num_particles=4, width=WIDTH, output="sigmoid", rate=0.01, **options
):
    vae = pmd.PMDVAE(*make_networks(latent_dim, num_particles, width, output), **options)
    vae.compile(keras.optimizers.Adam(rate))
    return vae


def make_linear_gaussian(latent_dim, width=6, scale=0.5, **options):
    """Return an untrained model, its Gaussian marginal p(x), and the decoder's matrix."""
    encoder = make_networks(latent_dim, width=width)[0]
    decoder = keras.Sequential([keras.Input((latent_dim,)), layers.Dense(width)])
    rng = np.random.default_rng(1)
    matrix = rng.normal(size=(latent_dim, width))
    bias = rng.normal(size=width)
    decoder.set_weights([matrix, bias])
    vae = pmd.PMDVAE(encoder, decoder, pmd.likelihoods.Gaussian(scale), **options)
    distribution = stats.multivariate_normal(
        bias, matrix.T @ matrix + scale**2 * np.eye(width), seed=2
    )
    return vae, distribution, matrix


def has_finite_weights(model):
    return all(np.isfinite(weight).all() for weight in model.get_weights())


class RecordingUnpickler(pickle.Unpickler):
    """Records the qualified name of each global that a pickle refers to."""

    def __init__(self, data):
        super().__init__(io.BytesIO(data))
        self.global_names = set()

    def find_class(self, module, name):
        self.global_names.add(f"{module}.{name}")
        return super().find_class(module, name)


def start_python(*arguments, cwd=None, **environment):
    path = os.pathsep.join([str(ROOT / "tests"), os.environ.get("PYTHONPATH", "")])
    return subprocess.Popen(
        [sys.executable, *map(str, arguments)],
        env={**os.environ, "PYTHONPATH": path, **environment},
        cwd=cwd,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )


def wait_for_output(process):
    """Wait for `process` to exit successfully, and return its standard output."""
    try:
        stdout, stderr = process.communicate(timeout=400)
    finally:
        process.kill()
    assert process.returncode == 0, stderr[-3000:]
    return stdout
