"""The column names of a model's data, and results that are labelled with them."""

from typing import NamedTuple

from keras_pmd._arrays import Data
from keras_pmd._data.columns import ColumnRecord
from keras_pmd._data.frames import is_pandas_frame, make_pandas_frame, make_pandas_index
from keras_pmd.almond.arrays import Array
from keras_pmd.almond.data.observations import DataLayout, ObservationTable

# A pandas DataFrame in any of these arguments of `Observations` makes the results labelled.
LABELLING_ARGUMENTS = ("x", "fixed", "random")


class ResultNames(NamedTuple):
    """The column names of the results, with defaults where the data had none."""

    x: list[str]
    effects: list[str]
    latent: list[str]


def record_columns(arguments: dict[str, Data]) -> ColumnRecord:
    """Record the column names of each DataFrame among the `arguments` of an `Observations`."""
    record = ColumnRecord()
    for name, value in _select_matrices(arguments).items():
        record.record_names(value, _get_record_path(name))
    column_names = get_recorded_names(record)
    x_names = column_names.get("x", [])
    for name, names in column_names.items():
        is_permutation = names != x_names and sorted(names) == sorted(x_names)
        if name not in LABELLING_ARGUMENTS and is_permutation:
            raise ValueError(
                f"`{name}` must have its columns in the order of those of `x`, {x_names}. "
                f"Received: {names}. Select them by name."
            )
    return record


def check_columns(record: ColumnRecord, arguments: dict[str, Data]) -> None:
    """Raise if a DataFrame's columns differ from those that the model was fitted on."""
    for name, value in _select_matrices(arguments).items():
        record.check_names(name, value, _get_record_path(name))


def get_recorded_names(record: ColumnRecord) -> dict[str, list[str]]:
    """Return the column names of each argument that was a DataFrame."""
    return {path.removeprefix(".") or "x": list(names) for path, names in record.names.items()}


def has_labels(arguments: dict[str, Data]) -> bool:
    return any(is_pandas_frame(arguments.get(name)) for name in LABELLING_ARGUMENTS)


def make_result_names(record: ColumnRecord, layout: DataLayout) -> ResultNames:
    recorded = get_recorded_names(record)

    def get_names(argument: str, count: int, single_name: str) -> list[str]:
        defaults = [single_name] if count == 1 else [f"{argument}[{i}]" for i in range(count)]
        return recorded.get(argument, defaults)

    x_names = get_names("x", layout.num_columns, "x")
    effect_names = get_names("fixed", layout.num_fixed, "fixed[0]")
    latent_names = get_names("random", layout.num_random, "U") if layout.is_mixed else x_names
    return ResultNames(x_names, effect_names, ["U"] if latent_names == ["x"] else latent_names)


def label_examples(
    values: Array, arguments: dict[str, Data], table: ObservationTable, column_names: list[str]
) -> Data:
    """Wrap `(n, q)` values in a DataFrame, indexed by the group labels or by the data's index."""
    if table.group_labels is not None:
        index = make_pandas_index(table.group_labels, getattr(arguments["groups"], "name", None))
    else:
        candidates = (arguments.get(name) for name in LABELLING_ARGUMENTS)
        frames: list[Data] = [value for value in candidates if is_pandas_frame(value)]
        index = frames[0].index
    return make_pandas_frame(values, index, column_names)


def _select_matrices(arguments: dict[str, Data]) -> dict[str, Data]:
    return {
        name: value
        for name, value in arguments.items()
        if name != "groups" and len(getattr(value, "shape", ())) == 2
    }


def _get_record_path(argument: str) -> str:
    """Return the key of `argument` in a `ColumnRecord`. The keys are part of the saved format."""
    return "" if argument == "x" else f".{argument}"
