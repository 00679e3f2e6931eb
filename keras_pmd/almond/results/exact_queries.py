"""Posterior queries for parametric models, in float64 and without the Keras backend."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from keras_pmd._arrays import Nest, Verbose, numpy_ops
from keras_pmd._checks import check_choice, check_count
from keras_pmd.almond.arrays import Array, IndexArray
from keras_pmd.almond.data.blocks import StandardizedBlock
from keras_pmd.almond.estimate import Estimate
from keras_pmd.almond.exact import rules
from keras_pmd.almond.exact.marginal import MarginalLikelihood
from keras_pmd.almond.exact.maximum import fit_candidate
from keras_pmd.almond.exact.quadrature import QuadraturePosterior
from keras_pmd.almond.latent.candidates import Candidate
from keras_pmd.almond.latent.distribution import LatentDistribution
from keras_pmd.almond.latent.families import ExactFamily
from keras_pmd.almond.results import posteriors
from keras_pmd.almond.results.marginals import PosteriorMarginals
from keras_pmd.almond.results.queries import MarginalSummaryFn, PosteriorQueries
from keras_pmd.almond.results.sampled_queries import SampledQueries
from keras_pmd.distributions.mixture import Mixture
from keras_pmd.inference.quadrature import MAX_DIM as MAX_SHARED_GRID_DIM
from keras_pmd.inference.weighted_samples import WeightedSamples

# Grid levels by latent dimension. Quantiles need a finer rule than totals and means.
MEAN_LEVELS = {1: 3, 2: 2, 3: 1}
QUANTILE_LEVEL = 4
# Sizes of the Sobol rules.
NUM_MEAN_POINTS = 2048
NUM_QUANTILE_POINTS = 4096
NUM_MIXTURE_POINTS = 1024
MAX_SOBOL_POINTS = 2**16


class ExactQueries(PosteriorQueries):
    """Answers queries in closed form, or by quadrature at each example's mode."""

    def __init__(
        self,
        estimate: Estimate,
        blocks: list[StandardizedBlock],
        rng: np.random.Generator,
        verbose: Verbose,
        family: ExactFamily,
    ) -> None:
        super().__init__(estimate, blocks, rng, verbose)
        self._marginal = MarginalLikelihood(blocks, family, estimate.layout.output_dim)
        self._latent_dim = estimate.distribution.latent_dim
        self._active_parameters = estimate.parameters.drop_unused_code()
        self._active_dim = self._active_parameters.distribution.latent_dim
        self._has_closed_form = self._marginal.has_closed_form(estimate.distribution)

    def compute_log_prob(self, method: str, num_samples: int, *, return_ess: bool) -> Nest:
        check_choice("method", method, ("auto", "grid", "sampling"))
        # `SampledQueries` also raises the error for a grid in too many dimensions.
        if method == "sampling" or (method == "grid" and self._latent_dim > MAX_SHARED_GRID_DIM):
            sampled = SampledQueries(self.estimate, self.blocks, self.rng, self.verbose)
            return sampled.compute_log_prob(method, num_samples, return_ess=return_ess)
        num_samples = check_count("num_samples", num_samples)
        if self._has_closed_form and not return_ess:
            return self._marginal.compute_log_probs(self._active_parameters, level=0)

        def summarize_evidence(_: IndexArray, posterior: QuadraturePosterior) -> Nest:
            if not return_ess:
                return posterior.log_prob
            return posterior.log_prob, 1 / np.square(posterior.weights).sum((0, 2))

        num_points = min(max(num_samples, NUM_MEAN_POINTS), MAX_SOBOL_POINTS)
        rule = _make_mean_rule(self._active_dim, num_points)
        return self._marginal.summarize_posteriors(
            self._active_parameters, rule, summarize_evidence
        )

    def compute_log_joint(self, z: Array) -> Array:
        # Under a standard normal Z the integrand's variable equals z. Its density is then replaced
        # with the model's prior.
        standard = self.estimate.parameters.update_distribution(
            logits=np.zeros(1), means=np.zeros_like(z[:1]), scales=np.ones_like(z[:1])
        )
        log_joint = np.empty((self._marginal.num_examples, len(z)))
        for integrand in self._marginal.iterate_integrands(standard, len(z)):
            with np.errstate(all="ignore"):
                values = integrand.evaluate_points(z.T[None, None]).log_joint
                values = values + integrand.compute_log_constant()[..., None]
            log_joint[integrand.block.indices] = values[0]
        log_prior = _compute_log_prior(self.estimate.distribution, z)
        return log_joint + log_prior - _compute_log_prior(standard.distribution, z)

    def compute_code_means(self) -> Array:
        parameters = self._active_parameters

        def summarize_mean(_: IndexArray, posterior: QuadraturePosterior) -> Array:
            z = posterior.compute_codes(parameters.distribution)
            return np.einsum("kbm,kbmd->bd", posterior.weights, z)

        rule = self._select_moment_rule()
        means = self._marginal.summarize_posteriors(parameters, rule, summarize_mean)
        return np.pad(means, [(0, 0), (0, self._latent_dim - self._active_dim)])

    def compute_code_mixtures(self) -> Mixture:
        parameters = self.estimate.parameters

        def summarize_kernels(indices: IndexArray, posterior: QuadraturePosterior) -> Nest:
            z = posterior.compute_codes(parameters.distribution).swapaxes(0, 1)
            z = z.reshape(len(indices), -1, self._latent_dim)
            log_weights = np.log(posterior.weights.swapaxes(0, 1).reshape(z.shape[:2]))
            return posteriors.fit_kernels(WeightedSamples(indices, z, log_weights), self.rng)

        if self._latent_dim == 1:
            rule = _make_mean_rule(1)
        else:
            rule = rules.make_sobol_rule(self._latent_dim, NUM_MIXTURE_POINTS)
        means, scales = self._marginal.summarize_posteriors(parameters, rule, summarize_kernels)
        return posteriors.make_uniform_mixture(means, scales)

    def compute_latent_means(self) -> Array:
        estimate = self.estimate

        def summarize_mean(_: IndexArray, posterior: QuadraturePosterior) -> Array:
            weights = posterior.weights[..., None]
            u = estimate.apply_inverse_link(estimate.to_link_scale(posterior.values.v.mT))
            return (weights * np.where(weights > 0, u, 0)).sum((0, 2))

        rule = self._select_moment_rule()
        return self._marginal.summarize_posteriors(self._active_parameters, rule, summarize_mean)

    def _summarize_plug_in_marginals(self, summarize: MarginalSummaryFn) -> Nest:
        def summarize_chunk(indices: IndexArray, posterior: QuadraturePosterior) -> Nest:
            points = self.estimate.to_link_scale(posterior.values.v.mT).mT
            # The arrays have a leading axis for the prior's components: `(K, b, q, m)`.
            by_component = PosteriorMarginals.from_points(posterior.weights[:, :, None], points)
            if self._has_closed_form:  # each component's posterior is normal
                by_component = by_component.merge_components()
            arrays = [np.concatenate(array, axis=2) for array in np.broadcast_arrays(*by_component)]
            return summarize(indices, PosteriorMarginals(*arrays))

        if self._has_closed_form:
            rule = rules.make_sigma_point_rule(self._active_dim)
        elif self._active_dim == 1:
            rule = rules.make_level_rule(1, QUANTILE_LEVEL)
        else:
            rule = rules.make_sobol_rule(self._active_dim, NUM_QUANTILE_POINTS)
        return self._marginal.summarize_posteriors(self._active_parameters, rule, summarize_chunk)

    def iterate_bootstrap_fits(self, num_resamples: int) -> Iterator[Estimate]:
        report = self.estimate.report
        uncertainty = self.estimate.uncertainty
        if report.index_map is None or uncertainty is None:  # an unfinished fit
            return super().iterate_bootstrap_fits(num_resamples)
        candidate = Candidate(report.candidate_name, uncertainty.parameters, report.index_map)
        return (self._refit_on_resample(candidate) for _ in range(num_resamples))

    def _refit_on_resample(self, candidate: Candidate) -> Estimate:
        num_examples = self._marginal.num_examples
        indices = self.rng.integers(num_examples, size=num_examples)
        counts = np.bincount(indices, minlength=num_examples).astype(float)
        resample = self._marginal.reweight_examples(counts)
        fit = fit_candidate(resample, resample, [candidate])
        return replace(self.estimate, parameters=fit.parameters.resize_code(self._latent_dim))

    def _select_moment_rule(self) -> rules.QuadratureRule:
        if self._has_closed_form:
            return rules.make_sigma_point_rule(self._active_dim)
        return _make_mean_rule(self._active_dim)


def _make_mean_rule(dim: int, num_sobol_points: int = NUM_MEAN_POINTS) -> rules.QuadratureRule:
    """Return a rule that is accurate enough for totals and means."""
    if dim > rules.MAX_GRID_DIM:
        return rules.make_sobol_rule(dim, num_sobol_points)
    return rules.make_level_rule(dim, MEAN_LEVELS[dim])


def _compute_log_prior(distribution: LatentDistribution, z: Array) -> Array:
    log_weights = numpy_ops.log_softmax(distribution.logits)
    return Mixture(log_weights, distribution.means, np.abs(distribution.scales)).log_prob(z)
