"""Mean imputation of the encoder's input, so that an ordinary encoder never receives NaN."""

import keras
import numpy as np
from keras import ops, tree

from keras_pmd._arrays import Nest, get_density_dtype, to_numpy
from keras_pmd.distributions.likelihoods.base import zero_missing_values


class MeanFill(keras.layers.Layer):
    """Replaces NaN by the running mean of the feature's observed training values.

    Attributes:
        means: For each array of x, a variable with its row shape.
        counts: The number of observations behind each entry of `means`.
    """

    def __init__(self, example: Nest) -> None:
        super().__init__(dtype=get_density_dtype(), name="mean_fill")
        options = {"trainable": False, "autocast": False, "aggregation": "mean"}
        shapes = [array.shape[1:] for array in tree.flatten(example)]
        self.means = [self.add_weight(shape, "zeros", **options) for shape in shapes]
        self.counts = [self.add_weight(shape, "zeros", **options) for shape in shapes]
        self.built = True

    def update_means(self, x: Nest) -> None:
        """Add the observed values of the batch `x` to the running means, unless frozen."""
        if not self.trainable:
            return
        for values, mean, count in zip(tree.flatten(x), self.means, self.counts, strict=True):
            values, is_observed = zero_missing_values(values, missing=True)
            weights = ops.cast(is_observed, self.dtype)
            new_count = count + ops.sum(weights, axis=0)
            deviation_sum = ops.sum(weights * (values - mean), axis=0)
            mean.assign(mean + deviation_sum / ops.maximum(new_count, 1))
            count.assign(new_count)

    def fill_missing_values(self, x: Nest) -> Nest:
        """Return `x` with each NaN replaced by its feature's mean."""
        filled = [
            ops.where(ops.isnan(values), ops.convert_to_tensor(mean), values)
            for values, mean in zip(tree.flatten(x), self.means, strict=True)
        ]
        return tree.pack_sequence_as(x, filled)

    def find_unobserved_features(self) -> list[np.ndarray]:
        """Return a mask of the never-observed features of each array; `[]` before training."""
        masks = [to_numpy(count.value) == 0 for count in self.counts]
        return [] if all(mask.all() for mask in masks) else masks
