"""Maps the columns of a table to the inputs of a PMDVAE, and the model's outputs back."""

from collections.abc import Hashable, Mapping, Sequence
from typing import NamedTuple, Self

import numpy as np

from keras_pmd._arrays import Config, Data, get_density_dtype
from keras_pmd.distributions import likelihoods
from keras_pmd.tables.binned import Binned
from keras_pmd.tables.classes import Classes
from keras_pmd.tables.columns import (
    CATEGORICAL_INPUT,
    NUMERIC_INPUT,
    ColumnModel,
    ExcludedColumn,
    NumericColumn,
    deserialize_column_model,
    infer_column_model,
)
from keras_pmd.tables.dtypes import ColumnType, make_table
from keras_pmd.tables.table import InputTable
from keras_pmd.tables.validation import check_separator
from keras_pmd.tables.values import ColumnValues

MAX_COLUMN_COUNT = 2000
MAX_VALUE_COUNT = 2**28  # 1 GiB in float32
MAX_REPORTED_ERRORS = 20

type ModelInputs = dict[str, np.ndarray]  # `(rows, width)` arrays, by input name


class EncodedTable(NamedTuple):
    """A table as the PMDVAE receives it.

    Attributes:
        inputs: The encoded values, with NaN for a missing value.
        log_prob_offsets: `(rows, columns)`; see `EncodedColumn`.
    """

    inputs: ModelInputs
    log_prob_offsets: np.ndarray


class TableSchema:
    """The model and the dtype of each column of a training table.

    A column index refers to the training table, unless it is called a table index.

    Attributes:
        columns: The model of each column, in the table's order.
        column_types: The type of each column that the user does not ignore, by column index.
        input_widths: The number of encoded values in each input of the PMDVAE.
    """

    def __init__(
        self, columns: Sequence[ColumnModel], column_types: Mapping[int, ColumnType]
    ) -> None:
        self.columns = list(columns)
        self.column_types = dict(column_types)
        self.input_widths: dict[str, int] = {}
        self._input_slices: dict[int, slice] = {}
        for index, column in enumerate(self.columns):
            if column.input_name is not None:
                start = self.input_widths.get(column.input_name, 0)
                self._input_slices[index] = slice(start, start + column.width)
                self.input_widths[column.input_name] = start + column.width

    @classmethod
    def from_table(cls, table: InputTable, overrides: Mapping[Hashable, str]) -> Self:
        """Infer the schema of a training table. `overrides` is the user's `columns` argument."""
        names = table.column_names
        check_table_size(len(table), len(names))
        if not isinstance(overrides, Mapping) or set(overrides) - set(names):
            raise ValueError(
                f"`columns` must be a dict whose keys are column names of `X`, {names}. "
                f"Received: columns={overrides!r}."
            )
        check_separator(names)
        columns = _infer_column_models(table, overrides)
        if all(column.input_name is None for column in columns):
            raise ValueError(
                "`X` must have a column with two or more distinct values. Received: no such column "
                f"in {len(table)} sample(s) of {len(names)} column(s). Pass more rows."
            )
        column_types = {
            index: table.get_column_type(index)
            for index, column in enumerate(columns)
            if column.kind != "ignored"
        }
        return cls(columns, column_types)

    @property
    def retained_indices(self) -> list[int]:
        """The indices of the columns that the user does not ignore."""
        return list(self.column_types)

    @property
    def total_width(self) -> int:
        """The number of encoded values in a row."""
        return sum(self.input_widths.values())

    def make_likelihoods(self) -> dict[str, likelihoods.Spec]:
        """Return the likelihood of each input of the PMDVAE."""
        return {input_name: self._make_likelihood(input_name) for input_name in self.input_widths}

    def match_columns(self, table: InputTable) -> dict[int, int]:
        """Map each retained column index to a table index in `table`.

        Columns are matched by name if both tables are DataFrames, and otherwise by position.
        """
        was_frame = all(item.library != "numpy" for item in self.column_types.values())
        if was_frame and table.is_frame:
            return self._match_columns_by_name(table.column_names)
        if len(table.column_names) != len(self.columns):
            raise ValueError(
                f"X has {len(table.column_names)} features, but TableVAE is expecting "
                f"{len(self.columns)} features as input. Pass the training columns, in order."
            )
        return {index: index for index in self.retained_indices}

    def read_columns(self, table: InputTable) -> dict[int, ColumnValues]:
        """Read the retained columns of `table`, keyed by column index."""
        table_indices = self.match_columns(table)
        check_table_size(len(table), len(table_indices), self.total_width)
        return {
            index: table.read_column(table_index) for index, table_index in table_indices.items()
        }

    def encode_columns(self, columns: Mapping[int, ColumnValues], row_count: int) -> EncodedTable:
        """Encode `columns`, keyed by column index. An absent column is encoded as missing."""
        inputs = {
            input_name: np.full((row_count, width), np.nan, get_density_dtype())
            for input_name, width in self.input_widths.items()
        }
        log_prob_offsets = np.zeros((row_count, len(self.columns)))
        for index, column in columns.items():
            encoded = self.columns[index].encode(column)
            self.get_column_view(inputs, index)[...] = encoded.values
            log_prob_offsets[:, index] = encoded.log_prob_offsets
        return EncodedTable(inputs, log_prob_offsets)

    def get_column_view(self, inputs: ModelInputs, index: int) -> np.ndarray:
        """Return a writable `(rows, width)` view of one column's encoded values."""
        input_name = self.columns[index].input_name
        if input_name is None:
            row_count = len(next(iter(inputs.values())))
            return np.empty((row_count, 0))
        return inputs[input_name][:, self._input_slices[index]]

    def decode_column(
        self,
        inputs: ModelInputs,
        index: int,
        rows: np.ndarray | slice = slice(None),
        *,
        is_sample: bool,
    ) -> ColumnValues:
        """Decode `rows` of one column, from samples or from point estimates."""
        encoded = self.get_column_view(inputs, index)[rows]
        return self.columns[index].decode(encoded, is_sample=is_sample)

    def decode_samples(self, inputs: ModelInputs) -> dict[int, ColumnValues]:
        """Decode every retained column, keyed by column index."""
        return {
            index: self.decode_column(inputs, index, is_sample=True)
            for index in self.retained_indices
        }

    def make_table(self, columns: Mapping[int, ColumnValues]) -> Data:
        """Assemble the retained `columns` with the names and dtypes of the training table."""
        indices = self.retained_indices
        return make_table(
            names=[self.columns[index].name for index in indices],
            column_types=[self.column_types[index] for index in indices],
            columns=[columns[index] for index in indices],
        )

    def to_config(self) -> Config:
        return {
            "columns": [column.to_config() for column in self.columns],
            "column_types": {index: item.to_config() for index, item in self.column_types.items()},
        }

    @classmethod
    def from_config(cls, config: Config) -> Self:
        columns = [deserialize_column_model(item) for item in config["columns"]]
        column_types = {
            index: ColumnType.from_config(item) for index, item in config["column_types"].items()
        }
        return cls(columns, column_types)

    def _make_likelihood(self, input_name: str) -> likelihoods.Spec:
        columns = [column for column in self.columns if column.input_name == input_name]
        if input_name == NUMERIC_INPUT:
            return Binned.from_transforms(
                [column.transform for column in columns if isinstance(column, NumericColumn)]
            )
        if input_name == CATEGORICAL_INPUT:
            return Classes([column.width for column in columns])
        return input_name  # the input of an `UntransformedColumn` is named after its likelihood

    def _match_columns_by_name(self, received_names: Sequence[Hashable]) -> dict[int, int]:
        training_names = [column.name for column in self.columns]
        table_indices = {name: table_index for table_index, name in enumerate(received_names)}
        required_names = [training_names[index] for index in self.retained_indices]
        missing_names = [name for name in required_names if name not in table_indices]
        extra_names = [name for name in received_names if name not in training_names]
        expectation = f"`X` must have the columns that the model was fitted on, {training_names}."
        if missing_names:
            raise ValueError(
                f"{expectation} Received: no columns named {missing_names}. Add them, with NaN for "
                "missing values."
            )
        if extra_names:
            raise ValueError(f"{expectation} Received: extra columns {extra_names}. Drop them.")
        return {index: table_indices[training_names[index]] for index in self.retained_indices}


def check_table_size(row_count: int, column_count: int, encoded_width: int = 0) -> None:
    """Raise if a table, or its encoded form with `encoded_width` values a row, is too large."""
    width = max(column_count, encoded_width)
    if column_count > MAX_COLUMN_COUNT or row_count * width > MAX_VALUE_COUNT:
        raise ValueError(
            f"`X` is limited to {MAX_COLUMN_COUNT:,} columns and {MAX_VALUE_COUNT:,} values, where "
            f"a categorical column counts once for each class. Received: {row_count:,} rows, each "
            f"with {column_count:,} columns and at least {width:,} values. Pass a sample of the "
            "rows, or fewer columns."
        )


def _infer_column_models(table: InputTable, overrides: Mapping[Hashable, str]) -> list[ColumnModel]:
    """Infer each column's model, and report all the invalid columns in one error."""
    columns: list[ColumnModel] = []
    error_messages = []
    for index, name in enumerate(table.column_names):
        override = overrides.get(name)
        if override == "ignore":
            columns.append(ExcludedColumn(name, "ignored", unseen_log_prob=0.0))
            continue
        try:
            columns.append(infer_column_model(name, table.read_column(index), override))
        except ValueError as error:
            error_messages.append(str(error))
    if error_messages:
        raise ValueError("\n".join(error_messages[:MAX_REPORTED_ERRORS]))
    return columns
