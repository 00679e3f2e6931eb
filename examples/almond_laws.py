"""Recover six distributions of U from 1,000 samples of U + N(0, 1).

The first three are from Qiu and Wang's paper. --laws selects distributions by index.
"""

import math
from typing import NamedTuple

import almond_support
import numpy as np
import support
from almond_support import SAMPLE_COUNT

import keras_pmd as pmd

ROW_COUNT = 1000
MAX_FIGURE_COLUMNS = 3
LATENT_SAMPLERS = {
    "normal": lambda rng, size: rng.normal(2, 0.5**0.5, size),
    "exponential": lambda rng, size: rng.exponential(2, size),
    "mixture": lambda rng, size: rng.normal(3 * (rng.random(size) < 0.6), 0.5),
    "three modes": lambda rng, size: rng.normal(
        rng.choice([-4, 0, 5], size, p=[0.3, 0.5, 0.2]), 0.6
    ),
    "Student's t, 3": lambda rng, size: rng.standard_t(3, size),
    "uniform": lambda rng, size: rng.uniform(-3, 3, size),
}


class DeconvolutionTrial(NamedTuple):
    """One simulated data set, each method's samples of U, and the metrics of those estimates."""

    x: np.ndarray
    true_samples: np.ndarray
    estimates: dict[str, np.ndarray]
    almond: pmd.ALMOND
    metrics: list[float]


def run_trial(sample_latent, seed):
    """Simulate noisy observations of U, and estimate its distribution by each method."""
    rng = np.random.default_rng(seed)
    u = sample_latent(rng, (ROW_COUNT, 1))
    x = u[:, 0] + rng.normal(size=ROW_COUNT)
    true_samples = sample_latent(rng, SAMPLE_COUNT)

    models = almond_support.fit_both_stages(x, seed)
    estimates = {
        "Gaussian empirical Bayes": almond_support.sample_gaussian_estimate(x, rng),
        "grid EM, 50 steps": almond_support.sample_normal_means_em_estimate(x, rng),
    }
    for name, model in models.items():
        estimates[name] = model.sample_latent(SAMPLE_COUNT, seed)
    distances = [
        almond_support.compute_marginal_distance(samples, true_samples)
        for samples in estimates.values()
    ]
    lower, upper = models["ALMOND"].predict_interval(x, level=0.9)
    coverage = np.mean((lower <= u) & (u <= upper))
    return DeconvolutionTrial(x, true_samples, estimates, models["ALMOND"], [*distances, coverage])


def plot_trial(ax, trial, num_resamples):
    """Plot the true density, the baselines' histograms, and ALMOND's density with its band."""
    limits = np.quantile(trial.true_samples, [0.002, 0.998]) + [-1, 1]
    histogram_options = {"bins": 60, "range": limits, "density": True}
    ax.hist(trial.true_samples, **histogram_options, color="0.85", label="truth")
    for name, samples in trial.estimates.items():
        if name != "ALMOND":
            ax.hist(samples, **histogram_options, histtype="step", label=name)
    pmd.plots.latent_density(
        trial.almond, ax=ax, x=trial.x, num_resamples=num_resamples, color="C3", label="ALMOND"
    )
    ax.set_xlim(limits)


def main():
    args = support.parse_arguments(__doc__, seeds=1, first=0, laws="0,1,2,3,4,5")
    all_names = list(LATENT_SAMPLERS)
    names = [all_names[int(index)] for index in args.laws.split(",")]
    if args.quick:
        names = names[:1]
    column_count = min(MAX_FIGURE_COLUMNS, len(names))
    row_count = math.ceil(len(names) / column_count)
    axes = np.ravel(support.create_axes(row_count, column_count, width=5, height=3.5))

    rows = []
    for name, ax in zip(names, axes, strict=False):
        metrics_by_seed = []
        for seed in almond_support.get_seeds(args):
            trial = run_trial(LATENT_SAMPLERS[name], seed)
            metrics_by_seed.append(trial.metrics)
        rows.append([name, *np.mean(metrics_by_seed, axis=0)])
        plot_trial(ax, trial, num_resamples=10 if args.quick else 200)
        ax.set_title(name)
    axes[0].legend(fontsize="small")

    title = f"Wasserstein-1 distance from the true distribution, mean of {args.seeds} seeds"
    header = ["distribution", *trial.estimates, "coverage of ALMOND's 90% intervals"]
    support.print_table(title, header, rows)
    support.save_figure(axes, args, "almond_laws.png")


if __name__ == "__main__":
    support.run_main(main)
