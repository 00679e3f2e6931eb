"""The inputs and the output of the fitting functions."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

import keras
import numpy as np

from keras_pmd.almond.arrays import Array
from keras_pmd.almond.data.blocks import StandardizedBlock
from keras_pmd.almond.data.initialization import compute_initial_estimate
from keras_pmd.almond.data.observations import ObservationTable
from keras_pmd.almond.data.standardization import standardize_table
from keras_pmd.almond.estimate import Estimate, FitReport
from keras_pmd.almond.latent.distribution import LatentDistribution, ModelParameters
from keras_pmd.almond.latent.families import ExactGaussian, make_link
from keras_pmd.almond.monitor import FitMonitor
from keras_pmd.distributions.likelihoods import Family

STOPPED_BY_CALLBACK = "stopped by a callback, before convergence"
VAE_STAGE_ONLY = "the VAE stage ended when its held-out bound stopped rising"
FLOAT64_RELATIVE_ERROR = 1e-14  # of a residual, with a margin for accumulated rounding


class FitOptions(NamedTuple):
    """The arguments of `ALMOND` that affect a fit, with defaults resolved."""

    latent_dim: int
    likelihood: Family
    transform: str | keras.Layer
    langevin: str | None

    @property
    def is_metropolis_adjusted(self) -> bool:
        return self.langevin != "unadjusted"


class FitResult(NamedTuple):
    estimate: Estimate
    acceptance_rates: Array | None = None  # per example, if the Langevin stage gave `estimate`


@dataclass(frozen=True, eq=False)
class FitProblem:
    """The standardized data and the settings of one fit."""

    options: FitOptions
    blocks: list[StandardizedBlock]
    initial: Estimate  # a Gaussian latent distribution
    rounding_error: Array  # (p,), of each column of x in float64
    rng: np.random.Generator
    monitor: FitMonitor
    set_estimate: Callable[[Estimate], None]  # stores an intermediate estimate in the model

    @property
    def num_examples(self) -> int:
        return self.initial.report.num_examples

    def make_estimate(self, parameters: ModelParameters) -> Estimate:
        """Return an estimate with these parameters, and with Z of the requested length."""
        distribution = parameters.distribution.normalize_signs()
        distribution = distribution.resize_code(self.options.latent_dim)
        return replace(self.initial, parameters=parameters._replace(distribution=distribution))

    def report_round(self, stage: str, parameters: ModelParameters, logs: dict[str, float]) -> bool:
        """Report a round of a parametric fit, and return whether a callback has stopped the fit."""
        return self.monitor.report_round(
            stage, logs, lambda: self.set_estimate(self.make_estimate(parameters))
        )


def prepare_problem(
    table: ObservationTable,
    options: FitOptions,
    rng: np.random.Generator,
    monitor: FitMonitor,
    set_estimate: Callable[[Estimate], None],
) -> FitProblem:
    """Standardize the data, and compute the initial estimate."""
    link = make_link(options.likelihood)
    layout = table.layout
    active_dim = min(options.latent_dim, layout.output_dim)
    num_values = int(np.count_nonzero(~np.isnan(table.x)))
    if link.learns_noise and num_values <= table.num_examples * active_dim:
        is_gaussian = isinstance(link, ExactGaussian)
        remedy = "Gaussian(scale=...)" if is_gaussian else "NegativeBinomial(dispersion=...)"
        warnings.warn(
            "With one observation of each U, a learned noise scale is only weakly identifiable "
            f"from the variance of U. Pass `likelihood={remedy}` if its value is known.",
            stacklevel=3,
        )
    initial = compute_initial_estimate(table, link)
    standardization = initial.standardization
    distribution = LatentDistribution.from_gaussian(
        initial.compute_loading(active_dim), loc=np.zeros(layout.output_dim)
    )
    parameters = ModelParameters(
        distribution.resize_code(options.latent_dim),
        effects=np.zeros(standardization.effects_basis.shape[1]),
        log_noise=np.zeros(link.count_noise_parameters(layout.num_columns)),
    )
    report = FitReport(
        "unfinished", STOPPED_BY_CALLBACK, num_examples=table.num_examples, num_values=num_values
    )
    return FitProblem(
        options=options,
        blocks=standardize_table(table, link, standardization),
        initial=Estimate(layout, options.likelihood, standardization, parameters, report),
        rounding_error=FLOAT64_RELATIVE_ERROR * np.fmax.reduce(np.abs(table.x)),
        rng=rng,
        monitor=monitor,
        set_estimate=set_estimate,
    )
