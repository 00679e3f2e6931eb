"""log p(x) and its gradient for a Gaussian likelihood and a Gaussian mixture for v."""

from typing import NamedTuple

import numpy as np

from keras_pmd._arrays import LOG_2PI, numpy_ops
from keras_pmd.almond.arrays import Array, invert_positive_definite, matmul, triangularize_groups
from keras_pmd.almond.data.blocks import StandardizedBlock
from keras_pmd.almond.exact.chain_rule import ComponentGradients
from keras_pmd.almond.latent.distribution import ModelParameters


class SufficientStatistics(NamedTuple):
    """A block whitened to unit noise, and rotated so that only q rows of each example involve v."""

    x: Array  # (b, q, 1)
    fixed: Array  # (b, q, k)
    random: Array  # (b, q, q), or (1, q, q) if the examples share it
    within: Array  # (b, any, k + 1), the other rows of `fixed` and `x`
    within_counts: Array  # (b, q) or (b, 1), the values of each noise scale minus its q rows
    log_constant: Array  # (b,)


def compute_statistics(block: StandardizedBlock, output_dim: int) -> SufficientStatistics:
    inverse_scale = block.observed / block.size
    counts = block.observed[..., 0]
    log_constant = -(counts * (np.log(block.size[..., 0]) + LOG_2PI / 2)).sum(1)
    is_diagonal = block.x.shape[1] == output_dim and block.random.shape[2] == 1
    if is_diagonal:
        diagonal = inverse_scale * block.random
        if (diagonal == diagonal[0]).all():
            diagonal = diagonal[:1]
        return SufficientStatistics(
            x=inverse_scale * block.x,
            fixed=inverse_scale * block.fixed,
            random=diagonal * np.eye(output_dim),
            within=np.zeros((len(counts), 0, block.fixed.shape[2] + 1)),
            within_counts=counts - 1,
            log_constant=log_constant,
        )
    columns = np.concatenate([block.random, block.fixed, block.x], axis=2)
    between, within = triangularize_groups(inverse_scale * columns, output_dim)
    return SufficientStatistics(
        x=between[..., -1:],
        fixed=between[..., output_dim:-1],
        random=between[..., :output_dim],
        within=within,
        within_counts=counts.sum(1, keepdims=True) - output_dim,
        log_constant=log_constant,
    )


def compute_log_prob_and_gradients(
    parameters: ModelParameters, data: SufficientStatistics
) -> tuple[Array, ComponentGradients]:
    """Compute log p(x) of each example, `(b,)`, and its partial derivatives."""
    distribution, effects, log_noise = parameters
    noise_variance = np.exp(2 * log_noise) if log_noise.size else np.ones(1)

    # In each component, the q rows that involve v are multivariate normal.
    factors = (distribution.scales[:, :, None] * distribution.loading)[:, None]  # (K, 1, d, q)
    loadings = matmul(factors, data.random.mT)
    covariance = matmul(loadings.mT, loadings) + noise_variance * np.eye(distribution.output_dim)
    precision, log_det = invert_positive_definite(covariance)
    centers = (distribution.loc + distribution.means @ distribution.loading)[:, None, :, None]
    x = data.x - data.fixed @ effects[:, None] if effects.size else data.x
    residuals = x - matmul(data.random, centers)
    grad_mean = matmul(precision, residuals)  # (K, b, q, 1)
    log_joint = numpy_ops.log_softmax(distribution.logits)[:, None] - 0.5 * log_det
    log_joint = log_joint - 0.5 * matmul(residuals.mT, grad_mean)[..., 0, 0]
    log_prob, responsibilities = _normalize_components(log_joint)
    log_prob = log_prob + data.log_constant

    grad_centers = matmul(data.random.mT, grad_mean)
    grad_factors = matmul(matmul(loadings, grad_mean), grad_centers.mT)
    grad_factors -= matmul(matmul(loadings, precision), data.random)
    grad_factors *= responsibilities[..., None, None]
    grad_centers = grad_centers[..., 0] * responsibilities[..., None]

    # The other rows are independent noise, which depends only on the effects and the noise scale.
    grad_effects = np.zeros((len(log_prob), 0))
    grad_noise = np.zeros((len(log_prob), 0))
    if data.within.size or effects.size or log_noise.size:
        within_residuals = data.within @ np.append(-effects, 1)
        within_squares = np.vecdot(within_residuals, within_residuals) / noise_variance[0]
        log_prob -= 0.5 * (within_squares + (data.within_counts * np.log(noise_variance)).sum(1))
        expected_grad_mean = np.einsum("kb,kbq->bq", responsibilities, grad_mean[..., 0])[:, None]
        grad_within = within_residuals[:, None] @ data.within[..., :-1] / noise_variance[0]
        grad_effects = (expected_grad_mean @ data.fixed + grad_within)[:, 0]
    if log_noise.size:
        grad_variance = grad_mean[..., 0] ** 2 - precision.diagonal(axis1=2, axis2=3)
        grad_noise = np.einsum("kb,kbq->bq", responsibilities, grad_variance) * noise_variance
        if log_noise.size == 1:
            grad_noise = (grad_noise.sum(1) + within_squares - data.within_counts.sum(1))[:, None]
        else:
            grad_noise = grad_noise - data.within_counts
    return log_prob, ComponentGradients(
        responsibilities, grad_centers, grad_factors, grad_effects, grad_noise
    )


def _normalize_components(log_joint: Array) -> tuple[Array, Array]:
    """Return the log-sum-exp `(b,)` and the softmax `(K, b)` over the components."""
    if len(log_joint) == 1:
        return log_joint[0], np.ones_like(log_joint)
    maximum = log_joint.max(0)
    weights = np.exp(log_joint - maximum)
    total = weights.sum(0)
    return maximum + np.log(total), weights / total
