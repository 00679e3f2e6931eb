"""Scores every row against every decoded point by a matrix product, for linear likelihoods.

With the natural parameter η, the reference output r = output[0] and its mean c,

    log p(x | o) − log p(x | r) = [log p(c | o) − log p(c | r)] + (x − c) · (η(o) − η(r)).

These differences are small enough for float32, and do not depend on other rows of x.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

from keras import ops

from keras_pmd._arrays import Tensor, flatten_rows
from keras_pmd._backends import backend

if TYPE_CHECKING:
    from keras_pmd.distributions.likelihoods.base import LikelihoodPart


class PairwiseFactors(NamedTuple):
    """The terms that do not depend on x, for n outputs and rows of D values.

    Attributes:
        center: c, `(1, D)`.
        coefficients: η(o) − η(r), `(n, D)`.
        offsets: log p(c | o) − log p(c | r): `(n, D)` if rows may have missing values, and
            otherwise its sum, `(n, 1)`.
    """

    center: Tensor
    coefficients: Tensor
    offsets: Tensor


def compute_pairwise_factors(parts: Sequence[LikelihoodPart], missing: bool) -> PairwiseFactors:
    """Compute the factors from the `(n, ...)` output of each part of a linear likelihood."""
    centers = []
    coefficients = []
    offsets = []
    for family, _, output in parts:
        center = family.compute_mean(ops.stop_gradient(output[:1]))
        centers.append(flatten_rows(center, leading=1))
        coefficients.append(_subtract_first_row(family.compute_natural_parameter(output)))
        offsets.append(_subtract_first_row(family.log_density(center, output)))
    factors = PairwiseFactors(*map(_concatenate_columns, (centers, coefficients, offsets)))
    if missing:
        return factors
    return factors._replace(offsets=ops.sum(factors.offsets, axis=1, keepdims=True))


def apply_pairwise_factors(
    parts: Sequence[LikelihoodPart],
    factors: PairwiseFactors,
    missing: bool,
    basis: Tensor | None = None,
) -> Tensor:
    """Return log p(x | o) − log p(x | r), `(b, n)`, from the `(b, ...)` x of each part.

    With a `(k, D)` `basis`, the factors' coefficients are `(n, k)` coordinates in that basis.
    """
    x = _concatenate_columns([flatten_rows(part.x, leading=1) for part in parts])
    deviations = x - factors.center
    offsets = ops.transpose(factors.offsets)
    if missing:
        is_missing = ops.isnan(x)
        deviations = ops.where(is_missing, 0, deviations)
        offsets = backend.matmul_full_precision(1 - ops.cast(is_missing, x.dtype), offsets)
    if basis is not None:
        deviations = backend.matmul_full_precision(deviations, ops.transpose(basis))
    return backend.matmul_full_precision(deviations, ops.transpose(factors.coefficients)) + offsets


def _subtract_first_row(values: Tensor) -> Tensor:
    return flatten_rows(values - ops.stop_gradient(values[:1]), leading=1)


def _concatenate_columns(arrays: list[Tensor]) -> Tensor:
    return arrays[0] if len(arrays) == 1 else ops.concatenate(arrays, axis=1)
