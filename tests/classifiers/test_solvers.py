import pickle

import keras
import numpy as np
import pytest
import scipy.sparse
from classifiers_helpers import make_logistic_data, make_text_data
from scipy.optimize import minimize
from sklearn import datasets
from sklearn.metrics import log_loss
from sklearn.svm import SVC

import keras_pmd as pmd


@pytest.mark.parametrize("solver", ["newton", "smo"])
def test_dual_solution_matches_scipy(solver, binary_data):
    X, y = binary_data

    def compute_negative_dual(multipliers):
        coef = (multipliers * y) @ X
        return coef @ coef / 2 - (multipliers + np.log1p(-multipliers / 5)).sum()

    expected = minimize(
        compute_negative_dual,
        np.zeros(len(y)),
        bounds=[(0, 4.99)] * len(y),
        constraints={"type": "eq", "fun": lambda multipliers: multipliers @ y},
        tol=1e-11,
        options={"maxiter": 500},
    )
    model = pmd.MEDClassifier(solver=solver, standardize=False).fit(X, y)
    np.testing.assert_allclose(model.dual_coef_[0], expected.x, atol=5e-3)
    np.testing.assert_allclose(model.coef_[0], (expected.x * y) @ X, atol=2e-3)
    assert abs(model.duality_gap_[0]) < 1e-3


def test_large_c_matches_hard_margin_svm(rng):
    X, y, _ = make_logistic_data(rng, 150, 40, slope=20)
    model = pmd.MEDClassifier(c=1e7, standardize=False).fit(X, y)
    svm = SVC(kernel="linear", C=1e7, tol=1e-6).fit(X, y)
    np.testing.assert_allclose(model.coef_, svm.coef_, atol=1e-3)


def test_primal_fallback_solves_ill_conditioned_dual(rng):
    X, y = make_text_data(rng, 300, 2, vocabulary_size=1500)
    document_lengths = 1000 * rng.exponential(size=(300, 1))
    X = scipy.sparse.hstack([X, document_lengths], format="csr")
    model = pmd.MEDClassifier(standardize=False).fit(X, y)
    dense_model = pmd.MEDClassifier(standardize=False).fit(X.toarray(), y)
    expected = dense_model.decision_function(X)
    np.testing.assert_allclose(model.decision_function(X), expected, atol=1e-2)


@pytest.mark.parametrize(("c", "weight"), [(1.01, 1), (1000, 1), (5, 1e-3), (5, 1e4)])
def test_active_set_matches_smo_with_empty_and_contradictory_rows(c, weight, rng):
    X, y = make_text_data(rng, 150, 2, vocabulary_size=1500)
    X = scipy.sparse.vstack([X, X[:2], 0 * X[:2]])
    y = np.concatenate([y, 1 - y[:2], [0, 1]])
    sample_weight = np.concatenate([np.full(150, weight), np.full(4, 1 / c)])
    newton = pmd.MEDClassifier(c, solver="newton").fit(X, y, sample_weight)
    smo = pmd.MEDClassifier(c, solver="smo").fit(X, y, sample_weight)
    np.testing.assert_allclose(newton.decision_function(X), smo.decision_function(X), atol=2e-3)


def test_active_set_matches_primal_with_nonzero_prior_mean(rng):
    X, y = make_text_data(rng, 200, 2, vocabulary_size=1500)
    model = pmd.CPMDClassifier(prior=pmd.priors.Normal(loc=0.2, scale=2.0), random_state=0)
    sparse_scores = model.fit(X, y).decision_function(X)
    dense_scores = model.fit(X.toarray(), y).decision_function(X)
    np.testing.assert_allclose(sparse_scores, dense_scores, atol=5e-3)


def test_default_cpmd_matches_med(binary_data):
    cpmd = pmd.CPMDClassifier(random_state=0).fit(*binary_data)
    med = pmd.MEDClassifier().fit(*binary_data)
    np.testing.assert_allclose(cpmd.coef_, med.coef_, atol=1e-4)
    np.testing.assert_allclose(cpmd.particles_[0].std(axis=0), 1, atol=0.15)


def test_particles_match_closed_form_for_gaussian_prior(binary_data):
    class NormalSubclass(pmd.priors.Normal):
        """Bypasses the closed form, which applies only to `Normal` itself."""

    def fit_with_prior(prior_class):
        prior = prior_class(loc=0.5, scale=0.3)
        return pmd.CPMDClassifier(prior=prior, random_state=0).fit(*binary_data)

    exact = fit_with_prior(pmd.priors.Normal)
    sampled = fit_with_prior(NormalSubclass)
    np.testing.assert_allclose(sampled.coef_, exact.coef_, atol=1e-4)
    expected_means = exact.particles_.mean(axis=1)
    np.testing.assert_allclose(sampled.particles_.mean(axis=1), expected_means, atol=0.06)
    np.testing.assert_allclose(exact.particles_.std(axis=1), 0.3, atol=0.045)
    np.testing.assert_allclose(sampled.particles_.std(axis=1), 0.3, atol=0.045)
    assert exact.n_iter_ == 1
    assert sampled.n_iter_ > 1


def test_csa_step_counts_sum_to_epochs_times_rows(binary_data):
    model = pmd.CPMDClassifier(solver="csa", random_state=0).fit(*binary_data)
    assert model.n_objective_steps_ + model.n_constraint_steps_ == 8 * 120
    assert model.n_objective_steps_ > 0
    assert model.score(*binary_data) > 0.75


@pytest.mark.core
def test_laplace_prior_solution_satisfies_optimality_condition(binary_data):
    X, y = binary_data
    c = 5.0
    scale = 0.2
    prior = pmd.priors.LaplacePrior(scale=scale)
    model = pmd.CPMDClassifier(c, prior=prior, standardize=False, random_state=0).fit(X, y)
    violations = 1 - y * model.decision_function(X)
    multipliers = c - 1 / np.maximum(violations, 1 / c)
    # A Laplace distribution with scale b, tilted by η, has the mean 2b²η / (1 − b²η²).
    mean = model.coef_[0]
    expected_tilt = (np.sqrt(1 + (mean / scale) ** 2) - 1) / mean
    np.testing.assert_allclose((y * multipliers) @ X, expected_tilt, atol=0.6)


@pytest.mark.core
def test_network_fits_nonlinear_boundary_and_survives_pickling():
    X, y = datasets.make_circles(200, noise=0.1, factor=0.4, random_state=0)
    network = keras.Sequential(
        [keras.Input((2,)), keras.layers.Dense(6, "tanh"), keras.layers.Dense(1)]
    )
    model = pmd.CPMDClassifier(discriminant=network, num_particles=100, max_iter=5, random_state=0)
    model.fit(X[:120], y[:120])
    restored = pickle.loads(pickle.dumps(model))
    assert restored.score(X[120:], y[120:]) > 0.9
    assert log_loss(y[120:], restored.predict_proba(X[120:])) < 0.2
    assert pmd.MEDClassifier().fit(X, y).score(X, y) < 0.7
