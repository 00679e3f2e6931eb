"""Reproduce the thesis' MNIST experiment: Figures 4.3, 4.4, 4.5 and A.1, and Tables 4.2 and 4.3.

As in the thesis, the encoder is 784-256-2 and the likelihood is Gaussian with unit variance, so
−log p(x) is at least 720.45. `--likelihood bernoulli` gives much better models, and
`--objective thesis` trains with the thesis' loss.
"""

import keras
import numpy as np
import support
from sklearn.neighbors import KNeighborsClassifier

import keras_pmd as pmd

MODEL_OPTIONS = {
    "plain VAE": {"num_particles": 1, "kernel": "gaussian"},
    "one particle": {"num_particles": 1, "kernel": "point"},
    "10 particles": {"num_particles": 10, "kernel": "point"},
    "10 Gaussian kernels": {"num_particles": 10, "kernel": "gaussian"},
}
QUICK_EPOCHS = 15  # of the 4,500 bundled digits

# Table 4.2 of the thesis: −log p(x) of the test images at these indices.
TEST_IMAGE_INDICES = [467, 2847, 5402, 1721]
THESIS_NLL = {
    "plain VAE": [755.06, 949.62, 3941.33, 1660.0],
    "10 particles": [745.03, 866.89, 2177.16, 925.48],
    "10 Gaussian kernels": [737.57, 737.08, 729.42, 727.60],
}

# Table 4.3 of the thesis: the accuracy of K nearest neighbours, for these values of K.
NEIGHBOR_COUNTS = [3, 5, 10]
THESIS_ACCURACY = {
    "plain VAE": [0.6831, 0.7015, 0.7185],
    "10 particles": [0.6879, 0.7058, 0.7211],
    "10 Gaussian kernels": [0.695, 0.7086, 0.7239],
}


def train_model(model_options, x, args):
    """Return a trained VAE, and the callback that recorded its α by epoch."""
    keras.utils.set_random_seed(0)
    likelihood = args.likelihood
    if likelihood == "unit-gaussian":
        likelihood = pmd.likelihoods.Gaussian(scale=1.0)
    vae = support.build_dense_vae(
        784, latent_dim=2, likelihood=likelihood, objective=args.objective, **model_options
    )
    callback = pmd.PMDCallback()
    epochs = QUICK_EPOCHS if args.quick else args.epochs
    support.train_vae(vae, x, epochs, callbacks=[callback])
    return vae, callback


def print_likelihood_table(models, x_test, image_indices, thesis_nll):
    """Print Table 4.2, with the thesis' values below each model that it reports."""
    rows = []
    for name, vae in models.items():
        nll = -vae.log_prob(x_test, allow_nonbinary=True)
        effective_particles = vae.diagnostics(x_test)["effective_particles"]
        rows.append([name, *nll[image_indices], nll.mean(), effective_particles])
        if name in thesis_nll:
            rows.append(["… in the thesis", *thesis_nll[name], "", ""])
    image_columns = [f"image {index}" for index in image_indices]
    header = ["model", *image_columns, "test set", "effective particles"]
    support.print_table("Table 4.2: −log p(x)", header, rows, decimals=2)


def print_accuracy_table(models, x, labels, x_test, test_labels, thesis_accuracy):
    """Print Table 4.3, with the thesis' values below each model that it reports."""
    rows = []
    for name, vae in models.items():
        z = vae.encode(x)
        z_test = vae.encode(x_test)
        accuracies = [
            KNeighborsClassifier(neighbor_count).fit(z, labels).score(z_test, test_labels)
            for neighbor_count in NEIGHBOR_COUNTS
        ]
        rows.append([name, *accuracies])
        if name in thesis_accuracy:
            rows.append(["… in the thesis", *thesis_accuracy[name]])
    header = ["model", *(f"K = {neighbor_count}" for neighbor_count in NEIGHBOR_COUNTS)]
    support.print_table("Table 4.3: accuracy of K nearest neighbours", header, rows)


def save_latent_figures(models, x_test, test_labels, args):
    """Write Figures 4.3, 4.5 and A.1."""
    support.save_figure(pmd.plots.latent_manifold(models["10 particles"]), args, "figure_4_3.png")
    scatter_axes = support.create_axes(2, 2).ravel()
    manifold_axes = support.create_axes(2, 2).ravel()
    for index, (name, vae) in enumerate(models.items()):
        pmd.plots.latent_scatter(vae, x_test, test_labels, ax=scatter_axes[index]).set_title(name)
        pmd.plots.latent_manifold(vae, ax=manifold_axes[index]).set_title(name)
    support.save_figure(scatter_axes, args, "figure_4_5.png")
    support.save_figure(manifold_axes, args, "figure_a_1.png")


def save_mixture_figures(vae, callback, x_test, image_indices, args):
    """Write Figure 4.4, and a figure of α by epoch and of one image's posterior."""
    reconstruction_axes = pmd.plots.reconstructions(vae, x_test[image_indices])
    support.save_figure(reconstruction_axes, args, "figure_4_4.png")
    axes = support.create_axes(1, 2)
    pmd.plots.alpha_history(callback, ax=axes[0]).set_title("α of the Gaussian kernels")
    pmd.plots.posterior(vae, x_test, image_indices[0], ax=axes[1])
    axes[1].set_title("Kernels over a true posterior")
    support.save_figure(axes, args, "mixture.png")


def main():
    args = support.parse_arguments(__doc__, epochs=10, likelihood="unit-gaussian", objective="pmd")
    (x, labels), (x_test, test_labels) = support.load_digits(args)
    # With --quick the test set is a different one, which the thesis' figures do not describe.
    image_indices = np.arange(4) if args.quick else np.array(TEST_IMAGE_INDICES)
    thesis_nll = {} if args.quick else THESIS_NLL
    thesis_accuracy = {} if args.quick else THESIS_ACCURACY

    models = {}
    callbacks = {}
    for name, model_options in MODEL_OPTIONS.items():
        print(f"\n{name}")
        models[name], callbacks[name] = train_model(model_options, x, args)

    print_likelihood_table(models, x_test, image_indices, thesis_nll)
    print_accuracy_table(models, x, labels, x_test, test_labels, thesis_accuracy)
    save_latent_figures(models, x_test, test_labels, args)
    mixture_name = "10 Gaussian kernels"
    save_mixture_figures(models[mixture_name], callbacks[mixture_name], x_test, image_indices, args)


if __name__ == "__main__":
    support.run_main(main)
