"""Standard errors of a fit, and the effect of parameter uncertainty on the posteriors."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from keras_pmd.almond.arrays import EMPTY, Array, IndexArray, compute_covariance_factor
from keras_pmd.almond.data.standardization import Standardization
from keras_pmd.almond.exact import rules
from keras_pmd.almond.exact.marginal import MarginalLikelihood
from keras_pmd.almond.exact.quadrature import QuadraturePosterior
from keras_pmd.almond.latent.candidates import Candidate
from keras_pmd.almond.latent.distribution import ModelParameters
from keras_pmd.almond.latent.families import ExactGaussian, Link

MAX_CORRELATION_DIM = 10  # with more coordinates of U, the correlations are too many to list
SHAPE_RIDGE = 0.05  # added to the curvature of shape parameters, which can be unidentified
LOCATION_RIDGE = 0.01
DELTA_METHOD_STEP = 1e-6
NUM_COARSE_SOBOL_POINTS = 32


class ReportedQuantities(NamedTuple):
    """The estimates in the summary, in the data's units. U is on the link's scale."""

    effects: Array  # (k,)
    means: Array  # (q,)
    stds: Array  # (q,)
    correlations: Array  # one for each pair, in the order of `numpy.tril_indices(q, -1)`
    noise: Array  # any learned scales or dispersions

    def to_vector(self) -> Array:
        return np.concatenate(self)

    def from_vector(self, vector: Array) -> ReportedQuantities:
        """Return quantities with the sizes of `self` and the values of `vector`."""
        return ReportedQuantities(*np.split(vector, np.cumsum([len(part) for part in self[:-1]])))


class ParameterUncertainty(NamedTuple):
    """A Gaussian approximation to the sampling distribution of a parametric fit."""

    parameters: ModelParameters
    covariance_factor: Array  # F, (any, num_parameters), where F.T @ F is the covariance

    def iterate_perturbations(self) -> Iterator[list[ModelParameters]]:
        """Yield the parameters at ±1 standard error along each row of `covariance_factor`."""
        vector = self.parameters.to_vector()
        for step in self.covariance_factor:
            yield [self.parameters.from_vector(vector + sign * step) for sign in (-1, 1)]


def compute_quantities(
    standardization: Standardization,
    link: Link,
    parameters: ModelParameters,
    moments: tuple[Array, Array],
) -> ReportedQuantities:
    """Convert `parameters`, and the mean and covariance of v, to the data's units."""
    v_mean, v_covariance = moments
    covariance = standardization.apply_scale(standardization.apply_scale(v_covariance).T)
    stds = np.sqrt(np.maximum(np.diag(covariance), 0))
    correlations = EMPTY
    if 1 < len(stds) <= MAX_CORRELATION_DIM:
        with np.errstate(invalid="ignore", divide="ignore"):
            correlation_matrix = covariance / stds / stds[:, None]
        correlations = correlation_matrix[np.tri(len(stds), k=-1, dtype=bool)]
    noise = EMPTY
    if link.learns_noise:
        unit = standardization.noise_unit if isinstance(link, ExactGaussian) else link.dispersion
        noise = unit * np.exp(parameters.log_noise)
    return ReportedQuantities(
        effects=standardization.to_fixed_effects(parameters.effects, v_mean),
        means=standardization.to_link_scale(v_mean, v_mean),
        stds=stds,
        correlations=correlations,
        noise=noise,
    )


def compute_standard_errors(
    standardization: Standardization, link: Link, candidate: Candidate, curvature: Array
) -> ReportedQuantities:
    """Apply the delta method to the inverse of `curvature`, `(num_free, num_free)`."""
    is_location = candidate.get_location_mask()
    if not candidate.distribution.is_gaussian:
        curvature = curvature + np.diag(np.where(is_location, 0, SHAPE_RIDGE))
    elif isinstance(link, ExactGaussian):
        # The expected information has no terms between means and variances.
        curvature = curvature * (is_location == is_location[:, None])
    # The origins do not affect the derivatives, and would cause cancellation in the differences.
    centered = standardization._replace(
        origin=np.zeros_like(standardization.origin),
        effects_origin=np.zeros_like(standardization.effects_origin),
    )

    def evaluate_quantities(free: Array) -> ReportedQuantities:
        parameters = candidate.compute_parameters(free)
        moments = parameters.distribution.compute_moments()
        return compute_quantities(centered, link, parameters, moments)

    values = evaluate_quantities(np.zeros(candidate.num_free))
    steps = DELTA_METHOD_STEP * np.eye(candidate.num_free)
    perturbed = np.stack([evaluate_quantities(step).to_vector() for step in steps])
    jacobian = (perturbed - values.to_vector()) / DELTA_METHOD_STEP
    errors = values.from_vector(
        np.linalg.norm(compute_covariance_factor(curvature) @ jacobian, axis=0)
    )
    # A standard deviation of zero is on the boundary, where a standard error is undefined.
    return errors._replace(stds=np.where(values.stds > 0, errors.stds, np.nan))


def estimate_uncertainty(
    candidate: Candidate, curvature: Array, num_examples: int
) -> ParameterUncertainty:
    # Near a variance of zero the log-likelihood is quartic, which bounds the error by n^(−1/4).
    ridge = np.where(candidate.get_location_mask(), LOCATION_RIDGE, np.sqrt(num_examples) / 4)
    factor = compute_covariance_factor(curvature, ridge) @ candidate.directions
    return ParameterUncertainty(candidate.parameters, factor)


def compute_variance_correction(
    marginal: MarginalLikelihood,
    standardization: Standardization,
    uncertainty: ParameterUncertainty,
) -> Array:
    """Compute the variance that parameter uncertainty adds to each posterior of U, `(n, q)`.

    This is the approximation of Kass and Steffey, with differences of one standard error.
    """
    moments = _compute_posterior_moments(marginal, standardization, uncertainty.parameters)
    correction = np.zeros((marginal.num_examples, marginal.output_dim))
    for pair in uncertainty.iterate_perturbations():
        perturbed = [_compute_posterior_moments(marginal, standardization, item) for item in pair]
        changes = np.nan_to_num(np.stack(perturbed) - moments)
        mean_changes = changes[:, :, 0]
        variance_changes = changes[:, :, 1]
        correction += np.square(mean_changes).mean(0) + np.maximum(variance_changes.mean(0), 0)
    return correction


def _compute_posterior_moments(
    marginal: MarginalLikelihood, standardization: Standardization, parameters: ModelParameters
) -> Array:
    """Compute the posterior means and variances of U on the link's scale, `(n, 2, q)`."""
    distribution = parameters.distribution
    v_mean = distribution.compute_moments()[0]
    if marginal.has_closed_form(distribution):
        rule = rules.make_sigma_point_rule(distribution.latent_dim)
    elif distribution.latent_dim < rules.MAX_GRID_DIM:
        rule = rules.make_level_rule(distribution.latent_dim, 0)
    else:
        rule = rules.make_sobol_rule(distribution.latent_dim, NUM_COARSE_SOBOL_POINTS)

    def summarize_moments(_: IndexArray, posterior: QuadraturePosterior) -> Array:
        weights = posterior.weights[..., None]
        u = np.where(weights > 0, standardization.to_link_scale(posterior.values.v.mT, v_mean), 0)
        mean = (weights * u).sum((0, 2))
        variance = (weights * (u - mean[:, None]) ** 2).sum((0, 2))
        return np.stack([mean, variance], axis=1)

    return marginal.summarize_posteriors(parameters, rule, summarize_moments)
