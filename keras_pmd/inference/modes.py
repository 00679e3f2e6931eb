"""Multi-start search for the modes of each row's posterior, with a Gaussian fitted to each mode.

A Gaussian fit is expensive, so each start point first runs gradient ascent. A point that enters a
known mode is discarded, and one that ends at a high density outside all known modes seeds a fit.
"""

from typing import NamedTuple

import numpy as np

from keras_pmd.distributions.elliptical import GaussianFactors, whiten_points
from keras_pmd.inference.evaluator import JointEvaluator
from keras_pmd.inference.gaussians import fit_gaussians
from keras_pmd.inference.weighted_samples import FLOAT32_RELATIVE_ERROR

MAX_MODES = 128  # per row
MAX_LOG_DENSITY_GAP = 6.0  # nats below a row's highest mode; lower modes are not fitted

# Scales of the first Gaussian, relative to the prior's standard deviation.
POINT_KERNEL_SCALE = 0.1  # for point kernels, whose own scale is 0
MIN_RELATIVE_SCALE = 1e-4  # also relative to the mean, to stay resolvable in float32

# A point belongs to a mode if it is within both margins, which grow with the rounding error.
SQUARED_DISTANCE_MARGIN = 3  # added to d, the mean squared Mahalanobis distance of a sample
LOG_DENSITY_MARGIN = 2  # nats above the log density at the mode's mean
MARGIN_RELATIVE_ERROR = 10 * FLOAT32_RELATIVE_ERROR

MAX_ASCENT_STEPS = 12
MIN_PREDICTED_GAIN = 0.02  # nats; a point stops when its next step would gain less
MAX_STEP_GROWTH = 8  # bounds the Barzilai–Borwein step where the log density is not concave
BACKTRACKING_FACTOR = 0.25


class ModeBatch(NamedTuple):
    """One mode for each of k rows."""

    indices: np.ndarray  # (k,), indices of those rows within the set being searched
    gaussians: GaussianFactors
    inverse_factor: np.ndarray  # (k, d, d)
    log_density: np.ndarray  # (k,), log p(x, z) at the mean

    def select_rows(self, index: np.ndarray) -> ModeBatch:
        """Return the modes at an integer or boolean `index`."""
        return ModeBatch(
            self.indices[index],
            self.gaussians.select_rows(index),
            self.inverse_factor[index],
            self.log_density[index],
        )

    def compute_squared_distances(self, z: np.ndarray) -> np.ndarray:
        """Return squared Mahalanobis distances in the dtype of `z`: `(k, n, d)` to `(k, n)`."""
        mean = self.gaussians.mean.astype(z.dtype, copy=False)
        noise = whiten_points(z, mean, self.inverse_factor.astype(z.dtype, copy=False))
        return np.vecdot(noise, noise)

    def contains_points(self, z: np.ndarray, log_density: np.ndarray) -> np.ndarray:
        """Return whether points, `(k, n, d)`, with `log_density`, `(k, n)`, belong to the modes."""
        mode_log_density = self.log_density[:, None]
        rounding = MARGIN_RELATIVE_ERROR * np.abs(mode_log_density)
        max_squared_distance = SQUARED_DISTANCE_MARGIN + z.shape[2] + 2 * rounding
        is_near = self.compute_squared_distances(z) < max_squared_distance
        # A Gaussian that converged between two modes must not absorb their higher points.
        return is_near & (log_density < mode_log_density + LOG_DENSITY_MARGIN + rounding)


class ModeSearchState(NamedTuple):
    """The known modes of b rows. `add_modes` updates its list and arrays in place."""

    evaluator: JointEvaluator
    rows: np.ndarray  # (b,), row indices in the evaluator's data
    seed: int  # every fit uses the same probes, so a row's result is independent of other rows
    modes: list[ModeBatch]
    mode_counts: np.ndarray  # (b,)
    max_log_density: np.ndarray  # (b,), at each row's highest mode
    best_factor: np.ndarray  # (b, d, d), the covariance factor of that mode


class _AscentState(NamedTuple):
    """Gradient ascent from n points for each of k rows. The arrays are updated in place."""

    z: np.ndarray  # (k, n, d)
    log_density: np.ndarray  # (k, n)
    gradient: np.ndarray  # (k, n, d)
    step_size: np.ndarray  # (k, n)


def start_mode_search(evaluator: JointEvaluator, rows: np.ndarray, seed: int) -> ModeSearchState:
    """Fit the first mode of each of `rows`, starting from its highest-weight proposal kernel."""
    indices = np.arange(len(rows))
    mixture = evaluator.proposal[rows]
    best_kernels = mixture.log_weights.argmax(1)
    means = mixture.means[indices, best_kernels]
    scales = mixture.scales[indices, best_kernels]

    # The encoder's scales are unreliable for a row that is unlike its training data.
    prior_scale = evaluator.joint.prior.get_moments()[1]
    scales = np.where(scales > 0, scales, POINT_KERNEL_SCALE * prior_scale)
    scales = np.minimum(scales, prior_scale)
    scales = np.maximum(scales, MIN_RELATIVE_SCALE * (prior_scale + np.abs(means)))
    initial = GaussianFactors(means, scales[:, None] * np.eye(len(prior_scale)))

    first_mode = _fit_mode(evaluator, rows, indices, initial, seed)
    return ModeSearchState(
        evaluator=evaluator,
        rows=rows,
        seed=seed,
        modes=[first_mode],
        mode_counts=np.ones(len(rows), int),
        max_log_density=first_mode.log_density.copy(),
        best_factor=first_mode.gaussians.factor.copy(),
    )


def select_modes(search: ModeSearchState, indices: np.ndarray) -> list[ModeBatch]:
    """Return the modes of the rows at `indices`, renumbered as indices into that argument."""
    selected = []
    for mode in search.modes:
        _, query_index, mode_index = np.intersect1d(
            indices, mode.indices, assume_unique=True, return_indices=True
        )
        if len(query_index):
            selected.append(mode.select_rows(mode_index)._replace(indices=query_index))
    return selected


def add_modes(search: ModeSearchState, indices: np.ndarray, starts: np.ndarray) -> np.ndarray:
    """Add to `search` the new modes that gradient ascent reaches from `starts`.

    Args:
        search: The search state, which is updated in place.
        indices: Indices into `search.rows`, `(k,)`.
        starts: Start points for those rows, `(k, n, d)`.

    Returns:
        The elements of `indices` whose rows gained a mode.
    """
    previous_counts = search.mode_counts[indices]
    # A candidate is discarded by setting its log density to -inf.
    candidates, log_density = _run_gradient_ascent(search, indices, starts.astype(float))
    while True:
        min_log_density = search.max_log_density[indices] - MAX_LOG_DENSITY_GAP
        log_density[log_density < min_log_density[:, None]] = -np.inf
        log_density[search.mode_counts[indices] >= MAX_MODES] = -np.inf
        active = np.flatnonzero(np.isfinite(log_density.max(1)))
        if not len(active):
            return indices[search.mode_counts[indices] > previous_counts]

        best = log_density[active].argmax(1)
        initial = GaussianFactors(candidates[active, best], search.best_factor[indices[active]])
        mode = _fit_mode(search.evaluator, search.rows, indices[active], initial, search.seed)
        _record_new_modes(search, mode, min_log_density[active])

        absorbed = mode.contains_points(candidates[active], log_density[active])
        log_density[active] = np.where(absorbed, -np.inf, log_density[active])
        log_density[active, best] = -np.inf


def _fit_mode(
    evaluator: JointEvaluator,
    rows: np.ndarray,
    indices: np.ndarray,
    initial: GaussianFactors,
    seed: int,
) -> ModeBatch:
    """Fit one Gaussian to the posterior of each of `rows[indices]`."""
    value_and_gradient_fn = evaluator.compute_log_density_and_gradient
    rng = np.random.default_rng(seed)
    gaussians = fit_gaussians(value_and_gradient_fn, rows[indices], initial, rng)
    log_density, _ = value_and_gradient_fn(rows[indices], gaussians.mean[:, None])
    inverse_factor = np.linalg.inv(gaussians.factor)
    return ModeBatch(indices, gaussians, inverse_factor, log_density[:, 0].astype(float))


def _record_new_modes(
    search: ModeSearchState, mode: ModeBatch, min_log_density: np.ndarray
) -> None:
    """Store the entries of `mode` that are not duplicates and exceed `min_log_density`, `(k,)`."""
    known_modes = select_modes(search, mode.indices)
    means = mode.gaussians.mean[:, None]
    is_duplicate = _is_in_any_mode(known_modes, means, mode.log_density[:, None])[:, 0]
    threshold = min_log_density - FLOAT32_RELATIVE_ERROR * np.abs(min_log_density)
    new_mode = mode.select_rows(~is_duplicate & (mode.log_density > threshold))
    search.modes.append(new_mode)
    search.mode_counts[new_mode.indices] += 1

    is_highest = new_mode.log_density > search.max_log_density[new_mode.indices]
    improved = new_mode.indices[is_highest]
    search.max_log_density[improved] = new_mode.log_density[is_highest]
    search.best_factor[improved] = new_mode.gaussians.factor[is_highest]


def _is_in_any_mode(modes: list[ModeBatch], z: np.ndarray, log_density: np.ndarray) -> np.ndarray:
    """Return whether each point, `(k, n, d)`, belongs to one of its row's `modes`, `(k, n)`."""
    is_inside = np.zeros(z.shape[:2], bool)
    for mode in modes:
        is_inside[mode.indices] |= mode.contains_points(z[mode.indices], log_density[mode.indices])
    return is_inside


def _run_gradient_ascent(
    search: ModeSearchState, indices: np.ndarray, starts: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Maximize log p(x, z) from `starts`, preconditioned by the highest mode's covariance.

    Returns:
        The final points, `(k, n, d)`, and their log densities, `(k, n)`. The log density is -inf
        for a point that entered a known mode.
    """
    rows = search.rows[indices]
    known_modes = select_modes(search, indices)
    factor = search.best_factor[indices]
    covariance = factor @ factor.mT

    shape = starts.shape[:2]
    state = _AscentState(starts, np.full(shape, -np.inf), np.zeros_like(starts), np.ones(shape))
    steps = np.zeros_like(starts)  # the first iteration only evaluates the start points
    active = np.ones(shape, bool)
    is_duplicate = np.zeros(shape, bool)
    for _ in range(MAX_ASCENT_STEPS):
        if not active.any():
            break
        _take_ascent_step(search.evaluator, rows, state, active, steps[active])
        steps = state.step_size[..., None] * (state.gradient @ covariance)
        is_duplicate |= _is_in_any_mode(known_modes, state.z, state.log_density)
        active &= ~is_duplicate & (np.vecdot(steps, state.gradient) > MIN_PREDICTED_GAIN)
    return state.z, np.where(is_duplicate, -np.inf, state.log_density)


def _take_ascent_step(
    evaluator: JointEvaluator,
    rows: np.ndarray,
    state: _AscentState,
    active: np.ndarray,
    steps: np.ndarray,
) -> None:
    """Try `steps`, `(a, d)`, at the a `active` points, and adapt their step sizes."""
    z = state.z[active]
    log_density = state.log_density[active]
    gradient = state.gradient[active]
    trial_z = z + steps
    values, gradients = evaluator.compute_log_density_and_gradient(
        rows[active.nonzero()[0]], trial_z[:, None]
    )
    trial_log_density = values[:, 0].astype(float)
    trial_gradient = gradients[:, 0].astype(float)

    accepted = (trial_log_density > log_density) & np.isfinite(trial_gradient).all(1)
    new_gradient = np.where(accepted[:, None], trial_gradient, gradient)
    step_ratio = _compute_barzilai_borwein_ratio(steps, gradient, new_gradient)
    state.step_size[active] *= np.where(accepted, step_ratio, BACKTRACKING_FACTOR)
    state.z[active] = np.where(accepted[:, None], trial_z, z)
    state.log_density[active] = np.where(accepted, trial_log_density, log_density)
    state.gradient[active] = new_gradient


def _compute_barzilai_borwein_ratio(
    steps: np.ndarray, old_gradient: np.ndarray, new_gradient: np.ndarray
) -> np.ndarray:
    """Return the ratio of the next step size to the last, `(a,)`, from `(a, d)` arrays."""
    slope = np.vecdot(steps, old_gradient)
    curvature = np.maximum(slope - np.vecdot(steps, new_gradient), slope / MAX_STEP_GROWTH)
    return np.divide(slope, curvature, where=slope > 0, out=np.ones_like(slope))
