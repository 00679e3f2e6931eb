"""The marginal log-likelihood of a parametric model, in closed form or by quadrature."""

from collections.abc import Callable, Iterator
from functools import cached_property

import numpy as np

from keras_pmd._arrays import Nest
from keras_pmd.almond.arrays import Array, IndexArray
from keras_pmd.almond.data.blocks import StandardizedBlock, count_block_examples, select_examples
from keras_pmd.almond.exact import closed_form, quadrature
from keras_pmd.almond.exact.rules import QuadratureRule, make_level_rule
from keras_pmd.almond.latent.distribution import LatentDistribution, ModelParameters
from keras_pmd.almond.latent.families import ExactFamily, ExactGaussian
from keras_pmd.inference.weighted_samples import collect_summaries

CHUNK_VALUES = 2**16  # in one array, which keeps a chunk's arrays in the CPU cache
OUTLIER_FRACTION = 0.2  # of a subsample, reserved for the most extreme examples
MIN_SUBSAMPLE_RATIO = 1.5  # a smaller reduction does not repay the cost of subsampling


class MarginalLikelihood:
    """Σ weights · log p(x) over the examples of some blocks, with U integrated out.

    Args:
        blocks: The examples.
        family: The likelihood.
        output_dim: q, the length of U.
        weights: `(n,)`, indexed by the blocks' `indices`; ones by default.
    """

    def __init__(
        self,
        blocks: list[StandardizedBlock],
        family: ExactFamily,
        output_dim: int,
        weights: Array | None = None,
    ) -> None:
        self.blocks = blocks
        self.family = family
        self.output_dim = output_dim
        self.weights = np.ones(count_block_examples(blocks)) if weights is None else weights

    @property
    def num_examples(self) -> int:
        """n, including the examples whose weight is zero."""
        return len(self.weights)

    def has_closed_form(self, distribution: LatentDistribution) -> bool:
        return isinstance(self.family, ExactGaussian) and not distribution.is_sinh_arcsinh

    def reweight_examples(self, weights: Array) -> MarginalLikelihood:
        blocks = select_examples(self.blocks, weights > 0)
        return MarginalLikelihood(blocks, self.family, self.output_dim, weights)

    def subsample_examples(self, parameters: ModelParameters, size: int) -> MarginalLikelihood:
        """Keep about `size` weighted examples: the outliers, and a stratified sample of others."""
        if self.num_examples <= MIN_SUBSAMPLE_RATIO * size:
            return self._merge_duplicates()
        means = self.approximate_posteriors(parameters)[0]
        order = np.argsort(-np.square(means).sum(1), kind="stable")
        outliers, others = np.split(order, [int(OUTLIER_FRACTION * size)])
        others = others[np.argsort(means[others, 0], kind="stable")]
        edges = np.linspace(0, len(others), size - len(outliers) + 1).astype(int)
        weights = np.zeros(self.num_examples)
        weights[outliers] = 1
        weights[others[(edges[1:] + edges[:-1]) // 2]] = np.diff(edges)
        return self.reweight_examples(weights)

    def _merge_duplicates(self) -> MarginalLikelihood:
        """Replace equal examples, which are common in count data, with one weighted example."""
        weights = np.zeros(self.num_examples)
        for indices, *arrays in self.blocks:
            values = np.hstack([array.reshape(len(indices), -1) for array in arrays])
            _, first, counts = np.unique(values, axis=0, return_index=True, return_counts=True)
            weights[indices[first]] = counts
        return self if weights.all() else self.reweight_examples(weights)

    @cached_property
    def _statistics(self) -> list[tuple[IndexArray, closed_form.SufficientStatistics]]:
        chunk_size = CHUNK_VALUES // (16 * self.output_dim**2) + 256
        return [
            (chunk.indices, closed_form.compute_statistics(chunk, self.output_dim))
            for block in self.blocks
            for chunk in block.iterate_chunks(chunk_size)
        ]

    def iterate_integrands(
        self, parameters: ModelParameters, num_points: int
    ) -> Iterator[quadrature.Integrand]:
        """Yield integrands for chunks that are sized for `num_points` points per example."""
        for block in self.blocks:
            values_per_point = max(block.x.shape[1], self.output_dim)
            num_values = parameters.distribution.num_components * values_per_point * num_points
            for chunk in block.iterate_chunks(CHUNK_VALUES // num_values):
                yield quadrature.Integrand(parameters, chunk, self.family)

    def iterate_scores(
        self, parameters: ModelParameters, level: int
    ) -> Iterator[tuple[IndexArray, Array, Array]]:
        """Yield each chunk's indices `(b,)`, log p(x) `(b,)` and scores `(num_parameters, b)`."""
        distribution = parameters.distribution
        if self.has_closed_form(distribution):
            for indices, data in self._statistics:
                log_prob, gradients = closed_form.compute_log_prob_and_gradients(parameters, data)
                yield indices, log_prob, gradients.to_scores(distribution)
            return
        rule = make_level_rule(distribution.latent_dim, level)
        for integrand in self.iterate_integrands(parameters, rule.num_points):
            log_prob, gradients = quadrature.compute_log_prob_and_gradients(integrand, rule)
            yield integrand.block.indices, log_prob, gradients.to_scores(distribution)

    @np.errstate(all="ignore")
    def compute_log_probs(self, parameters: ModelParameters, level: int) -> Array:
        """Compute log p(x) of each example, `(n,)`, with the quadrature rule of `level`."""
        log_probs = np.zeros(self.num_examples)
        if self.has_closed_form(parameters.distribution):
            for indices, data in self._statistics:
                log_probs[indices] = closed_form.compute_log_prob_and_gradients(parameters, data)[0]
            return log_probs
        rule = make_level_rule(parameters.distribution.latent_dim, level)
        for integrand in self.iterate_integrands(parameters, rule.num_points):
            posterior = quadrature.integrate_posterior(integrand, rule)
            log_probs[integrand.block.indices] = posterior.log_prob
        return log_probs

    @np.errstate(all="ignore")
    def summarize_posteriors(
        self,
        parameters: ModelParameters,
        rule: QuadratureRule,
        summarize: Callable[[IndexArray, quadrature.QuadraturePosterior], Nest],
    ) -> Nest:
        """Call `summarize(indices, posterior)` on each chunk, and concatenate in example order."""
        summaries = []
        for integrand in self.iterate_integrands(parameters, rule.num_points):
            indices = integrand.block.indices
            posterior = quadrature.integrate_posterior(integrand, rule)
            summaries.append((indices, summarize(indices, posterior)))
        return collect_summaries(summaries)

    @np.errstate(all="ignore")
    def approximate_posteriors(self, parameters: ModelParameters) -> tuple[Array, Array]:
        """Return the Laplace approximation to p(z | x) in each example's most probable component.

        Returns:
            The means `(n, d)`, and square roots of the covariances `(n, d, d)`.
        """
        distribution = parameters.distribution
        dim = distribution.latent_dim
        means = np.zeros((self.num_examples, dim))
        roots = np.zeros((self.num_examples, dim, dim))
        for integrand in self.iterate_integrands(parameters, num_points=4):
            laplace = integrand.find_modes()
            indices = integrand.block.indices
            log_joint = integrand.evaluate_points(laplace.mode).log_joint[..., 0]
            log_mass = log_joint + laplace.log_det_root + distribution.logits[:, None]
            components = log_mass.argmax(0)
            positions = np.arange(len(indices))
            scales = distribution.scales[components]
            modes = laplace.mode[components, positions, :, 0]
            means[indices] = distribution.means[components] + scales * modes
            roots[indices] = scales[:, :, None] * laplace.covariance_root[components, positions]
        return means, roots

    def sample_posteriors(
        self, parameters: ModelParameters, num_samples: int, rng: np.random.Generator
    ) -> Array:
        """Sample Z from `approximate_posteriors`, `(n, num_samples, d)`."""
        means, roots = self.approximate_posteriors(parameters)
        noise = rng.standard_normal((len(means), num_samples, means.shape[1]))
        return means[:, None] + noise @ roots.mT
