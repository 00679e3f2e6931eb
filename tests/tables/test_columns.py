"""Column inference, validation and encoding. No test here trains a model."""

import datetime
import decimal
import io
import pickle

import numpy as np
import pandas as pd
import polars as pl
import pytest

import keras_pmd as pmd
from keras_pmd.tables.schema import TableSchema
from keras_pmd.tables.table import InputTable

ROW_COUNT = 120


def make_clean_table():
    rng = np.random.default_rng(0)
    day = pd.Timestamp("2020-01-01") + pd.to_timedelta(rng.integers(900, size=ROW_COUNT), "D")
    table = pd.DataFrame(
        {
            "size": rng.normal(40, 5, ROW_COUNT).round(1),
            "town": rng.choice(["Oslo", "Bern"], ROW_COUNT),
            "pay": rng.integers(900, 90_000, ROW_COUNT),
            "day": day,
            "ok": rng.random(ROW_COUNT) < 0.5,
        }
    )
    table.loc[::9, ["size", "town"]] = np.nan
    return table


def encode_with_schema(schema, table):
    return schema.encode_columns(schema.read_columns(InputTable(table)), len(table)).inputs


def fit_and_encode(table, **overrides):
    """Return the schema that is inferred from `table`, and the encoded table."""
    schema = TableSchema.from_table(InputTable(table), overrides)
    return schema, encode_with_schema(schema, table)


def read_csv(text, **options):
    return pd.read_csv(io.StringIO(text), **{"parse_dates": ["day"], **options})


def write_csv(table=None, **options):
    if table is None:
        table = make_clean_table()
    return table.to_csv(**{"index": False, **options})


def read_csv_with_cell(name, value):
    """Round-trip the clean table through CSV, with `value` in row 5 of column `name`."""
    table = make_clean_table().astype({name: object})
    table.loc[5, name] = value
    return read_csv(write_csv(table))


def read_csv_with_currency():
    table = make_clean_table()
    return read_csv(write_csv(table.assign(pay=table.pay.map("${:,}".format))))


@pytest.mark.parametrize(
    ("table", "message"),
    [
        (read_csv(write_csv(sep=";", decimal=","), sep=";"), "'size'.*decimal=','"),
        (read_csv(write_csv(sep=";"), parse_dates=None), "sep=';'"),
        (read_csv(write_csv(na_rep="?")), r"(?s)'size'.*na_values=\['\?'\].*'town'.*na_values"),
        (read_csv(write_csv(), parse_dates=None), r"parse_dates=\['day'\]"),
        (read_csv(write_csv(date_format="%d %b %Y"), parse_dates=None), "dates or times as text"),
        (read_csv_with_currency(), "'pay'.*thousands"),
        (read_csv_with_cell("size", "unknown"), "numbers as text, such as 'unknown'"),
        (read_csv_with_cell("size", "#DIV/0!"), "na_values"),
        (read_csv_with_cell("size", "inf"), "finite.*row 5"),
        (read_csv_with_cell("town", "oslo"), "'Oslo' and 'oslo'"),
        (read_csv_with_cell("town", "Oslo "), "'Oslo' and 'Oslo '"),
        (read_csv_with_cell("town", "Ｏｓｌｏ."), "'Oslo' and 'Ｏｓｌｏ.'"),
        (read_csv(write_csv() + "4800,Total,1,,"), "last row labelled 'Total'"),
        (
            make_clean_table().assign(pay=[f"{row % 40} kg" for row in range(ROW_COUNT)]),
            "Remove the unit",
        ),
        (read_csv(write_csv() + write_csv()), "numbers as text, such as 'size'"),
        (read_csv(write_csv(index=True)), "'Unnamed: 0'.*identifier"),
        (make_clean_table().assign(userId=np.arange(ROW_COUNT) ** 3), "'userId'.*identifier"),
        (
            make_clean_table().assign(note=[f"seen on visit {row}" for row in range(ROW_COUNT)]),
            "'note'.*free text",
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_misparsed_csv_raises_with_its_cause(table, message):
    with pytest.raises(ValueError, match=message):
        pmd.TableVAE().fit(table)


def test_encoding_is_invariant_to_dtypes_and_to_empty_rows_and_columns():
    clean = make_clean_table()
    _, expected = fit_and_encode(clean)
    padded_csv = "".join(line + ",\n" for line in write_csv().splitlines()) + ",,,,,\n" * 3
    object_table = clean.assign(day=clean.day.dt.date, pay=clean.pay.map(decimal.Decimal))
    for table in (
        read_csv(padded_csv),
        read_csv(write_csv(na_rep=" "), skipinitialspace=True),
        read_csv(write_csv(), dtype_backend="numpy_nullable"),
        read_csv(write_csv(), dtype_backend="pyarrow"),
        pl.read_csv(io.StringIO(write_csv()), try_parse_dates=True),
        object_table,
        object_table.to_numpy(),
    ):
        _, inputs = fit_and_encode(table)
        for name, values in inputs.items():
            np.testing.assert_allclose(values[:ROW_COUNT], expected[name], atol=1e-6)
            assert np.isnan(values[ROW_COUNT:]).all()


@pytest.mark.parametrize(
    ("table", "message"),
    [
        (read_csv(write_csv(na_rep="?")), "na_values"),
        (read_csv_with_cell("town", " OSLO"), "as in training"),
        (make_clean_table().assign(day=3.5), "be a date column"),
        (make_clean_table().drop(columns="pay"), r"no columns named \['pay'\]"),
        (make_clean_table().assign(extra=1), r"extra columns \['extra'\]"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_query_is_validated_against_the_training_schema(table, message):
    schema, _ = fit_and_encode(make_clean_table())
    with pytest.raises(ValueError, match=message):
        encode_with_schema(schema, table)


def test_columns_argument_overrides_the_inferred_models():
    table = make_clean_table().assign(
        id=range(ROW_COUNT),
        gene=["Aa", "aa"] * (ROW_COUNT // 2),
        rooms=["1", "2", "3+"] * (ROW_COUNT // 3),
    )
    schema, _ = fit_and_encode(table, id="ignore", gene="category", size="log", pay="poisson")
    descriptions = {column.name: " ".join(column.describe_model()) for column in schema.columns}
    assert descriptions["gene"] == "categorical 2 classes"
    assert descriptions["rooms"].endswith("3 classes")
    assert "log scale" in descriptions["size"]
    assert descriptions["pay"].startswith("poisson")


@pytest.mark.parametrize(
    ("name", "override"),
    [("size", "poisson"), ("town", "log"), ("size", "normal"), ("age", "number")],
)
def test_invalid_override_raises_with_the_column_name(name, override):
    with pytest.raises(ValueError, match=name):
        fit_and_encode(make_clean_table(), **{name: override})


def test_oversized_table_raises_before_it_is_read():
    with pytest.raises(ValueError, match="limited to"):
        pmd.TableVAE().fit(np.broadcast_to(1.0, (2**26, 5)))


def make_typed_frames():
    """Return complete DataFrames with many dtypes, by test ID."""
    counter = np.arange(ROW_COUNT) % 30
    levels = np.array(["low", "high"])[counter % 2]
    table = make_clean_table().assign(
        time=pd.Timestamp("2024-03-30", tz="Europe/Oslo") + pd.to_timedelta(counter, "h"),
        span=pd.to_timedelta(counter, "min"),
        date=[datetime.date(2020, 1, 1 + offset) for offset in counter],
        small=counter.astype("uint8"),
        single=(counter / 10).astype("float32"),
        level=pd.Categorical(levels, ["low", "mid", "high"], ordered=True),
    )
    frame = pl.from_pandas(table).with_columns(pl.col("town").cast(pl.Enum(["Oslo", "Bern"])))
    complete = table.dropna()
    return {
        "pandas": complete,
        "nullable": complete.convert_dtypes(),
        "arrow_backed": complete.convert_dtypes(dtype_backend="pyarrow"),
        "intervals": complete.assign(band=pd.cut(complete.pay, 3)),
        "polars": frame.drop_nulls(),
    }


TYPED_FRAMES = make_typed_frames()


@pytest.mark.parametrize("is_serialized", [False, True], ids=["fitted", "from_config"])
@pytest.mark.parametrize("table", TYPED_FRAMES.values(), ids=TYPED_FRAMES)
def test_decoding_restores_values_and_dtypes(table, is_serialized):
    schema, inputs = fit_and_encode(table)
    if is_serialized:
        schema = TableSchema.from_config(pickle.loads(pickle.dumps(schema.to_config())))
    decoded = schema.make_table(schema.decode_samples(inputs))
    if isinstance(table, pd.DataFrame):
        pd.testing.assert_frame_equal(decoded, table.reset_index(drop=True))
    else:
        assert decoded.schema == table.schema
        assert decoded.equals(table)
