"""Compare a plain Keras VAE with the same VAE after the five-line swap, at equal CPU time.

Both models have the same networks, batches and optimizer. The plain one uses nothing from this
package until it is scored. The time includes compilation and the callback, and the score is the
test set's −log p(x). Each finished run is stored in the results directory, so the command can be
resumed or shared between processes. Pin each process to one core, as with `taskset -c 0`.
"""

import argparse
import json
import math
import time
from pathlib import Path
from typing import NamedTuple

import common
import keras
import matplotlib.pyplot as plt
import numpy as np
from keras import initializers, layers, ops
from sklearn.neighbors import KNeighborsClassifier

import keras_pmd as pmd

BATCH_SIZE = 128
DENSE = (256, 128)
# The learning rate and the clock are updated between these short epochs.
STEPS_PER_EPOCH = {"conv": 16, DENSE: 100}
LOG_SCALE_GAIN = 5.0  # the plain VAE's noise scale learns as fast as the package's
NEIGHBOR_ROWS = 5000
VALIDATION_ROWS = 2000


class Case(NamedTuple):
    dataset: str
    architecture: str | tuple[int, ...]
    latent_dim: int
    seconds: int
    test_rows: int


CASES = {
    "conv-2": Case("binary", "conv", 2, 150, 1000),
    "conv-16": Case("binary", "conv", 16, 150, 200),
    "dense-2": Case("binary", DENSE, 2, 65, 2000),
    "dense-8": Case("binary", DENSE, 8, 90, 500),
    "dense-20": Case("binary", DENSE, 20, 90, 500),
    "dense-64": Case("binary", DENSE, 64, 90, 300),
    "grey-2": Case("grey", DENSE, 2, 60, 2000),
    "grey-16": Case("grey", DENSE, 16, 90, 500),
    "frey-2": Case("frey", DENSE, 2, 30, 300),
    "noiseless-2": Case("noiseless", DENSE, 2, 60, 500),
}
MODELS = ("plain", "swap", "swap-wide", "swap-prior")


class PlainVAE(keras.Model):
    """A Gaussian encoder, the analytic KL term, and a Bernoulli or Gaussian likelihood."""

    def __init__(self, encoder, decoder, is_binary):
        super().__init__()
        self.encoder = encoder
        self.decoder = decoder
        self.seed_generator = keras.random.SeedGenerator()
        self.log_scale = None if is_binary else self.add_weight((), "zeros")

    def call(self, x):
        mean, log_var = self.encoder(x)
        noise = keras.random.normal(ops.shape(mean), seed=self.seed_generator)
        output = self.decoder(mean + ops.exp(log_var / 2) * noise)
        if self.log_scale is None:
            terms = ops.binary_crossentropy(x, output)
        else:
            log_scale = LOG_SCALE_GAIN * self.log_scale
            terms = 0.5 * ops.square((x - output) * ops.exp(-log_scale)) + log_scale
        kl = 0.5 * ops.sum(ops.square(mean) + ops.exp(log_var) - 1 - log_var, axis=1)
        self.add_loss(ops.mean(ops.sum(terms, axis=tuple(range(1, len(x.shape)))) + kl))
        return mean

    def to_pmdvae(self):
        if self.log_scale is None:
            return pmd.PMDVAE(self.encoder, self.decoder, "bernoulli")
        scale = math.exp(LOG_SCALE_GAIN * self.log_scale.numpy())
        return pmd.PMDVAE(self.encoder, self.decoder, pmd.likelihoods.Gaussian(scale))


class SwappedVAE(keras.Model):
    """`PlainVAE` after the swap."""

    def __init__(self, encoder, decoder, is_binary, prior):
        super().__init__()
        self.encoder = encoder
        self.decoder = decoder
        self.sampler = pmd.MixtureSampler()
        self.pmd_loss = pmd.PMDLoss("bernoulli" if is_binary else "gaussian", prior)

    def call(self, x, training=False):
        mean, log_var = self.encoder(x)
        z = self.sampler([mean, log_var])
        self.add_loss(ops.mean(self.pmd_loss(x, self.decoder, z, mean, log_var, training=training)))
        return mean

    def to_pmdvae(self):
        return pmd.PMDVAE.from_loss(self.encoder, self.decoder, self.pmd_loss)


class TimeBudget(keras.callbacks.Callback):
    """Stops after `seconds` of CPU time, and keeps the weights at fractions of that time."""

    def __init__(self, seconds, schedule, checkpoint_count):
        super().__init__()
        self.seconds = seconds
        self.schedule = schedule
        self.checkpoint_times = [seconds / 2**index for index in range(checkpoint_count)]
        self.checkpoints = []
        self.epoch_ends = []
        self.start_time = time.process_time()

    def on_epoch_begin(self, epoch, logs=None):
        fraction = (time.process_time() - self.start_time) / self.seconds
        rate = 1e-3 * (1 + math.cos(math.pi * fraction)) if self.schedule == "cosine" else 1e-3
        self.model.optimizer.learning_rate.assign(rate)

    def on_epoch_end(self, epoch, logs=None):
        elapsed = time.process_time() - self.start_time
        self.epoch_ends.append(elapsed)
        if elapsed >= self.checkpoint_times[-1]:
            self.checkpoint_times.pop()
            self.checkpoints.append((elapsed, self.model.get_weights()))
        self.model.stop_training = not self.checkpoint_times


def make_noiseless_images(rng):
    """Return 28 × 28 images of a blob at a random position, with noise of sd 0.02."""
    centers = rng.uniform(8, 20, (22_000, 2, 1))
    rows, columns = np.exp(-((np.arange(28) - centers) ** 2) / 18).swapaxes(0, 1)
    images = 0.1 + 0.8 * (rows[:, :, None] * columns[:, None]).reshape(-1, 784)
    return (images + 0.02 * rng.normal(size=images.shape)).astype("float32")


def load_dataset(case, data_dir, validate):
    """Return the training rows, the test rows, and their labels or `None`."""
    rng = np.random.default_rng(0)
    if case.dataset == "noiseless":
        return *np.split(make_noiseless_images(rng), [20_000]), None
    if case.dataset == "frey":
        faces = rng.permutation(pmd.datasets.load_frey_faces(data_dir).reshape(-1, 560))
        return faces[case.test_rows :], faces[: case.test_rows], None
    (train, train_labels), (test, test_labels) = pmd.datasets.load_mnist(data_dir)
    if validate:
        train, test = np.split(train, [-VALIDATION_ROWS])
        train_labels, test_labels = np.split(train_labels, [-VALIDATION_ROWS])
    if case.dataset == "binary":
        train = (rng.random(train.shape, "float32") < train).astype("float32")
        test = (rng.random(test.shape, "float32") < test).astype("float32")
    shape = (-1, 28, 28, 1) if case.architecture == "conv" else (-1, 784)
    return train.reshape(shape), test.reshape(shape), (train_labels, test_labels)


def generate_batches(rows, seed):
    rng = np.random.default_rng(seed)
    while True:
        order = rng.permutation(len(rows))[: len(rows) // BATCH_SIZE * BATCH_SIZE]
        for indices in order.reshape(-1, BATCH_SIZE):
            yield (rows[indices],)


def build_model(name, case, row_size):
    inputs, features = common.build_encoder_trunk(case.architecture, row_size)
    first_layer_options = {}
    if name == "swap-wide":
        first_layer_options["kernel_initializer"] = initializers.RandomNormal(stddev=1.0)
        first_layer_options["bias_initializer"] = initializers.RandomNormal(stddev=1.5)
    decoder = common.build_decoder(
        case.architecture, case.latent_dim, row_size, **first_layer_options
    )
    is_binary = case.dataset == "binary"
    if name == "plain":
        heads = [layers.Dense(case.latent_dim)(features) for _ in range(2)]
        return PlainVAE(keras.Model(inputs, heads), decoder, is_binary)
    encoder = keras.Model(inputs, pmd.MixtureHead(case.latent_dim, num_particles=10)(features))
    prior = pmd.priors.LearnedMixture(64) if name == "swap-prior" else None
    return SwappedVAE(encoder, decoder, is_binary, prior)


def run_model(name, case, seed, args):
    """Train one model for its time, and return its scores."""
    train, test, labels = load_dataset(case, args.data_dir, args.validate)
    keras.utils.set_random_seed(seed)
    model = build_model(name, case, train[0].size)
    budget = TimeBudget(args.seconds or case.seconds, args.schedule, args.checkpoints)
    model(train[:BATCH_SIZE])
    model.compile("adam")
    step_count = STEPS_PER_EPOCH[case.architecture]
    model.fit(
        generate_batches(train, seed),
        epochs=10**6,
        steps_per_epoch=step_count,
        callbacks=[budget] if name == "plain" else [pmd.PMDCallback(), budget],
        shuffle=False,
        verbose=0,
    )
    result = {"step_seconds": np.median(np.diff(budget.epoch_ends)) / step_count, "curve": []}
    vae = None
    for seconds, weights in budget.checkpoints:
        model.set_weights(weights)
        # The scoring model shares the weights, except for a plain VAE's noise scale.
        if vae is None or case.dataset != "binary":
            vae = model.to_pmdvae()
        score = -vae.log_prob(test[: case.test_rows], verbose=0).mean()
        result["curve"].append([seconds, score])
    if labels is not None and case.latent_dim == 2:
        neighbors = KNeighborsClassifier(10)
        neighbors.fit(vae.encode(train[:NEIGHBOR_ROWS]), labels[0][:NEIGHBOR_ROWS])
        rows = slice(case.test_rows)
        result["accuracy"] = neighbors.score(vae.encode(test[rows]), labels[1][rows])
    return result


def read_results(directory):
    """Return the results of all seeds, by case, schedule, seconds and model."""
    results = {}
    for path in sorted(directory.glob("*.json")):
        *key, _ = path.stem.split("_")
        results.setdefault(tuple(key), []).append(json.loads(path.read_text()))
    return results


def print_results(results):
    columns = ["case", "schedule", "CPU s", "model", "seeds", "−log p(x)", "10-NN", "step, ms"]
    common.print_header("The swap at equal time", *columns)
    for key, runs in results.items():
        score = np.mean([run["curve"][-1][1] for run in runs])
        accuracy = f"{np.mean([r['accuracy'] for r in runs]):.3f}" if "accuracy" in runs[0] else ""
        step_ms = 1000 * np.mean([run["step_seconds"] for run in runs])
        common.print_row(*key, len(runs), f"{score:.2f}", accuracy, f"{step_ms:.1f}")


def plot_curves(results, path):
    """Draw the score against time for each run of keras.io's example that has checkpoints."""
    _, axes = plt.subplots(figsize=(6.4, 3.8), layout="constrained")
    labels = {"plain": "plain VAE", "swap": "after the five-line swap"}
    for (case, _, _, name), runs in results.items():
        if case == "conv-2" and name in labels and len(runs[0]["curve"]) > 1:
            axes.plot(*np.transpose(runs[0]["curve"]), marker="o", label=labels[name])
    axes.set(xlabel="training time, in CPU seconds", ylabel="test −log p(x), in nats")
    axes.set_title("keras.io's convolutional VAE on binary MNIST (lower is better)")
    axes.grid(alpha=0.3)
    axes.legend()
    axes.figure.savefig(path, dpi=110)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data-dir")
    parser.add_argument("--results", type=Path, default=Path("output/swap"))
    parser.add_argument("--cases", nargs="*", choices=CASES, default=list(CASES))
    parser.add_argument("--models", nargs="+", choices=MODELS, default=MODELS[:2])
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--schedule", choices=["cosine", "constant"], default="cosine")
    parser.add_argument("--seconds", type=int, help="overrides each case's training time")
    parser.add_argument("--checkpoints", type=int, default=1, help="scores at halving times")
    parser.add_argument("--validate", action="store_true", help="score held-out training digits")
    parser.add_argument("--plot", type=Path, help="the file for the curves of case conv-2")
    args = parser.parse_args()
    args.results.mkdir(parents=True, exist_ok=True)
    for seed in args.seeds:
        for case_name in args.cases:
            case = CASES[case_name]
            for name in args.models:
                stem = f"{case_name}_{args.schedule}_{args.seconds or case.seconds}_{name}_{seed}"
                path = args.results / f"{stem}.json"
                if not path.exists():
                    path.write_text(json.dumps(run_model(name, case, seed, args)))
                    print(stem, path.read_text(), flush=True)
    results = read_results(args.results)
    print_results(results)
    if args.plot:
        plot_curves(results, args.plot)


if __name__ == "__main__":
    main()
