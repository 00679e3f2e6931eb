"""The likelihood of a table's categorical columns, concatenated in one array."""

from collections.abc import Sequence

import numpy as np
from keras import ops

from keras_pmd._arrays import Config, Tensor, to_numpy
from keras_pmd._backends import backend
from keras_pmd._saving.serialization import register
from keras_pmd.distributions.likelihoods.binary import SoftmaxFamily

MAX_LOGIT = 40.0  # exp(MAX_LOGIT) does not overflow float32


@register
class Classes(SoftmaxFamily):
    """Independent categorical distributions over concatenated one-hot groups.

    The decoder returns logits, and a missing value is NaN in its whole group. One `Categorical` for
    each column is equivalent, but adds seconds of compilation for each.

    Args:
        sizes: The number of classes in each group.
    """

    def __init__(self, sizes: Sequence[int], **kwargs: object) -> None:
        super().__init__(from_logits=True, **kwargs)
        self.sizes = list(sizes)
        # Shape (classes, groups): a product with this indicator matrix sums within each group.
        self._membership = np.repeat(np.eye(len(sizes), dtype=self.dtype), self.sizes, axis=0)

    def compute_natural_parameter(self, output: Tensor) -> Tensor:
        """Return the log-softmax of `output` within each group."""
        logits = ops.clip(output, -MAX_LOGIT, MAX_LOGIT)
        membership = ops.convert_to_tensor(self._membership)
        log_normalizers = ops.log(backend.matmul_full_precision(ops.exp(logits), membership))
        return logits - backend.matmul_full_precision(log_normalizers, ops.transpose(membership))

    def compute_probabilities(self, output: Tensor) -> Tensor:
        return ops.exp(self.compute_natural_parameter(output))

    def log_density(self, x: Tensor, output: Tensor) -> Tensor:
        return x * self.compute_natural_parameter(output)

    def draw(self, output: Tensor, rng: np.random.Generator) -> np.ndarray:
        """Sample one-hot groups by the Gumbel-max trick."""
        logits = to_numpy(output).clip(-MAX_LOGIT, MAX_LOGIT)
        perturbed = logits + rng.gumbel(size=logits.shape)
        groups = np.split(perturbed, np.cumsum(self.sizes)[:-1], axis=-1)
        one_hot_groups = [group == group.max(axis=-1, keepdims=True) for group in groups]
        return np.concatenate(one_hot_groups, axis=-1)

    def get_config(self) -> Config:
        return {"name": self.name, "trainable": self.trainable, "sizes": self.sizes}
