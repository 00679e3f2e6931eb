"""Searches for the modes of a posterior by a damped Newton method with many starting points."""

from typing import NamedTuple

import numpy as np

from keras_pmd._arrays import LOG_2PI
from keras_pmd.posterior.priors.joint import JointPrior
from keras_pmd.posterior.target import PosteriorTarget

NEGLIGIBLE_LOG_MASS = 15.0  # modes this many nats below the heaviest one are dropped
MAX_DENSE_HESSIAN_DIM = 128  # in more dimensions, function values yield only a diagonal Hessian

# The numbers of starting points and of screened points shrink as an evaluation gets costlier.
_START_COUNT_RANGE = (4, 24)
_MAX_START_COORDINATES = 256
_MAX_START_TERMS = 2**19
_SCREEN_COUNT_RANGE = (256, 2**14)
_MAX_SCREEN_COORDINATES = 2**17
_MAX_SCREEN_TERMS = 2**20
_OVERDISPERSED_LOG_SCALE_RANGE = (0.5, 2.3)  # from 1.6 to 10 times the prior's scale
_CENTRAL_LOG_SCALE_RANGE = (-2, 1)
_CENTRAL_RELATIVE_SCALE = 0.2
_INITIAL_RELATIVE_STD = 0.03  # small, so that the first finite differences are local
_MAX_INITIAL_PRIOR_SCALE = 10  # a vague prior is uninformative about the posterior's scale

_MAX_ITERATIONS = 60
_MAX_STALLS = 5  # consecutive iterations without a gain
_MIN_ITERATIONS_BEFORE_PRUNING = 10
_NEWTON_STEP_MULTIPLES = np.array([10, 3, 1, 0.4])
_TRUST_RADII = 5.0 ** -np.arange(6)  # in units of the prior's scale
_MIN_CURVATURE = 0.01  # limits a standard deviation's growth to a factor of 10 per iteration
_MAX_CURVATURE = 1e12
_BOUNDARY_CURVATURE = 16.0  # shortens an axis that leaves the support by a factor of 4
_MIN_RELATIVE_VARIANCE = 1e-16  # smaller eigenvalues are rounding error

_CONVERGED_CURVATURE_RANGE = (0.25, 4)  # the standard deviations changed by under a factor of 2
_GAIN_TOLERANCE = 0.02  # nats
_GAIN_TOLERANCE_IN_ULPS = 10
_MAX_DECREMENT_RATIO = 50  # bounds the squared Newton decrement, relative to the gain tolerance
_MIN_SQUARED_STEP = 0.04  # finite differences span at least 0.2 standard deviations
_SQUARED_STEP_IN_ULPS = 300  # keeps second differences above the rounding error
_RARE_START_COUNT = 2  # a mode with so few starting points indicates undiscovered modes


class ModeCandidates(NamedTuple):
    """The iterates of the search, each with its Laplace approximation, point + factor @ ε."""

    points: np.ndarray  # (k, d)
    factors: np.ndarray  # (k, d, d)
    log_prob: np.ndarray  # (k,)
    is_converged: np.ndarray  # (k,)
    start_counts: np.ndarray  # (k,), the number of starting points that led to each iterate

    def select_rows(self, indices: np.ndarray) -> ModeCandidates:
        return ModeCandidates(*(array[indices] for array in self))

    def concatenate_rows(self, other: ModeCandidates) -> ModeCandidates:
        return ModeCandidates(*map(np.concatenate, zip(self, other, strict=True)))

    def estimate_log_mass(self) -> np.ndarray:
        """Compute the Laplace approximation of each mode's unnormalized log mass, `(k,)`."""
        log_volume = np.linalg.slogdet(self.factors)[1] + self.points.shape[1] / 2 * LOG_2PI
        return self.log_prob + log_volume

    def has_rare_mode(self) -> bool:
        """Return whether so few starting points reached a mode that others are likely missing."""
        threshold = min(self.is_converged.sum(), _RARE_START_COUNT)
        return bool((self.start_counts[self.is_converged] <= threshold).any())


def find_modes(
    target: PosteriorTarget, rng: np.random.Generator, max_rounds: int = 6
) -> ModeCandidates:
    """Find the modes with non-negligible mass, heaviest first.

    The search restarts from new points while a mode is rare, for at most `max_rounds` rounds.
    """
    max_starts = min(
        _MAX_START_COORDINATES // target.dim, _MAX_START_TERMS // target.likelihood.row_count
    )
    start_count = int(np.clip(max_starts, *_START_COUNT_RANGE))

    def run_round() -> ModeCandidates:
        return _maximize_log_prob(target, _select_starts(target, start_count, rng))

    modes = _select_relevant_modes(run_round())
    for _ in range(max_rounds - 1):
        if not modes.has_rare_mode():
            break
        modes = _select_relevant_modes(modes.concatenate_rows(run_round()))
    return modes


def _select_relevant_modes(modes: ModeCandidates) -> ModeCandidates:
    """Merge duplicates, drop negligible modes, and sort the rest by decreasing mass."""
    modes, _ = _merge_duplicates(modes)
    log_mass = modes.estimate_log_mass()
    max_log_mass = log_mass[modes.is_converged].max(initial=-np.inf)
    order = np.argsort(-log_mass)
    return modes.select_rows(order[log_mass[order] > max_log_mass - NEGLIGIBLE_LOG_MASS])


@np.errstate(all="ignore")
def _select_starts(target: PosteriorTarget, count: int, rng: np.random.Generator) -> ModeCandidates:
    """Screen many random points, and select `count` that are both probable and diverse."""
    prior = target.prior
    max_screened = min(
        _MAX_SCREEN_TERMS // target.likelihood.row_count, _MAX_SCREEN_COORDINATES // target.dim
    )
    screen_count = int(np.clip(max_screened, *_SCREEN_COUNT_RANGE))
    typical, overdispersed = _draw_screening_points(prior, screen_count, rng)
    points = np.concatenate([typical, overdispersed])
    log_prob = target.log_prob(points)
    order = np.argsort(-log_prob)[: np.isfinite(log_prob).sum()]
    points = points[order]
    log_prob = log_prob[order]

    # The best point in each shell around the overall best one may lie in a separate basin.
    distances = np.linalg.norm((points - points[:1]) / prior.scale, axis=1)
    shells = np.array_split(np.argsort(distances), count // 2)
    shell_ranks = [shell.min() for shell in shells if len(shell)]
    is_typical = order < screen_count - len(overdispersed)
    random_ranks = rng.permutation(np.flatnonzero(is_typical))[: count // 4]
    top_ranks = range(min(count, len(order)))
    ranks = list(dict.fromkeys([*shell_ranks, *random_ranks, *top_ranks]))[:count]

    initial_std = _INITIAL_RELATIVE_STD * np.minimum(prior.scale, _MAX_INITIAL_PRIOR_SCALE)
    return ModeCandidates(
        points=points[ranks],
        factors=np.tile(np.diag(initial_std), (len(ranks), 1, 1)),
        log_prob=log_prob[ranks],
        is_converged=np.zeros(len(ranks), bool),
        start_counts=np.ones(len(ranks), int),
    )


def _draw_screening_points(
    prior: JointPrior, count: int, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Draw about `count` points, and return the typical and the overdispersed ones separately.

    Of every 16 points, 2 are prior draws, 1 is near the origin or the prior's median, and 13 are
    overdispersed relative to the prior.
    """
    scales = np.exp(rng.uniform(*_OVERDISPERSED_LOG_SCALE_RANGE, (count * 13 // 16, 1)))
    noise = rng.standard_normal((len(scales), prior.dim))
    overdispersed = prior.median + scales * prior.scale * noise
    central = rng.standard_normal((count // 16, prior.dim))
    central *= np.exp(rng.uniform(*_CENTRAL_LOG_SCALE_RANGE, (len(central), 1)))
    central[::2] = prior.median + _CENTRAL_RELATIVE_SCALE * prior.scale * central[::2]
    return np.concatenate([prior.sample(count // 8, rng), central]), overdispersed


@np.errstate(all="ignore")
def _maximize_log_prob(target: PosteriorTarget, modes: ModeCandidates) -> ModeCandidates:
    """Iterate from each point until it converges, stalls, or cannot reach a relevant mode."""
    is_active = np.ones(len(modes.points), bool)
    stall_counts = np.zeros(len(modes.points), int)
    for iteration in range(_MAX_ITERATIONS):
        active = np.flatnonzero(is_active)
        if not len(active):
            break
        updated, gain, is_stalled = _take_newton_step(target, modes.select_rows(active))
        for array, rows in zip(modes, updated, strict=True):
            array[active] = rows
        stall_counts[active] = np.where(is_stalled, stall_counts[active] + 1, 0)
        is_active[active] = ~updated.is_converged & (stall_counts[active] < _MAX_STALLS)
        if iteration > _MIN_ITERATIONS_BEFORE_PRUNING:
            gap = modes.log_prob[modes.is_converged].max(initial=-np.inf) - updated.log_prob
            is_active[active[gap > NEGLIGIBLE_LOG_MASS + _MAX_ITERATIONS * gain]] = False
        modes, kept = _merge_duplicates(modes)
        is_active = is_active[kept]
        stall_counts = stall_counts[kept]
    return modes


def _take_newton_step(
    target: PosteriorTarget, modes: ModeCandidates
) -> tuple[ModeCandidates, np.ndarray, np.ndarray]:
    """Move each iterate to the best of several scaled and damped Newton steps.

    Returns:
        The new iterates, their gains in log density `(k,)`, and whether each gain is negligible.
    """
    gradient, curvature = _estimate_derivatives(target, modes)
    eigenvalues, eigenvectors = np.linalg.eigh(curvature)
    whitening = eigenvectors / np.sqrt(np.maximum(np.abs(eigenvalues), _MIN_CURVATURE))[:, None]
    # These axes whiten the curvature and also diagonalize the trust region of the prior's scale.
    relative_factors = modes.factors @ whitening / target.prior.scale[:, None]
    variances, axes = np.linalg.eigh(relative_factors.mT @ relative_factors)
    factors = modes.factors @ whitening @ axes
    gradient = (gradient[:, None] @ whitening @ axes)[:, 0]

    trials = modes.points[:, None] + _compute_trial_steps(gradient, variances) @ factors.mT
    trial_log_prob = target.log_prob(trials.reshape(-1, target.dim)).reshape(len(trials), -1)
    gain = np.maximum(trial_log_prob.max(1) - modes.log_prob, 0)
    best_trials = trials[np.arange(len(trials)), trial_log_prob.argmax(1)]

    rounding = _GAIN_TOLERANCE_IN_ULPS * target.likelihood.epsilon * np.abs(modes.log_prob)
    tolerance = _GAIN_TOLERANCE + rounding
    is_stalled = gain < tolerance
    min_curvature, max_curvature = _CONVERGED_CURVATURE_RANGE
    is_whitened = (eigenvalues[:, 0] > min_curvature) & (eigenvalues[:, -1] < max_curvature)
    is_stationary = np.vecdot(gradient, gradient) < _MAX_DECREMENT_RATIO * tolerance
    updated = modes._replace(
        points=np.where(gain[:, None] > 0, best_trials, modes.points),
        factors=factors,
        log_prob=modes.log_prob + gain,
        is_converged=is_whitened & is_stalled & is_stationary,
    )
    return updated, gain, is_stalled


def _compute_trial_steps(gradient: np.ndarray, variances: np.ndarray) -> np.ndarray:
    """Compute multiples of the Newton step and Levenberg-Marquardt steps, `(k, trials, d)`.

    Args:
        gradient: The gradient in whitened axes, where it equals the Newton step, `(k, d)`.
        variances: The squared lengths of those axes in the prior's scale, ascending, `(k, d)`.
    """
    variances = np.maximum(variances, _MIN_RELATIVE_VARIANCE * variances[:, -1:])
    damping = np.sqrt((gradient**2 / variances).sum(1))[:, None, None] / _TRUST_RADII[:, None]
    damped_steps = gradient[:, None] / (1 + damping * variances[:, None])
    scaled_steps = _NEWTON_STEP_MULTIPLES[:, None] * gradient[:, None]
    return np.concatenate([scaled_steps, damped_steps], axis=1)


def _estimate_derivatives(
    target: PosteriorTarget, modes: ModeCandidates
) -> tuple[np.ndarray, np.ndarray]:
    """Estimate the gradient `(k, d)` and negative Hessian `(k, d, d)` in each factor's basis."""
    rounding = _SQUARED_STEP_IN_ULPS * target.likelihood.epsilon * np.abs(modes.log_prob)
    step = np.sqrt(_MIN_SQUARED_STEP + rounding)[:, None, None]
    if target.has_gradient():
        gradient, curvature = _difference_gradients(target, modes, step)
    else:
        gradient, curvature = _difference_log_probs(target, modes, step)
    curvature = np.where(
        np.isfinite(curvature),
        np.clip(curvature, -_MAX_CURVATURE, _MAX_CURVATURE),
        _BOUNDARY_CURVATURE * np.eye(target.dim),
    )
    return np.where(np.isfinite(gradient), gradient, 0), curvature


def _difference_gradients(
    target: PosteriorTarget, modes: ModeCandidates, step: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Estimate the derivatives from d + 1 gradients per iterate; `step` is `(k, 1, 1)`."""
    origins = modes.points[:, None]
    points = np.concatenate([origins, origins + step * modes.factors.mT], axis=1)
    gradients = target.compute_gradient(points.reshape(-1, target.dim)).reshape(points.shape)
    gradients = gradients @ modes.factors
    curvature = (gradients[:, :1] - gradients[:, 1:]) / step
    return gradients[:, 0], (curvature + curvature.mT) / 2


def _difference_log_probs(
    target: PosteriorTarget, modes: ModeCandidates, step: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Estimate the derivatives from O(d²) log densities per iterate; `step` is `(k, 1, 1)`."""
    count, dim = modes.points.shape
    axes = step * modes.factors.mT
    i, j = np.triu_indices(dim if dim <= MAX_DENSE_HESSIAN_DIM else 0, 1)
    points = modes.points[:, None] + np.concatenate([axes, -axes, axes[:, i] + axes[:, j]], axis=1)
    changes = target.log_prob(points.reshape(-1, dim)).reshape(count, -1) - modes.log_prob[:, None]
    forward, backward, pairwise = np.split(changes, [dim, 2 * dim], axis=1)
    curvature = np.zeros((count, dim, dim))
    curvature[:, i, j] = forward[:, i] + forward[:, j] - pairwise
    curvature[:, j, i] = curvature[:, i, j]
    curvature[:, range(dim), range(dim)] = -forward - backward
    return (forward - backward) / (2 * step[:, 0]), curvature / step**2


@np.errstate(all="ignore")
def _merge_duplicates(modes: ModeCandidates) -> tuple[ModeCandidates, np.ndarray]:
    """Merge each iterate into a better one within one standard deviation, summing start counts.

    Returns:
        The remaining iterates, and their indices in `modes`.
    """
    offsets = np.linalg.solve(modes.factors, (modes.points - modes.points[:, None]).mT)
    squared_distances = np.square(offsets).sum(1)
    is_close = np.maximum(squared_distances, squared_distances.T) < 1
    kept: list[int] = []
    start_counts = modes.start_counts.copy()
    for index in np.lexsort((-modes.log_prob, ~modes.is_converged)):
        duplicate = next((other for other in kept if is_close[index, other]), None)
        if duplicate is None:
            kept.append(index)
        else:
            start_counts[duplicate] += start_counts[index]
    indices = np.array(kept, int)
    return modes._replace(start_counts=start_counts).select_rows(indices), indices
