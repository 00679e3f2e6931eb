"""The weighted mixture that represents posteriors, mixture priors and kernel density estimates."""

from dataclasses import dataclass, field

import numpy as np

from keras_pmd._arrays import (
    LOG_2PI,
    Seed,
    Tensor,
    get_namespace,
    make_integer_seed,
    make_rng,
    to_numpy,
)
from keras_pmd._backends import runs_on_cpu
from keras_pmd._backends.precision import wrap_double_precision
from keras_pmd._checks import check_count
from keras_pmd.distributions.kernels import GaussianKernel, Kernel
from keras_pmd.distributions.tfp import Distribution, import_tfp

MAX_SAMPLE_VALUES = 2**28  # elements in one array of samples: 1 GiB in float32
_MAX_CHUNK_VALUES = 2**18  # elements in the work array of `log_prob`, so that it fits in cache
_MAX_ELEMENTWISE_SIZE = 64  # above this m · d, a matrix product is faster for Gaussian kernels


@dataclass(frozen=True, eq=False)
class Mixture:
    """A batch of `b` mixtures, each with `m` components in `d` dimensions.

    A sample is means_i + scales_i · ε, where component i has probability weights_i and ε follows
    `kernel`. Without the batch axis, the arrays describe a single mixture. Indexing selects
    mixtures from the batch.

    Attributes:
        log_weights: The normalized log weights, `(b, m)`.
        means: The component means, `(b, m, d)`.
        scales: The component scales, `(b, m, d)`; zeros for point particles.
        kernel: The distribution of the standardized noise ε.
    """

    log_weights: Tensor
    means: Tensor
    scales: Tensor
    kernel: Kernel = field(default_factory=GaussianKernel)

    @property
    def weights(self) -> Tensor:
        """The component probabilities, `(b, m)`."""
        return get_namespace(self.log_weights).exp(self.log_weights)

    def __getitem__(self, rows: int | slice | np.ndarray) -> Mixture:
        return Mixture(self.log_weights[rows], self.means[rows], self.scales[rows], self.kernel)

    def mean(self) -> Tensor:
        """Compute Σ_i weights_i · means_i, `(b, d)`."""
        return get_namespace(self.means).sum(self.weights[..., None] * self.means, axis=-2)

    def log_prob(self, z: Tensor) -> Tensor:
        """Compute the log density of `z`.

        Args:
            z: Points with shape `(b, n, d)` or `(b, d)`, or `(..., d)` for a single mixture.

        Returns:
            The log densities, with the shape of `z` without its last axis.
        """
        if isinstance(self.means, np.ndarray):
            return self._compute_numpy_log_prob(z)
        if self._is_tensor_matmul_faster(z):
            compute_log_prob = wrap_double_precision(_compute_gaussian_log_prob)
            return compute_log_prob(z, self.log_weights, self.means, self.scales)
        return self._compute_elementwise_log_prob(z)

    def sample(self, num_samples: int = 1, seed: Seed = None) -> np.ndarray:
        """Draw independent samples from each mixture.

        Args:
            num_samples: The number of samples per mixture.
            seed: The random seed: an integer, a NumPy generator or `None`.

        Returns:
            The samples, `(b, num_samples, d)`.
        """
        weights, means, scales = to_numpy((self.weights, self.means, self.scales))
        *batch_shape, num_components, dim = means.shape
        values_per_sample = means.size // num_components
        check_count("num_samples", num_samples, maximum=MAX_SAMPLE_VALUES // values_per_sample)
        rng = make_rng(seed)
        if num_components > 1:
            indices = _sample_component_indices(weights.astype("float64"), num_samples, rng)
            means = np.take_along_axis(means, indices[..., None], axis=-2)
            scales = np.take_along_axis(scales, indices[..., None], axis=-2)
        shape = (*batch_shape, num_samples, dim)
        if type(self.kernel) is GaussianKernel:  # NumPy avoids a JAX compilation for each shape
            noise = rng.standard_normal(shape, means.dtype)
        else:
            noise = to_numpy(self.kernel.sample(shape, make_integer_seed(rng)))
        return means + scales * noise

    def to_tfp(self) -> Distribution:
        """Convert to a TFP `MixtureSameFamily` with batch shape `(b,)` and event shape `(d,)`."""
        tfd = import_tfp().distributions
        components = tfd.Independent(
            self.kernel.to_tfp(tfd, self.means, self.scales), reinterpreted_batch_ndims=1
        )
        return tfd.MixtureSameFamily(tfd.Categorical(logits=self.log_weights), components)

    def _is_large_gaussian(self) -> bool:
        *_, num_components, dim = self.means.shape
        return type(self.kernel) is GaussianKernel and num_components * dim > _MAX_ELEMENTWISE_SIZE

    def _is_tensor_matmul_faster(self, z: Tensor) -> bool:
        if len(z.shape) <= 1 or not self._is_large_gaussian():
            return False
        if len(self.means.shape) == 2:
            return runs_on_cpu()
        # For a batch of mixtures, XLA fuses the elementwise terms, but Torch materializes them.
        return runs_on_cpu("torch") and len(z.shape) == 3

    def _check_points_shape(self, z: np.ndarray) -> None:
        *batch_shape, _, dim = self.means.shape
        is_valid = z.shape[-1:] == (dim,)
        expected = f"(..., {dim})"
        if batch_shape:
            is_valid = is_valid and z.ndim in (2, 3) and len(z) in (1, *batch_shape)
            expected = f"({batch_shape[0]}, {dim}) or ({batch_shape[0]}, n, {dim})"
        if not is_valid:
            raise ValueError(f"`z` must have shape {expected}. Received: shape {z.shape}.")

    def _compute_numpy_log_prob(self, z: Tensor) -> np.ndarray:
        """Compute `log_prob` for NumPy parameters, in chunks of points that fit in cache."""
        z = to_numpy(z) if hasattr(z, "shape") else np.asarray(z)
        self._check_points_shape(z)
        *batch_shape, _, dim = self.means.shape
        result_shape = (*batch_shape, *z.shape[len(batch_shape) : -1])
        points = np.broadcast_to(z, (*result_shape, dim)).reshape(*batch_shape, -1, dim)

        use_matmul = self._is_large_gaussian()
        values_per_point = self.means.size // dim if use_matmul else self.means.size
        chunk_size = max(1, _MAX_CHUNK_VALUES // values_per_point)
        result = np.empty(points.shape[:-1], np.result_type(z, self.means))
        for start in range(0, points.shape[-2], chunk_size):
            chunk = points[..., start : start + chunk_size, :]
            if use_matmul:
                values = _compute_gaussian_log_prob(
                    chunk, self.log_weights, self.means, self.scales
                )
            else:
                values = self._compute_elementwise_log_prob(chunk)
            result[..., start : start + chunk_size] = values
        return result.reshape(result_shape)

    def _compute_elementwise_log_prob(self, z: Tensor) -> Tensor:
        """Compute `log_prob` for any kernel from the standardized noise, `(..., d, m)`."""
        xp = get_namespace(z, self.means)
        # Point particles have zero scales. Their kernel raises a clearer error than these warnings.
        with np.errstate(divide="ignore", invalid="ignore"):
            log_coefficients = self.log_weights - xp.sum(xp.log(self.scales), axis=-1)
            # Put the components on the last axis, because a sum over that axis does not vectorize.
            means = xp.swapaxes(self.means, -1, -2)
            inverse_scales = xp.swapaxes(1 / self.scales, -1, -2)
            if len(means.shape) == 3:
                means = means[:, None]
                inverse_scales = inverse_scales[:, None]
                log_coefficients = log_coefficients[:, None]
            noise = (z[..., None] - means) * inverse_scales
            log_densities = self.kernel.log_prob(noise)
            if isinstance(noise, np.ndarray):  # a user-defined kernel returns a backend tensor
                log_densities = to_numpy(log_densities)
            return xp.logsumexp(xp.sum(log_densities, axis=-2) + log_coefficients, axis=-1)


def _compute_gaussian_log_prob(
    z: Tensor, log_weights: Tensor, means: Tensor, scales: Tensor
) -> Tensor:
    """Compute a Gaussian mixture's log density by matrix product: `(..., n, d)` to `(..., n)`.

    Expanding the square (z − mean)² causes cancellation, so the product is computed in float64.
    """
    xp = get_namespace(z, means)
    result_dtype = z.dtype if z.dtype == means.dtype else "float64"
    constants = log_weights - xp.sum(xp.log(scales) + LOG_2PI / 2, axis=-1)
    z = xp.cast(z, "float64")
    means = xp.cast(means, "float64")
    scales = xp.cast(scales, "float64")
    constants = xp.cast(constants, "float64")

    center = xp.mean(means, axis=-2, keepdims=True)
    z = z - center
    means = means - center
    precisions = 1 / (scales * scales)
    constants = constants - 0.5 * xp.sum(precisions * means * means, axis=-1)
    natural_parameters = xp.concatenate([precisions * means, -0.5 * precisions], axis=-1)
    statistics = xp.concatenate([z, z * z], axis=-1)
    log_terms = statistics @ xp.swapaxes(natural_parameters, -1, -2) + constants[..., None, :]
    return xp.logsumexp(xp.cast(log_terms, result_dtype), axis=-1)


def _sample_component_indices(
    weights: np.ndarray, num_samples: int, rng: np.random.Generator
) -> np.ndarray:
    """Sample indices, `(..., num_samples)`, from the categorical `weights`, `(..., m)`."""
    counts = rng.multinomial(num_samples, weights / weights.sum(-1, keepdims=True))
    components = np.broadcast_to(np.arange(counts.shape[-1]), counts.shape)
    indices = np.repeat(components.ravel(), counts.ravel()).reshape(*counts.shape[:-1], -1)
    return rng.permuted(indices, axis=-1)
