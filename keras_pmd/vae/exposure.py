"""Makes the rates of a count likelihood proportional to each row's exposure."""

import keras
from keras import ops, tree

from keras_pmd._arrays import Config, Nest, Shape, Tensor, get_density_dtype, get_shapes
from keras_pmd._networks.introspection import get_declared_inputs
from keras_pmd._saving.serialization import register
from keras_pmd.distributions.likelihoods import Columns, Likelihood, Outputs
from keras_pmd.distributions.likelihoods.counts import RateFamily

MIN_EXPOSURE = 1e-30  # Keeps the log of an invalid exposure finite until validation raises.


@register
class Exposure(keras.layers.Layer):
    """Maps `[rates, exposure]` to their product. With `from_log`, rates in and out are logs."""

    def __init__(self, from_log: bool = False, **kwargs: object) -> None:
        super().__init__(**{**kwargs, "dtype": get_density_dtype()})
        self.from_log = from_log

    def call(self, inputs: list[Tensor]) -> Tensor:
        rates, exposure = inputs
        exposure = ops.maximum(exposure[(..., *[None] * (len(rates.shape) - 2))], MIN_EXPOSURE)
        return rates + ops.log(exposure) if self.from_log else rates * exposure

    def compute_output_shape(self, input_shape: list[Shape]) -> Shape:
        return input_shape[0]

    def get_config(self) -> Config:
        return {**super().get_config(), "from_log": self.from_log}


def make_exposure_input() -> Tensor:
    """Return the symbolic exposure, `(batch, 1)`."""
    return keras.Input((1,), name="row_exposure")


def make_exposure_decoder(z: Tensor, output: Nest, likelihood: Likelihood) -> keras.Model:
    """Return a decoder of `[z, exposure]`, given the symbolic `output` at an exposure of 1."""
    families = likelihood.get_families()
    if not any(isinstance(family, RateFamily) for family in families):
        raise ValueError(
            "`exposure` needs a Poisson or negative binomial likelihood, or a zero-inflated one. "
            f"Received: likelihood families {[type(family).__name__ for family in families]}."
        )
    exposure = make_exposure_input()
    return keras.Model([z, exposure], _scale_rates(likelihood, output, exposure), name="decoder")


def add_exposure_input(decoder: keras.Layer, likelihood: Likelihood) -> keras.Model:
    """Wrap a user's `decoder` of z in a new decoder of `[z, exposure]`."""
    inputs = get_declared_inputs(decoder)
    if inputs is None or tree.is_nested(inputs):
        received = "no declared input" if inputs is None else f"input shapes {get_shapes(inputs)}"
        raise ValueError(
            "With `exposure=True`, `decoder` must start with one `keras.Input`, for z. Received: "
            f"{decoder.name!r}, with {received}. Alternatively, pass the exposure as a condition, "
            "and multiply by it in the decoder."
        )
    z = keras.Input(inputs.shape[1:])
    return make_exposure_decoder(z, decoder(z), likelihood)


def _scale_rates(likelihood: Likelihood, output: Nest, exposure: Tensor) -> Nest:
    """Multiply the parts of `output` that are rates by `exposure`."""
    if isinstance(likelihood, RateFamily):
        return Exposure(likelihood.from_log)([output, exposure])
    if not isinstance(likelihood, Outputs | Columns):
        return output
    is_split = isinstance(likelihood, Columns) and tree.is_nested(output)
    parts = output if is_split else likelihood.split_members("The decoder's output", output)
    scaled_parts = [
        _scale_rates(member, part, exposure)
        for member, part in zip(likelihood.members, parts, strict=True)
    ]
    if isinstance(likelihood, Outputs):
        return likelihood.merge_members(scaled_parts)
    return scaled_parts
