"""The layers that turn an encoder's features into a mixture, and sample from it."""

from collections.abc import MutableMapping

import keras
import numpy as np
from keras import ops

from keras_pmd._arrays import Config, Nest, Shape, Tensor, get_density_dtype, to_density_dtype
from keras_pmd._checks import check_count, check_number
from keras_pmd._saving.layers import HeadConstants, convert_head_weights, get_format_3_constants
from keras_pmd._saving.serialization import register, serialize
from keras_pmd.distributions import kernels

MAX_PARTICLES = 1024  # the mixture density costs O(m²) for each example
# The defaults of `MixtureHead` at 20 or more latent dimensions.
LARGE_LATENT_OFFSET_SCALE = 0.2
LARGE_LATENT_GAIN = 0.3
LARGE_LATENT_LOG_VAR = -5


def check_num_particles(num_particles: object) -> int:
    """Return `num_particles` if it is an integer from 1 to `MAX_PARTICLES`, or raise."""
    return check_count("num_particles", num_particles, maximum=MAX_PARTICLES)


def compute_latent_size_fraction(latent_dim: int) -> float:
    """Return the position of log `latent_dim` between d ≤ 2, which is 0, and d ≥ 20, which is 1."""
    return float(np.clip(np.log10(latent_dim / 2), 0, 1))


@register
class ParticleReshape(keras.layers.Layer):
    """Split the last axis among the particles: `(batch, m · d)` to `(batch, m, d)`.

    Args:
        num_particles: m, the number of particles.

    Example:
        >>> pmd.ParticleReshape(3)(keras.Input((6,))).shape
        (None, 3, 2)
    """

    def __init__(self, num_particles: int, **kwargs: object) -> None:
        super().__init__(**kwargs)
        self.num_particles = check_num_particles(num_particles)

    def compute_output_shape(self, input_shape: Shape) -> Nest:
        count = self.num_particles
        if len(input_shape) != 2 or not input_shape[1] or input_shape[1] % count:
            raise ValueError(
                f"ParticleReshape needs inputs of shape (batch, width), where "
                f"num_particles={count} divides the width. Received: shape {tuple(input_shape)}. "
                f"Give the preceding layer {count} * latent_dim units."
            )
        return (input_shape[0], count, input_shape[1] // count)

    def call(self, inputs: Tensor) -> Tensor:
        return ops.reshape(inputs, (-1, *self.compute_output_shape(tuple(inputs.shape))[1:]))

    def get_config(self) -> Config:
        return {**super().get_config(), "num_particles": self.num_particles}


@register
class MixtureHead(keras.layers.Layer):
    """Both heads of a mixture encoder: `(batch, features)` to `mean, log_var`, `(batch, m, d)`.

    Kernel i is gain · (a shared linear head + offset_scale · a linear head of its own), except that
    `mean_gain` multiplies the shared head of the means.

    Defaults with two values are interpolated in log d, from the first at d ≤ 2 to the second at
    d ≥ 20. In a small latent space, kernels benefit from covering separate modes. In a large
    one, a kernel far from the posterior gets no weight, so the kernels must stay close.

    Args:
        latent_dim: d, the size of the latent space.
        num_particles: m, the number of kernels.
        offset_scale: The factor of each kernel's own head. Defaults to between 1 and 0.2.
        gain: The factor of the output. A small one lowers the head's effective learning
            rate, which stabilizes the kernels. Defaults to between 1 and 0.3.
        initial_log_var: A constant added to `log_var`. Narrow initial kernels keep more latent
            units active. Defaults to between 0 and −5.
        mean_gain: The factor of the means' shared head. Defaults to `gain` if that is given, and
            otherwise to 1.

    Example:
        >>> mean, log_var = pmd.MixtureHead(latent_dim=2)(keras.Input((32,)))
        >>> mean.shape
        (None, 10, 2)
    """

    def __init__(
        self,
        latent_dim: int,
        num_particles: int = 10,
        offset_scale: float | None = None,
        gain: float | None = None,
        initial_log_var: float | None = None,
        mean_gain: float | None = None,
        **kwargs: object,
    ) -> None:
        # Kernels can be narrower than half precision resolves.
        super().__init__(**{"dtype": get_density_dtype(), **kwargs})
        self.latent_dim = check_count("latent_dim", latent_dim)
        self.num_particles = check_num_particles(num_particles)
        size_fraction = compute_latent_size_fraction(latent_dim)
        if offset_scale is None:
            offset_scale = LARGE_LATENT_OFFSET_SCALE**size_fraction
        if mean_gain is None:
            mean_gain = 1.0 if gain is None else gain
        if gain is None:
            gain = LARGE_LATENT_GAIN**size_fraction
        self._format_3_constants = get_format_3_constants(gain, initial_log_var, size_fraction)
        if initial_log_var is None:
            initial_log_var = LARGE_LATENT_LOG_VAR * size_fraction
        self.offset_scale = check_number("offset_scale", offset_scale)
        self.gain = check_number("gain", gain, exclude_low=True)
        self.mean_gain = check_number("mean_gain", mean_gain, exclude_low=True)
        self.initial_log_var = check_number(
            "initial_log_var", initial_log_var, kernels.MIN_LOG_VAR, kernels.MAX_LOG_VAR
        )

    def build(self, input_shape: Shape) -> None:
        if len(input_shape) != 2:
            raise ValueError(
                "MixtureHead needs inputs of shape (batch, features). Received: shape "
                f"{tuple(input_shape)}. Put a Flatten or a pooling layer before it."
            )
        # One matrix, with columns ordered (mean or log_var, shared then each kernel, latent).
        width = 2 * (1 + self.num_particles) * self.latent_dim
        initializer = self._make_initializer(check_count("features", input_shape[1]))
        self.kernel = self.add_weight((input_shape[1], width), initializer, name="kernel")
        self.bias = self.add_weight((width,), "zeros", name="bias")

    def _make_initializer(self, feature_count: int) -> keras.Initializer | str:
        limit = (6 / (feature_count + self.latent_dim)) ** 0.5  # Glorot uniform for a single head
        return keras.initializers.RandomUniform(-limit, limit)

    def call(self, inputs: Tensor) -> tuple[Tensor, Tensor]:
        heads = ops.matmul(inputs, self.kernel) + self.bias
        heads = ops.reshape(heads, (-1, 2, 1 + self.num_particles, self.latent_dim))
        shared, offsets = ops.split(heads, [1], axis=2)
        if self.mean_gain != self.gain:
            shared = ops.multiply(
                shared, np.array([[[self.mean_gain / self.gain]], [[1]]], self.compute_dtype)
            )
        mean, log_var = ops.unstack(self.gain * (shared + self.offset_scale * offsets), 2, axis=1)
        return mean, log_var + self.initial_log_var

    def compute_output_shape(self, input_shape: Shape) -> Nest:
        return ((input_shape[0], self.num_particles, self.latent_dim),) * 2

    def save_own_variables(self, store: MutableMapping[str, Tensor]) -> None:
        super().save_own_variables(store)
        if self.built:
            store["constants"] = np.array([self.mean_gain, self.initial_log_var])

    def load_own_variables(self, store: MutableMapping[str, Tensor]) -> None:
        if not (self.built and len(store.keys())):
            super().load_own_variables(store)  # Keras reports the mismatch, if there is one
            return
        constants = HeadConstants(self.mean_gain, self.initial_log_var)
        kernel, bias = convert_head_weights(
            store, constants, self._format_3_constants, self.gain, self.latent_dim
        )
        super().load_own_variables({"0": kernel, "1": bias})

    def get_config(self) -> Config:
        names = (
            "latent_dim",
            "num_particles",
            "offset_scale",
            "gain",
            "initial_log_var",
            "mean_gain",
        )
        return {**super().get_config(), **{name: getattr(self, name) for name in names}}


@register
class KernelOffsets(MixtureHead):
    """Adds a `MixtureHead` whose weights start at zero to a plain encoder's two outputs."""

    def build(self, input_shape: Nest) -> None:
        super().build(input_shape[0])

    def _make_initializer(self, feature_count: int) -> str:
        return "zeros"

    def call(self, inputs: list[Tensor]) -> tuple[Tensor, Tensor]:
        features, mean, log_var = inputs
        mean_offset, log_var_offset = super().call(features)
        return mean[:, None] + mean_offset, log_var[:, None] + log_var_offset

    def compute_output_shape(self, input_shape: Nest) -> Nest:
        return super().compute_output_shape(input_shape[0])


@register
class MixtureSampler(keras.layers.Layer):
    """One draw from each kernel: `[mean, log_var]` to z = mean + exp(log_var / 2) · ε.

    All three are `(batch, m, d)`. It may also be called as `sampler(mean, log_var)`. A single
    tensor of point particles is returned unchanged.

    Args:
        kernel: `"gaussian"`, `"laplace"`, `"student_t"`, `"point"` or a `Kernel`. Pass the same
            kernel to the loss.
        antithetic: Whether the second half of the kernels reuse the negated noise of the first
            half. Each draw keeps its distribution, and the bound gets tighter. Defaults to true
            above two latent dimensions.
        seed: Random seed for the noise ε.

    Example:
        >>> tuple(pmd.MixtureSampler()(encoder(x)).shape)
        (100, 10, 2)
    """

    def __init__(
        self,
        kernel: kernels.Spec = "gaussian",
        antithetic: bool | None = None,
        seed: int | None = None,
        **kwargs: object,
    ) -> None:
        super().__init__(**{**kwargs, "dtype": get_density_dtype()})
        self.kernel = kernels.get(kernel)
        self.antithetic = antithetic
        self.seed = seed
        self.seed_generator = keras.random.SeedGenerator(seed)
        self.built = True

    def __call__(self, inputs: Nest, log_var: Tensor = None, **kwargs: object) -> Tensor:
        return super().__call__(inputs if log_var is None else [inputs, log_var], **kwargs)

    def call(self, inputs: Nest) -> Tensor:
        if not isinstance(inputs, list | tuple):
            return inputs
        self.compute_output_shape([tuple(a.shape) for a in inputs])
        mean, log_var = to_density_dtype(inputs)
        return mean + kernels.log_var_to_scale(log_var) * self._sample_noise(ops.shape(mean))

    def _sample_noise(self, shape: tuple[int, ...]) -> Tensor:
        is_antithetic = shape[-1] > 2 if self.antithetic is None else self.antithetic
        if not (is_antithetic and self.kernel.symmetric and len(shape) == 3 and shape[1] > 1):
            return self.kernel.sample(shape, self.seed_generator)
        row_count, particle_count, latent_dim = shape
        half_shape = (row_count, (particle_count + 1) // 2, latent_dim)
        noise = self.kernel.sample(half_shape, self.seed_generator)
        return ops.concatenate([noise, -noise[:, : particle_count // 2]], axis=1)

    def compute_output_shape(self, input_shape: Nest) -> Nest:
        if not isinstance(input_shape[0], list | tuple):
            return input_shape
        if len(input_shape) != 2 or tuple(input_shape[0][1:]) != tuple(input_shape[1][1:]):
            raise ValueError(
                "MixtureSampler needs [mean, log_var], both of shape (batch, particles, latent). "
                f"Received: shapes {list(input_shape)}."
            )
        return tuple(input_shape[0])

    def get_config(self) -> Config:
        config = {
            "kernel": serialize(self.kernel),
            "antithetic": self.antithetic,
            "seed": self.seed,
        }
        return {**super().get_config(), **config}
