"""Tables for the `TableVAE` tests, and the queries that are recorded with the saved fixtures."""

import contextlib
import datetime
import io

import narwhals as nw
import numpy as np
import pandas as pd
import polars as pl

import keras_pmd as pmd

ROW_COUNT = 60
QUERY_ROW_COUNT = 6
KINDS = np.array(["ant", "bee", "cat"])
KIND_MEANS = np.array([-2.0, 0.0, 2.0])
START_DATE = pd.Timestamp("2024-01-01")


def sample_table(row_count, seed):
    """Sample a table whose joint distribution is known in closed form."""
    rng = np.random.default_rng(seed)
    kind = rng.integers(3, size=row_count)
    size = rng.normal(KIND_MEANS[kind])
    columns = {
        "kind": pd.Categorical(KINDS[kind], ["cat", "bee", "ant"], ordered=True),
        "grams": 5e6 + 1000 * size,
        "price": np.exp(rng.normal(size, 0.5)),
        "visits": rng.poisson(1 + kind),
        "member": rng.random(row_count) < 0.3,
        "day": START_DATE + pd.to_timedelta(rng.binomial(40, 0.5, row_count), "D"),
        "site": "north",
    }
    return pd.DataFrame(columns, index=[f"row {index}" for index in range(row_count)])


def make_pandas_table():
    """Return a DataFrame with every kind of column, in which rows 1 and 2 have missing values."""
    index = np.arange(ROW_COUNT)
    signal = np.sin(1.7 * index)
    table = pd.DataFrame(
        {
            "size": 40 + 5 * signal,
            "price": np.exp(4 * np.tan(1.2 * signal) / 2.5).round(2),
            "refund": np.maximum(signal, 0).astype("float32"),
            "rating": (index % 5).astype("uint8"),
            "visits": index % 7,
            "children": pd.array(index % 4, "Int64"),
            "consent": pd.array(index % 3 == 0, "boolean"),
            "member": signal > 0,
            "town": np.array(["Oslo", "Bern", "Riga"])[index % 3],
            "level": pd.Categorical(
                np.where(signal > 0, "high", "low"), ["low", "mid", "high"], ordered=True
            ),
            "zip": 1000 + 50 * (index % 3),
            "day": pd.Timestamp("2020-01-01") + pd.to_timedelta(index % 11, "D"),
            "time": pd.Timestamp("2024-03-30", tz="Europe/Oslo") + pd.to_timedelta(index % 30, "h"),
            "date": [datetime.date(2020, 1, 1 + row % 9) for row in index],
            "span": pd.to_timedelta(index % 13, "min"),
            "site": "north",
            "empty": np.nan,
            "id": index,
        }
    )
    table.loc[1, ["size", "children", "town", "day", "span"]] = None
    table.loc[2, ["price", "refund", "consent", "level", "time", "date", "site"]] = None
    return table


def make_polars_table():
    levels = pl.Enum(["low", "mid", "high"])
    return pl.from_pandas(make_pandas_table()).cast({"level": levels, "town": pl.Categorical})


def make_pyarrow_table():
    return pl.from_pandas(make_pandas_table().astype({"level": "str"})).to_arrow()


SAVED_TABLES = {
    "pandas": make_pandas_table,
    "polars": make_polars_table,
    "pyarrow": make_pyarrow_table,
}


def make_small_estimator():
    columns = {"visits": "poisson", "zip": "category", "id": "ignore"}
    return pmd.TableVAE(columns, 2, (4,), max_steps=20, random_state=0, verbose=0)


def to_json_table(table):
    """Return a table's dtypes and columns, with each value as a float, a string or `None`."""
    frame = nw.from_native(table)
    dtypes = table.dtypes if isinstance(table, pd.DataFrame | pl.DataFrame) else table.schema.types
    columns = {}
    for series in frame.iter_columns():
        convert = float if series.dtype.is_float() else str
        pairs = zip(series.to_list(), series.is_null().to_list(), strict=True)
        columns[series.name] = [None if is_null else convert(value) for value, is_null in pairs]
    dtype_names = [str(dtype) for dtype in dtypes]
    if isinstance(table, pd.DataFrame):
        dtype_names.append(f"{list(table.level.cat.categories)}, {table.level.cat.ordered}")
    return {"dtypes": dtype_names, "columns": columns}


def compute_answers(model, table):
    """Query a fitted model. The unseeded sample also checks the saved state of its generator."""
    rows = table[:QUERY_ROW_COUNT]
    with contextlib.redirect_stdout(io.StringIO()):
        summary = model.summary()
    return {
        "summary": summary.splitlines(),
        "feature_names": model.feature_names_in_.tolist(),
        "score_samples": model.score_samples(rows).tolist(),
        "impute": to_json_table(model.impute(rows)),
        "sample": to_json_table(model.sample(3)),
    }
