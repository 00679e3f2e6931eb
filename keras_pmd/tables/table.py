"""Column-wise access to the DataFrame or 2-D array that a user passes."""

from collections.abc import Hashable, Mapping
from typing import NamedTuple

import narwhals as nw
import numpy as np
from sklearn.utils import check_array

from keras_pmd._arrays import Data
from keras_pmd._data.frames import collect_frame, make_frame_like
from keras_pmd.tables.dtypes import ColumnType
from keras_pmd.tables.values import ColumnValues, read_array, read_series


class ColumnImputation(NamedTuple):
    """The replacements for the missing values of one column.

    Attributes:
        rows: The indices of the missing values.
        column: One new value for each of `rows`.
        training_type: The column's type in the training table. It is used if all the values are
            missing, since the dtype of such a column is arbitrary.
    """

    rows: np.ndarray
    column: ColumnValues
    training_type: ColumnType


class InputTable:
    """A DataFrame of pandas, polars or pyarrow, or a 2-D array.

    Attributes:
        data: The native DataFrame or the array.
        library: `"numpy"`, or the name of the DataFrame's library.
        column_names: The labels of a DataFrame's columns, or the indices of an array's.
    """

    def __init__(self, data: Data) -> None:
        frame = collect_frame(data)
        self.column_names: list[Hashable]
        if frame is not None:
            self.data = frame.to_native()
            self.library = str(frame.implementation.value)
            self.column_names = list(frame.columns)
            return
        if np.ma.isMaskedArray(data):
            data = np.ma.filled(data.astype(float), np.nan)
        self.data = check_array(data, dtype=None, ensure_all_finite=False, input_name="X")
        self.library = "numpy"
        self.column_names = list(range(self.data.shape[1]))

    def __len__(self) -> int:
        return len(self.data)

    @property
    def is_frame(self) -> bool:
        return self.library != "numpy"

    def read_column(self, index: int) -> ColumnValues:
        if self.is_frame:
            return read_series(self._get_series(index))
        return read_array(self.data[:, index])

    def get_column_type(self, index: int) -> ColumnType:
        if not self.is_frame:
            return ColumnType(self.library, self.data.dtype)
        series = self._get_series(index)
        dtype = series.to_native().dtype if self.library == "pandas" else series.dtype
        return ColumnType(self.library, dtype)

    def label_values(self, values: np.ndarray) -> Data:
        """Attach this table's column names and row index to an array of the same shape."""
        return make_frame_like(self.data, values) if self.is_frame else values

    def fill_missing(self, imputations: Mapping[int, ColumnImputation]) -> Data:
        """Return a copy of the data with `imputations`, keyed by column index, applied."""
        if self.library == "numpy":
            return self._fill_array(imputations)
        if self.library == "pandas":
            return self._fill_pandas_frame(imputations)
        return self._fill_narwhals_frame(imputations)

    def _get_series(self, index: int) -> nw.Series:
        return nw.from_native(self.data, eager_only=True)[:, index]

    def _fill_array(self, imputations: Mapping[int, ColumnImputation]) -> np.ndarray:
        has_objects = any(item.column.values.dtype == object for item in imputations.values())
        # A fixed-width string dtype would truncate the new values.
        if has_objects or self.data.dtype.kind in "US":
            filled = self.data.astype(object)
        else:
            filled = self.data.copy()
        for index, imputation in imputations.items():
            filled[imputation.rows, index] = imputation.column.to_numpy()
        return filled

    def _fill_pandas_frame(self, imputations: Mapping[int, ColumnImputation]) -> Data:
        filled = self.data.copy()
        for index, imputation in imputations.items():
            new_values = self._make_series(index, imputation)
            if self._should_use_training_type(imputation):
                series = new_values
            else:
                series = filled.iloc[:, index].astype(new_values.dtype).copy()
                series.iloc[imputation.rows] = new_values.array
            filled.isetitem(index, series.set_axis(filled.index))
        return filled

    def _fill_narwhals_frame(self, imputations: Mapping[int, ColumnImputation]) -> Data:
        filled = nw.from_native(self.data, eager_only=True)
        for index, imputation in imputations.items():
            series = self._make_series(index, imputation)
            if not self._should_use_training_type(imputation):
                series = filled[:, index].scatter(imputation.rows.tolist(), series)
            filled = filled.with_columns(series)
        return filled.to_native()

    def _should_use_training_type(self, imputation: ColumnImputation) -> bool:
        is_all_missing = len(imputation.rows) == len(self)
        return is_all_missing and imputation.training_type.library == self.library

    def _make_series(self, index: int, imputation: ColumnImputation) -> Data:
        if self._should_use_training_type(imputation):
            column_type = imputation.training_type
        else:
            column_type = self.get_column_type(index)
        return column_type.make_series(self.column_names[index], imputation.column)
