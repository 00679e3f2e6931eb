"""Reads delimited text files, tolerating the variations of spreadsheet exports."""

import pandas as pd


def read_table(path, numeric_columns, label_columns=()):
    """Read a delimited file with a header, and validate the required columns.

    The separator is detected automatically. Column order, the case of column names, surrounding
    whitespace, blank rows and a byte order mark are all ignored.

    Args:
        path: `Path` of the file.
        numeric_columns: Lowercase names of required columns, which are converted to numbers.
        label_columns: Lowercase names of required columns, which stay strings.

    Returns:
        A DataFrame with lowercase column names.
    """
    if not path.read_bytes().strip():
        raise ValueError(f"{path} must contain a header and data rows. Received: an empty file.")
    table = pd.read_csv(path, sep=None, engine="python", encoding="utf-8-sig", dtype=str)
    table = table.rename(columns=lambda name: name.strip().lower())
    table = table.apply(lambda column: column.str.strip()).replace("", None).dropna(how="all")

    missing_columns = {*numeric_columns, *label_columns} - set(table)
    if missing_columns:
        raise ValueError(
            f"The header of {path} must contain the columns {sorted(missing_columns)}. Received: "
            f"{list(table)}."
        )
    for name in numeric_columns:
        numbers = pd.to_numeric(table[name], errors="coerce")
        _check_cells(path, table[name], numbers.notna(), "a plain number such as 1234.5")
        table[name] = numbers
    for name in label_columns:
        _check_cells(path, table[name], table[name].notna(), "a label")
    return table


def _check_cells(path, column, is_valid, expected):
    """Raise for the first cell of `column` where `is_valid` is false."""
    if not is_valid.all():
        index = column.index[~is_valid][0]
        raise ValueError(
            f"Column {column.name!r} of {path} must contain {expected} in every row. Received: "
            f"{column[index]!r} in data row {index + 1}."
        )
