"""Chooses between exact and stochastic fitting, and selects the best parametric distribution."""

from dataclasses import replace
from functools import cached_property, partial

import numpy as np

from keras_pmd.almond.arrays import Array
from keras_pmd.almond.exact import maximum, selection
from keras_pmd.almond.exact.degeneracy import check_degeneracy
from keras_pmd.almond.exact.marginal import MarginalLikelihood
from keras_pmd.almond.exact.optimization import OptimizerState, compute_penalty, evaluate_objective
from keras_pmd.almond.exact.selection import CandidateFit
from keras_pmd.almond.latent import candidates
from keras_pmd.almond.latent.candidates import Candidate
from keras_pmd.almond.latent.distribution import LatentDistribution, ModelParameters
from keras_pmd.almond.problem import STOPPED_BY_CALLBACK, VAE_STAGE_ONLY, FitProblem, FitResult
from keras_pmd.almond.results.uncertainty import compute_standard_errors, estimate_uncertainty
from keras_pmd.almond.stochastic.candidate_fitting import (
    StochasticCandidateFitter,
    select_comparison_level,
)
from keras_pmd.almond.stochastic.network_fitting import fit_network, fit_residual_network

MAX_QUADRATURE_DIM = 2  # in more dimensions, quadrature is affordable only for a Gaussian
MAX_INITIALIZATION_CODES = 4096
# With this many examples per parameter, the outer product of the scores replaces the Hessian.
MIN_EXAMPLES_FOR_INFORMATION = 20


def fit_model(problem: FitProblem) -> FitResult:
    """Fit the model that `problem.options` describes."""
    options = problem.options
    family = problem.initial.exact_family
    if family is None:
        return fit_network(problem, problem.initial)
    marginal = MarginalLikelihood(problem.blocks, family, problem.initial.layout.output_dim)
    if not isinstance(options.transform, str):
        # The linear fit supplies the initial β and noise, and the standard errors.
        linear = ParametricFitter(problem, marginal, "auto").fit_best(linear_only=True)
        return fit_network(problem, linear.estimate)
    linear_only = options.transform == "linear"
    result = ParametricFitter(problem, marginal, options.langevin).fit_best(linear_only=linear_only)
    if linear_only or options.langevin is None or problem.monitor.is_stopped:
        return result
    return fit_residual_network(problem, marginal, result)


class ParametricFitter:
    """Fits the candidate distributions, each exactly or by the two stages, and keeps the best.

    Args:
        problem: The data and the settings.
        marginal: The marginal likelihood of that data.
        langevin: As in `ALMOND`. It overrides `problem.options.langevin`.
    """

    def __init__(
        self, problem: FitProblem, marginal: MarginalLikelihood, langevin: str | None
    ) -> None:
        self._problem = problem
        self._marginal = marginal
        self._langevin = langevin

    def fit_best(self, *, linear_only: bool) -> FitResult:
        problem = self._problem
        linear = candidates.make_linear_candidate(problem.initial.parameters.drop_unused_code())
        if self._langevin == "auto" and linear_only:
            return self._converge_best([CandidateFit(linear, -np.inf, problem.num_examples)])
        vae_start = linear
        if not linear_only:
            vae_start = candidates.make_shared_shape_candidate(linear.parameters)
        if self._langevin is None:
            starts = [vae_start]
            if not linear_only and linear.distribution.latent_dim <= MAX_QUADRATURE_DIM:
                codes = self._sample_codes(linear.parameters)
                starts.append(
                    selection.make_bimodal_candidate(linear.parameters, codes, problem.rng)
                )
            return self._fit_by_vae(starts)
        warm_start = None
        if self._langevin != "auto":
            warm_start = self._stochastic_fitter.run_vae_stage(vae_start, is_final=False)
            if problem.monitor.is_stopped:
                return self._finalize_fit(warm_start, [], STOPPED_BY_CALLBACK)
        fits = [self._fit_candidate([linear], self._marginal, warm_start)]
        if not linear_only:
            fits = self._search_candidates(fits[0], warm_start)
        if problem.monitor.is_stopped:
            return self._finalize_fit(fits[0], fits, STOPPED_BY_CALLBACK)
        return self._converge_best(fits)

    @cached_property
    def _stochastic_fitter(self) -> StochasticCandidateFitter:
        is_adjusted = self._langevin != "unadjusted"
        return StochasticCandidateFitter(self._problem, self._marginal, is_adjusted=is_adjusted)

    def _needs_langevin(self, distribution: LatentDistribution) -> bool:
        is_exact_affordable = (
            distribution.is_gaussian
            or self._marginal.has_closed_form(distribution)
            or distribution.latent_dim <= MAX_QUADRATURE_DIM
        )
        return self._langevin != "auto" or not is_exact_affordable

    def _sample_codes(self, parameters: ModelParameters) -> Array:
        """Sample one Z from the posterior of each of some examples, `(any, d)`."""
        rng = self._problem.rng
        codes = self._marginal.sample_posteriors(parameters, 1, rng)[:, 0]
        return rng.permutation(codes)[:MAX_INITIALIZATION_CODES]

    def _fit_by_vae(self, starts: list[Candidate]) -> FitResult:
        fits = [self._stochastic_fitter.run_vae_stage(start, is_final=True) for start in starts]
        fits = selection.sort_fits(fits)
        return self._finalize_fit(fits[0], fits, VAE_STAGE_ONLY)

    def _search_candidates(
        self, gaussian_fit: CandidateFit, warm_start: CandidateFit | None
    ) -> list[CandidateFit]:
        parameters = gaussian_fit.parameters
        subsample = self._marginal.subsample_examples(parameters, maximum.SELECTION_SAMPLE_SIZE)
        fit_function = partial(self._fit_candidate, subsample=subsample, warm_start=warm_start)
        codes = self._sample_codes(parameters)
        return selection.search_candidates(gaussian_fit, codes, fit_function, self._problem.rng)

    def _fit_candidate(
        self,
        starts: list[Candidate],
        subsample: MarginalLikelihood,
        warm_start: CandidateFit | None,
    ) -> CandidateFit:
        if self._problem.monitor.is_stopped:
            return CandidateFit(starts[0], -np.inf, self._problem.num_examples)
        if warm_start is not None and warm_start.candidate.name == starts[0].name:
            starts = [*starts, warm_start.candidate]
        if self._needs_langevin(starts[0].distribution):
            return self._stochastic_fitter.run_langevin_stage(starts)
        fit = maximum.fit_candidate(self._marginal, subsample, starts)
        self._report_fit(fit)
        return fit

    def _report_fit(self, fit: CandidateFit) -> None:
        logs = {"loss": -fit.value / fit.num_examples}
        self._problem.report_round(fit.candidate.name, fit.parameters, logs)

    def _converge_best(self, fits: list[CandidateFit]) -> FitResult:
        """Maximize the best fit to full precision, and repeat if that changes the ranking."""
        problem = self._problem
        maxima: dict[str, maximum.VerifiedMaximum] = {}
        while fits[0].candidate.name not in maxima:
            if self._needs_langevin(fits[0].distribution):
                return self._converge_by_langevin(fits)
            result = maximum.find_maximum(self._marginal, fits[0].candidate)
            standardization = problem.initial.standardization
            check_degeneracy(self._marginal, standardization, result, problem.rounding_error)
            maxima[result.candidate.name] = result
            converged = CandidateFit(result.candidate, result.value, problem.num_examples)
            fits = selection.sort_fits([converged, *fits[1:]])
        result = maxima[fits[0].candidate.name]
        self._report_fit(fits[0])
        convergence = (
            f"converged: the exact likelihood is within {result.remaining_gain:.1g} nats of a "
            "maximum"
        )
        return self._make_result(fits[0], fits, convergence, result.curvature)

    def _converge_by_langevin(self, fits: list[CandidateFit]) -> FitResult:
        best, gain = self._stochastic_fitter.run_until_converged(fits[0])
        convergence = f"converged: a further run of the Langevin stage gained {gain:.1g} nats"
        return self._finalize_fit(best, [best, *fits[1:]], convergence)

    def _finalize_fit(
        self, best: CandidateFit, fits: list[CandidateFit], convergence: str
    ) -> FitResult:
        """Compute the curvature for a fit that the two stages or a callback have ended."""
        candidate = best.candidate
        level = max(select_comparison_level(best.distribution) - 1, 0)
        objective = evaluate_objective(self._marginal, candidate, level)
        curvature = objective.information
        has_few_examples = best.num_examples < MIN_EXAMPLES_FOR_INFORMATION * candidate.num_free
        if has_few_examples or best.distribution.latent_dim == 1:
            state = OptimizerState(candidate, objective, level + 1)
            curvature = maximum.compute_curvature(self._marginal, state)
        if self._problem.monitor.is_stopped:
            convergence = STOPPED_BY_CALLBACK
        result = self._make_result(best, fits, convergence, curvature)
        acceptance_rates = self._stochastic_fitter.acceptance_rates.get(candidate.name)
        return result._replace(acceptance_rates=acceptance_rates)

    def _make_result(
        self, best: CandidateFit, fits: list[CandidateFit], convergence: str, curvature: Array
    ) -> FitResult:
        initial = self._problem.initial
        candidate = best.candidate
        penalty = compute_penalty(self._marginal, candidate, candidate.parameters)[0]
        report = initial.report._replace(
            candidate_name=candidate.name,
            convergence=convergence,
            log_likelihood=float(best.value - penalty),
            num_scored=best.num_examples,
            scores={
                fit.candidate.name: float(fit.score / fit.num_examples)
                for fit in fits
                if fit.value > -np.inf
            },
            standard_errors=compute_standard_errors(
                initial.standardization, initial.link, candidate, curvature
            ),
            index_map=candidate.index_map,
        )
        uncertainty = estimate_uncertainty(candidate, curvature, best.num_examples)
        estimate = self._problem.make_estimate(candidate.parameters)
        return FitResult(replace(estimate, report=report, uncertainty=uncertainty))
