"""Likelihood densities, means and samples, compared with SciPy."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import pytest
from helpers import to_array
from keras import ops
from scipy import special, stats

from keras_pmd import likelihoods

pytestmark = pytest.mark.core


class FamilyCase(NamedTuple):
    """A family, and the SciPy distribution that it must match."""

    make_family: Callable
    inverse_link: Callable  # maps standard normal samples to valid decoder outputs
    make_reference: Callable  # maps decoder outputs to a frozen SciPy distribution


def make_negative_binomial_reference(mean, dispersion):
    return stats.nbinom(dispersion, dispersion / (dispersion + mean))


def make_negative_binomial_case(dispersion):
    return FamilyCase(
        make_family=lambda: likelihoods.NegativeBinomial(dispersion),
        inverse_link=lambda noise: np.exp(noise + 2),
        make_reference=lambda mean: make_negative_binomial_reference(mean, dispersion),
    )


FAMILY_CASES = {
    "bernoulli": FamilyCase(likelihoods.Bernoulli, special.expit, stats.bernoulli),
    "gaussian": FamilyCase(
        make_family=lambda: likelihoods.Gaussian(scale=0.3),
        inverse_link=lambda noise: noise,
        make_reference=lambda mean: stats.norm(mean, 0.3),
    ),
    "student_t": FamilyCase(
        make_family=lambda: likelihoods.StudentT(degrees_of_freedom=5, scale=0.3),
        inverse_link=lambda noise: noise,
        make_reference=lambda mean: stats.t(5, mean, 0.3),
    ),
    "log_normal": FamilyCase(
        make_family=lambda: likelihoods.LogNormal(scale=0.3),
        inverse_link=lambda noise: 9 * noise,
        make_reference=lambda location: stats.lognorm(0.3, scale=np.exp(location)),
    ),
    "poisson": FamilyCase(likelihoods.Poisson, np.exp, stats.poisson),
    "poisson_large_rate": FamilyCase(
        make_family=likelihoods.Poisson,
        inverse_link=lambda noise: 1e6 + 100 * noise,
        make_reference=stats.poisson,
    ),
    "binomial": FamilyCase(
        make_family=lambda: likelihoods.Binomial(total_count=40),
        inverse_link=special.expit,
        make_reference=lambda probability: stats.binom(40, probability),
    ),
    "negative_binomial_0.3": make_negative_binomial_case(dispersion=0.3),
    "negative_binomial_20": make_negative_binomial_case(dispersion=20),
    "negative_binomial_1e8": make_negative_binomial_case(dispersion=1e8),
}


@pytest.mark.parametrize("case", FAMILY_CASES.values(), ids=FAMILY_CASES)
def test_family_matches_scipy_with_missing_values(case, rng):
    family = case.make_family()
    output = case.inverse_link(rng.normal(size=(7, 5))).astype("float32")
    reference = case.make_reference(output.astype(float))
    x = reference.rvs(random_state=0).astype("float32")
    compute_log_density = reference.logpmf if hasattr(reference, "logpmf") else reference.logpdf
    log_densities = compute_log_density(x[:, None].astype(float))
    family.build_for_data(x)
    x[0, :2] = np.nan
    log_densities[0, :, :2] = 0
    expected = log_densities.sum(-1)

    log_prob = family.log_prob(ops.array(x), ops.array(output)[None], missing=True)
    np.testing.assert_allclose(to_array(log_prob), expected, rtol=1e-4, atol=1e-3)
    pairwise = family.compute_pairwise_log_prob(ops.array(x), ops.array(output), missing=True)
    np.testing.assert_allclose(to_array(pairwise), expected, rtol=1e-3, atol=2e-2)

    samples = family.sample(np.repeat(output[:1], 4000, axis=0), rng)
    mean_error = np.abs(samples.mean(0, dtype=float) - reference.mean()[0])
    assert (mean_error < 0.1 * reference.std()[0]).all()


@pytest.mark.parametrize("dispersion", [None, 2.0])
def test_zero_inflated_family_matches_scipy(dispersion, rng):
    inflation = np.array([0, 0.3, 0.9])
    rates = np.exp(rng.normal(1, 2, (6, 3)))
    if dispersion is None:
        family = likelihoods.ZeroInflatedPoisson(inflation)
        reference = stats.poisson(rates)
    else:
        family = likelihoods.ZeroInflatedNegativeBinomial(dispersion, inflation)
        reference = make_negative_binomial_reference(rates, dispersion)
    x = reference.rvs(random_state=0) * (rng.random(rates.shape) < 0.5)
    with np.errstate(divide="ignore"):
        zero_log_prob = np.log(inflation * (x[:, None] == 0))
    count_log_prob = np.log1p(-inflation) + reference.logpmf(x[:, None])
    expected = np.logaddexp(zero_log_prob, count_log_prob).sum(-1)

    pairwise = family.compute_pairwise_log_prob(
        ops.array(x, "float32"), ops.array(rates, "float32")
    )
    np.testing.assert_allclose(to_array(pairwise), expected, rtol=1e-4)

    expected_mean = 5 * (1 - inflation)
    samples = family.sample(np.full((20_000, 3), 5.0), rng)
    np.testing.assert_allclose(samples.mean(0), expected_mean, atol=0.1)
    mean = to_array(family.mean(ops.full((1, 3), 5.0)))
    np.testing.assert_allclose(mean[0], expected_mean, rtol=1e-5)


def test_multinomial_matches_scipy_for_small_and_large_totals(rng):
    probabilities = rng.dirichlet(np.ones(5), 4)
    counts = rng.multinomial([0, 1, 40, 10**6], probabilities)
    expected = [stats.multinomial.logpmf(row, row.sum(), probabilities) for row in counts]
    family = likelihoods.Multinomial(total_count=40)
    x = ops.array(counts, "float32")
    output = ops.array(probabilities, "float32")
    family.build_for_data(x)

    log_prob = family.log_prob(x, output[None])
    np.testing.assert_allclose(to_array(log_prob), expected, rtol=1e-4, atol=0.02)
    pairwise = family.compute_pairwise_log_prob(x[:3], output)
    np.testing.assert_allclose(to_array(pairwise), expected[:3], rtol=1e-4, atol=1e-3)

    samples = family.sample(np.tile(probabilities[0], (4000, 1)), rng)
    assert (samples.sum(1) == 40).all()
    assert np.abs(samples.mean(0) - 40 * probabilities[0]).max() < 0.2


@pytest.mark.parametrize("encoding", ["labels", "labels_with_axis", "one_hot"])
def test_categorical_log_prob_is_independent_of_encoding(encoding, rng):
    logits = rng.normal(size=(4, 1, 3, 5)).astype("float32")
    labels = rng.integers(5, size=(4, 3))
    one_hot = np.eye(5)[labels]
    expected = (one_hot[:, None] * special.log_softmax(logits, axis=-1)).sum((2, 3))
    encodings = {"labels": labels, "labels_with_axis": labels[..., None], "one_hot": one_hot}
    x = ops.array(encodings[encoding], "float32")

    family = likelihoods.Categorical(from_logits=True)
    family.bind_output_shapes(x, logits, leading=2)
    log_prob = family.log_prob(x, ops.array(logits))
    np.testing.assert_allclose(to_array(log_prob), expected, rtol=1e-5)


def test_categorical_shape_check_does_not_change_encoding():
    family = likelihoods.Categorical()
    family.check_shapes(row_shape=(3,), output_shapes=[(3, 5)])
    assert family.num_labels is None
    family.configure_for_shapes(row_shape=(3,), output_shapes=[(3, 5)])
    assert family.num_labels == 5


def test_built_categorical_rejects_different_encoding():
    labels = np.zeros((4, 3))
    output = np.zeros((4, 3, 5))
    family = likelihoods.Categorical()
    family.bind_output_shapes(labels, output)
    family.build_for_data(labels)
    with pytest.raises(ValueError, match="integer labels from 0 to 4.* Received: .*one-hot"):
        family.bind_output_shapes(np.zeros_like(output), output)
    assert family.num_labels == 5
