"""Likelihoods for counts.

The textbook formulas subtract large log-gamma terms, which causes errors of several nats in float32
at large counts or dispersions. This module uses the saddle-point form of Loader, "Fast and Accurate
Computation of Binomial Probabilities", in which every term is small near the mean.
"""

import numpy as np
from keras import ops
from numpy.typing import ArrayLike

from keras_pmd._arrays import LOG_2PI, Config, Shape, Tensor, get_namespace, get_row_shape, to_numpy
from keras_pmd._checks import check_count
from keras_pmd._saving.serialization import register
from keras_pmd.distributions.likelihoods.base import Family
from keras_pmd.distributions.likelihoods.binary import ProbabilityFamily, SoftmaxFamily
from keras_pmd.distributions.likelihoods.scaled import (
    LOG_SCALE_GAIN,
    add_statistic_weight,
    check_broadcast,
    to_positive_array,
)

# These bounds keep the log density finite if the decoder's output underflows or overflows.
MIN_RATE = 1e-10
MAX_RATE = 1e30
MAX_LOG_RATE = 30.0
# These bounds keep a learned dispersion positive and finite in float32.
_MIN_LOG_DISPERSION = -15
_MAX_LOG_DISPERSION = 25

_MIN_LOG_ARGUMENT = 1e-30  # makes n · log n equal 0 at n = 0
_MIN_STIRLING_COUNT = 8  # from this count, the truncated series is accurate to float32 precision
_MAX_LOG1P_RATIO = 0.5  # below this relative difference, `log1p` avoids cancellation
_TOTAL_COUNT_DECAY = 0.999  # per batch, so the mean total covers about the last 1,000 batches


def _compute_clipped_log(x: Tensor) -> Tensor:
    return ops.log(ops.maximum(x, _MIN_LOG_ARGUMENT))


def _compute_stirling_remainder(n: Tensor) -> Tensor:
    """Compute log n! − (n log n − n), using Stirling's series for large `n`."""
    # Clip the input of each branch, so that the unselected branch has a finite gradient.
    small = ops.minimum(n, _MIN_STIRLING_COUNT)
    large = ops.maximum(n, _MIN_STIRLING_COUNT)
    exact = ops.lgamma(small + 1) - small * _compute_clipped_log(small) + small
    series = 0.5 * (ops.log(large) + LOG_2PI) + (1 / 12 - 1 / 360 / large / large) / large
    return ops.where(n < _MIN_STIRLING_COUNT, exact, series)


def _compute_log_ratio_term(count: Tensor, excess: Tensor, log_expected: Tensor) -> Tensor:
    """Compute count · log(expected / count), where `excess` is expected − count."""
    is_close = ops.abs(excess) < _MAX_LOG1P_RATIO * count
    divisor = ops.where(count > 0, count, 1)
    close_log_ratio = ops.log1p(ops.where(is_close, excess, 0) / divisor)
    return count * ops.where(is_close, close_log_ratio, log_expected - ops.log(divisor))


def _compute_saddle_point_log_prob(
    successes: Tensor, failures: Tensor, excess: Tensor, log_p: Tensor, log_q: Tensor
) -> Tensor:
    """Compute log Binomial(successes | trials, p) for trials = successes + failures.

    `excess` is trials · p − successes, which the caller computes without cancellation.
    """
    trials = successes + failures
    log_trials = _compute_clipped_log(trials)
    remainder = (
        _compute_stirling_remainder(trials)
        - _compute_stirling_remainder(successes)
        - _compute_stirling_remainder(failures)
    )
    return (
        remainder
        + _compute_log_ratio_term(successes, excess, log_trials + log_p)
        + _compute_log_ratio_term(failures, -excess, log_trials + log_q)
    )


def compute_binomial_log_prob(x: Tensor, trials: Tensor, log_p: Tensor, log_q: Tensor) -> Tensor:
    """Compute log Binomial(x | trials, p) elementwise, where `log_q` is log(1 − p)."""
    excess = (trials - x) * ops.exp(log_p) - x * ops.exp(log_q)
    return _compute_saddle_point_log_prob(x, trials - x, excess, log_p, log_q)


def _compute_poisson_log_prob(x: Tensor, rate: Tensor, log_rate: Tensor) -> Tensor:
    log_ratio_term = _compute_log_ratio_term(x, rate - x, log_rate)
    return log_ratio_term - (rate - x) - _compute_stirling_remainder(x)


def _is_invalid_count(x: Tensor) -> Tensor:
    """Return a mask of the negative and fractional values. It is false for NaN."""
    return (x < 0) | (x % 1 > 0)


class RateFamily(Family):
    """A family of counts whose decoder returns rates, or log rates with `from_log=True`."""

    linear = True
    support = "whole numbers of at least 0"
    remedy = "Pass the raw counts, or choose another likelihood."

    def __init__(self, from_log: bool = False, **kwargs: object) -> None:
        super().__init__(**kwargs)
        self.from_log = bool(from_log)
        if not from_log:
            self.output_range = (
                "means of at least 0. Use a softplus or exponential output activation, or pass "
                "`from_log=True` to the likelihood"
            )

    def _compute_rate_and_log_rate(self, output: Tensor) -> tuple[Tensor, Tensor]:
        if self.from_log:
            # The clip has a straight-through gradient, so training can reduce a clipped output.
            detached = ops.stop_gradient(output)
            log_rate = ops.minimum(detached, MAX_LOG_RATE) + (output - detached)
            return ops.exp(log_rate), log_rate
        rate = ops.minimum(ops.abs(output), MAX_RATE) + MIN_RATE
        return rate, ops.log(rate)

    def compute_mean(self, output: Tensor) -> Tensor:
        rate, _ = self._compute_rate_and_log_rate(output)
        return rate

    def has_uniform_support(self) -> bool:
        return True

    def find_invalid_values(self, x: Tensor) -> Tensor:
        return _is_invalid_count(x)

    def find_invalid_outputs(self, output: Tensor) -> Tensor | None:
        return None if self.from_log else output < 0

    def get_config(self) -> Config:
        return {**super().get_config(), "from_log": self.from_log}


@register
class Poisson(RateFamily):
    """x ~ Poisson(output), or Poisson(exp(output)) with `from_log=True`.

    The decoder's output has the shape of `x`.

    Args:
        from_log: Whether the decoder returns log rates instead of rates.

    Example:
        >>> vae = pmd.PMDVAE(encoder, decoder, pmd.likelihoods.Poisson())
    """

    def log_density(self, x: Tensor, output: Tensor) -> Tensor:
        rate, log_rate = self._compute_rate_and_log_rate(output)
        return _compute_poisson_log_prob(x, rate, log_rate)

    def compute_natural_parameter(self, output: Tensor) -> Tensor:
        _, log_rate = self._compute_rate_and_log_rate(output)
        return log_rate

    def draw(self, output: Tensor, rng: np.random.Generator) -> np.ndarray:
        rate, _ = self._compute_rate_and_log_rate(output)
        return np.asarray(rng.poisson(to_numpy(rate)))


@register
class NegativeBinomial(RateFamily):
    """Negative binomial counts with mean μ = output and variance μ + μ² / dispersion.

    Args:
        dispersion: A positive number, an array that broadcasts to a row, or `None` to learn one
            value for each feature. As it increases, the distribution approaches the Poisson.
        from_log: Whether the decoder returns log μ instead of μ.

    Example:
        >>> vae = pmd.PMDVAE(encoder, decoder, pmd.likelihoods.NegativeBinomial(dispersion=5))
    """

    def __init__(
        self, dispersion: ArrayLike | None = None, from_log: bool = False, **kwargs: object
    ) -> None:
        super().__init__(from_log, **kwargs)
        self.fixed = None if dispersion is None else to_positive_array("dispersion", dispersion)

    def build(self, input_shape: Shape) -> None:
        row_shape = get_row_shape(input_shape)
        if self.fixed is None:
            self.log_dispersion = self.add_weight(
                row_shape, "zeros", name="log_dispersion", autocast=False
            )
        else:
            check_broadcast("dispersion", self.fixed, row_shape)

    @property
    def dispersion(self) -> np.ndarray:
        """The fixed or learned dispersion."""
        return to_numpy(self._compute_dispersion())

    def _compute_dispersion(self) -> Tensor:
        if self.fixed is not None:
            return ops.convert_to_tensor(self.fixed.astype(self.dtype))
        log_dispersion = LOG_SCALE_GAIN * ops.convert_to_tensor(self.log_dispersion)
        return ops.exp(ops.clip(log_dispersion, _MIN_LOG_DISPERSION, _MAX_LOG_DISPERSION))

    def log_density(self, x: Tensor, output: Tensor) -> Tensor:
        # With dispersion r and p = μ / (μ + r), p(x) = Binomial(x | x + r, p) · r / (x + r).
        mean, log_mean = self._compute_rate_and_log_rate(output)
        dispersion = self._compute_dispersion()
        log_total = ops.log(mean + dispersion)
        binomial_log_prob = _compute_saddle_point_log_prob(
            successes=x,
            failures=dispersion,
            excess=(mean - x) * (dispersion / (mean + dispersion)),
            log_p=log_mean - log_total,
            log_q=ops.log(dispersion) - log_total,
        )
        return binomial_log_prob - ops.log1p(x / dispersion)

    def compute_natural_parameter(self, output: Tensor) -> Tensor:
        mean, log_mean = self._compute_rate_and_log_rate(output)
        return log_mean - ops.log1p(mean / self._compute_dispersion())

    def draw(self, output: Tensor, rng: np.random.Generator) -> np.ndarray:
        mean, _ = self._compute_rate_and_log_rate(output)
        dispersion = self.dispersion
        return rng.poisson(rng.gamma(dispersion, to_numpy(mean) / dispersion))

    def get_config(self) -> Config:
        dispersion = None if self.fixed is None else self.fixed.tolist()
        return {**super().get_config(), "dispersion": dispersion}


@register
class Binomial(ProbabilityFamily):
    """x ~ Binomial(total_count, output), where the output is the success probability or its logit.

    Args:
        total_count: The number of trials: an integer, or an integer array that broadcasts to a row.
        from_logits: Whether the decoder returns logits instead of probabilities.

    Example:
        >>> vae = pmd.PMDVAE(encoder, decoder, pmd.likelihoods.Binomial(total_count=10))
    """

    support = "whole numbers from 0 to `total_count`"
    remedy = "Pass counts of successes, or increase `total_count`."

    def __init__(
        self, total_count: ArrayLike = 1, from_logits: bool = False, **kwargs: object
    ) -> None:
        super().__init__(from_logits, **kwargs)
        self.total_count = np.array(total_count, self.dtype)
        if not np.isfinite(self.total_count).all() or _is_invalid_count(self.total_count - 1).any():
            raise ValueError(
                "`total_count` must hold whole numbers of at least 1. "
                f"Received: total_count={total_count!r}."
            )

    def build(self, input_shape: Shape) -> None:
        check_broadcast("total_count", self.total_count, get_row_shape(input_shape))

    def log_density(self, x: Tensor, output: Tensor) -> Tensor:
        log_p, log_q = self.compute_log_probabilities(output)
        return compute_binomial_log_prob(x, ops.convert_to_tensor(self.total_count), log_p, log_q)

    def compute_mean(self, output: Tensor) -> Tensor:
        return self.compute_probabilities(output) * ops.convert_to_tensor(self.total_count)

    def has_uniform_support(self) -> bool:
        return self.total_count.size == 1

    def find_invalid_values(self, x: Tensor) -> Tensor:
        trials = self.total_count if isinstance(x, np.ndarray) else ops.array(self.total_count)
        return _is_invalid_count(x) | (x > trials)

    def draw(self, output: Tensor, rng: np.random.Generator) -> np.ndarray:
        probabilities = to_numpy(self.compute_probabilities(output))
        return rng.binomial(self.total_count.astype(int), probabilities)

    def get_config(self) -> Config:
        return {**super().get_config(), "total_count": self.total_count.tolist()}


@register
class Multinomial(SoftmaxFamily):
    """Counts along the last axis, such as a document's word counts, conditional on their total.

    The decoder returns the probability or logit of each class, with the shape of `x`. `decode` and
    `predict` return the probabilities.

    Args:
        total_count: The total of each sample. The default is the mean total in training.
        from_logits: Whether the decoder returns logits instead of probabilities.

    Example:
        >>> vae = pmd.PMDVAE(encoder, decoder, pmd.likelihoods.Multinomial(total_count=50))
    """

    support = "whole numbers of at least 0, with no missing values,"
    remedy = "Pass the raw counts. A Poisson likelihood supports missing values."

    def __init__(
        self, total_count: int | None = None, from_logits: bool = False, **kwargs: object
    ) -> None:
        super().__init__(from_logits, **kwargs)
        self.total_count = None if total_count is None else check_count("total_count", total_count)

    def build(self, input_shape: Shape) -> None:
        # Exponentially decayed sums of the counts and of the number of nonzero count vectors.
        self.running_sums = add_statistic_weight(self, "running_sums", shape=(2,))

    def update_statistics(self, x: Tensor) -> None:
        if not self.trainable:
            return
        totals = ops.sum(x, axis=-1)
        batch_sums = ops.stack([ops.sum(totals), ops.sum(ops.sign(totals))])
        decayed_sums = _TOTAL_COUNT_DECAY * ops.convert_to_tensor(self.running_sums)
        self.running_sums.assign(decayed_sums + batch_sums)

    def log_density(self, x: Tensor, output: Tensor) -> Tensor:
        # A multinomial is a vector of independent Poisson counts, conditioned on their total.
        total = ops.sum(x, axis=-1, keepdims=True)
        log_p = self.compute_natural_parameter(output)
        poisson_log_prob = _compute_poisson_log_prob(
            x, rate=total * ops.exp(log_p), log_rate=_compute_clipped_log(total) + log_p
        )
        # The remainder equals −log Poisson(total | total), and is divided among the classes.
        return poisson_log_prob + _compute_stirling_remainder(total) / x.shape[-1]

    def has_uniform_support(self) -> bool:
        return True

    def find_invalid_values(self, x: Tensor) -> Tensor:
        return _is_invalid_count(x) | get_namespace(x).isnan(x)

    def draw(self, output: Tensor, rng: np.random.Generator) -> np.ndarray:
        count_sum, num_vectors = to_numpy(self.running_sums.value)
        if not (self.total_count or num_vectors):
            raise ValueError(
                "`total_count` must be set to sample from an untrained Multinomial. Received: "
                "total_count=None. Pass `total_count`, or train the model first."
            )
        total = self.total_count or round(count_sum / num_vectors)
        probabilities = to_numpy(self.compute_probabilities(output)).astype(float)
        return rng.multinomial(total, probabilities / probabilities.sum(-1, keepdims=True))

    def get_config(self) -> Config:
        return {**super().get_config(), "total_count": self.total_count}
