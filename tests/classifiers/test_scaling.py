import numpy as np
import pytest
import scipy.sparse
from classifiers_helpers import (
    compute_log_loss_ratio,
    compute_test_accuracy,
    make_logistic_data,
    make_text_data,
)
from sklearn import datasets
from sklearn.model_selection import cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import LinearSVC

import keras_pmd as pmd


@pytest.mark.parametrize("load_dataset", [datasets.load_wine, datasets.load_breast_cancer])
def test_accuracy_on_unscaled_data_matches_scaled_svm(classifier, load_dataset):
    X, y = load_dataset(return_X_y=True, as_frame=True)
    X = X.assign(constant=7.0)
    y = y.map("class {}".format)
    svm_accuracy = cross_val_score(make_pipeline(StandardScaler(), LinearSVC()), X, y).mean()
    assert cross_val_score(classifier, X, y).mean() > svm_accuracy - 0.015


def test_sparse_input_matches_dense_and_is_not_densified(classifier, binary_data, rng):
    X, y = binary_data
    X = X * (rng.random(X.shape) < 0.6)
    dense_scores = classifier.fit(X, y).decision_function(X)
    sparse_scores = classifier.fit(scipy.sparse.csr_array(X), y).decision_function(X)
    np.testing.assert_allclose(sparse_scores, dense_scores, atol=1e-4)

    # As a dense array, this matrix would take 20 GB.
    large_X = scipy.sparse.random_array((50_000, 50_000), density=4e-5, rng=0)
    large_y = large_X @ rng.normal(size=50_000) > 0
    assert classifier.fit(large_X, large_y).score(large_X, large_y) > 0.9


def test_noncanonical_csr_matches_dense_and_is_not_mutated(binary_data):
    X, y = binary_data
    # Each row stores every value as two halves, with the column indices in descending order.
    values = np.hstack([X, X])[:, ::-1].ravel() / 2
    column_indices = np.tile([3, 2, 1, 0], 240)
    row_offsets = np.arange(0, 961, 8)
    noncanonical_X = scipy.sparse.csr_array((values, column_indices, row_offsets), X.shape)
    probabilities = pmd.MEDClassifier().fit(noncanonical_X, y).predict_proba(X)
    expected = pmd.MEDClassifier().fit(X, y).predict_proba(X)
    np.testing.assert_allclose(probabilities, expected, atol=1e-6)
    assert noncanonical_X.nnz == 960


@pytest.mark.parametrize("class_count", [2, 5])
def test_text_accuracy_matches_svm(classifier, class_count, rng):
    X, y = make_text_data(rng, 5000, class_count)
    accuracy = compute_test_accuracy(classifier, X, y, train_size=2000)
    assert accuracy > compute_test_accuracy(LinearSVC(), X, y, train_size=2000) - 0.01
    assert classifier.n_iter_ < 30
    assert compute_log_loss_ratio(classifier, X, y, train_size=2000) < 1


def test_sparse_text_scores_match_dense_for_any_unit_and_index_dtype(rng):
    X, y = make_text_data(rng, 300, 2, vocabulary_size=1500)
    timestamps = 1e9 + 1e4 * (y + rng.normal(size=300))
    X = scipy.sparse.hstack([X, timestamps[:, None]], format="csr")
    sample_weight = rng.lognormal(size=300)
    expected = pmd.MEDClassifier().fit(X.toarray(), y, sample_weight).decision_function(X)
    for unit, index_dtype in [(1, "int32"), (1e-4, "int64")]:
        scaled_X = X * unit
        scaled_X.indices = X.indices.astype(index_dtype)
        scaled_X.indptr = X.indptr.astype(index_dtype)
        model = pmd.MEDClassifier().fit(scaled_X, y, sample_weight)
        np.testing.assert_allclose(model.decision_function(scaled_X), expected, atol=5e-3)
        assert 0 <= model.duality_gap_[0] < 1e-3


def test_sparse_scores_are_invariant_to_column_units(rng):
    X = scipy.sparse.random_array((400, 1200), density=0.02, rng=0, format="csr")
    y = X @ rng.normal(size=1200) > 0

    def compute_scores_in_random_units():
        scaled_X = X * 10 ** rng.uniform(-4, 4, 1200)
        return pmd.MEDClassifier().fit(scaled_X, y).decision_function(scaled_X)

    first_scores = compute_scores_in_random_units()
    second_scores = compute_scores_in_random_units()
    np.testing.assert_allclose(first_scores, second_scores, atol=1e-3)


def test_score_variance_limit_prevents_overfitting_rare_class(rng):
    ratios = []
    for _ in range(5):
        X, y, _ = make_logistic_data(rng, 12_000, 40, slope=6, bias=-14)
        ratios.append(compute_log_loss_ratio(pmd.MEDClassifier(), X, y, train_size=4000))
    assert np.mean(ratios) < 1.25
