"""Fit Qiu and Wang's Poisson mixed model: five skewed, dependent random effects for each count."""

import almond_support
import numpy as np
import support
from almond_support import SAMPLE_COUNT

import keras_pmd as pmd

LATENT_DIM = 5
GAMMA_MEAN = 2


def sample_random_effects(rng, row_count, dim):
    """Sample zero-mean random effects with a Clayton copula and shifted gamma marginals."""
    return almond_support.sample_clayton_gamma(rng, row_count, dim) - GAMMA_MEAN


def run_trial(seed, row_count, dim):
    """Return true samples of U, each method's samples by name, and their errors, `(methods, 2)`."""
    rng = np.random.default_rng(seed)
    fixed, random = rng.normal(0, 0.2, (2, row_count, dim))
    beta = rng.uniform(-2, 2, dim)
    u = sample_random_effects(rng, row_count, dim)
    counts = rng.poisson(np.exp(fixed @ beta + np.vecdot(random, u)))
    data = pmd.Observations(counts, fixed=fixed, random=random)
    true_samples = sample_random_effects(rng, SAMPLE_COUNT, dim)

    gaussian_model = pmd.ALMOND(dim, "poisson", transform="linear", seed=seed)
    gaussian_model.fit(data, verbose=0)
    models = {"Gaussian random effects": gaussian_model}
    models |= almond_support.fit_both_stages(data, seed, latent_dim=dim, likelihood="poisson")

    estimates = {}
    errors = []
    for name, model in models.items():
        estimates[name] = model.sample_latent(SAMPLE_COUNT, seed)
        marginal_error = almond_support.compute_marginal_distance(estimates[name], true_samples)
        beta_error = np.abs(model.fixed_effects - beta).mean()
        errors.append([marginal_error, beta_error])
    return true_samples, estimates, errors


def plot_first_marginal(true_samples, estimates):
    """Plot the true and the estimated densities of the first random effect; return the axes."""
    ax = support.create_axes(1, 1, width=6, height=4)
    histogram_options = {"bins": 60, "range": (-4, 6), "density": True}
    ax.hist(true_samples[:, 0], **histogram_options, color="0.85", label="truth")
    for name, samples in estimates.items():
        ax.hist(samples[:, 0], **histogram_options, histtype="step", label=name)
    ax.set(xlabel="$u_1$", ylabel="density")
    ax.legend()
    return ax


def main():
    args = support.parse_arguments(__doc__, seeds=1, first=0, rows=10_000)
    row_count = 1000 if args.quick else args.rows
    dim = 1 if args.quick else LATENT_DIM
    errors_by_seed = []
    for seed in almond_support.get_seeds(args):
        true_samples, estimates, errors = run_trial(seed, row_count, dim)
        errors_by_seed.append(errors)

    header = ["method", "Wasserstein-1 of the marginals", "mean error of β"]
    rows = zip(estimates, *np.mean(errors_by_seed, axis=0).T, strict=True)
    support.print_table(f"Poisson mixed model, mean of {args.seeds} seeds", header, rows)
    support.save_figure(plot_first_marginal(true_samples, estimates), args, "almond_mixed.png")


if __name__ == "__main__":
    support.run_main(main)
