"""Particles for a linear discriminant, where q ∝ p0 · exp(η·θ) factorizes over the weights."""

from collections.abc import Sequence

import numpy as np

from keras_pmd._arrays import numpy_ops, to_numpy
from keras_pmd.distributions.priors import Prior
from keras_pmd.inference.mcmc import ChainState, draw_noise, run_mala
from keras_pmd.inference.mirror import compute_ess
from keras_pmd.inference.resampling import resample_systematic

# The step of the central difference, relative to the prior's scale.
_FINITE_DIFFERENCE_STEP = 1e-3
# The particles are resampled when a weight's effective sample size falls below this fraction.
_MIN_ESS_FRACTION = 0.5
_NUM_MALA_STEPS = 3
# Prevents division by zero when the prior's gradient is the same at every particle.
_GRADIENT_VARIANCE_EPSILON = 1e-12


def sample_prior(prior: Prior, shape: tuple[int, int], rng: np.random.Generator) -> np.ndarray:
    """Return a float64 array of independent samples from a one-dimensional `prior`."""
    return to_numpy(prior.sample(shape[0] * shape[1], rng)).astype(float).reshape(shape)


def compute_log_prior_and_gradient(
    prior: Prior, values: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Evaluate a one-dimensional log prior and its derivative at each element of `values`.

    The derivative is a central difference. Its error does not bias MALA, whose acceptance step
    uses only the exact density.
    """
    _, prior_scale = prior.get_moments()
    step = _FINITE_DIFFERENCE_STEP * float(prior_scale[0])
    points = np.add.outer([0, step, -step], values)
    log_prior, log_prior_above, log_prior_below = to_numpy(prior.log_prob(points[..., None]))
    with np.errstate(invalid="ignore"):
        gradient = (log_prior_above - log_prior_below) / (2 * step)
    return log_prior, np.where(np.isfinite(gradient), gradient, 0)


class TiltedParticles:
    """An independent particle filter for each weight j, with the target p0(θ) · exp(η_j θ).

    Attributes:
        particles: `(weights, num_particles)`; each row is one filter.
        tilt: The natural parameters η, `(weights,)`.
        rng: Random generator for resampling and MALA.
    """

    def __init__(
        self, prior: Prior, num_weights: int, num_particles: int, rng: np.random.Generator
    ) -> None:
        self.rng = rng
        self.num_particles = num_particles
        self.tilt = np.zeros(num_weights)
        self.particles = sample_prior(prior, (num_weights, num_particles), rng)
        self._prior = prior
        _, self._prior_gradients = compute_log_prior_and_gradient(prior, self.particles)
        self._log_weights = np.zeros((num_weights, num_particles))
        self._relative_step_sizes = np.ones(num_weights)

    def estimate_moments(self) -> tuple[np.ndarray, np.ndarray]:
        """Return each weight's mean and variance, `(weights,)`, with ∇log q as a control variate.

        E[∇log q] = 0 and Cov(θ, ∇log q) = −1, so the component of θ that is linear in ∇log q has no
        sampling error. Under a Gaussian prior the estimates are exact.
        """
        weights = numpy_ops.softmax(self._log_weights)
        mean = np.vecdot(weights, self.particles)
        mean_gradient = np.vecdot(weights, self._prior_gradients)
        centered = self.particles - mean[:, None]
        centered_gradients = self._prior_gradients - mean_gradient[:, None]

        covariance = np.vecdot(weights * centered, centered_gradients)
        gradient_variance = np.vecdot(weights * centered_gradients, centered_gradients)
        coefficient = np.maximum(-covariance / (gradient_variance + _GRADIENT_VARIANCE_EPSILON), 0)
        residuals = centered + coefficient[:, None] * centered_gradients
        variance = coefficient + np.vecdot(weights * residuals, residuals)
        return mean + coefficient * (mean_gradient + self.tilt), variance

    def update_tilt(self, tilt: np.ndarray) -> None:
        """Reweight the particles for the natural parameters `tilt`, `(weights,)`."""
        self._log_weights += (tilt - self.tilt)[:, None] * self.particles
        self.tilt = tilt

    def has_low_ess(self) -> bool:
        """Return whether any filter's effective sample size calls for resampling."""
        return compute_ess(self._log_weights).min() < _MIN_ESS_FRACTION * self.num_particles

    def resample_and_move(self, variance: np.ndarray) -> None:
        """Resample to equal weights, then run MALA preconditioned by `variance`, `(weights,)`."""
        tilt = self.tilt[:, None]
        indices = resample_systematic(
            numpy_ops.softmax(self._log_weights), self.num_particles, self.rng.random(tilt.shape)
        )
        position = np.take_along_axis(self.particles, indices, axis=1)[..., None]

        def compute_log_density(position: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            values = position[..., 0]
            log_prior, prior_gradient = compute_log_prior_and_gradient(self._prior, values)
            return log_prior + tilt * values, (prior_gradient + tilt)[..., None]

        log_density, gradient = compute_log_density(position)
        chains = ChainState(position, log_density, gradient)
        step_sizes = self._relative_step_sizes * variance
        noise = draw_noise(self.rng, position, _NUM_MALA_STEPS)
        result = run_mala(chains, compute_log_density, step_sizes[:, None, None], noise)

        self.particles = result.chains.position[..., 0]
        self._prior_gradients = result.chains.gradient[..., 0] - tilt
        self._relative_step_sizes = result.step_size.ravel() / variance
        self._log_weights = np.zeros_like(self._log_weights)


def stack_particles(filters: Sequence[TiltedParticles], rng: np.random.Generator) -> np.ndarray:
    """Return joint samples, `(problems, num_particles, weights)`, from equally weighted filters.

    Each weight's particles are shuffled, since resampling correlates their order across weights.
    """
    return np.array([rng.permuted(tilted.particles, axis=1).T for tilted in filters])
