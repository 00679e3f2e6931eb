"""The posterior of Z under any `Joint` as weighted samples, and summaries of those samples."""

import functools
from collections.abc import Callable

import numpy as np

from keras_pmd._arrays import Nest, Verbose, get_density_dtype, numpy_ops
from keras_pmd.distributions.mixture import Mixture
from keras_pmd.inference import evidence, mcmc, quadrature
from keras_pmd.inference.joint import ExampleBlock, Joint
from keras_pmd.inference.weighted_samples import WeightedSamples

NUM_KERNELS = 64
KERNEL_BANDWIDTH = 0.35  # relative to the posterior's standard deviation
MIN_KERNEL_VARIANCE = 1e-14
NUM_MALA_STEPS = 8
MIN_PRECISION = 1e-2  # bounds the step size where the posterior is flat

type SampleSummaryFn = Callable[[Nest, WeightedSamples], Nest]


def summarize_samples(
    joint: Joint,
    blocks: list[ExampleBlock],
    summarize: SampleSummaryFn,
    rng: np.random.Generator,
    verbose: Verbose,
    num_chains: int = NUM_KERNELS,
) -> Nest:
    """Call `summarize(rows, samples)` on batches of posteriors, and concatenate the results.

    In few dimensions the samples are a grid. Otherwise they are `num_chains` importance samples
    after some MALA steps, which correct for an inaccurate encoder.
    """

    def summarize_after_mala(rows: Nest, samples: WeightedSamples) -> Nest:
        z = _run_chains(joint, rows, samples.resample_points(num_chains, rng), rng)
        return summarize(rows, WeightedSamples(samples.rows, z, np.zeros(z.shape[:2])))

    is_grid = joint.latent_dim <= quadrature.MAX_DIM
    summary_fn = summarize if is_grid else summarize_after_mala
    return evidence.summarize_posteriors(joint, blocks, summary_fn, rng, verbose)


def compute_code_means(
    joint: Joint, blocks: list[ExampleBlock], rng: np.random.Generator, verbose: Verbose
) -> np.ndarray:
    """Compute E[Z | x], `(n, d)`."""
    return summarize_samples(
        joint, blocks, lambda _, samples: _average_points(samples), rng, verbose
    )


def compute_code_mixtures(
    joint: Joint, blocks: list[ExampleBlock], rng: np.random.Generator, verbose: Verbose
) -> Mixture:
    """Approximate each p(z | x) by a mixture of `NUM_KERNELS` Gaussians."""
    means, scales = summarize_samples(
        joint, blocks, lambda _, samples: fit_kernels(samples, rng), rng, verbose
    )
    return make_uniform_mixture(means, scales)


def fit_kernels(samples: WeightedSamples, rng: np.random.Generator) -> list[np.ndarray]:
    """Return the means and scales, `(b, NUM_KERNELS, d)`, of a moment-matched kernel estimate."""
    mean = _average_points(samples)[:, None]
    z = samples.resample_points(NUM_KERNELS, rng)
    second_moment = _compute_weights(samples) @ np.square(samples.points, dtype=float)
    variance = np.maximum(second_moment - mean**2, 0)
    means = mean + np.sqrt(1 - KERNEL_BANDWIDTH**2) * (z - z.mean(1, keepdims=True))
    scales = np.broadcast_to(np.sqrt(KERNEL_BANDWIDTH**2 * variance + MIN_KERNEL_VARIANCE), z.shape)
    return [means.astype(get_density_dtype()), scales.astype(get_density_dtype(), order="C")]


def make_uniform_mixture(means: np.ndarray, scales: np.ndarray) -> Mixture:
    return Mixture(numpy_ops.log_softmax(np.zeros_like(means[..., 0])), means, scales)


def _run_chains(joint: Joint, rows: Nest, z: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Advance the chains at `z`, `(b, num_chains, d)`, and return their positions."""
    evaluate = functools.partial(joint.map_points, joint.compute_log_density_and_gradient, rows)
    state = mcmc.ChainState(z, *evaluate(z))
    # The mean squared gradient estimates the posterior's precision along each coordinate.
    precision = np.square(state.gradient).mean(1, keepdims=True) + MIN_PRECISION
    step_sizes = z.shape[2] ** (-1 / 3) / precision
    noise = mcmc.draw_noise(rng, z, NUM_MALA_STEPS)
    return mcmc.run_mala(state, evaluate, step_sizes, noise).chains.position


def _compute_weights(samples: WeightedSamples) -> np.ndarray:
    """Normalize the weights in float64, `(b, 1, m)`."""
    return numpy_ops.softmax(samples.log_weights.astype(float))[:, None]


def _average_points(samples: WeightedSamples) -> np.ndarray:
    return (_compute_weights(samples) @ samples.points)[:, 0]
