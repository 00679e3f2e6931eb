"""Decides when decoding every particle gains more than the extra steps that it costs."""

from collections.abc import MutableMapping

import keras
import numpy as np
from keras import ops

from keras_pmd._arrays import Tensor, get_density_dtype
from keras_pmd._networks.state import add_state_weight, load_optional_value

# A moving average with the rate c / t has a mean age of 1 / c in log t.
FAST_RATE = 8.0
SLOW_RATE = 3.0
MIN_STEPS = 1000  # before that, the averages are too noisy to compare
# Training on all particles recovers about this fraction of the gap between the two bounds, and
# costs about e times as much for each step.
RECOVERED_FRACTION = 0.3


class ParticleSchedule(keras.layers.Layer):
    """Tracks the progress of training on one particle, and switches once to all particles.

    It compares the fall of the loss in an e-fold increase of the step count with the gap between
    the ELBO and the importance-weighted bound.
    """

    def __init__(self) -> None:
        super().__init__(dtype=get_density_dtype(), name="particle_schedule")
        # The update count, the switch, the fast and slow averages of the loss, and the gap.
        self.state = add_state_weight(self, "state", (5,))
        self.built = True

    def has_switched(self) -> Tensor:
        """Return whether the step should decode every particle, a boolean scalar."""
        return ops.convert_to_tensor(self.state)[1] > 0

    def record_losses(self, loss: Tensor, gap: Tensor) -> None:
        """Update the averages with a batch's mean loss and gap. Non-finite values are ignored."""
        state = ops.convert_to_tensor(self.state)
        count = state[0] + 1
        rates = ops.minimum(np.array([FAST_RATE, SLOW_RATE, SLOW_RATE], self.dtype) / count, 1)
        values = ops.stop_gradient(ops.stack([loss, loss, gap]))
        averages = state[2:] + rates * (values - state[2:])
        progress = (averages[1] - averages[0]) / (1 / SLOW_RATE - 1 / FAST_RATE)
        is_due = ops.logical_and(count >= MIN_STEPS, progress < RECOVERED_FRACTION * averages[2])
        switch = ops.maximum(state[1], ops.cast(is_due, self.dtype))
        updated = ops.concatenate([ops.stack([count, switch]), averages])
        self.state.assign(ops.where(ops.isfinite(loss + gap), updated, state))

    def save_own_variables(self, store: MutableMapping[str, Tensor]) -> None:
        store["state"] = self.state

    def load_own_variables(self, store: MutableMapping[str, Tensor]) -> None:
        load_optional_value(self.state, store, "state", 0.0)
