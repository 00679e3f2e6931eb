"""The callbacks of a PMDVAE's `fit` and `evaluate`: their order, and recovery from errors."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Self

import keras

from keras_pmd._backends import BACKEND_NAME
from keras_pmd._interrupts import raise_pending_interrupt
from keras_pmd._networks.snapshot import VariableSnapshot
from keras_pmd.callbacks import Logs, PMDCallback
from keras_pmd.vae.step import METRIC_MODES

type Callbacks = keras.callbacks.Callback | Sequence[keras.callbacks.Callback] | None


class RestoreOnError(keras.callbacks.Callback):
    """A context manager and callback that keeps a model usable after a failed step.

    On JAX, Keras donates the variables' buffers to each step, so an error in the step loses them.
    They are then restored from the start of the epoch. On every backend, the callback also raises
    a deferred `KeyboardInterrupt` after each step.
    """

    def __init__(self, model: keras.Model) -> None:
        super().__init__()
        self.set_model(model)

    def __enter__(self) -> Self:
        self.snapshot = VariableSnapshot(self._list_donated_variables())
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        if error_type and not all(map(_is_readable, self._list_donated_variables())):
            self.snapshot.restore_values()

    def on_epoch_begin(self, epoch: int, logs: Logs = None) -> None:
        self.snapshot = VariableSnapshot(self._list_donated_variables())

    def on_train_batch_end(self, batch: int, logs: Logs = None) -> None:
        raise_pending_interrupt()

    def on_test_batch_end(self, batch: int, logs: Logs = None) -> None:
        raise_pending_interrupt()

    def _list_donated_variables(self) -> list[keras.Variable]:
        if BACKEND_NAME != "jax":
            return []
        model = self.model  # This property syncs the variables with the last completed step.
        optimizer_variables = getattr(getattr(model, "optimizer", None), "variables", ())
        return [*model.variables, *model.metrics_variables, *optimizer_variables]


def order_fit_callbacks(
    callbacks: Callbacks, restorer: RestoreOnError
) -> list[keras.callbacks.Callback]:
    """Return the `PMDCallback`s, or a default one, then `restorer`, then the other `callbacks`.

    In this order a checkpoint includes the updated α, and is never written after an invalid batch.
    """
    user_callbacks = keras.tree.flatten(getattr(callbacks, "callbacks", callbacks) or [])
    alpha_callbacks = [c for c in user_callbacks if isinstance(c, PMDCallback)]
    other_callbacks = [c for c in user_callbacks if not isinstance(c, PMDCallback)]
    return [*(alpha_callbacks or [PMDCallback()]), restorer, *other_callbacks]


@contextlib.contextmanager
def resolve_monitor_modes(callbacks: Sequence[keras.callbacks.Callback]) -> Iterator[None]:
    """Resolve `mode="auto"` within the context, for callbacks that monitor a PMDVAE's metric.

    Keras infers the mode only for `loss` and for compiled metrics, through private classes, and
    raises for any other metric. Each callback's `mode` is `"auto"` again on exit.
    """
    with contextlib.ExitStack() as stack:
        for callback in callbacks:
            metric_name = str(getattr(callback, "monitor", "")).removeprefix("val_")
            if metric_name in METRIC_MODES and getattr(callback, "mode", None) == "auto":
                stack.callback(setattr, callback, "mode", "auto")
                callback.mode = METRIC_MODES[metric_name]
        yield


def _is_readable(variable: keras.Variable) -> bool:
    try:
        return not variable.value.is_deleted()
    except TypeError:  # Keras sets the value to `None` for the duration of a step.
        return False
