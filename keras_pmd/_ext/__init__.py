"""The Cython extension that computes row sums of squares."""

import numpy as np

try:
    from keras_pmd._ext._sum_of_squares import sum_rows
except ImportError as error:
    raise ImportError(
        "keras-pmd's Cython extension, keras_pmd._ext, is not built for this Python. Build it "
        "with `pip install .` (or `pip install -e .`) in the project directory, which requires a "
        "C compiler and Python's headers."
    ) from error


def sum_of_squares(values: np.ndarray) -> np.ndarray:
    """Compute Σ values² over the last axis: float32 or float64 `(..., k)` to float64 `(...)`."""
    values = np.asarray(values)
    if values.dtype not in (np.float32, np.float64) or values.ndim == 0:
        raise ValueError(
            "`values` must be a float32 or float64 array with at least one axis. Received: "
            f"dtype {values.dtype}, shape {values.shape}. Convert it with `astype('float32')`."
        )
    sums = np.zeros(values.shape[:-1])
    if values.size:
        if not (values.flags.c_contiguous and values.flags.aligned):
            values = values.copy()
        sum_rows(values.reshape(sums.size, -1), sums.reshape(-1))
    return sums
