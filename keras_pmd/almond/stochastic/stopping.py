"""Rules that reduce the learning rate on a plateau, and decide when training has converged."""

from abc import ABC, abstractmethod
from collections.abc import Callable

import numpy as np

from keras_pmd.almond.stochastic.optimizer import TiedAdam

NUM_PLATEAUS = 3  # training ends on this plateau

MAX_DRIFT_ROUNDS = 13  # every later round counts as a plateau
MIN_DRIFT_COSINE = 0.2  # between consecutive displacements; noise alone gives about 0
MIN_DRIFT = 0.15  # the mean displacement per step, as a fraction of the learning rate

MAX_VALIDATION_ROUNDS = 500
# A round is a plateau if its gain, in nats, is below either of these.
MIN_GAIN_PER_EXAMPLE = 1e-3
MIN_GAIN_PER_VALUE = 1e-4


class StopRule(ABC):
    """Monitors one training run, and holds its result."""

    def __init__(self) -> None:
        self.num_rounds = 0
        self.num_plateaus = 0

    @property
    def has_converged(self) -> bool:
        return self.num_plateaus == NUM_PLATEAUS

    def record_round(self, optimizer: TiedAdam, average: np.ndarray, num_steps: int) -> None:
        """Record a round's averaged weights, and reduce the learning rate on a plateau."""
        self.num_rounds += 1
        if self._detect_plateau(optimizer, average, num_steps):
            self.num_plateaus += 1
            optimizer.reduce_learning_rate()

    def get_logs(self) -> dict[str, float]:
        """Return the metrics of the last round."""
        return {}

    def check_round_limit(self) -> None:  # noqa: B027
        """Raise if training may not continue."""

    @abstractmethod
    def get_result(self, *, is_interrupted: bool) -> np.ndarray:
        """Return the final weights."""

    @abstractmethod
    def _detect_plateau(self, optimizer: TiedAdam, average: np.ndarray, num_steps: int) -> bool:
        """Update the rule's state, and return whether the round made no progress."""


class DriftStopRule(StopRule):
    """For few parameters: a plateau is a round in which they no longer drift in one direction."""

    def __init__(self) -> None:
        super().__init__()
        self._averages: list[np.ndarray] = []
        self._previous_free: np.ndarray | float = 0.0
        self._previous_drift: np.ndarray | None = None

    def get_result(self, *, is_interrupted: bool) -> np.ndarray:
        if is_interrupted:
            return self._averages[-1]
        return (self._averages[-1] + self._averages[-2]) / 2

    def _detect_plateau(self, optimizer: TiedAdam, average: np.ndarray, num_steps: int) -> bool:
        drift = (optimizer.free - self._previous_free) / (optimizer.rate_factor * num_steps)
        is_uncorrelated = False
        if self._previous_drift is not None:
            norms = np.linalg.norm(drift) * np.linalg.norm(self._previous_drift)
            is_uncorrelated = drift @ self._previous_drift < MIN_DRIFT_COSINE * norms
        self._averages.append(average)
        self._previous_free = optimizer.free
        self._previous_drift = drift
        is_slow = np.abs(drift).max() < MIN_DRIFT
        return bool(is_uncorrelated or is_slow or self.num_rounds > MAX_DRIFT_ROUNDS)


class ValidationStopRule(StopRule):
    """For networks: a plateau is a round that does not improve the held-out score.

    Args:
        score_fn: Maps weights to the held-out score, in nats per example.
        initial_vector: The weights before training.
        values_per_example: The number of observed values in an example.
        min_improvement: The result is `initial_vector` unless the best score exceeds its score by
            more than this.
    """

    def __init__(
        self,
        score_fn: Callable[[np.ndarray], float],
        initial_vector: np.ndarray,
        values_per_example: int,
        min_improvement: float = 0.0,
    ) -> None:
        super().__init__()
        self._score_fn = score_fn
        self._min_gain = max(MIN_GAIN_PER_EXAMPLE, MIN_GAIN_PER_VALUE * values_per_example)
        self._initial_vector = initial_vector
        self._best_vector = initial_vector
        self._best_score = np.fmax(score_fn(initial_vector), -np.inf)  # NaN becomes −∞
        self._last_score = self._best_score
        self._required_score = self._best_score + min_improvement

    def get_logs(self) -> dict[str, float]:
        return {"val_loss": -self._last_score}

    def check_round_limit(self) -> None:
        if self.num_rounds >= MAX_VALIDATION_ROUNDS:
            raise RuntimeError(
                "The fit has not converged: the held-out likelihood is still rising after "
                f"{MAX_VALIDATION_ROUNDS} rounds, so it may be unbounded. Check `x` for constant "
                "or duplicate columns, and pass a `likelihood` with a fixed scale."
            )

    def get_result(self, *, is_interrupted: bool) -> np.ndarray:
        has_improved = self._best_score > self._required_score
        return self._best_vector if has_improved else self._initial_vector

    def _detect_plateau(self, optimizer: TiedAdam, average: np.ndarray, num_steps: int) -> bool:
        self._last_score = self._score_fn(average)
        has_progressed = self._last_score > self._best_score + self._min_gain
        if self._last_score > self._best_score:
            self._best_vector = average
            self._best_score = self._last_score
        return not has_progressed
