"""Excludes missing target values from the Keras losses and metrics that a user compiles."""

from keras import ops

from keras_pmd._arrays import Nest, Tensor, map_arrays
from keras_pmd.distributions.likelihoods import Likelihood


def mask_loss_inputs(target: Nest, prediction: Nest) -> tuple[Nest, Nest]:
    """Set both to one constant at each missing value, which then contributes no gradient."""

    def replace_missing(values: Tensor, y_true: Tensor, y_pred: Tensor) -> Tensor:
        has_equal_rank = len(y_true.shape) == len(y_pred.shape)  # False for integer labels.
        constant = ops.stop_gradient(y_pred) if has_equal_rank else 0.0
        is_missing = ops.isnan(y_true)[(..., *[None] * (len(values.shape) - len(y_true.shape)))]
        return ops.where(is_missing, constant, values)

    return (
        map_arrays(replace_missing, target, target, prediction),
        map_arrays(replace_missing, prediction, target, prediction),
    )


def mask_metric_inputs(
    likelihood: Likelihood, target: Nest, prediction: Nest, row_weights: Tensor | None
) -> tuple[Nest, Nest, Nest]:
    """Return `(y_true, y_pred, sample_weight)` with one sample for each value or class vector.

    A missing value has weight 0. The other samples have their row's weight.
    """

    def compute_weights(y_true: Tensor, y_pred: Tensor, has_class_axis: bool) -> Tensor:
        is_missing = ops.isnan(y_true)
        if has_class_axis and len(y_true.shape) == len(y_pred.shape):
            is_missing = ops.any(is_missing, axis=-1)
        weights = 1 - ops.cast(is_missing, y_true.dtype)
        if row_weights is None:
            return weights
        return weights * row_weights[(..., *[None] * (len(weights.shape) - 1))]

    def add_reduction_axis(values: Tensor, has_class_axis: bool) -> Tensor:
        # Keras metrics reduce the last axis before they apply the weights.
        return values if has_class_axis else values[..., None]

    class_axes = likelihood.has_class_axis()
    weights = map_arrays(compute_weights, target, prediction, class_axes)
    target, prediction = mask_loss_inputs(target, prediction)
    return (
        map_arrays(add_reduction_axis, target, class_axes),
        map_arrays(add_reduction_axis, prediction, class_axes),
        weights,
    )
