"""Time custom models, `tf.data`, `train_on_batch`, `evaluate` and `predict` against Pythae's IWAE.

The dense encoder is 784-256-2, with 10 particles and batches of 100.
"""

import common
import keras
import numpy as np
import pythae_peer
import torch

import keras_pmd as pmd

ARCHITECTURE = (256,)
LATENT_DIM = 2
DENSE_STEP_COUNT = 200
CONV_STEP_COUNT = 5


class CustomVAE(keras.Model):
    """A user's model class after the five-line change of docs/swap.md."""

    def __init__(self, architecture):
        super().__init__()
        inputs, features = common.build_encoder_trunk(architecture)
        self.encoder = keras.Model(inputs, pmd.MixtureHead(LATENT_DIM)(features))
        self.decoder = common.build_decoder(architecture, LATENT_DIM)
        self.sampler = pmd.MixtureSampler()
        self.pmd_loss = pmd.PMDLoss()

    def call(self, x, training=False):
        mean, log_var = self.encoder(x)
        z = self.sampler([mean, log_var])
        loss = self.pmd_loss(x, self.decoder, z, mean, log_var, training=training)
        self.add_loss(keras.ops.mean(loss))
        return z


def make_custom_fit_function(architecture, x, **compile_options):
    """Return a function that trains one `CustomVAE` on `x` for an epoch."""
    model = CustomVAE(architecture)
    model.compile("adam", **compile_options)
    return lambda: model.fit(
        x, batch_size=common.BATCH_SIZE, verbose=0, callbacks=[pmd.PMDCallback()]
    )


def print_comparison(functions, pythae_function, step_count):
    """Print a row for each entry of the dict `functions`, timed against `pythae_function`."""
    seconds = common.measure_median_seconds({**functions, "pythae": pythae_function}, rounds=3)
    for label in functions:
        common.print_row(
            label,
            f"{1000 * seconds[label] / step_count:.1f}",
            f"{1000 * seconds['pythae'] / step_count:.1f}",
            f"{seconds['pythae'] / seconds[label]:.1f}x",
        )


def compare_training(vae, iwae, x):
    batches = np.split(x, DENSE_STEP_COUNT)
    functions = {"a custom model's `fit`": make_custom_fit_function(ARCHITECTURE, x)}
    if keras.config.backend() == "tensorflow":
        import tensorflow as tf

        dataset = tf.data.Dataset.from_tensor_slices(x).batch(common.BATCH_SIZE)
        functions["the same, with `jit_compile=True`"] = make_custom_fit_function(
            ARCHITECTURE, x, jit_compile=True
        )
        functions["`fit` on `tf.data`"] = lambda: vae.fit(dataset, shuffle=False, verbose=0)
    functions["`train_on_batch`"] = lambda: [vae.train_on_batch(batch) for batch in batches]
    train_iwae = pythae_peer.make_train_function(iwae)
    print_comparison(functions, lambda: train_iwae(batches), DENSE_STEP_COUNT)


def compare_inference(vae, iwae, x):
    batches = np.split(x, DENSE_STEP_COUNT)

    @torch.no_grad()
    def run_iwae_forward():
        return [iwae({"data": torch.from_numpy(batch)}) for batch in batches]

    functions = {
        "`evaluate`": lambda: vae.evaluate(x, batch_size=common.BATCH_SIZE, verbose=0),
        "`predict`": lambda: vae.predict(x, verbose=0),
    }
    print_comparison(functions, run_iwae_forward, DENSE_STEP_COUNT)


def compare_convolutional_training():
    images = common.make_random_images(CONV_STEP_COUNT * common.BATCH_SIZE, "conv")
    batches = np.split(images, CONV_STEP_COUNT)
    train_iwae = pythae_peer.make_train_function(pythae_peer.build_iwae("conv", LATENT_DIM))
    functions = {"a custom convolutional model's `fit`": make_custom_fit_function("conv", images)}
    print_comparison(functions, lambda: train_iwae(batches), CONV_STEP_COUNT)


def main():
    common.print_header(
        "Other interfaces", "call", "keras-pmd, ms per batch", "Pythae, ms per batch", "speed-up"
    )
    x = common.make_random_images(DENSE_STEP_COUNT * common.BATCH_SIZE)
    iwae = pythae_peer.build_iwae(ARCHITECTURE, LATENT_DIM)
    vae = common.build_mixture_vae(ARCHITECTURE, LATENT_DIM)
    vae.compile("adam")
    compare_training(vae, iwae, x)
    compare_inference(vae, iwae, x)
    compare_convolutional_training()


if __name__ == "__main__":
    main()
