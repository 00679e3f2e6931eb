"""Time a training step and the queries on a GPU or a CPU.

The baselines for the step are a plain Keras VAE and Pythae's IWAE.
"""

import common
import keras
import numpy as np
import pythae_peer
import torch
from keras import layers, ops

ARCHITECTURE = (256, 128)
LATENT_DIM = 20
STEP_COUNT = 100
BATCH_SIZES = (100, 2048)
QUERY_ROW_COUNT = 2000


class PlainKerasVAE(keras.Model):
    """A standard VAE that uses no layer or loss of keras_pmd."""

    def __init__(self):
        super().__init__()
        inputs, features = common.build_encoder_trunk(ARCHITECTURE)
        mean = layers.Dense(LATENT_DIM)(features)
        log_var = layers.Dense(LATENT_DIM)(features)
        self.encoder = keras.Model(inputs, [mean, log_var])
        self.decoder = common.build_decoder(ARCHITECTURE, LATENT_DIM)
        self.seed_generator = keras.random.SeedGenerator()

    def call(self, x):
        mean, log_var = self.encoder(x)
        noise = keras.random.normal(ops.shape(mean), seed=self.seed_generator)
        z = mean + ops.exp(log_var / 2) * noise
        kl_loss = 0.5 * ops.sum(mean**2 + ops.exp(log_var) - 1 - log_var, axis=1)
        reconstruction_loss = ops.sum(ops.binary_crossentropy(x, self.decoder(z)), axis=1)
        self.add_loss(ops.mean(reconstruction_loss + kl_loss))
        return z


def time_training_steps(batch_size):
    """Print the milliseconds per step of each model, and return the trained `PMDVAE`."""
    x = common.make_random_images(STEP_COUNT * batch_size)
    vae = common.build_mixture_vae(ARCHITECTURE, LATENT_DIM)
    vae.compile("adam")
    multi_step_vae = common.build_mixture_vae(ARCHITECTURE, LATENT_DIM)
    multi_step_vae.compile("adam", steps_per_execution=10)
    plain_vae = PlainKerasVAE()
    plain_vae.compile("adam")
    device = "cuda" if torch.cuda.is_available() else "cpu"
    iwae = pythae_peer.build_iwae(ARCHITECTURE, LATENT_DIM).to(device)
    train_iwae = pythae_peer.make_train_function(iwae)

    fit_options = {"batch_size": batch_size, "verbose": 0}
    functions = {
        "pmd": lambda: vae.fit(x, **fit_options),
        "no_callback": lambda: keras.Model.fit(vae, x, **fit_options),
        "multi_step": lambda: multi_step_vae.fit(x, **fit_options),
        "plain": lambda: plain_vae.fit(x, **fit_options),
        "pythae": lambda: train_iwae(np.split(x, STEP_COUNT)),
    }
    durations = common.measure_median_seconds(functions, rounds=3)
    cells = [f"{1000 * seconds / STEP_COUNT:.2f}" for seconds in durations.values()]
    common.print_row(batch_size, *cells)
    return vae


def time_queries(vae):
    x = common.make_random_images(QUERY_ROW_COUNT)
    queries = {"encode": lambda: vae.encode(x), "log_prob": lambda: vae.log_prob(x, verbose=0)}
    common.print_header(f"Milliseconds for {QUERY_ROW_COUNT:,} rows", *queries)
    durations = common.measure_median_seconds(queries, rounds=1)
    common.print_row(*(f"{1000 * seconds:.0f}" for seconds in durations.values()))


def main():
    common.print_header(
        "Milliseconds per step",
        "batch",
        "PMDVAE",
        "no callback",
        "steps_per_execution=10",
        "plain Keras VAE",
        "Pythae's IWAE",
    )
    for batch_size in BATCH_SIZES:
        vae = time_training_steps(batch_size)
    time_queries(vae)


if __name__ == "__main__":
    main()
