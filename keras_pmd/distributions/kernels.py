"""Kernels: the standardized distribution of one component of a mixture posterior."""

import math
from types import ModuleType

import keras
from keras import ops

from keras_pmd._arrays import LOG_2PI, Config, Shape, Tensor, get_density_dtype, get_namespace
from keras_pmd._checks import check_number
from keras_pmd._saving.serialization import register, resolve_instance
from keras_pmd.distributions.tfp import Distribution

type KerasSeed = int | keras.random.SeedGenerator

# Within these bounds, squared standardized distances do not overflow float32.
MIN_LOG_VAR = -30.0
MAX_LOG_VAR = 20.0


class Kernel:
    """The distribution of the noise ε in z = mean + scale · ε, independent in each coordinate.

    To define a kernel, implement `log_prob` and `sample` with `keras.ops` for a distribution with
    mean zero, and register the class with `keras.saving.register_keras_serializable`.

    Attributes:
        symmetric: Whether −ε has the same distribution as ε, which allows antithetic sampling.

    Example:
        >>> class Wide(pmd.kernels.Kernel):
        ...     def log_prob(self, noise):
        ...         return -(noise**2) / 8 - np.log(8 * np.pi) / 2
        ...
        ...     def sample(self, shape, seed):
        ...         return keras.random.normal(shape, stddev=2.0, seed=seed)
        >>> vae = pmd.PMDVAE(encoder, decoder, kernel=Wide())
    """

    symmetric = False

    def log_prob(self, noise: Tensor) -> Tensor:
        """Compute the elementwise log density of `noise`."""
        raise NotImplementedError

    def sample(self, shape: Shape, seed: KerasSeed) -> Tensor:
        """Sample a noise tensor with the given `shape`, passing `seed` to `keras.random`."""
        raise NotImplementedError

    def to_tfp(self, tfd: ModuleType, loc: Tensor, scale: Tensor) -> Distribution:
        """Return the elementwise distribution of loc + scale · ε in TensorFlow Probability.

        Args:
            tfd: The module `tensorflow_probability.distributions`.
            loc: The component means, `(..., d)`.
            scale: The component scales, `(..., d)`.
        """
        raise NotImplementedError(
            "`kernel` must implement `to_tfp` to be converted to a TFP distribution. Received: "
            f"a {type(self).__name__}. Define `to_tfp` on that class."
        )

    def get_config(self) -> Config:
        return {}

    @classmethod
    def from_config(cls, config: Config) -> Kernel:
        return cls(**config)

    def is_equivalent(self, other: Kernel) -> bool:
        """Return whether `other` has the same class and config."""
        return type(self) is type(other) and self.get_config() == other.get_config()


@register
class Point(Kernel):
    """A point mass at zero, so every sample equals its component's mean.

    Example:
        >>> vae = pmd.PMDVAE(encoder, decoder, kernel=pmd.kernels.Point())
    """

    def log_prob(self, noise: Tensor) -> Tensor:
        raise ValueError(
            "`log_prob` requires a `kernel` with a density. Received: kernel='point', which has "
            "no density. Use the mixture's `weights` and `means`, or another kernel."
        )

    def sample(self, shape: Shape, seed: KerasSeed) -> Tensor:
        return ops.zeros(shape, get_density_dtype())

    def to_tfp(self, tfd: ModuleType, loc: Tensor, scale: Tensor) -> Distribution:
        return tfd.Deterministic(loc)


@register
class GaussianKernel(Kernel):
    """Standard normal noise, for which `log_var` is the component's log variance.

    Example:
        >>> vae = pmd.PMDVAE(encoder, decoder, kernel=pmd.kernels.GaussianKernel())
    """

    symmetric = True

    def log_prob(self, noise: Tensor) -> Tensor:
        return -0.5 * (noise * noise + LOG_2PI)

    def sample(self, shape: Shape, seed: KerasSeed) -> Tensor:
        return keras.random.normal(shape, dtype=get_density_dtype(), seed=seed)

    def to_tfp(self, tfd: ModuleType, loc: Tensor, scale: Tensor) -> Distribution:
        return tfd.Normal(loc, scale)


@register
class Laplace(Kernel):
    """Standard Laplace noise, with density ½ exp(−|ε|).

    Example:
        >>> vae = pmd.PMDVAE(encoder, decoder, kernel=pmd.kernels.Laplace())
    """

    symmetric = True

    def log_prob(self, noise: Tensor) -> Tensor:
        return -abs(noise) - math.log(2)

    def sample(self, shape: Shape, seed: KerasSeed) -> Tensor:
        # The difference of two standard exponential variables has a Laplace distribution.
        first, second = _sample_uniform_pair(shape, seed)
        return ops.log(first) - ops.log(second)

    def to_tfp(self, tfd: ModuleType, loc: Tensor, scale: Tensor) -> Distribution:
        return tfd.Laplace(loc, scale)


@register
class StudentT(Kernel):
    """Student's t noise.

    Args:
        degrees_of_freedom: A number greater than 2, so that the variance is finite.

    Example:
        >>> vae = pmd.PMDVAE(encoder, decoder, kernel=pmd.kernels.StudentT(degrees_of_freedom=4))
    """

    symmetric = True

    def __init__(self, degrees_of_freedom: float = 5.0) -> None:
        self.degrees_of_freedom = check_number(
            "degrees_of_freedom", degrees_of_freedom, low=2, exclude_low=True
        )

    def log_prob(self, noise: Tensor) -> Tensor:
        df = self.degrees_of_freedom
        constant = math.lgamma((df + 1) / 2) - math.lgamma(df / 2) - math.log(df * math.pi) / 2
        return constant - (df + 1) / 2 * get_namespace(noise).log1p(noise * noise / df)

    def sample(self, shape: Shape, seed: KerasSeed) -> Tensor:
        # Bailey's polar method needs no rejection loop, unlike a gamma sampler.
        df = self.degrees_of_freedom
        radial_uniform, angular_uniform = _sample_uniform_pair(shape, seed)
        radius = ops.sqrt(df * ops.expm1(-2 / df * ops.log(radial_uniform)))
        return radius * ops.cos(2 * math.pi * angular_uniform)

    def to_tfp(self, tfd: ModuleType, loc: Tensor, scale: Tensor) -> Distribution:
        return tfd.StudentT(self.degrees_of_freedom, loc, scale)

    def get_config(self) -> Config:
        return {"degrees_of_freedom": self.degrees_of_freedom}


def _sample_uniform_pair(shape: Shape, seed: KerasSeed) -> tuple[Tensor, Tensor]:
    """Sample two independent tensors from the uniform distribution on (0, 1]."""
    samples = 1 - keras.random.uniform((2, *shape), dtype=get_density_dtype(), seed=seed)
    return samples[0], samples[1]


def log_var_to_scale(log_var: Tensor) -> Tensor:
    """Compute exp(log_var / 2), with `log_var` clipped to [MIN_LOG_VAR, MAX_LOG_VAR].

    The clip has a straight-through gradient, so training can move `log_var` back into the range.
    """
    detached = ops.stop_gradient(log_var)
    clipped = ops.clip(detached, MIN_LOG_VAR, MAX_LOG_VAR) + (log_var - detached)
    return ops.exp(0.5 * clipped)


type Spec = Kernel | str | Config

_KERNELS_BY_NAME: dict[str, type[Kernel]] = {
    "point": Point,
    "gaussian": GaussianKernel,
    "laplace": Laplace,
    "student_t": StudentT,
}


def get(kernel: Spec) -> Kernel:
    """Convert `kernel`, given as a name, a serialized config or an instance, to a `Kernel`."""
    return resolve_instance("kernel", kernel, Kernel, _KERNELS_BY_NAME)
