"""Pickles of a `Posterior`, from this release and from earlier ones."""

import json
import pickle

import numpy as np
import pytest
from helpers import ROOT, RecordingUnpickler
from posterior_helpers import compute_constant_log_likelihood, fit_posterior
from scipy import stats

from keras_pmd.posterior.result import Posterior

SAVED_PATHS = sorted((ROOT / "tests/saved").glob("format_*/posterior/*.pkl"))
QUERIES = {
    "mean": Posterior.mean,
    "std": Posterior.std,
    "mean_error": Posterior.mean_error,
    "quantile": lambda posterior: posterior.quantile([0.1, 0.5, 0.9]),
    "sample": lambda posterior: posterior.sample(4, seed=0),
    "weighted_particle_mean": lambda posterior: posterior.weights @ posterior.flat_particles,
}
PUBLIC_GLOBALS = {
    "keras_pmd.posterior.result.Posterior",
    "keras_pmd.distributions.priors.Normal",  # passed by the user
}


@pytest.fixture(scope="module")
def gamma_posterior():
    return fit_posterior(compute_constant_log_likelihood, {"size": stats.gamma(4, scale=100)})


def assert_nests_close(actual, expected):
    if isinstance(expected, dict):
        assert actual.keys() == expected.keys()
        for name, value in expected.items():
            assert_nests_close(actual[name], value)
    else:
        np.testing.assert_allclose(actual, expected, rtol=1e-6, atol=1e-9)


def assert_matches_record(posterior, record):
    for name, expected in record.items():
        if name in QUERIES:
            assert_nests_close(QUERIES[name](posterior), expected)
        elif name not in ("theta", "log_prob"):
            np.testing.assert_array_equal(getattr(posterior, name), expected)
    np.testing.assert_allclose(posterior.log_prob(record["theta"]), record["log_prob"], atol=1e-5)
    assert "log evidence" in posterior.summary()


@pytest.mark.parametrize("path", SAVED_PATHS, ids=lambda path: f"{path.parts[-3]}/{path.stem}")
def test_released_pickle_gives_its_recorded_results_and_resaves_without_private_names(path):
    record = json.loads(path.with_suffix(".json").read_text())
    posterior = pickle.loads(path.read_bytes())
    assert_matches_record(posterior, record)

    unpickler = RecordingUnpickler(pickle.dumps(posterior))
    assert_matches_record(unpickler.load(), record)
    package_globals = {name for name in unpickler.global_names if name.startswith("keras_pmd.")}
    assert package_globals <= PUBLIC_GLOBALS


def test_every_format_has_recorded_pickles(gamma_posterior):
    current_version = gamma_posterior.__getstate__()["format_version"]
    expected = {f"format_{version}" for version in range(1, current_version + 1)}
    assert {path.parts[-3] for path in SAVED_PATHS} == expected


def test_log_prob_is_in_natural_units_after_a_round_trip(gamma_posterior):
    posterior = pickle.loads(pickle.dumps(gamma_posterior))
    sizes = np.array([-1, 200, 400, 700])
    expected = stats.gamma(4, scale=100).logpdf(sizes)
    np.testing.assert_allclose(posterior.log_prob({"size": sizes}), expected, atol=0.15)


@pytest.mark.parametrize(
    ("version", "message"),
    [(99, "format 99. Upgrade keras-pmd"), ("4", "format_version='4'"), (None, "=None")],
)
def test_unknown_format_version_raises(version, message, gamma_posterior):
    state = gamma_posterior.__getstate__() | {"format_version": version}
    with pytest.raises(ValueError, match=message):
        Posterior.__new__(Posterior).__setstate__(state)
