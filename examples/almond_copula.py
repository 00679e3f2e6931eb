"""Recover a 10-dimensional Clayton copula with Gamma(2) marginals from U + N(0, I)."""

import almond_support
import numpy as np
import support
from almond_support import SAMPLE_COUNT
from scipy import stats

LATENT_DIM = 10
KENDALL_SAMPLE_COUNT = 3000  # The estimate of λ(t) takes quadratic time in this number.
T_GRID = np.linspace(0, 1, 101)
TRUE_LAMBDA = (T_GRID**3 - T_GRID) / 2  # The closed form for a Clayton parameter of 2.


def estimate_kendall_lambda(samples):
    """Return λ(t) = t − K(t) on `T_GRID`, where K is the Kendall distribution function.

    The estimate pools the disjoint pairs of consecutive columns of `samples`, `(n, dim)`.
    """
    pairs = samples[:KENDALL_SAMPLE_COUNT].reshape(KENDALL_SAMPLE_COUNT, -1, 2).swapaxes(0, 1)
    joint_cdf_values = np.concatenate(
        [(pair[:, None] > pair).all(axis=-1).mean(axis=1) for pair in pairs]
    )
    return T_GRID - (joint_cdf_values <= T_GRID[:, None]).mean(axis=1)


def run_trial(seed, row_count, dim):
    """Return each method's samples of U by name, and their errors, `(methods, 2)`."""
    rng = np.random.default_rng(seed)
    u = almond_support.sample_clayton_gamma(rng, row_count, dim)
    x = u + rng.normal(size=(row_count, dim))
    true_samples = almond_support.sample_clayton_gamma(rng, SAMPLE_COUNT, dim)

    estimates = {"Gaussian empirical Bayes": almond_support.sample_gaussian_estimate(x, rng)}
    for name, model in almond_support.fit_both_stages(x, seed, latent_dim=dim).items():
        estimates[name] = model.sample_latent(SAMPLE_COUNT, seed)
    errors = []
    for samples in estimates.values():
        marginal_error = almond_support.compute_marginal_distance(samples, true_samples)
        lambda_error = np.abs(estimate_kendall_lambda(samples) - TRUE_LAMBDA).mean()
        errors.append([marginal_error, lambda_error])
    return estimates, errors


def plot_estimates(estimates):
    """Plot each estimate's first marginal CDF and its λ(t), and return the two axes."""
    axes = support.create_axes(1, 2, width=5, height=4)
    cdf_ax, lambda_ax = axes
    u_grid = np.linspace(-2, 8, 200)
    cdf_ax.plot(u_grid, stats.gamma(2).cdf(u_grid), "k--", label="truth")
    lambda_ax.plot(T_GRID, TRUE_LAMBDA, "k--")
    for name, samples in estimates.items():
        cdf_ax.plot(u_grid, stats.ecdf(samples[:, 0]).cdf.evaluate(u_grid), label=name)
        lambda_ax.plot(T_GRID, estimate_kendall_lambda(samples))
    cdf_ax.set(xlabel="u", ylabel="F(u)")
    lambda_ax.set(xlabel="t", ylabel="λ(t)")
    cdf_ax.legend()
    return axes


def main():
    args = support.parse_arguments(__doc__, seeds=1, first=0, rows=10_000)
    row_count = 500 if args.quick else args.rows
    dim = 2 if args.quick else LATENT_DIM
    errors_by_seed = []
    for seed in almond_support.get_seeds(args):
        estimates, errors = run_trial(seed, row_count, dim)
        errors_by_seed.append(errors)

    header = ["method", "Wasserstein-1 of the marginals", "mean error of λ(t)"]
    rows = zip(estimates, *np.mean(errors_by_seed, axis=0).T, strict=True)
    support.print_table(f"Clayton copula, mean of {args.seeds} seeds", header, rows)
    support.save_figure(plot_estimates(estimates), args, "almond_copula.png")


if __name__ == "__main__":
    support.run_main(main)
