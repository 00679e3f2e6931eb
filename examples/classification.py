"""Replicate the thesis' Table 3.1 over ten 70/30 splits, with scikit-learn's linear baselines."""

import time

import keras
import numpy as np
import support
from sklearn.base import clone
from sklearn.datasets import load_digits
from sklearn.dummy import DummyClassifier
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import log_loss
from sklearn.model_selection import ShuffleSplit
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import LinearSVC

import keras_pmd as pmd

# The accuracy and the training seconds that the thesis reports, by data set and method.
THESIS_RESULTS = {
    "breast-cancer": {"dual": (0.956, 20.1), "CPMD": (0.971, 41.5)},
    "svmguide3": {"dual": (0.798, 200.0), "CPMD": (0.756, 54.0)},
}


def load_dataset(name, data_dir):
    """Return features and binary labels. The large LIBSVM data sets stay sparse."""
    if name == "digits":
        X, digits = load_digits(return_X_y=True)
        return X, digits % 2  # Odd and even digits are not linearly separable.
    X, y = pmd.datasets.load_libsvm(name, data_dir)
    if name in THESIS_RESULTS:
        X = X.toarray()
    return X, y


def build_models(X, *, include_thesis_solvers, include_network):
    """Return the unfitted models to compare on `X`, by name."""
    is_dense = isinstance(X, np.ndarray)
    svm = LinearSVC()
    logistic = LogisticRegression(max_iter=1000)
    if is_dense:
        svm = make_pipeline(StandardScaler(), svm)
        logistic = make_pipeline(StandardScaler(), logistic)
    models = {
        "majority class": DummyClassifier(),
        "LinearSVC": svm,
        "LogisticRegression": logistic,
        "MED, Newton": pmd.MEDClassifier(),
        "CPMD": pmd.CPMDClassifier(random_state=0),
    }
    if include_thesis_solvers:
        models["MED, SMO"] = pmd.MEDClassifier(solver="smo")
        models["CPMD, CSA"] = pmd.CPMDClassifier(solver="csa", random_state=0)
    if is_dense and include_network:
        network = keras.Sequential(
            [keras.Input(X.shape[1:]), keras.layers.Dense(8, "tanh"), keras.layers.Dense(1)]
        )
        models["CPMD, network"] = pmd.CPMDClassifier(discriminant=network, random_state=0)
    return models


def evaluate_model(model, X, y, splitter):
    """Return the mean accuracy, log loss and training seconds, and the last fitted model."""
    metrics = []
    for train_rows, test_rows in splitter.split(X):
        fitted_model = clone(model)
        X_train = X[train_rows]
        start = time.perf_counter()
        fitted_model.fit(X_train, y[train_rows])
        seconds = time.perf_counter() - start

        accuracy = fitted_model.score(X[test_rows], y[test_rows])
        loss = np.nan
        if hasattr(fitted_model, "predict_proba"):
            loss = log_loss(y[test_rows], fitted_model.predict_proba(X[test_rows]))
        metrics.append([accuracy, loss, seconds])
    return np.mean(metrics, axis=0), fitted_model


def compare_models(dataset_name, args):
    """Print each model's metrics on one data set, and the distance between CPMD and MED."""
    X, y = load_dataset(dataset_name, args.data_dir)
    splitter = ShuffleSplit(1 if args.quick else args.splits, test_size=0.3, random_state=0)
    models = build_models(
        X, include_thesis_solvers=dataset_name in THESIS_RESULTS, include_network=not args.quick
    )
    rows = []
    fitted_models = {}
    for name, model in models.items():
        metrics, fitted_models[name] = evaluate_model(model, X, y, splitter)
        rows.append([name, *metrics])
    for method, (accuracy, seconds) in THESIS_RESULTS.get(dataset_name, {}).items():
        rows.append([f"thesis, {method}", accuracy, np.nan, seconds])
    support.print_table(dataset_name, ["model", "accuracy", "log loss", "seconds"], rows)

    med_coef = fitted_models["MED, Newton"].coef_
    distance = np.linalg.norm(fitted_models["CPMD"].coef_ - med_coef) / np.linalg.norm(med_coef)
    print(f"\nRelative distance between the coefficients of CPMD and MED: {distance:.1e}")


def main():
    args = support.parse_arguments(
        __doc__, splits=10, datasets="breast-cancer,svmguide3,a9a,w8a,digits"
    )
    dataset_names = args.datasets.split(",")
    if args.quick:
        dataset_names = dataset_names[:1]
    for dataset_name in dataset_names:
        compare_models(dataset_name, args)


if __name__ == "__main__":
    support.run_main(main)
