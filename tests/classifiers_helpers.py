"""Synthetic data and reference comparisons for the classifier tests."""

import numpy as np
import scipy.sparse
from scipy import special
from sklearn.base import clone
from sklearn.feature_extraction.text import TfidfTransformer
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import log_loss


def make_logistic_data(rng, row_count, feature_count, slope, bias=0.0):
    """Return features, labels from a logistic model, and the true probabilities."""
    X = rng.normal(size=(row_count, feature_count))
    logits = slope * X.sum(axis=1) / np.sqrt(feature_count) + bias
    y = logits + rng.logistic(size=row_count) > 0
    return X, y, special.expit(logits)


def make_text_data(rng, row_count, class_count, vocabulary_size=20_000):
    """Return tf-idf features and labels, for Zipfian terms that each class boosts differently."""
    y = rng.integers(class_count, size=row_count)
    boosts = np.where(rng.random((class_count, vocabulary_size)) < 0.05, 6, 1)
    term_rates = boosts / np.arange(3, vocabulary_size + 3)
    rows = np.repeat(np.arange(row_count), rng.integers(8, 60, row_count))
    columns = np.empty_like(rows)
    for label, rates in enumerate(term_rates):
        is_in_class = y[rows] == label
        columns[is_in_class] = rng.choice(vocabulary_size, is_in_class.sum(), p=rates / rates.sum())
    counts = scipy.sparse.csr_matrix(
        (np.ones(len(rows)), (rows, columns)), shape=(row_count, vocabulary_size)
    )
    return TfidfTransformer().fit_transform(counts), y


def compute_test_accuracy(model, X, y, train_size):
    """Fit `model` to the first `train_size` rows, and return its accuracy on the others."""
    model.fit(X[:train_size], y[:train_size])
    return model.score(X[train_size:], y[train_size:])


def compute_log_loss_ratio(model, X, y, train_size, sample_weight=None):
    """Return the test log loss of `model` divided by that of logistic regression.

    Both are fitted to the first `train_size` rows. This also asserts that the probabilities of
    `model` sum to 1 and agree with its predictions.
    """
    X_train = X[:train_size]
    y_train = y[:train_size]
    X_test = X[train_size:]
    y_test = y[train_size:]
    model = clone(model).fit(X_train, y_train, sample_weight)
    baseline = LogisticRegression(max_iter=1000).fit(X_train, y_train, sample_weight)

    probabilities = model.predict_proba(X_test)
    np.testing.assert_allclose(probabilities.sum(axis=1), 1)
    most_probable_labels = model.classes_[probabilities.argmax(axis=1)]
    np.testing.assert_array_equal(most_probable_labels, model.predict(X_test))
    return log_loss(y_test, probabilities) / log_loss(y_test, baseline.predict_proba(X_test))
