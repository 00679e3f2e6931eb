"""Complete stochastic fits of ALMOND, a coverage simulation, and saved models with networks."""

import json

import keras
import numpy as np
import pytest
from almond_helpers import (
    assert_matches_likelihood_maximum_with_large_count,
    compute_answers,
    fit_almond,
    fit_linear,
    make_bimodal_data,
    make_grouped_design,
    make_transform_network,
)
from helpers import ROOT, make_patterns, make_small_vae
from scipy import stats

import keras_pmd as pmd


def test_unadjusted_langevin_recovers_gaussian_with_known_row_scales(rng):
    scale = rng.uniform(0.3, 3, 2000)
    x = rng.normal(rng.normal(5, 1, 2000), scale)
    data = pmd.Observations(x, scale=scale)
    model = fit_almond(data, transform="linear", langevin="unadjusted")
    samples = model.sample_latent(100_000, 0)
    expected = stats.norm.logpdf(x, samples.mean(), np.hypot(samples.std(), scale))
    np.testing.assert_allclose(model.log_prob(data), expected, atol=0.05)
    assert samples.mean() == pytest.approx(5, abs=0.12)
    assert samples.std() == pytest.approx(1, abs=0.12)


def test_two_stages_reach_maximum_with_one_large_count(rng):
    assert_matches_likelihood_maximum_with_large_count("mala", rng)


@pytest.mark.core
def test_two_stages_reach_maximum_with_groups_of_unequal_precision(rng):
    groups = np.repeat(np.arange(60), 5)
    fixed = np.column_stack([np.ones(300), groups % 2, rng.normal(size=300)])
    exposure = np.where(groups % 3, 1, 1e5)
    rates = np.exp(fixed @ [0, 1, 0.5] + rng.normal(size=60)[groups])
    counts = rng.poisson(rates * exposure)
    data = pmd.Observations(counts, exposure=exposure, groups=groups, fixed=fixed)
    exact = fit_linear(data, "poisson", langevin="auto")
    stochastic = fit_linear(data, "poisson", langevin="mala")
    assert stochastic.log_prob(data).sum() > exact.log_prob(data).sum() - 0.1
    differences = np.abs(stochastic.fixed_effects - exact.fixed_effects)
    assert (differences < 0.3 * exact.standard_errors).all()
    assert 0.5 < stochastic.acceptance_rates.mean() < 0.9


def test_two_stages_recover_two_modes():
    x, u = make_bimodal_data()
    model = fit_almond(x, langevin="mala")
    assert stats.wasserstein_distance(model.sample_latent(200_000, seed=0)[:, 0], u) < 0.2
    assert model.log_prob(x).sum() > fit_almond(x).log_prob(x).sum() - 1


def test_selection_detects_skewness_in_three_dimensions(rng):
    u = rng.gamma(2, size=(1500, 1)) + rng.normal(0, 0.3, (1500, 3))
    model = fit_almond(u + rng.normal(size=u.shape), 3)
    samples = model.sample_latent(20_000, 0)
    assert next(iter(model.scores)) != "linear"
    assert np.mean([stats.wasserstein_distance(samples[:, j], u[:, j]) for j in range(3)]) < 0.15


def test_seed_determines_initial_weights(rng):
    x = rng.exponential(2, 200) + rng.normal(size=200)
    samples = []
    for global_seed in (1, 2):
        keras.utils.set_random_seed(global_seed)
        samples.append(fit_almond(x, langevin=None).sample_latent(5, 0))
    np.testing.assert_array_equal(*samples)


def test_custom_transform_recovers_binomial_rates(rng, tmp_path):
    rates = rng.beta(2, 5, 1500)
    trials = rng.integers(5, 40, 1500)
    data = pmd.Observations(rng.binomial(trials, rates), total_count=trials)
    model = pmd.ALMOND(1, "binomial", transform=make_transform_network(), seed=0)
    epoch_logs = []
    callback = keras.callbacks.LambdaCallback(on_epoch_end=lambda _, logs: epoch_logs.append(logs))
    history = model.fit(data, verbose=0, callbacks=[callback])
    assert stats.wasserstein_distance(model.sample_latent(20_000, 0)[:, 0], rates) < 0.02
    assert len(epoch_logs) == len(history.epoch)
    assert {"acceptance", "val_loss"} <= epoch_logs[-1].keys()

    model.save(tmp_path / "custom.keras")
    loaded = keras.saving.load_model(tmp_path / "custom.keras")
    samples = model.sample_latent(100_000, 0)[:, 0]
    weights = stats.binom.pmf(3, 10, samples)
    expected = np.quantile(samples, [0.05, 0.95], weights=weights, method="inverted_cdf")
    interval = loaded.predict_interval(pmd.Observations([3], total_count=10))
    np.testing.assert_allclose(np.ravel(interval), expected, atol=0.01)


def test_residual_network_fits_curved_manifold(rng, tmp_path):
    t = rng.normal(size=600)
    x = np.column_stack([2 * t, np.cos(2 * t) * 2]) + rng.normal(0, 0.3, (600, 2))
    model = pmd.ALMOND(1, pmd.likelihoods.Gaussian(0.3), seed=0)
    is_network_round = []

    def stop_after_three_network_rounds(epoch, logs):
        is_network_round.append("val_loss" in logs)
        model.stop_training = sum(is_network_round) == 3

    callback = keras.callbacks.LambdaCallback(on_epoch_end=stop_after_three_network_rounds)
    model.fit(x, verbose=0, callbacks=[callback])
    u = model.sample_latent(2000, 0)
    assert "network" in model.summary()
    assert np.median(np.abs(u[:, 1] - 2 * np.cos(u[:, 0]))) < 0.15
    model.save(tmp_path / "curve.keras")
    loaded = keras.saving.load_model(tmp_path / "curve.keras")
    np.testing.assert_array_equal(loaded.sample_latent(2000, 0), u)


def test_wide_linear_model_matches_probabilistic_pca(rng):
    x = rng.normal(size=(300, 2)) @ rng.normal(size=(2, 40)) + rng.normal(0, 0.5, (300, 40))
    model = fit_linear(x, pmd.likelihoods.Gaussian(shared=True), latent_dim=2)
    eigenvalues, eigenvectors = np.linalg.eigh(np.cov(x.T, bias=True))
    eigenvalues[:-2] = eigenvalues[:-2].mean()
    covariance = eigenvectors * eigenvalues @ eigenvectors.T
    expected = stats.multivariate_normal(x.mean(0), covariance).logpdf(x)
    assert model.likelihood.scale == pytest.approx(eigenvalues[0] ** 0.5, rel=0.02)
    assert model.log_prob(x, verbose=0).mean() == pytest.approx(expected.mean(), abs=0.15)


@pytest.mark.core
def test_from_vae_refines_copy_and_keeps_original(tmp_path):
    vae = make_small_vae()
    x = make_patterns(300)
    vae.fit(x, epochs=3, verbose=0)
    initial_log_prob = vae.log_prob(x)
    model = pmd.ALMOND.from_vae(vae, seed=0)
    np.testing.assert_allclose(model.log_prob(x), initial_log_prob, rtol=1e-5)
    model.fit(x, verbose=0)
    model.save(tmp_path / "refined.keras")
    loaded = keras.saving.load_model(tmp_path / "refined.keras")
    assert loaded.log_prob(x).mean() > initial_log_prob.mean() + 0.5
    np.testing.assert_array_equal(vae.log_prob(x), initial_log_prob)
    assert np.abs(model.predict(x) - x).mean() < 0.2


@pytest.mark.parametrize("name", ["gaussian", "poisson"])
def test_intervals_have_nominal_coverage(name, rng):
    effects_covered = []
    latent_covered = []
    for _ in range(600):  # the coverage then has a standard error of 0.008
        groups, fixed, u, eta = make_grouped_design(rng, num_groups=60, group_size=10)
        y = rng.normal(eta) if name == "gaussian" else rng.poisson(np.exp(eta))
        data = pmd.Observations(y, groups=groups, fixed=fixed)
        model = fit_linear(data, name)
        if len(latent_covered) < 200:
            lower, upper = model.predict_interval(data, level=0.9)
            latent_covered.append((lower[:, 0] < u) & (u < upper[:, 0]))
        errors = np.abs(model.fixed_effects - [0.5, 1, -0.5])
        effects_covered.append(errors < 1.645 * model.standard_errors)
    assert 0.87 < np.mean(effects_covered) < 0.93
    assert 0.87 < np.mean(latent_covered) < 0.93


@pytest.mark.parametrize(
    "name",
    ["keras_likelihood", "keras_likelihood_residual", "custom_transform_mixed", "resaved_format_1"],
)
@pytest.mark.parametrize("format_version", [3, 4])
def test_saved_network_model_gives_all_recorded_answers(name, format_version):
    path = ROOT / f"tests/saved/format_{format_version}/almond/{name}.keras"
    record = json.loads(path.with_suffix(".json").read_text())
    answers = compute_answers(keras.saving.load_model(path), record["inputs"])
    assert answers["labels"] == record["labels"]
    for key, expected in record["numbers"].items():
        actual = answers["numbers"][key]
        np.testing.assert_allclose(actual, expected, rtol=1e-3, atol=0.02, err_msg=key)
