"""Posteriors in any dimension, by importance sampling from a proposal fitted to each row.

The sampler searches for each row's modes, then samples from a mixture centered on them. A row with
a low effective sample size (ESS) gets a further mode search and a larger sample.
"""

import functools
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from keras_pmd.inference.evaluator import JointEvaluator
from keras_pmd.inference.gaussians import count_probes
from keras_pmd.inference.importance_proposal import (
    NoisePool,
    compute_pool_indices,
    make_noise_pool,
    sample_proposal,
)
from keras_pmd.inference.mirror import compute_ess
from keras_pmd.inference.modes import (
    MAX_MODES,
    ModeSearchState,
    add_modes,
    select_modes,
    start_mode_search,
)
from keras_pmd.inference.weighted_samples import FLOAT32_RELATIVE_ERROR, WeightedSamples

MIN_ESS = 10  # a row with a lower ESS is sampled again
SAMPLE_GROWTH = 4  # factor by which each retry increases the sample count
MAX_SAMPLE_GROWTH = 64  # relative to `num_samples`
RESTART_SAMPLE_COUNT = 2  # highest-weight samples of a failed attempt that become start points

RESTART_COUNTS = (2, 8, 32, 128, 512)  # start points from the prior, in successive rounds
MIN_RESTART_VALUES = 32  # start points × d per round; low dimensions afford more start points
MAX_FINAL_MODE_GROWTH = 1.25  # a larger increase in the last round suggests undiscovered modes

# Memory limits, in samples × d.
MAX_VALUES_PER_ROW = 2**25
MAX_VALUES_PER_BATCH = 2**21
MAX_ROWS_PER_BATCH = 256


class _SamplerState(NamedTuple):
    """The importance sampler's state for a batch of b rows."""

    search: ModeSearchState
    row_hashes: np.ndarray  # (b,)
    restart_points: np.ndarray  # (size, d), a pool of samples from the prior
    may_lack_modes: np.ndarray  # (b,), updated in place


def sample_posteriors(
    evaluator: JointEvaluator, num_samples: int, seed: int
) -> Iterator[WeightedSamples]:
    """Yield importance samples of every row's posterior, in batches and in no fixed order.

    Args:
        evaluator: The joint density and the data.
        num_samples: Initial sample count per row. It grows for rows whose ESS is below `MIN_ESS`.
        seed: Random seed. A row's result depends only on its values and this seed.
    """
    dim = evaluator.joint.latent_dim

    @functools.cache
    def get_noise_pool(sample_count: int) -> NoisePool:
        return make_noise_pool(evaluator.joint.prior, dim, sample_count, seed)

    restart_points = get_noise_pool(len(RESTART_COUNTS) * RESTART_COUNTS[-1]).prior_samples
    values_per_row = dim * max(num_samples, count_probes(dim))
    for rows in _split_into_batches(np.arange(len(evaluator.examples)), values_per_row):
        state = _SamplerState(
            search=start_mode_search(evaluator, rows, seed),
            row_hashes=evaluator.hash_rows(rows),
            restart_points=restart_points,
            may_lack_modes=np.zeros(len(rows), bool),
        )
        _run_restarts(state, np.arange(len(rows)))
        yield from _sample_until_converged(state, num_samples, get_noise_pool)


def _sample_until_converged(
    state: _SamplerState, num_samples: int, get_noise_pool: Callable[[int], NoisePool]
) -> Iterator[WeightedSamples]:
    """Yield each row of `state` once its ESS reaches `MIN_ESS` or its sample count the limit."""
    rows = state.search.rows
    dim = state.search.evaluator.joint.latent_dim
    pending = np.arange(len(rows))
    sample_count = num_samples
    while len(pending):
        pool = get_noise_pool(sample_count)
        is_last_attempt = (
            sample_count >= MAX_SAMPLE_GROWTH * num_samples
            or SAMPLE_GROWTH * sample_count * dim > MAX_VALUES_PER_ROW
        )
        failed = []
        for indices in _split_into_batches(pending, dim * sample_count):
            z, log_weights = _draw_weighted_samples(state, indices, pool, num_samples)
            has_min_ess = _has_min_ess(log_weights)
            done = has_min_ess | is_last_attempt
            if done.any():
                converged = (has_min_ess & ~state.may_lack_modes[indices])[done]
                yield WeightedSamples(rows[indices[done]], z[done], log_weights[done], converged)
            if not done.all():
                _search_from_samples(state, indices[~done], z[~done], log_weights[~done])
            failed.append(indices[~done])
        pending = np.concatenate(failed)
        sample_count *= SAMPLE_GROWTH


def _draw_weighted_samples(
    state: _SamplerState, indices: np.ndarray, pool: NoisePool, num_samples: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return samples, `(k, n, d)`, and their log weights, `(k, n)`, for the rows at `indices`."""
    evaluator = state.search.evaluator
    rows = state.search.rows[indices]
    samples = sample_proposal(
        modes=select_modes(state.search, indices),
        kernels=evaluator.proposal[rows],
        prior=evaluator.joint.prior,
        pool=pool,
        row_hashes=state.row_hashes[indices],
    )
    # Evaluate `num_samples` points per row at a time, so that a retry reuses the compiled shape.
    _, sample_count, dim = samples.z.shape
    log_likelihood = evaluator.compute_log_likelihood(
        np.repeat(rows, sample_count // num_samples), samples.z.reshape(-1, num_samples, dim)
    )
    log_joint = log_likelihood.reshape(-1, sample_count) + samples.log_prior
    log_weights = np.fmax(log_joint - samples.log_scaled_density, -np.inf)  # NaN becomes -inf
    return samples.z, log_weights


def _has_min_ess(log_weights: np.ndarray) -> np.ndarray:
    """Return whether each row of `log_weights`, `(k, n)`, reaches `MIN_ESS`."""
    with np.errstate(invalid="ignore"):
        # Rounding error in large log weights lowers the ESS, and more samples cannot remove it.
        temperature = 1 + FLOAT32_RELATIVE_ERROR * np.abs(log_weights.max(1, keepdims=True))
        return compute_ess(log_weights / temperature) >= MIN_ESS


def _search_from_samples(
    state: _SamplerState, indices: np.ndarray, z: np.ndarray, log_weights: np.ndarray
) -> None:
    """Resume the mode search from the highest-weight samples, which may lie in unknown modes."""
    top_samples = np.argsort(log_weights, axis=1)[:, -RESTART_SAMPLE_COUNT:, None]
    improved = add_modes(state.search, indices, np.take_along_axis(z, top_samples, axis=1))
    _run_restarts(state, improved)


def _run_restarts(state: _SamplerState, indices: np.ndarray) -> None:
    """Search in rounds of more and more start points, until a round finds no new mode for a row.

    Rows that were still gaining modes at the limit are marked in `state.may_lack_modes`.
    """
    search = state.search
    for round_index in range(len(RESTART_COUNTS)):
        previous_counts = search.mode_counts.copy()
        if len(indices):
            indices = add_modes(search, indices, _make_start_points(state, indices, round_index))
    is_growing = search.mode_counts > MAX_FINAL_MODE_GROWTH * previous_counts
    state.may_lack_modes[is_growing | (search.mode_counts >= MAX_MODES)] = True


def _make_start_points(state: _SamplerState, indices: np.ndarray, round_index: int) -> np.ndarray:
    """Return `(k, n, d)` samples from the prior, preceded in round 0 by the kernels' means."""
    evaluator = state.search.evaluator
    prior_mean = evaluator.joint.prior.get_moments()[0]
    pair_count = max(RESTART_COUNTS[round_index], MIN_RESTART_VALUES // len(prior_mean)) // 2
    pool_indices = compute_pool_indices(state.row_hashes[indices], pair_count)
    points = state.restart_points[pool_indices + round_index * RESTART_COUNTS[-1]]
    # The two points of an antithetic pair rarely converge to the same mode.
    parts = [points, 2 * prior_mean - points]
    if round_index == 0:
        parts.insert(0, evaluator.proposal.means[state.search.rows[indices]])
    return np.concatenate(parts, axis=1)


def _split_into_batches(rows: np.ndarray, values_per_row: int) -> list[np.ndarray]:
    """Split `rows` into consecutive batches within the memory limits."""
    batch_size = int(np.clip(MAX_VALUES_PER_BATCH // values_per_row, 1, MAX_ROWS_PER_BATCH))
    return np.split(rows, range(batch_size, len(rows), batch_size))
