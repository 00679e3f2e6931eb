"""The importance sampler's proposal: a defensive mixture with a fixed sample count per component.

Its components are a multivariate t distribution at each mode, the encoder's kernels, and the prior.
The last two bound the weights in regions that the mode search missed.
"""

from typing import NamedTuple

import numpy as np

from keras_pmd._arrays import get_density_dtype, numpy_ops, to_numpy
from keras_pmd.distributions.elliptical import (
    GaussianFactors,
    compute_student_t_log_kernel,
    compute_student_t_log_normalizer,
)
from keras_pmd.distributions.kernels import Point
from keras_pmd.distributions.mixture import Mixture
from keras_pmd.distributions.priors import Prior
from keras_pmd.inference.modes import ModeBatch
from keras_pmd.inference.resampling import resample_systematic

KERNEL_FRACTION = 1 / 4  # of the samples
PRIOR_FRACTION = 1 / 32
POOL_OFFSET_COUNT = 4096  # distinct slices of a noise pool
MIN_LOG_MASS = -1e300  # keeps the mode weights defined when every log density is -inf


class NoisePool(NamedTuple):
    """Precomputed random numbers, of which each row reads a slice chosen by its hash.

    A row's samples therefore depend on its values, and not on its index or on other rows.
    """

    sample_count: int  # the length of a slice
    df: int  # degrees of freedom of the t components
    normal: np.ndarray  # (size, d)
    t_scale: np.ndarray  # (size, 1), factors that turn `normal` into multivariate t noise
    prior_samples: np.ndarray  # (size, d)


class ProposalSamples(NamedTuple):
    """n samples for each of b rows."""

    z: np.ndarray  # (b, n, d)
    log_prior: np.ndarray  # (b, n)
    log_scaled_density: np.ndarray  # (b, n), log(n · q(z)) for the proposal density q


def make_noise_pool(prior: Prior, dim: int, sample_count: int, seed: int) -> NoisePool:
    """Draw enough random numbers for `sample_count` samples per row, in `dim` dimensions."""
    rng = np.random.default_rng([seed, sample_count])
    dtype = get_density_dtype()
    size = sample_count + POOL_OFFSET_COUNT
    df = 2 * dim + 4  # grows with d, so that the radial distribution stays close to a Gaussian's
    normal = rng.standard_normal((size, dim), dtype)
    t_scale = np.sqrt(df / rng.chisquare(df, (size, 1))).astype(dtype)
    prior_samples = to_numpy(prior.sample(size, rng)).astype(dtype)
    return NoisePool(sample_count, df, normal, t_scale, prior_samples)


def compute_pool_indices(row_hashes: np.ndarray, count: int) -> np.ndarray:
    """Return the indices of each row's slice of a noise pool: `(b,)` to `(b, count)`."""
    return row_hashes[:, None] % POOL_OFFSET_COUNT + np.arange(count)


def sample_proposal(
    modes: list[ModeBatch], kernels: Mixture, prior: Prior, pool: NoisePool, row_hashes: np.ndarray
) -> ProposalSamples:
    """Draw `pool.sample_count` samples for each of b rows, and evaluate the proposal density.

    Args:
        modes: The modes of the rows, with indices in `range(b)`.
        kernels: The encoder's mixture for each row.
        prior: p(z).
        pool: The source of random numbers.
        row_hashes: A hash of each row's values, `(b,)`.
    """
    sample_count = pool.sample_count
    prior_count = int(sample_count * PRIOR_FRACTION)
    kernel_count = 0 if isinstance(kernels.kernel, Point) else int(sample_count * KERNEL_FRACTION)
    mode_count = sample_count - kernel_count - prior_count
    mode_slice = slice(mode_count)
    kernel_slice = slice(mode_count, mode_count + kernel_count)
    prior_slice = slice(mode_count + kernel_count, None)

    pool_indices = compute_pool_indices(row_hashes, sample_count)
    z = pool.normal[pool_indices]  # standard noise, which is transformed slice by slice
    z[:, prior_slice] = pool.prior_samples[pool_indices[:, prior_slice]]

    log_determinants = [mode.gaussians.compute_log_determinant() for mode in modes]
    mode_log_weights = _compute_mode_log_weights(modes, log_determinants, len(z))
    assignments, mode_log_counts = _allocate_samples(mode_log_weights, mode_count)
    t_noise = z[:, mode_slice] * pool.t_scale[pool_indices[:, mode_slice]]
    z[:, mode_slice] = _transform_mode_noise(modes, assignments, t_noise)

    # Accumulate log Σ_c n_c · q_c(z), where component c has density q_c and n_c samples.
    if kernel_count:
        z[:, kernel_slice], scaled_kernels = _transform_kernel_noise(kernels, z[:, kernel_slice])
        log_q = scaled_kernels.log_prob(z)
    else:
        log_q = np.full(z.shape[:2], -np.inf, z.dtype)
    _add_mode_log_densities(log_q, z, modes, log_determinants, mode_log_counts, pool.df)
    log_prior = to_numpy(prior.log_prob(z))
    if prior_count:
        log_q = np.logaddexp(log_q, log_prior + np.float32(np.log(prior_count)))
    return ProposalSamples(z, log_prior, log_q)


def _allocate_samples(log_weights: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
    """Divide `count` samples among c components in proportion to their weights, `(b, c)`.

    Returns:
        The component of each sample, `(b, count)`, and each component's log sample count, `(b, c)`.
    """
    row_count = len(log_weights)
    assignments = resample_systematic(np.exp(log_weights), count, np.full((row_count, 1), 0.5))
    counts = np.zeros(log_weights.shape)
    np.add.at(counts, (np.arange(row_count)[:, None], assignments), 1)
    with np.errstate(divide="ignore"):
        return assignments, np.log(counts)


def _compute_mode_log_weights(
    modes: list[ModeBatch], log_determinants: list[np.ndarray], row_count: int
) -> np.ndarray:
    """Return the log fraction of each row's samples to draw from each mode, `(b, modes)`."""
    log_masses = np.full((row_count, len(modes)), -np.inf)
    for component, mode in enumerate(modes):
        log_mass = mode.log_density + log_determinants[component]
        log_masses[mode.indices, component] = np.maximum(log_mass, MIN_LOG_MASS)
    # Laplace's masses are approximate, so use their square roots, which favor low-mass modes.
    return numpy_ops.log_softmax((log_masses - log_masses.max(1)[:, None]) / 2)


def _transform_mode_noise(
    modes: list[ModeBatch], assignments: np.ndarray, noise: np.ndarray
) -> np.ndarray:
    """Map `noise`, `(b, n, d)`, to samples from the modes that `assignments`, `(b, n)`, selects."""
    z = noise.copy()
    for component, mode in enumerate(modes):
        gaussians = GaussianFactors(*(array.astype(z.dtype) for array in mode.gaussians))
        is_assigned = assignments[mode.indices, :, None] == component
        samples = gaussians.transform_noise(noise[mode.indices])
        z[mode.indices] = np.where(is_assigned, samples, z[mode.indices])
    return z


def _transform_kernel_noise(kernels: Mixture, noise: np.ndarray) -> tuple[np.ndarray, Mixture]:
    """Map `noise`, `(b, n, d)`, to samples from Gaussians with the kernels' means and scales.

    Returns:
        The samples, `(b, n, d)`, and the mixture of those Gaussians, weighted by sample count.
    """
    assignments, log_counts = _allocate_samples(kernels.log_weights.astype(float), noise.shape[1])
    rows = np.arange(len(noise))[:, None]
    z = kernels.means[rows, assignments] + kernels.scales[rows, assignments] * noise
    return z, Mixture(log_counts.astype(noise.dtype), kernels.means, kernels.scales)


def _add_mode_log_densities(
    log_q: np.ndarray,
    z: np.ndarray,
    modes: list[ModeBatch],
    log_determinants: list[np.ndarray],
    log_counts: np.ndarray,
    df: int,
) -> None:
    """Add each mode's t density at `z`, times its sample count, to `log_q`, `(b, n)`, in place."""
    dim = z.shape[2]
    log_normalizer = compute_student_t_log_normalizer(df, dim)
    for component, mode in enumerate(modes):
        rows = mode.indices
        log_kernel = compute_student_t_log_kernel(mode.compute_squared_distances(z[rows]), df, dim)
        log_scale = log_normalizer + log_counts[rows, component] - log_determinants[component]
        log_q[rows] = np.logaddexp(log_q[rows], log_kernel + log_scale.astype(z.dtype)[:, None])
