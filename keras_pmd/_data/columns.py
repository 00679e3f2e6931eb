"""Records the column names of the training data, to detect reordered or renamed columns later."""

from collections.abc import Iterator

from keras_pmd._arrays import Config, Data
from keras_pmd._data.frames import as_frame

MAX_NESTED_INPUTS = 1024  # A longer list holds rows, not inputs, and is too slow to traverse.


class ColumnRecord:
    """The column names of each DataFrame in a model's data.

    Attributes:
        names: The column names by path in the nested data, such as `""`, `"[1]"` or `"condition"`.
    """

    def __init__(self) -> None:
        self.names: dict[str, list[str]] = {}

    def check_names(self, argument: str, data: Data, path: str = "") -> None:
        """Raise if the columns of a DataFrame in `data` differ from those recorded under `path`."""
        for frame_path, received in _find_column_names(data, path):
            expected = self.names.get(frame_path, received)
            if not _is_compatible(expected, received):
                raise ValueError(
                    f"`{argument}{frame_path.removeprefix(path)}` must have the columns that the "
                    f"model was fitted on, in order: {expected}. Received: {received}. Select them "
                    "by name."
                )

    def record_names(self, data: Data, path: str = "") -> None:
        """Record the columns of the DataFrames in `data`. Existing entries take precedence."""
        self.names = dict(_find_column_names(data, path)) | self.names

    def merge_names(self, other: ColumnRecord) -> None:
        """Add the entries of `other`. Existing entries take precedence."""
        self.names = other.names | self.names

    def get_config(self) -> Config:
        return dict(self.names)

    def load_config(self, config: Config) -> None:
        self.names = dict(config)


def _is_compatible(expected: list[str], received: list[str]) -> bool:
    """Return whether the names are equal. The defaults 0, 1, ... conflict only when permuted."""
    if received == expected:
        return True
    default_names = [str(index) for index in range(len(received))]
    return default_names in (expected, received) and set(received) != set(expected)


def _find_column_names(data: Data, path: str) -> Iterator[tuple[str, list[str]]]:
    """Yield the path and the column names of each DataFrame in the nest `data`."""
    if isinstance(data, dict):
        for key, item in data.items():
            yield from _find_column_names(item, f"{path}[{key!r}]")
    elif isinstance(data, list | tuple):
        if len(data) <= MAX_NESTED_INPUTS:
            for index, item in enumerate(data):
                yield from _find_column_names(item, path if len(data) == 1 else f"{path}[{index}]")
    elif names := getattr(as_frame(data), "columns", None):
        yield path, [str(name) for name in names]
