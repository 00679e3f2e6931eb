"""The Gaussian likelihood."""

import numpy as np
from keras import ops

from keras_pmd._arrays import LOG_2PI, Nest, Tensor, flatten_rows, to_numpy
from keras_pmd._saving.serialization import register
from keras_pmd.distributions.likelihoods.base import sum_observed, zero_missing_values
from keras_pmd.distributions.likelihoods.scaled import ScaleFamily


@register
class Gaussian(ScaleFamily):
    """x ~ N(output, scale²).

    In training, a scale that is not fixed is bounded below by its column's quantization error:
    the smallest difference between two values of the column (at most 1), divided by √12.

    Args:
        scale: The standard deviation: a number, an array that broadcasts to a row, `"learned"`,
            or `"decoder"` for a decoder that returns `[mean, scale]`.
        shared: Whether all features share one learned scale. The default is true for rows of more
            than 256 values, such as images, where constant pixels would dominate the loss.
            `PMDVAE.dense` replaces the default by `"auto"`, under which its first `fit` chooses
            the units and the sharing from the data, and the bound has no limit of 1.

    Example:
        >>> vae = pmd.PMDVAE(encoder, decoder, pmd.likelihoods.Gaussian(scale=0.5))
        >>> float(vae.likelihood.scale)
        0.5
    """

    has_residuals = True

    def is_linear(self, missing: bool) -> bool:
        return self.source != "decoder"

    def _compute_density_terms(self, x: Tensor, output: Nest) -> tuple[Tensor, Tensor]:
        """Compute the elementwise standardized residuals and log normalizing constants."""
        scale = self._compute_scale(output)
        residuals = (x - self.compute_mean(output)) * (1 / scale)
        log_normalizer = -ops.log(scale) - 0.5 * LOG_2PI
        return residuals, log_normalizer

    def log_density(self, x: Tensor, output: Nest) -> Tensor:
        residuals, log_normalizer = self._compute_density_terms(x, output)
        return log_normalizer - 0.5 * ops.square(residuals)

    def compute_residuals(self, x: Tensor, output: Nest, missing: bool) -> tuple[Tensor, Tensor]:
        """Decompose the log-likelihood as offset − ½ Σ residuals².

        Args:
            x: The data, `(b, ...)`, with `k` values in a row.
            output: The decoder's output, `(b, m, ...)`.
            missing: Whether NaN in `x` marks a missing value, whose residual is 0.

        Returns:
            The standardized residuals, `(b, m, k)`, and the offset, which broadcasts to `(b, m)`.
        """
        x, is_observed = zero_missing_values(ops.expand_dims(x, 1), missing)
        residuals, log_normalizer = self._compute_density_terms(x, output)
        if is_observed is not None:
            residuals = ops.where(is_observed, residuals, 0)
        offset = sum_observed(log_normalizer + ops.zeros_like(x), is_observed)
        return flatten_rows(residuals, leading=2), offset

    def compute_row_log_prob(self, x: Tensor, output: Nest, missing: bool) -> Tensor:
        residuals, offset = self.compute_residuals(x, output, missing)
        return offset - 0.5 * ops.sum(ops.square(residuals), axis=-1)

    def compute_natural_parameter(self, output: Nest) -> Tensor:
        return output / ops.square(self._compute_scale(output))

    def draw(self, output: Nest, rng: np.random.Generator) -> np.ndarray:
        mean = to_numpy(self.compute_mean(output))
        scale = to_numpy(self._compute_scale(output))
        return rng.normal(mean, scale, mean.shape)
