"""Measure how fast `PMDVAE.dense` reaches the test likelihood of Pythae's IWAE after 30 epochs.

Training follows likelihood.py, and `log_prob` scores both models. The PMDVAE is retrained from
scratch with increasingly long cosine schedules, until one reaches the target. Its time includes
compilation. Optional arguments select the latent dimensions, from 2 and 20.
"""

import itertools
import sys

import common
import keras
import likelihood
import numpy as np
import pythae_peer
import torch

CANDIDATE_EPOCHS_BY_DIM = {2: (5, 6, 7, 8, 10, 16), 20: (4, 5, 6, 8, 12)}


def measure_pythae(latent_dim, data):
    """Train Pythae's IWAE, and return its test −log p(x) and its training seconds."""
    torch.manual_seed(0)
    step_count = likelihood.EPOCHS * len(data.train_intensities) // common.BATCH_SIZE
    batch_tuples = likelihood.iterate_binarized_batches(data.train_intensities, seed=0)
    batches = (batch for (batch,) in itertools.islice(batch_tuples, step_count))
    cosine_decay = (1 + np.cos(np.pi * np.arange(step_count) / step_count)) / 2
    learning_rates = iter(likelihood.LEARNING_RATE * cosine_decay)
    iwae = pythae_peer.build_iwae(likelihood.ARCHITECTURE, latent_dim)
    _, seconds = common.time_call(pythae_peer.make_train_function(iwae), batches, learning_rates)

    keras_copy = likelihood.build_model("vae", latent_dim)
    pythae_peer.copy_weights_to_keras(iwae, keras_copy)
    return -keras_copy.log_prob(data.test_binary, verbose=0).mean(), seconds


def train_dense_vae(latent_dim, intensities, epochs):
    vae = likelihood.build_model("dense", latent_dim)
    likelihood.train_model(vae, intensities, epochs)
    return vae


def compare_training_times(latent_dim, data):
    target_nll, pythae_seconds = measure_pythae(latent_dim, data)
    common.print_row(
        latent_dim, "Pythae", likelihood.EPOCHS, f"{target_nll:.2f}", f"{pythae_seconds:.0f}", ""
    )
    for epochs in CANDIDATE_EPOCHS_BY_DIM[latent_dim]:
        keras.utils.set_random_seed(0)
        vae, seconds = common.time_call(train_dense_vae, latent_dim, data.train_intensities, epochs)
        nll = -vae.log_prob(data.test_binary, verbose=0).mean()
        has_reached_target = nll <= target_nll
        speedup = f"{pythae_seconds / seconds:.1f}x" if has_reached_target else "target not reached"
        common.print_row(
            latent_dim, "PMDVAE.dense", epochs, f"{nll:.2f}", f"{seconds:.0f}", speedup
        )
        if has_reached_target:
            break


def main():
    latent_dims = [int(argument) for argument in sys.argv[1:]] or list(CANDIDATE_EPOCHS_BY_DIM)
    data = likelihood.load_mnist()
    common.print_header(
        "Time to Pythae's likelihood",
        "d",
        "model",
        "epochs",
        "test −log p(x)",
        "wall s",
        "speed-up",
    )
    for latent_dim in latent_dims:
        compare_training_times(latent_dim, data)


if __name__ == "__main__":
    main()
