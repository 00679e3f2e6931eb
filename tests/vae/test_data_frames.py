"""DataFrames: column names are validated, and results keep the type of the input."""

import keras
import numpy as np
import pandas as pd
import pytest
from helpers import make_linear_gaussian, make_networks, make_patterns, make_small_vae
from keras import layers
from vae_helpers import concatenate_flattened, ignore_end_of_stream, save_and_load

import keras_pmd as pmd

pytestmark = [pytest.mark.core, ignore_end_of_stream]

COLUMN_ORDER_MESSAGE = "Select them by name"


def convert_to_each_library(frame):
    """Return a pandas `frame`, and its Polars and PyArrow equivalents."""
    polars = pytest.importorskip("polars")
    pyarrow = pytest.importorskip("pyarrow")
    return [frame, polars.from_pandas(frame), pyarrow.table(frame.reset_index(drop=True))]


def test_reordered_columns_raise():
    vae = make_small_vae()
    frame = pd.DataFrame(make_patterns(), columns=list("abcdefghijkl"))
    vae.fit(frame, verbose=0)
    with pytest.raises(ValueError, match=COLUMN_ORDER_MESSAGE):
        vae.encode(frame.iloc[:, ::-1])


def test_column_names_are_validated_for_inputs_targets_and_conditions(rng):
    data_input = keras.Input((2,))
    latent_input = keras.Input((1,))
    condition_input = keras.Input((2,))
    encoder_inputs = [data_input, condition_input]
    decoder_inputs = [latent_input, condition_input]
    encoder_outputs = pmd.MixtureHead(1, 2)(concatenate_flattened(*encoder_inputs))
    decoder = keras.Model(decoder_inputs, layers.Dense(2)(concatenate_flattened(*decoder_inputs)))
    vae = pmd.PMDVAE(keras.Model(encoder_inputs, encoder_outputs), decoder, "gaussian")
    vae.compile("adam")
    x = pd.DataFrame(rng.normal(size=(32, 2)), columns=["a", "b"])
    condition = pd.DataFrame(rng.normal(size=(32, 2)), columns=["u", "v"])
    vae.fit(([x, condition] for _ in range(2)), verbose=0)

    expected = vae.encode([x.values, condition])
    for frame in convert_to_each_library(x):
        np.testing.assert_array_equal(vae.encode([frame, condition]), expected)
    reordered_x = x[["b", "a"]]
    for frame in convert_to_each_library(reordered_x):
        with pytest.raises(ValueError, match=COLUMN_ORDER_MESSAGE):
            vae.encode([frame, condition])

    reordered_condition = condition[["v", "u"]]
    for invalid_call in (
        lambda: vae.log_prob([x, reordered_condition]),
        lambda: vae.sample(32, reordered_condition),
        lambda: vae.fit([x, condition], reordered_x),
        lambda: vae.fit([x, condition], validation_data=[x, reordered_condition]),
        lambda: vae.evaluate([x, reordered_condition] for _ in range(2)),
    ):
        with pytest.raises(ValueError, match=COLUMN_ORDER_MESSAGE):
            invalid_call()


def test_impute_preserves_the_frame_type_index_and_dtypes():
    vae, _, _ = make_linear_gaussian(1, width=3, allow_missing=True)
    columns = {"a": [0.1, np.nan], "n": [1, 2], "k": pd.array([None, 3], "Int64")}
    pandas_frame = pd.DataFrame(columns, index=["y", "x"])
    expected = vae.impute(pandas_frame.to_numpy(float, na_value=np.nan))
    for frame in convert_to_each_library(pandas_frame):
        imputed = vae.impute(frame)
        samples = vae.impute(frame, num_samples=2)
        assert {type(result) for result in (imputed, *samples)} == {type(frame)}
        assert len(samples) == 2
        imputed_values = np.column_stack([imputed[name] for name in columns])
        np.testing.assert_array_equal(imputed_values, expected)

    imputed = vae.impute(pandas_frame)
    assert list(imputed.index) == ["y", "x"]
    assert imputed["n"].dtype == "int64"
    assert pandas_frame["a"].hasnans  # the input is not modified
    nullable_frame = pd.DataFrame(pandas_frame.values.tolist()).astype("Float64")
    assert vae.impute(nullable_frame).notna().all(axis=None)


def test_columns_likelihood_accepts_names_and_integer_labels(rng, tmp_path):
    labels = rng.integers(3, size=320)
    frame = pd.DataFrame({"kind": labels, "size": 2 * labels - 2 + rng.normal(0, 0.1, 320)})
    likelihood = pmd.likelihoods.Columns([("gaussian", ["size"]), ("categorical", ["kind"])])
    z = keras.Input((1,))
    decoder = keras.Model(z, [layers.Dense(1)(z), layers.Dense(3, "softmax")(z)])
    vae = pmd.PMDVAE(make_networks(1, width=2)[0], decoder, likelihood, allow_missing=True)
    vae.compile(keras.optimizers.Adam(0.05))
    with pytest.raises(ValueError, match="give the groups indices"):
        vae.fit(frame.values)
    vae.fit(frame, epochs=15, verbose=0)

    loaded = save_and_load(vae, tmp_path)
    unlabeled = pd.DataFrame({"kind": np.nan, "size": [-2, 0, 2]})
    assert loaded.impute(unlabeled)["kind"].tolist() == [0, 1, 2]
    assert (loaded.predict_on_batch(frame)[:, 0] == labels).mean() > 0.9
    assert set(loaded.sample(200, noise=True)[:, 0]) == {0, 1, 2}
