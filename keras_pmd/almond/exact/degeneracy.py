"""Rejects fits whose likelihood has its supremum on the boundary of the parameter space."""

import numpy as np

from keras_pmd.almond.arrays import Array, compute_covariance_factor
from keras_pmd.almond.data.standardization import Standardization
from keras_pmd.almond.exact.marginal import MarginalLikelihood
from keras_pmd.almond.exact.maximum import VerifiedMaximum
from keras_pmd.almond.latent.families import ExactGaussian

MAX_PREDICTOR_ERROR = 15.0  # a larger standard error of η indicates an infinite effect
MIN_LOG_NOISE = -20.0  # relative to the initial estimate


def check_degeneracy(
    marginal: MarginalLikelihood,
    standardization: Standardization,
    maximum: VerifiedMaximum,
    rounding_error: Array,
) -> None:
    """Raise if the noise scale tends to zero, or if a fixed effect tends to infinity.

    `rounding_error`, `(p,)`, is the float64 rounding error of each column of x.
    """
    if isinstance(marginal.family, ExactGaussian):
        _check_noise(maximum.candidate.parameters.log_noise, standardization, rounding_error)
    elif standardization.effects_origin.size:
        _check_separation(marginal, maximum)


def _check_noise(log_noise: Array, standardization: Standardization, rounding_error: Array) -> None:
    if not log_noise.size:
        return
    scale = standardization.noise_unit * np.exp(log_noise)
    if ((log_noise < MIN_LOG_NOISE) | (scale < rounding_error)).any():
        raise RuntimeError(
            "The fit has not converged: the learned noise scale tends to zero, so `x` is constant "
            "or the model fits it exactly. Drop constant columns and any covariate that "
            "duplicates `x`, or pass `Gaussian(scale=...)`."
        )


def _check_separation(marginal: MarginalLikelihood, maximum: VerifiedMaximum) -> None:
    candidate = maximum.candidate
    # Shape parameters are excluded, because a valid fit can leave them poorly determined.
    is_location = candidate.get_location_mask()
    if not is_location.any():
        return
    curvature = maximum.curvature[np.ix_(is_location, is_location)]
    factor = compute_covariance_factor(curvature) @ candidate.directions[is_location]
    effects_factor = factor[:, candidate.parameters.get_slice("effects")].T
    loc_factor = factor[:, candidate.parameters.get_slice("loc")].T
    for block in marginal.blocks:
        eta_factor = block.fixed @ effects_factor + block.apply_design(loc_factor)
        if (np.linalg.norm(eta_factor * block.observed, axis=2) > MAX_PREDICTOR_ERROR).any():
            raise RuntimeError(
                "The fit has not converged: a fixed effect is infinite because of separation. Some "
                "columns of `fixed` identify rows in which `x` is always 0, or always at its "
                "maximum. Merge or drop the level of those rows, or drop the covariate."
            )
