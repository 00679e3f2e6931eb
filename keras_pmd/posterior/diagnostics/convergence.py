"""Tests whether groups of draws agree with each other and with an earlier run."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from keras_pmd.posterior.draws import GroupedDraws
from keras_pmd.posterior.priors.reparameterization import Reparameterization
from keras_pmd.posterior.proposal.adaptive import PosteriorSample
from keras_pmd.posterior.proposal.modes import find_modes

# Multiples of the tolerance. The log evidence of SMC is much noisier than its moments.
_EVIDENCE_ERROR_FACTOR = 5
_MOMENT_DRIFT_FACTOR = 2
_SMC_EVIDENCE_DRIFT_FACTOR = 8
# A change is significant beyond these numbers of standard errors. Many moments are tested at once.
_MOMENT_Z_THRESHOLD = 3.5
_EVIDENCE_Z_THRESHOLD = 3

# Robust moments let a posterior without a finite variance converge.
_NUM_REFERENCE_DRAWS = 1000
_WINSORIZING_QUANTILES = (0.002, 0.998)
_HUBER_THRESHOLD = 4  # standard deviations, beyond which the squared score grows linearly

_MIN_MISSED_LOG_WEIGHT = 4  # a mode with a larger normalized importance weight was not sampled


class ConvergenceCheck(NamedTuple):
    """Diagnostics that return a description of the failure, or `None` on success.

    Attributes:
        tolerance: The largest standard error of a moment, in posterior standard deviations.
        watch: Maps values to the quantities that must converge; the values by default.
    """

    tolerance: float
    watch: Callable[[np.ndarray], np.ndarray] | None

    def find_imprecision(self, sample: PosteriorSample) -> str | None:
        """Compare the standard errors of the moments and the log evidence with the tolerance."""
        values = sample.compute_values()
        if self.watch is not None:
            values = self.watch(values)
        reference = sample.draws.resample_rows(values, _NUM_REFERENCE_DRAWS)
        moment_error = _estimate_robust_moments(sample.draws, values, reference)[1].max()
        if not moment_error <= self.tolerance:  # NaN also fails
            return f"a moment has a standard error of {moment_error:.2f} standard deviations"
        evidence_error = sample.draws.estimate_log_evidence()[1]
        if not evidence_error <= _EVIDENCE_ERROR_FACTOR * self.tolerance:
            return f"the log evidence has a standard error of {evidence_error:.2f}"
        return None

    def find_drift(self, sample: PosteriorSample, previous: PosteriorSample | None) -> str | None:
        """Test whether a moment or the log evidence differs significantly from `previous`."""
        if previous is None:
            return "no second run has confirmed the first"
        return self._find_moment_drift(sample, previous) or self._find_evidence_drift(
            sample.draws, previous.draws
        )

    def _find_moment_drift(self, sample: PosteriorSample, previous: PosteriorSample) -> str | None:
        values = self._compute_monitored_values(sample)
        reference = sample.draws.resample_rows(values, _NUM_REFERENCE_DRAWS)
        moments, errors = _estimate_robust_moments(sample.draws, values, reference)
        previous_moments, previous_errors = _estimate_robust_moments(
            previous.draws, self._compute_monitored_values(previous), reference
        )
        changes = np.abs(moments - previous_moments)
        noise = _MOMENT_Z_THRESHOLD * np.hypot(errors, previous_errors)
        if (changes > np.maximum(noise, _MOMENT_DRIFT_FACTOR * self.tolerance)).any():
            return f"a moment changed by {changes.max():.2f} standard deviations between runs"
        return None

    def _find_evidence_drift(self, draws: GroupedDraws, previous: GroupedDraws) -> str | None:
        log_evidence, error = draws.estimate_log_evidence()
        previous_log_evidence, previous_error = previous.estimate_log_evidence()
        change = abs(log_evidence - previous_log_evidence)
        noise = _EVIDENCE_Z_THRESHOLD * np.hypot(error, previous_error)
        factor = 1 if draws.is_independent else _SMC_EVIDENCE_DRIFT_FACTOR
        if change > max(noise, factor * self.tolerance):
            return f"the log evidence changed by {change:.2f} between runs"
        return None

    def _compute_monitored_values(self, sample: PosteriorSample) -> np.ndarray:
        """Include the unconstrained coordinates, which reveal a drift into a funnel's neck."""
        values = sample.compute_values()
        if self.watch is not None:
            return self.watch(values)
        reparameterization = sample.proposal.target.prior.reparameterization
        return np.column_stack([values, reparameterization.forward(sample.draws.flat_points)[0]])


@np.errstate(all="ignore")
def estimate_missing_mass(sample: PosteriorSample, rng: np.random.Generator) -> float:
    """Repeat the mode search, and return the mass of the unsampled modes over the evidence.

    Each run starts from the result of the previous one, so `find_drift` cannot detect such modes.
    """
    target = sample.proposal.target
    modes = find_modes(target.replace_reparameterization(Reparameterization()), rng)
    if not modes.is_converged.any():
        return 0.0
    log_evidence = sample.estimate_log_evidence()
    points = target.prior.reparameterization.inverse(modes.points)[0]
    log_proposal = sample.proposal.make_defensive_mixture().log_prob(points)
    log_weights = target.log_prob(points) - log_evidence - log_proposal
    is_missed = modes.is_converged & (log_weights > _MIN_MISSED_LOG_WEIGHT)
    return float(np.exp(modes.estimate_log_mass() - log_evidence)[is_missed].sum())


@np.errstate(all="ignore")
def _estimate_robust_moments(
    draws: GroupedDraws, values: np.ndarray, reference: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Estimate the first and half of the second moments of winsorized z-scores.

    Args:
        draws: The weights and the groups.
        values: The quantities at the draws, `(groups · n, k)`.
        reference: Equally weighted values that define the z-scores, `(r, k)`.

    Returns:
        The moments and their standard errors, each `(2 k,)`.
    """
    low, high = np.quantile(reference, _WINSORIZING_QUANTILES, axis=0)
    reference = np.clip(reference, low, high)
    std = np.where(low < high, reference.std(0), 1)
    scores = (np.clip(values, low, high) - reference.mean(0)) / std
    half_squares = np.minimum(scores**2, _HUBER_THRESHOLD * np.abs(scores)) / 2
    return draws.estimate_mean(np.column_stack([scores, half_squares]))
