"""Initial proposals: from the prior, from the Laplace approximation, and from a variational fit."""

from dataclasses import replace

import numpy as np

from keras_pmd.distributions.elliptical import GaussianFactors
from keras_pmd.inference.gaussians import fit_gaussians
from keras_pmd.posterior.proposal.adaptive import AdaptiveProposal
from keras_pmd.posterior.proposal.mixture import StudentTMixture
from keras_pmd.posterior.proposal.mixture_fit import fit_diagonal_gaussian
from keras_pmd.posterior.proposal.modes import (
    MAX_DENSE_HESSIAN_DIM,
    NEGLIGIBLE_LOG_MASS,
    ModeCandidates,
)
from keras_pmd.posterior.target import PosteriorTarget

_UNCONVERGED_PENALTY = 3  # nats; the Laplace mass of an unconverged iterate is unreliable
_NUM_VARIATIONAL_FITS = 4  # `fit_gaussians` has a loose tolerance, so it is restarted


def make_prior_proposal(target: PosteriorTarget) -> AdaptiveProposal:
    """Approximate the prior by a diagonal Gaussian."""
    return AdaptiveProposal(target, fit_diagonal_gaussian(target.prior.pilot_points))


def make_laplace_proposal(target: PosteriorTarget, modes: ModeCandidates) -> AdaptiveProposal:
    """Combine the modes' Laplace approximations, weighted by their mass."""
    if not len(modes.points):
        return make_prior_proposal(target)
    log_mass = modes.estimate_log_mass()
    if modes.is_converged.any():
        penalty = np.where(modes.is_converged, 0, _UNCONVERGED_PENALTY)
        log_mass = np.minimum(log_mass, log_mass[modes.is_converged].max() - penalty)
    indices = np.flatnonzero(log_mass > log_mass.max() - NEGLIGIBLE_LOG_MASS)
    mixture = StudentTMixture(log_mass, modes.points, modes.factors).select_components(indices)
    return AdaptiveProposal(target, mixture)


@np.errstate(all="ignore")
def fit_variational_proposal(
    proposal: AdaptiveProposal, rng: np.random.Generator
) -> AdaptiveProposal:
    """Refit the heaviest component by Gaussian variational inference.

    In a hierarchical model the mode is far from the typical set. Gradients determine a covariance
    from about 2 d draws, whereas weighted moments require about d².
    """
    target = proposal.target
    mixture = proposal.mixture
    if not target.has_gradient() and target.dim > MAX_DENSE_HESSIAN_DIM:
        return proposal
    index = np.array([mixture.log_weights.argmax()])
    gaussian = GaussianFactors(mixture.means[index], mixture.factors[index])

    def compute_value_and_gradient(
        _: np.ndarray, batch: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        (points,) = batch
        if target.has_gradient():
            gradient = target.compute_gradient(points)
        else:
            gradient = target.estimate_gradient(points, gaussian.factor[0])
        return target.log_prob(points)[None], gradient[None]

    for _ in range(_NUM_VARIATIONAL_FITS):
        gaussian = fit_gaussians(compute_value_and_gradient, index, gaussian, rng)
    means = mixture.means.copy()
    means[index] = gaussian.mean
    factors = mixture.factors.copy()
    factors[index] = gaussian.factor
    return AdaptiveProposal(target, replace(mixture, means=means, factors=factors))
