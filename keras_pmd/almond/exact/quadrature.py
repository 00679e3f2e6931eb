"""log p(x) and its gradient by adaptive quadrature, centered and scaled at each example's mode.

Each mixture component is integrated separately, over the standard normal e for which
z = mean + scale · e. Arrays have the axes `(K, b, coordinates, m)`.
"""

from typing import NamedTuple

import numpy as np

from keras_pmd._arrays import LOG_2PI, numpy_ops
from keras_pmd.almond.arrays import Array, matmul
from keras_pmd.almond.data.blocks import StandardizedBlock
from keras_pmd.almond.exact.chain_rule import ComponentGradients
from keras_pmd.almond.exact.rules import QuadratureRule
from keras_pmd.almond.latent import sinh_arcsinh
from keras_pmd.almond.latent.distribution import LatentDistribution, ModelParameters
from keras_pmd.almond.latent.families import DensityTerms, ExactFamily

MAX_NEWTON_STEPS = 60
MODE_TOLERANCE = 1e-2  # in squared standard deviations; a rule needs only approximate centering
MAX_INVERSION_SHIFT = 3  # in standard deviations beyond |t|; limits the initial point's correction
CHOLESKY_JITTER = 1e-14  # relative to the diagonal


class IntegrandValues(NamedTuple):
    """The integrand at some points, and the intermediate values that its derivatives reuse."""

    t: Array  # z @ loading, divided by the loading norms if there is a sinh-arcsinh transform
    transform: sinh_arcsinh.SinhArcsinhDerivatives | None
    v: Array
    eta: Array
    terms: DensityTerms
    log_joint: Array  # (K, b, m), without the terms of `compute_log_constant`


class LaplaceApproximation(NamedTuple):
    """A Gaussian at the mode of each component's posterior: e = mode + covariance_root @ ε."""

    mode: Array  # (K, b, d, 1)
    covariance_root: Array  # (K, b, d, d), triangular
    log_det_root: Array  # (K, b)


class _NewtonState(NamedTuple):
    position: Array  # (K, b, d, 1)
    log_joint: Array  # (K, b, 1, 1)
    step: Array  # (K, b, d, 1)
    covariance_root: Array  # (K, b, d, d)
    squared_decrement: Array  # (K, b, 1, 1)


class Integrand:
    """p(x, e) for the examples of a block."""

    def __init__(
        self, parameters: ModelParameters, block: StandardizedBlock, family: ExactFamily
    ) -> None:
        distribution, effects, log_noise = parameters
        self.distribution = distribution
        self.block = block
        self.family = family
        self.learns_noise = bool(log_noise.size)
        self.log_noise = log_noise[:, None] if self.learns_noise else np.zeros((1, 1))
        self.norms = distribution.compute_loading_norms()[:, None]
        self._skew = distribution.skew[:, None]
        self._tails = distribution.tails[:, None]
        self._fixed_term = block.fixed @ effects[:, None] if effects.size else 0.0
        self._offset = block.offset + self._fixed_term
        factors = distribution.scales[:, :, None] * distribution.loading
        self._factors = factors[:, None].mT  # (K, 1, q, d)
        self._centers = (distribution.means @ distribution.loading)[:, None, :, None]
        self._has_missing = not block.observed.all()

    def evaluate_points(self, e: Array) -> IntegrandValues:
        """Evaluate the integrand at the points `e`, `(K, b, d, m)`."""
        block = self.block
        t = self._centers + matmul(self._factors, e)
        v = t
        transform = None
        if self.distribution.is_sinh_arcsinh:
            t = t / self.norms
            transform = sinh_arcsinh.differentiate_transform(t, self._skew, self._tails)
            v = self.norms * transform.value
        v = v + self.distribution.loc[:, None]
        eta = self._offset + block.apply_design(v)
        terms = self.family.compute_terms(block.x, block.size, self.log_noise, eta)
        if self._has_missing:
            terms = DensityTerms(*(np.where(block.observed > 0, term, 0) for term in terms))
        log_joint = _sum_coordinates(terms.value) - 0.5 * _sum_coordinates(e * e)
        # `fmax` replaces NaN from an overflow with −∞.
        return IntegrandValues(t, transform, v, eta, terms, np.fmax(log_joint, -np.inf))

    def compute_log_constant(self) -> Array:
        """Compute the terms of log p(x, e) that are constant in e, `(K, b)`."""
        block = self.block
        constants = self.family.compute_constant(block.x, block.size, self.log_noise)
        log_weights = numpy_ops.log_softmax(self.distribution.logits)
        prior_constant = log_weights - self.distribution.latent_dim * LOG_2PI / 2
        return prior_constant[:, None] + (constants * block.observed).sum((1, 2))

    def find_modes(self) -> LaplaceApproximation:
        """Maximize over e by Newton's method with backtracking."""
        state = self._compute_newton_state(self._estimate_modes())
        step_size = np.ones(1)
        for _ in range(MAX_NEWTON_STEPS):
            if not (state.squared_decrement * step_size > MODE_TOLERANCE).any():
                break
            trial = self._compute_newton_state(state.position + step_size * state.step)
            is_accepted = trial.log_joint >= state.log_joint
            state = _NewtonState(
                *(np.where(is_accepted, new, old) for new, old in zip(trial, state, strict=True))
            )
            step_size = np.where(is_accepted, np.minimum(2 * step_size, 1), step_size / 3)
        # A last step needs no evaluation if it is shorter than one standard deviation.
        mode = state.position + step_size * state.step * (state.squared_decrement < 1)
        log_det_root = np.log(state.covariance_root.diagonal(axis1=2, axis2=3)).sum(2)
        return LaplaceApproximation(mode, state.covariance_root, log_det_root)

    def _estimate_modes(self) -> Array:
        """Return the modes under Gaussian working responses, `(K, b, d, 1)`."""
        block = self.block
        jacobian = block.apply_design(self._factors)
        prior_mean = block.apply_design(self._centers + self.distribution.loc[:, None])
        weighted_jacobian = (block.precision * jacobian).mT
        root = _compute_covariance_root(matmul(weighted_jacobian, jacobian))

        def solve_least_squares(residuals: Array) -> Array:
            return matmul(root, matmul(root.mT, matmul(weighted_jacobian, residuals)))

        e = solve_least_squares(block.working_response - self._fixed_term - prior_mean)
        if not self.distribution.is_sinh_arcsinh:
            return e
        t = matmul(self._factors, e) / self.norms
        shift = sinh_arcsinh.invert_transform(t, self._skew, self._tails) - t
        limit = np.abs(t) + MAX_INVERSION_SHIFT
        shift = self.norms * np.clip(shift, -limit, limit)
        return e + solve_least_squares(block.apply_design(shift))

    def _compute_newton_state(self, e: Array) -> _NewtonState:
        values = self.evaluate_points(e)
        transform_slope = 1 if values.transform is None else values.transform.grad_input
        jacobian = self.block.apply_design(self._factors * transform_slope)  # ∂η/∂e, (K, b, r, d)
        curvature = matmul((values.terms.curvature * jacobian).mT, jacobian)
        if values.transform is not None:
            # Gauss-Newton steps oscillate if they ignore the curvature that the transform adds.
            second_derivative = sinh_arcsinh.compute_second_derivative(
                values.t, values.transform, self._skew, self._tails
            )
            grad_v = self.block.apply_design_transpose(
                values.terms.gradient, self.distribution.output_dim
            )
            extra_curvature = np.fmax(-grad_v * second_derivative / self.norms, 0)
            curvature = curvature + matmul((extra_curvature * self._factors).mT, self._factors)
        root = _compute_covariance_root(curvature)
        whitened_gradient = matmul(root.mT, matmul(jacobian.mT, values.terms.gradient) - e)
        return _NewtonState(
            position=e,
            log_joint=values.log_joint[..., None],
            step=matmul(root, whitened_gradient),
            covariance_root=root,
            squared_decrement=matmul(whitened_gradient.mT, whitened_gradient),
        )


class QuadraturePosterior(NamedTuple):
    """Each example's posterior as weighted quadrature points."""

    log_prob: Array  # (b,)
    weights: Array  # (K, b, m), which sum to 1 for each example
    e: Array  # (K, b, d, m)
    values: IntegrandValues

    def compute_codes(self, distribution: LatentDistribution) -> Array:
        """Return the points as values of Z, `(K, b, m, d)`."""
        return distribution.means[:, None, None] + distribution.scales[:, None, None] * self.e.mT


def integrate_posterior(integrand: Integrand, rule: QuadratureRule) -> QuadraturePosterior:
    laplace = integrand.find_modes()
    if len(rule.points) == 1:
        # NumPy is faster on this layout, in which the examples are contiguous.
        e = np.moveaxis(np.moveaxis(laplace.covariance_root, 1, 3) * rule.points[..., None], 3, 1)
    else:
        e = laplace.covariance_root @ rule.points
    e += laplace.mode
    values = integrand.evaluate_points(e)
    log_weights = values.log_joint + rule.log_weights
    log_weights += (laplace.log_det_root + integrand.compute_log_constant())[..., None]
    maximum = log_weights.max((0, 2))
    weights = np.exp(log_weights - maximum[:, None])
    total = weights.sum((0, 2))
    return QuadraturePosterior(maximum + np.log(total), weights / total[:, None], e, values)


def compute_log_prob_and_gradients(
    integrand: Integrand, rule: QuadratureRule
) -> tuple[Array, ComponentGradients]:
    """Compute log p(x), `(b,)`, and its derivatives by ∇ log p(x) = E[∇ log p(x, e) | x]."""
    log_prob, point_weights, e, values = integrate_posterior(integrand, rule)
    block = integrand.block
    weights = point_weights[:, :, None]
    grad_eta = np.where(weights > 0, values.terms.gradient, 0) * weights
    grad_v = block.apply_design_transpose(grad_eta, integrand.distribution.output_dim)
    grad_t = grad_v
    grad_sinh_arcsinh = None
    if values.transform is not None:
        grad_t = grad_v * values.transform.grad_input
        norms = integrand.norms[:, 0]
        grad_norms = _dot_points(grad_v, values.transform.value) - _dot_points(grad_t, values.t)
        grad_skew = norms * _dot_points(grad_v, values.transform.grad_skew)
        grad_tails = norms * _dot_points(grad_v, values.transform.grad_tails)
        grad_sinh_arcsinh = np.stack([grad_v.sum(3), grad_norms, grad_skew, grad_tails]).sum(1)
    grad_effects = np.zeros((len(log_prob), 0))
    if block.fixed.size:
        grad_effects = np.einsum("br,brk->bk", grad_eta.sum((0, 3)), block.fixed)
    grad_factors = np.einsum("kbdm,kbqm->kbdq", e, grad_t) if e.shape[2] == 1 else e @ grad_t.mT
    return log_prob, ComponentGradients(
        responsibilities=point_weights.sum(2),
        centers=grad_t.sum(3),
        factors=grad_factors,
        effects=grad_effects,
        log_noise=_integrate_noise_gradient(integrand, values.eta, weights),
        sinh_arcsinh=grad_sinh_arcsinh,
    )


def _integrate_noise_gradient(integrand: Integrand, eta: Array, weights: Array) -> Array:
    """Return the posterior mean of the gradient for `log_noise`, `(b, number of parameters)`."""
    block = integrand.block
    if not integrand.learns_noise:
        return np.zeros((len(block.indices), 0))
    gradient = integrand.family.compute_noise_gradient(
        block.x, block.size, integrand.log_noise, eta
    )
    gradient = _dot_points(gradient, weights).sum(0) * block.observed[..., 0]
    return gradient.sum(1, keepdims=True) if len(integrand.log_noise) == 1 else gradient


def _dot_points(left: Array, right: Array) -> Array:
    return np.einsum("...m,...m->...", left, right)


def _sum_coordinates(values: Array) -> Array:
    return values[..., 0, :] if values.shape[-2] == 1 else values.sum(-2)


def _compute_covariance_root(curvature: Array) -> Array:
    """Return a triangular R for which R @ R.T = (I + curvature)⁻¹."""
    if curvature.shape[-1] == 1:
        return 1 / np.sqrt(1 + curvature)
    curvature = np.nan_to_num(curvature, posinf=0, neginf=0)
    identity = np.eye(curvature.shape[-1])
    precision = identity + curvature * (1 + CHOLESKY_JITTER * identity)
    return np.linalg.inv(np.linalg.cholesky(precision)).mT
