"""Computes out-of-fold scores for calibration.

In-sample scores are overconfident, since the solver moves the training rows toward the margin.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from keras_pmd.classifiers.problem import LinearSolution, Matrix, SolvedProblem
from keras_pmd.classifiers.solvers.newton import solve_primal

_NUM_FOLDS = 5
# The remaining folds are skipped once this many held-out rows per problem violate a margin.
_TARGET_VIOLATION_COUNT = 150
# With this many support vectors per feature, a single row has little influence on its own score.
_SUPPORT_VECTORS_PER_FEATURE = 4
# A row with this many duplicates will also occur in new data, so its copies may span folds.
_MIN_FREQUENT_ROW_COUNT = 20
# Calibration needs only approximate scores.
_REFIT_MAX_ITER = 50
_REFIT_TOL = 1e-2
# Rows are duplicates if their margins, or their random projections, agree to so many decimals.
_MARGIN_DECIMALS = 9
_PROJECTION_DECIMALS = 11
# Counts are integers up to rounding error, so they are compared with this tolerance.
_COUNT_TOL = 0.5
_MAX_EXACT_FLOAT_INTEGER = 2**53


class CalibrationData(NamedTuple):
    """Scored rows for fitting a calibration.

    Attributes:
        scores: `(n, problems)`.
        labels: Class indices, `(n,)`.
        weights: Sample weights, `(n,)`, scaled to sum to the number of observations.
    """

    scores: np.ndarray
    labels: np.ndarray
    weights: np.ndarray


def collect_in_sample_scores(
    solved_problems: Sequence[SolvedProblem], labels: np.ndarray
) -> CalibrationData:
    """Return the training rows' scores under the solutions fitted to all rows."""
    scores = np.column_stack([solved.scores for solved in solved_problems])
    weights = solved_problems[0].problem.weights
    num_observations = _infer_row_counts(weights, labels).sum()
    return CalibrationData(scores, labels, weights * (num_observations / weights.sum()))


def cross_validate_scores(
    solved_problems: Sequence[SolvedProblem], labels: np.ndarray, X: Matrix
) -> CalibrationData:
    """Return out-of-fold scores, or in-sample scores for the problems that cannot overfit.

    Args:
        solved_problems: The problems, solved on all n rows.
        labels: Class indices, `(n,)`.
        X: Features, `(n, d)`, which determine the folds.
    """
    in_sample = collect_in_sample_scores(solved_problems, labels)
    first_problem = solved_problems[0].problem
    min_margin = 1 - 1 / first_problem.c
    signs = np.column_stack([solved.problem.y for solved in solved_problems])
    row_counts = _infer_row_counts(first_problem.weights, labels)
    min_support_count = _SUPPORT_VECTORS_PER_FEATURE * first_problem.X.shape[1]
    refit_indices = [
        index
        for index, margins in enumerate((signs * in_sample.scores).T)
        if _has_few_support_vectors(margins, min_margin, row_counts, min_support_count)
    ]
    if not refit_indices:
        return in_sample

    group_indices, group_counts = _group_duplicates(_hash_rows(X, labels), row_counts)
    group_totals = np.bincount(group_indices, row_counts)
    observation_counts = row_counts * (group_counts / group_totals)[group_indices]
    weights = in_sample.weights * (observation_counts.sum() / row_counts.sum())
    # The only observation of a class cannot be held out, so it keeps its in-sample score.
    is_singleton = np.bincount(labels, observation_counts)[labels] < 1 + _COUNT_TOL
    parts = [
        CalibrationData(in_sample.scores[is_singleton], labels[is_singleton], weights[is_singleton])
    ]

    violation_count = 0.0
    for group_fractions in _iterate_fold_fractions(group_counts):
        test_fractions = np.where(is_singleton, 0.0, group_fractions[group_indices])
        test_rows = np.flatnonzero(test_fractions)
        if not len(test_rows):
            continue
        scores = in_sample.scores[test_rows]
        for index in refit_indices:
            solved = solved_problems[index]
            solution = _refit_problem(solved, 1 - test_fractions)
            scores[:, index] = solved.problem.select_rows(test_rows).compute_scores(solution)
        test_weights = (weights * test_fractions)[test_rows]
        parts.append(CalibrationData(scores, labels[test_rows], test_weights))

        is_violation = (signs[test_rows] * scores < min_margin).any(axis=1)
        violation_count += (observation_counts * test_fractions)[test_rows] @ is_violation
        if violation_count > _TARGET_VIOLATION_COUNT * len(solved_problems) - _COUNT_TOL:
            break
    return CalibrationData(
        scores=np.concatenate([part.scores for part in parts]),
        labels=np.concatenate([part.labels for part in parts]),
        weights=np.concatenate([part.weights for part in parts]),
    )


def _has_few_support_vectors(
    margins: np.ndarray, min_margin: float, row_counts: np.ndarray, min_count: int
) -> bool:
    """Return whether fewer than `min_count` observations have a margin below `min_margin`."""
    # Any further rows cannot change the result, so they are not sorted.
    support = np.flatnonzero(margins < min_margin)[: _MIN_FREQUENT_ROW_COUNT * min_count]
    keys = margins[support].round(_MARGIN_DECIMALS)
    _, group_counts = _group_duplicates(keys, row_counts[support])
    return group_counts.sum() < min_count


def _hash_rows(X: Matrix, labels: np.ndarray) -> np.ndarray:
    """Return keys, `(n,)`, that are equal for duplicate rows and that sort by class first."""
    projection = X @ np.random.default_rng(0).random(X.shape[1])
    normalized = (projection - projection.min()) / (np.ptp(projection) or 1)
    return np.round(normalized, _PROJECTION_DECIMALS) + 2 * labels


def _group_duplicates(keys: np.ndarray, row_counts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return each row's group index, `(n,)`, and each group's observation count, `(groups,)`.

    An infrequent group counts as one observation, so that its copies do not leak across folds.
    Groups are sorted by key, so the result does not depend on the order of the rows.
    """
    _, group_indices = np.unique(keys, return_inverse=True)
    group_totals = np.bincount(group_indices, row_counts)
    return group_indices, np.where(group_totals < _MIN_FREQUENT_ROW_COUNT, 1, group_totals)


def _iterate_fold_fractions(group_counts: np.ndarray) -> Iterator[np.ndarray]:
    """Assign observations to folds round-robin, and yield each fold's fraction of each group."""
    ends = np.cumsum(group_counts)
    starts = ends - group_counts
    for fold in range(_NUM_FOLDS):
        yield ((ends + fold) // _NUM_FOLDS - (starts + fold) // _NUM_FOLDS) / group_counts


def _refit_problem(solved: SolvedProblem, train_fractions: np.ndarray) -> LinearSolution:
    """Solve again from a warm start, with the weights multiplied by `train_fractions`, `(n,)`."""
    train_rows = np.flatnonzero(train_fractions)
    multipliers = (solved.multipliers * train_fractions)[train_rows]
    warm_start = solved.solution._replace(multipliers=multipliers)
    problem = solved.problem._replace(weights=solved.problem.weights * train_fractions)
    return solve_primal(problem.select_rows(train_rows), _REFIT_MAX_ITER, _REFIT_TOL, warm_start)


def _infer_row_counts(weights: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Return the number of copies that each row represents, `(n,)`.

    Integer weights are frequencies, after division by the greatest common divisor within each
    class, which is taken for a class weight. With any other weights, each row counts once.
    """
    if (weights == 1).all() or (weights % 1).any() or weights.sum() > _MAX_EXACT_FLOAT_INTEGER:
        return np.ones(len(weights))
    class_divisors = np.zeros(labels.max() + 1, np.int64)
    np.gcd.at(class_divisors, labels, weights.astype(np.int64))
    return weights / class_divisors[labels]
