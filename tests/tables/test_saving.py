"""Pickles of `TableVAE` in every released format."""

import json
import pickle

import numpy as np
import pytest
from helpers import ROOT, RecordingUnpickler
from sklearn.exceptions import NotFittedError
from tables_helpers import SAVED_TABLES, compute_answers, make_small_estimator

import keras_pmd as pmd
from keras_pmd._saving.versions import FORMAT_VERSION

SAVED_DIRECTORY = ROOT / "tests/saved"
VERSIONS = range(3, FORMAT_VERSION + 1)  # `TableVAE` first appeared in format 3
SCORE_TOLERANCE = 0.02  # in nats; covers float32 differences between processors and backends
VALUE_TOLERANCE = 1e-3


def load_fixture(version, name):
    return pickle.loads((SAVED_DIRECTORY / f"format_{version}/tables/{name}.pkl").read_bytes())


def assert_tables_close(actual, expected):
    assert actual["dtypes"] == expected["dtypes"]
    assert list(actual["columns"]) == list(expected["columns"])
    for name, values in expected["columns"].items():
        is_float_column = any(isinstance(value, float) for value in values)
        if is_float_column:
            values = pytest.approx(values, rel=VALUE_TOLERANCE, abs=VALUE_TOLERANCE)
        assert actual["columns"][name] == values, name


def find_pickled_globals(value):
    """Return the qualified name of every class and function that the pickle of `value` loads."""
    unpickler = RecordingUnpickler(pickle.dumps(value))
    unpickler.load()
    return unpickler.global_names


@pytest.mark.parametrize("name", SAVED_TABLES)
@pytest.mark.parametrize("version", VERSIONS)
def test_saved_model_reproduces_its_recorded_answers(version, name):
    answers_path = SAVED_DIRECTORY / f"format_{version}/tables/{name}.json"
    expected = json.loads(answers_path.read_text())
    actual = compute_answers(load_fixture(version, name), SAVED_TABLES[name]())
    assert actual["summary"] == expected["summary"]
    assert actual["feature_names"] == expected["feature_names"]
    assert actual["score_samples"] == pytest.approx(expected["score_samples"], abs=SCORE_TOLERANCE)
    assert_tables_close(actual["impute"], expected["impute"])
    assert_tables_close(actual["sample"], expected["sample"])


@pytest.mark.core
def test_saved_array_model_reproduces_its_recorded_scores():
    model, rows, expected = pickle.loads((SAVED_DIRECTORY / "format_3/table.pkl").read_bytes())
    np.testing.assert_allclose(model.score_samples(rows), expected, atol=SCORE_TOLERANCE)
    assert model.sample(2).dtype == rows.dtype


@pytest.mark.parametrize("version", VERSIONS)
def test_unfitted_estimator_keeps_its_parameters_and_output_config(version):
    model = load_fixture(version, "unfitted")
    assert vars(model) == vars(make_small_estimator().set_output(transform="pandas"))
    with pytest.raises(NotFittedError):
        model.sample()


@pytest.mark.parametrize("name", ["pandas", "polars"])
def test_pickle_names_only_the_estimator_class(name):
    migrated_model = load_fixture(3, name)
    assert find_pickled_globals(migrated_model) == {"keras_pmd.tables.estimator.TableVAE"}


@pytest.mark.parametrize("version", [FORMAT_VERSION + 1, 0, "4"])
def test_unknown_format_version_raises(version):
    config = pmd.TableVAE().to_config() | {"format_version": version}
    with pytest.raises(ValueError, match=f"format_version.*{version}"):
        pmd.TableVAE.from_config(config)
    with pytest.raises(ValueError, match=f"format_version.*{version}"):
        pmd.TableVAE().__setstate__(config)
