"""Conversion between arrays and the DataFrames of pandas, polars and pyarrow, through narwhals.

narwhals is slow to import and pandas is optional, so each is imported only after a caller has
passed a DataFrame.
"""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import TYPE_CHECKING

import numpy as np

from keras_pmd._arrays import Data

if TYPE_CHECKING:
    import narwhals


def as_frame(value: Data) -> narwhals.DataFrame | narwhals.Series | None:
    """Wrap an eager DataFrame or Series in narwhals, and return `None` for any other value."""
    if not hasattr(value, "to_numpy") and not hasattr(value, "column_names"):
        return None
    import narwhals as nw

    frame = nw.from_native(value, eager_only=True, allow_series=True, pass_through=True)
    return frame if isinstance(frame, nw.DataFrame | nw.Series) else None


def collect_frame(value: Data) -> narwhals.DataFrame | None:
    """Wrap a DataFrame in narwhals, evaluating a lazy one. Return `None` for any other value."""
    import narwhals as nw

    frame = nw.from_native(value, pass_through=True)
    if isinstance(frame, nw.LazyFrame):
        return frame.collect()
    return frame if isinstance(frame, nw.DataFrame) else None


def is_pandas_frame(value: Data) -> bool:
    """Return whether `value` is a DataFrame with the pandas interface, and so has a row index."""
    return hasattr(value, "iloc") and value.ndim == 2


def get_column_names(value: Data) -> list[str]:
    """Return the column names of a DataFrame as strings, or an empty list for any other value."""
    return [str(name) for name in getattr(as_frame(value), "columns", ())]


def frame_to_array(name: str, frame: narwhals.DataFrame | narwhals.Series) -> np.ndarray:
    """Convert a numeric DataFrame or Series to an array, with NaN for each missing value.

    Args:
        name: The name of the user's argument, for the error message.
        frame: A result of `as_frame`.

    Returns:
        An array of shape `(rows, columns)`, or `(rows,)` for a Series.
    """
    import narwhals as nw

    table = frame.to_frame() if isinstance(frame, nw.Series) else frame
    for column_name, dtype in table.schema.items():
        if not (dtype.is_numeric() or dtype in (nw.Boolean, nw.Unknown)):
            raise ValueError(
                f"`{name}` must hold numbers. Received: column {column_name!r} of type {dtype}. "
                "Drop that column, or convert it with `pandas.to_numeric` or `pandas.get_dummies`."
            )
    values = table.to_numpy()
    if values.dtype == object:
        # Mixed dtypes and nullable dtypes have no common NumPy dtype.
        values = table.select(nw.all().cast(nw.Float64)).to_numpy()
    return values[:, 0] if isinstance(frame, nw.Series) else values


def fill_frame(original: Data, values: np.ndarray) -> Data:
    """Return a copy of a numeric DataFrame or Series without missing values.

    Args:
        original: The user's DataFrame or Series. Its complete columns are copied unchanged.
        values: The imputed data, `(rows, columns)`. It replaces each column that has a missing
            value, in that column's dtype if it is a float and in float64 otherwise.
    """
    import narwhals as nw

    frame = nw.from_native(original, eager_only=True, allow_series=True)
    table = frame.to_frame() if isinstance(frame, nw.Series) else frame
    has_missing = np.isnan(frame_to_array("x", table).astype("float64")).any(axis=0)
    values = values.reshape(len(table), len(has_missing))
    filled_columns = []
    for index, (column_name, dtype) in enumerate(table.schema.items()):
        if has_missing[index]:
            column = nw.new_series(column_name, values[:, index], backend=table.implementation)
            filled_columns.append(column.cast(dtype if dtype.is_float() else nw.Float64))
    table = table.with_columns(filled_columns)
    if isinstance(frame, nw.Series):
        return table.get_column(table.columns[0]).to_native()
    return table.to_native()


def make_frame_like(template: Data, values: np.ndarray) -> Data:
    """Wrap `(rows, columns)` values in a DataFrame with the library and labels of `template`."""
    import narwhals as nw

    library = nw.get_native_namespace(template)
    if is_pandas_frame(template):
        return library.DataFrame(values, template.index, template.columns)
    return nw.from_numpy(values, get_column_names(template), backend=library).to_native()


def make_pandas_index(labels: Data, name: Hashable = None) -> Data:
    """Return a `pandas.Index` of `labels`."""
    import pandas  # type: ignore[import-untyped]

    return pandas.Index(labels, name=name)


def make_pandas_series(values: np.ndarray, index: Data) -> Data:
    """Return a `pandas.Series` of `(rows,)` values."""
    import pandas

    return pandas.Series(values, index)


def make_pandas_frame(values: np.ndarray, index: Data, column_names: Sequence[str]) -> Data:
    """Return a `pandas.DataFrame` of `(rows, columns)` values."""
    import pandas

    return pandas.DataFrame(values, index, column_names)
