"""Shared code of the ALMOND examples: baselines, a test distribution and an error metric."""

import numpy as np
from scipy import stats

import keras_pmd as pmd

SAMPLE_COUNT = 50_000  # Each estimate of the distribution of U is represented by this many samples.
CLAYTON_PARAMETER = 2
NORMAL_MEANS_GRID_SIZE = 300


def get_seeds(args):
    """Return the random seeds that the options --first and --seeds select."""
    return range(args.first, args.first + args.seeds)


def fit_both_stages(x, seed=0, **almond_options):
    """Fit one model with only the VAE stage and one with ALMOND's defaults; return them by name."""
    models = {
        "VAE stage": pmd.ALMOND(langevin=None, seed=seed, **almond_options),
        "ALMOND": pmd.ALMOND(seed=seed, **almond_options),
    }
    for model in models.values():
        model.fit(x, verbose=0)
    return models


def sample_gaussian_estimate(x, rng):
    """Fit a Gaussian U to x = U + N(0, I) by maximum likelihood; return `(SAMPLE_COUNT, p)`."""
    x = x.reshape(len(x), -1)
    eigenvalues, eigenvectors = np.linalg.eigh(np.atleast_2d(np.cov(x.T, bias=True)))
    latent_std = np.sqrt(np.maximum(eigenvalues - 1, 0))
    noise = rng.standard_normal((SAMPLE_COUNT, x.shape[1]))
    return x.mean(axis=0) + noise * latent_std @ eigenvectors.T


def sample_grid_em_estimate(likelihoods, grid, rng, iteration_count=50):
    """Fit the weights of a uniform `grid` by EM with early stopping; return `(SAMPLE_COUNT,)`.

    `likelihoods` holds p(x_i | grid_j), with shape `(n, grid points)`.
    """
    weights = np.full(len(grid), 1 / len(grid))
    for _ in range(iteration_count):
        marginal_likelihoods = likelihoods @ weights
        weights = weights * (likelihoods / marginal_likelihoods[:, None]).mean(axis=0)
    jitter = (grid[1] - grid[0]) * rng.uniform(-0.5, 0.5, SAMPLE_COUNT)
    return rng.choice(grid, SAMPLE_COUNT, p=weights / weights.sum()) + jitter


def sample_normal_means_em_estimate(x, rng):
    """Run `sample_grid_em_estimate` for x = U + N(0, 1), on a grid that spans `x`, `(n,)`."""
    grid = np.linspace(x.min(), x.max(), NORMAL_MEANS_GRID_SIZE)
    return sample_grid_em_estimate(stats.norm.pdf(x[:, None] - grid), grid, rng)


def sample_clayton_gamma(rng, row_count, dim):
    """Sample a Clayton copula with Gamma(2) marginals, by the gamma frailty construction."""
    frailty = rng.gamma(1 / CLAYTON_PARAMETER, size=(row_count, 1))
    uniforms = (1 + rng.exponential(size=(row_count, dim)) / frailty) ** (-1 / CLAYTON_PARAMETER)
    return stats.gamma(2).ppf(uniforms)


def compute_marginal_distance(samples, true_samples):
    """Return the Wasserstein-1 distance between the marginals, averaged over the coordinates."""
    columns = samples.reshape(len(samples), -1).T
    true_columns = true_samples.reshape(len(true_samples), -1).T
    distances = [
        stats.wasserstein_distance(column, true_column)
        for column, true_column in zip(columns, true_columns, strict=True)
    ]
    return np.mean(distances)
