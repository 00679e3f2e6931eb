"""Copies a user's networks, so that training the copies leaves the originals unchanged."""

from collections.abc import Sequence

import keras
from keras import tree

from keras_pmd._arrays import Nest
from keras_pmd._networks.introspection import find_sublayers


def copy_networks(*networks: keras.Layer) -> list[keras.Layer]:
    """Return copies of `networks` with equal weight values in new variables.

    A layer that several of the networks share is shared by their copies too.
    """
    cloner = _LayerCloner({})
    copies = [cloner.clone_layer(network) for network in networks]
    for network, copy in zip(networks, copies, strict=True):
        _copy_weights(network, copy)
    _check_weight_sharing(networks, copies)
    return copies


def find_shared_layer_names(encoder: keras.Layer, decoder: keras.Layer) -> list[str]:
    """Return the names of the layers with weights that belong to both networks."""
    encoder_ids = set(map(id, find_sublayers(encoder)))
    return [a.name for a in find_sublayers(decoder) if id(a) in encoder_ids and a.weights]


def tie_layers(encoder: keras.Layer, decoder: keras.Layer, names: Sequence[str]) -> keras.Layer:
    """Return a deserialized `decoder` in which the layers `names` are those of `encoder`.

    Keras deserializes a layer that two Functional models share as two layers.
    """
    encoder_layers = {layer.name: layer for layer in find_sublayers(encoder)}
    replacements = {
        id(layer): encoder_layers[layer.name]
        for layer in find_sublayers(decoder)
        if layer.name in names and layer is not encoder_layers[layer.name]
    }
    return _LayerCloner(replacements).clone_layer(decoder) if replacements else decoder


class _LayerCloner:
    """Clones layers from their configs, each at most once. `clones_by_id` presets some clones."""

    def __init__(self, clones_by_id: dict[int, keras.Layer]) -> None:
        self._clones_by_id = clones_by_id

    def clone_layer(self, layer: keras.Layer) -> keras.Layer:
        if id(layer) not in self._clones_by_id:
            self._clones_by_id[id(layer)] = self._make_clone(layer)
        return self._clones_by_id[id(layer)]

    def _make_clone(self, layer: keras.Layer) -> keras.Layer:
        if isinstance(layer, keras.Sequential | keras.Function):
            return keras.models.clone_model(layer, clone_function=self.clone_layer)
        # Python functions cannot be serialized, so they are shared.
        if isinstance(layer, keras.layers.Lambda):
            return layer
        config = layer.get_config()
        activation = getattr(layer, "activation", None)
        if "activation" in config and callable(activation):
            config["activation"] = activation
        config = {key: self._clone_argument(value) for key, value in config.items()}
        return type(layer).from_config(config)

    def _clone_argument(self, value: Nest) -> Nest:
        """Clone the layers in a constructor argument, which an automatic config holds as is."""
        if not any(isinstance(leaf, keras.Layer) for leaf in tree.flatten(value)):
            return value
        return tree.map_structure(
            lambda leaf: self.clone_layer(leaf) if isinstance(leaf, keras.Layer) else leaf, value
        )


def _copy_weights(network: keras.Layer, copy: keras.Layer) -> None:
    if not network.built:
        return
    # A subclass may build its sublayers only in `call`, even if it defines `build`.
    build_config = network.get_build_config() or {}
    if "input_shape" in build_config and len(copy.weights) != len(network.weights):
        copy(tree.map_shape_structure(keras.KerasTensor, build_config["input_shape"]))
    copy.set_weights(network.get_weights())
    for layer in find_sublayers(copy):
        if isinstance(layer, keras.layers.Normalization):
            layer.finalize_state()  # Its call reads constants, which `set_weights` does not update.


def _check_weight_sharing(networks: tuple[keras.Layer, ...], copies: list[keras.Layer]) -> None:
    """Raise if a weight that `networks` share has become several weights in `copies`."""
    copies_by_id: dict[int, keras.Variable] = {}
    for network, copy in zip(networks, copies, strict=True):
        for weight, copied_weight in zip(network.weights, copy.weights, strict=False):
            if copies_by_id.setdefault(id(weight), copied_weight) is not copied_weight:
                raise ValueError(
                    "A weight that the encoder and the decoder share must belong to a layer of "
                    "both models, or to a layer that their configs hold unserialized. Received: "
                    f"{weight.path!r}, which copying would untie. Use `PMDVAE(encoder, decoder)`, "
                    "which does not copy the networks."
                )
