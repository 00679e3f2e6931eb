"""Validates the labels and sample weights of `fit`, and builds the one-vs-rest problems."""

import numbers
from typing import Literal, NamedTuple

import numpy as np
import scipy.sparse
from numpy.typing import ArrayLike
from sklearn.utils import check_array
from sklearn.utils.class_weight import compute_class_weight
from sklearn.utils.multiclass import check_classification_targets

from keras_pmd.classifiers.problem import MarginProblem, Matrix

type Features = ArrayLike | scipy.sparse.sparray | scipy.sparse.spmatrix
type ClassWeight = dict[int, float] | dict[str, float] | Literal["balanced"] | None


class LabeledData(NamedTuple):
    """The n training rows that have a positive weight.

    Attributes:
        X: Unscaled features, `(n, d)`. A sparse matrix is canonical and stores no zeros.
        labels: Index of each row's class in `classes`, `(n,)`.
        weights: Sample weights multiplied by class weights, `(n,)`.
        classes: Sorted labels, including any whose total weight is zero.
        row_mask: Boolean mask of these rows among the rows passed to `fit`.
    """

    X: Matrix
    labels: np.ndarray
    weights: np.ndarray
    classes: np.ndarray
    row_mask: np.ndarray


def check_margin_rate(c: object) -> None:
    """Raise unless `c`, the rate of the margins' prior, is finite and greater than 1."""
    if not (isinstance(c, numbers.Real) and 1 < float(c) < np.inf):
        raise ValueError(
            "`c` must be a finite number greater than 1. The margins' prior has mean 1 − 1/c, so "
            "with c ≤ 1 the prior satisfies every constraint and nothing is learned. Received: "
            f"c={c!r}."
        )


def prepare_labeled_data(
    X: Matrix, y: np.ndarray, sample_weight: ArrayLike | None, class_weight: ClassWeight
) -> LabeledData:
    """Encode the labels `y`, `(n,)`, combine the weights, and drop the rows of zero weight."""
    check_classification_targets(y)
    classes = np.unique(y)
    labels = np.searchsorted(classes, y)
    weights = _validate_sample_weight(sample_weight, len(y))
    if class_weight is not None:
        # With "balanced", a class of zero total weight gets an infinite class weight.
        with np.errstate(divide="ignore"):
            class_weights = compute_class_weight(
                class_weight, classes=classes, y=y, sample_weight=weights
            )
        weights = weights * np.where(np.isfinite(class_weights), class_weights, 0)[labels]

    row_mask = weights > 0
    if not row_mask.all():
        X = X[row_mask]
        labels = labels[row_mask]
        weights = weights[row_mask]
    if not np.ptp(labels):
        raise ValueError(
            "`y` must contain at least 2 classes with positive weight. Received: 1 class, "
            f"{classes[labels[0]]!r}."
        )
    if scipy.sparse.issparse(X):
        X = _to_canonical_csr(X)
    return LabeledData(X, labels, weights, classes, row_mask)


def make_problems(scaled_X: Matrix, data: LabeledData, c: float) -> list[MarginProblem]:
    """Return one problem for two classes, and otherwise a one-vs-rest problem for each class."""
    num_classes = len(data.classes)
    positive_labels = [1] if num_classes == 2 else range(num_classes)
    return [
        MarginProblem(scaled_X, 2.0 * (data.labels == label) - 1, data.weights, c)
        for label in positive_labels
    ]


def _validate_sample_weight(sample_weight: ArrayLike | None, num_rows: int) -> np.ndarray:
    if sample_weight is None:
        return np.ones(num_rows)
    weights = check_array(sample_weight, ensure_2d=False, dtype=float, input_name="sample_weight")
    if weights.shape != (num_rows,) or weights.min() < 0 or not weights.any():
        raise ValueError(
            f"`sample_weight` must have shape {(num_rows,)}, and its weights must be nonnegative "
            f"and not all zero. Received: shape {weights.shape} with minimum {weights.min()}."
        )
    return weights


def _to_canonical_csr(X: Matrix) -> scipy.sparse.csr_array:
    """Return `X` with sorted indices, no duplicates and no stored zeros, without mutating it."""
    matrix = scipy.sparse.csr_array(X)
    if not (matrix.has_canonical_format and matrix.data.all()):
        matrix = matrix.copy()
        matrix.sum_duplicates()
        matrix.eliminate_zeros()
    return matrix
