"""The adaptive approximation of the posterior, and the importance samples drawn from it."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from keras_pmd._arrays import numpy_ops
from keras_pmd.inference.mirror import compute_ess
from keras_pmd.posterior.draws import GroupedDraws, resample_deterministically
from keras_pmd.posterior.proposal.mixture import StudentTMixture, Tail, merge_mixtures
from keras_pmd.posterior.proposal.mixture_fit import fit_diagonal_gaussian, fit_mixture, run_em
from keras_pmd.posterior.proposal.modes import NEGLIGIBLE_LOG_MASS
from keras_pmd.posterior.proposal.reparameterization_fit import fit_reparameterization
from keras_pmd.posterior.target import PosteriorTarget

# The defensive mixture has heavier tails than the fit, so that missing mass yields large weights.
_UNIFORM_WEIGHT = 0.05  # shared equally by the components
_BULK_WEIGHT = 0.85
_HEAVY_TAILS = (Tail(weight=0.11, df=3.0), Tail(weight=0.04, df=0.5))
_CONDITIONING_INFLATION = 2.5  # of the standard deviation of a conditioning coordinate
_CONDITIONING_WEIGHTS = np.array([0.75, 0.25])  # of the fitted and the inflated mixture
# The tail of a log-transformed parameter dominates its variance, so simple fits are inflated there.
_MAX_SIMPLE_COMPONENTS = 2
_MAX_INFLATED_COORDINATES = 4
_MIN_INFLATED_STD = 0.1  # a narrower log is close to linear
_BOUNDED_INFLATION = 3
_BOUNDED_INFLATION_WEIGHT = 0.15

_FIT_ESS = 1000  # with the term below, the ESS to which larger samples are thinned before EM
_FIT_ESS_PER_DIM = 40
_LOG_WEIGHT_RANGE = 12  # points further below the largest log weight do not affect the fit
_COMPARISON_EM_ITERATIONS = 4
_NUM_QUARTILE_POINTS = 500
# These tolerances, in nats per point, favor a reparameterization, which extrapolates better.
_REPARAMETERIZATION_TOLERANCE = 0.03
_TOLERANCE_PER_COMPONENT = 0.05

_MIN_POOLED_WEIGHT = 0.1  # added to each run's weight, because its evidence estimate is noisy


@dataclass(frozen=True)
class AdaptiveProposal:
    """A `mixture` that approximates the posterior in the coordinates of `target`."""

    target: PosteriorTarget
    mixture: StudentTMixture

    def make_defensive_mixture(self) -> StudentTMixture:
        """Return `mixture` with heavier tails, as the distribution to sample from."""
        prior = self.target.prior
        weights = np.exp(self.mixture.log_weights) + _UNIFORM_WEIGHT / self.mixture.num_components
        mixture = replace(self.mixture, log_weights=np.log(weights / weights.sum()))
        transforms = prior.reparameterization.transforms
        if transforms:
            indices = [transform.conditioning_index for transform in transforms]
            mixture = _inflate_conditioning_coordinates(mixture, indices)
        elif mixture.num_components <= _MAX_SIMPLE_COMPONENTS:
            mixture = _inflate_bounded_coordinates(mixture, prior.find_bounded_indices())
        # With df proportional to d, the bulk's weight variance is bounded in high dimensions.
        bulk = Tail(weight=_BULK_WEIGHT, df=2.0 * self.target.dim + 16)
        return replace(mixture, tails=(bulk, *_HEAVY_TAILS))

    @np.errstate(all="ignore")
    def draw_importance_sample(self, count: int, rng: np.random.Generator) -> GroupedDraws:
        """Draw `count` points from the defensive mixture, and weight them for the posterior."""
        mixture = self.make_defensive_mixture()
        points = mixture.sample(count, rng)
        log_weights = np.fmax(self.target.log_prob(points) - mixture.log_prob(points), -np.inf)
        return GroupedDraws(points[:, None], log_weights[:, None], is_independent=True)

    @np.errstate(all="ignore")
    def fit_points(self, points: np.ndarray, log_weights: np.ndarray) -> AdaptiveProposal:
        """Fit a new proposal to `(m, d)` points with `(m,)` log weights.

        The result uses a newly fitted reparameterization unless the current one is clearly better.
        """
        dim = self.target.dim
        points, log_weights = _thin_points(points, log_weights)
        mixture, score = run_em(self.mixture, points, log_weights, _COMPARISON_EM_ITERATIONS)
        current = self.target.prior.reparameterization
        base_points, log_jacobian = current.forward(points)
        candidate = fit_reparameterization(base_points, log_weights)
        if not (candidate.is_identity and current.is_identity):
            weights = numpy_ops.softmax(log_weights)
            new_points, new_log_jacobian = candidate.inverse(base_points)
            resampled = resample_deterministically(new_points, weights, _NUM_QUARTILE_POINTS)
            new_mixture, new_score = run_em(
                fit_diagonal_gaussian(resampled), new_points, log_weights, _COMPARISON_EM_ITERATIONS
            )
            new_score += weights @ (log_jacobian - new_log_jacobian)
            # The new fit has one component; each additional one overfits by about d² / (2 ESS).
            overfit = _TOLERANCE_PER_COMPONENT + dim**2 * (weights @ weights) / 2
            tolerance = (mixture.num_components - 1) * overfit + _REPARAMETERIZATION_TOLERANCE
            if new_score > score - tolerance:
                target = self.target.replace_reparameterization(candidate)
                return AdaptiveProposal(target, fit_mixture(new_mixture, new_points, log_weights))
        return AdaptiveProposal(self.target, fit_mixture(mixture, points, log_weights))


class PosteriorSample(NamedTuple):
    """Draws from the posterior, and the proposal in whose coordinates they lie."""

    proposal: AdaptiveProposal
    draws: GroupedDraws

    def compute_values(self) -> np.ndarray:
        """Map the draws to the user's units, `(groups · n, size)`."""
        return self.proposal.target.prior.constrain_points(self.draws.flat_points)

    def estimate_log_evidence(self) -> float:
        return self.draws.estimate_log_evidence()[0]


def pool_samples(samples: list[PosteriorSample]) -> AdaptiveProposal:
    """Fit one proposal to samples in the same coordinates, except those with negligible mass."""
    log_evidence = np.array([sample.estimate_log_evidence() for sample in samples])
    indices = np.flatnonzero(log_evidence > log_evidence.max() - NEGLIGIBLE_LOG_MASS / 2)
    kept = [samples[index] for index in indices]
    sample_weights = numpy_ops.softmax(log_evidence[indices]) + _MIN_POOLED_WEIGHT
    mixture = merge_mixtures([sample.proposal.mixture for sample in kept], sample_weights)
    points = np.concatenate([sample.draws.flat_points for sample in kept])
    log_weights = [
        sample.draws.normalize_log_weights() + np.log(weight)
        for sample, weight in zip(kept, sample_weights, strict=True)
    ]
    initial = AdaptiveProposal(samples[0].proposal.target, mixture)
    return initial.fit_points(points, np.concatenate(log_weights))


def _thin_points(points: np.ndarray, log_weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Drop points with negligible weight, and subsample the rest to bound the cost of EM."""
    sufficient_ess = _FIT_ESS + _FIT_ESS_PER_DIM * points.shape[1]
    stride = max(int(compute_ess(log_weights) / sufficient_ess), 1)
    indices = np.flatnonzero(log_weights > log_weights.max() - _LOG_WEIGHT_RANGE)[::stride]
    return points[indices], log_weights[indices]


def _inflate_conditioning_coordinates(
    mixture: StudentTMixture, indices: list[int]
) -> StudentTMixture:
    """Add a copy of each component that is wider along the coordinates at `indices`."""
    inflation = np.ones((mixture.means.shape[1], 1))
    inflation[indices] = _CONDITIONING_INFLATION
    inflated = replace(mixture, factors=inflation * mixture.factors)
    return merge_mixtures([mixture, inflated], _CONDITIONING_WEIGHTS)


def _inflate_bounded_coordinates(mixture: StudentTMixture, indices: np.ndarray) -> StudentTMixture:
    """Add a wider copy of each component for each of the widest coordinates at `indices`."""
    stds = np.linalg.norm(mixture.factors[:, indices], axis=2).max(0)
    count = min((stds > _MIN_INFLATED_STD).sum(), _MAX_INFLATED_COORDINATES)
    mixtures = [mixture]
    weights = [1.0]
    for index in indices[np.argsort(-stds)[:count]]:
        rows = mixture.factors[:, index]
        axis = rows[:, None] / np.linalg.norm(rows, axis=1)[:, None, None]
        increment = (_BOUNDED_INFLATION - 1) * mixture.factors @ axis.mT @ axis
        mixtures.append(replace(mixture, factors=mixture.factors + increment))
        weights.append(_BOUNDED_INFLATION_WEIGHT / count)
    return merge_mixtures(mixtures, np.array(weights))
