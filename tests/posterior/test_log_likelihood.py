"""How a log-likelihood is called, in which precision, and which errors it causes."""

import keras
import numpy as np
import pytest
from keras import ops
from posterior_helpers import fit_posterior

import keras_pmd as pmd
from keras_pmd.distributions.priors import Normal


@pytest.mark.core
def test_autoregressive_terms_are_independent_of_batch_size(rng):
    y = np.zeros(300)
    for t in range(1, 300):
        y[t] = 0.9 * y[t - 1] + rng.normal()

    def compute_log_likelihood(phi, y):
        return -0.5 * (y[1:] - phi * y[:-1]) ** 2

    unbatched = fit_posterior(compute_log_likelihood, Normal(1), y)
    batched = fit_posterior(compute_log_likelihood, Normal(1), y, batch_size=20)
    precision = 1 + y[:-1] @ y[:-1]
    expected_mean = y[1:] @ y[:-1] / precision
    assert unbatched.mean()[0] == pytest.approx(expected_mean, abs=0.1 * precision**-0.5)
    np.testing.assert_allclose(batched.mean(), unbatched.mean(), atol=1e-4)


@pytest.mark.core
def test_large_offsets_fall_back_to_float64(rng):
    x = 1e6 + 0.37 + 0.1 * rng.normal(size=400)
    prior = Normal(1, 1e6, 10)
    posterior = fit_posterior(lambda theta, x: -50 * ops.square(ops.subtract(x, theta)), prior, x)
    assert posterior.mean()[0] == pytest.approx(x.mean(), abs=5e-4)
    assert posterior.std()[0] == pytest.approx(0.005, rel=0.05)
    assert "64 bits" in posterior.notes[0]
    assert keras.config.floatx() == "float32"
    assert "32" in str(ops.ones(1).dtype)


@pytest.mark.core
def test_int64_data_are_not_truncated(rng):
    elapsed = np.arange(100)
    timestamps = 1_700_000_000_000 + elapsed
    y = 0.02 * elapsed + rng.normal(size=100)

    def compute_log_likelihood(slope, data):
        timestamps, y = data
        return -0.5 * (y - slope * ops.cast(timestamps - timestamps[0], slope.dtype)) ** 2

    posterior = fit_posterior(compute_log_likelihood, Normal(1), (timestamps, y))
    assert posterior.mean()[0] == pytest.approx(elapsed @ y / (elapsed @ elapsed + 1), abs=2e-4)


@pytest.mark.core
def test_large_offsets_raise_if_the_function_forces_float32(rng):
    def compute_float32_log_likelihood(theta, x):
        return -50 * (ops.cast(x, "float32") - ops.cast(theta, "float32")) ** 2

    x = 1e6 + 0.1 * rng.normal(size=100)
    with pytest.raises(ValueError, match="Subtract large offsets"):
        fit_posterior(compute_float32_log_likelihood, Normal(1, 1e6, 10), x)
    model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1)])
    with pytest.raises(ValueError, match="Subtract large offsets"):
        pmd.weight_posterior(model, x, x - 1e6, "gaussian")


@pytest.mark.core
def test_notes_report_the_numpy_fallback():
    posterior = fit_posterior(lambda theta: -np.square(np.asarray(theta)).sum(1), Normal(2))
    assert "could not be traced" in posterior.notes[0]
    assert posterior.notes[0] in posterior.summary()


@pytest.mark.core
def test_notes_report_a_missing_gradient():
    def compute_log_likelihood(theta):
        return -ops.sum(ops.stop_gradient(theta) ** 2, axis=1)

    posterior = fit_posterior(compute_log_likelihood, Normal(17))
    assert "could not be differentiated" in posterior.notes[0]
    np.testing.assert_allclose(posterior.std(), 3**-0.5, rtol=0.1)


@pytest.mark.core
@pytest.mark.parametrize(
    ("log_likelihood", "message"),
    [
        (lambda theta, x: ops.log(theta) + 0 * x, "NaN"),
        (lambda theta, x: 0 * theta * x - np.inf, "-inf for all"),
        (lambda theta, x: ops.sum(theta * x, axis=1), "Do not sum"),
    ],
)
def test_invalid_output_raises(log_likelihood, message):
    with pytest.raises(ValueError, match=message):
        fit_posterior(log_likelihood, Normal(1), np.ones(10))


def test_broadcasting_across_particles_raises():
    prior = {"a": Normal(), "b": Normal(2)}
    with pytest.raises(ValueError, match="one value for each particle"):
        fit_posterior(lambda theta: theta["a"] + theta["b"][:, 0], prior)


def test_stochastic_function_raises(rng):
    def compute_noisy_log_likelihood(theta):
        return rng.normal(-(np.asarray(theta)[:, 0] ** 2))

    with pytest.raises(ValueError, match="deterministic"):
        fit_posterior(compute_noisy_log_likelihood, Normal(1), num_particles=100)


def test_float64_fallback_leaves_global_floatx_unchanged(rng):
    floatx_by_dtype = {}

    def compute_log_likelihood(theta, timestamps):
        floatx_by_dtype[keras.backend.standardize_dtype(theta.dtype)] = keras.config.floatx()
        return -0.5 * keras.ops.square(timestamps - theta)

    prior = pmd.priors.Normal(1, loc=1.7e9, scale=10.0)
    timestamps = 1.7e9 + rng.normal(size=50)
    pmd.particle_mirror_descent(compute_log_likelihood, prior, timestamps, 200, verbose=0)
    assert floatx_by_dtype["float64"] == "float32"
