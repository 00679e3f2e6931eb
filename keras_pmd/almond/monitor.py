"""Reports the rounds of a fit to the user, and to Keras callbacks as epochs."""

from collections.abc import Callable, Sequence
from typing import Self

import keras

from keras_pmd._arrays import Verbose
from keras_pmd._progress import ProgressReporter


class FitMonitor:
    """A context manager around one call of `fit`.

    Attributes:
        final_loss: The `loss` that `on_train_end` receives.
    """

    def __init__(
        self,
        model: keras.Model,
        callbacks: Sequence[keras.callbacks.Callback] | None,
        verbose: Verbose,
    ) -> None:
        self.final_loss = float("nan")
        self._model = model
        self._reporter = ProgressReporter(verbose)
        self._has_user_callbacks = bool(callbacks)
        self._callbacks = keras.callbacks.CallbackList(callbacks, add_history=True, model=model)
        self._callbacks.set_params({"verbose": 0, "epochs": None, "steps": None})
        self._epoch = 0

    def __enter__(self) -> Self:
        self._model.stop_training = False
        self._callbacks.on_train_begin()
        return self

    def __exit__(self, error_type: type | None, *_: object) -> None:
        if error_type is None:
            self._callbacks.on_train_end({"loss": self.final_loss})

    @property
    def is_stopped(self) -> bool:
        """Whether a callback has set `stop_training`."""
        return bool(self._model.stop_training)

    def report_round(
        self, stage: str, logs: dict[str, float], update_model: Callable[[], None]
    ) -> bool:
        """Report one round as an epoch, and return `is_stopped`.

        Args:
            stage: The label of the printed line.
            logs: The round's metrics.
            update_model: Stores the round's result in the model, so that callbacks can query it.
                It is called only if the user has passed callbacks.
        """
        self._callbacks.on_epoch_begin(self._epoch)
        if self._has_user_callbacks:
            update_model()
        self._reporter.print_metrics(stage, logs)
        self._callbacks.on_epoch_end(self._epoch, logs)
        self._epoch += 1
        return self.is_stopped
