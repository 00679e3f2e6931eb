"""Determines which parts of a PMDVAE's input are the data x and which are the condition."""

import keras
from keras import tree

from keras_pmd._arrays import Nest, get_shapes
from keras_pmd._data.conversion import describe_structure
from keras_pmd._networks.introspection import get_declared_inputs, get_input_names
from keras_pmd.distributions.likelihoods import Likelihood, Outputs


class InputLayout:
    """Matches the decoder's inputs after z to the trailing items of a list, or to a dict's keys.

    The layout needs no shapes, so it is available before the model is built.

    Attributes:
        is_conditional: Whether the input includes a condition.
        has_decoder_only_condition: Whether the encoder does not take the condition. The input is
            then `[x, condition, ...]`.
    """

    def __init__(
        self,
        encoder: keras.Layer,
        decoder: keras.Layer,
        likelihood: Likelihood,
        conditional: bool | None,
    ) -> None:
        self._encoder = encoder
        self._encoder_inputs = get_declared_inputs(encoder)
        self._decoder_inputs = get_declared_inputs(decoder)
        self._is_x_dict = bool(getattr(likelihood, "keys", None))
        decoder_takes_condition = len(tree.flatten(self._decoder_inputs)) > 1
        self.is_conditional = decoder_takes_condition if conditional is None else bool(conditional)
        self.has_decoder_only_condition = (
            self.is_conditional
            and decoder_takes_condition
            and _has_only_x_inputs(self._encoder_inputs, likelihood)
        )

    def get_declared_shape(self) -> Nest:
        """Return the model's input shape, or `None` if the networks do not fully declare it."""
        inputs = self._encoder_inputs
        if self.has_decoder_only_condition:
            inputs = [inputs, *self._get_condition_inputs()]
        if inputs is None or any(None in tensor.shape[1:] for tensor in tree.flatten(inputs)):
            return None
        return get_shapes(inputs)

    def select_encoder_inputs(self, inputs: Nest) -> Nest:
        """Return the part of the model's `inputs` that the encoder takes."""
        return inputs[0] if self.has_decoder_only_condition else inputs

    def split_inputs(self, inputs: Nest) -> tuple[Nest, Nest]:
        """Return `(x, condition)`. The condition of an unconditional model is `None`."""
        if not self.is_conditional:
            return inputs, None
        if isinstance(inputs, dict) and self._decoder_inputs is not None:
            names = get_input_names(self._decoder_inputs)
            x = {key: value for key, value in inputs.items() if key not in names}
            condition = {key: value for key, value in inputs.items() if key in names}
            if x and len(condition) == len(names) - 1:
                if self._is_x_dict or len(x) > 1:
                    return x, condition
                return next(iter(x.values())), condition
        elif isinstance(inputs, list | tuple) and len(inputs) > 1:
            if len(inputs) == 2:
                return inputs[0], inputs[1]
            condition_count = len(tree.flatten(self._decoder_inputs)) - 1
            x_count = max(1, len(inputs) - condition_count)
            if x_count < len(inputs):
                return _unwrap_singleton(inputs[:x_count]), _unwrap_singleton(inputs[x_count:])
        raise ValueError(
            "A conditional model's input must be [x, condition, ...], or a dict with x and with "
            "each decoder input except z under that input's name. Received: "
            f"{describe_structure(inputs)}."
        )

    def _get_condition_inputs(self) -> list[Nest]:
        """Return the decoder's symbolic inputs other than z, as they follow x in the input."""
        if not isinstance(self._decoder_inputs, dict):
            return self._decoder_inputs[1:]
        latent_key = _find_latent_key(self._decoder_inputs, self._encoder.outputs[0].shape[-1])
        return [{key: value for key, value in self._decoder_inputs.items() if key != latent_key}]


def _has_only_x_inputs(encoder_inputs: Nest, likelihood: Likelihood) -> bool:
    """Return whether the encoder declares exactly one input for each array of x."""
    if encoder_inputs is None:
        return False
    if not tree.is_nested(encoder_inputs):
        return True
    input_count = len(tree.flatten(encoder_inputs))
    return isinstance(likelihood, Outputs) and input_count == len(likelihood.members)


def _find_latent_key(decoder_inputs: dict[str, keras.KerasTensor], latent_dim: int) -> str:
    """Return the key of z: `"z"`, or else that of the only input of shape `(batch, latent_dim)`."""
    keys = [key for key, value in decoder_inputs.items() if tuple(value.shape[1:]) == (latent_dim,)]
    if "z" in keys:
        return "z"
    if len(keys) != 1:
        raise ValueError(
            f"One of the decoder's inputs must be z, of shape (batch, {latent_dim}). Received: "
            f"input shapes {get_shapes(decoder_inputs)}. Give the latent input the key 'z'."
        )
    return keys[0]


def _unwrap_singleton(items: Nest) -> Nest:
    return items[0] if len(items) == 1 else list(items)
