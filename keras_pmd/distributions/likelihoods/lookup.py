"""Converts the name, class, function or config of a likelihood to an instance."""

import functools
from collections.abc import Callable

import keras

from keras_pmd._saving.serialization import resolve_instance
from keras_pmd.distributions.likelihoods.base import Family, Likelihood
from keras_pmd.distributions.likelihoods.binary import Bernoulli
from keras_pmd.distributions.likelihoods.categorical import Categorical
from keras_pmd.distributions.likelihoods.counts import (
    Binomial,
    Multinomial,
    NegativeBinomial,
    Poisson,
)
from keras_pmd.distributions.likelihoods.custom import Custom, reject_keras_loss
from keras_pmd.distributions.likelihoods.gaussian import Gaussian
from keras_pmd.distributions.likelihoods.heavy_tails import LogNormal, StudentT
from keras_pmd.distributions.likelihoods.zero_inflated import (
    ZeroInflatedNegativeBinomial,
    ZeroInflatedPoisson,
)

FAMILIES_BY_NAME: dict[str, Callable[[], Family]] = {
    "bernoulli": Bernoulli,
    "bernoulli_logits": functools.partial(Bernoulli, from_logits=True),
    "binomial": Binomial,
    "categorical": Categorical,
    "gaussian": Gaussian,
    "log_normal": LogNormal,
    "multinomial": Multinomial,
    "negative_binomial": NegativeBinomial,
    "poisson": Poisson,
    "student_t": StudentT,
    "zero_inflated_negative_binomial": ZeroInflatedNegativeBinomial,
    "zero_inflated_poisson": ZeroInflatedPoisson,
}


def resolve_likelihood(likelihood: object) -> Likelihood:
    """Convert one likelihood, not a list or dict of them, to a `Likelihood` instance."""
    if isinstance(likelihood, type) and issubclass(likelihood, Likelihood):
        return likelihood()
    if not (isinstance(likelihood, str) and likelihood in FAMILIES_BY_NAME):
        reject_keras_loss(likelihood)
    if callable(likelihood) and not isinstance(likelihood, keras.layers.Layer):
        return Custom(likelihood)
    return resolve_instance("likelihood", likelihood, Likelihood, FAMILIES_BY_NAME)
