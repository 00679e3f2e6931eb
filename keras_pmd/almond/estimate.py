"""The result of a fit, as one immutable value."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from keras_pmd._arrays import get_density_dtype
from keras_pmd.almond.arrays import Array, IndexArray
from keras_pmd.almond.data.blocks import StandardizedBlock
from keras_pmd.almond.data.observations import DataLayout
from keras_pmd.almond.data.standardization import Standardization
from keras_pmd.almond.latent.distribution import LatentDistribution, ModelParameters
from keras_pmd.almond.latent.families import ExactFamily, Link, make_link
from keras_pmd.almond.latent.networks import MAX_EXACT_DIM, ModelNetworks, clone_likelihood
from keras_pmd.almond.results.uncertainty import (
    ParameterUncertainty,
    ReportedQuantities,
    compute_quantities,
)
from keras_pmd.almond.stochastic.joint import AlmondJoint
from keras_pmd.almond.stochastic.rows import convert_blocks
from keras_pmd.distributions import likelihoods
from keras_pmd.distributions.likelihoods.scaled import LOG_SCALE_GAIN, MIN_SCALE
from keras_pmd.inference.joint import ExampleBlock

# The Monte Carlo sample for the moments of a network's output.
MOMENT_SAMPLE_VALUES = 2**18
MIN_MOMENT_SAMPLES = 4096


class FitReport(NamedTuple):
    """The diagnostics of a fit."""

    candidate_name: str
    convergence: str
    log_likelihood: float = np.nan
    num_scored: int = 0  # the examples that `log_likelihood` covers
    num_examples: int = 0
    num_values: int = 0
    scores: dict[str, float] = {}  # per example, by candidate name
    standard_errors: ReportedQuantities | None = None
    index_map: IndexArray | None = None  # of the selected candidate


@dataclass(frozen=True, eq=False)
class Estimate:
    """A fitted model: its parameters and networks, their standardization and their uncertainty."""

    layout: DataLayout
    likelihood_template: likelihoods.Family  # as the user passed it; never trained
    standardization: Standardization
    parameters: ModelParameters
    report: FitReport
    uncertainty: ParameterUncertainty | None = None
    networks: ModelNetworks = ModelNetworks()

    @property
    def distribution(self) -> LatentDistribution:
        return self.parameters.distribution

    @cached_property
    def link(self) -> Link:
        return make_link(self.likelihood_template)

    @property
    def exact_family(self) -> ExactFamily | None:
        """The float64 likelihood, if the model's marginal likelihood can be computed exactly."""
        is_tractable = self.networks.decoder is None and self.layout.output_dim <= MAX_EXACT_DIM
        return self.link if is_tractable and isinstance(self.link, ExactFamily) else None

    @cached_property
    def joint(self) -> AlmondJoint:
        return AlmondJoint(
            self.layout, self.link, self.standardization, self.parameters, self.networks
        )

    @cached_property
    def likelihood(self) -> likelihoods.Family:
        """A copy of `likelihood_template` that holds any learned scale or dispersion."""
        if self.networks.likelihood is not None:
            return self.networks.likelihood
        likelihood = clone_likelihood(self.likelihood_template, self.layout.num_columns)
        log_noise = self.parameters.log_noise
        if log_noise.size and isinstance(likelihood, likelihoods.Gaussian):
            scale = self.standardization.noise_unit * np.exp(log_noise)
            likelihood.reset_scale(scale / (1 + MIN_SCALE))
        elif log_noise.size:
            log_dispersion = (log_noise + np.log(self.link.dispersion)) / LOG_SCALE_GAIN
            likelihood.log_dispersion.assign(log_dispersion.astype(get_density_dtype()))
        return likelihood

    @cached_property
    def moments(self) -> tuple[Array, Array]:
        """The mean `(q,)` and the covariance `(q, q)` of v."""
        if self.networks.decoder is None:
            return self.distribution.compute_moments()
        num_samples = max(MOMENT_SAMPLE_VALUES // self.layout.output_dim, MIN_MOMENT_SAMPLES)
        z = self.distribution.sample_codes(num_samples, np.random.default_rng(0))
        v = self.transform_codes(z)
        return v.mean(0), np.atleast_2d(np.cov(v.T))

    @cached_property
    def quantities(self) -> ReportedQuantities:
        return compute_quantities(self.standardization, self.link, self.parameters, self.moments)

    def to_joint_blocks(
        self, blocks: list[StandardizedBlock], smoothing_width: float
    ) -> list[ExampleBlock]:
        """Convert `blocks` to the input of `joint`."""
        log_noise = self.parameters.log_noise
        return convert_blocks(blocks, self.layout, self.link, log_noise, smoothing_width)

    def transform_codes(self, z: Array) -> Array:
        """Map Z to v: `(n, d)` to `(n, q)`."""
        if self.networks.decoder is None:
            return self.distribution.transform_projection(z @ self.distribution.loading)
        v = self.joint.map_rows(self.joint.transform_codes, z.astype(get_density_dtype()))
        return v.astype(float)

    def to_link_scale(self, v: Array) -> Array:
        """Map v, `(..., q)`, to U on the link's scale."""
        v_mean = self.moments[0] if self.layout.num_fixed else np.zeros(v.shape[-1])
        return self.standardization.to_link_scale(v, v_mean)

    def apply_inverse_link(self, values: Array) -> Array:
        """Map values on the link's scale to U. Random effects stay on the link's scale."""
        return values if self.layout.is_mixed else self.link.apply_inverse(values)

    def decode_codes(self, z: Array) -> Array:
        """Map Z to U: `(n, d)` to `(n, q)`."""
        return self.apply_inverse_link(self.to_link_scale(self.transform_codes(z)))

    def sample_latent(self, num_samples: int, rng: np.random.Generator) -> Array:
        """Sample U, `(num_samples, q)`."""
        return self.decode_codes(self.distribution.sample_codes(num_samples, rng))
