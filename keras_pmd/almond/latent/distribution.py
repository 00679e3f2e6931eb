"""The parametric distribution of v, and the parameters of a model, as immutable values."""

import functools
from typing import NamedTuple

import numpy as np
from keras import ops

from keras_pmd._arrays import Tensor, get_namespace, numpy_ops
from keras_pmd.almond.arrays import EMPTY, Array
from keras_pmd.almond.latent import sinh_arcsinh

MIN_SQUARED_NORM = 1e-24  # keeps the gradient of a zero loading's norm finite
NUM_HERMITE_NODES = 96
MAX_HERMITE_DEGREE = 40


class LatentDistribution(NamedTuple):
    """v = loc + f(Z @ loading), where Z is a mixture of K diagonal Gaussians.

    f is the sinh-arcsinh transform, applied to each coordinate at its own scale, or the identity
    if `skew` and `tails` are empty. The fields are NumPy arrays, or tensors in a compiled step.
    """

    logits: Tensor  # (K,)
    means: Tensor  # (K, d)
    scales: Tensor  # (K, d); the sign is ignored, so zero is an interior point for the optimizer
    loading: Tensor  # (d, q)
    loc: Tensor  # (q,)
    skew: Tensor = EMPTY  # (q,)
    tails: Tensor = EMPTY  # (q,)

    @classmethod
    def from_gaussian(cls, loading: Array, loc: Array) -> LatentDistribution:
        """Return the Gaussian v = loc + Z @ loading, with a standard normal Z."""
        latent_dim = len(loading)
        return cls(np.zeros(1), np.zeros((1, latent_dim)), np.ones((1, latent_dim)), loading, loc)

    @property
    def num_components(self) -> int:
        return self.logits.shape[0]

    @property
    def latent_dim(self) -> int:
        return self.loading.shape[0]

    @property
    def output_dim(self) -> int:
        return self.loading.shape[1]

    @property
    def is_sinh_arcsinh(self) -> bool:
        return self.skew.shape[0] > 0

    @property
    def is_gaussian(self) -> bool:
        return self.num_components == 1 and not self.is_sinh_arcsinh

    def transform_projection(self, projection: Tensor) -> Tensor:
        """Map `z @ loading` to v, both `(..., q)`."""
        if not self.is_sinh_arcsinh:
            return self.loc + projection
        norms = self.compute_loading_norms()
        terms = sinh_arcsinh.apply_transform(projection / norms, self.skew, self.tails)
        return self.loc + norms * terms.value

    def compute_loading_norms(self) -> Tensor:
        """Compute the norm of each column of `loading`, `(q,)`."""
        xp = get_namespace(self.loading)
        return xp.sqrt(xp.sum(self.loading * self.loading, axis=0) + MIN_SQUARED_NORM)

    def sample_codes(self, num_samples: int, rng: np.random.Generator) -> Array:
        """Sample Z, `(num_samples, d)`."""
        components = rng.choice(self.num_components, num_samples, p=numpy_ops.softmax(self.logits))
        noise = rng.standard_normal((num_samples, self.latent_dim))
        return self.means[components] + self.scales[components] * noise

    def compute_moments(self) -> tuple[Array, Array]:
        """Compute the mean `(q,)` and the covariance `(q, q)` of v."""
        if self.is_sinh_arcsinh:
            return self._compute_sinh_arcsinh_moments()
        weights = numpy_ops.softmax(self.logits)
        centers = self.means @ self.loading
        mean = weights @ centers
        within_components = self.loading.T * (weights @ self.scales**2) @ self.loading
        between_components = (centers - mean).T * weights @ (centers - mean)
        return self.loc + mean, within_components + between_components

    def _compute_sinh_arcsinh_moments(self) -> tuple[Array, Array]:
        # Mehler's expansion in Hermite polynomials applies, because Z is standard normal here.
        nodes, projection = _compute_hermite_basis()
        norms = self.compute_loading_norms()
        coefficients = projection @ self.transform_projection(nodes[:, None] * norms)
        correlation = (self.loading / norms).T @ (self.loading / norms)
        powers = correlation ** np.arange(1, len(coefficients))[:, None, None]
        covariance = np.einsum("ni,nj,nij->ij", coefficients[1:], coefficients[1:], powers)
        return coefficients[0], covariance

    def normalize_signs(self) -> LatentDistribution:
        """Return the same distribution of v with a nonnegative diagonal in `loading`."""
        signs = np.ones(self.latent_dim)
        signs[np.flatnonzero(np.diag(self.loading) < 0)] = -1
        return self._replace(means=self.means * signs, loading=self.loading * signs[:, None])

    def resize_code(self, latent_dim: int) -> LatentDistribution:
        """Return the same distribution of v with unused coordinates of Z added or removed."""
        if latent_dim == self.latent_dim:
            return self
        padding = (0, max(latent_dim - self.latent_dim, 0))
        return self._replace(
            means=np.pad(self.means[:, :latent_dim], [(0, 0), padding]),
            scales=np.pad(self.scales[:, :latent_dim], [(0, 0), padding], constant_values=1),
            loading=np.pad(self.loading[:latent_dim], [padding, (0, 0)]),
        )


@functools.cache
def _compute_hermite_basis() -> tuple[Array, Array]:
    """Return nodes, and the matrix from a function's values there to orthonormal coefficients."""
    nodes, weights = np.polynomial.hermite_e.hermegauss(NUM_HERMITE_NODES)
    weights = weights / weights.sum()
    basis = np.polynomial.hermite_e.hermevander(nodes, MAX_HERMITE_DEGREE)
    return nodes, (basis / np.sqrt(weights @ basis**2)).T * weights


PARAMETER_NAMES = (*LatentDistribution._fields, "effects", "log_noise")


class ModelParameters(NamedTuple):
    """All estimated parameters other than network weights, in standardized units."""

    distribution: LatentDistribution
    effects: Tensor = EMPTY  # the coefficients of the fixed covariates
    log_noise: Tensor = EMPTY  # the log of a learned scale or dispersion

    def get_arrays(self) -> tuple[Tensor, ...]:
        """Return the arrays in the order of `PARAMETER_NAMES`."""
        return (*self.distribution, self.effects, self.log_noise)

    def to_vector(self) -> Array:
        return np.concatenate([array.ravel() for array in self.get_arrays()])

    def from_vector(self, vector: Tensor) -> ModelParameters:
        """Return parameters with the shapes of `self` and the values of `vector`."""
        reshape = np.ndarray.reshape if isinstance(vector, np.ndarray) else ops.reshape
        arrays = []
        start = 0
        for array in self.get_arrays():
            arrays.append(reshape(vector[start : start + array.size], array.shape))
            start += array.size
        return ModelParameters(LatentDistribution(*arrays[:-2]), *arrays[-2:])

    def get_slice(self, name: str) -> slice:
        """Return the position of the parameter `name` in `to_vector()`."""
        sizes = [array.size for array in self.get_arrays()]
        index = PARAMETER_NAMES.index(name)
        return slice(sum(sizes[:index]), sum(sizes[: index + 1]))

    def update_distribution(self, **fields: Tensor) -> ModelParameters:
        """Return a copy in which the given fields of `distribution` are replaced."""
        return self._replace(distribution=self.distribution._replace(**fields))

    def resize_code(self, latent_dim: int) -> ModelParameters:
        return self._replace(distribution=self.distribution.resize_code(latent_dim))

    def drop_unused_code(self) -> ModelParameters:
        """Remove the coordinates of Z beyond the first q, whose loadings are zero."""
        return self.resize_code(min(self.distribution.loading.shape))
