"""Likelihoods: the distributions p(x | output) of the data given the decoder's output."""

from keras_pmd.distributions.likelihoods.base import Family, Likelihood
from keras_pmd.distributions.likelihoods.binary import Bernoulli
from keras_pmd.distributions.likelihoods.categorical import Categorical
from keras_pmd.distributions.likelihoods.composite import Columns, Outputs, Spec, get
from keras_pmd.distributions.likelihoods.counts import (
    Binomial,
    Multinomial,
    NegativeBinomial,
    Poisson,
)
from keras_pmd.distributions.likelihoods.custom import Custom
from keras_pmd.distributions.likelihoods.gaussian import Gaussian
from keras_pmd.distributions.likelihoods.heavy_tails import LogNormal, StudentT
from keras_pmd.distributions.likelihoods.zero_inflated import (
    ZeroInflatedNegativeBinomial,
    ZeroInflatedPoisson,
)

__all__ = [
    "Bernoulli",
    "Binomial",
    "Categorical",
    "Columns",
    "Custom",
    "Family",
    "Gaussian",
    "Likelihood",
    "LogNormal",
    "Multinomial",
    "NegativeBinomial",
    "Outputs",
    "Poisson",
    "Spec",
    "StudentT",
    "ZeroInflatedNegativeBinomial",
    "ZeroInflatedPoisson",
    "get",
]
