"""ALMOND's joint density in Keras operations, for the two stages and for models with a network."""

import numpy as np
from keras import ops

from keras_pmd._arrays import (
    Nest,
    Seed,
    Tensor,
    flatten_rows,
    get_density_dtype,
    get_namespace,
    make_rng,
    numpy_ops,
    to_density_dtype,
    to_numpy,
)
from keras_pmd.almond.arrays import Array
from keras_pmd.almond.data.observations import DataLayout, ObservationTable
from keras_pmd.almond.data.standardization import Standardization, standardize_table
from keras_pmd.almond.latent import families
from keras_pmd.almond.latent.distribution import ModelParameters
from keras_pmd.almond.latent.networks import MAX_EXACT_DIM, NUM_ENCODER_KERNELS, ModelNetworks
from keras_pmd.almond.stochastic.rows import VARIANCE_FEATURE_OFFSET, get_known_quantities
from keras_pmd.distributions import kernels, likelihoods, priors
from keras_pmd.distributions.likelihoods.base import zero_missing_values
from keras_pmd.distributions.likelihoods.counts import compute_binomial_log_prob
from keras_pmd.distributions.likelihoods.scaled import MIN_SCALE
from keras_pmd.distributions.mixture import Mixture
from keras_pmd.inference.joint import Joint

# For the proposal of a model without an encoder.
PROPOSAL_RIDGE = 0.1  # keeps the least-squares code finite if a loading is zero
MIN_PROPOSAL_VARIANCE = 0.001


class ParameterLayer(priors.Prior):
    """Holds `ModelParameters` in one variable, with log scales. As a prior, it is p(z)."""

    def __init__(self, parameters: ModelParameters) -> None:
        super().__init__(parameters.distribution.latent_dim)
        # Keras would rebuild a named tuple that is stored directly as an attribute.
        self._unflatten_vector = parameters.from_vector
        self.vector = self.add_weight(parameters.to_vector().shape, "zeros", autocast=False)
        self.vector.assign(self.pack_parameters(parameters))
        self.built = True

    def pack_parameters(self, parameters: ModelParameters) -> np.ndarray:
        """Convert `parameters` to a value of `vector`."""
        log_scales = np.log(np.abs(parameters.distribution.scales))
        return parameters.update_distribution(scales=log_scales).to_vector().astype(self.dtype)

    def unpack_parameters(self, vector: Tensor) -> ModelParameters:
        """Invert `pack_parameters`, on an array or on a tensor."""
        parameters = self._unflatten_vector(vector)
        scales = get_namespace(vector).exp(parameters.distribution.scales)
        return parameters.update_distribution(scales=scales)

    def get_tensors(self) -> ModelParameters:
        return self.unpack_parameters(ops.convert_to_tensor(self.vector))

    def get_arrays(self) -> ModelParameters:
        return self.unpack_parameters(to_numpy(self.vector.value).astype(float))

    def log_prob(self, z: Tensor) -> Tensor:
        parameters = self.get_arrays() if isinstance(z, np.ndarray) else self.get_tensors()
        logits, means, scales, *_ = parameters.distribution
        return Mixture(get_namespace(z).log_softmax(logits), means, scales).log_prob(z)

    def sample(self, num_samples: int, seed: Seed = None) -> np.ndarray:
        distribution = self.get_arrays().distribution
        return distribution.sample_codes(num_samples, make_rng(seed)).astype(self.dtype)

    def get_moments(self) -> tuple[np.ndarray, np.ndarray]:
        logits, means, scales, *_ = self.get_arrays().distribution
        weights = numpy_ops.softmax(logits)
        mean = weights @ means
        return mean, np.sqrt(weights @ (scales**2 + (means - mean) ** 2))


class AlmondJoint(Joint):
    """p(z) f(x | h(z)), for the rows that `rows.convert_blocks` returns."""

    prior: ParameterLayer

    def __init__(
        self,
        layout: DataLayout,
        link: families.Link,
        standardization: Standardization,
        parameters: ModelParameters,
        networks: ModelNetworks,
    ) -> None:
        prior = ParameterLayer(parameters)
        num_particles = 1 if networks.encoder is None else NUM_ENCODER_KERNELS
        owners = [prior, *networks.get_layers()]
        super().__init__(prior, kernels.GaussianKernel(), num_particles, owners)
        self._layout = layout
        self._link = link
        self._networks = networks
        self._family = networks.likelihood or _make_weightless_family(link)
        # Known quantities that are equal for all examples are constants instead of row entries.
        self._shared_quantities: dict[str, Array] = {}
        if not (layout.is_mixed or layout.known_quantity):
            table = ObservationTable(layout, np.zeros((1, layout.num_columns)), None)
            (block,) = standardize_table(table, link, standardization)
            self._shared_quantities = get_known_quantities(block)
        self.pairwise_is_matmul = (
            bool(self._shared_quantities)
            and layout.num_columns > MAX_EXACT_DIM
            and self._family is not None
            and self._family.is_linear(False)
        )

    def transform_codes(self, z: Tensor) -> Tensor:
        """Map Z to v: `(n, d)` to `(n, q)`."""
        distribution = self.prior.get_tensors().distribution
        projection = ops.matmul(z, distribution.loading)
        if self._networks.decoder is None:
            return distribution.transform_projection(projection)
        residual = flatten_rows(to_density_dtype(self._networks.decoder(z)), 1)
        # Before the sinh-arcsinh transform, the network models only the dependence between
        # coordinates. If d < q it must model a curved manifold, which the transform would distort.
        if distribution.is_sinh_arcsinh and self.latent_dim >= self._layout.output_dim:
            projection = projection + distribution.compute_loading_norms() * residual
            return distribution.transform_projection(projection)
        return distribution.transform_projection(projection) + residual

    def propose_mixture(self, rows: Nest) -> tuple[Tensor, Tensor, Tensor]:
        if self._networks.encoder is not None:
            mean, log_var = self._networks.encoder(rows["summary"])
            log_weights = ops.log_softmax(ops.zeros_like(mean[..., 0]))
            return log_weights, mean, kernels.log_var_to_scale(log_var)
        # Without an encoder, the proposal is one Gaussian at the ridge regression of v on Z.
        distribution = self.prior.get_tensors().distribution
        loading = distribution.loading
        v, variance_feature = ops.split(rows["summary"], 2, axis=1)
        gram = ops.matmul(loading, ops.transpose(loading))
        gram = gram + PROPOSAL_RIDGE * ops.eye(self.latent_dim, dtype=get_density_dtype())
        mean = ops.matmul(v - distribution.loc, ops.transpose(ops.solve(gram, loading)))[:, None]
        variance = (VARIANCE_FEATURE_OFFSET + MIN_PROPOSAL_VARIANCE) - variance_feature
        scale = ops.sqrt(ops.mean(variance, axis=1))[:, None, None]
        return ops.zeros_like(mean[..., 0]), mean, scale + ops.zeros_like(mean)

    def log_likelihood(self, rows: Nest, z: Tensor) -> Tensor:
        v = self.transform_codes(ops.reshape(z, (-1, self.latent_dim)))
        v = ops.reshape(v, (*ops.shape(z)[:2], self._layout.output_dim))
        return self._compute_log_likelihood(rows, v)

    def compute_pairwise_log_likelihood(self, rows: Nest, points: Tensor) -> Tensor:
        v = self.transform_codes(points)
        if not self.pairwise_is_matmul or "smoothing_gain" in rows:
            return self._compute_log_likelihood(rows, v[None])
        assert self._family is not None
        shared = to_density_dtype(self._shared_quantities)
        x = rows["x"]
        eta = shared["offset"] + shared["random"][..., 0] * v
        if not isinstance(self._link, families.ExactGaussian):
            return self._family.compute_pairwise_log_prob(x, self._to_output(eta), missing=True)
        scale = shared["size"] * self._compute_noise_factor()
        log_scales = ops.sum(ops.where(ops.isnan(x), 0, ops.log(scale)), axis=1, keepdims=True)
        log_prob = self._family.compute_pairwise_log_prob(x / scale, eta / scale, missing=True)
        return log_prob - log_scales

    def count_values_per_point(self, rows: Nest = None) -> int:
        group_size = rows["x"].shape[1] if rows and self._layout.is_mixed else 1
        return self._layout.output_dim * group_size

    def _compute_log_likelihood(self, rows: Nest, v: Tensor) -> Tensor:
        """Compute log f(x | v): `(b, m, q)`, or `(1, m, q)` for shared points, to `(b, m)`."""
        rows = to_density_dtype(self._shared_quantities) | dict(rows)
        eta = self._apply_matrices(rows["random"], v)
        if "fixed" in rows:
            effects = self.prior.get_tensors().effects
            eta = eta + ops.sum(rows["fixed"] * effects, axis=-1)[:, None]
        log_correction = 0.0
        if "smoothing_gain" in rows:
            eta, log_correction = self._apply_smoothing(rows, eta)
        x, is_observed = zero_missing_values(rows["x"][:, None], True)
        terms = self._compute_log_density(x, rows["size"][:, None], rows["offset"][:, None] + eta)
        return log_correction + ops.sum(ops.where(is_observed, terms, 0), axis=-1)

    def _apply_smoothing(self, rows: Nest, eta: Tensor) -> tuple[Tensor, Tensor]:
        """Return η at v + s*, `(b, m, r)`, and the other terms of the formula in `rows`."""
        residuals = rows["working_response"][:, None] - eta
        standardized_shift = self._apply_matrices(rows["smoothing_gain"], residuals)
        shift = standardized_shift * rows["smoothing_width"][:, None]
        eta = eta + self._apply_matrices(rows["random"], shift)
        squared_norm = ops.sum(ops.square(standardized_shift), axis=-1)
        log_det_terms = rows["log_det_slope"] / ops.square(self._compute_noise_factor())
        log_correction = rows["smoothing_constant"] - 0.5 * squared_norm
        return eta, log_correction - 0.5 * ops.sum(log_det_terms, 1, keepdims=True)

    def _apply_matrices(self, matrices: Tensor, vectors: Tensor) -> Tensor:
        """Multiply each example's vectors `(b, m, any)` by its matrix, or by its diagonal."""
        if not self._layout.is_mixed:
            return matrices[:, None, :, 0] * vectors
        return ops.sum(matrices[:, None] * vectors[:, :, None], axis=-1)

    def _compute_noise_factor(self) -> Tensor:
        """Compute the learned factor of the scale or the dispersion."""
        if not self._link.learns_noise:
            return 1.0
        log_noise = self.prior.get_tensors().log_noise
        return ops.exp(ops.clip(log_noise, float(np.log(MIN_SCALE)), families.MAX_LOG_DISPERSION))

    def _to_output(self, eta: Tensor) -> Tensor:
        """Map η to the parameter that `_family` takes."""
        return eta if self._networks.likelihood is None else self._link.apply_inverse(eta)

    def _compute_log_density(self, x: Tensor, size: Tensor, eta: Tensor) -> Tensor:
        """Compute log f(x | η) of each value, where `size` may differ between values."""
        size = size * self._compute_noise_factor()
        if isinstance(self._link, families.ExactNegativeBinomial):
            # NB(x | size, p) = Binomial(x | x + size, p) · size / (x + size)
            log_odds = eta - ops.log(size)
            return _compute_binomial_from_logits(x, x + size, log_odds) - ops.log1p(x / size)
        if self._family is None or self._layout.known_quantity == "total_count":
            return _compute_binomial_from_logits(x, size, eta)
        if isinstance(self._family, likelihoods.Gaussian):
            return self._family.log_density(x / size, eta / size) - ops.log(size)
        return self._family.log_density(x, self._to_output(eta))


def _compute_binomial_from_logits(x: Tensor, trials: Tensor, logits: Tensor) -> Tensor:
    return compute_binomial_log_prob(x, trials, ops.log_sigmoid(logits), ops.log_sigmoid(-logits))


def _make_weightless_family(link: families.Link) -> likelihoods.Family | None:
    """Return a likelihood that takes η, or `None` if its parameters depend on each value's size."""
    if isinstance(link, families.ExactGaussian):
        return likelihoods.Gaussian(1.0)
    if isinstance(link, families.ExactPoisson):
        return likelihoods.Poisson(from_log=True)
    return likelihoods.Bernoulli(from_logits=True) if link.is_binary else None
