"""Saving and loading, in the current format and in those of earlier releases."""

import json
import pickle
import zipfile

import h5py
import keras
import numpy as np
import pytest
from almond_helpers import compute_answers, fit_almond, make_bimodal_data, make_observations
from helpers import ROOT

import keras_pmd as pmd
from keras_pmd._saving.almond import decode_document, encode_document

SAVED_DIRECTORY = ROOT / "tests/saved"
SAVED_PATHS = sorted(SAVED_DIRECTORY.glob("format_*/almond/*.keras"))


@pytest.fixture(scope="module")
def bimodal_model():
    return fit_almond(make_bimodal_data()[0], 1, pmd.likelihoods.Gaussian(scale=1.0))


def read_stored_estimate(path):
    """Return the JSON content of the store key `"estimate"` in a `.keras` file."""
    with zipfile.ZipFile(path) as archive, h5py.File(archive.open("model.weights.h5")) as weights:
        return json.loads(weights["vars/estimate"][()].tobytes())


def to_byte_array(content):
    return np.frombuffer(json.dumps(content).encode(), np.uint8)


def format_test_id(path):
    return f"{path.parent.parent.name}/{path.stem}"


@pytest.mark.core
def test_loaded_model_gives_identical_answers(bimodal_model, tmp_path):
    model = bimodal_model
    x = make_bimodal_data()[0][:9]
    model.save(tmp_path / "almond.keras")
    loaded = keras.saving.load_model(tmp_path / "almond.keras")
    np.testing.assert_array_equal(loaded.sample_latent(9, 0), model.sample_latent(9, 0))
    np.testing.assert_array_equal(loaded.log_prob(x), model.log_prob(x))
    np.testing.assert_array_equal(loaded.predict_interval(x), model.predict_interval(x))
    np.testing.assert_array_equal(loaded.bootstrap_latent(x, 2, 3), model.bootstrap_latent(x, 2, 3))
    assert loaded.summary() == model.summary()
    assert loaded.scores == model.scores


def test_pickle_and_weights_file_restore_estimate(bimodal_model, tmp_path):
    bimodal_model.save_weights(tmp_path / "almond.weights.h5")
    refitted = fit_almond(np.arange(9.0), transform="linear")
    refitted.load_weights(tmp_path / "almond.weights.h5")
    for model in (refitted, pickle.loads(pickle.dumps(bimodal_model))):
        np.testing.assert_array_equal(model.sample_latent(9, 0), bimodal_model.sample_latent(9, 0))


@pytest.mark.parametrize("path", SAVED_PATHS, ids=format_test_id)
def test_saved_model_gives_recorded_answers(path):
    record = json.loads(path.with_suffix(".json").read_text())
    model = keras.saving.load_model(path)
    if model.encoder is None:
        answers = compute_answers(model, record["inputs"])
        assert answers["labels"] == record["labels"]
        for name, expected in record["numbers"].items():
            actual = answers["numbers"][name]
            np.testing.assert_allclose(actual, expected, rtol=1e-5, atol=1e-5, err_msg=name)
        return
    # Each query of a network needs a compilation, so the integration tests check the others.
    expected = record["numbers"]
    log_prob = model.log_prob(make_observations(record["inputs"]), verbose=0)
    np.testing.assert_allclose(log_prob, expected["log_prob"], atol=1e-3)
    np.testing.assert_allclose(model.likelihood.scale, expected["scale"], rtol=1e-5)


@pytest.mark.core
@pytest.mark.parametrize("name", ["almond", "mixed", "own_transform"])
def test_resaved_format_1_model_gives_identical_answers(name, tmp_path):
    original = keras.saving.load_model(SAVED_DIRECTORY / f"format_1/{name}.keras")
    original.save(tmp_path / "resaved.keras")
    resaved = keras.saving.load_model(tmp_path / "resaved.keras")
    np.testing.assert_array_equal(resaved.sample_latent(9, 0), original.sample_latent(9, 0))
    np.testing.assert_array_equal(resaved.likelihood.scale, original.likelihood.scale)
    pairs = zip(resaved.encoder.get_weights(), original.encoder.get_weights(), strict=True)
    for actual, expected in pairs:
        np.testing.assert_array_equal(actual, expected)
    if name == "mixed":  # the values that release 0.1.1 reads from this file
        np.testing.assert_allclose(resaved.fixed_effects, [0.984592, 2.035902], rtol=1e-5)
        np.testing.assert_allclose(resaved.likelihood.scale, 1.008056, rtol=1e-5)
        with pytest.raises(ValueError, match="no standard errors"):
            resaved.standard_errors  # noqa: B018


@pytest.mark.parametrize(
    "section, key, value, message",
    [
        ("layout", "num_rows", 3, "section 'layout'.*num_rows"),
        ("networks", "decoder_kind", "flow", "`decoder_kind` must be one of.*'flow'"),
    ],
)
def test_unknown_key_or_decoder_kind_raises(section, key, value, message):
    content = read_stored_estimate(SAVED_DIRECTORY / "format_4/almond/skewed.keras")
    document = decode_document(to_byte_array(content))
    content["estimate"][section][key] = value
    with pytest.raises(ValueError, match=message):
        decode_document(to_byte_array(content))
    document[section][key] = value
    with pytest.raises(ValueError, match=message):
        encode_document(document)


def test_missing_key_or_newer_format_raises():
    content = read_stored_estimate(SAVED_DIRECTORY / "format_4/almond/skewed.keras")
    with pytest.raises(ValueError, match="format 99"):
        decode_document(to_byte_array(content | {"format_version": 99}))
    del content["estimate"]["parameters"]["distribution"]["skew"]
    with pytest.raises(ValueError, match="section 'distribution'"):
        decode_document(to_byte_array(content))


def test_unknown_record_in_format_3_raises():
    content = read_stored_estimate(SAVED_DIRECTORY / "format_3/almond/skewed.keras")
    content[0]["fields"][0]["record"] = "Renamed"
    with pytest.raises(ValueError, match="`record` must be one of.*'Renamed'"):
        decode_document(to_byte_array(content))
