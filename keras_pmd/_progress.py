"""Progress reporting for long computations, with one meaning of `verbose`."""

import time
from collections.abc import Mapping

import keras

from keras_pmd._arrays import Verbose

AUTO_DELAY_SECONDS = 2.0  # with verbose="auto", shorter computations print nothing


class ProgressReporter:
    """Reports the progress of one computation, as a progress bar or as one line per round.

    Args:
        verbose: 0 prints nothing, any other integer prints from the start, and `"auto"` prints
            once the computation has run for `AUTO_DELAY_SECONDS`.
        total: Number of work units in the progress bar, or `None` if it is unknown.
        unit_name: Singular name of a work unit, such as `"row"`.
    """

    def __init__(self, verbose: Verbose, total: int | None = None, unit_name: str = "step") -> None:
        self._verbose = verbose
        self._start_time = time.monotonic()
        self._completed_count = 0
        self._is_finished = False
        # With no stateless metrics, the bar shows each metric's latest value, not its average.
        self._bar = keras.utils.Progbar(total, unit_name=unit_name, stateless_metrics=[])

    @property
    def is_enabled(self) -> bool:
        """Whether progress is printed at the current time."""
        if self._verbose == "auto":
            return time.monotonic() - self._start_time > AUTO_DELAY_SECONDS
        return bool(self._verbose)

    def advance_bar(self, count: int = 1, metrics: Mapping[str, float] | None = None) -> None:
        """Add `count` completed units to the bar, which finishes when it reaches `total`."""
        self._completed_count += count
        self._is_finished = self._completed_count == self._bar.target
        if self.is_enabled:
            values = list(metrics.items()) if metrics else None
            self._bar.update(self._completed_count, values, finalize=self._is_finished)

    def finish_bar(self) -> None:
        """Draw the bar as complete, when `total` is unknown or the computation stopped early."""
        if self.is_enabled and not self._is_finished:
            self._bar.update(self._bar.target or self._completed_count, finalize=True)
        self._is_finished = True

    def print_metrics(self, label: str, metrics: Mapping[str, float]) -> None:
        """Print one line in the format `label - name: value - name: value`."""
        if self.is_enabled:
            fields = [f"{name}: {value:.4f}" for name, value in metrics.items()]
            print(" - ".join([label, *fields]), flush=True)
