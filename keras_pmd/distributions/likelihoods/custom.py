"""A likelihood defined by a user's log density function or TFP distribution."""

import functools
import inspect
from collections.abc import Callable
from typing import Self

import keras
import numpy as np
from keras import ops, tree

from keras_pmd._arrays import Config, Nest, Tensor, make_integer_seed, map_arrays, to_numpy
from keras_pmd._saving.serialization import deserialize_if_config, register, serialize
from keras_pmd.distributions import tfp
from keras_pmd.distributions.likelihoods.base import Family


@register
class Custom(Family):
    """A likelihood defined by a function.

    The function's arguments always have exactly one batch axis, `(rows, ...)`. To save the model,
    register the function with `keras.saving.register_keras_serializable`.

    Args:
        function: Either `function(x, output)`, which computes the log density with `keras.ops`,
            elementwise or summed over each row, and whose `output` is treated as the mean; or
            `function(output)`, which returns a TFP distribution and requires TensorFlow.

    Example:
        >>> laplace = pmd.likelihoods.Custom(lambda x, mean: -keras.ops.abs(x - mean) - np.log(2))
        >>> vae = pmd.PMDVAE(encoder, decoder, laplace)
    """

    def __init__(self, function: Callable[..., Tensor], **kwargs: object) -> None:
        super().__init__(**kwargs)
        self.function = deserialize_if_config(function)
        reject_keras_loss(self.function)
        parameters = inspect.signature(self.function).parameters.values()
        num_required = sum(parameter.default is parameter.empty for parameter in parameters)
        self.uses_tfp = num_required <= 1
        self.output_rank = 1
        if self.uses_tfp:
            tfp.require_tensorflow("likelihood")

    def clone(self) -> Self:
        return type(self)(self.function)

    def check_shapes(
        self, row_shape: tuple[int, ...], output_shapes: list[tuple[int, ...]]
    ) -> None:
        # Several parameters per feature are valid, but fewer than one would broadcast silently.
        if sum(np.prod(shape) for shape in output_shapes) < np.prod(row_shape):
            super().check_shapes(row_shape, output_shapes)

    def configure_for_shapes(
        self, row_shape: tuple[int, ...], output_shapes: list[tuple[int, ...]]
    ) -> None:
        self.output_rank = len(output_shapes[0])

    def log_density(self, x: Tensor, output: Nest) -> Tensor:
        batch_size = ops.shape(x)[0]
        num_particles = ops.shape(tree.flatten(output)[0])[1]

        def flatten_particles(array: Tensor) -> Tensor:
            """Broadcast to `(b, m, ...)`, and reshape to `(b · m, ...)`."""
            event_shape = tuple(array.shape)[2:]
            array = ops.broadcast_to(array, (batch_size, num_particles, *event_shape))
            return ops.reshape(array, (-1, *event_shape))

        flat_x = flatten_particles(x)
        flat_output = map_arrays(flatten_particles, output)
        if self.uses_tfp:
            log_densities = self.function(flat_output).log_prob(flat_x)
        else:
            log_densities = self.function(flat_x, flat_output)
        row_shape = tuple(x.shape)[2:]
        result_shape = tuple(log_densities.shape)
        if not result_shape or result_shape[1:] != row_shape[: len(result_shape) - 1]:
            raise ValueError(
                "The `likelihood` function must return a log density for each value, with shape "
                f"(rows, *{row_shape}), or, without `allow_missing`, one for each row. Received: "
                f"shape {result_shape}."
            )
        return ops.reshape(log_densities, (batch_size, num_particles, *result_shape[1:]))

    def compute_mean(self, output: Nest) -> Tensor:
        if not self.uses_tfp:
            return output
        first_output = tree.flatten(output)[0]
        batch_rank = len(first_output.shape) - self.output_rank
        flat_output = map_arrays(
            lambda array: ops.reshape(array, (-1, *array.shape[batch_rank:])), output
        )
        distribution = self.function(flat_output)
        try:
            mean = distribution.mean()
        except NotImplementedError:
            raise ValueError(
                "This operation requires a `likelihood` that implements `mean`. Received: a "
                f"{type(distribution).__name__}, which does not. Request samples instead, with "
                "`sample(n, noise=True)` or `impute(x, num_samples=k)`."
            ) from None
        return ops.reshape(mean, (*ops.shape(first_output)[:batch_rank], *mean.shape[1:]))

    def draw(self, output: Nest, rng: np.random.Generator) -> np.ndarray:
        if not self.uses_tfp:
            raise ValueError(
                "Sampling requires a `likelihood` that implements `draw`. Received: a log density "
                "function. Request means instead, or subclass `keras_pmd.likelihoods.Family` and "
                "define `log_density` and `draw`."
            )
        stateless_seed = (make_integer_seed(rng), 0)
        return to_numpy(self.function(output).sample(seed=stateless_seed))

    def get_config(self) -> Config:
        return {**super().get_config(), "function": serialize(self.function)}


def reject_keras_loss(likelihood: object) -> None:
    """Raise if `likelihood` is a Keras loss or metric, or its name, which `fit` would maximize."""
    value = likelihood.func if isinstance(likelihood, functools.partial) else likelihood
    exports = vars(keras.losses) | vars(keras.metrics)
    if isinstance(value, str):
        is_loss = value.lower() in (*map(str.lower, exports), "mse", "mae", "bce")
    else:
        value_type = value if isinstance(value, type) else type(value)
        functions = [*exports.values(), ops.binary_crossentropy, ops.categorical_crossentropy]
        is_loss = issubclass(value_type, keras.Loss | keras.Metric) or any(
            value is function for function in functions
        )
    if is_loss:
        raise ValueError(
            "`likelihood` must be a log density, which training maximizes. Received: the Keras "
            f"loss {likelihood!r}. For a cross-entropy, pass 'bernoulli' or 'categorical'. For "
            "`weight` times the summed squared error, pass "
            "`pmd.likelihoods.Gaussian(scale=(2 * weight) ** -0.5)`, or 'gaussian' to learn it."
        )
