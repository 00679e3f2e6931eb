"""Link functions, and the built-in likelihoods in float64 as functions of η.

The likelihoods provide the derivatives that Newton's method and the exact gradient need. The data
have shape `(b, r, 1)`, and η has shape `(..., b, r, m)`.
"""

from abc import ABC, abstractmethod
from typing import NamedTuple

import numpy as np
from keras import ops
from scipy import special

from keras_pmd._arrays import LOG_2PI, Tensor, get_namespace
from keras_pmd.almond.arrays import Array
from keras_pmd.distributions import likelihoods
from keras_pmd.distributions.likelihoods.binary import ProbabilityFamily, SoftmaxFamily
from keras_pmd.distributions.likelihoods.counts import MAX_LOG_RATE, RateFamily
from keras_pmd.distributions.likelihoods.scaled import MAX_TABULAR_WIDTH

PSEUDO_COUNT = 0.5  # Jeffreys' prior
MIN_POOLED_PROBABILITY = 1e-6  # bounds the pseudo-counts in a column of zeros or of ones
INITIAL_DISPERSION = 4.0
MAX_LOG_DISPERSION = 20.0  # beyond it, a negative binomial is numerically a Poisson
MAX_LOG_RATE_RATIO = 200  # of a rate to its count; keeps `expm1` and its square finite


class Link:
    """The link function of a likelihood, and the properties that initialization needs.

    An instance of this class itself denotes a likelihood whose density only Keras can evaluate.

    Attributes:
        name: `"log"`, `"logit"`, `"softmax"`, or `""` for the identity.
        size: The likelihood's fixed scale or number of trials.
        dispersion: The fixed or initial dispersion; infinite unless it is a negative binomial.
        learns_noise: Whether `ModelParameters.log_noise` holds a scale or a dispersion.
    """

    def __init__(self, likelihood: likelihoods.Family) -> None:
        if isinstance(likelihood, likelihoods.Multinomial):
            raise ValueError(
                "`likelihood` must factorize over the columns of `x`. Received: Multinomial. Use "
                '"poisson" with each row\'s total as its `exposure`, or train a `PMDVAE` and use '
                "`ALMOND.from_vae`."
            )
        self.is_rate = isinstance(likelihood, RateFamily)
        self.is_probability = isinstance(likelihood, ProbabilityFamily)
        self.is_binary = isinstance(likelihood, likelihoods.Bernoulli)
        self.size: Array | float = 1.0
        if isinstance(likelihood, likelihoods.Binomial):
            self.size = likelihood.total_count.astype(float)
        self.dispersion: Array | float = np.inf
        self.learns_noise = False
        self.name = ""
        if self.is_rate and not likelihood.from_log:
            self.name = "log"
        if self.is_probability and not likelihood.from_logits:
            self.name = "softmax" if isinstance(likelihood, SoftmaxFamily) else "logit"

    def count_noise_parameters(self, num_columns: int) -> int:
        """Return the number of learned scales or dispersions."""
        return num_columns if self.learns_noise else 0

    def apply_inverse(self, eta: Tensor) -> Tensor:
        """Map η to the likelihood's parameter: a rate, a probability, or η itself."""
        xp = get_namespace(eta)
        if self.name == "log":
            return xp.exp(xp.minimum(eta, MAX_LOG_RATE))
        if self.name == "logit":
            return ops.sigmoid(eta) if xp is ops else special.expit(eta)
        return xp.softmax(eta) if self.name == "softmax" else eta

    @np.errstate(divide="ignore")
    def apply_forward(self, value: Array) -> Array:
        """Map the likelihood's parameter to η. Values outside its range map to ±∞."""
        if self.name == "log":
            return np.log(np.maximum(value, 0))
        return special.logit(np.clip(value, 0, 1)) if self.name == "logit" else value

    def compute_pooled_mean(self, x: Array, sizes: Array) -> Array:
        """Compute each column's overall rate or proportion: `(n, p)` to `(p,)`."""
        total_size = np.where(np.isnan(x), 0, sizes).sum(0)
        return (np.nansum(x, axis=0) + PSEUDO_COUNT) / (total_size + 2 * PSEUDO_COUNT)

    def compute_working_response(
        self, x: Array, sizes: Array, pooled_mean: Array
    ) -> tuple[Array, Array]:
        """Estimate η from each value alone. Return the estimates and their precisions, `(n, p)`.

        Counts are shrunk towards `pooled_mean`, so that a zero has a finite estimate. A missing
        value has a precision of 0.
        """
        is_missing = np.isnan(x)
        x = np.where(is_missing, 0, x)
        if self.is_rate:
            response = np.log((x + PSEUDO_COUNT) / (sizes + PSEUDO_COUNT / pooled_mean))
            precision = 1 / (1 / (x + PSEUDO_COUNT) + 1 / self.dispersion)
        elif self.is_probability:
            pooled_mean = np.clip(pooled_mean, MIN_POOLED_PROBABILITY, 1 - MIN_POOLED_PROBABILITY)
            successes = x + PSEUDO_COUNT / (1 - pooled_mean)
            failures = sizes - x + PSEUDO_COUNT / pooled_mean
            response = np.log(successes / failures)
            precision = successes * failures / (successes + failures)
        else:
            response = x
            precision = sizes**-2.0
        return response, np.where(is_missing, 0, precision)


class DensityTerms(NamedTuple):
    value: Array  # log f(x | η) without the terms that are constant in η
    gradient: Array  # with respect to η
    curvature: Array  # the negative second derivative


class ExactFamily(Link, ABC):
    """A likelihood with a float64 density.

    `size` is each value's scale, number of trials or dispersion, before any learned factor.
    """

    @abstractmethod
    def compute_constant(self, x: Array, size: Array, log_noise: Array) -> Array:
        """Compute the terms of log f(x | η) that are constant in η."""

    @abstractmethod
    def compute_terms(self, x: Array, size: Array, log_noise: Array, eta: Array) -> DensityTerms:
        """Compute the other terms, and their derivatives with respect to η."""

    def compute_noise_gradient(self, x: Array, size: Array, log_noise: Array, eta: Array) -> Array:
        """Differentiate log f(x | η) with respect to `log_noise`, if `learns_noise` is true."""
        raise NotImplementedError


class ExactGaussian(ExactFamily):
    def __init__(self, likelihood: likelihoods.Gaussian) -> None:
        super().__init__(likelihood)
        self.learns_noise = likelihood.source == "learned"
        self.size = 1.0 if self.learns_noise else likelihood.fixed_scale
        self._shared = likelihood.shared

    def count_noise_parameters(self, num_columns: int) -> int:
        is_shared = num_columns > MAX_TABULAR_WIDTH if self._shared is None else self._shared
        return super().count_noise_parameters(1 if is_shared else num_columns)

    def compute_constant(self, x: Array, size: Array, log_noise: Array) -> Array:
        return -np.log(size) - log_noise - LOG_2PI / 2

    def compute_terms(self, x: Array, size: Array, log_noise: Array, eta: Array) -> DensityTerms:
        precision = np.exp(-2 * log_noise) / (size * size)
        residual = x - eta
        gradient = precision * residual
        return DensityTerms(-0.5 * gradient * residual, gradient, precision)

    def compute_noise_gradient(self, x: Array, size: Array, log_noise: Array, eta: Array) -> Array:
        return -2 * self.compute_terms(x, size, log_noise, eta).value - 1


class ExactPoisson(ExactFamily):
    """The density is expanded about η = log x, which avoids cancellation at large counts."""

    def compute_constant(self, x: Array, size: Array, log_noise: Array) -> Array:
        center = np.maximum(x, 1)
        return x * np.log(center) - center - special.gammaln(x + 1)

    def compute_terms(self, x: Array, size: Array, log_noise: Array, eta: Array) -> DensityTerms:
        center = np.maximum(x, 1)
        log_ratio = np.minimum(eta - np.log(center), MAX_LOG_RATE_RATIO)
        excess = center * np.expm1(log_ratio)
        return DensityTerms(x * log_ratio - excess, (x - center) - excess, center + excess)


class ExactBinomial(ExactFamily):
    def compute_constant(self, x: Array, size: Array, log_noise: Array) -> Array:
        return np.where(size > 1, -np.log1p(size) - special.betaln(x + 1, size - x + 1), 0)

    def compute_terms(self, x: Array, size: Array, log_noise: Array, eta: Array) -> DensityTerms:
        return _compute_logistic_terms(x, size - x, eta)


class ExactNegativeBinomial(ExactFamily):
    """x successes before `dispersion` failures, at log odds of η − log(dispersion)."""

    def __init__(self, likelihood: likelihoods.NegativeBinomial) -> None:
        super().__init__(likelihood)
        self.learns_noise = likelihood.fixed is None
        self.dispersion = INITIAL_DISPERSION if likelihood.fixed is None else likelihood.fixed

    def compute_constant(self, x: Array, size: Array, log_noise: Array) -> Array:
        failures = _compute_dispersion(size, log_noise)
        return -np.log(x + failures) - special.betaln(x + 1, failures)

    def compute_terms(self, x: Array, size: Array, log_noise: Array, eta: Array) -> DensityTerms:
        failures = _compute_dispersion(size, log_noise)
        return _compute_logistic_terms(x, failures, eta - np.log(failures))

    def compute_noise_gradient(self, x: Array, size: Array, log_noise: Array, eta: Array) -> Array:
        failures = _compute_dispersion(size, log_noise)
        grad_failures = special.digamma(x + failures) - special.digamma(failures)
        grad_failures = grad_failures - np.logaddexp(0, eta - np.log(failures))
        gradient = failures * grad_failures - self.compute_terms(x, size, log_noise, eta).gradient
        return gradient * (log_noise < MAX_LOG_DISPERSION)


def _compute_dispersion(size: Array, log_noise: Array) -> Array:
    return size * np.exp(np.minimum(log_noise, MAX_LOG_DISPERSION))


def _compute_logistic_terms(successes: Array, failures: Array, log_odds: Array) -> DensityTerms:
    """Compute successes · log p + failures · log(1 − p) from the rarer outcome's probability."""
    trials = successes + failures
    is_positive = log_odds > 0
    rare_odds = np.exp(-np.abs(log_odds))
    rare_probability = rare_odds / (1 + rare_odds)
    signed_rare_count = np.where(is_positive, -failures, successes)
    expected_rare_count = trials * rare_probability
    return DensityTerms(
        signed_rare_count * log_odds - trials * np.log1p(rare_odds),
        signed_rare_count + np.where(is_positive, expected_rare_count, -expected_rare_count),
        expected_rare_count * (1 - rare_probability),
    )


_EXACT_FAMILIES: dict[type, type[Link]] = {
    likelihoods.Gaussian: ExactGaussian,
    likelihoods.Poisson: ExactPoisson,
    likelihoods.Bernoulli: ExactBinomial,
    likelihoods.Binomial: ExactBinomial,
    likelihoods.NegativeBinomial: ExactNegativeBinomial,
}


def make_link(likelihood: likelihoods.Family) -> Link:
    """Return the `ExactFamily` of a built-in likelihood, and a plain `Link` for any other."""
    # The lookup is by exact type, because a subclass may override the density.
    return _EXACT_FAMILIES.get(type(likelihood), Link)(likelihood)
