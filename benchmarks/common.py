"""Shared code of the benchmarks: reference networks, timing, memory sampling and table output.

An `architecture` is either a tuple of hidden layer widths, or "conv" for the convolutional VAE of
keras.io.
"""

import os
import platform
import threading
import time
from pathlib import Path

import keras
import numpy as np
from keras import layers

import keras_pmd as pmd

BATCH_SIZE = 100
MNIST_MEAN_INTENSITY = 0.13
MEMORY_SAMPLE_INTERVAL_SECONDS = 0.005


def build_encoder_trunk(architecture, row_size=784):
    """Return the encoder's symbolic input and the output of its last hidden layer."""
    if architecture == "conv":
        inputs = keras.Input((28, 28, 1))
        features = layers.Conv2D(32, 3, 2, "same", activation="relu")(inputs)
        features = layers.Conv2D(64, 3, 2, "same", activation="relu")(features)
        return inputs, layers.Dense(16, "relu")(layers.Flatten()(features))
    inputs = keras.Input((row_size,))
    features = inputs
    for units in architecture:
        features = layers.Dense(units, "relu")(features)
    return inputs, features


def build_decoder(architecture, latent_dim, row_size=784, **first_layer_options):
    """Build the decoder that mirrors `build_encoder_trunk(architecture, row_size)`."""
    if architecture == "conv":
        decoder_layers = [
            layers.Dense(7 * 7 * 64, "relu", **first_layer_options),
            layers.Reshape((7, 7, 64)),
            layers.Conv2DTranspose(64, 3, 2, "same", activation="relu"),
            layers.Conv2DTranspose(32, 3, 2, "same", activation="relu"),
            layers.Conv2DTranspose(1, 3, padding="same", activation="sigmoid"),
        ]
    else:
        decoder_layers = [layers.Dense(architecture[-1], "relu", **first_layer_options)]
        decoder_layers += [layers.Dense(units, "relu") for units in reversed(architecture[:-1])]
        decoder_layers.append(layers.Dense(row_size, "sigmoid"))
    return keras.Sequential([keras.Input((latent_dim,)), *decoder_layers])


def build_mixture_vae(architecture, latent_dim, num_particles=10, head_options=None, **vae_options):
    """Build a `PMDVAE` whose encoder ends in a `MixtureHead`."""
    inputs, features = build_encoder_trunk(architecture)
    head = pmd.MixtureHead(latent_dim, num_particles, **(head_options or {}))
    encoder = keras.Model(inputs, head(features))
    return pmd.PMDVAE(encoder, build_decoder(architecture, latent_dim), **vae_options)


def build_plain_vae(architecture, latent_dim):
    """Build a standard VAE: a single Gaussian posterior, and the analytic KL term."""
    inputs, features = build_encoder_trunk(architecture)
    mean = layers.Dense(latent_dim)(features)
    log_var = layers.Dense(latent_dim)(features)
    encoder = keras.Model(inputs, [mean, log_var])
    return pmd.PMDVAE(encoder, build_decoder(architecture, latent_dim), objective="thesis")


def make_random_images(row_count, architecture=()):
    """Return random binary images with the mean intensity of MNIST, shaped for `architecture`."""
    uniform = np.random.default_rng(0).random((row_count, 784))
    images = (uniform < MNIST_MEAN_INTENSITY).astype("float32")
    if architecture == "conv":
        return images.reshape(-1, 28, 28, 1)
    return images


def time_call(function, *arguments):
    """Call `function(*arguments)` once, and return its result and the elapsed seconds."""
    start = time.perf_counter()
    result = function(*arguments)
    return result, time.perf_counter() - start


def measure_median_seconds(functions, rounds=5):
    """Return the median duration of each callable in the dict `functions`, under the same key.

    The calls are interleaved, so that a drift in machine speed affects all of them equally. One
    extra round runs first as a warm-up, and is discarded.
    """
    durations = {name: [] for name in functions}
    for _ in range(rounds + 1):
        for name, function in functions.items():
            start = time.perf_counter()
            function()
            durations[name].append(time.perf_counter() - start)
    return {name: float(np.median(seconds[1:])) for name, seconds in durations.items()}


def print_header(title, *columns):
    """Print `title` with the backend and the hardware, then the header of a Markdown table."""
    print(f"\n{title} ({keras.config.backend()}, {count_cores()} cores, {platform.machine()})\n")
    print_row(*columns)
    print_row(*["---"] * len(columns))


def print_row(*cells):
    """Print one row of a Markdown table."""
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def count_cores():
    """Return the number of CPU cores that this process may use."""
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count()


def read_resident_bytes():
    """Return the resident set size of this process. Requires Linux."""
    page_count = int(Path("/proc/self/statm").read_text().split()[1])
    return page_count * os.sysconf("SC_PAGE_SIZE")


class PeakMemoryMonitor:
    """A context manager that samples the resident set size in a background thread.

    Attributes:
        peak_bytes: The largest sample.
        peak_increase_bytes: `peak_bytes` minus the size on entry. It is set on exit.
    """

    def __enter__(self):
        self._initial_bytes = read_resident_bytes()
        self.peak_bytes = self._initial_bytes
        self._stop_event = threading.Event()
        self._thread = threading.Thread(target=self._sample_memory)
        self._thread.start()
        return self

    def __exit__(self, *_):
        self._stop_event.set()
        self._thread.join()
        self.peak_increase_bytes = self.peak_bytes - self._initial_bytes

    def _sample_memory(self):
        while not self._stop_event.wait(MEMORY_SAMPLE_INTERVAL_SECONDS):
            self.peak_bytes = max(self.peak_bytes, read_resident_bytes())
