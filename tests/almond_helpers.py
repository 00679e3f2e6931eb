"""Helpers that the ALMOND tests and the recorder of its saved models share."""

import re

import keras
import numpy as np
import pandas as pd
import pytest
from keras import layers
from scipy import optimize, stats

import keras_pmd as pmd


def fit_almond(x, *args, **options):
    model = pmd.ALMOND(*args, seed=0, **options)
    model.fit(x, verbose=0)
    return model


def fit_linear(x, likelihood="gaussian", latent_dim=1, **options):
    return fit_almond(x, latent_dim, likelihood, transform="linear", **options)


def make_transform_network(hidden_units=8):
    return keras.Sequential(
        [keras.Input((1,)), layers.Dense(hidden_units, "tanh"), layers.Dense(1)]
    )


def make_bimodal_data():
    """Return 1000 observations with unit Gaussian noise, and their bimodal latent values."""
    rng = np.random.default_rng(5)
    u = rng.normal(3 * (rng.random(1000) < 0.6), 0.5)
    return u + rng.normal(size=1000), u


def make_grouped_design(rng, num_groups=30, group_size=6):
    """Return groups, a design, random intercepts, and the predictor for β = (0.5, 1, −0.5)."""
    groups = np.repeat(np.arange(num_groups), group_size)
    u = rng.normal(0, 1, num_groups)
    fixed = np.column_stack([np.ones(len(groups)), groups % 2, rng.normal(size=len(groups))])
    return groups, fixed, u, fixed @ [0.5, 1, -0.5] + u[groups]


def make_observations(inputs):
    """Build `Observations` from JSON data, in which a dict of columns denotes a DataFrame."""
    return pmd.Observations(
        **{
            name: pd.DataFrame(value) if isinstance(value, dict) else np.array(value)
            for name, value in inputs.items()
        }
    )


def compute_answers(model, inputs):
    """Return the numbers and the labels that a fitted model gives for `inputs`, as JSON data."""
    data = make_observations(inputs)
    summary = model.summary(print_fn=lambda text: None)
    prediction = model.predict(data, verbose=0)
    numbers = {
        "log_prob": model.log_prob(data, verbose=0),
        "encode": model.encode(data, verbose=0),
        "predict": prediction,
        "predict_interval": model.predict_interval(data, verbose=0),
        "sample_latent": model.sample_latent(3, seed=0),
        "fixed_effects": model.fixed_effects,
        "scores": list(model.scores.values()),
        "summary": re.findall(r"-?\d+\.?\d*(?:e[-+]\d+)?", summary),
    }
    for name in ("scale", "dispersion"):
        if hasattr(model.likelihood, name):
            numbers[name] = getattr(model.likelihood, name)
    labels = {"candidates": list(model.scores)}
    if isinstance(prediction, pd.DataFrame):
        labels["groups"] = list(prediction.index)
        labels["latent"] = list(prediction.columns)
        labels["fixed_effects"] = list(model.fixed_effects.index)
    numbers = {name: np.asarray(value, float).tolist() for name, value in numbers.items()}
    return {"numbers": numbers, "labels": labels}


def compute_latent_std(model):
    """Return the standard deviation of a scalar Gaussian U."""
    return np.ptp(model.decode([[0.0], [1.0]]))


def assert_matches_likelihood_maximum_with_large_count(langevin, rng):
    """Fit Poisson counts with one outlier of 10⁶, and compare with a direct maximization."""
    counts = np.append(rng.poisson(np.exp(rng.normal(1, 0.5, 499))), 10**6)
    log_rates, spacing = np.linspace(-8, 15, 46_001, retstep=True)
    values, multiplicities = np.unique(counts, return_counts=True)
    probabilities = stats.poisson.pmf(values[:, None], np.exp(log_rates)) * spacing

    def compute_loss(mean_and_std):
        return -multiplicities @ np.log(probabilities @ stats.norm.pdf(log_rates, *mean_and_std))

    expected = optimize.minimize(compute_loss, [1, 1], method="Nelder-Mead")
    model = fit_linear(counts, "poisson", langevin=langevin)
    log_samples = np.log(model.sample_latent(100_000, 0))
    np.testing.assert_allclose([log_samples.mean(), log_samples.std()], expected.x, atol=0.02)
    assert model.log_prob(counts).sum() == pytest.approx(-expected.fun, abs=0.2)
    assert model.predict(counts)[-1, 0] == pytest.approx(1e6, rel=1e-3)
