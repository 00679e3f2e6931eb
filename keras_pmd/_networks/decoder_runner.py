"""Runs a decoder layer by layer, to skip a final sigmoid and to substitute faster operations."""

from collections.abc import Callable

import keras
from keras import layers, ops

from keras_pmd._arrays import Nest, Tensor, to_density_dtype
from keras_pmd._networks.transposed_convolution import benefits_from_matmul, call_as_matmul

_LOG_EPSILON = 1e-7  # keeps the logit of a saturated sigmoid finite
_RESHAPING_LAYERS = (layers.Reshape, layers.Flatten)
_LAYERS_WITH_ACTIVATION = (
    layers.Activation,
    layers.Dense,
    layers.EinsumDense,
    layers.Conv1D,
    layers.Conv2D,
    layers.Conv3D,
    layers.Conv1DTranspose,
    layers.Conv2DTranspose,
    layers.Conv3DTranspose,
)
# These layers take one tensor and no other argument, so they can be split off a Functional model.
_UNARY_LAYERS = (*_RESHAPING_LAYERS, *_LAYERS_WITH_ACTIVATION, layers.ReLU, layers.LeakyReLU)


class DecoderRunner:
    """Calls `network` as a sequence of stages, without modifying it.

    Args:
        network: The decoder: a Keras layer or a function.
        prefer_logits: Whether to skip the network's final sigmoid, if it has one.

    Attributes:
        returns_logits: Whether a call returns the input of the network's final sigmoid.
    """

    def __init__(self, network: Callable[..., Nest], prefer_logits: bool) -> None:
        self._stages = _split_into_stages(network)
        self._output_index = _find_output_stage(self._stages)
        output_stage = self._stages[self._output_index]
        has_sigmoid = getattr(output_stage, "activation", None) is keras.activations.sigmoid
        self.returns_logits = prefer_logits and has_sigmoid and _can_call_directly(output_stage)

    def __call__(self, values: Nest, training: bool) -> Nest:
        for index, stage in enumerate(self._stages):
            skip_activation = self.returns_logits and index == self._output_index
            use_matmul = benefits_from_matmul(stage) and _can_call_directly(stage)
            if skip_activation and not _can_call_directly(stage):  # It was quantized since.
                values = _to_logits(stage(values))
            elif skip_activation or use_matmul:
                values = _call_directly(
                    stage, values, skip_activation=skip_activation, use_matmul=use_matmul
                )
            elif isinstance(stage, keras.Layer):
                values = stage(values, training=training)
            else:
                values = stage(values)
        return values


class _LinearActivationProxy:
    """A proxy that forwards every attribute to `layer`, except that `activation` is linear."""

    def __init__(self, layer: keras.Layer) -> None:
        self._layer = layer
        self.activation = keras.activations.linear

    def __getattr__(self, name: str) -> object:
        return getattr(self._layer, name)


def _to_logits(probabilities: Tensor) -> Tensor:
    probabilities = to_density_dtype(probabilities)
    return ops.log(probabilities + _LOG_EPSILON) - ops.log(1 - probabilities + _LOG_EPSILON)


def _can_call_directly(layer: keras.Layer) -> bool:
    """Return whether `layer` is a built-in layer whose `call` is equivalent to its `__call__`."""
    if type(layer) not in _LAYERS_WITH_ACTIVATION:
        return False
    return not (layer.activity_regularizer or layer.quantization_mode)


def _call_directly(
    layer: keras.Layer, inputs: Tensor, *, skip_activation: bool, use_matmul: bool
) -> Tensor:
    """Compute the output of `layer` without `Layer.__call__`, in the dtype of its variables."""
    inputs = ops.cast(inputs, layer.variable_dtype)
    call_layer = call_as_matmul if use_matmul else type(layer).call
    return call_layer(_LinearActivationProxy(layer) if skip_activation else layer, inputs)


def _find_output_stage(stages: list[Callable[..., Nest]]) -> int:
    """Return the index of the last stage that is not a reshape, or 0 if there is none."""
    indices = [index for index, stage in enumerate(stages) if type(stage) not in _RESHAPING_LAYERS]
    return max(indices, default=0)


def _split_into_stages(network: keras.Layer) -> list[Callable[..., Nest]]:
    """Return stages whose composition equals `network`, which may be the only stage."""
    is_builtin = type(network).__module__.startswith("keras.")
    if not is_builtin or not network.built or network.activity_regularizer:
        return [network]
    if isinstance(network, keras.Sequential):
        return [stage for layer in network.layers for stage in _split_into_stages(layer)]
    if isinstance(network, keras.Function) and len(network.outputs) == 1:
        return _split_functional_model(network)
    return [network]


def _split_functional_model(model: keras.Model) -> list[Callable[..., Nest]]:
    """Split `model` into a submodel and the chain of unary layers that produces its output."""
    tail: list[Callable[..., Nest]] = []
    tail_input = model.output
    for operation in reversed(model.operations):
        is_layer = isinstance(operation, keras.Layer)
        stages = _split_into_stages(operation) if is_layer else [operation]
        is_unary = all(type(stage) in _UNARY_LAYERS for stage in stages)
        if not is_unary or operation.output is not tail_input:
            break
        tail = stages + tail
        tail_input = operation.input
    if not tail:
        return [model]
    return [keras.Model(model.input, tail_input), *tail]
