"""Fits by the exact likelihood, compared with closed forms, direct integration and statsmodels."""

import keras
import numpy as np
import pytest
import statsmodels.api as sm
from almond_helpers import (
    assert_matches_likelihood_maximum_with_large_count,
    compute_latent_std,
    fit_almond,
    fit_linear,
    make_bimodal_data,
    make_grouped_design,
)
from scipy import optimize, special, stats
from statsmodels.tools.numdiff import approx_hess

import keras_pmd as pmd
from keras_pmd.almond.data.initialization import compute_initial_estimate
from keras_pmd.almond.data.observations import convert_observations
from keras_pmd.almond.data.standardization import standardize_table
from keras_pmd.almond.exact.marginal import MarginalLikelihood
from keras_pmd.almond.latent.distribution import LatentDistribution, ModelParameters
from keras_pmd.almond.latent.families import make_link


@pytest.mark.parametrize("name", ["gaussian", "poisson", "negative_binomial", "bernoulli"])
@pytest.mark.parametrize("is_mixed", [False, True])
def test_exact_gradient_matches_finite_differences(name, is_mixed, rng):
    x = rng.poisson(2, 60).clip(0, 1 if name == "bernoulli" else 9).astype(float)
    x[7] = np.nan
    design = rng.normal(size=(60, 3))
    data = pmd.Observations(x, groups=rng.integers(12, size=60), fixed=design, random=design[:, :2])
    likelihood = pmd.likelihoods.get(name)
    table = convert_observations(
        data if is_mixed else x.reshape(30, 2), likelihood, allow_missing=True
    )
    link = make_link(likelihood)
    blocks = standardize_table(table, link, compute_initial_estimate(table, link).standardization)
    marginal = MarginalLikelihood(blocks, link, output_dim=2)
    gaussian = LatentDistribution.from_gaussian(np.eye(2), np.zeros(2))
    skewed = gaussian._replace(skew=np.ones(2), tails=np.zeros(2))
    mixture = gaussian._replace(logits=np.zeros(2), means=np.eye(2), scales=np.ones((2, 2)))
    effects = np.zeros(int(is_mixed))
    log_noise = np.zeros(link.count_noise_parameters(table.layout.num_columns))
    for distribution in (skewed, mixture):
        template = ModelParameters(distribution, effects, log_noise)
        vector = template.to_vector() + rng.normal(0, 0.1, len(template.to_vector()))
        chunks = marginal.iterate_scores(template.from_vector(vector), level=2)
        gradient = sum(scores.sum(1) for *_, scores in chunks)
        log_likelihoods = [
            [
                marginal.compute_log_probs(template.from_vector(vector + sign * step), 2).sum()
                for sign in (-1, 1)
            ]
            for step in 1e-4 * np.eye(len(vector))
        ]
        np.testing.assert_allclose(gradient, np.diff(log_likelihoods)[:, 0] / 2e-4, atol=1e-3)


@pytest.mark.parametrize("name", ["poisson", "binomial", "negative_binomial"])
def test_generalized_mixed_model_matches_direct_integration(name, rng):
    groups, fixed, _, true_eta = make_grouped_design(rng)
    if name == "binomial":
        y = rng.binomial(7, special.expit(true_eta))
        data = pmd.Observations(y, groups=groups, fixed=fixed, total_count=7)
    else:
        y = rng.negative_binomial(3, 3 / (3 + np.exp(true_eta)))
        data = pmd.Observations(y, groups=groups, fixed=fixed)
    z = np.linspace(-6, 6, 161)

    def compute_loss(theta):
        eta = (fixed @ theta[:3])[:, None] + theta[3] * z
        if name == "negative_binomial":
            terms = stats.nbinom.logpmf(y[:, None], theta[4], theta[4] / (theta[4] + np.exp(eta)))
        elif name == "binomial":
            terms = stats.binom.logpmf(y[:, None], 7, special.expit(eta))
        else:
            terms = stats.poisson.logpmf(y[:, None], np.exp(eta))
        log_joint = terms.reshape(30, 6, -1).sum(1) + stats.norm.logpdf(z) + np.log(z[1] - z[0])
        return -special.logsumexp(log_joint, axis=1).sum()

    model = fit_linear(data, name)
    dispersion = getattr(model.likelihood, "dispersion", [])
    theta = np.r_[model.fixed_effects, compute_latent_std(model), dispersion]
    loss = compute_loss(theta)
    assert model.log_prob(data).sum() == pytest.approx(-loss, abs=1e-4)
    assert optimize.minimize(compute_loss, theta, options={"maxiter": 5}).fun > loss - 1e-4
    expected_errors = np.sqrt(np.diag(np.linalg.inv(approx_hess(theta, compute_loss))))
    np.testing.assert_allclose(model.standard_errors, expected_errors[:3], rtol=0.01)


@pytest.mark.core
def test_linear_mixed_model_matches_statsmodels(rng):
    groups = rng.permutation(np.repeat(np.arange(40), [*rng.integers(2, 9, 39), 150]))
    fixed = sm.add_constant(rng.normal([0, 2000], [1, 10], (len(groups), 2)))
    effects = (rng.normal(size=(40, 2)) @ [[20, 3], [0, 8]])[groups]
    y = fixed @ [100, 10, 0.5] + np.vecdot(fixed[:, :2], effects) + rng.normal(0, 10, len(groups))
    data = pmd.Observations(y, groups=groups.astype(str), fixed=fixed, random=fixed[:, :2])
    model = fit_linear(data, latent_dim=2)
    expected = sm.MixedLM(y, fixed, data.groups, data.random).fit(reml=False)
    assert (np.abs(model.fixed_effects - expected.fe_params) < 0.2 * expected.bse_fe).all()
    assert model.log_prob(data).sum() == pytest.approx(expected.llf, abs=0.15)
    assert model.likelihood.scale[0] ** 2 == pytest.approx(expected.scale, rel=0.03)
    expected_effects = list(expected.random_effects.values())
    np.testing.assert_allclose(model.predict(data), expected_effects, atol=1.5)


@pytest.mark.core
@pytest.mark.parametrize("noise_std", [1.0, 0.1, 1e-5])
def test_balanced_design_matches_closed_form_at_any_precision(noise_std, rng):
    y = 5 + rng.normal(size=(40, 1)) + rng.normal(0, noise_std, (40, 8))
    model = fit_linear(pmd.Observations(y.ravel(), groups=np.arange(320) // 8, fixed=np.ones(320)))
    within = y.var(1, ddof=1).mean()
    between = y.mean(1).var()
    actual = [
        *model.fixed_effects,
        *model.standard_errors,
        compute_latent_std(model),
        *model.likelihood.scale,
    ]
    expected = [y.mean(), np.sqrt(between / 40), np.sqrt(between - within / 8), np.sqrt(within)]
    np.testing.assert_allclose(actual, expected, rtol=1e-3)


def test_fit_is_invariant_to_affine_transform_of_data():
    x, _ = make_bimodal_data()
    expected = fit_almond(x, 1, pmd.likelihoods.Gaussian(scale=1.0)).sample_latent(50_000, 0)
    transformed = fit_almond(1e6 + 1e-3 * x, 1, pmd.likelihoods.Gaussian(scale=1e-3))
    actual = (transformed.sample_latent(50_000, 0) - 1e6) * 1e3
    assert stats.wasserstein_distance(actual[:, 0], expected[:, 0]) < 0.08


@pytest.mark.parametrize("offset, unit", [(1.7e9, 60), (1.7e18, 1e12), (0, 1e-9)])
def test_fit_is_invariant_to_affine_transform_of_covariate(offset, unit, rng):
    groups, fixed, _, eta = make_grouped_design(rng)
    y = eta + rng.normal(size=30)[groups] * fixed[:, 2] + rng.normal(size=180)
    results = []
    for design in (fixed, fixed * [1, 1, unit] + [0, 0, offset]):
        data = pmd.Observations(y, groups=groups, fixed=design, random=design[:, ::2])
        model = fit_linear(data, latent_dim=2)
        slope = np.array([model.fixed_effects[2], model.standard_errors[2]]) * np.ptp(design[:, 2])
        results.append([*slope, *model.likelihood.scale, model.log_prob(data).sum()])
    np.testing.assert_allclose(*results, rtol=1e-3)


@pytest.mark.parametrize("first_scale", [1e-3, 1e-6, 1e-12, 1e6])
def test_row_of_extreme_precision_does_not_dominate_fit(first_scale, rng):
    scale = np.r_[first_scale, np.full(199, 0.5)]
    x = rng.normal(rng.normal(0, 2, 200), scale)
    expected = optimize.minimize(
        lambda theta: -stats.norm.logpdf(x, theta[0], np.hypot(theta[1], scale)).sum(), [0, 1]
    )
    model = fit_almond(pmd.Observations(x, scale=scale))
    assert compute_latent_std(model) == pytest.approx(expected.x[1], rel=1e-3)


def test_exact_fit_reaches_maximum_with_one_large_count(rng):
    assert_matches_likelihood_maximum_with_large_count("auto", rng)


def test_fit_recovers_poisson_rates_with_exposure(rng):
    rates = rng.gamma(2, 0.01, 1500)
    exposure = rng.uniform(50, 500, 1500)
    data = pmd.Observations(rng.poisson(rates * exposure), exposure=exposure)
    samples = fit_almond(data, 1, "poisson").sample_latent(20_000, 0)[:, 0]
    assert stats.wasserstein_distance(samples, rates) < 0.1 * rates.std()


def test_sparse_effects_reach_likelihood_of_two_gaussians(rng):
    x = rng.normal(0, 2, 5000) * (rng.random(5000) < 0.07) + rng.normal(size=5000)

    def compute_loss(theta):
        densities = stats.norm.pdf(x[:, None], 0, np.hypot(1, theta[:2]))
        return -np.log(densities @ special.softmax([0, theta[2]])).sum()

    expected = -optimize.minimize(compute_loss, [0.1, 2, -2]).fun
    assert fit_almond(x).log_prob(x).sum() > expected - 1


def test_selection_on_subsample_keeps_rare_mode(rng):
    u = rng.normal(8 * (np.arange(20_000) < 20), 1)
    model = fit_almond(u + rng.normal(size=len(u)))
    assert (model.sample_latent(10**6, 0) > 5).mean() == pytest.approx(1e-3, rel=0.2)


def test_zero_variance_is_valid_fit(rng):
    y = rng.normal(size=(12, 5))
    y = (y - 0.8 * y.mean(1, keepdims=True)).ravel()
    data = pmd.Observations(y, groups=np.arange(60) // 5, fixed=np.ones(60))
    model = fit_linear(data)
    assert not model.sample_latent(10).any()
    assert "valid fit" in model.summary()
    np.testing.assert_allclose(model.standard_errors, y.std() / np.sqrt(60), rtol=1e-3)
    # The uncertainty of the variance leaves both signs equally probable.
    np.testing.assert_allclose(model.tail_probability(data), 0.5, atol=1e-6)


def test_callbacks_see_each_candidate_and_can_stop_fit():
    x, _ = make_bimodal_data()
    model = pmd.ALMOND(seed=0)
    stds = []

    def record_std_and_stop(epoch, logs):
        stds.append(model.sample_latent(5000, 0).std())
        model.stop_training = epoch == 1

    model.fit(x, callbacks=[keras.callbacks.LambdaCallback(on_epoch_end=record_std_and_stop)])
    np.testing.assert_allclose(stds, [np.sqrt(x.var() - 1)] * 2, rtol=0.1)
    assert "stopped by a callback" in model.summary()


def test_fit_does_not_modify_likelihood_argument(rng):
    groups, _, _, eta = make_grouped_design(rng)
    likelihood = pmd.likelihoods.Gaussian()
    model = fit_linear(pmd.Observations(rng.normal(eta, 5), groups=groups), likelihood)
    assert not likelihood.weights
    assert model.likelihood.scale == pytest.approx(5, rel=0.15)
