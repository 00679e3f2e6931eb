"""Particle Mirror Descent for Keras 3."""

import importlib
from typing import TYPE_CHECKING

from keras_pmd.almond import ALMOND, Observations
from keras_pmd.callbacks import PMDCallback
from keras_pmd.distributions import kernels, likelihoods, priors
from keras_pmd.inference.evidence import UnconvergedWarning
from keras_pmd.layers import MixtureHead, MixtureSampler, ParticleReshape
from keras_pmd.losses import PMDLoss
from keras_pmd.posterior.descent import particle_mirror_descent
from keras_pmd.posterior.weights import weight_posterior
from keras_pmd.tables import binned, classes  # noqa: F401, as saved models name them
from keras_pmd.vae.model import PMDVAE

if TYPE_CHECKING:
    from keras_pmd import datasets, plots
    from keras_pmd.classifiers import CPMDClassifier, MEDClassifier
    from keras_pmd.tables.estimator import TableVAE

__all__ = [
    "ALMOND",
    "CPMDClassifier",
    "MEDClassifier",
    "MixtureHead",
    "MixtureSampler",
    "Observations",
    "PMDCallback",
    "PMDLoss",
    "PMDVAE",
    "ParticleReshape",
    "TableVAE",
    "UnconvergedWarning",
    "datasets",
    "kernels",
    "likelihoods",
    "particle_mirror_descent",
    "plots",
    "priors",
    "weight_posterior",
]


def __getattr__(name: str) -> object:
    # These wait for their first use, since scikit-learn and Matplotlib are slow to import.
    if name in ("datasets", "plots"):
        return importlib.import_module(f"keras_pmd.{name}")
    if name in ("CPMDClassifier", "MEDClassifier"):
        return getattr(importlib.import_module("keras_pmd.classifiers"), name)
    if name == "TableVAE":
        return importlib.import_module("keras_pmd.tables.estimator").TableVAE
    raise AttributeError(f"module 'keras_pmd' has no attribute {name!r}")
