"""Posteriors in one or two dimensions, by quadrature on an adaptive grid that rows share.

The grid consists of tiles with 4 points per axis, equally spaced in u, where
z = loc + 1.5 · scale · sinh(u). Each round subdivides the tiles that may hold a row's mass, until
the row's integral converges. Rows share the decoded points, but each row sums only the tiles that
it selected, so its result is independent of the other rows.
"""

import itertools
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from keras_pmd._arrays import numpy_ops
from keras_pmd.inference.weighted_samples import FLOAT32_RELATIVE_ERROR, WeightedSamples

MAX_DIM = 2
POINTS_PER_AXIS = 4  # in one tile
INITIAL_TILES_PER_AXIS = {1: 64, 2: 20}  # by dimension
SINH_SCALE = 1.5
MAX_U = 4.0  # the grid spans ±41 prior standard deviations
DOMAIN_GROWTH = 100.0  # factor on `scale`, for a posterior that reaches the boundary
MAX_SCALE = 1e17  # beyond this, z² overflows in float32
MAX_DEPTH = 24  # at this depth the spacing is below the resolution of float32
MAX_GRID_VALUES = 2**22  # points × rows in one round; larger groups of rows are split

# Thresholds in nats. Those relative to the log evidence grow with its rounding error.
LOG_EVIDENCE_TOLERANCE = 0.05  # change between rounds; the remaining error is far smaller
MAX_TILE_BOUND = 2  # a tile bound this far above the log evidence prevents convergence
MIN_TILE_BOUND = -8  # a tile with a bound below this, relative to the log evidence, is final
BOUNDARY_GAP = 12  # a boundary point within this of the log evidence triggers a wider domain
NEGLIGIBLE_GAP = 20  # points further below every row's largest weight are dropped

# Maps row indices, `(b,)`, and shared points, `(n, d)`, to log p(x, z), `(n, b)`.
type PairwiseLogDensityFn = Callable[[np.ndarray, np.ndarray], np.ndarray]


class _GridState(NamedTuple):
    """The input of one round of refinement, for b rows."""

    rows: np.ndarray  # (b,)
    depth: int  # the number of subdivisions so far
    tiles: np.ndarray  # (t, d), integer coordinates of the tiles to evaluate at this depth
    is_selected: np.ndarray  # (t, b), whether the row sums the tile
    final_points: np.ndarray  # (n, d), from tiles of earlier rounds that were not subdivided
    final_log_weights: np.ndarray  # (n, b)
    previous_log_evidence: np.ndarray  # (b,)


class _GridEstimate(NamedTuple):
    """The result of one round. The n points are those with a non-negligible weight in any row."""

    tile_log_weights: np.ndarray  # (t, points per tile, b), for this round's tiles
    is_retained: np.ndarray  # mask of the n points among the final points and this round's points
    points: np.ndarray  # (n, d)
    log_weights: np.ndarray  # (n, b)
    max_log_weight: np.ndarray  # (b,)
    log_evidence: np.ndarray  # (b,)

    @property
    def rounding_error(self) -> np.ndarray:
        return FLOAT32_RELATIVE_ERROR * np.abs(self.log_evidence)


def integrate_posteriors(
    log_joint_fn: PairwiseLogDensityFn, rows: np.ndarray, loc: np.ndarray, scale: np.ndarray
) -> Iterator[WeightedSamples]:
    """Integrate p(x, z) over z for each of `rows`, and yield the rows as they converge.

    Args:
        log_joint_fn: Maps row indices, `(b,)`, and points, `(n, d)`, to log p(x, z), `(n, b)`.
        rows: Row indices. Rows with nearby posteriors share the most evaluations.
        loc: The prior's mean, `(d,)`.
        scale: The prior's standard deviation, `(d,)`.
    """
    dim = len(loc)
    can_widen = scale.max() < MAX_SCALE
    truncated_rows: list[int] = []
    stack = [_initialize_grid(rows, dim)]
    while stack:
        grid = stack.pop()
        estimate = _evaluate_grid(log_joint_fn, grid, loc, scale)
        converged, needs_split = _assess_convergence(grid, estimate)
        is_too_large = needs_split.sum(0) * _count_child_points(dim) > MAX_GRID_VALUES
        done = converged | (grid.depth == MAX_DEPTH) | is_too_large

        is_truncated = _has_boundary_mass(estimate, loc, scale)
        needs_wider_domain = done & is_truncated & can_widen
        truncated_rows.extend(grid.rows[needs_wider_domain])
        ready = done & ~needs_wider_domain
        if ready.any():
            yield WeightedSamples(
                rows=grid.rows[ready],
                points=estimate.points[None],
                log_weights=estimate.log_weights[:, ready].T,
                converged=(converged & ~is_truncated)[ready],
            )
        if not done.all():
            stack.extend(_refine_grid(grid, estimate, needs_split, np.flatnonzero(~done)))
    if truncated_rows:
        wider_scale = DOMAIN_GROWTH * scale
        yield from integrate_posteriors(log_joint_fn, np.array(truncated_rows), loc, wider_scale)


def _initialize_grid(rows: np.ndarray, dim: int) -> _GridState:
    tiles = _make_lattice(INITIAL_TILES_PER_AXIS[dim], dim)
    return _GridState(
        rows=rows,
        depth=0,
        tiles=tiles,
        is_selected=np.ones((len(tiles), len(rows)), bool),
        final_points=np.empty((0, dim)),
        final_log_weights=np.empty((0, len(rows)), "float32"),
        previous_log_evidence=np.full(len(rows), np.inf),
    )


def _evaluate_grid(
    log_joint_fn: PairwiseLogDensityFn, grid: _GridState, loc: np.ndarray, scale: np.ndarray
) -> _GridEstimate:
    """Apply the midpoint rule to the tiles of `grid`, and add its final points."""
    tile_count, dim = grid.tiles.shape
    spacing = 2 * MAX_U / (INITIAL_TILES_PER_AXIS[dim] * POINTS_PER_AXIS * 2**grid.depth)
    cells = grid.tiles[:, None] * POINTS_PER_AXIS + _make_lattice(POINTS_PER_AXIS, dim)
    u = (cells + 0.5) * spacing - MAX_U
    tile_points = (loc + SINH_SCALE * scale * np.sinh(u)).reshape(-1, dim)
    log_cell_volumes = np.log(SINH_SCALE * scale * np.cosh(u) * spacing).sum(-1, keepdims=True)

    log_joint = np.ascontiguousarray(log_joint_fn(grid.rows, tile_points))
    tile_log_weights = log_joint.reshape(tile_count, POINTS_PER_AXIS**dim, -1)
    tile_log_weights += log_cell_volumes.astype(log_joint.dtype)
    tile_log_weights += _to_log_mask(grid.is_selected, log_joint.dtype)

    log_weights = _concatenate_log_weights(grid, tile_log_weights)
    max_log_weight = log_weights.max(0)
    is_retained = _has_significant_weight(log_weights, max_log_weight)
    log_weights = log_weights[is_retained]
    return _GridEstimate(
        tile_log_weights=tile_log_weights,
        is_retained=is_retained,
        points=np.concatenate([grid.final_points, tile_points])[is_retained],
        log_weights=log_weights,
        max_log_weight=max_log_weight,
        log_evidence=numpy_ops.logsumexp(log_weights, axis=0),
    )


@np.errstate(invalid="ignore")
def _assess_convergence(grid: _GridState, estimate: _GridEstimate) -> tuple[np.ndarray, np.ndarray]:
    """Return which rows have converged, `(b,)`, and which tiles each must subdivide, `(t, b)`."""
    dim = grid.tiles.shape[1]
    rounding = estimate.rounding_error
    tile_bounds = _compute_tile_bounds(estimate.tile_log_weights) - estimate.log_evidence
    needs_split = tile_bounds > MIN_TILE_BOUND - rounding

    change = np.abs(estimate.log_evidence - grid.previous_log_evidence)
    is_stable = change < LOG_EVIDENCE_TOLERANCE + rounding
    # The grid resolves a posterior when no point holds more than e^-d of its mass.
    is_resolved = estimate.max_log_weight < estimate.log_evidence - dim + rounding
    is_bounded = tile_bounds.max(0) < MAX_TILE_BOUND + rounding
    converged = (is_stable & is_resolved & is_bounded) | ~needs_split.any(0)
    return converged, needs_split


def _compute_tile_bounds(tile_log_weights: np.ndarray) -> np.ndarray:
    """Estimate the largest log weight between the points of each tile: `(t, p, b)` to `(t, b)`.

    The maximum of a quadratic exceeds its best point by at most a quarter of its range in the tile.
    """
    highest = tile_log_weights.max(1)
    lowest = tile_log_weights.min(1)
    return highest + 0.25 * np.where(np.isfinite(lowest), highest - lowest, 0)


def _has_boundary_mass(estimate: _GridEstimate, loc: np.ndarray, scale: np.ndarray) -> np.ndarray:
    """Return whether each row has a significant weight in the outermost initial tiles, `(b,)`."""
    interior_u = MAX_U * (1 - 2 / INITIAL_TILES_PER_AXIS[len(loc)])
    is_boundary = (np.abs(estimate.points - loc) > SINH_SCALE * scale * np.sinh(interior_u)).any(1)
    max_boundary_log_weight = estimate.log_weights[is_boundary].max(0, initial=-np.inf)
    return max_boundary_log_weight > estimate.log_evidence - BOUNDARY_GAP - estimate.rounding_error


def _refine_grid(
    grid: _GridState, estimate: _GridEstimate, needs_split: np.ndarray, pending: np.ndarray
) -> Iterator[_GridState]:
    """Yield the next round's grids for the `pending` indices into `grid.rows`."""
    dim = grid.tiles.shape[1]
    # The children of a subdivided tile replace its points.
    log_mask = _to_log_mask(~needs_split, estimate.tile_log_weights.dtype)
    log_weights = _concatenate_log_weights(grid, estimate.tile_log_weights + log_mask)
    log_weights = log_weights[estimate.is_retained]
    for group in _partition_rows(pending, needs_split, _count_child_points(dim)):
        is_parent = needs_split[:, group].any(1)
        children = 2 * grid.tiles[is_parent, None] + _make_lattice(2, dim)
        group_log_weights = log_weights[:, group]
        is_final = _has_significant_weight(group_log_weights, estimate.max_log_weight[group])
        yield _GridState(
            rows=grid.rows[group],
            depth=grid.depth + 1,
            tiles=children.reshape(-1, dim),
            is_selected=np.repeat(needs_split[is_parent][:, group], 2**dim, axis=0),
            final_points=estimate.points[is_final],
            final_log_weights=group_log_weights[is_final],
            previous_log_evidence=estimate.log_evidence[group],
        )


def _partition_rows(
    indices: np.ndarray, needs_split: np.ndarray, points_per_tile: int
) -> Iterator[np.ndarray]:
    """Bisect `indices` until each group's next round fits in `MAX_GRID_VALUES`."""
    point_count = needs_split[:, indices].any(1).sum() * points_per_tile
    if len(indices) > 1 and point_count * len(indices) > MAX_GRID_VALUES:
        for half in np.array_split(indices, 2):
            yield from _partition_rows(half, needs_split, points_per_tile)
    else:
        yield indices


def _concatenate_log_weights(grid: _GridState, tile_log_weights: np.ndarray) -> np.ndarray:
    """Return the log weights of the final points, then those of this round's points, `(n, b)`."""
    return np.concatenate([grid.final_log_weights, tile_log_weights.reshape(-1, len(grid.rows))])


def _has_significant_weight(log_weights: np.ndarray, max_log_weight: np.ndarray) -> np.ndarray:
    """Return whether each point matters to any row: `(n, b)` and `(b,)` to `(n,)`."""
    return (log_weights >= max_log_weight - NEGLIGIBLE_GAP).any(1)


def _to_log_mask(tile_mask: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """Convert a boolean mask, `(t, b)`, to 0 where it is true and -inf elsewhere, `(t, 1, b)`."""
    return np.where(tile_mask, 0, -np.inf).astype(dtype)[:, None]


def _count_child_points(dim: int) -> int:
    """Return the number of points in the 2^d children of one tile."""
    return (2 * POINTS_PER_AXIS) ** dim


def _make_lattice(size: int, dim: int) -> np.ndarray:
    """Return all integer vectors with coordinates in `range(size)`, `(size**dim, dim)`."""
    return np.array(list(itertools.product(range(size), repeat=dim)))
