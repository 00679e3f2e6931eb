"""Determines the order of an encoder's outputs, and whether the encoder adds its own KL loss."""

import dataclasses

import keras
import numpy as np
from keras import ops, tree

from keras_pmd._arrays import Nest, Tensor, map_arrays, to_density_dtype, to_numpy
from keras_pmd._networks.introspection import find_sublayers, is_library_object
from keras_pmd.layers import KernelOffsets

# The perturbations span a factor of 10, so that a constant loss cannot be mistaken for the KL.
PERTURBATION_SCALES = np.geomspace(0.2, 2, 6)
MAX_RATIO_VARIATION = 1.25  # Allows for the sampling noise of a Monte Carlo KL estimate.
# The probe batch averages that noise over many rows, within a memory limit.
MAX_PROBE_ROWS = 256
MAX_PROBE_VALUES = 2**18


@dataclasses.dataclass(frozen=True)
class EncoderKLLosses:
    """References to an encoder's KL losses. Keras does not track the layers in a dataclass.

    Attributes:
        entries: Pairs of a layer and an index into `layer.losses`.
    """

    entries: tuple[tuple[keras.Layer, int], ...] = ()

    def filter_losses(self, losses: list[Tensor]) -> list[Tensor]:
        """Return `losses` without the current values of the KL losses."""
        kl_losses = [loss for layer, i in self.entries for loss in layer.losses[i : i + 1]]
        return [loss for loss in losses if not any(loss is kl_loss for kl_loss in kl_losses)]


def infer_output_order(encoder: keras.Layer, outputs: Nest, example: Nest) -> list[int]:
    """Return the indices of the mean, the log variance and z, as far as `outputs` has them."""
    output_count = len(outputs) if isinstance(outputs, list | tuple) else 1
    order = list(range(output_count))
    if output_count == 3:
        order.append(order.pop(_find_sample_index(encoder, example)))
    names = getattr(encoder, "output_names", None)
    if names and output_count > 1:
        is_swapped = "var" in names[order[0]].lower() and "var" not in names[order[1]].lower()
        if is_swapped:
            order[:2] = reversed(order[:2])
    return order


def _find_sample_index(encoder: keras.Layer, example: Nest) -> int:
    """Return the index of z: the output that depends on the other two, or the only random one."""
    if isinstance(encoder, keras.Function):
        ancestors = [
            set(keras.Function(encoder.inputs, output).operations) for output in encoder.outputs
        ]
        for index, operations in enumerate(ancestors):
            if sum(other < operations for other in ancestors) == 2:
                return index
    inputs = to_density_dtype(example)
    for training in (False, True):
        with keras.StatelessScope([(v, v.value) for v in encoder.variables]):
            first_outputs = to_numpy(encoder(inputs, training=training))
            second_outputs = to_numpy(encoder(inputs, training=training))
        pairs = zip(first_outputs, second_outputs, strict=True)
        is_random = [not np.array_equal(first, second) for first, second in pairs]
        if sum(is_random) == 1:
            return is_random.index(True)
    return 2


def find_kl_losses(encoder: keras.Layer, output_order: list[int], example: Nest) -> EncoderKLLosses:
    """Find the losses of custom layers that stay proportional to the KL under perturbations."""
    layers = [layer for layer in find_sublayers(encoder) if not is_library_object(layer)]
    if not layers or len(output_order) < 2:
        return EncoderKLLosses()
    rng = np.random.default_rng(0)
    row_size = sum(array.size for array in tree.flatten(example))
    row_count = int(np.clip(MAX_PROBE_VALUES // row_size, 2, MAX_PROBE_ROWS))
    inputs = to_density_dtype(map_arrays(lambda a: rng.random((row_count, *a.shape[1:])), example))
    trials = [
        _compute_loss_ratios(encoder, layers, output_order, inputs, scale, rng)
        for scale in PERTURBATION_SCALES
    ]
    entries = []
    for layer, layer_trials in zip(layers, zip(*trials, strict=True), strict=True):
        for index, ratios in enumerate(zip(*layer_trials, strict=False)):
            if 0 < max(ratios) < MAX_RATIO_VARIATION * min(ratios):
                entries.append((layer, index))
    return EncoderKLLosses(tuple(entries))


def _compute_loss_ratios(
    encoder: keras.Layer,
    layers: list[keras.Layer],
    output_order: list[int],
    inputs: Nest,
    scale: float,
    rng: np.random.Generator,
) -> list[list[float]]:
    """Return each layer's losses divided by the KL, for inputs and biases of magnitude `scale`."""
    values = [(v, v.value) for v in encoder.variables]
    values += [
        (v, scale * rng.standard_normal(v.shape)) for v in encoder.weights if v.name == "bias"
    ]
    # A converted encoder's KL loss refers to its original Gaussian, so the offsets are zeroed.
    offset_layers = [layer for layer in find_sublayers(encoder) if isinstance(layer, KernelOffsets)]
    values += [(v, ops.zeros(v.shape, v.dtype)) for layer in offset_layers for v in layer.weights]
    with keras.StatelessScope(values, collect_losses=True), np.errstate(all="ignore"):
        outputs = encoder(map_arrays(lambda a: a * scale / 2, inputs), training=True)
        mean, log_var = (to_numpy(outputs[index]).astype(float) for index in output_order[:2])
        kl = np.mean(mean**2 + np.expm1(log_var) - log_var)
        return [[float(to_numpy(loss).sum()) / kl for loss in layer.losses] for layer in layers]
