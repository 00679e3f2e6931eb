"""Evaluates a Keras discriminant L(x, θ) for many weight vectors θ at once."""

import keras
import numpy as np
from keras import ops

from keras_pmd._arrays import Tensor, get_density_dtype, to_dense
from keras_pmd._backends import backend
from keras_pmd._backends.compiled import CompiledFunction, iterate_padded_batches
from keras_pmd._networks.flat_weights import FlatWeights
from keras_pmd.classifiers.problem import Matrix

# Each MALA move factorizes a `(weights, weights)` preconditioner.
_MAX_WEIGHTS = 2000
_BATCH_SIZE = 256


class NetworkDiscriminant:
    """Compiled functions of a Keras model's scores, which take the weights as an argument.

    Args:
        model: Maps features `(n, d)` to scores `(n,)` or `(n, 1)`.
        num_features: The number of features, d.
    """

    def __init__(self, model: keras.Model, num_features: int) -> None:
        example_batch = np.zeros((2, num_features), get_density_dtype())
        output_shape = tuple(model(example_batch).shape)
        self.model = model
        self._flat_weights = FlatWeights(model)
        self.num_weights = self._flat_weights.size
        if output_shape not in ((2,), (2, 1)) or not 0 < self.num_weights <= _MAX_WEIGHTS:
            raise ValueError(
                f"`discriminant` must return one score for each row, and have 1 to {_MAX_WEIGHTS} "
                f"trainable weights. Received: a model with output shape {output_shape} for 2 "
                f"rows, and {self.num_weights} trainable weights."
            )
        self._compiled_scores = CompiledFunction(self._compute_batch_scores)
        self._compiled_log_tilt = CompiledFunction(self._compute_batch_log_tilt)

    def compute_scores(self, X: Matrix, particles: np.ndarray) -> np.ndarray:
        """Return L(x_n, θ_i), `(n, m)`, for `X`, `(n, d)`, and `particles`, `(m, weights)`."""
        dtype = get_density_dtype()
        scores = self._compiled_scores.map_batches(
            X.astype(dtype), particles.astype(dtype), batch_size=_BATCH_SIZE
        )
        return scores.astype(float)

    def compute_log_tilt(
        self, X: Matrix, dual_coef: np.ndarray, particles: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return Σ_n dual_coef_n · L(x_n, θ_i), `(m,)`, and its gradient, `(m, weights)`.

        Rows whose entry of `dual_coef`, `(n,)`, is zero are skipped.
        """
        dtype = get_density_dtype()
        log_tilt = np.zeros(len(particles))
        gradient = np.zeros_like(particles)
        for indices, is_valid in iterate_padded_batches(np.flatnonzero(dual_coef), _BATCH_SIZE):
            batch_log_tilt, batch_gradient = self._compiled_log_tilt(
                to_dense(X[indices]).astype(dtype),
                np.where(is_valid, dual_coef[indices], 0).astype(dtype),
                particles.astype(dtype),
            )
            log_tilt += batch_log_tilt
            gradient += batch_gradient
        return log_tilt, gradient

    def _compute_batch_scores(self, features: Tensor, particles: Tensor) -> Tensor:
        def call_model() -> Tensor:
            return ops.reshape(self.model(features), (-1,))

        return ops.transpose(self._flat_weights.map_vectors(call_model, particles))

    def _compute_batch_log_tilt(
        self, features: Tensor, dual_coef: Tensor, particles: Tensor
    ) -> tuple[Tensor, Tensor]:
        def sum_weighted_scores(particles: Tensor) -> Tensor:
            scores = self._compute_batch_scores(features, particles)
            return ops.sum(dual_coef[:, None] * scores, axis=0)

        return backend.value_and_gradient(sum_weighted_scores, particles)
