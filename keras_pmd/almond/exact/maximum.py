"""Fits a candidate by its exact likelihood: coarsely for selection, then to a verified maximum."""

from typing import NamedTuple

import numpy as np

from keras_pmd.almond.arrays import Array, BoolArray
from keras_pmd.almond.exact.marginal import MarginalLikelihood
from keras_pmd.almond.exact.optimization import (
    OptimizerState,
    evaluate_objective,
    maximize_at_level,
    maximize_with_refinement,
)
from keras_pmd.almond.exact.rules import MAX_GRID_DIM
from keras_pmd.almond.exact.selection import CandidateFit
from keras_pmd.almond.latent.candidates import Candidate
from keras_pmd.almond.latent.distribution import LatentDistribution, ModelParameters

SELECTION_SAMPLE_SIZE = 2000
CURVATURE_SAMPLE_SIZE = 10_000
MAX_SELECTION_LEVELS = 3

# Optimizer tolerances in nats. Selection needs far less precision than the final estimate.
SELECTION_TOLERANCE_CLOSED_FORM = 0.005
SELECTION_TOLERANCE_QUADRATURE = 0.02
SELECTION_TOLERANCE_FULL_DATA = 0.5
FINAL_TOLERANCE = 1e-5
FINAL_TOLERANCE_HIGH_DIM = 0.01  # the rules are coarse from `MAX_GRID_DIM` dimensions upward

# The remaining gain, in nats, above which a fit has not converged.
MAX_GAP_CLOSED_FORM = 0.01
MAX_GAP_QUADRATURE = 0.1
MAX_GAP_HIGH_DIM = 1.0

MAX_SADDLE_ESCAPES = 4
ESCAPE_STEP_SIZES = (1, 0.3, 0.1)
EIGENVALUE_TOLERANCE = 0.1  # a curvature of smaller magnitude has an unreliable sign
MIN_NEWTON_CURVATURE = 1e-2  # bounds Newton steps in flat directions
SMALL_LOADING = 0.02  # a smaller loading is tested for being exactly zero

# Finite-difference steps, in standard errors. Quadrature error requires a longer one.
DIFFERENCE_STEP_CLOSED_FORM = 1e-4
DIFFERENCE_STEP_QUADRATURE = 1e-2


class VerifiedMaximum(NamedTuple):
    candidate: Candidate  # its `parameters` are the maximizer
    value: float
    curvature: Array  # the negative Hessian with respect to the free variables
    remaining_gain: float  # in nats, as predicted by Newton's method


def fit_candidate(
    marginal: MarginalLikelihood, subsample: MarginalLikelihood, starts: list[Candidate]
) -> CandidateFit:
    """Maximize from each of `starts` on `subsample`, then from the best result on all examples."""
    distribution = starts[0].distribution
    num_examples = marginal.num_examples
    levels = _select_levels(distribution, num_examples)[:MAX_SELECTION_LEVELS]
    tolerance = SELECTION_TOLERANCE_QUADRATURE
    if marginal.has_closed_form(distribution):
        tolerance = SELECTION_TOLERANCE_CLOSED_FORM
    tolerance *= max(num_examples / SELECTION_SAMPLE_SIZE, 1)
    states = [
        maximize_with_refinement(subsample, start, tolerance, levels, max_remaining_gain=np.inf)
        for start in starts
    ]
    best = max(states, key=lambda state: state.objective.value)
    if subsample is not marginal:
        level = max(best.level - 1, 0) if num_examples > SELECTION_SAMPLE_SIZE else best.level
        best = maximize_at_level(marginal, best.candidate, SELECTION_TOLERANCE_FULL_DATA, level)
    return CandidateFit(best.candidate, best.objective.value, num_examples)


def find_maximum(marginal: MarginalLikelihood, candidate: Candidate) -> VerifiedMaximum:
    """Maximize to full precision, escaping saddle points.

    Raises:
        RuntimeError: If the result is not a maximum.
    """
    has_closed_form = marginal.has_closed_form(candidate.distribution)
    levels = _select_levels(candidate.distribution, marginal.num_examples)
    tolerance, max_gap = _select_final_tolerances(marginal, candidate.distribution)
    for _ in range(MAX_SADDLE_ESCAPES):
        state = maximize_with_refinement(
            marginal, candidate, tolerance, levels, max_remaining_gain=3 * tolerance
        )
        state = _round_small_loadings(marginal, state, tolerance)
        if not np.isfinite(state.objective.value):
            raise _make_convergence_error(candidate, "its log-likelihood is not finite")
        curvature = compute_curvature(marginal, state)
        eigenvalues, eigenvectors = np.linalg.eigh(curvature)
        gradient = state.objective.gradient @ eigenvectors
        step = gradient / np.maximum(np.abs(eigenvalues), MIN_NEWTON_CURVATURE)
        remaining_gain = float(gradient @ step / 2)
        if eigenvalues[0] > -EIGENVALUE_TOLERANCE and remaining_gain < max_gap / 10:
            break
        # Add a step along each direction of negative curvature.
        step += (eigenvalues < -EIGENVALUE_TOLERANCE) / np.sqrt(np.maximum(-eigenvalues, 1))
        improved = _search_line(marginal, state, eigenvectors @ step, tolerance)
        if improved is None:
            break
        candidate = state.candidate.replace_parameters(improved)
    if not remaining_gain < max_gap + tolerance:
        reason = f"its log-likelihood is about {remaining_gain:.2g} nats below the maximum"
        raise _make_convergence_error(candidate, reason)

    candidate = state.candidate
    value = state.objective.value
    is_concave = eigenvalues[0] > EIGENVALUE_TOLERANCE
    if has_closed_form and is_concave and remaining_gain < 10 * tolerance:
        # The quadratic model is accurate here, so the last Newton step needs no evaluation.
        is_zero = ~candidate.distribution.loading.any(0)
        parameters = _zero_loadings(candidate.compute_parameters(eigenvectors @ step), is_zero)
        candidate = candidate.replace_parameters(parameters)
        value += remaining_gain
    return VerifiedMaximum(candidate, value, curvature, remaining_gain)


def compute_curvature(marginal: MarginalLikelihood, state: OptimizerState) -> Array:
    """Compute the negative Hessian by forward differences of the exact gradient."""
    candidate, objective, level = state
    axes = objective.compute_preconditioner()
    step = DIFFERENCE_STEP_CLOSED_FORM
    if not marginal.has_closed_form(candidate.distribution):
        step = DIFFERENCE_STEP_QUADRATURE
        marginal = marginal.subsample_examples(candidate.parameters, CURVATURE_SAMPLE_SIZE)
        level = max(level - 1, 0)
        objective = evaluate_objective(marginal, candidate, level)
    differences = [
        objective.gradient - evaluate_objective(marginal, candidate, level, step * axis).gradient
        for axis in axes.T
    ]
    whitened = np.stack(differences) @ axes / step
    inverse_axes = np.linalg.inv(axes)
    return inverse_axes.T @ (whitened + whitened.T) @ inverse_axes / 2


def _select_levels(distribution: LatentDistribution, num_examples: int) -> range:
    """Return the quadrature levels whose cost is acceptable for a problem of this size."""
    if distribution.latent_dim <= MAX_GRID_DIM:
        return {1: range(1, 6), 2: range(4), 3: range(2)}[distribution.latent_dim]
    if num_examples < 300:
        return range(2, 4)
    return range(1, 3) if num_examples < 2000 else range(2)


def _select_final_tolerances(
    marginal: MarginalLikelihood, distribution: LatentDistribution
) -> tuple[float, float]:
    """Return the optimizer's tolerance, and the largest acceptable remaining gain."""
    if marginal.has_closed_form(distribution):
        return FINAL_TOLERANCE, MAX_GAP_CLOSED_FORM
    tolerance = FINAL_TOLERANCE * max(marginal.num_examples / 100, 1)
    if distribution.latent_dim >= MAX_GRID_DIM:
        return max(tolerance, FINAL_TOLERANCE_HIGH_DIM), MAX_GAP_HIGH_DIM
    return tolerance, MAX_GAP_QUADRATURE


def _round_small_loadings(
    marginal: MarginalLikelihood, state: OptimizerState, tolerance: float
) -> OptimizerState:
    """Set a Gaussian's small loadings to zero, unless that loses more than `tolerance` nats."""
    distribution = state.candidate.distribution
    is_small = np.linalg.norm(distribution.loading, axis=0) < SMALL_LOADING
    if not (is_small.any() and distribution.is_gaussian):
        return state
    parameters = _zero_loadings(state.candidate.parameters, is_small)
    candidate = state.candidate.replace_parameters(parameters)
    objective = evaluate_objective(marginal, candidate, state.level)
    if objective.value > state.objective.value - tolerance:
        return OptimizerState(candidate, objective, state.level)
    return state


def _zero_loadings(parameters: ModelParameters, mask: BoolArray) -> ModelParameters:
    """Remove the variance of the coordinates of U for which `mask`, `(q,)`, is true."""
    return parameters.update_distribution(loading=parameters.distribution.loading * ~mask)


def _search_line(
    marginal: MarginalLikelihood, state: OptimizerState, step: Array, tolerance: float
) -> ModelParameters | None:
    """Backtrack along `step`, and return the first point that gains over `tolerance` nats."""
    for step_size in ESCAPE_STEP_SIZES:
        objective = evaluate_objective(marginal, state.candidate, state.level, step_size * step)
        if objective.value > state.objective.value + tolerance:
            return state.candidate.compute_parameters(step_size * step)
    return None


def _make_convergence_error(candidate: Candidate, reason: str) -> RuntimeError:
    return RuntimeError(
        f"The fit of the {candidate.name!r} distribution has not converged: {reason}. The "
        "likelihood may be unbounded, for example if the covariates or the groups fit `x` "
        "exactly. Check the data and the choice of `likelihood`."
    )
