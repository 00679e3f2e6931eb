"""The callback that updates α after each batch."""

import math
import threading
from collections.abc import Callable

import keras
import numpy as np

from keras_pmd._arrays import make_zero_batch, to_density_dtype, to_numpy
from keras_pmd._backends import BACKEND_NAME, backend
from keras_pmd._checks import check_number
from keras_pmd._networks.introspection import find_sublayers
from keras_pmd._networks.snapshot import VariableSnapshot
from keras_pmd.inference.mirror import update_log_weights
from keras_pmd.inference.objectives import compute_alpha_score
from keras_pmd.losses import PMDLoss

type Logs = dict[str, float] | None


class PMDCallback(keras.callbacks.Callback):
    """Takes a mirror step on the α of every trainable `PMDLoss` in the model, after each batch.

        log α ← log_softmax((1 − γ) · log α + γ · score)

    It also raises the errors that a compiled step has recorded for invalid batches.

    Args:
        step_size: γ in [0, 1]: a number, or a Keras schedule, which is called with the number of
            batches that the layer saw before the current one.

    Attributes:
        history: α of the model's first `PMDLoss` at the end of each epoch, each `(m,)`.

    Example:
        >>> callback = pmd.PMDCallback(step_size=0.01)
        >>> vae.fit(x, epochs=2, verbose=0, callbacks=[callback]).epoch
        [0, 1]
        >>> callback.history[-1].shape
        (10,)
    """

    def __init__(self, step_size: float | Callable[[int], float] = 0.01) -> None:
        super().__init__()
        self.step_size = step_size
        self._get_step_size(0)
        self.history: list[np.ndarray] = []
        self._loss_layers: list[PMDLoss] = []
        self._has_pending_update = False
        self._snapshot: VariableSnapshot | None = None

    def step(self, layer: PMDLoss) -> None:
        """Update α from the layer's last training batch. Call it in a custom training loop.

        A second call for the same batch has no effect.

        Args:
            layer: A built `PMDLoss`.
        """
        rows = layer.batch_buffer.consume_rows()
        if not rows.is_valid:
            self._raise_recorded_violations(layer)
        if not (layer.trainable and len(rows.log_weights)):
            return
        # Reading the step count costs a backend call, which only a schedule needs.
        step_index = _get_step_count(layer) - 1 if callable(self.step_size) else 0
        step_size = self._get_step_size(step_index)
        if step_size:
            score = compute_alpha_score(
                layer.objective, rows.log_alpha, rows.log_weights, rows.row_weights
            )
            log_alpha = update_log_weights(rows.log_alpha, score, step_size)
            backend.write_variable(layer.alpha, np.exp(log_alpha).astype(layer.dtype))

    def on_train_begin(self, logs: Logs = None) -> None:
        unbuilt_layers = [layer for layer in self._find_loss_layers() if not layer.built]
        if unbuilt_layers and BACKEND_NAME == "jax":
            _build_through_compute_loss(self.model, unbuilt_layers)
        # The decoder's weights may have been assigned since the last step.
        for layer in self._find_loss_layers():
            if layer.lattice_cache is not None:
                layer.lattice_cache.invalidate_points()

    def on_epoch_begin(self, epoch: int, logs: Logs = None) -> None:
        # `BackupAndRestore` may change the step count after `on_train_begin`.
        self._training_thread = threading.current_thread()
        self._loss_layers = self._find_loss_layers()
        self._initial_steps = {id(layer): _get_step_count(layer) for layer in self._loss_layers}
        self._has_seen_batch = False
        # In a custom step, NaN reaches the encoder before the loss can reject the batch.
        if not all(layer.step_is_guarded for layer in self._loss_layers):
            self._snapshot = VariableSnapshot(self._get_variables())

    def on_train_batch_begin(self, batch: int, logs: Logs = None) -> None:
        self._apply_pending_update()
        self._has_pending_update = True

    def on_train_batch_end(self, batch: int, logs: Logs = None) -> None:
        is_first_batch = not self._has_seen_batch
        self._has_seen_batch = True
        # Keras may call this hook on another thread. The next hook then applies the update.
        if threading.current_thread() is not self._training_thread:
            return
        loss = np.sum((logs or {}).get("loss", 0))
        self._apply_pending_update(is_loss_finite=math.isfinite(loss))
        # The first step may have created variables, such as the optimizer's.
        if is_first_batch and self._snapshot and len(self._snapshot) < len(self._get_variables()):
            self._snapshot = VariableSnapshot(self._get_variables())

    def on_test_begin(self, logs: Logs = None) -> None:
        self._apply_pending_update()

    def on_test_end(self, logs: Logs = None) -> None:
        for layer in self._find_loss_layers():
            layer.validator.raise_recorded_violations()

    def on_epoch_end(self, epoch: int, logs: Logs = None) -> None:
        self._apply_pending_update()
        if not self._has_seen_batch:
            raise ValueError("The training data must have at least one row. Received: no batches.")
        if not self._loss_layers:
            raise ValueError(
                "PMDCallback needs a model that holds a `PMDLoss`. Received: model "
                f"{self.model.name!r}, which has none. Assign the layer to a model attribute."
            )
        for layer in self._loss_layers:
            self._check_epoch(layer)
        if self._loss_layers[0].built:
            alpha = to_numpy(self._loss_layers[0].alpha.value).copy()
            self.history.append(alpha)
            if logs is not None:
                logs.setdefault("effective_particles", float(1 / np.square(alpha).sum()))

    def on_train_end(self, logs: Logs = None) -> None:
        self._snapshot = None

    def _get_step_size(self, step_index: int) -> float:
        value = float(self.step_size(step_index)) if callable(self.step_size) else self.step_size
        return check_number("step_size", value, 0, 1)

    def _find_loss_layers(self) -> list[PMDLoss]:
        return [layer for layer in find_sublayers(self.model) if isinstance(layer, PMDLoss)]

    def _get_optimizer_variables(self) -> list[keras.Variable]:
        return list(getattr(self.model.optimizer, "variables", ()))

    def _get_variables(self) -> list[keras.Variable]:
        return [*self.model.variables, *self._get_optimizer_variables()]

    def _apply_pending_update(self, is_loss_finite: bool = True) -> None:
        if not self._has_pending_update:
            return
        self._has_pending_update = False
        # On JAX, reading this property synchronizes the variables with the last step.
        self.model  # noqa: B018
        self._loss_layers = self._loss_layers or self._find_loss_layers()
        for layer in self._loss_layers:
            if layer.built:
                if not is_loss_finite:
                    self._raise_recorded_violations(layer)
                self.step(layer)

    def _check_epoch(self, layer: PMDLoss) -> None:
        """Raise for violations that the buffer did not report, and if α was never updated."""
        # The epoch's last gradient has not affected any loss value yet.
        if self._has_corrupt_variables():
            layer.validator.record_divergence(False)
        self._raise_recorded_violations(layer)
        if layer.trainable and _get_step_count(layer) == self._initial_steps.get(id(layer), 0):
            raise ValueError(
                f"α of {layer.name!r} was not updated in a whole epoch, because the layer was "
                "never called in training mode. Pass `training=True` to it in `train_step` or "
                "`compute_loss`, or set its `trainable = False` to freeze α."
            )

    def _raise_recorded_violations(self, layer: PMDLoss) -> None:
        try:
            layer.validator.raise_recorded_violations()
        except ValueError:
            self._restore_corrupt_variables()
            if layer.built:
                layer.batch_buffer.clear_values()
            layer.validator.reset_counts()
            raise

    def _has_corrupt_variables(self) -> bool:
        return self._snapshot is not None and self._snapshot.has_new_nan(self._get_variables())

    def _restore_corrupt_variables(self) -> None:
        """Restore the variables of the epoch's start if an invalid batch left NaN in them."""
        if self._snapshot is None or not self._has_corrupt_variables():
            return
        # The optimizer may have been built after the snapshot was taken.
        for variable in self._get_optimizer_variables():
            variable.assign(np.nan_to_num(variable.numpy()))
        self._snapshot.restore_values()


def _build_through_compute_loss(model: keras.Model, layers: list[PMDLoss]) -> None:
    """Build `layers` before the first step, in which JAX cannot create variables.

    Keras builds only the layers that the model's `call` uses.
    """
    trainable_count = len(model.trainable_variables)
    input_shape = (model.get_build_config() or {}).get("input_shape")
    if input_shape:
        x = to_density_dtype(make_zero_batch(input_shape))
        model.compute_loss(x, x, model(x), training=False)
    if len(model.trainable_variables) > trainable_count or not all(a.built for a in layers):
        raise ValueError(
            "On JAX, each `PMDLoss` must have its weights before `fit`. Received: layers "
            f"{[layer.name for layer in layers]}, which the model's `call` does not build. Add "
            "`pmd_loss.build((None, *row_shape), (None, m, d))` to the model's `__init__`."
        )
    # A row of zeros may lie outside the likelihood's support.
    for layer in layers:
        layer.validator.reset_counts()


def _get_step_count(layer: PMDLoss) -> int:
    return int(layer.step.numpy()) if layer.built else 0
