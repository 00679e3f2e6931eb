"""Passes the first rows of a training batch to the callback, which has no access to batches."""

import math
from typing import NamedTuple

import keras
import numpy as np
from keras import ops

from keras_pmd._arrays import Tensor, get_density_dtype, take_rows
from keras_pmd._backends import backend
from keras_pmd._ext import sum_of_squares
from keras_pmd.distributions.priors import Normal
from keras_pmd.inference.objectives import Objective, ScoredParticles


class BufferedRows(NamedTuple):
    """The contents of a `BatchBuffer` in float64, without the rows of zero weight.

    Attributes:
        log_weights: `(rows, m)`.
        row_weights: `(rows,)`.
        log_alpha: The value that the step used, `(m,)`.
        is_valid: False if the batch had invalid values or a non-finite loss.
    """

    log_weights: np.ndarray
    row_weights: np.ndarray
    log_alpha: np.ndarray
    is_valid: bool


class BatchBuffer(keras.layers.Layer):
    """A non-trainable weight that holds log w = offset − ½ Σ residuals² for `row_count` rows.

    The residuals, offsets, row weights, log α and an error flag are concatenated in one vector,
    because each read from the backend costs more than the update of α. With several replicas the
    first one's rows are kept, so α stays identical on all of them. Training rows could be
    reconstructed from the residuals, so the buffer is cleared when it is read, and never saved.
    """

    def __init__(self, row_count: int, particle_count: int, residual_count: int) -> None:
        super().__init__(dtype=get_density_dtype(), name="batch_buffer")
        self.row_count = row_count
        self.particle_count = particle_count
        self._residuals_size = row_count * particle_count * residual_count
        size = self._residuals_size + row_count * particle_count + row_count + particle_count + 1
        self.values = self.add_weight(
            (size,),
            "zeros",
            trainable=False,
            autocast=False,
            aggregation="only_first_replica",
            name="values",
        )
        self.built = True

    def write_rows(
        self, objective: Objective, scored: ScoredParticles, dataset_size: int, is_valid: Tensor
    ) -> None:
        """Store the first rows of `scored`. `dataset_size` is the N of the thesis' score."""
        residuals, offsets = _split_log_weights(objective, scored, dataset_size, self.row_count)
        row_weights = scored.batch.row_weights
        if row_weights is None:
            row_weights = ops.ones_like(scored.loss)
        blocks = [offsets, row_weights[: self.row_count]]
        if residuals:
            blocks.insert(0, ops.concatenate(residuals, axis=-1))
        error_flag = 1 - ops.cast(is_valid, self.dtype)[None]
        pieces = [*map(self._pad_and_flatten, blocks), scored.draws.log_alpha, error_flag]
        self.values.assign(ops.stop_gradient(ops.concatenate(pieces)))

    def _pad_and_flatten(self, rows: Tensor) -> Tensor:
        shape = (self.row_count, *tuple(rows.shape)[1:])
        if rows.shape[0] != self.row_count:
            rows = ops.concatenate([rows, ops.zeros(shape, self.dtype)])[: self.row_count]
        return ops.reshape(rows, (math.prod(shape),))

    def clear_values(self) -> None:
        backend.write_variable(self.values, np.zeros(self.values.shape, self.dtype))

    def consume_rows(self) -> BufferedRows:
        """Return the last training batch's rows and clear them, so that a second call has none."""
        values = backend.read_variable(self.values)
        self.clear_values()
        weight_count = self.row_count * self.particle_count
        residuals = values[: self._residuals_size].reshape(weight_count, -1)
        tail = values[self._residuals_size :].astype("float64")
        offsets = tail[:weight_count]
        row_weights = tail[weight_count : weight_count + self.row_count]
        log_alpha = tail[weight_count + self.row_count : -1]
        is_valid = not tail[-1]
        log_weights = (offsets - 0.5 * sum_of_squares(residuals)).reshape(self.row_count, -1)
        if not (is_valid and row_weights.min() > 0 and math.isfinite(log_weights.sum())):
            is_usable = (row_weights > 0) & np.isfinite(log_weights.max(axis=1)) & is_valid
            log_weights = log_weights[is_usable]
            row_weights = row_weights[is_usable]
        return BufferedRows(log_weights, row_weights, log_alpha, is_valid)

    def save_own_variables(self, store: object) -> None:
        """Save nothing, because the residuals would leak training rows into the file."""

    def load_own_variables(self, store: object) -> None:
        """Load nothing, because nothing is saved."""


def _split_log_weights(
    objective: Objective, scored: ScoredParticles, dataset_size: int, row_count: int
) -> tuple[list[Tensor], Tensor]:
    """Return the first rows' residuals, each `(rows, m, k)`, and their offsets, `(rows, m)`."""
    rows = slice(row_count)
    draws = scored.draws
    is_importance_weighted = objective.name == "pmd"
    exponent = 1 if is_importance_weighted else dataset_size
    residuals = []
    offsets = ops.zeros_like(scored.log_q[rows])
    parts = scored.likelihood.split_parts(scored.batch.x, scored.output)
    for (family, x, output), log_prob in zip(parts, scored.part_log_probs, strict=True):
        offset = log_prob[rows]
        if family.has_residuals:
            residual, normalizer = family.compute_residuals(
                x[rows], take_rows(output, rows), objective.allow_missing
            )
            if scored.batch.cell_weights is None:
                offset = normalizer
            else:
                # The residuals are unweighted, so the offset holds the whole weighted value.
                residual = ops.zeros_like(residual)
            residuals.append(residual * exponent**0.5)
        offsets = offsets + exponent * offset

    # The thesis scores point particles by their likelihood alone, in its equation (4.9).
    kl_weight = objective.kl_weight if is_importance_weighted or not draws.is_point else 0.0
    if isinstance(draws.prior, Normal):
        residuals.append(kl_weight**0.5 * draws.prior.standardize_values(draws.z[rows]))
        log_prior = draws.prior.compute_log_normalizer(draws.z.shape[2])
    else:
        log_prior = draws.log_prior[rows]
    return residuals, offsets + kl_weight * (log_prior - scored.log_q[rows])
