"""`TableVAE` tests that need a slow query, their own fit or a subprocess."""

import numpy as np
import pandas as pd
import pytest
from helpers import start_python, wait_for_output
from tables_helpers import sample_table

import keras_pmd as pmd

SCIKIT_LEARN_SCRIPT = """
import numpy as np
import pandas as pd
from sklearn import linear_model, model_selection, pipeline
from sklearn.utils.estimator_checks import check_estimator

import keras_pmd as pmd

model = pmd.TableVAE(hidden=(4,), max_steps=1, random_state=0, verbose=0)
results = check_estimator(model, on_fail=None)
failures = [
    (result["check_name"], result["exception"])
    for result in results
    if result["status"] == "failed"
]
assert not failures, failures

x = pd.DataFrame(np.random.default_rng(0).normal(size=(40, 2)), columns=["a", "b"])
y = x.a.copy()
x["b"] = x.b.where(x.a < 1)
regressor = pipeline.make_pipeline(model, linear_model.LinearRegression())
search = model_selection.GridSearchCV(regressor, {"tablevae__latent_dim": [3, 4]}, cv=2).fit(x, y)
assert search.best_score_ > 0.99

model.set_params(columns={"a": "student_t", "b": "ignore", "n": "poisson"})
x["n"] = np.where(x.a < -1, np.nan, np.arange(40) % 7)
first_sample = model.fit(x).sample(9)
second_sample = model.fit(x).sample(9)
assert first_sample.equals(second_sample)
assert list(first_sample) == ["a", "n"]
assert not (first_sample.n % 1).any()
assert model.impute(x).isna().sum().tolist() == [0, x.b.isna().sum(), 0]
"""


def test_estimator_passes_scikit_learn_checks():
    """Runs on Torch, where the roughly sixty fits need no compilation."""
    pytest.importorskip("torch")
    wait_for_output(start_python("-c", SCIKIT_LEARN_SCRIPT, KERAS_BACKEND="torch"))


def test_imputation_intervals_are_calibrated_on_a_small_table(rng):
    x = rng.normal(size=(150, 3)) @ rng.normal(size=(3, 14)) + rng.normal(size=(150, 14))
    is_missing = rng.random(x.shape) < 0.2
    incomplete = np.where(is_missing, np.nan, x)
    model = pmd.TableVAE(random_state=0, verbose=0).fit(incomplete)
    # The range of 19 samples is a 90% interval.
    samples = np.array(model.impute(incomplete, num_samples=19))
    is_covered = (samples.min(axis=0) < x) & (x < samples.max(axis=0))
    assert 0.83 < is_covered[is_missing].mean() < 0.96


def test_anomalous_cells_lower_the_score_and_explain_identifies_them():
    model = pmd.TableVAE(random_state=0, verbose=0).fit(sample_table(1000, seed=0))
    # Row 0 is typical, each of rows 1 to 5 has one anomalous cell, and row 6 is empty.
    typical_row = sample_table(1, seed=2).assign(kind="cat", grams=5.002e6, price=7.0)
    rows = pd.concat([typical_row] * 6, ignore_index=True)
    anomalies = {"kind": "dog", "grams": 1e30, "price": 0.01, "visits": -4, "site": "south"}
    for row, (name, value) in enumerate(anomalies.items(), start=1):
        rows.loc[row, name] = value
    rows = rows.reindex(range(7))

    scores = model.score_samples(rows)
    assert (scores[1:6] < scores[0] - 4).all()
    assert np.isfinite(scores).all()
    assert scores[6] == 0
    gains = model.explain(rows)
    assert gains.idxmax(axis=1)[1:6].tolist() == list(anomalies)
    assert gains.loc[0].max() < 4
