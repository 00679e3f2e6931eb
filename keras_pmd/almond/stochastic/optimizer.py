"""Adam on a flat weight vector whose entries can be shared or frozen."""

import keras
import numpy as np
from keras import ops

from keras_pmd._arrays import get_density_dtype, to_numpy
from keras_pmd.almond.arrays import IndexArray
from keras_pmd.almond.stochastic.gradients import LikelihoodGradient

LEARNING_RATE_DIVISOR = 3.0
# The moment estimates decay quickly, because the gradient's size changes as the chains mix.
BETA_1 = 0.85
BETA_2 = 0.97


class TiedAdam:
    """Gradient ascent with Keras' Adam on the free variables of `index_map`.

    Args:
        initial_vector: The initial weights, `(size,)`.
        index_map: For each weight, the index of its free variable, or −1 if it is frozen.
        learning_rates: The initial learning rate of all weights, or of each, `(size,)`.

    Attributes:
        free: The free variables: displacements in units of `learning_rates`.
        rate_factor: The current factor of `learning_rates`.
    """

    def __init__(
        self, initial_vector: np.ndarray, index_map: IndexArray, learning_rates: np.ndarray | float
    ) -> None:
        self.initial_vector = initial_vector
        self.free = np.zeros(index_map.max() + 1, get_density_dtype())
        self.rate_factor = 1.0
        self._index_map = index_map
        self._learning_rates = learning_rates
        self._variable = keras.Variable(self.free)
        self._adam = keras.optimizers.Adam(self.rate_factor, beta_1=BETA_1, beta_2=BETA_2)
        self._adam.build([self._variable])

    def reduce_learning_rate(self) -> None:
        self.rate_factor /= LEARNING_RATE_DIVISOR
        self._adam.learning_rate = self.rate_factor

    def run_round(self, estimator: LikelihoodGradient, num_steps: int) -> np.ndarray:
        """Take `num_steps` steps, and return the mean of the last three quarters of the iterates.

        A step whose gradient is not finite is skipped.
        """
        num_discarded = num_steps // 4
        total = np.zeros(len(self.initial_vector))
        has_updated = False
        for step in range(num_steps):
            vector = self._compute_vector()
            if step >= num_discarded:
                total += vector
            # Bin 0 collects the gradients of the frozen weights.
            gradient = np.bincount(self._index_map + 1, estimator.estimate_gradient(vector))[1:]
            gradient = gradient.astype(self.free.dtype)
            if np.isfinite(gradient @ gradient):
                self._adam.apply([ops.convert_to_tensor(-gradient)])
                self.free = to_numpy(self._variable.value).copy()
                has_updated = True
        if not has_updated:
            raise RuntimeError(
                f"The fit has not converged: the gradient was not finite in any of {num_steps} "
                "steps. Check `x` for extreme values, and the networks' outputs for NaN."
            )
        return (total / (num_steps - num_discarded)).astype(self.initial_vector.dtype)

    def _compute_vector(self) -> np.ndarray:
        # The index −1 selects the appended zero.
        displacement = self._learning_rates * np.append(self.free, 0)[self._index_map]
        return (self.initial_vector + displacement).astype(self.initial_vector.dtype)
