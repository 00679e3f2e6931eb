"""The transform and the likelihood of a numeric column."""

import numpy as np
import pytest
from helpers import to_array
from keras import ops
from scipy import stats

from keras_pmd.tables.binned import MIN_NOISE_STD, Binned
from keras_pmd.tables.transform import ColumnTransform


@pytest.mark.parametrize(("factor", "shift"), [(1, 0), (1e-9, 0), (-3.7, 1e9), (1e30, 0)])
def test_column_transform_is_affine_invariant(factor, shift, rng):
    for x, expected_scale, step in [
        (rng.normal(size=500), "linear", 0),
        (rng.lognormal(0, 2, 500), "log", 0),
        (np.append(rng.normal(size=500), 1e6), "log", 0),
        (5.0 * rng.poisson(3, 500), "linear", 5),
    ]:
        rescaled = factor * x + shift
        transform = ColumnTransform.fit(rescaled)
        assert transform.scale == expected_scale
        assert transform.step == pytest.approx(step * abs(factor))
        standardized = np.sign(factor) * transform.transform(rescaled)
        np.testing.assert_allclose(standardized, ColumnTransform.fit(x).transform(x), atol=1e-3)


@pytest.mark.core
@pytest.mark.parametrize("scale", ["linear", "log"])
def test_binned_likelihood_of_counts_matches_scipy_and_is_normalized(scale, rng):
    transform = ColumnTransform.fit(rng.negative_binomial(1, 0.1, 500).astype(float), scale)
    likelihood = Binned.from_transforms([transform])
    location = -0.5
    std = 0.4
    counts = np.arange(20_000.0)
    reference = stats.logistic(location, (std + MIN_NOISE_STD) * 3**0.5 / np.pi)
    expected_pmf = -np.diff(reference.sf(transform.transform(counts + 0.5)), prepend=1)

    output = [ops.full((1, 1, 1), value) for value in (location, std)]
    standardized = ops.array(transform.transform(counts)[:, None], "float32")
    log_prob = to_array(likelihood.log_prob(standardized, output))
    np.testing.assert_allclose(log_prob[:200, 0], np.log(expected_pmf[:200]), rtol=1e-4, atol=1e-3)
    assert np.exp(log_prob).sum() == pytest.approx(1, abs=1e-3)

    sample_count = 20_000
    repeated_output = [np.full((sample_count, 1), value, "float32") for value in (location, std)]
    samples = likelihood.sample(repeated_output, rng)[:, 0]
    sampled_counts = transform.round_to_grid(transform.inverse_transform(samples)).astype(int)
    frequencies = np.bincount(sampled_counts) / sample_count
    np.testing.assert_allclose(frequencies[:10], expected_pmf[:10], atol=0.01)

    point_estimate = to_array(likelihood.compute_point_estimate(likelihood.mean(output)))
    mean = transform.inverse_transform(point_estimate).item()
    assert mean == pytest.approx(expected_pmf @ counts, rel=0.06)
