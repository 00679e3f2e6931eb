"""`Mixture` densities and samples, compared with SciPy and TensorFlow Probability."""

import numpy as np
import pytest
from helpers import to_array
from keras import ops
from scipy import special, stats

from keras_pmd import kernels
from keras_pmd.distributions.mixture import Mixture


@pytest.mark.core
@pytest.mark.parametrize("convert", [np.asarray, ops.array], ids=["numpy", "tensor"])
def test_log_prob_matches_scipy_for_narrow_components_far_from_origin(convert, rng):
    # 12 components in 8 dimensions select the matrix product, which is prone to cancellation.
    means = rng.normal(100, 10, (3, 12, 8)).astype("float32")
    scales = np.exp(rng.uniform(-7, 0, means.shape)).astype("float32")
    z = means + scales * rng.normal(size=means.shape).astype("float32")
    log_weights = special.log_softmax(rng.normal(size=(3, 12)), axis=1).astype("float32")
    components = stats.norm(means[:, None].astype(float), scales[:, None])
    component_log_probs = components.logpdf(z[:, :, None]).sum(-1)
    expected = special.logsumexp(component_log_probs + log_weights[:, None], axis=-1)

    mixture = Mixture(convert(log_weights), convert(means), convert(scales))
    np.testing.assert_allclose(to_array(mixture.log_prob(convert(z))), expected, atol=1e-3)


@pytest.mark.parametrize("kernel", ["gaussian", "laplace", "student_t"])
def test_mixture_matches_converted_tfp_distribution(kernel, rng, tfd):
    mixture = Mixture(
        log_weights=special.log_softmax(rng.normal(size=(4, 3)), axis=1).astype("float32"),
        means=rng.normal(size=(4, 3, 2)).astype("float32"),
        scales=rng.uniform(0.5, 2, (4, 3, 2)).astype("float32"),
        kernel=kernels.get(kernel),
    )
    reference = mixture.to_tfp()
    samples = mixture.sample(20_000, seed=0)
    z = samples[:, 0]
    assert isinstance(reference, tfd.MixtureSameFamily)
    np.testing.assert_allclose(mixture.log_prob(z), reference.log_prob(z), rtol=1e-4)
    np.testing.assert_allclose(samples.mean(1), reference.mean(), atol=0.08)
    np.testing.assert_allclose(samples.std(1), reference.stddev(), rtol=0.06)
