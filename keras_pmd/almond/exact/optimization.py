"""Maximizes the penalized marginal log-likelihood with SciPy's BFGS."""

import contextlib
from typing import NamedTuple

import numpy as np

from keras_pmd.almond.arrays import Array
from keras_pmd.almond.exact.marginal import MarginalLikelihood
from keras_pmd.almond.latent.candidates import Candidate
from keras_pmd.almond.latent.distribution import ModelParameters
from keras_pmd.almond.latent.families import ExactGaussian

MAX_RESTARTS = 8
MAX_ITERATIONS = 60
MAX_STALLED_EVALUATIONS = 6
MIN_RESTART_GAIN = 10  # in multiples of the tolerance
COUNT_SCALE_PRECISION = 1 / 9  # of the Gaussian penalty on a component's scale, for count data
# In nats. If two consecutive rules agree this well, the error of the finer one is far smaller.
RULE_TOLERANCE = 0.1
RULE_TOLERANCE_PER_EXAMPLE = 1e-3


class ObjectiveValue(NamedTuple):
    """The penalized log-likelihood at a candidate's free variables."""

    free: Array  # (num_free,)
    value: float
    gradient: Array  # (num_free,)
    information: Array  # (num_free, num_free), the sum of the outer products of the scores

    def compute_preconditioner(self) -> Array:
        """Return a matrix whose columns are steps along which the curvature is about 1."""
        eigenvalues, eigenvectors = np.linalg.eigh(self.information)
        return eigenvectors / np.sqrt(np.maximum(eigenvalues, 0) + 1)

    def estimate_remaining_gain(self) -> float:
        """Return half the squared Newton decrement, in nats."""
        if not np.isfinite(self.value):
            return np.inf
        whitened_gradient = self.gradient @ self.compute_preconditioner()
        return float(whitened_gradient @ whitened_gradient / 2)


class OptimizerState(NamedTuple):
    candidate: Candidate  # its `parameters` are the current iterate
    objective: ObjectiveValue  # at that iterate
    level: int  # of the quadrature rule that gave `objective`


@np.errstate(all="ignore")
def evaluate_objective(
    marginal: MarginalLikelihood, candidate: Candidate, level: int, free: Array | None = None
) -> ObjectiveValue:
    """Evaluate the objective at `free`, which is zero by default. An overflow gives −∞."""
    if free is None:
        free = np.zeros(candidate.num_free)
    parameters = candidate.compute_parameters(free)
    value, gradient = compute_penalty(marginal, candidate, parameters)
    information = np.zeros((len(free), len(free)))
    try:
        for indices, log_prob, parameter_scores in marginal.iterate_scores(parameters, level):
            weights = marginal.weights[indices]
            scores = candidate.directions @ parameter_scores
            value += float(weights @ log_prob)
            gradient = gradient + scores @ weights
            information += scores * weights @ scores.T
    except np.linalg.LinAlgError:  # a matrix overflowed at a distant trial point
        value = -np.inf
    if not np.isfinite(value + information.sum()):
        return ObjectiveValue(free, -np.inf, np.zeros_like(free), np.zeros_like(information))
    return ObjectiveValue(free, float(value), gradient, information)


def compute_penalty(
    marginal: MarginalLikelihood, candidate: Candidate, parameters: ModelParameters
) -> tuple[float, Array]:
    """Compute the log prior that keeps mixture components from collapsing, and its gradient.

    It is ½ log(s² / (1 + s²)) for each free scale s. A count of zero cannot distinguish a wide
    component from a much wider one, so for count data (s / 3)² / 2 is subtracted too.
    """
    if parameters.distribution.num_components == 1:
        return 0.0, np.zeros(candidate.num_free)
    scales = parameters.distribution.scales.ravel()
    directions = candidate.directions[:, parameters.get_slice("scales")]
    # Scales that share a free variable count once in total.
    weights = directions.sum(0) / np.maximum(directions.sum(1) @ directions, 1)
    precision = 0 if isinstance(marginal.family, ExactGaussian) else COUNT_SCALE_PRECISION
    value = -weights @ (np.log1p(scales**-2) + precision * scales**2) / 2
    grad_scales = weights * (1 / (scales * (1 + scales**2)) - precision * scales)
    return value, directions @ grad_scales


def maximize_at_level(
    marginal: MarginalLikelihood, candidate: Candidate, tolerance: float, level: int
) -> OptimizerState:
    """Maximize with one quadrature rule, until less than `tolerance` nats remain or BFGS stalls."""
    objective = evaluate_objective(marginal, candidate, level)
    return _run_restarts(marginal, OptimizerState(candidate, objective, level), tolerance)


def maximize_with_refinement(
    marginal: MarginalLikelihood,
    candidate: Candidate,
    tolerance: float,
    levels: range,
    max_remaining_gain: float,
) -> OptimizerState:
    """Maximize with successively finer rules, until the next rule confirms the maximum.

    A rule confirms it if it gives nearly the same value and predicts under `max_remaining_gain`.
    """
    state = maximize_at_level(marginal, candidate, tolerance, levels[0])
    if marginal.has_closed_form(candidate.distribution):
        return state
    rule_tolerance = RULE_TOLERANCE + RULE_TOLERANCE_PER_EXAMPLE * marginal.weights.sum()
    for level in levels:
        coarse = state.objective
        fine = evaluate_objective(marginal, state.candidate, level + 1)
        state = OptimizerState(state.candidate, fine, level + 1)
        if level == levels[-1]:
            break
        rules_agree = abs(fine.value - coarse.value) < rule_tolerance
        if rules_agree and fine.estimate_remaining_gain() < max_remaining_gain:
            break
        state = _run_restarts(marginal, state, tolerance)
    return state


def _run_restarts(
    marginal: MarginalLikelihood, state: OptimizerState, tolerance: float
) -> OptimizerState:
    """Restart BFGS with a new preconditioner for as long as a run improves the objective."""
    candidate, objective, level = state
    for _ in range(MAX_RESTARTS):
        previous_value = objective.value
        if objective.estimate_remaining_gain() > tolerance:
            objective = _run_bfgs(marginal, candidate, level, objective, tolerance)
        if not objective.value > previous_value + MIN_RESTART_GAIN * tolerance:
            break
    candidate = candidate.replace_parameters(candidate.compute_parameters(objective.free))
    return OptimizerState(candidate, objective._replace(free=np.zeros(len(objective.free))), level)


class _LineSearchStalled(Exception):
    """The line search has reached the error level of the quadrature rule."""


def _run_bfgs(
    marginal: MarginalLikelihood,
    candidate: Candidate,
    level: int,
    initial: ObjectiveValue,
    tolerance: float,
) -> ObjectiveValue:
    """Run BFGS once in preconditioned coordinates, and return the best point evaluated."""
    from scipy import optimize  # deferred, because the import is slow

    preconditioner = initial.compute_preconditioner()
    best = initial
    num_stalled = 0

    def compute_loss(step: Array) -> tuple[float, Array]:
        nonlocal best, num_stalled
        current = initial
        if step.any():
            free = initial.free + preconditioner @ step
            current = evaluate_objective(marginal, candidate, level, free)
        if current.value > best.value:
            best = current
            num_stalled = 0
        else:
            num_stalled += 1
        if num_stalled > MAX_STALLED_EVALUATIONS:
            raise _LineSearchStalled
        return initial.value - current.value, -current.gradient @ preconditioner

    options = {"gtol": np.sqrt(tolerance), "norm": 2, "maxiter": MAX_ITERATIONS}
    origin = np.zeros(candidate.num_free)
    with contextlib.suppress(_LineSearchStalled), np.errstate(all="ignore"):
        optimize.minimize(compute_loss, origin, jac=True, method="BFGS", options=options)
    return best
