"""Compare the MNIST test log-likelihood of PMDVAE, a plain VAE and an IWAE.

The training digits are binarized randomly for each batch, and the test digits once. The encoder is
784-256-128 with ReLU, and the decoder mirrors it. Training uses batches of 100, and Adam with a
cosine decay from 2e-3. Each finished run is saved in the results directory, so the command can be
interrupted and resumed, or split between processes.
"""

import argparse
import functools
import json
import time
from pathlib import Path
from typing import NamedTuple

import common
import keras
import numpy as np
from sklearn.neighbors import KNeighborsClassifier

import keras_pmd as pmd

ARCHITECTURE = (256, 128)
LEARNING_RATE = 2e-3
EPOCHS = 30
LONG_EPOCHS = 100
# A short run's time includes start-up, so extrapolating from it gives too few epochs.
STARTUP_MARGIN = 1.1

MODEL_LABELS = {
    "vae": "plain VAE",
    "iwae": "IWAE, 10 samples",
    "thesis": "the thesis' objective",
    "frozen": "PMDVAE, α frozen",
    "pmd": "PMDVAE, all particles",
    "dense": "PMDVAE.dense",
    "long-dense": "PMDVAE.dense",
    "dense-vae": "plain VAE with the same initial weights and prior",
    "long-dense-vae": "that plain VAE, trained for equal time",
}
MODELS_WITH_ALPHA_UPDATE = ("pmd", "thesis", "dense", "long-dense")


class MNISTData(NamedTuple):
    """MNIST, with images of shape `(rows, 784)`."""

    train_intensities: np.ndarray
    train_binary: np.ndarray
    train_labels: np.ndarray
    test_binary: np.ndarray
    test_labels: np.ndarray


def binarize_images(intensities, rng):
    """Sample each pixel from a Bernoulli distribution whose mean is its intensity."""
    return (rng.random(intensities.shape, "float32") < intensities).astype("float32")


def load_mnist(data_directory=None):
    (train_images, train_labels), (test_images, test_labels) = pmd.datasets.load_mnist(
        data_directory
    )
    train_intensities = train_images.reshape(-1, 784)
    rng = np.random.default_rng(0)
    # The test set is binarized first. Another order would change it, and the recorded scores.
    test_binary = binarize_images(test_images.reshape(-1, 784), rng)
    train_binary = binarize_images(train_intensities, rng)
    return MNISTData(train_intensities, train_binary, train_labels, test_binary, test_labels)


def iterate_binarized_batches(intensities, seed):
    """Yield shuffled, newly binarized batches indefinitely, each as a tuple `(x,)`."""
    rng = np.random.default_rng(seed)
    while True:
        for indices in rng.permutation(len(intensities)).reshape(-1, common.BATCH_SIZE):
            yield (binarize_images(intensities[indices], rng),)


def build_model(name, latent_dim):
    """Build the model for `name`, a key of `MODEL_LABELS`."""
    match name:
        case "dense" | "long-dense":
            return pmd.PMDVAE.dense((784,), latent_dim, ARCHITECTURE)
        case "dense-vae" | "long-dense-vae":
            return pmd.PMDVAE.dense(
                (784,),
                latent_dim,
                ARCHITECTURE,
                num_particles=1,
                search_points=0,
            )
        case "vae":
            return common.build_plain_vae(ARCHITECTURE, latent_dim)
        case "iwae":
            # Ten identical Gaussian kernels and the standard gradient estimator make an IWAE.
            return common.build_mixture_vae(
                ARCHITECTURE,
                latent_dim,
                head_options={"offset_scale": 0, "gain": 1, "initial_log_var": 0},
                antithetic=False,
                backward_particles=None,
                path_gradient=False,
            )
        case "thesis":
            return common.build_mixture_vae(ARCHITECTURE, latent_dim, objective="thesis")
        case _:
            return common.build_mixture_vae(ARCHITECTURE, latent_dim, forward_particles="all")


def train_model(model, intensities, epochs, seed=0, update_alpha=True):
    steps_per_epoch = len(intensities) // common.BATCH_SIZE
    schedule = keras.optimizers.schedules.CosineDecay(LEARNING_RATE, epochs * steps_per_epoch)
    model.compile(keras.optimizers.Adam(schedule))
    if update_alpha:
        fit = model.fit
    else:
        # With `epochs=0`, `PMDVAE.fit` only runs the data-dependent initialization. Keras' `fit`
        # then trains without a `PMDCallback`, so the baseline's time does not include one.
        model.fit(iterate_binarized_batches(intensities, seed), epochs=0, verbose=0)
        fit = functools.partial(keras.Model.fit, model)
    fit(
        iterate_binarized_batches(intensities, seed),
        epochs=epochs,
        steps_per_epoch=steps_per_epoch,
        shuffle=False,
        verbose=0,
    )


def run_experiment(name, latent_dim, seed, epochs, data):
    """Train and evaluate one model, and return it with a dict of its times and scores."""
    keras.utils.set_random_seed(seed)
    model = build_model(name, latent_dim)
    wall_start = time.perf_counter()
    cpu_start = time.process_time()
    update_alpha = name in MODELS_WITH_ALPHA_UPDATE
    train_model(model, data.train_intensities, epochs, seed, update_alpha=update_alpha)
    result = {
        "wall": time.perf_counter() - wall_start,
        "cpu": time.process_time() - cpu_start,
        "epochs": epochs,
    }
    result["nll"] = -model.log_prob(data.test_binary, verbose=0).mean()
    result |= model.diagnostics(data.test_binary)
    if latent_dim == 2:
        classifier = KNeighborsClassifier(n_neighbors=10)
        classifier.fit(model.encode(data.train_binary), data.train_labels)
        result["accuracy"] = classifier.score(model.encode(data.test_binary), data.test_labels)
    return model, result


def read_results(results_directory, name, latent_dim):
    """Return the saved results of one model, with one dict for each seed."""
    paths = sorted(results_directory.glob(f"{name}_{latent_dim}_*.json"))
    return [json.loads(path.read_text()) for path in paths]


def choose_epochs(name, latent_dim, results_directory):
    """Return the default epoch count. For "long-dense-vae" it matches the CPU time of "dense"."""
    if name == "long-dense":
        return LONG_EPOCHS
    if name == "long-dense-vae":
        plain_seconds = read_results(results_directory, "dense-vae", latent_dim)[0]["cpu"]
        mixture_seconds = read_results(results_directory, "dense", latent_dim)[0]["cpu"]
        return round(STARTUP_MARGIN * EPOCHS * mixture_seconds / plain_seconds)
    return EPOCHS


def print_mean_result(label, latent_dim, results):
    """Print one table row with the means of `results` over seeds."""
    means = {key: np.mean([result[key] for result in results]) for key in results[0]}
    nll_text = f"{means['nll']:.2f}"
    if len(results) > 1:
        nll_std = np.std([result["nll"] for result in results], ddof=1)
        nll_text += f" ± {nll_std:.2f}"
    common.print_row(
        label,
        latent_dim,
        f"{means['epochs']:.0f}",
        len(results),
        nll_text,
        f"{means['accuracy']:.3f}" if "accuracy" in means else "",
        f"{means['effective_particles']:.1f}",
        f"{means['cpu']:.0f}",
        f"{means['wall']:.0f}",
    )


def print_report(results_directory, latent_dims):
    common.print_header(
        "MNIST likelihoods",
        "model",
        "d",
        "epochs",
        "seeds",
        "test −log p(x)",
        "10-NN",
        "effective particles",
        "CPU s",
        "wall s",
    )
    for latent_dim in latent_dims:
        for name, label in MODEL_LABELS.items():
            results = read_results(results_directory, name, latent_dim)
            if results:
                print_mean_result(label, latent_dim, results)


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data-dir", help="directory that contains mnist.npz")
    parser.add_argument("--results", type=Path, default=Path("output/likelihood"))
    parser.add_argument("--models", nargs="*", choices=MODEL_LABELS, default=list(MODEL_LABELS))
    parser.add_argument("--dims", nargs="+", type=int, default=[2, 20])
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--epochs", type=int, help="overrides each model's default epoch count")
    return parser.parse_args()


def main():
    args = parse_arguments()
    args.results.mkdir(parents=True, exist_ok=True)
    data = load_mnist(args.data_dir)
    for name in args.models:
        seeds = args.seeds[:1] if name.startswith("long") else args.seeds
        for seed in seeds:
            for latent_dim in args.dims:
                path = args.results / f"{name}_{latent_dim}_{seed}.json"
                if path.exists():
                    continue
                epochs = args.epochs or choose_epochs(name, latent_dim, args.results)
                model, result = run_experiment(name, latent_dim, seed, epochs, data)
                model.save(path.with_suffix(".keras"))
                path.write_text(json.dumps(result))
                print(path.stem, result, flush=True)
    print_report(args.results, args.dims)


if __name__ == "__main__":
    main()
