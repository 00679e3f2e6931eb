"""Impute the missing lower half of MNIST digits."""

import keras
import numpy as np
import support

import keras_pmd as pmd

UPPER_HALF = slice(None, 392)
LOWER_HALF = slice(392, None)
TEST_SIZE = 500
PLOT_COLUMNS = 12


def binarize_images(images):
    return (images > 0.5).astype("float32")


def mask_random_halves(images, rng):
    """Set the upper half of a random 25% of `images` to NaN, and the lower half of another 25%."""
    masked = images.copy()
    group = rng.integers(4, size=len(images))
    masked[group == 0, UPPER_HALF] = np.nan
    masked[group == 1, LOWER_HALF] = np.nan
    return masked


def main():
    args = support.parse_arguments(__doc__, epochs=15)
    epochs = 3 if args.quick else args.epochs
    keras.utils.set_random_seed(0)
    (x, _), (x_test, _) = support.load_digits(args)
    x = binarize_images(x)
    x_test = binarize_images(x_test[:TEST_SIZE])

    vae = support.build_dense_vae(784, latent_dim=10, num_particles=10, allow_missing=True)
    support.train_vae(vae, mask_random_halves(x, np.random.default_rng(0)), epochs)

    masked = x_test.copy()
    masked[:, LOWER_HALF] = np.nan
    means = vae.impute(masked)
    samples = vae.impute(masked[:PLOT_COLUMNS], num_samples=3)
    for name, prediction in {"impute": means, "the mean image": x.mean(axis=0)}.items():
        squared_error = np.square(prediction - x_test)[:, LOWER_HALF].mean()
        print(f"Squared error of {name}: {squared_error:.4f}")

    rows = [images[:PLOT_COLUMNS] for images in (x_test, masked, means)]
    rows.extend(samples.swapaxes(0, 1))
    axes = pmd.plots.image_grid(np.concatenate(rows), columns=PLOT_COLUMNS)
    axes.set_title("Original, input, posterior mean, and three samples")
    support.save_figure(axes, args, "complete_digits.png")


if __name__ == "__main__":
    support.run_main(main)
