"""Compares ALMOND's fit time with statsmodels', and its estimates with lme4's and metafor's.

The mixed models need the R packages' data as CSV files, in $KERAS_PMD_DATA or a subdirectory.
"""

import os
import warnings
from functools import partial
from pathlib import Path
from typing import NamedTuple

import common
import numpy as np
import pandas as pd
import statsmodels.api as sm
from patsy import dmatrices, dmatrix
from scipy.stats import wasserstein_distance

import keras_pmd as pmd

WASSERSTEIN_SAMPLE_COUNT = 100_000
TIMING_ROUNDS = 15


class MixedModelSpec(NamedTuple):
    """A mixed model as patsy formulas. `likelihood=None` means Gaussian with known variances."""

    likelihood: str | None
    fixed_formula: str
    random_formula: str
    group_column: str


class ReferenceEstimates(NamedTuple):
    """β, its standard errors, and the standard deviations of the random effects and any noise."""

    fixed_effects: list[float]
    standard_errors: list[float]
    stds: list[float]


MODEL_SPECS = {
    "cbpp": MixedModelSpec("binomial", "incidence ~ C(period)", "1", "herd"),
    "sleepstudy": MixedModelSpec("gaussian", "Reaction ~ Days", "Days", "Subject"),
    "epil": MixedModelSpec(
        "poisson", "y ~ lbase * I(1 * (trt != 'placebo')) + lage + V4", "1", "subject"
    ),
    "bacteria": MixedModelSpec(
        "bernoulli", "I(1 * (y == 'y')) ~ C(trt, Treatment('placebo')) + I(week > 2)", "1", "ID"
    ),
    "Fatalities": MixedModelSpec("poisson", "fatal ~ beertax + I(1 * south)", "1", "state"),
    "Dyestuff": MixedModelSpec("gaussian", "Yield ~ 1", "1", "Batch"),
    "Dyestuff2": MixedModelSpec("gaussian", "Yield ~ 1", "1", "Batch"),
    "Orthodont": MixedModelSpec(
        "gaussian", "distance ~ age + I(1 * (Sex == 'Female'))", "age", "Subject"
    ),
    "BodyWeight": MixedModelSpec(
        "gaussian", "weight ~ Time + I(1 * (Diet == 2)) + I(1 * (Diet == 3))", "1", "Rat"
    ),
    "bcg": MixedModelSpec(None, "yi ~ 1", "1", "trial"),
}
# Maximum-likelihood estimates from lme4 2.0.6, and from metafor for bcg.
REFERENCE_ESTIMATES = {
    "cbpp": ReferenceEstimates(
        [-1.399, -0.991, -1.128, -1.580], [0.234, 0.307, 0.327, 0.428], [0.648]
    ),
    "sleepstudy": ReferenceEstimates([251.41, 10.467], [6.63, 1.502], [23.78, 5.72, 25.59]),
    "epil": ReferenceEstimates(
        [1.834, 0.884, -0.335, 0.338, 0.484, -0.161],
        [0.106, 0.131, 0.148, 0.203, 0.347, 0.055],
        [0.503],
    ),
    "bacteria": ReferenceEstimates(
        [3.579, -1.369, -0.789, -1.627], [0.701, 0.694, 0.700, 0.482], [1.30]
    ),
    "Fatalities": ReferenceEstimates([6.424, -0.541, 1.052], [0.150, 0.034, 0.287], [0.882]),
    "Dyestuff": ReferenceEstimates([1527.5], [17.7], [37.3, 49.5]),
    "Dyestuff2": ReferenceEstimates([5.666], [0.667], [0, 3.65]),
    "Orthodont": ReferenceEstimates(
        [17.635, 0.660, -2.145], [0.865, 0.070, 0.729], [2.645, 0.215, 1.310]
    ),
    "BodyWeight": ReferenceEstimates(
        [244.07, 0.586, 220.99, 262.08], [11.73, 0.032, 20.24, 20.24], [32.95, 8.15]
    ),
    "bcg": ReferenceEstimates([-0.711], [0.172], [0.529]),
}


def benchmark_deconvolution():
    common.print_header(
        "ALMOND on the exponential distribution", "rows", "seconds", "peak, MB", "Wasserstein-1"
    )
    for row_count in (1000, 100_000):
        rng = np.random.default_rng(0)
        x = rng.exponential(2, row_count) + rng.normal(size=row_count)
        model = pmd.ALMOND(seed=0)
        with common.PeakMemoryMonitor() as memory:
            _, seconds = common.time_call(partial(model.fit, x, verbose=0))
        samples = model.sample_latent(WASSERSTEIN_SAMPLE_COUNT)[:, 0]
        distance = wasserstein_distance(samples, rng.exponential(2, WASSERSTEIN_SAMPLE_COUNT))
        megabytes = memory.peak_increase_bytes / 1e6
        common.print_row(row_count, f"{seconds:.2f}", f"{megabytes:.0f}", f"{distance:.3f}")


def load_observations(data_directory, name, spec):
    """Read the CSV file of the data set `name`, and build the design matrices of `spec`."""
    path = next(data_directory.rglob(f"{name}.csv"), None)
    if path is None:
        raise SystemExit(f"error: {name}.csv is not in {data_directory} or its subdirectories.")
    table = pd.read_csv(path)
    response, fixed = dmatrices(spec.fixed_formula, table)
    random = dmatrix(spec.random_formula, table)
    return pmd.Observations(
        np.asarray(response)[:, 0],
        groups=table[spec.group_column],
        fixed=np.asarray(fixed),
        random=np.asarray(random),
        total_count=table["size"] if spec.likelihood == "binomial" else None,
        scale=np.sqrt(table["vi"]) if spec.likelihood is None else None,
    )


def fit_almond(data, likelihood):
    model = pmd.ALMOND(data.random.shape[1], likelihood, transform="linear")
    model.fit(data, verbose=0)
    return model


def fit_statsmodels(data):
    with warnings.catch_warnings(action="ignore"):
        return sm.MixedLM(data.x, data.fixed, data.groups, data.random).fit(reml=False)


def format_max_errors(model, reference):
    """Return table cells with the largest errors of β, of its standard errors, and of the stds.

    The error of β is in standard errors. The others are relative, except for a reference of zero.
    """
    dim = model.latent_dim
    loadings = model.decode(np.eye(dim)) - model.decode(np.zeros((1, dim)))
    stds = np.linalg.norm(loadings, axis=0)
    if len(reference.stds) > dim:
        stds = np.append(stds, model.likelihood.scale)
    expected_stds = np.array(reference.stds)

    effect_errors = (model.fixed_effects - reference.fixed_effects) / reference.standard_errors
    standard_error_errors = model.standard_errors / reference.standard_errors - 1
    std_errors = (stds - expected_stds) / np.where(expected_stds == 0, 1, expected_stds)
    return [
        f"{np.abs(effect_errors).max():.3f}",
        f"{np.abs(standard_error_errors).max():.1%}",
        f"{np.abs(std_errors).max():.1%}",
    ]


def benchmark_mixed_models(data_directory):
    common.print_header(
        "Mixed models, and the largest differences from R's estimates",
        "data",
        "β, in standard errors",
        "standard errors",
        "standard deviations",
        "ms",
        "statsmodels, ms",
    )
    for name, spec in MODEL_SPECS.items():
        data = load_observations(data_directory, name, spec)
        fit_functions = {"ALMOND": partial(fit_almond, data, spec.likelihood)}
        if spec.likelihood == "gaussian":
            fit_functions["statsmodels"] = partial(fit_statsmodels, data)
        seconds = common.measure_median_seconds(fit_functions, TIMING_ROUNDS)
        time_cells = {method: f"{1000 * duration:.1f}" for method, duration in seconds.items()}
        error_cells = format_max_errors(
            fit_almond(data, spec.likelihood), REFERENCE_ESTIMATES[name]
        )
        common.print_row(
            name, *error_cells, time_cells["ALMOND"], time_cells.get("statsmodels", "")
        )


def main():
    benchmark_deconvolution()
    data_directory = os.environ.get("KERAS_PMD_DATA")
    if data_directory:
        benchmark_mixed_models(Path(data_directory))


if __name__ == "__main__":
    main()
