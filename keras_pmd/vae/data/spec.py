"""The structure of a built PMDVAE's input, and the constraints that its networks put on values."""

from collections.abc import Iterator

import keras
import numpy as np
from keras import tree

from keras_pmd._arrays import Nest, Tensor, get_namespace, map_arrays
from keras_pmd._data.columns import ColumnRecord
from keras_pmd._data.validation import BatchValidator, Violation, ViolationKind
from keras_pmd._networks.introspection import (
    find_input_consumers,
    find_sublayers,
    get_declared_inputs,
)
from keras_pmd.inference.decoding import pack_decoder_inputs
from keras_pmd.vae.data.layout import InputLayout
from keras_pmd.vae.exposure import Exposure

TARGET_NAME = "y (the target to reconstruct, not a label)"
_LATENT_INDEX = -1  # Represents z among the indices of the input arrays.


class DataSpec:
    """What conversion and validation need to know about a model. Methods take arrays or tensors.

    Attributes:
        example: One row of zeros, with the structure and row shapes of the model's input.
        x_example: The part of `example` that the likelihood scores.
        condition_example: The remaining part, or `None` for an unconditional model.
        layout: Splits an input into x and the condition.
        validator: The validator of the model's loss.
        columns: The column names that the model was fitted on.
        allow_missing: Whether the user may pass NaN in x.
        masking_layers: The encoder's layers that mask steps of x, by flat index of the input.
    """

    def __init__(
        self,
        example: Nest,
        layout: InputLayout,
        encoder: keras.Layer,
        decoder: keras.Layer,
        validator: BatchValidator,
        columns: ColumnRecord,
        allow_missing: bool,
    ) -> None:
        self.example = example
        self.x_example, self.condition_example = layout.split_inputs(example)
        self.layout = layout
        self.validator = validator
        self.columns = columns
        self.allow_missing = allow_missing

        indices = tree.pack_sequence_as(example, range(len(tree.flatten(example))))
        x_indices, condition_indices = layout.split_inputs(indices)
        encoder_consumers = _find_encoder_consumers(encoder, layout.select_encoder_inputs(indices))
        decoder_consumers = _find_decoder_consumers(decoder, condition_indices)
        self.masking_layers = {
            index: layer
            for index, layer in encoder_consumers
            if index in tree.flatten(x_indices) and _is_masking_layer(layer)
        }
        self._vocabulary_sizes = [
            (index, layer.input_dim)
            for index, layer in encoder_consumers + decoder_consumers
            if isinstance(layer, keras.layers.Embedding)
        ]
        self._has_exposure = any(isinstance(layer, Exposure) for layer in find_sublayers(decoder))

    @property
    def has_uniform_constraints(self) -> bool:
        """Whether the validity of a value is independent of its position and of other values."""
        return not self.masking_layers and self.validator.has_uniform_support

    def split_inputs(self, inputs: Nest) -> tuple[Nest, Nest]:
        """Return `(x, condition)` from a nest with the structure of the model's input."""
        return self.layout.split_inputs(inputs)

    def get_condition(self, inputs: Nest) -> Nest:
        """Return the condition in `inputs`, or `None` for an unconditional model."""
        return self.split_inputs(inputs)[1]

    def get_target(self, inputs: Nest, y: Nest = None) -> Nest:
        """Return what the likelihood scores: `y`, or else x, with NaN at masked steps."""
        target = self.split_inputs(inputs)[0] if y is None else y
        if not self.masking_layers:
            return target
        nan_masks = [
            _make_nan_mask(self.masking_layers[index], values)
            if index in self.masking_layers
            else 0.0
            for index, values in enumerate(tree.flatten(inputs))
        ]
        x_masks, _ = self.split_inputs(tree.pack_sequence_as(inputs, nan_masks))
        return map_arrays(lambda values, nan_mask: values + nan_mask, target, x_masks)

    def find_input_violations(self, inputs: Nest, check_finite: bool = True) -> Iterator[Violation]:
        """Check embedding ids and exposures, and with `check_finite`, NaN and infinity."""
        arrays = tree.flatten(inputs)
        for index, vocabulary_size in self._vocabulary_sizes:
            ids = arrays[index]
            is_invalid = (ids < 0) | (ids >= vocabulary_size) | (ids % 1 > 0)
            yield Violation(ViolationKind.EMBEDDING_ID, ids, is_invalid)
        x, condition = self.split_inputs(inputs)
        if self._has_exposure:
            yield Violation(ViolationKind.EXPOSURE, condition, condition <= 0)
        if check_finite:
            yield from self.validator.find_violations(x, support=False, condition=condition)
        if self.masking_layers and not self.allow_missing:
            # The validator accepts NaN in this case, because NaN encodes the masked steps.
            for values in tree.flatten(x):
                yield Violation(ViolationKind.NAN, values, get_namespace(values).isnan(values))


def is_target_present(y: Nest) -> bool:
    """Return whether a batch has a target. A weighted batch without one has `()` as its `y`."""
    return y is not None and not (isinstance(y, tuple | list) and not y)


def _find_encoder_consumers(encoder: keras.Layer, indices: Nest) -> list[tuple[int, keras.Layer]]:
    """Return `(input index, layer)` for each encoder layer that reads an input array directly."""
    indices = tree.flatten(indices)
    consumers = [(indices[position], layer) for position, layer in find_input_consumers(encoder)]
    if len(indices) == 1 and get_declared_inputs(encoder) is None:
        # A subclassed encoder has no graph, so its `Masking` layers are assumed to read x.
        sublayers = find_sublayers(encoder)
        consumers += [(0, layer) for layer in sublayers if isinstance(layer, keras.layers.Masking)]
    return consumers


def _find_decoder_consumers(
    decoder: keras.Layer, condition_indices: Nest
) -> list[tuple[int, keras.Layer]]:
    """Return `(input index, layer)` for each decoder layer that reads a condition directly."""
    indices = tree.flatten(pack_decoder_inputs(decoder, _LATENT_INDEX, condition_indices))
    return [
        (indices[position], layer)
        for position, layer in find_input_consumers(decoder)
        if indices[position] != _LATENT_INDEX
    ]


def _is_masking_layer(layer: keras.Layer) -> bool:
    return isinstance(layer, keras.layers.Masking) or getattr(layer, "mask_zero", False)


def _make_nan_mask(layer: keras.Layer, values: Tensor) -> Tensor:
    """Return NaN at the steps of `values` that `layer` masks, and 0 elsewhere."""
    xp = get_namespace(values)
    if isinstance(layer, keras.layers.Masking):
        is_masked = xp.all(values == xp.cast(layer.mask_value, values.dtype), -1, keepdims=True)
    else:
        is_masked = values == 0
    return xp.cast(xp.where(is_masked, np.nan, 0.0), values.dtype)
