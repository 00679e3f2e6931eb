"""A change of variables that removes funnels and curved ridges from a posterior.

A few conditioning coordinates determine the location and the scale of the others, as the standard
deviation of a hierarchical model does for its group effects. Unlike a mixture, this dependence
extrapolates into the tails. `proposal/reparameterization_fit.py` estimates it from particles.
"""

from typing import NamedTuple

import numpy as np

from keras_pmd._arrays import Config

# The basis and the clipping range define what the saved coefficients of a `Posterior` mean.
_KNOTS = np.array([-0.7, 0.0, 0.7])
_SOFTPLUS_SHARPNESS = 4
_MAX_LOG_SCALE_DEVIATION = 8.0  # at smaller scales, rounding error would exceed the residuals
_DIFFERENCE_STEP = 1e-5  # in standard deviations of the conditioning coordinate


def compute_basis(t: np.ndarray) -> np.ndarray:
    """Evaluate 1, t, t² and a softplus at each of three knots: `(m,)` to `(m, 6)`."""
    softplus = np.logaddexp(0, _SOFTPLUS_SHARPNESS * (t[:, None] - _KNOTS))
    return np.column_stack([np.ones_like(t), t, t**2, softplus])


class ConditionalAffine(NamedTuple):
    """An affine coupling transform: x[dependent] = (loc(t) + scale(t) · z[dependent]) @ axes.

    Here t is the standardized conditioning coordinate, which the transform leaves unchanged.

    Attributes:
        conditioning_index: The index of the conditioning coordinate.
        dependent_indices: The indices of the r transformed coordinates.
        center: The mean of the conditioning coordinate.
        signed_std: Its standard deviation, signed so that scale(t) tends to increase with t.
        loc_coefficients: The coefficients of loc(t) in `compute_basis`, `(6, r)`.
        log_scale_coefficients: The coefficients of log scale(t), `(6, r)`.
        axes: The final linear map, `(r, r)`.
    """

    conditioning_index: int
    dependent_indices: np.ndarray
    center: float
    signed_std: float
    loc_coefficients: np.ndarray
    log_scale_coefficients: np.ndarray
    axes: np.ndarray

    def forward(self, z: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Map z to x, both `(m, d)`, and return log |dx/dz|, `(m,)`."""
        loc, log_scale = self._compute_loc_and_log_scale(z)
        dependent = self.dependent_indices
        x = z.copy()
        x[:, dependent] = (loc + np.exp(log_scale) * z[:, dependent]) @ self.axes
        return x, self._compute_log_jacobian(log_scale)

    def inverse(self, x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Map x to z, both `(m, d)`, and return log |dx/dz|, `(m,)`."""
        loc, log_scale = self._compute_loc_and_log_scale(x)
        rotated = x[:, self.dependent_indices] @ np.linalg.inv(self.axes)
        z = x.copy()
        z[:, self.dependent_indices] = (rotated - loc) * np.exp(-log_scale)
        return z, self._compute_log_jacobian(log_scale)

    def pull_back_gradient(self, z: np.ndarray, x_gradient: np.ndarray) -> np.ndarray:
        """Convert ∇ log p(x) to ∇ log p(z), which includes the Jacobian term. All are `(m, d)`."""
        loc, log_scale = self._compute_loc_and_log_scale(z)
        shifted_loc, shifted_log_scale = self._compute_loc_and_log_scale(z, _DIFFERENCE_STEP)
        dependent = self.dependent_indices
        rotated_gradient = x_gradient[:, dependent] @ self.axes.T
        gradient = x_gradient.copy()
        gradient[:, dependent] = rotated_gradient * np.exp(log_scale)
        loc_change = rotated_gradient * (shifted_loc - loc)
        log_scale_gradient = 1 + gradient[:, dependent] * z[:, dependent]
        scale_change = log_scale_gradient * (shifted_log_scale - log_scale)
        step = _DIFFERENCE_STEP * self.signed_std
        gradient[:, self.conditioning_index] += (loc_change + scale_change).sum(1) / step
        return gradient

    def _compute_loc_and_log_scale(
        self, points: np.ndarray, t_offset: float = 0.0
    ) -> tuple[np.ndarray, np.ndarray]:
        t = (points[:, self.conditioning_index] - self.center) / self.signed_std
        basis = compute_basis(t + t_offset)
        central_log_scale = compute_basis(np.zeros(1)) @ self.log_scale_coefficients
        log_scale = np.clip(
            basis @ self.log_scale_coefficients,
            central_log_scale - _MAX_LOG_SCALE_DEVIATION,
            central_log_scale + _MAX_LOG_SCALE_DEVIATION,
        )
        return basis @ self.loc_coefficients, log_scale

    def _compute_log_jacobian(self, log_scale: np.ndarray) -> np.ndarray:
        return log_scale.sum(1) + np.linalg.slogdet(self.axes)[1]

    def to_config(self) -> Config:
        return {
            "conditioning_index": int(self.conditioning_index),
            "dependent_indices": self.dependent_indices,
            "center": float(self.center),
            "signed_std": float(self.signed_std),
            "loc": self.loc_coefficients,
            "log_scale": self.log_scale_coefficients,
            "axes": self.axes,
        }

    @classmethod
    def from_config(cls, config: Config) -> ConditionalAffine:
        return cls(
            conditioning_index=config["conditioning_index"],
            dependent_indices=config["dependent_indices"],
            center=config["center"],
            signed_std=config["signed_std"],
            loc_coefficients=config["loc"],
            log_scale_coefficients=config["log_scale"],
            axes=config["axes"],
        )


class Reparameterization(NamedTuple):
    """A composition of `ConditionalAffine` transforms, which is the identity if there are none.

    It maps the sampler's coordinates z to the prior's unconstrained coordinates x.
    """

    transforms: tuple[ConditionalAffine, ...] = ()

    @property
    def is_identity(self) -> bool:
        return not self.transforms

    def forward(self, points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Map z to x, both `(m, d)`, and return log |dx/dz|, `(m,)`."""
        total = np.zeros(len(points))
        for transform in self.transforms:
            points, log_jacobian = transform.forward(points)
            total += log_jacobian
        return points, total

    def inverse(self, points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Map x to z, both `(m, d)`, and return log |dx/dz|, `(m,)`."""
        total = np.zeros(len(points))
        for transform in reversed(self.transforms):
            points, log_jacobian = transform.inverse(points)
            total += log_jacobian
        return points, total

    def pull_back_gradient(self, z: np.ndarray, x_gradient: np.ndarray) -> np.ndarray:
        """Convert ∇ log p(x) to ∇ log p(z), which includes the Jacobian term. All are `(m, d)`."""
        if self.is_identity:
            return x_gradient
        first = self.transforms[0]
        remaining = Reparameterization(self.transforms[1:])
        output_gradient = remaining.pull_back_gradient(first.forward(z)[0], x_gradient)
        return first.pull_back_gradient(z, output_gradient)
