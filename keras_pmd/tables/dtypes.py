"""Converts values back to the library and dtype of a user's column, and serializes that dtype."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from types import ModuleType
from typing import Self

import narwhals as nw
import numpy as np

from keras_pmd._arrays import Config, Data
from keras_pmd.tables.values import ColumnValues

_NARWHALS_DTYPE_ARGUMENTS = ("time_unit", "time_zone", "categories", "precision", "scale")


@dataclass(frozen=True)
class ColumnType:
    """The library and dtype of a column.

    Attributes:
        library: `"numpy"`, `"pandas"`, or another backend of narwhals, such as `"polars"`.
        dtype: A NumPy or pandas dtype for those two libraries, and a narwhals dtype otherwise.
    """

    library: str
    dtype: Data

    def make_series(self, name: Hashable, column: ColumnValues) -> Data:
        """Convert `column` to a pandas Series, or to a narwhals Series for another library."""
        if self.library == "pandas":
            return _make_pandas_series(column, self.dtype)
        values = _round_for_dtype(column, self.dtype)
        nullable_values = np.ma.array(values.astype(object), mask=column.is_missing).tolist()
        backend = nw.Implementation.from_string(self.library).to_native_namespace()
        series = nw.new_series(str(name), nullable_values, backend=backend)
        if getattr(self.dtype, "time_zone", None):
            series = series.cast(nw.Datetime("us")).dt.replace_time_zone("UTC")
        return series.cast(self.dtype)

    def to_config(self) -> Config:
        """Describe the dtype by a string or a dict.

        A dtype without such a description, like a nested one, is stored as the library's object.
        """
        if self.library == "numpy":
            dtype = self.dtype.str
        elif self.library == "pandas":
            dtype = _serialize_pandas_dtype(self.dtype)
        else:
            dtype = _serialize_narwhals_dtype(self.dtype)
        return {"library": self.library, "dtype": dtype}

    @classmethod
    def from_config(cls, config: Config) -> Self:
        library = config["library"]
        if library == "numpy":
            return cls(library, np.dtype(config["dtype"]))
        if library == "pandas":
            return cls(library, _deserialize_pandas_dtype(config["dtype"]))
        return cls(library, _deserialize_narwhals_dtype(config["dtype"]))


def make_table(
    names: Sequence[Hashable], column_types: Sequence[ColumnType], columns: Sequence[ColumnValues]
) -> Data:
    """Assemble a DataFrame, or a 2-D array, in the library that `column_types` share."""
    library = column_types[0].library
    if library == "numpy":
        dtype = column_types[0].dtype
        return np.stack([column.to_numpy().astype(dtype) for column in columns], axis=1)
    series = [
        column_type.make_series(name, column)
        for name, column_type, column in zip(names, column_types, columns, strict=True)
    ]
    if library == "pandas":
        return _import_pandas().DataFrame(dict(zip(names, series, strict=True)))
    return nw.from_dict({column.name: column for column in series}).to_native()


def _import_pandas() -> ModuleType:
    return nw.Implementation.PANDAS.to_native_namespace()


def _round_for_dtype(column: ColumnValues, dtype: nw.dtypes.DType) -> np.ndarray:
    """Return the values, rounded if `dtype` is an integer type, since a cast would truncate."""
    values = column.to_numpy()
    return values.round() if dtype.is_integer() and column.kind == "number" else values


def _make_pandas_series(column: ColumnValues, dtype: Data) -> Data:
    """Convert `column` to `dtype`. A categorical dtype is extended by any new categories."""
    pandas = _import_pandas()
    empty_series = pandas.Series([], dtype=dtype)
    narwhals_dtype = nw.from_native(empty_series, series_only=True).dtype
    values = _round_for_dtype(column, narwhals_dtype)
    if narwhals_dtype in (nw.Categorical, nw.Enum):
        new_categories = pandas.Index(values[~column.is_missing]).difference(dtype.categories)
        if len(new_categories):
            dtype = empty_series.cat.add_categories(new_categories).dtype
    series = pandas.Series(values.astype(object) if dtype == "O" else values)
    if getattr(narwhals_dtype, "time_zone", None):
        series = series.dt.tz_localize("UTC")
    return series.astype(dtype)


def _serialize_pandas_dtype(dtype: Data) -> object:
    pandas = _import_pandas()
    if isinstance(dtype, pandas.CategoricalDtype):
        return {
            "categories": dtype.categories.tolist(),
            "categories_dtype": _serialize_pandas_dtype(dtype.categories.dtype),
            "ordered": bool(dtype.ordered),
        }
    try:
        is_name_exact = pandas.api.types.pandas_dtype(str(dtype)) == dtype
    except TypeError, ValueError, NotImplementedError:
        is_name_exact = False
    return str(dtype) if is_name_exact else dtype


def _deserialize_pandas_dtype(description: Data) -> Data:
    pandas = _import_pandas()
    if not isinstance(description, dict):
        return pandas.api.types.pandas_dtype(description)
    categories_dtype = _deserialize_pandas_dtype(description["categories_dtype"])
    categories = pandas.Index(description["categories"], categories_dtype, tupleize_cols=False)
    return pandas.CategoricalDtype(categories, description["ordered"])


def _serialize_narwhals_dtype(dtype: nw.dtypes.DType) -> object:
    if dtype.is_nested():
        return dtype
    names = [name for name in _NARWHALS_DTYPE_ARGUMENTS if hasattr(dtype, name)]
    arguments = {name: getattr(dtype, name) for name in names}
    return {"name": type(dtype).__name__, "arguments": arguments}


def _deserialize_narwhals_dtype(description: Data) -> nw.dtypes.DType:
    if not isinstance(description, dict):
        return description
    return getattr(nw, description["name"])(**description["arguments"])
