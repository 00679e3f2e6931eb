"""Condition a VAE on the digit's label, so that the latent space encodes the handwriting style."""

import keras
import numpy as np
import support
from keras import layers

import keras_pmd as pmd

CLASS_COUNT = 10
STYLE_COUNT = 8  # The figure has one row for each of this many test digits.


def build_conditional_vae(latent_dim=2):
    """Build a `PMDVAE` whose encoder and decoder both take the one-hot label as a second input."""
    x = keras.Input((784,))
    z = keras.Input((latent_dim,))
    label = keras.Input((CLASS_COUNT,))
    features = layers.Dense(256, "relu")(layers.Concatenate()([x, label]))
    encoder = keras.Model([x, label], pmd.MixtureHead(latent_dim)(features))
    features = layers.Dense(256, "relu")(layers.Concatenate()([z, label]))
    decoder = keras.Model([z, label], layers.Dense(784, "sigmoid")(features))
    return pmd.PMDVAE(encoder, decoder)


def main():
    args = support.parse_arguments(__doc__, epochs=10)
    epochs = 5 if args.quick else args.epochs
    keras.utils.set_random_seed(0)
    (x, labels), (x_test, test_labels) = support.load_digits(args)
    one_hot = np.eye(CLASS_COUNT)

    vae = build_conditional_vae()
    support.train_vae(vae, [x, one_hot[labels]], epochs)

    # Decode the latent vector of each test digit with each of the ten labels.
    originals = x_test[:STYLE_COUNT]
    styles = vae.encode([originals, one_hot[test_labels[:STYLE_COUNT]]])
    conditions = np.tile(one_hot, (STYLE_COUNT, 1))
    generated = vae.decode(np.repeat(styles, CLASS_COUNT, axis=0), conditions)

    images = np.hstack([originals, generated.reshape(STYLE_COUNT, -1)]).reshape(-1, 784)
    axes = pmd.plots.image_grid(images, columns=1 + CLASS_COUNT)
    axes.set_title("A test digit, and every digit in its style")
    support.save_figure(axes, args, "conditional.png")


if __name__ == "__main__":
    support.run_main(main)
