"""Weighted draws in independent groups, whose variation estimates the Monte Carlo error."""

from typing import NamedTuple

import numpy as np

from keras_pmd._arrays import numpy_ops
from keras_pmd.inference.mirror import compute_ess
from keras_pmd.inference.resampling import resample_systematic

_MIN_WEIGHT = 1e-20  # draws with smaller weights are ignored, because their values may overflow


class GroupedDraws(NamedTuple):
    """Draws from importance sampling or SMC. Each group's mean weight estimates the evidence.

    Attributes:
        points: Shape `(groups, n, d)`. In importance sampling, each draw is its own group.
        log_weights: Unnormalized, `(groups, n)`.
        is_independent: Whether these are importance samples, whose weights are comparable across
            groups. SMC particles are equally weighted, and `log_weights` is their log evidence.
    """

    points: np.ndarray
    log_weights: np.ndarray
    is_independent: bool

    @property
    def flat_points(self) -> np.ndarray:
        """The points of all groups, `(groups · n, d)`."""
        return self.points.reshape(-1, self.points.shape[2])

    def normalize_log_weights(self) -> np.ndarray:
        """Compute the normalized log weights of `flat_points`, `(groups · n,)`."""
        log_weights = self.log_weights if self.is_independent else np.zeros_like(self.log_weights)
        return numpy_ops.log_softmax(log_weights.ravel())

    def concatenate_groups(self, other: GroupedDraws) -> GroupedDraws:
        """Combine two importance samples from the same proposal."""
        return GroupedDraws(
            np.concatenate([self.points, other.points]),
            np.concatenate([self.log_weights, other.log_weights]),
            is_independent=True,
        )

    def resample_rows(self, rows: np.ndarray, count: int) -> np.ndarray:
        """Select `count` of the `(groups · n, k)` rows in proportion to the draws' weights."""
        return resample_deterministically(rows, np.exp(self.normalize_log_weights()), count)

    def compute_ess_fraction(self) -> float:
        """Compute the effective sample size per draw, which is 0 if all weights are zero."""
        if not np.isfinite(self.log_weights).any():
            return 0.0
        return float(compute_ess(self.log_weights.ravel())) / self.log_weights.size

    def compute_log_perplexity(self) -> float:
        """Compute −KL(weights ‖ uniform), a measure of fit that is less noisy than the ESS."""
        log_weights = self.normalize_log_weights()
        finite = log_weights[np.isfinite(log_weights)]
        return float(-np.exp(finite) @ finite - np.log(len(log_weights)))

    def compute_median_log_weight(self) -> float:
        """Compute the median log weight, which approaches the log evidence as the fit improves."""
        return float(np.median(self.log_weights))

    def estimate_log_evidence(self) -> tuple[float, float]:
        """Return the log evidence and its standard error."""
        num_groups, group_size = self.log_weights.shape
        group_log_evidence = numpy_ops.logsumexp(self.log_weights) - np.log(group_size)
        log_evidence = float(numpy_ops.logsumexp(group_log_evidence) - np.log(num_groups))
        if self.is_independent:
            std = np.exp(group_log_evidence - log_evidence).std(ddof=1)  # the delta method
        else:
            std = group_log_evidence.std(ddof=1)
        return log_evidence, float(std / np.sqrt(num_groups))

    def estimate_mean(self, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the mean of `(groups · n, k)` values and its standard error, each `(k,)`."""
        num_groups = len(self.points)
        weights = np.exp(self.normalize_log_weights())
        values = np.where(weights[:, None] > _MIN_WEIGHT, values, 0)
        mean = weights @ values
        residuals = weights[:, None] * (values - mean)
        group_residuals = residuals.reshape(num_groups, -1, len(mean)).sum(1)
        variance = np.square(group_residuals).sum(0) * num_groups / (num_groups - 1)
        return mean, np.sqrt(variance)


def resample_deterministically(rows: np.ndarray, weights: np.ndarray, count: int) -> np.ndarray:
    """Select `count` rows by systematic resampling with a fixed offset."""
    return rows[resample_systematic(weights, count, np.array([0.5]))]
