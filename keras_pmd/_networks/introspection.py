"""Traverses a network's layers to determine its inputs, randomness and suitability for XLA."""

import inspect
import math

import keras

from keras_pmd._arrays import Nest
from keras_pmd._backends import backend

# Attributes that identify a convolution, a `Lambda` or `Custom` function, and a TFP prior.
_NON_XLA_ATTRIBUTES = ("kernel_size", "function", "_get_distribution")


def find_sublayers(*roots: object) -> list[keras.Layer]:
    """Return the layers in `roots` and all nested layers, in breadth-first order.

    `Model.layers`, in contrast, lists only the first level.
    """
    layers_by_id: dict[int, keras.Layer] = {}
    queue = list(roots)
    for item in queue:
        if isinstance(item, keras.Layer):
            if id(item) not in layers_by_id:
                layers_by_id[id(item)] = item
                queue.extend(vars(item).values())
        elif isinstance(item, dict):
            queue.extend(item.values())
        elif isinstance(item, list | tuple):
            queue.extend(item)
    return list(layers_by_id.values())


def get_max_input_size(network: object) -> int:
    """Return the largest number of input values per row among the built layers of `network`."""
    return max(map(_get_input_size, find_sublayers(network)), default=0)


def _get_input_size(layer: keras.Layer) -> int:
    """Return the number of values in one row of the input of `layer`, or 0 if it is unknown."""
    shape = (layer.get_build_config() or {}).get("input_shape")
    if isinstance(shape, tuple | list) and all(isinstance(size, int) for size in shape[1:]):
        return math.prod(shape[1:])
    return 0


def benefits_from_xla(*networks: keras.Layer) -> bool:
    """Return whether TensorFlow should compile `networks` with XLA.

    Keras disables XLA on a CPU. That default is faster for convolutions and safe for user-defined
    code, but dense networks run much faster with XLA.
    """
    return all(map(_is_suitable_for_xla, find_sublayers(*networks))) and backend.can_compile_xla()


def _is_suitable_for_xla(layer: keras.Layer) -> bool:
    # The `kernel` of a sampler or a loss may be a user-defined `Kernel`.
    kernel = vars(layer).get("kernel", layer)
    if not (is_library_object(layer) and is_library_object(kernel)):
        return False
    if any(hasattr(layer, name) for name in _NON_XLA_ATTRIBUTES):
        return False
    if isinstance(layer, keras.layers.Embedding):  # XLA silently clamps an out-of-range index
        return False
    return layer.supports_jit


def get_declared_inputs(network: object) -> Nest:
    """Return the symbolic inputs of a built Sequential or Functional model, or else `None`."""
    if not (isinstance(network, keras.Sequential | keras.Function) and network.built):
        return None
    attribute = "inputs" if isinstance(network, keras.Sequential) else "input"
    inputs = getattr(network, attribute, None)
    if isinstance(inputs, list | tuple) and len(inputs) == 1:
        return inputs[0]
    return inputs


def get_input_names(inputs: Nest) -> list[str]:
    """Return the keys of a dict of symbolic inputs, or the tensors' names for a sequence."""
    if isinstance(inputs, dict):
        return list(inputs)
    return [getattr(tensor, "name", "") for tensor in inputs]


def find_input_consumers(network: keras.Layer) -> list[tuple[int, keras.Layer]]:
    """Return `(input_index, layer)` for each layer that receives an input of `network` directly."""
    if isinstance(network, keras.Sequential):
        return find_input_consumers(network.layers[0]) if network.layers else []
    if not isinstance(network, keras.Function):
        return [(0, network)]
    indices_by_id = {id(tensor): index for index, tensor in enumerate(network.inputs)}
    consumers = []
    for layer in network.layers:
        input_ids = [id(tensor) for tensor in keras.tree.flatten(getattr(layer, "input", None))]
        for position, consumer in find_input_consumers(layer):
            if position < len(input_ids) and input_ids[position] in indices_by_id:
                consumers.append((indices_by_id[input_ids[position]], consumer))
    return consumers


def is_stochastic(network: object) -> bool:
    """Return whether `network` may draw random numbers in training, as `Dropout` does."""
    return any(map(_is_stochastic_layer, find_sublayers(network)))


def _is_stochastic_layer(layer: keras.Layer) -> bool:
    if hasattr(layer, "recurrent_dropout"):  # an RNN cell has a seed generator even without dropout
        return bool(layer.dropout or layer.recurrent_dropout)
    if any(isinstance(value, keras.random.SeedGenerator) for value in vars(layer).values()):
        return True
    if isinstance(layer, keras.layers.TorchModuleWrapper):
        return True
    # A user-defined layer with a `training` argument may use the global seed generator.
    is_custom_leaf = not is_library_object(layer) and len(find_sublayers(layer)) == 1
    return is_custom_leaf and "training" in inspect.signature(layer.call).parameters


def is_library_object(value: object) -> bool:
    """Return whether the class of `value` is defined in Keras or in this package."""
    return type(value).__module__.split(".")[0] in ("keras", "keras_pmd")
