"""The values of one column, in a form that is independent of the DataFrame library."""

import datetime
import numbers
from typing import NamedTuple

import narwhals as nw
import numpy as np

from keras_pmd._arrays import Data

NUMERIC_KINDS = ("number", "date", "duration")
SECONDS_PER_DAY = 86400.0
_MICROSECONDS_PER_SECOND = 1e6
_ONE_SECOND = np.timedelta64(1, "s")
_UNIX_EPOCH = np.datetime64(0, "us")


class ColumnValues(NamedTuple):
    """The values of one column, with a mask of the missing ones.

    Attributes:
        kind: One of `NUMERIC_KINDS`, `"text"`, or `"category"` for booleans and categorical dtypes.
        values: `(rows,)`. Numeric kinds are float64, with durations in seconds and dates in seconds
            since the Unix epoch. Other kinds are Python objects.
        is_missing: `(rows,)` booleans.
    """

    kind: str
    values: np.ndarray
    is_missing: np.ndarray

    @classmethod
    def from_complete(cls, kind: str, values: np.ndarray) -> ColumnValues:
        """Wrap `(rows,)` values of which none is missing."""
        return cls(kind, values, np.zeros(len(values), bool))

    @property
    def row_count(self) -> int:
        return len(self.values)

    @property
    def observed(self) -> np.ndarray:
        """The values that are not missing."""
        return self.values[~self.is_missing]

    def repeat_rows(self, row_count: int) -> ColumnValues:
        """Repeat the values cyclically to a length of `row_count`."""
        values = np.resize(self.values, row_count)
        return ColumnValues(self.kind, values, np.resize(self.is_missing, row_count))

    def to_numpy(self) -> np.ndarray:
        """Return the values, with dates as `datetime64` and durations as `timedelta64`."""
        if self.kind not in ("date", "duration"):
            return self.values
        durations = np.round(self.values * _MICROSECONDS_PER_SECOND).astype("timedelta64[us]")
        if self.kind == "duration":
            return durations
        has_time_of_day = (self.observed % SECONDS_PER_DAY).any()
        dtype = "datetime64[us]" if has_time_of_day else "datetime64[D]"
        return (_UNIX_EPOCH + durations).astype(dtype)


def read_values(values: Data) -> ColumnValues:
    """Read a list, a 1-D array or a Series."""
    series = nw.from_native(values, series_only=True, pass_through=True)
    if isinstance(series, nw.Series):
        return read_series(series)
    if isinstance(values, np.ndarray) and values.dtype.kind in "iufmM":
        return read_array(values)
    return _read_objects(np.fromiter(values, object))


def read_series(series: nw.Series) -> ColumnValues:
    """Read a narwhals Series. Dates with a time zone are converted to UTC."""
    if series.dtype.is_numeric():
        return read_array(series.cast(nw.Float64).to_numpy())
    if series.dtype == nw.Date:
        return read_array(series.cast(nw.Datetime("us")).to_numpy())
    if series.dtype in (nw.Datetime, nw.Duration):
        return read_array(series.to_numpy())
    values = np.fromiter(series.to_list(), object, len(series))
    values[series.is_null().to_numpy()] = None
    return _read_objects(values, is_categorical=series.dtype in (nw.Categorical, nw.Enum))


def read_array(values: np.ndarray) -> ColumnValues:
    """Read a 1-D array of any dtype."""
    if values.dtype.kind in "ObUS":
        return _read_objects(values.astype(object))
    kind = "number"
    if values.dtype.kind == "M":
        kind = "date"
        values = (values.astype(_UNIX_EPOCH.dtype) - _UNIX_EPOCH) / _ONE_SECOND
    elif values.dtype.kind == "m":
        kind = "duration"
        values = values / _ONE_SECOND
    values = values.astype(float)
    return ColumnValues(kind, values, np.isnan(values))


def _read_objects(values: np.ndarray, *, is_categorical: bool = False) -> ColumnValues:
    """Read an object array, inferring a numeric kind from the types of its elements if possible."""
    values = np.fromiter(map(_to_python_scalar, values), object)
    is_missing = np.fromiter(map(_is_missing_value, values), bool)
    values[is_missing] = None
    element_types = set(map(type, values[~is_missing]))
    if is_categorical or element_types == {bool}:
        return ColumnValues("category", values, is_missing)
    for base_type, dtype in (
        (numbers.Number, "float64"),
        (datetime.date | np.datetime64, "datetime64[us]"),
        (datetime.timedelta, "timedelta64[us]"),
    ):
        if all(issubclass(element_type, base_type) for element_type in element_types):
            return read_array(values.astype(dtype))
    return ColumnValues("text", values, is_missing)


def _to_python_scalar(value: object) -> object:
    return value.item() if isinstance(value, np.number | np.bool | np.str_) else value


def _is_missing_value(value: object) -> bool:
    """Return whether `value` is `None`, `pandas.NA`, NaN, NaT or a blank string."""
    if isinstance(value, str):
        return not value.strip()
    return value is None or type(value).__name__ == "NAType" or (value != value) is True
