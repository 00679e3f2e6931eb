"""Adapts `Prior` objects and the distributions of SciPy and TFP to one NumPy interface."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from keras_pmd._arrays import make_integer_seed, to_numpy
from keras_pmd.distributions import priors, tfp
from keras_pmd.posterior.log_density import BatchedLogDensity
from keras_pmd.posterior.priors.supports import (
    AffineTransform,
    BijectorTransform,
    IntervalTransform,
    SimplexTransform,
    SupportTransform,
)

type PriorSource = Any  # a `Prior`, or a SciPy or TFP distribution; they have no common type

_NUM_TRACING_DRAWS = 16
_PRIOR_CHUNK_SIZE = 1024


class PriorAdapter(NamedTuple):
    """The distribution of one prior entry, on flat values of shape `(m, size)`.

    Attributes:
        shape: The shape of one value.
        transform: The bijection from unconstrained points to values.
        log_prob: Maps values to terms that sum to the log density, `(m, size)` or `(m, 1)`.
        sample: Maps a number of draws and a generator to values.
        is_factorized: Whether `log_prob` and `transform` act on each coordinate separately.
        make_noncentering: Returns the map from standardized values, for a location-scale family.
        epsilon: The relative rounding error of `log_prob`.
        differentiable_log_prob: `log_prob` as a backend function, if it is written in `keras.ops`.
    """

    shape: tuple[int, ...]
    transform: SupportTransform
    log_prob: Callable[[np.ndarray], np.ndarray]
    sample: Callable[[int, np.random.Generator], np.ndarray]
    is_factorized: bool = False
    make_noncentering: Callable[[], AffineTransform] | None = None
    epsilon: float = float(np.finfo("float64").eps)
    differentiable_log_prob: BatchedLogDensity | None = None


class _DrawShape(NamedTuple):
    """The shape of one draw from a distribution that may be batched over particles."""

    full: tuple[int, ...]
    num_particles: int | None

    @property
    def is_batched(self) -> bool:
        """Whether the first axis indexes particles."""
        return self.num_particles is not None and self.full[:1] == (self.num_particles,)

    @property
    def per_particle(self) -> tuple[int, ...]:
        return self.full[1:] if self.is_batched else self.full

    @property
    def value_shape(self) -> tuple[int, ...]:
        """The shape that users see. Scalar parents are `(m, 1)`, so their unit axes are dropped."""
        if not self.is_batched:
            return self.full
        return tuple(length for length in self.per_particle if length != 1)

    def flatten_parameter(self, parameter: np.ndarray) -> np.ndarray:
        """Broadcast a distribution parameter to `(m, size)`, or to `(1, size)` if unbatched."""
        row_count = self.full[0] if self.is_batched else 1
        return np.broadcast_to(parameter, self.full).reshape(row_count, -1)


def adapt_prior(
    label: str, prior: PriorSource, num_particles: int | None, dtype: str
) -> PriorAdapter:
    """Wrap the distribution of one prior entry.

    Args:
        label: The name of the entry in error messages.
        prior: The distribution.
        num_particles: For an entry that depends on earlier ones, the batch size that the
            distribution's parameters may have on their first axis; otherwise `None`.
        dtype: The dtype in which a `Prior` is evaluated.
    """
    if isinstance(prior, priors.LocationScale):
        return _adapt_location_scale(prior if num_particles else priors.get(prior))
    if isinstance(prior, priors.Prior) and num_particles is None:
        return _adapt_keras_prior(label, prior, dtype)
    if tfp.is_tfp(prior) and hasattr(prior, "log_prob") and not isinstance(prior, type):
        return _adapt_tfp(label, prior, num_particles)
    if type(prior).__module__.startswith("scipy.stats") and not callable(prior):
        if hasattr(prior, "support") and _is_continuous(prior):
            return _adapt_scipy_univariate(prior, num_particles)
        return _adapt_scipy_multivariate(label, prior)
    raise _make_unsupported_error(label, prior)


def _make_unsupported_error(label: str, prior: PriorSource) -> ValueError:
    return ValueError(
        f"{label} must be a continuous distribution with its arguments filled in, such as "
        "`priors.Normal(3)`, `scipy.stats.halfcauchy(scale=2.5)` or a TFP distribution. Received: "
        f"{prior!r}. Marginalize discrete parameters in `log_likelihood`. The supported "
        "multivariate distributions of SciPy are `multivariate_normal`, `multivariate_t` and "
        "`dirichlet`."
    )


def _is_continuous(prior: PriorSource) -> bool:
    # A frozen discrete distribution has no `logpdf`; a discrete random variable has point masses.
    if hasattr(prior, "rvs"):
        return hasattr(prior.dist, "logpdf")
    return not np.any(prior.pmf(prior.median()) > 0)


def _adapt_location_scale(prior: priors.LocationScale) -> PriorAdapter:
    size = prior.dim or 1
    affine = AffineTransform(prior.loc, prior.scale)

    def log_prob(values: np.ndarray) -> np.ndarray:
        return prior.kernel.log_prob(affine.unconstrain_values(values)) - np.log(prior.scale)

    def sample(count: int, rng: np.random.Generator) -> np.ndarray:
        standard_draws = type(prior)(size).sample(count, rng).astype("float64")
        return affine.constrain_points(standard_draws)[0]

    return PriorAdapter(
        (size,) if prior.dim else (),
        AffineTransform(),
        log_prob,
        sample,
        is_factorized=True,
        make_noncentering=lambda: affine,
    )


def _adapt_keras_prior(label: str, prior: priors.Prior, dtype: str) -> PriorAdapter:
    if prior.dim is None:
        raise ValueError(
            f"{label} must specify how many parameters it has. Received: a "
            f"{type(prior).__name__} with dim=None. Pass `dim` to its constructor."
        )
    prior.set_dim(prior.dim)

    def sample(count: int, rng: np.random.Generator) -> np.ndarray:
        return np.asarray(to_numpy(prior.sample(count, rng)), "float64")

    log_density = BatchedLogDensity(
        lambda z, _: prior.log_prob(z)[:, None],
        data=None,
        example_theta=sample(_NUM_TRACING_DRAWS, np.random.default_rng(0)),
        chunk_size=_PRIOR_CHUNK_SIZE,
        dtype=dtype,
    )
    return PriorAdapter(
        (prior.dim,),
        AffineTransform(),
        lambda values: log_density(values)[:, None],
        sample,
        epsilon=log_density.epsilon,
        differentiable_log_prob=log_density,
    )


def _adapt_scipy_univariate(prior: PriorSource, num_particles: int | None) -> PriorAdapter:
    """Wrap a frozen distribution such as `norm()`, or a random variable such as `Normal()`."""
    is_frozen = hasattr(prior, "rvs")
    low, high = prior.support()
    arguments = (*prior.args, *prior.kwds.values()) if is_frozen else ()
    shape = _DrawShape(np.broadcast_shapes(*map(np.shape, (low, high, *arguments))), num_particles)

    def log_prob(values: np.ndarray) -> np.ndarray:
        return prior.logpdf(values.reshape(len(values), *shape.per_particle)).reshape(values.shape)

    def sample(count: int, rng: np.random.Generator) -> np.ndarray:
        if is_frozen:
            return prior.rvs((count, *shape.per_particle), rng).reshape(count, -1)
        return prior.sample(() if shape.is_batched else count, rng=rng).reshape(count, -1)

    def make_noncentering() -> AffineTransform:
        quantile_fn = prior.ppf if is_frozen else prior.icdf
        lower = quantile_fn(0.25)
        upper = quantile_fn(0.75)
        midpoint = shape.flatten_parameter(lower + upper) / 2
        return AffineTransform(midpoint, shape.flatten_parameter(upper - lower))

    adapter = PriorAdapter(
        shape.value_shape, AffineTransform(), log_prob, sample, is_factorized=True
    )
    if np.isfinite(low).any() or np.isfinite(high).any():
        interval = IntervalTransform(shape.flatten_parameter(low), shape.flatten_parameter(high))
        return adapter._replace(transform=interval)
    return adapter._replace(make_noncentering=make_noncentering)


def _adapt_scipy_multivariate(label: str, prior: PriorSource) -> PriorAdapter:
    def sample(count: int, rng: np.random.Generator) -> np.ndarray:
        return prior.rvs(count, rng).reshape(count, -1)

    def log_prob(values: np.ndarray) -> np.ndarray:
        return np.reshape(prior.logpdf(values), (-1, 1))

    def compute_dirichlet_log_prob(values: np.ndarray) -> np.ndarray:
        is_interior = (values > 0).all(1)  # SciPy raises for points outside the simplex
        result = np.full((len(values), 1), -np.inf)
        if is_interior.any():
            result[is_interior, 0] = prior.logpdf(values[is_interior].T)
        return result

    class_name = type(prior).__name__
    if class_name == "dirichlet_frozen":
        simplex = SimplexTransform(len(prior.alpha))
        return PriorAdapter(prior.alpha.shape, simplex, compute_dirichlet_log_prob, sample)
    if class_name in ("multivariate_normal_frozen", "multivariate_t_frozen"):
        return PriorAdapter((prior.dim,), AffineTransform(), log_prob, sample)
    raise _make_unsupported_error(label, prior)


def _adapt_tfp(label: str, prior: PriorSource, num_particles: int | None) -> PriorAdapter:
    is_simplex = type(prior).__name__ == "Dirichlet"  # TFP's bijector for it fails on NumPy 2.4
    bijector = None if is_simplex else prior.experimental_default_event_space_bijector()
    if bijector is None and not is_simplex:
        raise _make_unsupported_error(label, prior)
    shape = _DrawShape((*prior.batch_shape, *prior.event_shape), num_particles)
    dtype = getattr(prior.dtype, "as_numpy_dtype", prior.dtype)

    def log_prob(values: np.ndarray) -> np.ndarray:
        terms = prior.log_prob(values.reshape(len(values), *shape.per_particle).astype(dtype))
        return np.asarray(terms, "float64").reshape(len(values), -1)

    def sample(count: int, rng: np.random.Generator) -> np.ndarray:
        draws = prior.sample(() if shape.is_batched else count, seed=(make_integer_seed(rng), 0))
        return np.asarray(draws, "float64").reshape(count, -1)

    def make_noncentering() -> AffineTransform:
        loc = shape.flatten_parameter(prior.loc).astype("float64")
        scale = shape.flatten_parameter(prior.scale).astype("float64")
        return AffineTransform(loc, scale)

    adapter = PriorAdapter(
        shape.value_shape, AffineTransform(), log_prob, sample, epsilon=float(np.finfo(dtype).eps)
    )
    if is_simplex:
        return adapter._replace(transform=SimplexTransform(shape.full[-1]))
    if type(bijector).__name__ != "Identity":
        return adapter._replace(transform=BijectorTransform(bijector, shape.per_particle, dtype))
    if len(prior.event_shape):
        return adapter
    if hasattr(prior, "loc") and hasattr(prior, "scale"):
        return adapter._replace(is_factorized=True, make_noncentering=make_noncentering)
    return adapter._replace(is_factorized=True)
