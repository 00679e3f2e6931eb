"""Prior distributions over a latent vector or a model's parameters."""

import functools
from typing import Self

import keras
import numpy as np
from keras import ops
from numpy.typing import ArrayLike

from keras_pmd._arrays import (
    LOG_2PI,
    Config,
    Data,
    Seed,
    Shape,
    Tensor,
    get_density_dtype,
    get_namespace,
    make_integer_seed,
    make_rng,
    numpy_ops,
    to_numpy,
)
from keras_pmd._checks import check_count
from keras_pmd._saving.serialization import register, resolve_instance
from keras_pmd.distributions import kernels, tfp
from keras_pmd.distributions.mixture import Mixture

_NUM_MOMENT_SAMPLES = 4096  # estimates a normal's standard deviation to about 1%
_MAX_INITIAL_MEAN_STD = 0.7  # keeps the initial components of `LearnedMixture` overlapping


class _TemplateLayer(keras.layers.Layer):
    """A layer whose `make_from_template()` constructs a new instance from the same arguments.

    This is a separate base class because a `__new__` in `Prior` would replace the signature that
    `inspect` reports for `Prior`.
    """

    def __new__(cls, *args: object, **kwargs: object) -> Self:
        layer = super().__new__(cls, *args, **kwargs)
        vars(layer)["make_from_template"] = functools.partial(cls, *args, **kwargs)
        return layer


class Prior(_TemplateLayer):
    """A distribution over vectors of length `dim`.

    To define a prior, implement `log_prob` with `keras.ops`, and `sample`.

    Args:
        dim: The vector length. With `None`, the instance is a template: each model constructs its
            own prior from the same arguments, and sets `dim` to its latent dimension.

    Example:
        >>> class Logistic(pmd.priors.Prior):
        ...     def log_prob(self, z):
        ...         return keras.ops.sum(-z - 2 * keras.ops.softplus(-z), axis=-1)
        ...
        ...     def sample(self, num_samples, seed=None):
        ...         return np.random.default_rng(seed).logistic(size=(num_samples, self.dim))
    """

    def __init__(self, dim: int | None = None, **kwargs: object) -> None:
        super().__init__(**{**kwargs, "dtype": get_density_dtype()})
        self.dim = None if dim is None else check_count("dim", dim)

    def log_prob(self, z: Tensor) -> Tensor:
        """Compute log p(z): `(..., dim)` to `(...)`."""
        raise NotImplementedError

    def sample(self, num_samples: int, seed: Seed = None) -> np.ndarray:
        """Draw independent samples, `(num_samples, dim)`, using the random `seed`."""
        raise NotImplementedError

    def get_moments(self) -> tuple[np.ndarray, np.ndarray]:
        """Return a location and a scale, each `(dim,)`, for quadrature grids and proposals.

        The default is the median and the standard deviation of a seeded sample.
        """
        samples = to_numpy(self.sample(_NUM_MOMENT_SAMPLES, seed=0))
        return np.median(samples, axis=0), samples.std(axis=0)

    def set_dim(self, dim: int) -> None:
        """Set the vector length and create the weights. Raise if the length is already another."""
        if self.dim not in (None, dim):
            raise ValueError(
                f"`prior` must be over vectors of length {dim}, the latent dimension. Received: a "
                f"{type(self).__name__} with dim={self.dim}. Construct it with {dim} dimensions."
            )
        self.dim = dim
        if not self.built:
            self.build((None, dim))

    def build(self, input_shape: Shape) -> None:
        self.dim = input_shape[-1]

    def get_config(self) -> Config:
        return {**super().get_config(), "dim": self.dim}


class LocationScale(Prior):
    """Independent variables loc + scale · ε, where ε follows the class attribute `kernel`."""

    kernel: kernels.Kernel

    def __init__(
        self, dim: int | None = None, loc: ArrayLike = 0.0, scale: ArrayLike = 1.0, **kwargs: object
    ) -> None:
        loc = np.array(loc, "float64")
        scale = np.array(scale, "float64")
        # A 2-D parameter has one row per particle. An invalid value there is not an error, because
        # it only gives that particle zero density.
        if loc.ndim != 2:
            loc = _to_finite_array("loc", loc.tolist())
        if scale.ndim != 2:
            scale = _to_finite_array("scale", scale.tolist(), positive=True)
        super().__init__(_infer_dim(dim, loc, scale), **kwargs)
        self.loc = loc
        self.scale = scale

    def standardize_values(self, z: Tensor) -> Tensor:
        """Compute (z − loc) / scale for `z` with shape `(..., dim)`."""
        if not self.loc.any() and (self.scale == 1).all():
            return z
        xp = get_namespace(z)
        return (z - xp.cast(self.loc, z.dtype)) / xp.cast(self.scale, z.dtype)

    def _sum_log_scales(self, dim: int) -> float:
        return float(np.log(np.broadcast_to(self.scale, dim)).sum())

    def log_prob(self, z: Tensor) -> Tensor:
        log_densities = self.kernel.log_prob(self.standardize_values(z))
        return get_namespace(z).sum(log_densities, axis=-1) - self._sum_log_scales(z.shape[-1])

    def sample(self, num_samples: int, seed: Seed = None) -> np.ndarray:
        loc, scale = self.get_moments()
        return Mixture(np.zeros(1), loc[None], scale[None], self.kernel).sample(num_samples, seed)

    def get_moments(self) -> tuple[np.ndarray, np.ndarray]:
        dim = check_count("dim", self.dim)
        return np.broadcast_to(self.loc, dim), np.broadcast_to(self.scale, dim)

    def get_config(self) -> Config:
        return {**super().get_config(), "loc": self.loc.tolist(), "scale": self.scale.tolist()}


@register
class Normal(LocationScale):
    """Independent normal variables.

    Args:
        dim: The number of variables. `None` infers it from `loc` or `scale`, or else from the
            model; in a dict of priors, it then means a scalar.
        loc: The means: a number or `(dim,)`.
        scale: The standard deviations: a number or `(dim,)`. In a dict of priors, an entry that
            depends on earlier entries may pass their values as `loc` and `scale`.

    Example:
        >>> pmd.priors.Normal(3, loc=1.0, scale=[1.0, 2.0, 5.0]).sample(10, seed=0).shape
        (10, 3)
    """

    kernel = kernels.GaussianKernel()

    def compute_log_normalizer(self, dim: int) -> float:
        """Compute the constant log p(z) + ½ ‖standardize(z)‖² for vectors of length `dim`."""
        return -0.5 * dim * LOG_2PI - self._sum_log_scales(dim)


@register
class LaplacePrior(LocationScale):
    """Independent Laplace variables, each with the density exp(−|z − loc| / scale) / (2 scale).

    Args:
        dim: The number of variables, as in `Normal`.
        loc: The means: a number or `(dim,)`.
        scale: The mean absolute deviations: a number or `(dim,)`.

    Example:
        >>> print(pmd.priors.LaplacePrior(2, scale=0.5).log_prob(np.array([1.0, -2.0])))
        -6.0
    """

    kernel = kernels.Laplace()


class _MixturePrior(Prior):
    """The base class of priors that are mixtures of `k` diagonal Gaussians."""

    def _get_parameters(self) -> tuple[Tensor, Tensor, Tensor]:
        """Return the log weights `(k,)`, the means `(k, dim)` and the scales `(k, dim)`."""
        raise NotImplementedError

    def to_mixture(self) -> Mixture:
        """Return a `Mixture` that holds the current parameters as NumPy arrays."""
        return Mixture(*to_numpy(self._get_parameters()))

    def log_prob(self, z: Tensor) -> Tensor:
        if isinstance(z, np.ndarray):
            return self.to_mixture().log_prob(z)
        log_weights, means, scales = (ops.cast(array, z.dtype) for array in self._get_parameters())
        return Mixture(log_weights, means, scales).log_prob(z)

    def sample(self, num_samples: int, seed: Seed = None) -> np.ndarray:
        return self.to_mixture().sample(num_samples, seed)

    def get_moments(self) -> tuple[np.ndarray, np.ndarray]:
        mixture = self.to_mixture()
        mean = mixture.mean()
        variance = mixture.weights @ (mixture.scales**2 + (mixture.means - mean) ** 2)
        return mean, np.sqrt(variance)


@register
class GaussianMixture(_MixturePrior):
    """A fixed mixture of diagonal Gaussians.

    Args:
        means: The component means, `(components, dim)`.
        scales: The standard deviations: a number, `(components,)` or `(components, dim)`.
        weights: The unnormalized component weights, `(components,)`. They are equal by default.

    Example:
        >>> prior = pmd.priors.GaussianMixture([[-2.0, 0.0], [2.0, 0.0]], scales=0.5)
        >>> prior.sample(10, seed=0).shape
        (10, 2)
    """

    def __init__(
        self,
        means: ArrayLike,
        scales: ArrayLike = 1.0,
        weights: ArrayLike | None = None,
        **kwargs: object,
    ) -> None:
        means = _to_finite_array("means", means)
        scales = _to_finite_array("scales", scales, positive=True)
        weights_shape = means.shape[:1]
        if weights is None:
            weights = np.ones(weights_shape)
        weights = _to_finite_array("weights", weights, positive=True)
        if (
            means.ndim != 2
            or weights.shape != weights_shape
            or scales.shape not in ((), weights_shape, means.shape)
        ):
            raise ValueError(
                "`means` must have shape (components, dim), `weights` must have shape "
                "(components,), and `scales` must be a number or have either shape. Received: "
                f"shapes means={means.shape}, weights={weights.shape} and scales={scales.shape}."
            )
        super().__init__(**{**kwargs, "dim": means.shape[1]})
        if scales.ndim == 1:
            scales = scales[:, None]
        self.means = means
        self.scales = np.broadcast_to(scales, means.shape).copy()
        self.log_weights = numpy_ops.log_softmax(np.log(weights))

    def _get_parameters(self) -> tuple[Tensor, Tensor, Tensor]:
        return self.log_weights, self.means, self.scales

    def get_config(self) -> Config:
        return {
            **super().get_config(),
            "means": self.means.tolist(),
            "scales": self.scales.tolist(),
            "weights": np.exp(self.log_weights).tolist(),
        }


@register
class LearnedMixture(_MixturePrior):
    """A mixture of diagonal Gaussians whose parameters are trained with the model.

    Args:
        num_components: The number of Gaussians.
        dim: The vector length. The default is the model's latent dimension.
        seed: The random seed for the initial means.

    Example:
        >>> vae = pmd.PMDVAE(encoder, decoder, prior=pmd.priors.LearnedMixture(5))
        >>> vae.prior.num_components
        5
    """

    def __init__(
        self,
        num_components: int = 10,
        dim: int | None = None,
        seed: int | None = None,
        **kwargs: object,
    ) -> None:
        super().__init__(dim, **kwargs)
        self.seed = seed
        self.num_components = check_count("num_components", num_components)

    def build(self, input_shape: Shape) -> None:
        super().build(input_shape)
        dim = check_count("dim", self.dim)
        shape = (self.num_components, dim)
        # The initial mixture approximates a standard normal distribution.
        mean_initializer = keras.initializers.RandomNormal(
            mean=0, stddev=min(_MAX_INITIAL_MEAN_STD, dim**-0.5), seed=self.seed
        )
        self.logits = self.add_weight(shape[:1], "zeros", name="logits", autocast=False)
        self.means = self.add_weight(shape, mean_initializer, name="means", autocast=False)
        self.log_var = self.add_weight(shape, "zeros", name="log_var", autocast=False)

    def _get_parameters(self) -> tuple[Tensor, Tensor, Tensor]:
        log_weights = ops.log_softmax(ops.convert_to_tensor(self.logits))
        scales = kernels.log_var_to_scale(ops.convert_to_tensor(self.log_var))
        return log_weights, ops.convert_to_tensor(self.means), scales

    def get_config(self) -> Config:
        return {**super().get_config(), "num_components": self.num_components}


@register
class TFPPrior(Prior):
    """A fixed TFP distribution as a prior. Models wrap a TFP `prior` in this class automatically.

    Args:
        distribution: A distribution over vectors, or over scalars for independent coordinates.
        dim: The vector length, if `distribution` is over scalars.
    """

    def __init__(self, distribution: Data, dim: int | None = None, **kwargs: object) -> None:
        tfp.require_tensorflow("prior")
        if not tfp.is_tfp(distribution):
            distribution = tfp.from_config(distribution)
        shape = (*distribution.batch_shape, *distribution.event_shape)
        if len(shape) > 1:
            raise ValueError(
                "A TFP `prior` must be a distribution over one scalar or one vector. Received: "
                f"batch shape {distribution.batch_shape} and event shape "
                f"{distribution.event_shape}."
            )
        super().__init__(shape[0] if shape else dim, **kwargs)
        # The closure excludes the distribution from Keras' and TensorFlow's variable tracking.
        self._get_distribution = lambda: distribution

    def log_prob(self, z: Tensor) -> Tensor:
        distribution = self._get_distribution()
        log_prob = ops.cast(distribution.log_prob(ops.cast(z, distribution.dtype)), z.dtype)
        return log_prob if len(distribution.event_shape) else ops.sum(log_prob, axis=-1)

    def sample(self, num_samples: int, seed: Seed = None) -> np.ndarray:
        distribution = self._get_distribution()
        is_scalar = not (len(distribution.batch_shape) or len(distribution.event_shape))
        shape = (num_samples, check_count("dim", self.dim)) if is_scalar else (num_samples,)
        stateless_seed = (make_integer_seed(make_rng(seed)), 0)
        return to_numpy(distribution.sample(shape, seed=stateless_seed))

    def get_config(self) -> Config:
        return {**super().get_config(), "distribution": tfp.to_config(self._get_distribution())}


def _to_finite_array(name: str, value: ArrayLike, *, positive: bool = False) -> np.ndarray:
    """Convert the argument `name` to a float64 array, and check its values."""
    array = np.array(value, "float64")
    if not np.isfinite(array).all() or (positive and (array <= 0).any()):
        expected = "finite and positive" if positive else "finite"
        raise ValueError(f"`{name}` must be {expected}. Received: {name}={value!r}.")
    return array


def _infer_dim(dim: int | None, loc: np.ndarray, scale: np.ndarray) -> int | None:
    """Return the vector length that `dim`, `loc` and `scale` specify, or `None` if none does."""
    lengths = set()
    for parameter in (loc, scale):
        # Shape `(particles, 1)` holds one scalar per particle, which broadcasts to any length.
        if parameter.ndim > 0 and parameter.shape[1:] != (1,):
            lengths.add(parameter.shape[-1])
    if dim is not None:
        lengths.add(dim)
    if len(lengths) > 1 or max(loc.ndim, scale.ndim) > 2:
        raise ValueError(
            "`loc` and `scale` must be numbers or vectors of length `dim`. Received: "
            f"dim={dim} and shapes {loc.shape} and {scale.shape}."
        )
    return lengths.pop() if lengths else None


type Spec = "Prior | str | Config | tfp.Distribution | None"

_PRIORS_BY_NAME: dict[str, type[Prior]] = {"normal": Normal, "learned_mixture": LearnedMixture}


def get(prior: Spec) -> Prior:
    """Convert `prior` to a `Prior`.

    Args:
        prior: A name, a TFP distribution, a serialized config, a `Prior`, or `None` for the
            standard normal distribution.

    Returns:
        The prior. For a template, which has `dim=None`, this is a new instance.
    """
    if prior is None:
        return Normal()
    if tfp.is_tfp(prior):
        return TFPPrior(prior)
    if isinstance(prior, LocationScale) and max(prior.loc.ndim, prior.scale.ndim) > 1:
        raise ValueError(
            "The `loc` and `scale` of `prior` must be numbers or vectors, except in a dict of "
            f"priors. Received: shapes {prior.loc.shape} and {prior.scale.shape}."
        )
    if isinstance(prior, Prior) and prior.dim is None:
        return prior.make_from_template()
    return resolve_instance("prior", prior, Prior, _PRIORS_BY_NAME)
