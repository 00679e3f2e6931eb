"""Zero-inflated likelihoods: mixtures of a count distribution and a point mass at 0."""

import numpy as np
from keras import ops
from numpy.typing import ArrayLike

from keras_pmd._arrays import Config, Shape, Tensor, get_row_shape, to_numpy
from keras_pmd._saving.serialization import register
from keras_pmd.distributions.likelihoods.counts import NegativeBinomial, Poisson, RateFamily
from keras_pmd.distributions.likelihoods.scaled import LOG_SCALE_GAIN, check_broadcast

_INITIAL_INFLATION_LOGIT = -1.5  # a probability of 0.18; saved weights are relative to this value
_MIN_INFLATION_ODDS = 1e-300  # keeps the logit finite for inflation=0


class ZeroInflated(RateFamily):
    """A mixin that sets x to 0 with probability `inflation`.

    Otherwise, x follows the count family that is next in the method resolution order.
    """

    linear = False
    fixed_inflation: np.ndarray | None

    def build(self, input_shape: Shape) -> None:
        super().build(input_shape)
        row_shape = get_row_shape(input_shape)
        if self.fixed_inflation is None:
            self.logit = self.add_weight(row_shape, "zeros", name="logit", autocast=False)
        else:
            check_broadcast("inflation", self.fixed_inflation, row_shape)

    @property
    def inflation(self) -> np.ndarray:
        """The fixed or learned probability of a structural zero."""
        return to_numpy(ops.sigmoid(self._compute_inflation_logit()))

    def _compute_inflation_logit(self) -> Tensor:
        if self.fixed_inflation is None:
            return _INITIAL_INFLATION_LOGIT + LOG_SCALE_GAIN * ops.convert_to_tensor(self.logit)
        odds = np.maximum(self.fixed_inflation / (1 - self.fixed_inflation), _MIN_INFLATION_ODDS)
        return ops.convert_to_tensor(np.log(odds).astype(self.dtype))

    def log_density(self, x: Tensor, output: Tensor) -> Tensor:
        # With inflation π, p(x) = (1 − π) · (p_count(x) + [x = 0] · π / (1 − π)).
        logit = self._compute_inflation_logit()
        count_log_prob = super().log_density(x, output)
        zero_log_prob = ops.logaddexp(logit + ops.zeros_like(count_log_prob), count_log_prob)
        return ops.log_sigmoid(-logit) + ops.where(x > 0, count_log_prob, zero_log_prob)

    def compute_mean(self, output: Tensor) -> Tensor:
        return ops.sigmoid(-self._compute_inflation_logit()) * super().compute_mean(output)

    def draw(self, output: Tensor, rng: np.random.Generator) -> np.ndarray:
        counts = super().draw(output, rng)
        is_structural_zero = rng.random(counts.shape) < self.inflation
        return np.where(is_structural_zero, 0, counts)

    def get_config(self) -> Config:
        inflation = None if self.fixed_inflation is None else self.fixed_inflation.tolist()
        return {**super().get_config(), "inflation": inflation}


@register
class ZeroInflatedPoisson(ZeroInflated, Poisson):
    """x is 0 with probability `inflation`, and otherwise x ~ Poisson(output).

    The decoder's output has the shape of `x`.

    Args:
        inflation: A probability in [0, 1), an array of them that broadcasts to a row, or `None` to
            learn one for each feature.
        from_log: Whether the decoder returns log rates instead of rates.

    Example:
        >>> vae = pmd.PMDVAE(encoder, decoder, pmd.likelihoods.ZeroInflatedPoisson())
    """

    def __init__(
        self, inflation: ArrayLike | None = None, from_log: bool = False, **kwargs: object
    ) -> None:
        super().__init__(from_log, **kwargs)
        self.fixed_inflation = _validate_inflation(inflation)


@register
class ZeroInflatedNegativeBinomial(ZeroInflated, NegativeBinomial):
    """x is 0 with probability `inflation`, and otherwise follows a `NegativeBinomial`.

    Args:
        dispersion: The dispersion of the counts, as in `NegativeBinomial`.
        inflation: The probability of a structural zero, as in `ZeroInflatedPoisson`.
        from_log: Whether the decoder returns the counts' log means instead of their means.

    Example:
        >>> vae = pmd.PMDVAE(encoder, decoder, pmd.likelihoods.ZeroInflatedNegativeBinomial())
    """

    def __init__(
        self,
        dispersion: ArrayLike | None = None,
        inflation: ArrayLike | None = None,
        from_log: bool = False,
        **kwargs: object,
    ) -> None:
        super().__init__(dispersion, from_log, **kwargs)
        self.fixed_inflation = _validate_inflation(inflation)


def _validate_inflation(inflation: ArrayLike | None) -> np.ndarray | None:
    """Convert `inflation` to a float64 array of probabilities, unless it is `None`."""
    if inflation is None:
        return None
    probabilities = np.array(inflation, "float64")
    if not ((probabilities >= 0) & (probabilities < 1)).all():
        raise ValueError(
            f"`inflation` must be a probability in [0, 1). Received: inflation={inflation!r}."
        )
    return probabilities
