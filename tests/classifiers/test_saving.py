import json
import pickle

import keras
import numpy as np
import pandas as pd
import pytest
import sklearn
from helpers import ROOT, RecordingUnpickler
from sklearn.exceptions import NotFittedError

import keras_pmd as pmd
from keras_pmd._saving.versions import FORMAT_VERSION

SAVED_DIRECTORY = ROOT / "tests/saved"
FIXTURE_PATHS = sorted(SAVED_DIRECTORY.glob("format_*/classifiers/*.pkl"))
# Networks compute in float32, whose rounding differs between backends and processors.
NETWORK_ATOL = 1e-4
LINEAR_ATOL = 1e-10


def make_fixture_param(path):
    marks = [pytest.mark.core] if "network" in path.stem else []
    return pytest.param(path, id=f"{path.parent.parent.name}/{path.stem}", marks=marks)


def load_fixture(format_version, name):
    path = SAVED_DIRECTORY / f"format_{format_version}/classifiers/{name}.pkl"
    return pickle.loads(path.read_bytes())


def assert_matches_recorded_value(actual, expected, atol):
    expected = np.asarray(expected)
    assert np.shape(actual) == expected.shape
    if expected.dtype.kind == "f":
        np.testing.assert_allclose(actual, expected, rtol=0, atol=atol)
    else:
        np.testing.assert_array_equal(actual, expected)


def assert_matches_record(model, X, expected):
    """Compare the parameters, fitted attributes and outputs of `model` with `expected`."""
    params = {
        name: type(value).__name__ if isinstance(value, keras.Layer) else value
        for name, value in model.get_params().items()
    }
    assert params == expected["params"]
    if hasattr(model, "feature_names_in_"):
        X = pd.DataFrame(X, columns=model.feature_names_in_)
    atol = NETWORK_ATOL if hasattr(model, "discriminant_") else LINEAR_ATOL
    for name, value in expected["attributes"].items():
        assert_matches_recorded_value(getattr(model, name), value, atol)
    for name, value in expected["methods"].items():
        assert_matches_recorded_value(getattr(model, name)(X), value, atol)


def test_every_format_has_fixtures():
    format_names = {path.parent.parent.name for path in FIXTURE_PATHS}
    assert format_names == {f"format_{version}" for version in range(1, FORMAT_VERSION + 1)}


@pytest.mark.parametrize("path", [make_fixture_param(path) for path in FIXTURE_PATHS])
def test_released_pickle_reproduces_recorded_outputs_and_can_be_saved_again(path):
    record = json.loads(path.with_name("expected.json").read_text())
    X = np.array(record["X"])
    expected = record["models"][path.stem]
    model = pickle.loads(path.read_bytes())
    assert_matches_record(model, X, expected)

    unpickler = RecordingUnpickler(pickle.dumps(model))
    assert_matches_record(unpickler.load(), X, expected)
    package_names = {name for name in unpickler.global_names if name.startswith("keras_pmd")}
    assert package_names <= {
        "keras_pmd.classifiers.med.MEDClassifier",
        "keras_pmd.classifiers.cpmd.CPMDClassifier",
        "keras_pmd.distributions.priors.LaplacePrior",
    }
    assert not [key for key in model.__getstate__()["attributes"] if key.startswith("_")]


@pytest.mark.parametrize("format_version", range(1, FORMAT_VERSION + 1))
def test_unfitted_pickle_raises_until_fitted(format_version, binary_data):
    X, y = binary_data
    model = load_fixture(format_version, "med_unfitted")
    with pytest.raises(NotFittedError):
        model.predict_proba(X)
    expected = pmd.MEDClassifier(**model.get_params()).fit(X, y).predict_proba(X)
    np.testing.assert_array_equal(model.fit(X, y).predict_proba(X), expected)
    assert not hasattr(load_fixture(format_version, "cpmd_unfitted"), "particles_")


@pytest.mark.parametrize("name", ["med_sparse", "med_multiclass", "cpmd_multiclass"])
def test_format_1_predict_proba_raises_until_refitted(name, binary_data):
    model = load_fixture(1, name)
    with pytest.raises(ValueError, match="format 1.*Call `fit` again"):
        model.predict_proba(np.zeros((1, 3)))
    X, y = binary_data
    assert model.fit(X, y).predict_proba(X).shape == (120, 2)


@pytest.mark.parametrize(
    ("format_version", "message"), [(99, "format 99.*Upgrade"), ("4", "format_version='4'")]
)
def test_unsupported_format_version_raises(classifier, format_version, message):
    state = classifier.__getstate__() | {"format_version": format_version}
    with pytest.raises(ValueError, match=message):
        classifier.__setstate__(state)


def test_pickle_preserves_custom_attributes_and_metadata_requests(classifier, binary_data):
    classifier.description = "baseline"
    with sklearn.config_context(enable_metadata_routing=True):
        classifier.set_fit_request(sample_weight=True).fit(*binary_data)
        restored = pickle.loads(pickle.dumps(classifier))
        assert restored.get_metadata_routing().fit.requests == {"sample_weight": True}
    assert restored.description == "baseline"
