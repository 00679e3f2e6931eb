"""Compares both classifiers with scikit-learn's linear models, all with default parameters."""

import functools

import common
import numpy as np
import scipy.sparse
from sklearn import datasets
from sklearn.feature_extraction.text import TfidfTransformer
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import log_loss
from sklearn.model_selection import train_test_split
from sklearn.preprocessing import StandardScaler
from sklearn.svm import LinearSVC

import keras_pmd as pmd

VOCABULARY_SIZE = 400_000


def make_text_data(row_count, class_probabilities):
    """Return tf-idf features and labels, for Zipfian terms that each class boosts differently."""
    rng = np.random.default_rng(0)
    class_count = len(class_probabilities)
    y = rng.choice(class_count, row_count, p=class_probabilities)
    rows = np.repeat(np.arange(row_count), rng.integers(8, 60, row_count))
    terms = np.empty_like(rows)
    for label in range(class_count):
        boosts = np.where(rng.random(VOCABULARY_SIZE) < 0.05, 10, 1)
        rates = boosts / np.arange(10, VOCABULARY_SIZE + 10)
        is_in_class = y[rows] == label
        terms[is_in_class] = rng.choice(VOCABULARY_SIZE, is_in_class.sum(), p=rates / rates.sum())
    _, columns = np.unique(terms, return_inverse=True)
    counts = scipy.sparse.csr_matrix((np.ones(len(rows)), (rows, columns)))
    return TfidfTransformer().fit_transform(counts), y


def iterate_datasets():
    """Yield the name, features and labels of data sets with many classes or many features."""
    X, y = datasets.load_digits(return_X_y=True)
    yield "digits", StandardScaler().fit_transform(X), y
    X, y = datasets.make_classification(
        20_000, 16, n_informative=14, n_classes=26, n_clusters_per_class=1, random_state=0
    )
    yield "table", StandardScaler().fit_transform(X), y
    X, y = make_text_data(5600, [0.87, 0.13])
    yield "text", X, y
    X, y = make_text_data(10_000, [0.05] * 20)
    yield "text", X, y


def time_fits(X, y, rounds):
    """Return the fitted models and their median fit times in milliseconds, both by name."""
    models = {
        "MED": pmd.MEDClassifier(),
        "LinearSVC": LinearSVC(),
        "CPMD": pmd.CPMDClassifier(random_state=0),
    }
    fit_functions = {name: functools.partial(model.fit, X, y) for name, model in models.items()}
    seconds = common.measure_median_seconds(fit_functions, rounds)
    return models, {name: 1000 * duration for name, duration in seconds.items()}


def benchmark_many_rows():
    common.print_header(
        "Fitting a classifier", "data", "rows", "MED, ms", "LinearSVC, ms", "speed-up", "CPMD, ms"
    )
    for name, copy_count in [("a9a", 1), ("a9a", 10), ("w8a", 1), ("w8a", 10)]:
        X, y = pmd.datasets.load_libsvm(name)
        row_indices = np.tile(np.arange(len(y)), copy_count)
        X = X[row_indices]
        y = y[row_indices]
        # LinearSVC accepts only 32-bit indices.
        X.indices = X.indices.astype("int32")
        X.indptr = X.indptr.astype("int32")
        _, milliseconds = time_fits(X, y, rounds=5 if copy_count == 1 else 1)
        common.print_row(
            name,
            len(y),
            f"{milliseconds['MED']:.0f}",
            f"{milliseconds['LinearSVC']:.0f}",
            f"{milliseconds['LinearSVC'] / milliseconds['MED']:.1f}x",
            f"{milliseconds['CPMD']:.0f}",
        )


def benchmark_many_classes_or_features():
    common.print_header(
        "Many classes or features",
        "data",
        "classes",
        "features",
        "MED, accuracy",
        "LinearSVC, accuracy",
        "MED, log loss",
        "logistic, log loss",
        "MED, ms",
        "LinearSVC, ms",
        "CPMD, ms",
    )
    for name, X, y in iterate_datasets():
        X_train, X_test, y_train, y_test = train_test_split(X, y, test_size=0.3, random_state=0)
        class_count = len(np.unique(y_train))
        models, milliseconds = time_fits(X_train, y_train, rounds=9 if class_count == 2 else 3)
        logistic = LogisticRegression(max_iter=1000).fit(X_train, y_train)
        metrics = [
            models["MED"].score(X_test, y_test),
            models["LinearSVC"].score(X_test, y_test),
            log_loss(y_test, models["MED"].predict_proba(X_test)),
            log_loss(y_test, logistic.predict_proba(X_test)),
        ]
        common.print_row(
            name,
            class_count,
            X.shape[1],
            *(f"{metric:.3f}" for metric in metrics),
            *(f"{duration:.0f}" for duration in milliseconds.values()),
        )


def main():
    benchmark_many_rows()
    benchmark_many_classes_or_features()


if __name__ == "__main__":
    main()
