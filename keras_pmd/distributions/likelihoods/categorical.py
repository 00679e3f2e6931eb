"""The categorical likelihood, for one-hot vectors or integer labels."""

import numpy as np
from keras import ops

from keras_pmd._arrays import Config, Nest, Tensor, get_namespace, to_numpy
from keras_pmd._checks import check_count
from keras_pmd._saving.serialization import register
from keras_pmd.distributions.likelihoods.base import sum_observed, zero_missing_values
from keras_pmd.distributions.likelihoods.binary import SoftmaxFamily

_MASKED_LOG_PROB = -1e4  # a finite substitute for log 0, because 0 · −∞ is NaN
_EXCLUDED_CLASS_LOGIT = -1e30  # below any real logit, so the softmax is exactly 0
_ONE_HOT_SUM_TOLERANCE = 1e-3  # allows for rounding error in soft labels


@register
class Categorical(SoftmaxFamily):
    """x ~ Categorical(output), with K class probabilities or logits on the output's last axis.

    The encoding of `x` is inferred from its shape. For an output with shape `(..., K)`, `x` holds
    one-hot vectors, `(..., K)`, or integer labels from 0 to K − 1, `(...)` or `(..., 1)`.

    Args:
        from_logits: Whether the decoder returns logits instead of probabilities.
        num_classes: K, if `x` holds labels. Only `PMDVAE.dense` needs it, to size the decoder.

    Attributes:
        num_labels: The inferred K if `x` holds labels, and `None` if it is one-hot.
        has_label_axis: Whether the labels have a last axis of length 1.

    Example:
        >>> vae = pmd.PMDVAE(encoder, decoder, pmd.likelihoods.Categorical(from_logits=True))
    """

    remedy = "Convert `x` to that encoding."

    def __init__(
        self, from_logits: bool = False, num_classes: int | None = None, **kwargs: object
    ) -> None:
        super().__init__(from_logits, **kwargs)
        if num_classes:
            num_classes = check_count("num_classes", num_classes, minimum=2)
        self.num_classes = num_classes
        self.num_labels: int | None = None
        self.has_label_axis = False
        self.support = _describe_encoding(self.num_labels)
        self._is_configured = False

    def check_shapes(
        self, row_shape: tuple[int, ...], output_shapes: list[tuple[int, ...]]
    ) -> None:
        num_labels = _infer_num_labels(row_shape, output_shapes)
        if num_labels is None:
            super().check_shapes(row_shape, output_shapes)
        if self.num_classes not in (None, num_labels):
            raise ValueError(
                f"With num_classes={self.num_classes}, `x` must hold labels and the decoder must "
                f"return {self.num_classes} values for each label. Received: rows of shape "
                f"{row_shape} and outputs of shape {output_shapes[0]}."
            )
        if self.built and self._is_configured and num_labels != self.num_labels:
            raise ValueError(
                f"`x` must be {self.support}, because this Categorical is already built for that "
                f"encoding. Received: `x` that is {_describe_encoding(num_labels)}. Create a "
                "separate likelihood for each model."
            )

    def configure_for_shapes(
        self, row_shape: tuple[int, ...], output_shapes: list[tuple[int, ...]]
    ) -> None:
        """Select the encoding of `x`, which determines how `log_density` interprets it."""
        self.num_labels = _infer_num_labels(row_shape, output_shapes)
        self.has_label_axis = self.num_labels is not None and len(row_shape) == len(
            output_shapes[0]
        )
        self.support = _describe_encoding(self.num_labels)
        self.linear = self.num_labels is None
        self._is_configured = True

    def is_linear(self, missing: bool) -> bool:
        return self.linear and not missing

    def has_class_axis(self) -> bool:
        return True

    def log_density(self, x: Tensor, output: Tensor) -> Tensor:
        log_p = self.compute_natural_parameter(output)
        if self.num_labels is None:
            return x * log_p
        labels = x[..., 0] if self.has_label_axis else x
        labels = ops.cast(ops.clip(labels, 0, self.num_labels - 1), "int32")
        one_hot = ops.cast(ops.one_hot(labels, self.num_labels), x.dtype)
        return ops.sum(one_hot * log_p, axis=-1, keepdims=self.has_label_axis)

    def compute_weighted_log_prob(
        self, x: Tensor, output: Nest, missing: bool, weights: Tensor
    ) -> Tensor:
        observed_log_prob = super().compute_weighted_log_prob(x, output, missing, weights)
        if self.num_labels or not missing:
            return observed_log_prob
        # If no observed entry of a one-hot vector is 1, the class is one of the missing entries.
        filled, is_observed = zero_missing_values(x[:, None], missing=True)
        log_p = self.compute_natural_parameter(output)
        missing_mass = ops.where(ops.all(is_observed, axis=-1), 0, 1 - ops.sum(filled, axis=-1))
        log_p_missing = ops.logsumexp(ops.where(is_observed, _MASKED_LOG_PROB, log_p), axis=-1)
        terms = missing_mass * log_p_missing
        if weights is not None:
            terms = terms * weights[..., 0]
        return observed_log_prob + sum_observed(terms, is_observed=None)

    def condition_on_observed(self, x: Tensor, output: Tensor) -> Tensor:
        if self.num_labels:
            return output
        filled, is_observed = zero_missing_values(x[:, None], missing=True)
        is_class_known = ops.sum(filled, axis=-1, keepdims=True) > 0.5
        is_possible = ops.where(is_class_known, filled > 0, ops.logical_not(is_observed))
        log_p = self.compute_natural_parameter(output)
        logits = ops.where(is_possible, log_p, _EXCLUDED_CLASS_LOGIT)
        return logits if self.from_logits else ops.softmax(logits)

    def compute_point_estimate(self, mean: Tensor) -> Tensor:
        xp = get_namespace(mean)
        labels = xp.argmax(mean, axis=-1)
        if self.num_labels is None:
            return xp.cast(labels[..., None] == xp.arange(mean.shape[-1]), mean.dtype)
        return xp.cast(labels[..., None] if self.has_label_axis else labels, mean.dtype)

    def find_invalid_values(self, x: Tensor) -> Tensor:
        if self.num_labels is not None:
            return (x < 0) | (x >= self.num_labels) | (x % 1 > 0)
        xp = get_namespace(x)
        observed_sum = xp.sum(xp.where(xp.isnan(x), 0, x), axis=-1, keepdims=True)
        is_too_large = observed_sum > 1 + _ONE_HOT_SUM_TOLERANCE
        # With a missing entry the sum is NaN, so the vector is exempt from the lower bound.
        is_too_small = xp.sum(x, axis=-1, keepdims=True) < 1 - _ONE_HOT_SUM_TOLERANCE
        return (x < 0) | is_too_large | is_too_small

    def draw(self, output: Tensor, rng: np.random.Generator) -> np.ndarray:
        with np.errstate(divide="ignore"):
            logits = to_numpy(output) if self.from_logits else np.log(to_numpy(output))
        # Gumbel-max sampling: the argmax of the perturbed logits is a categorical sample.
        return self.compute_point_estimate(logits + rng.gumbel(size=logits.shape))

    def get_config(self) -> Config:
        return {**super().get_config(), "num_classes": self.num_classes}


def _infer_num_labels(
    row_shape: tuple[int, ...], output_shapes: list[tuple[int, ...]]
) -> int | None:
    """Return the number of classes if the shapes imply integer labels, and `None` otherwise."""
    if len(output_shapes) != 1 or not output_shapes[0]:
        return None
    label_shape = output_shapes[0][:-1]
    num_classes = output_shapes[0][-1]
    has_label_axis = num_classes > 1 and row_shape == (*label_shape, 1)
    return num_classes if has_label_axis or row_shape == label_shape else None


def _describe_encoding(num_labels: int | None) -> str:
    if num_labels is None:
        return "one-hot along its last axis"
    return f"integer labels from 0 to {num_labels - 1}"
