"""Embed MNIST in two dimensions by PCA, and by E[Z | x] before and after the Langevin stage."""

import keras
import support
from sklearn.decomposition import PCA
from sklearn.neighbors import KNeighborsClassifier

import keras_pmd as pmd

QUICK_ROW_COUNT = 300
KNN_TRAIN_SIZE = 20_000


def binarize_pixels(x):
    return (x > 0.5).astype("float32")


def main():
    args = support.parse_arguments(__doc__, epochs=15)
    keras.utils.set_random_seed(0)
    (x, labels), (x_test, test_labels) = support.load_digits(args)
    x = binarize_pixels(x)
    x_test = binarize_pixels(x_test)

    vae = support.build_dense_vae(784, latent_dim=2, num_particles=10, hidden=(256, 128))
    support.train_vae(vae, x, epochs=2 if args.quick else args.epochs)
    almond = pmd.ALMOND.from_vae(vae, seed=0)
    almond.fit(x[:QUICK_ROW_COUNT] if args.quick else x)

    encoders = {"PCA": PCA(2).fit(x).transform, "VAE stage": vae.encode, "ALMOND": almond.encode}
    test_nlls = {
        "VAE stage": -vae.log_prob(x_test).mean(),
        "ALMOND": -almond.log_prob(x_test).mean(),
    }
    knn_size = QUICK_ROW_COUNT if args.quick else KNN_TRAIN_SIZE
    axes = support.create_axes(1, len(encoders))
    rows = []
    for (name, encode), ax in zip(encoders.items(), axes, strict=True):
        z_test = encode(x_test)
        knn = KNeighborsClassifier(10).fit(encode(x[:knn_size]), labels[:knn_size])
        rows.append([name, knn.score(z_test, test_labels), test_nlls.get(name, "")])
        ax.scatter(*z_test.T, c=test_labels, cmap="tab10", s=3, linewidths=0)
        ax.set_title(name)
    support.print_table("MNIST test set", ["method", "10-NN accuracy", "−log p(x)"], rows)
    support.save_figure(axes, args, "almond_mnist.png")


if __name__ == "__main__":
    support.run_main(main)
