"""Time a training step of `fit`, with default settings, against Pythae's IWAE on the same network.

Each case runs in its own process, so that its memory use and its first step are measured in
isolation. Optional arguments select cases by their index in `CASES`.
"""

import subprocess
import sys
import time
from typing import NamedTuple

import common
import numpy as np
import pythae_peer
import torch

import keras_pmd as pmd


class StepCase(NamedTuple):
    architecture: tuple[int, ...] | str
    latent_dim: int
    num_particles: int
    batch_size: int = 100
    likelihood: str = "bernoulli"


CASES = [
    StepCase((256,), latent_dim=2, num_particles=10),
    StepCase((256,), latent_dim=2, num_particles=10, likelihood="gaussian"),
    StepCase((256,), latent_dim=32, num_particles=10),
    StepCase((256,), latent_dim=2, num_particles=2),
    StepCase((256,), latent_dim=32, num_particles=100),
    StepCase((512, 256), latent_dim=2, num_particles=10, batch_size=1000),
    StepCase("conv", latent_dim=2, num_particles=10),
    StepCase("conv", latent_dim=32, num_particles=2),
]
REFERENCE_CASE_INDEX = 0

# An epoch decodes about this many particles, so that all cases take a similar time.
PARTICLES_PER_EPOCH = 200_000
CONV_RELATIVE_COST = 40
MIN_STEP_COUNT = 5
MAX_STEP_COUNT = 200

# For each row, the reference case needs 2 products of size 784 × 256 in the encoder, 10 to score
# the particles, and 3 to backpropagate through one of them.
PRODUCTS_PER_ROW = 2 + 10 + 3
FLOPS_PER_PRODUCT = 2 * 784 * 256
PEAK_MATRIX_SIZE = 2000


class TimedCallback(pmd.PMDCallback):
    """Accumulates the time spent in `on_train_batch_end`.

    Keras reads the step's logs before it calls the hook, so this excludes waiting for the step.
    """

    total_seconds = 0.0

    def on_train_batch_end(self, batch, logs=None):
        start = time.perf_counter()
        super().on_train_batch_end(batch, logs)
        self.total_seconds += time.perf_counter() - start


def choose_step_count(case):
    step_cost = case.batch_size * case.num_particles
    if case.architecture == "conv":
        step_cost *= CONV_RELATIVE_COST
    return int(np.clip(PARTICLES_PER_EPOCH // step_cost, MIN_STEP_COUNT, MAX_STEP_COUNT))


def format_architecture(architecture):
    if architecture == "conv":
        return architecture
    return "-".join(map(str, (784, *architecture)))


def benchmark_case(case):
    """Print the table row of `case`, and return the model, its data and its seconds per step."""
    step_count = choose_step_count(case)
    x = common.make_random_images(step_count * case.batch_size, case.architecture)
    fit_options = {"batch_size": case.batch_size, "verbose": 0}

    with common.PeakMemoryMonitor() as memory:
        start = time.perf_counter()
        vae = common.build_mixture_vae(
            case.architecture, case.latent_dim, case.num_particles, likelihood=case.likelihood
        )
        vae.compile("adam")
        vae.fit(x[: case.batch_size], **fit_options)
        first_step_seconds = time.perf_counter() - start
        vae.fit(x, **fit_options)

    callback = TimedCallback()
    _, epoch_seconds = common.time_call(lambda: vae.fit(x, callbacks=[callback], **fit_options))

    iwae = pythae_peer.build_iwae(
        case.architecture, case.latent_dim, case.num_particles, case.likelihood
    )
    train_iwae = pythae_peer.make_train_function(iwae)
    functions = {
        "pmd": lambda: vae.fit(x, **fit_options),
        "pythae": lambda: train_iwae(np.split(x, step_count)),
    }
    rounds = 3 if case.architecture == "conv" else 5
    seconds = common.measure_median_seconds(functions, rounds)
    step_seconds = seconds["pmd"] / step_count
    pythae_step_seconds = seconds["pythae"] / step_count

    common.print_row(
        format_architecture(case.architecture),
        case.latent_dim,
        case.num_particles,
        case.batch_size,
        case.likelihood,
        f"{1000 * step_seconds:.1f}",
        f"{1000 * pythae_step_seconds:.1f}",
        f"{pythae_step_seconds / step_seconds:.1f}x",
        f"{callback.total_seconds / epoch_seconds:.0%}",
        f"{first_step_seconds:.1f}",
        f"{memory.peak_increase_bytes / 1e6:.0f}",
    )
    return vae, x, step_seconds


def measure_peak_flops():
    """Return the FLOPS of a large float32 matrix product, in the faster of NumPy and Torch."""
    array = np.ones((PEAK_MATRIX_SIZE, PEAK_MATRIX_SIZE), "float32")
    tensor = torch.tensor(array)
    functions = {"numpy": lambda: array @ array, "torch": lambda: tensor @ tensor}
    return 2 * PEAK_MATRIX_SIZE**3 / min(common.measure_median_seconds(functions).values())


def print_reference_summary(vae, x, step_seconds):
    """Compare the reference case with peak FLOPS and with recompiling, and print its memory use."""
    batch_size = CASES[REFERENCE_CASE_INDEX].batch_size
    peak_flops = measure_peak_flops()
    step_flops = FLOPS_PER_PRODUCT * PRODUCTS_PER_ROW * batch_size / step_seconds

    memory_texts = []
    for epochs in (1, 10):
        with common.PeakMemoryMonitor() as memory:
            vae.fit(x, batch_size=batch_size, epochs=epochs, verbose=0)
        step_count = epochs * len(x) // batch_size
        memory_texts.append(f"{memory.peak_bytes / 1e6:.0f} MB in {step_count} steps")

    def recompile_and_train():
        vae.compile(vae.optimizer)
        vae.fit(x[:batch_size], batch_size=batch_size, verbose=0)

    seconds = common.measure_median_seconds({"recompile": recompile_and_train}, rounds=2)
    print(
        f"\nThe step in the last row runs at {step_flops / peak_flops:.0%} of a peak of "
        f"{peak_flops / 1e9:.0f} GFLOPS, and {seconds['recompile'] / step_seconds:.0f}x as fast as "
        f"recompiling for each batch. The peak memory is {' and '.join(memory_texts)}."
    )


def run_case(index):
    vae, x, step_seconds = benchmark_case(CASES[index])
    if index == REFERENCE_CASE_INDEX:
        print_reference_summary(vae, x, step_seconds)


def main():
    arguments = sys.argv[1:]
    if arguments[:1] == ["--here"]:  # This is the subprocess of a single case.
        run_case(int(arguments[1]))
        return
    common.print_header(
        "Training step",
        "network",
        "d",
        "m",
        "batch",
        "likelihood",
        "PMDVAE, ms",
        "Pythae, ms",
        "speed-up",
        "callback",
        "first step, s",
        "memory, MB",
    )
    # The reference case runs last, because its summary would otherwise split the table.
    other_indices = [index for index in range(len(CASES)) if index != REFERENCE_CASE_INDEX]
    for index in arguments or [*other_indices, REFERENCE_CASE_INDEX]:
        subprocess.run([sys.executable, __file__, "--here", str(index)], check=True)


if __name__ == "__main__":
    main()
