"""The unnormalized posterior density on unconstrained points."""

from dataclasses import dataclass, replace

import numpy as np

from keras_pmd.posterior.log_density import BatchedLogDensity
from keras_pmd.posterior.priors.joint import JointPrior
from keras_pmd.posterior.priors.reparameterization import Reparameterization

# Within both limits, compiling the gradient takes longer than sampling without it.
MAX_SMALL_DIM = 16
_MAX_SMALL_DIM_TIMES_ROWS = 20_000

_CANCELLATION_ULPS = 16  # bounds the rounding error of a log-likelihood, relative to its magnitude
_MIN_SQUARED_STEP = 1e-4  # finite differences span at least 0.01 standard deviations
_SQUARED_STEP_IN_ULPS = 30  # keeps the differences above the rounding error of the log density


@dataclass(frozen=True)
class PosteriorTarget:
    """The sum of the log prior and the log-likelihood, as a function of `(m, dim)` points."""

    prior: JointPrior
    likelihood: BatchedLogDensity
    use_gradients: bool

    @property
    def dim(self) -> int:
        return self.prior.dim

    def replace_reparameterization(self, reparameterization: Reparameterization) -> PosteriorTarget:
        """Return the same posterior, on the input coordinates of `reparameterization`."""
        return replace(self, prior=self.prior.replace_reparameterization(reparameterization))

    def has_gradient(self, *, even_if_small: bool = False) -> bool:
        """Return whether the gradient is available and worth its compilation time."""
        is_small = (
            self.dim <= MAX_SMALL_DIM
            and self.dim * self.likelihood.row_count <= _MAX_SMALL_DIM_TIMES_ROWS
        )
        if not self.use_gradients or (is_small and not even_if_small):
            return False
        return self.likelihood.gradient_fn is not None

    def log_prob(self, points: np.ndarray) -> np.ndarray:
        """Compute the log density, `(m,)`, with −inf for the NaN that overflow causes."""
        return np.fmax(self.compute_raw_log_prob(points), -np.inf)

    @np.errstate(all="ignore")
    def compute_raw_log_prob(self, points: np.ndarray) -> np.ndarray:
        """Compute the log density, `(m,)`, with NaN where the log-likelihood is NaN or +inf."""
        values, log_prob = self.prior.compute_values_and_log_prob(points)
        is_in_support = np.isfinite(log_prob)
        if is_in_support.any():
            log_likelihood = self.likelihood(values[is_in_support])
            # Where the log-likelihood cancels the log prior, only rounding error remains.
            # Subtracting a bound on that error prevents spurious modes in the far tails.
            cancellation = np.maximum(np.minimum(log_likelihood, -log_prob[is_in_support]), 0)
            rounding_bound = _CANCELLATION_ULPS * self.likelihood.epsilon * cancellation
            log_prob[is_in_support] += log_likelihood - rounding_bound
        return np.where(log_prob < np.inf, log_prob, np.nan)

    def compute_gradient(self, points: np.ndarray) -> np.ndarray:
        """Compute the gradient of the log density, `(m, dim)`. Requires `has_gradient`."""
        assert self.likelihood.gradient_fn is not None
        return self.prior.compute_gradient(points, self.likelihood.gradient_fn)

    @np.errstate(all="ignore")
    def estimate_gradient(self, points: np.ndarray, factor: np.ndarray) -> np.ndarray:
        """Estimate the gradient by forward differences along the columns of a covariance factor."""
        log_prob = self.log_prob(points)
        rounding = _SQUARED_STEP_IN_ULPS * self.likelihood.epsilon * np.abs(np.median(log_prob))
        step = np.sqrt(_MIN_SQUARED_STEP + rounding)
        changes = np.array([self.log_prob(points + step * axis) - log_prob for axis in factor.T])
        return changes.T @ np.linalg.inv(step * factor)
