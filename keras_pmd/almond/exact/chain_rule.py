"""The chain rule from a distribution's components to the model's parameters."""

from typing import NamedTuple

import numpy as np

from keras_pmd._arrays import numpy_ops
from keras_pmd.almond.arrays import Array
from keras_pmd.almond.latent.distribution import LatentDistribution


class ComponentGradients(NamedTuple):
    """The partial derivatives of each example's log p(x).

    In component k, z @ loading = center_k + e @ factor_k, where e is standard normal.
    """

    responsibilities: Array  # (K, b), the posterior probability of each component
    centers: Array  # (K, b, q)
    factors: Array  # (K, b, d, q)
    effects: Array  # (b, k)
    log_noise: Array  # (b, number of noise parameters)
    sinh_arcsinh: Array | None = None  # (4, b, q): for loc, the loading norms, skew and tails

    def to_scores(self, distribution: LatentDistribution) -> Array:
        """Return the gradients for `ModelParameters.to_vector()`, `(num_parameters, b)`."""
        grad_loading = np.einsum("kd,kbq->dqb", distribution.means, self.centers)
        grad_loading += np.einsum("kd,kbdq->dqb", distribution.scales, self.factors)
        grad_coordinates = [self.centers.sum(0).T]
        if self.sinh_arcsinh is not None:
            grad_loc, grad_norms, grad_skew, grad_tails = self.sinh_arcsinh.mT
            unit_loading = distribution.loading / distribution.compute_loading_norms()
            grad_loading += unit_loading[..., None] * grad_norms
            grad_coordinates = [grad_loc, grad_skew, grad_tails]
        gradients = [
            self.responsibilities - numpy_ops.softmax(distribution.logits)[:, None],
            np.einsum("dq,kbq->kdb", distribution.loading, self.centers),
            np.einsum("dq,kbdq->kdb", distribution.loading, self.factors),
            grad_loading,
            *grad_coordinates,
            self.effects.T,
            self.log_noise.T,
        ]
        num_examples = self.responsibilities.shape[1]
        return np.concatenate([gradient.reshape(-1, num_examples) for gradient in gradients])
