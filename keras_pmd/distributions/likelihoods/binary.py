"""The base classes of families with probability or logit outputs, and the Bernoulli family."""

import keras
import numpy as np
from keras import ops

from keras_pmd._arrays import Config, Tensor, to_numpy
from keras_pmd._saving.serialization import register
from keras_pmd.distributions.likelihoods.base import Family

_LOG_EPSILON = 1e-7  # added to a probability before the log, because a clip would zero the gradient
_UNIT_INTERVAL_TOLERANCE = 1e-5  # allows for rounding error in the user's rescaling to [0, 1]


class ProbabilityFamily(Family):
    """A family whose decoder returns probabilities, or logits with `from_logits=True`."""

    linear = True

    def __init__(self, from_logits: bool = False, **kwargs: object) -> None:
        super().__init__(**kwargs)
        self.from_logits = bool(from_logits)
        if not from_logits:
            self.output_range = (
                "probabilities in [0, 1]. Use a sigmoid or softmax output activation, or pass "
                "`from_logits=True` to the likelihood"
            )

    def compute_probabilities(self, output: Tensor) -> Tensor:
        """Convert the decoder's output to probabilities of the same shape."""
        return ops.sigmoid(output) if self.from_logits else ops.clip(output, 0, 1)

    def compute_log_probabilities(self, output: Tensor) -> tuple[Tensor, Tensor]:
        """Compute log p and log(1 − p) elementwise."""
        if self.from_logits:
            return ops.log_sigmoid(output), ops.log_sigmoid(-output)
        # `abs` keeps the result finite for outputs outside [0, 1] until validation reports them.
        log_p = ops.log(ops.abs(output) + _LOG_EPSILON)
        log_q = ops.log(ops.abs(1 - output) + _LOG_EPSILON)
        return log_p, log_q

    def compute_natural_parameter(self, output: Tensor) -> Tensor:
        if self.from_logits:
            return output
        log_p, log_q = self.compute_log_probabilities(output)
        return log_p - log_q

    def find_invalid_outputs(self, output: Tensor) -> Tensor | None:
        return None if self.from_logits else _is_outside_unit_interval(output)

    def get_config(self) -> Config:
        return {**super().get_config(), "from_logits": self.from_logits}


class SoftmaxFamily(ProbabilityFamily):
    """A family whose probabilities sum to 1 along the last axis of the output."""

    def compute_probabilities(self, output: Tensor) -> Tensor:
        return ops.softmax(output) if self.from_logits else output

    def compute_natural_parameter(self, output: Tensor) -> Tensor:
        """Compute the normalized log probabilities."""
        logits = output if self.from_logits else self.compute_log_probabilities(output)[0]
        return ops.log_softmax(logits)

    def compute_mean(self, output: Tensor) -> Tensor:
        return self.compute_probabilities(output)


@register
class Bernoulli(ProbabilityFamily):
    """x ~ Bernoulli(output), or Bernoulli(sigmoid(output)) with `from_logits=True`.

    The decoder's output has the shape of `x`. Values of `x` between 0 and 1, such as gray levels,
    are accepted; the result is then a negative cross-entropy, not a log-likelihood.

    Args:
        from_logits: Whether the decoder returns logits instead of probabilities.

    Example:
        >>> vae = pmd.PMDVAE(encoder, decoder, pmd.likelihoods.Bernoulli())
    """

    support = "in [0, 1]"
    remedy = "Divide pixels by 255, or choose another likelihood."

    def log_density(self, x: Tensor, output: Tensor) -> Tensor:
        if not self.from_logits:
            log_p, log_q = self.compute_log_probabilities(output)
            return x * log_p + (1 - x) * log_q
        if keras.config.backend() == "torch":  # in eager mode, fewer operations are faster
            return x * output - ops.softplus(output)
        # XLA fuses this equivalent form best. Its gradient at 0 is correct for any value that the
        # backend assigns to the derivative of `abs` at 0.
        magnitude = ops.abs(output)
        return (x - 0.5) * output - 0.5 * magnitude - ops.log(1 + ops.exp(-magnitude))

    def compute_mean(self, output: Tensor) -> Tensor:
        return self.compute_probabilities(output)

    def has_uniform_support(self) -> bool:
        return True

    def find_invalid_values(self, x: Tensor) -> Tensor:
        return _is_outside_unit_interval(x)

    def draw(self, output: Tensor, rng: np.random.Generator) -> np.ndarray:
        probabilities = to_numpy(self.compute_probabilities(output))
        return rng.random(probabilities.shape) < probabilities


def _is_outside_unit_interval(values: Tensor) -> Tensor:
    return (values < -_UNIT_INTERVAL_TOLERANCE) | (values > 1 + _UNIT_INTERVAL_TOLERANCE)
