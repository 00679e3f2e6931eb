import numpy as np
import pandas as pd
import pytest
from sklearn import datasets
from sklearn.exceptions import ConvergenceWarning
from sklearn.model_selection import GridSearchCV
from sklearn.utils.estimator_checks import check_estimator

import keras_pmd as pmd
from keras_pmd.classifiers import med


@pytest.mark.filterwarnings("ignore")
def test_passes_sklearn_estimator_checks(classifier):
    results = check_estimator(classifier, on_fail=None)
    failures = [
        (result["check_name"], result["exception"])
        for result in results
        if result["status"] == "failed"
    ]
    assert failures == []


def test_grid_search_selects_class_weight_with_best_recall(classifier, binary_data):
    X, y = binary_data
    search = GridSearchCV(classifier, {"class_weight": [None, {1: 20}]}, scoring="recall")
    search.fit(pd.DataFrame(X), y)
    assert search.best_params_["class_weight"] == {1: 20}


def test_class_with_zero_weight_is_not_predicted(classifier):
    X, y = datasets.load_iris(return_X_y=True)
    has_weight = y != 1
    probabilities = classifier.fit(X, y, sample_weight=has_weight).predict_proba(X)
    assert probabilities[:, 1].max() < 0.1
    np.testing.assert_array_equal(probabilities[has_weight].argmax(axis=1), y[has_weight])


def test_c_must_be_greater_than_one(classifier, binary_data):
    with pytest.raises(ValueError, match="nothing is learned"):
        classifier.set_params(c=1).fit(*binary_data)


def test_reaching_explicit_max_iter_warns_at_call_site(binary_data):
    with pytest.warns(ConvergenceWarning, match="max_iter=2") as warnings:
        model = pmd.MEDClassifier(max_iter=2).fit(*binary_data)
    assert model.n_iter_ == 2
    assert warnings[0].filename == __file__


def test_reaching_default_max_iter_raises(binary_data, monkeypatch):
    config = med._DEFAULT_SOLVER_CONFIGS["newton"]._replace(max_iter=2)
    monkeypatch.setitem(med._DEFAULT_SOLVER_CONFIGS, "newton", config)
    with pytest.raises(RuntimeError, match="did not converge"):
        pmd.MEDClassifier().fit(*binary_data)
