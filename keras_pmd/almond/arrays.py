"""Array types, and linear algebra on stacks of small matrices."""

import numpy as np

type Array = np.ndarray  # float64
type IndexArray = np.ndarray  # integers
type BoolArray = np.ndarray

EMPTY = np.zeros(0)
TINY = 1e-300  # a floor for divisors and for the arguments of logarithms
MIN_CURVATURE = 1e-10  # keeps the variance along a flat direction finite


def matmul(left: Array, right: Array) -> Array:
    """Return `left @ right`. NumPy's version is slow for stacks with an inner size of 1."""
    return left * right if left.shape[-1] == 1 else left @ right


def invert_positive_definite(matrices: Array) -> tuple[Array, Array]:
    """Return the inverses and the log determinants of a stack of matrices."""
    if matrices.shape[-1] == 1:
        return 1 / matrices, np.log(matrices[..., 0, 0])
    return np.linalg.inv(matrices), np.linalg.slogdet(matrices)[1]


def compute_qr_triangle(matrices: Array) -> Array:
    """Return the factor R of each matrix's QR decomposition."""
    return np.asarray(np.linalg.qr(matrices, mode="r"))


def triangularize_groups(columns: Array, width: int) -> tuple[Array, Array]:
    """Rotate each group's rows so that only `width` rows are nonzero in the first `width` columns.

    The rotation preserves sums of squares, and avoids the cancellation that the normal equations
    would cause in precise groups.

    Args:
        columns: `(b, r, c)`.
        width: The number of leading columns.

    Returns:
        The leading rows, `(b, width, c)`, and the remaining rows without the leading columns.
    """
    if columns.shape[1] < width:
        columns = np.pad(columns, [(0, 0), (0, width - columns.shape[1]), (0, 0)])
    triangle = compute_qr_triangle(columns)
    return triangle[:, :width], triangle[:, width:, width:]


def compute_covariance_factor(curvature: Array, ridge: Array | None = None) -> Array:
    """Return F for which F.T @ F is the inverse of `curvature`, made positive definite.

    Negative eigenvalues are replaced by their magnitudes, and `ridge` is added to the diagonal.
    """
    eigenvalues, eigenvectors = np.linalg.eigh(curvature)
    if ridge is not None:
        positive = eigenvectors * np.abs(eigenvalues) @ eigenvectors.T
        eigenvalues, eigenvectors = np.linalg.eigh(positive + np.diag(ridge))
    return (eigenvectors / np.sqrt(np.maximum(np.abs(eigenvalues), MIN_CURVATURE))).T
