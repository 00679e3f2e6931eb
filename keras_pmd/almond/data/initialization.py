"""Chooses the standardization and the initial loading from Gaussian approximations."""

from typing import NamedTuple

import numpy as np

from keras_pmd.almond.arrays import (
    TINY,
    Array,
    compute_qr_triangle,
    invert_positive_definite,
    matmul,
    triangularize_groups,
)
from keras_pmd.almond.data.observations import ObservationTable
from keras_pmd.almond.data.standardization import Standardization, compute_sizes
from keras_pmd.almond.latent.families import ExactGaussian, Link

NUM_EM_ITERATIONS = 3
MAX_SCORING_ITERATIONS = 12
SCORING_TOLERANCE = 0.05  # the relative change in variance at which Fisher scoring stops
MAX_CORRELATION_ROWS = 2000  # enough for an initial correlation matrix
SHARED_COLUMN_TOLERANCE = 1e-6  # the sine of the angle under which `fixed` repeats `random`
MIN_RELATIVE_VARIANCE = 1e-24  # to the squared mean; a column under it is constant in float64
MIN_NOISE_FRACTION = 1e-20  # keeps the noise variance positive if the design fits exactly
COVARIANCE_JITTER = 1e-9  # keeps the EM covariance positive definite
# A zero loading is a stationary point, so the initial loadings have a floor.
MAX_LOADING_RATIO = 20
MIN_LOADING = 1e-3


class InitialEstimate(NamedTuple):
    standardization: Standardization
    covariance_factor: Array  # F, (any, q), such that F.T @ F approximates the covariance of v

    def compute_loading(self, latent_dim: int) -> Array:
        """Return the principal axes of v as an upper triangle `(d, q)` with a positive diagonal."""
        factor = self.covariance_factor
        _, singular_values, axes = np.linalg.svd(factor, full_matrices=len(factor) < latent_dim)
        min_length = singular_values.max() / MAX_LOADING_RATIO + MIN_LOADING
        lengths = np.full(len(axes), min_length)
        lengths[: len(singular_values)] = np.maximum(singular_values, min_length)
        loading = compute_qr_triangle((axes * lengths[:, None])[:latent_dim])
        return loading * np.where(np.diag(loading) < 0, -1, 1)[:, None]


def compute_initial_estimate(table: ObservationTable, link: Link) -> InitialEstimate:
    """Fit a Gaussian model to the working responses."""
    sizes = compute_sizes(table, link)
    pooled_mean = link.compute_pooled_mean(table.x, sizes)
    responses, precisions = link.compute_working_response(table.x, sizes, pooled_mean)
    learns_scale = isinstance(link, ExactGaussian) and link.learns_noise
    if table.layout.is_mixed:
        return _initialize_mixed_model(table, responses, precisions, pooled_mean, learns_scale)
    standardization, factor = _initialize_columns(responses, precisions, pooled_mean, learns_scale)
    if link.count_noise_parameters(table.layout.num_columns) == 1:
        shared_unit = np.sqrt(np.mean(standardization.noise_unit**2, keepdims=True))
        standardization = standardization._replace(noise_unit=shared_unit)
    return InitialEstimate(standardization, factor)


def _initialize_columns(
    responses: Array, precisions: Array, pooled_mean: Array, learns_scale: bool
) -> InitialEstimate:
    """Fit a Gaussian to each column of the `(n, p)` working responses."""
    is_observed = precisions > 0
    observed = is_observed.astype(float)
    error_variances = 1 / np.where(is_observed, precisions, 1)
    typical_error_variance = np.exp(_average_columns(np.log(error_variances), observed))
    mean = _average_columns(responses, observed)
    variance = _average_columns((responses - mean) ** 2, observed)
    if learns_scale:
        is_varying = variance > MIN_RELATIVE_VARIANCE * mean**2
        variance = np.where(is_varying, variance, variance.max() or 1)
        # The noise starts with a third of the variance.
        noise_unit = np.sqrt(variance / 3 / typical_error_variance)
        variance = 2 * variance / 3
    else:
        noise_unit = np.ones_like(mean)
        mean, variance = _run_fisher_scoring(
            responses, error_variances, observed, variance, typical_error_variance / 10
        )
    rows = slice(None, None, -(-len(responses) // MAX_CORRELATION_ROWS))
    total_variances = variance + error_variances[rows] * noise_unit**2
    deviations = observed[rows] * (responses[rows] - mean)
    factor = deviations / np.sqrt(total_variances * len(total_variances))
    standardization = Standardization(mean, np.sqrt(variance), pooled_mean, noise_unit)
    return InitialEstimate(standardization, factor)


def _run_fisher_scoring(
    responses: Array, error_variances: Array, observed: Array, variance: Array, min_variance: Array
) -> tuple[Array, Array]:
    """Estimate each column's latent mean and variance, starting from too large a `variance`.

    Rows are weighted by their inverse total variance, so no extreme precision dominates.
    """
    for _ in range(MAX_SCORING_ITERATIONS):
        weights = observed / (variance + error_variances)
        mean = _average_columns(responses, weights)
        excess_variance = _average_columns((responses - mean) ** 2 - error_variances, weights**2)
        previous_variance = variance
        variance = np.maximum(excess_variance, min_variance)
        if np.allclose(variance, previous_variance, rtol=SCORING_TOLERANCE, atol=0):
            break
    return mean, variance


def _average_columns(values: Array, weights: Array) -> Array:
    return (weights * values).sum(0) / np.maximum(weights.sum(0), TINY)


class _OrthonormalDesign(NamedTuple):
    """Orthonormal bases of `random`, and of the directions of `fixed` that `random` lacks."""

    columns: Array  # (n, q + number of standardized effects)
    to_random: Array  # from the first q coefficients to U
    to_effects: Array  # from the other coefficients to β
    mean_projection: Array  # as in `Standardization`
    mean_to_effects: Array


def _orthonormalize_design(table: ObservationTable) -> _OrthonormalDesign:
    random, to_random = _orthonormalize_columns(table.random)
    fixed, to_fixed = _orthonormalize_columns(table.fixed)
    overlap = fixed.T @ random
    _, sines, axes = np.linalg.svd(random - fixed @ overlap, full_matrices=False)
    shared_axes = axes[sines < SHARED_COLUMN_TOLERANCE].T
    fixed_only_axes = np.linalg.svd(overlap @ shared_axes)[0][:, shared_axes.shape[1] :]
    shared_basis = np.linalg.qr(to_random @ shared_axes)[0]
    mean_projection = shared_basis @ shared_basis.T
    return _OrthonormalDesign(
        columns=np.hstack([random, fixed @ fixed_only_axes]),
        to_random=to_random,
        to_effects=to_fixed @ fixed_only_axes,
        mean_projection=mean_projection,
        mean_to_effects=to_fixed @ overlap @ (random.T @ table.random) @ mean_projection,
    )


def _orthonormalize_columns(design: Array) -> tuple[Array, Array]:
    """Return an orthonormal basis, and the matrix T for which it equals `design @ T`."""
    basis, triangle = np.linalg.qr(design)
    signs = np.where(np.diag(triangle) < 0, -1, 1)
    return basis * signs, np.linalg.inv(triangle) * signs


def _initialize_mixed_model(
    table: ObservationTable,
    responses: Array,
    precisions: Array,
    pooled_mean: Array,
    learns_scale: bool,
) -> InitialEstimate:
    """Fit a linear mixed model to the `(n, 1)` working responses with a few EM iterations."""
    num_random = table.layout.num_random
    sqrt_num_rows = np.sqrt(len(responses))
    is_observed = precisions > 0
    design = _orthonormalize_design(table)
    predictors = design.columns * sqrt_num_rows
    coefficients = np.linalg.lstsq(predictors * is_observed, responses)[0][:, 0]
    residuals = responses - predictors @ coefficients[:, None]
    weighted_columns = np.hstack([predictors, residuals]) * np.sqrt(precisions)
    between, within = _split_between_and_within(weighted_columns, table)

    variance = float(np.mean(residuals[is_observed] ** 2)) or 1.0
    noise_variance = 1.0
    if learns_scale:
        noise_variance = variance * float(np.median(precisions[is_observed])) / 2
        num_coefficients = num_random * len(between) + design.to_effects.shape[1]
        degrees_of_freedom = np.count_nonzero(precisions) - num_coefficients
        if degrees_of_freedom > 0:
            within_variance = _compute_residual_sum_of_squares(within) / degrees_of_freedom
            noise_variance = max(within_variance, MIN_NOISE_FRACTION * noise_variance)

    initial_covariance = np.eye(num_random) * variance / num_random
    covariance, update, gram = _run_em(between, within, initial_covariance, noise_variance)
    coefficients = (coefficients + update) * sqrt_num_rows
    std = np.sqrt(np.diag(covariance))
    effects_cholesky = np.linalg.cholesky(gram[num_random:-1, num_random:-1] / len(between))
    standardization = Standardization(
        origin=design.to_random @ coefficients[:num_random],
        scale=(design.to_random * std * sqrt_num_rows).T,
        pooled_mean=pooled_mean,
        noise_unit=np.sqrt([noise_variance]),
        effects_origin=design.to_effects @ coefficients[num_random:],
        effects_basis=design.to_effects @ np.linalg.inv(effects_cholesky).T * sqrt_num_rows,
        mean_projection=design.mean_projection,
        mean_to_effects=design.mean_to_effects,
    )
    return InitialEstimate(standardization, np.linalg.cholesky(covariance).T / std)


def _split_between_and_within(columns: Array, table: ObservationTable) -> tuple[Array, Array]:
    """Rotate the `(n, c)` rows of each group into those that depend on U and those that do not.

    Returns:
        Arrays of shape `(num_groups, q, c)` and `(any, c - q)`.
    """
    between = []
    within = []
    for _, rows, is_real in table.buckets:
        leading, remaining = triangularize_groups(columns[rows] * is_real, table.layout.num_random)
        between.append(leading)
        within.append(remaining.reshape(-1, remaining.shape[2]))
    return np.concatenate(between), np.concatenate(within)


def _compute_residual_sum_of_squares(columns: Array) -> float:
    """Regress the last column on the others."""
    coefficients = np.linalg.lstsq(columns[:, :-1], columns[:, -1])[0]
    residuals = columns @ np.append(-coefficients, 1)
    return float(residuals @ residuals)


def _run_em(
    between: Array, within: Array, covariance: Array, noise_variance: float
) -> tuple[Array, Array, Array]:
    """Alternate generalized least squares with EM updates of the random effects' covariance.

    Returns:
        The covariance `(q, q)`, the coefficients `(c - 1,)` of the last column on the others, and
        the weighted Gram matrix `(c, c)` of the columns.
    """
    num_random = len(covariance)
    design = between[..., :num_random]
    noise_covariance = noise_variance * np.eye(num_random)
    for _ in range(NUM_EM_ITERATIONS):
        total_covariance = noise_covariance + matmul(design @ covariance, design.mT)
        precision = invert_positive_definite(total_covariance)[0]
        gram = np.tensordot(between, matmul(precision, between), ((0, 1), (0, 1)))
        gram[num_random:, num_random:] += within.T @ within / noise_variance
        coefficients = np.linalg.solve(gram[:-1, :-1], gram[:-1, -1])
        gain = matmul(covariance @ design.mT, precision)
        means = matmul(gain, between @ np.append(-coefficients, 1)[:, None])
        change = (matmul(means, means.mT) - matmul(gain, design) @ covariance).mean(0)
        covariance = covariance * (1 + COVARIANCE_JITTER) + (change + change.T) / 2
    return covariance, coefficients, gram
