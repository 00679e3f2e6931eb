"""Likelihoods for heavy-tailed or skewed real values: Student's t and the log-normal."""

import math

import keras
import numpy as np
from keras import ops
from numpy.typing import ArrayLike

from keras_pmd._arrays import LOG_2PI, Config, Nest, Tensor, get_namespace, to_numpy
from keras_pmd._checks import check_number
from keras_pmd._saving.serialization import register
from keras_pmd.distributions.likelihoods.scaled import ScaleFamily

_MIN_POSITIVE_VALUE = 1e-37  # keeps log x finite for x ≤ 0 until validation reports that value
_MAX_DEGREES_OF_FREEDOM = 1e9  # above this, the difference of log-gamma terms is inaccurate


# The registered name "StudentT" belongs to the kernel.
@keras.saving.register_keras_serializable("keras_pmd", name="StudentTLikelihood")
class StudentT(ScaleFamily):
    """x = output + scale · t, where t has Student's t distribution, which is robust to outliers.

    The decoder's output has the shape of `x`.

    Args:
        degrees_of_freedom: A positive number. Smaller values give heavier tails.
        scale: The scale parameter, specified as in `Gaussian`.
        shared: Whether all features share one learned scale, as in `Gaussian`.

    Example:
        >>> vae = pmd.PMDVAE(encoder, decoder, pmd.likelihoods.StudentT(3))
    """

    def __init__(
        self,
        degrees_of_freedom: float = 4.0,
        scale: ArrayLike = "learned",
        shared: bool | str | None = None,
        **kwargs: object,
    ) -> None:
        super().__init__(scale, shared, **kwargs)
        self.degrees_of_freedom = check_number(
            "degrees_of_freedom", degrees_of_freedom, high=_MAX_DEGREES_OF_FREEDOM, exclude_low=True
        )

    def log_density(self, x: Tensor, output: Nest) -> Tensor:
        df = self.degrees_of_freedom
        scale = self._compute_scale(output)
        constant = math.lgamma((df + 1) / 2) - math.lgamma(df / 2) - math.log(df * math.pi) / 2
        squared_residuals = ops.square((x - self.get_location(output)) / scale)
        return constant - ops.log(scale) - (df + 1) / 2 * ops.log1p(squared_residuals / df)

    def draw(self, output: Nest, rng: np.random.Generator) -> np.ndarray:
        location = to_numpy(self.get_location(output))
        scale = to_numpy(self._compute_scale(output))
        return location + scale * rng.standard_t(self.degrees_of_freedom, location.shape)

    def get_config(self) -> Config:
        return {**super().get_config(), "degrees_of_freedom": self.degrees_of_freedom}


@register
class LogNormal(ScaleFamily):
    """log x ~ N(output, scale²), for positive values such as prices and durations.

    The decoder returns the mean of log x, with the shape of `x`. `decode` and `predict` return the
    mean of x.

    Args:
        scale: The standard deviation of log x, specified as in `Gaussian`.
        shared: Whether all features share one learned scale, as in `Gaussian`.

    Example:
        >>> vae = pmd.PMDVAE(encoder, decoder, pmd.likelihoods.LogNormal())
    """

    support = "above 0"
    remedy = "Mark zeros as missing, or choose another likelihood."

    def transform_values(self, x: Tensor) -> Tensor:
        xp = get_namespace(x)
        return xp.log(xp.maximum(x, _MIN_POSITIVE_VALUE))

    def log_density(self, x: Tensor, output: Nest) -> Tensor:
        log_x = self.transform_values(x)
        scale = self._compute_scale(output)
        squared_residuals = ops.square((log_x - self.get_location(output)) / scale)
        return -0.5 * (squared_residuals + LOG_2PI) - ops.log(scale) - log_x

    def compute_mean(self, output: Nest) -> Tensor:
        return ops.exp(self.get_location(output) + 0.5 * ops.square(self._compute_scale(output)))

    def find_invalid_values(self, x: Tensor) -> Tensor:
        return x <= 0

    def draw(self, output: Nest, rng: np.random.Generator) -> np.ndarray:
        location = to_numpy(self.get_location(output))
        scale = to_numpy(self._compute_scale(output))
        return rng.lognormal(location, scale, location.shape)
