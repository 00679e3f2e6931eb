"""`ParticleReshape`, `MixtureHead` and `MixtureSampler`."""

import json

import keras
import numpy as np
import pytest
from helpers import ROOT, to_array
from scipy import stats

import keras_pmd as pmd

pytestmark = pytest.mark.core


def test_particle_reshape_puts_particles_on_axis_one():
    x = np.arange(24, dtype="float32").reshape(2, 12)
    np.testing.assert_array_equal(to_array(pmd.ParticleReshape(4)(x)), x.reshape(2, 4, 3))


def test_particle_reshape_rejects_indivisible_width():
    with pytest.raises(ValueError, match="divides the width"):
        pmd.ParticleReshape(5)(keras.Input((12,)))


def test_mixture_head_initializes_distinct_means(rng):
    mean, log_var = pmd.MixtureHead(3, 5)(rng.normal(size=(7, 4)))
    assert tuple(mean.shape) == tuple(log_var.shape) == (7, 5, 3)
    assert to_array(mean).std(1).min() > 0


def test_mixture_head_rejects_excessive_particle_count():
    with pytest.raises(ValueError, match="limited to 1,024"):
        pmd.MixtureHead(2, 10**6)


@pytest.mark.parametrize(
    ("kernel", "reference"),
    [("gaussian", stats.norm), ("laplace", stats.laplace), ("student_t", stats.t(5))],
)
def test_kernel_samples_and_log_prob_match_scipy(kernel, reference):
    scale = 3
    mean = np.full((2000, 3, 4), 2, "float32")
    log_var = np.full_like(mean, np.log(scale**2))
    samples = to_array(pmd.MixtureSampler(kernel, seed=1)([mean, log_var]))
    noise = (samples - mean) / scale
    for particle in range(3):
        assert stats.kstest(noise[:, particle].ravel(), reference.cdf).pvalue > 1e-3
    log_prob = to_array(pmd.kernels.get(kernel).log_prob(noise))
    np.testing.assert_allclose(log_prob, reference.logpdf(noise), atol=1e-4)


def test_sampler_accepts_mean_and_log_var_as_separate_arguments(rng):
    mean, log_var = rng.normal(size=(2, 5, 3, 2)).astype("float32")
    expected = pmd.MixtureSampler(seed=0)([mean, log_var])
    actual = pmd.MixtureSampler(seed=0)(mean, log_var)
    np.testing.assert_array_equal(to_array(actual), to_array(expected))


def test_head_with_current_defaults_reproduces_weights_saved_with_older_ones(tmp_path):
    directory = ROOT / "tests/saved/format_3/layers"
    expected = json.loads((directory / "mixture_head.json").read_text())
    inputs = keras.Input((3,))
    model = keras.Model(inputs, pmd.MixtureHead(8, 2)(inputs))
    model.load_weights(directory / "mixture_head.weights.h5")
    np.testing.assert_allclose([to_array(a) for a in model(np.eye(3))], expected, atol=1e-5)

    weights = model.get_weights()
    model.save_weights(tmp_path / "head.weights.h5")
    model.load_weights(tmp_path / "head.weights.h5")
    np.testing.assert_equal(model.get_weights(), weights)
