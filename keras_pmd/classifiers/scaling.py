"""Scales the features, since the prior is the same for every weight."""

from typing import NamedTuple

import numpy as np
import scipy.sparse

from keras_pmd.classifiers.problem import Matrix
from keras_pmd.classifiers.training_data import LabeledData

# The limit on the prior variance of a score, for small or multiclass data.
_BASE_SCORE_VARIANCE = 2.0
# With two classes, the limit on the score's standard deviation grows by 1 per this many rows.
_ROWS_PER_SCORE_STD = 300
# A variance below this multiple of the squared mean is rounding error in a constant feature.
_CONSTANT_FEATURE_TOL = 1e-24
# Allows for rounding error in the nonzero fraction of a column that has no zeros.
_FULL_COLUMN_TOL = 1e-9

# Features are treated as text if they are numerous, mostly zero, and similar in scale.
_MIN_TEXT_FEATURES = 500
_MAX_TEXT_DENSITY = 0.1
_MAX_TEXT_MEAN_LOG_DEVIATION = 1.0
# Among those, a feature is not a term if its scale is an outlier, or if nearly every row has it.
_MAX_TERM_LOG_DEVIATION = np.log(30)
_MAX_DOCUMENT_FREQUENCY = 0.95
# The norm of a typical row's text features after scaling.
_TEXT_ROW_NORM = 0.8


class FeatureScaling(NamedTuple):
    """The map x → (x − shift) / scale, with both of shape `(d,)`.

    The intercept has a flat prior, so the shift does not change the fitted scores. Sparse data is
    shifted only in columns without zeros, and stays sparse.
    """

    shift: np.ndarray
    scale: np.ndarray

    def transform(self, X: Matrix) -> Matrix:
        """Scale `X`, `(n, d)`: any dense array, or the sparse matrix passed to `fit_scaling`."""
        if isinstance(X, np.ndarray):
            return (X - self.shift) / self.scale
        values = X.data - self.shift.take(X.indices) if self.shift.any() else X.data
        return _replace_values(X, values / self.scale.take(X.indices))


class _FeatureMoments(NamedTuple):
    """Weighted statistics of each feature, all `(d,)`."""

    mean: np.ndarray
    shift: np.ndarray
    nonzero_fraction: np.ndarray
    shifted_mean_square: np.ndarray


def compute_max_score_variance(data: LabeledData) -> float:
    """Return the upper limit on the variance of a score under the default prior.

    With a wider prior, the fit can separate a few rows, or one class of many, by chance.
    """
    if len(data.classes) > 2:
        return _BASE_SCORE_VARIANCE
    class_totals = np.bincount(data.labels, data.weights)
    # The size of a balanced sample that is equally informative.
    effective_num_rows = 4 / (1 / class_totals).sum()
    return max(_BASE_SCORE_VARIANCE, (effective_num_rows / _ROWS_PER_SCORE_STD) ** 2)


def compute_feature_means(X: Matrix, weights: np.ndarray) -> np.ndarray:
    """Return the mean of each column of `X`, `(d,)`, under unnormalized `weights`, `(n,)`."""
    return X.T @ (weights / weights.sum())


def fit_scaling(
    data: LabeledData, *, standardize: bool, max_score_variance: float
) -> FeatureScaling:
    """Choose a shift and a scale for each feature.

    The scale is √(variance / fraction of nonzero values), and 1 for an all-zero feature. That is
    the standard deviation of a dense feature. For a rare indicator it is near 1, whereas dividing
    by the standard deviation would leave its weight almost unregularized.

    Args:
        data: The training rows.
        standardize: If false, every scale is 1.
        max_score_variance: All scales are multiplied by a common factor, so that the variances of
            the scaled features sum to at most this value.
    """
    moments = _compute_moments(data.X, data.weights)
    scale = np.ones(len(moments.mean))
    if not standardize:
        return FeatureScaling(moments.shift, scale)

    columns = np.flatnonzero(moments.nonzero_fraction > 0)
    mean = moments.mean[columns]
    nonzero_fraction = moments.nonzero_fraction[columns]
    variance = moments.shifted_mean_square[columns] - (mean - moments.shift[columns]) ** 2
    is_varying = variance > _CONSTANT_FEATURE_TOL * mean**2
    column_scale = np.where(
        is_varying, np.sqrt(np.abs(variance) / nonzero_fraction), 1 + np.abs(mean)
    )
    is_text = _detect_text_features(column_scale, nonzero_fraction)
    if is_text.any():
        row_norm = _compute_typical_row_norm(data.X, data.weights, columns[is_text])
        column_scale[is_text] = row_norm / _TEXT_ROW_NORM
    score_variance = variance @ column_scale**-2
    scale[columns] = column_scale * np.sqrt(max(1, score_variance / max_score_variance))
    return FeatureScaling(moments.shift, scale)


def _compute_moments(X: Matrix, weights: np.ndarray) -> _FeatureMoments:
    mean = compute_feature_means(X, weights)
    weights = weights / weights.sum()
    if isinstance(X, np.ndarray):
        return _FeatureMoments(mean, mean, weights @ (X != 0), weights @ (X - mean) ** 2)

    def average_by_column(stored_values: np.ndarray) -> np.ndarray:
        return weights @ _replace_values(X, stored_values)

    # For 0/1 features, the nonzero fraction and the mean square both equal the mean.
    is_binary = (X.data == 1).all()
    nonzero_fraction = mean if is_binary else average_by_column(np.ones(X.nnz))
    if nonzero_fraction.max() > 1 - _FULL_COLUMN_TOL:
        is_full_column = np.bincount(X.indices, minlength=len(mean)) == len(weights)
        shift = np.where(is_full_column, mean, 0.0)
        mean_square = average_by_column((X.data - shift.take(X.indices)) ** 2)
    else:
        shift = np.zeros(len(mean))
        mean_square = mean if is_binary else average_by_column(X.data**2)
    return _FeatureMoments(mean, shift, nonzero_fraction, mean_square)


def _detect_text_features(scale: np.ndarray, nonzero_fraction: np.ndarray) -> np.ndarray:
    """Return a mask, `(d,)`, of the features that resemble the terms of a text corpus.

    Their relative magnitudes carry information, such as tf-idf weights, so they share one scale.
    """
    if len(scale) >= _MIN_TEXT_FEATURES and nonzero_fraction.mean() <= _MAX_TEXT_DENSITY:
        log_scale = np.log(scale)
        log_deviation = np.abs(log_scale - log_scale.mean())
        if log_deviation.mean() < _MAX_TEXT_MEAN_LOG_DEVIATION:
            has_typical_scale = log_deviation < _MAX_TERM_LOG_DEVIATION
            return has_typical_scale & (nonzero_fraction < _MAX_DOCUMENT_FREQUENCY)
    return np.zeros(len(scale), bool)


def _compute_typical_row_norm(X: Matrix, weights: np.ndarray, columns: np.ndarray) -> float:
    """Return the weighted geometric mean of the nonzero row norms of `X[:, columns]`."""
    column_mask = np.zeros(X.shape[1])
    column_mask[columns] = 1
    squared_X = X**2 if isinstance(X, np.ndarray) else _replace_values(X, X.data**2)
    squared_norms = squared_X @ column_mask
    is_nonzero = squared_norms > 0
    mean_log = np.average(np.log(squared_norms[is_nonzero]), weights=weights[is_nonzero])
    return float(np.exp(mean_log / 2))


def _replace_values(X: scipy.sparse.csr_array, values: np.ndarray) -> scipy.sparse.csr_array:
    """Return a matrix that shares the index arrays of `X`; SciPy's arithmetic would copy them."""
    return scipy.sparse.csr_array((values, X.indices, X.indptr), X.shape)
