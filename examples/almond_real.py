"""Fit ALMOND to the real data in --data-dir: prostz.txt, surg.csv and sleepstudy.csv.

The z-values are from Singh et al., the lymph node counts from Gholami et al. (in the R package
deconvolveR), and the reaction times from Belenky et al. (in the R package lme4).
"""

import almond_support
import numpy as np
import statsmodels.api as sm
import support
from almond_support import SAMPLE_COUNT
from scipy import stats
from table_files import read_table

import keras_pmd as pmd

QUANTILE_LEVELS = [0.01, 0.25, 0.5, 0.75, 0.99]
MAX_FALSE_SIGN_RATE = 0.1
PROBABILITY_GRID_SIZE = 200


def compare_estimates(title, models, baseline_samples, ax, limits):
    """Tabulate and plot the distribution of a scalar U under each baseline and each model."""
    estimates = dict(baseline_samples)
    for name, model in models.items():
        estimates[name] = model.sample_latent(SAMPLE_COUNT, seed=0)[:, 0]
    header = ["method", "mean", "sd", *(f"{level:.0%}" for level in QUANTILE_LEVELS)]
    rows = [
        [name, samples.mean(), samples.std(), *np.quantile(samples, QUANTILE_LEVELS)]
        for name, samples in estimates.items()
    ]
    support.print_table(title, header, rows)

    for name, samples in estimates.items():
        ax.hist(samples, 50, range=limits, density=True, histtype="step", label=name, log=True)
    ax.set(title=title, xlabel="u", ylabel="density", ylim=(1e-3, None))
    ax.legend(fontsize="small")


def run_prostate_study(data_directory, ax):
    """Estimate the distribution of gene effect sizes from their z-values."""
    rng = np.random.default_rng(0)
    z_values = pmd.datasets.load_prostate(data_directory)
    baseline_samples = {
        "Gaussian empirical Bayes": almond_support.sample_gaussian_estimate(z_values, rng)[:, 0],
        "grid EM": almond_support.sample_normal_means_em_estimate(z_values, rng),
    }
    models = almond_support.fit_both_stages(z_values)
    compare_estimates("Gene effect sizes", models, baseline_samples, ax, limits=(-4, 4))
    print()
    models["ALMOND"].summary()

    positive_probability = models["ALMOND"].tail_probability(z_values, threshold=0.0)
    false_sign_rate = np.minimum(positive_probability, 1 - positive_probability)
    discovery_count = np.sum(false_sign_rate < MAX_FALSE_SIGN_RATE)
    print(
        f"\n{discovery_count} of {len(z_values)} genes have a false sign rate under "
        f"{MAX_FALSE_SIGN_RATE}."
    )


def run_surgery_study(data_directory, ax):
    """Estimate the distribution of each patient's probability that a lymph node is malignant."""
    table = read_table(data_directory / "surg.csv", numeric_columns=["n", "s"])
    data = pmd.Observations(table["s"], total_count=table["n"])
    gaussian_model = pmd.ALMOND(likelihood="binomial", transform="linear", seed=0)
    gaussian_model.fit(data, verbose=0)
    models = {"Gaussian logits": gaussian_model}
    models |= almond_support.fit_both_stages(data, likelihood="binomial")

    grid = (np.arange(PROBABILITY_GRID_SIZE) + 0.5) / PROBABILITY_GRID_SIZE
    likelihoods = stats.binom.pmf(table[["s"]].to_numpy(), table[["n"]].to_numpy(), grid)
    rng = np.random.default_rng(0)
    baseline_samples = {"grid EM": almond_support.sample_grid_em_estimate(likelihoods, grid, rng)}
    title = "Fraction of malignant nodes per patient"
    compare_estimates(title, models, baseline_samples, ax, limits=(0, 1))


def run_sleep_study(data_directory, ax):
    """Fit random intercepts and slopes to reaction times, and compare with statsmodels."""
    table = read_table(
        data_directory / "sleepstudy.csv",
        numeric_columns=["reaction", "days"],
        label_columns=["subject"],
    )
    design = sm.add_constant(table[["days"]].astype(float))
    data = pmd.Observations(table["reaction"], groups=table["subject"], fixed=design, random=design)
    baseline = sm.MixedLM(data.x.to_numpy(float), design, data.groups, design).fit(reml=False)
    models = almond_support.fit_both_stages(data, likelihood="gaussian", transform="linear")

    baseline_stds = np.sqrt(np.diag(baseline.cov_re))
    rows = [["statsmodels", *baseline.fe_params, *baseline_stds, baseline.scale**0.5, baseline.llf]]
    for name, model in models.items():
        effect_stds = model.sample_latent(SAMPLE_COUNT, seed=0).std(axis=0)
        noise_std = model.likelihood.scale[0]
        log_likelihood = model.log_prob(data).sum()
        rows.append([name, *model.fixed_effects, *effect_stds, noise_std, log_likelihood])
    header = ["method", "intercept", "slope", "sd of intercepts", "sd of slopes", "noise", "log L"]
    support.print_table("Reaction times, with Gaussian random effects", header, rows, decimals=2)
    print()
    models["ALMOND"].summary()

    baseline_effects = np.array(list(baseline.random_effects.values()))
    almond_effects = models["ALMOND"].predict(data).to_numpy()
    ax.scatter(*baseline_effects.T, s=80, facecolors="none", edgecolors="C0", label="statsmodels")
    ax.plot(*almond_effects.T, "+", color="C3", label="ALMOND")
    ax.set(title="Random effects per subject", xlabel="intercept, ms", ylabel="slope, ms per day")
    ax.legend()


STUDIES = {"prostate": run_prostate_study, "surgery": run_surgery_study, "sleep": run_sleep_study}


def main():
    args = support.parse_arguments(__doc__, studies=",".join(STUDIES))
    if args.data_dir is None:
        raise ValueError(
            "--data-dir or KERAS_PMD_DATA must name the directory that contains prostz.txt, "
            "surg.csv and sleepstudy.csv. Received: neither."
        )
    names = [name for name in STUDIES if name in args.studies.split(",")]
    axes = np.ravel(support.create_axes(1, len(names), width=5, height=4))
    for name, ax in zip(names, axes, strict=True):
        STUDIES[name](args.data_dir, ax)
    support.save_figure(axes, args, "almond_real.png")


if __name__ == "__main__":
    support.run_main(main)
