"""The moments of each feature, accumulated over chunks of rows."""

import numpy as np


class FeatureMoments:
    """The running moments and range of each feature, ignoring NaN.

    Sums are taken about the first chunk's mean, so a large offset causes no cancellation.
    """

    def __init__(self) -> None:
        self.row_count = 0
        self._center = np.zeros(())
        self._power_sums = np.zeros(())  # (5, ...): the sums of the powers 0 to 4
        self._minimum = np.array(np.inf)
        self._maximum = np.array(-np.inf)

    def add_rows(self, x: np.ndarray) -> None:
        """Add the rows `x`, `(b, ...)`."""
        is_observed = np.isfinite(x)
        counts = is_observed.sum(0)
        chunk_mean = np.sum(x, 0, float, where=is_observed) / np.maximum(counts, 1)
        is_new = self._power_sums[0] == 0 if self.row_count else True
        self._center = np.where(is_new, chunk_mean, self._center)
        deviations = np.where(is_observed, x - self._center, 0)
        squares = np.square(deviations)
        sums = [
            a.sum(0) for a in (is_observed, deviations, squares, squares * deviations, squares**2)
        ]
        self._minimum = np.fmin(self._minimum, np.fmin.reduce(x))
        self._maximum = np.fmax(self._maximum, np.fmax.reduce(x))
        self._power_sums = self._power_sums + np.stack(sums)
        self.row_count += len(x)

    @property
    def mean(self) -> np.ndarray:
        """The mean, or 0 for a feature that was never observed."""
        return self._center + self._get_raw_moment(1)

    @property
    def variance(self) -> np.ndarray:
        return np.maximum(self._get_raw_moment(2) - self._get_raw_moment(1) ** 2, 0)

    @property
    def kurtosis(self) -> np.ndarray:
        """The standardized fourth moment, or 0 for a constant feature."""
        m1, m2, m3, m4 = map(self._get_raw_moment, range(1, 5))
        central = m4 - 4 * m1 * m3 + 6 * m1**2 * m2 - 3 * m1**4
        return np.divide(central, self.variance**2, np.zeros_like(m1), where=self.variance**2 > 0)

    @property
    def range(self) -> np.ndarray:
        return np.maximum(self._maximum - self._minimum, 0)

    def _get_raw_moment(self, power: int) -> np.ndarray:
        return self._power_sums[power] / np.maximum(self._power_sums[0], 1)
