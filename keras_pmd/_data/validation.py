"""Detects invalid values, eagerly in NumPy arrays and by counting inside a compiled step."""

from __future__ import annotations  # Keras and `inspect` evaluate annotations at run time.

import enum
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, NamedTuple

import keras
import numpy as np
from keras import ops, tree

from keras_pmd._arrays import Nest, Tensor, get_density_dtype, get_namespace, map_arrays, to_numpy

if TYPE_CHECKING:
    from keras_pmd.distributions.likelihoods import Likelihood

MAX_MAGNITUDE = 1e15  # Sums of the squares of larger values overflow float32.


class ViolationKind(enum.IntEnum):
    """The violated constraint. The value is its index in `BatchValidator.counts`."""

    NAN = 0
    INFINITY = 1
    SUPPORT = 2
    DECODER_OUTPUT = 3
    SAMPLE_WEIGHT = 4
    CONDITION = 5
    EMBEDDING_ID = 6
    EXPOSURE = 7
    DIVERGENCE = 8


class Violation(NamedTuple):
    """The result of one check. `mask` is true where `values` violates the constraint `kind`."""

    kind: ViolationKind
    values: Tensor
    mask: Tensor


class BatchValidator(keras.layers.Layer):
    """Checks data against a likelihood, and builds the error messages.

    A compiled step cannot raise. It adds its violation counts to the variable `counts`, and
    `raise_recorded_violations` raises after the step.

    Args:
        likelihood: Defines the support of the data and the range of the decoder's output.
        allow_missing: Whether NaN is a valid data value.
        argument: The name of the data in error messages.
    """

    def __init__(self, likelihood: Likelihood, allow_missing: bool, argument: str = "x") -> None:
        super().__init__(dtype=get_density_dtype(), name="validator")
        # The closure stops Keras from tracking the likelihood, whose weights belong to the loss.
        self._get_likelihood = lambda: likelihood
        self.allow_missing = allow_missing
        self.argument = argument
        self.counts = self.add_weight(
            (len(ViolationKind),),
            "zeros",
            trainable=False,
            autocast=False,
            aggregation="sum",
            name="counts",
        )
        self.built = True

    @property
    def has_uniform_support(self) -> bool:
        """Whether every value of an array of the data has the same support."""
        return self._get_likelihood().has_uniform_support()

    def find_violations(
        self, x: Nest, support: bool = True, weights: Nest = None, condition: Nest = None
    ) -> Iterator[Violation]:
        """Check `x`, `weights` and `condition`. `support` adds the likelihood's support for `x`."""
        for values in _flatten_arrays(x):
            if not self.allow_missing:
                yield Violation(ViolationKind.NAN, values, get_namespace(values).isnan(values))
            yield Violation(ViolationKind.INFINITY, values, abs(values) > MAX_MAGNITUDE)
        if support:
            yield from self.find_support_violations(x)
        # The comparisons below are negated so that they also flag NaN.
        for values in _flatten_arrays(weights):
            is_valid = (values >= 0) & (values <= MAX_MAGNITUDE)
            yield Violation(ViolationKind.SAMPLE_WEIGHT, values, ~is_valid)
        for values in _flatten_arrays(condition):
            yield Violation(ViolationKind.CONDITION, values, ~(abs(values) <= MAX_MAGNITUDE))

    def find_support_violations(self, x: Nest) -> Iterator[Violation]:
        """Check each part of `x` against the support of its likelihood family."""
        for family, values, _ in self._get_likelihood().split_parts(x, None):
            mask = family.find_invalid_values(values)
            if mask is not None:
                yield Violation(ViolationKind.SUPPORT, values, mask)

    def find_output_violations(self, likelihood: Likelihood, output: Nest) -> Iterator[Violation]:
        """Check each part of the decoder's `output` against its family's parameter range."""
        for family, _, values in likelihood.split_parts(None, output):
            mask = family.find_invalid_outputs(values)
            if mask is not None:
                yield Violation(ViolationKind.DECODER_OUTPUT, values, mask)

    def count_violations(self, violations: Iterable[Violation]) -> Tensor:
        """Return the number of invalid values of each kind, `(len(ViolationKind),)`."""
        counts = [ops.zeros((), self.dtype)] * len(ViolationKind)
        for kind, _, mask in violations:
            counts[kind] = counts[kind] + ops.sum(ops.cast(mask, self.dtype))
        return ops.stack(counts)

    def record_violations(self, counts: Tensor) -> None:
        """Accumulate a result of `count_violations`."""
        self.counts.assign_add(counts)

    def record_divergence(self, is_finite: Tensor) -> None:
        """Record one `DIVERGENCE` violation unless the scalar `is_finite` is true."""
        one_hot = np.eye(len(ViolationKind), dtype=self.dtype)[ViolationKind.DIVERGENCE]
        has_diverged = 1 - ops.cast(is_finite, self.dtype)
        self.record_violations(ops.convert_to_tensor(one_hot) * has_diverged)

    def reset_counts(self) -> None:
        self.counts.assign(np.zeros(len(ViolationKind), self.dtype))

    def raise_recorded_violations(self) -> None:
        """Reset the counts and raise, if any violation was recorded since the last reset."""
        counts = to_numpy(self.counts.value)
        if counts.any():
            self.reset_counts()
            self.raise_for_counts(counts)

    def raise_for_counts(self, counts: np.ndarray) -> None:
        """Raise for the first nonzero entry of a result of `count_violations`."""
        if not counts.any():
            return
        kind = ViolationKind(int(np.flatnonzero(counts)[0]))
        if kind == ViolationKind.DIVERGENCE:
            raise self._make_error(kind, "NaN or infinity")
        raise self._make_error(kind, f"{counts[kind]:.0f} invalid values")

    def raise_first_violation(self, violations: Iterable[Violation], first_row: int = 0) -> None:
        """Raise for the first invalid value in NumPy arrays whose row 0 has index `first_row`."""
        with np.errstate(invalid="ignore"):
            for kind, values, mask in violations:
                if mask.any():
                    index = np.unravel_index(mask.argmax(), mask.shape)
                    raise self._make_error(kind, f"{values[index]:g} in row {first_row + index[0]}")

    def _make_error(self, kind: ViolationKind, received: str) -> ValueError:
        expectation, remedy = _describe_constraint(kind, self.argument, self._get_likelihood())
        return ValueError(f"{expectation}. Received: {received}. {remedy}".strip())

    # The counts are transient, so they are not saved.
    def save_own_variables(self, store: object) -> None:
        pass

    def load_own_variables(self, store: object) -> None:
        pass


def has_no_violations(counts: Tensor) -> Tensor:
    """Return a boolean scalar from a result of `BatchValidator.count_violations`."""
    return ops.sum(counts) <= 0


def zero_invalid_batch(is_valid: Tensor, batch: Nest) -> Nest:
    """Replace `batch` by zeros unless `is_valid`, so that its NaNs cannot reach the weights."""
    return map_arrays(lambda values: ops.where(is_valid, values, 0), batch)


def _flatten_arrays(nest: Nest) -> list[Tensor]:
    return [array for array in tree.flatten(nest) if array is not None]


def _describe_constraint(
    kind: ViolationKind, argument: str, likelihood: Likelihood
) -> tuple[str, str]:
    """Return the expectation and the remedy for the error message of `kind`."""
    match kind:
        case ViolationKind.NAN:
            return (
                f"`{argument}` must not contain NaN",
                "If NaN marks missing values, pass `allow_missing=True`.",
            )
        case ViolationKind.INFINITY:
            return (
                f"`{argument}` must be finite, within ±{MAX_MAGNITUDE:g}",
                "Drop or rescale the values outside that range.",
            )
        case ViolationKind.SUPPORT:
            families = [family for family in likelihood.get_families() if family.remedy]
            supports = [f"{f.support} for a {type(f).__name__} likelihood" for f in families]
            remedies = dict.fromkeys(family.remedy for family in families)
            return f"`{argument}` must be {' and '.join(supports)}", " ".join(remedies)
        case ViolationKind.DECODER_OUTPUT:
            ranges = dict.fromkeys(family.output_range for family in likelihood.get_families())
            return f"The decoder must return {'; and '.join(filter(None, ranges))}", ""
        case ViolationKind.SAMPLE_WEIGHT:
            return "`sample_weight` must be finite and at least 0", "Use 0 to exclude a row."
        case ViolationKind.CONDITION:
            return "Covariates must be finite, with no NaN", "Impute or drop the affected rows."
        case ViolationKind.EMBEDDING_ID:
            return (
                "An `Embedding`'s ids must be integers from 0 to its `input_dim` - 1",
                "Map unknown ids to a reserved id, or increase `input_dim`.",
            )
        case ViolationKind.EXPOSURE:
            return "Each row's exposure must be above 0", "Drop the rows with zero exposure."
        case ViolationKind.DIVERGENCE:
            return (
                "The loss and its gradient must be finite",
                "Training has probably diverged: lower the learning rate, set the optimizer's "
                "`clipnorm`, and standardise large inputs. If the first step fails, check for NaN "
                "in the weights, and for values outside the support of a custom likelihood or "
                "prior.",
            )
