"""The input side of a generated encoder: symbolic inputs and their data-dependent scaling."""

import keras
from keras import ops, tree

from keras_pmd._arrays import Nest, Tensor
from keras_pmd._checks import check_count
from keras_pmd._networks.data_scale import DataScale
from keras_pmd.distributions.likelihoods import Likelihood, Outputs
from keras_pmd.vae.exposure import MIN_EXPOSURE

# `initialize_from_data` finds these layers by name, also in saved models.
ENCODER_BODY_NAME = "encoder_body"
EXPOSURE_SCALE_NAME = "exposure_units"


def make_inputs(shape: Nest, likelihood: Likelihood) -> Nest:
    """Return a `keras.Input` for each array of x, from the row `shape` or a nest of shapes."""
    if isinstance(likelihood, Outputs):
        shapes = likelihood.split_members("`shape`", shape)
        inputs = list(map(make_inputs, shapes, likelihood.members, strict=True))
        return likelihood.merge_members(inputs)
    sizes = shape if isinstance(shape, list | tuple) else (shape,)
    return keras.Input(tuple(check_count("shape", size) for size in sizes))


def list_array_likelihoods(likelihood: Likelihood) -> list[Likelihood]:
    """Return the likelihood of each array of x, in the order of `tree.flatten(x)`."""
    if isinstance(likelihood, Outputs):
        return [leaf for member in likelihood.members for leaf in list_array_likelihoods(member)]
    return [likelihood]


def scale_input(x: Tensor, likelihood: Likelihood) -> Tensor:
    """Standardize one input array, or one-hot encode it if it holds class labels."""
    class_count = getattr(likelihood, "num_classes", None)
    if class_count:
        return ops.one_hot(ops.cast(x, "int32"), class_count)
    return DataScale()(x)


def scale_exposure(exposure: Tensor) -> Tensor:
    """Return the standardized log of `exposure`, `(batch, 1)`."""
    return DataScale(name=EXPOSURE_SCALE_NAME)(ops.log(ops.maximum(exposure, MIN_EXPOSURE)))


def make_encoder_model(inputs: Nest, outputs: Nest) -> keras.Model:
    """Return the encoder that maps the symbolic `inputs` to `outputs`."""
    if not isinstance(inputs, dict) or any(map(tree.is_nested, inputs.values())):
        return keras.Model(inputs, outputs, name="encoder")
    # Keras requires dict inputs to be named after their keys. The other layers go in a nested
    # model, so that their names cannot collide with the keys.
    named_inputs = {
        key: keras.Input(tensor.shape[1:], name=key.replace("/", "_"))
        for key, tensor in inputs.items()
    }
    body = keras.Model(tree.flatten(inputs), outputs, name=ENCODER_BODY_NAME)
    return keras.Model(named_inputs, body(tree.flatten(named_inputs)), name="encoder")
