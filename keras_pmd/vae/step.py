"""The backend-independent computations of a PMDVAE's training and test steps."""

import keras
import numpy as np
from keras import ops

from keras_pmd._arrays import Tensor
from keras_pmd._data.validation import has_no_violations
from keras_pmd.layers import MixtureSampler
from keras_pmd.losses import LossTerms, PMDLoss
from keras_pmd.vae.data.batches import StepBatch
from keras_pmd.vae.data.spec import DataSpec
from keras_pmd.vae.joint import VAEJoint

# The metrics that a step reports besides `loss`, each with its `mode` for Keras' callbacks.
METRIC_MODES = {"reconstruction_loss": "min", "kl_loss": "min", "effective_particles": "max"}

type VariableValues = list[tuple[keras.Variable, Tensor]]


def compute_loss_terms(
    joint: VAEJoint,
    loss_layer: PMDLoss,
    sampler: MixtureSampler,
    batch: StepBatch,
    *,
    uses_encoder_draws: bool,
    training: bool,
) -> LossTerms:
    """Encode `batch`, draw z, and return each row's loss, which is NaN for an invalid batch.

    Args:
        joint: The model's networks and data specification.
        loss_layer: The model's loss.
        sampler: Draws z from the encoder's kernels.
        batch: The tensors of the step.
        uses_encoder_draws: Whether a z that the encoder returns replaces the draws of `sampler`.
        training: Whether to update running statistics and to record the batch for α.
    """
    is_valid = _record_input_violations(joint.spec, batch)
    if training and joint.mean_fill:
        x = joint.spec.get_target(batch.inputs) if batch.has_y else batch.target
        joint.mean_fill.update_means(x)
    mean, log_var, z = joint.run_encoder(batch.inputs, training)
    if log_var is not None and (z is None or not uses_encoder_draws):
        z = sampler([mean, log_var])
    kernel_parameters = () if log_var is None else (mean, log_var)
    terms = loss_layer(
        batch.target,
        joint.decoder,
        z,
        *kernel_parameters,
        sample_weight=batch.row_weights,
        cell_weights=batch.cell_weights,
        condition=joint.spec.get_condition(batch.inputs),
        training=training,
        return_terms=True,
    )
    return terms._replace(loss=ops.where(is_valid, terms.loss, np.nan))


def _record_input_violations(spec: DataSpec, batch: StepBatch) -> Tensor:
    """Run the checks that the loss layer does not, and return whether they all pass."""
    # Without `y`, x is the target, and the loss layer checks that it is finite.
    violations = list(spec.find_input_violations(batch.inputs, check_finite=batch.has_y))
    if not violations:
        return True
    counts = spec.validator.count_violations(violations)
    spec.validator.record_violations(counts)
    return has_no_violations(counts)


def update_trackers(
    trackers: list[keras.metrics.Mean], terms: LossTerms, row_weights: Tensor, alpha: Tensor
) -> None:
    """Update the metrics that `METRIC_MODES` names."""
    values = {
        "reconstruction_loss": row_weights * terms.reconstruction_loss,
        "kl_loss": row_weights * terms.kl_loss,
        "effective_particles": 1 / ops.sum(ops.square(alpha)),
    }
    for tracker in trackers:
        tracker.update_state(ops.stop_gradient(values[tracker.name]))


def flag_nonfinite_gradients(
    loss: Tensor, gradients: list[Tensor], optimizer: keras.optimizers.Optimizer
) -> Tensor:
    """Return `loss`, or NaN if any gradient is not finite."""
    if isinstance(optimizer, keras.optimizers.LossScaleOptimizer):
        return loss  # Dynamic loss scaling overflows by design, and skips those steps itself.
    squared_norm = sum(
        ops.sum(ops.square(ops.cast(g, loss.dtype))) for g in gradients if g is not None
    )
    return ops.where(ops.isfinite(squared_norm), loss, np.nan)


def copy_running_statistics(layers: list[keras.Layer]) -> VariableValues:
    """Copy the non-trainable weights that a training step of `layers` may update."""
    trainable_layers = [layer for layer in layers if layer.trainable]
    return [(v, ops.copy(v.value)) for a in trainable_layers for v in a.non_trainable_weights]


def revert_running_statistics(previous_values: VariableValues, loss: Tensor) -> None:
    """Restore `previous_values` unless `loss` is finite, so that an invalid batch has no effect."""
    for variable, previous_value in previous_values:
        variable.assign(ops.where(ops.isfinite(loss), variable.value, previous_value))
