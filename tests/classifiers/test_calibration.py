import numpy as np
import pytest
import scipy.sparse
from classifiers_helpers import compute_log_loss_ratio, compute_test_accuracy, make_logistic_data
from sklearn import datasets
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import LinearSVC

import keras_pmd as pmd

# The test log loss may exceed that of logistic regression by at most this factor.
MAX_LOG_LOSS_RATIO = 1.25


@pytest.mark.parametrize(("slope", "bias"), [(2, 0), (1.5, -4.5), (0, -1)])
def test_probabilities_approximate_true_probabilities(classifier, slope, bias, rng):
    X, y, true_probabilities = make_logistic_data(rng, 8000, 5, slope, bias)

    def compute_mean_absolute_error(model):
        return np.abs(model.fit(X, y).predict_proba(X)[:, 1] - true_probabilities).mean()

    # Logistic regression is the true model, so its error is the sampling error.
    sampling_error = compute_mean_absolute_error(LogisticRegression())
    assert compute_mean_absolute_error(classifier) < 1.5 * sampling_error


@pytest.mark.parametrize(
    ("train_size", "feature_count", "slope"), [(200, 5, 1e6), (300, 100, 3), (100, 1200, 4)]
)
@pytest.mark.parametrize("weighting", ["none", "constant", "integer", "real"])
def test_separable_data_does_not_cause_overconfidence(
    classifier, train_size, feature_count, slope, weighting, rng
):
    X, y, _ = make_logistic_data(rng, train_size + 1000, feature_count, slope)
    sample_weights = {
        "none": None,
        "constant": np.full(train_size, 3),
        "integer": rng.integers(1, 6, train_size),
        "real": rng.lognormal(size=train_size),
    }
    ratio = compute_log_loss_ratio(classifier, X, y, train_size, sample_weights[weighting])
    assert ratio < MAX_LOG_LOSS_RATIO


def test_small_sample_does_not_cause_overconfidence(rng):
    ratios = []
    for _ in range(20):
        X, y, _ = make_logistic_data(rng, 1012, 3, slope=2)
        ratios.append(compute_log_loss_ratio(pmd.MEDClassifier(), X, y, train_size=12))
    assert np.mean(ratios) < MAX_LOG_LOSS_RATIO


@pytest.mark.parametrize("class_count", [2, 3])
def test_one_row_per_class_is_classified_without_overconfidence(classifier, class_count):
    X = np.eye(class_count)
    y = np.arange(class_count)
    probabilities = classifier.fit(X, y).predict_proba(X)
    np.testing.assert_array_equal(probabilities.argmax(axis=1), y)
    assert probabilities.max() < 0.9


def test_frequent_duplicate_rows_get_confident_probabilities(rng):
    one_hot = np.eye(30)
    category_labels = np.arange(30) % 2
    categories = rng.integers(30, size=3000)
    model = pmd.MEDClassifier().fit(one_hot[categories], category_labels[categories])
    assert model.predict_proba(one_hot)[np.arange(30), category_labels].min() > 0.99


@pytest.mark.parametrize("class_count", [10, 26])
def test_many_classes_with_few_features_match_linear_baselines(classifier, class_count):
    X, y = datasets.make_classification(
        5000, 12, n_informative=10, n_classes=class_count, n_clusters_per_class=1, random_state=0
    )
    accuracy = compute_test_accuracy(classifier, X, y, train_size=2500)
    assert accuracy > compute_test_accuracy(LinearSVC(), X, y, train_size=2500) - 0.01
    assert compute_log_loss_ratio(classifier, X, y, train_size=2500) < 1.1


def test_mixing_preserves_training_accuracy_on_random_labels(rng):
    X = scipy.sparse.random_array((300, 3000), density=0.01, rng=0)
    y = rng.integers(3, size=300)
    assert pmd.MEDClassifier().fit(X, y).score(X, y) > 0.95


@pytest.mark.parametrize(
    "model",
    [
        pmd.MEDClassifier(solver="smo"),
        pmd.CPMDClassifier(solver="csa", max_iter=4, random_state=0),
        pmd.CPMDClassifier(prior=pmd.priors.LaplacePrior(), num_particles=100, random_state=0),
    ],
    ids=["smo", "csa", "laplace"],
)
def test_nondefault_solvers_are_calibrated(model):
    X, y = datasets.make_blobs(1150, 3, centers=3, cluster_std=5, random_state=0)
    assert compute_log_loss_ratio(model, X, y, train_size=150) < MAX_LOG_LOSS_RATIO


@pytest.mark.parametrize("load_dataset", [datasets.load_breast_cancer, datasets.load_digits])
def test_log_loss_on_nearly_separable_data_matches_logistic_regression(load_dataset):
    X, y = load_dataset(return_X_y=True)
    baseline = make_pipeline(StandardScaler(), LogisticRegression())
    score = cross_val_score(pmd.MEDClassifier(), X, y, scoring="neg_log_loss").mean()
    baseline_score = cross_val_score(baseline, X, y, scoring="neg_log_loss").mean()
    assert score / baseline_score < MAX_LOG_LOSS_RATIO
