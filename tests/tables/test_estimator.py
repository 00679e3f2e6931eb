"""`TableVAE` on a table whose distribution is known."""

import pickle

import numpy as np
import pandas as pd
import polars as pl
import pytest
from scipy import special, stats
from tables_helpers import KIND_MEANS, KINDS, START_DATE, sample_table

import keras_pmd as pmd


def compute_true_log_prob(table):
    kind = np.searchsorted(KINDS, table.kind.to_numpy(str))
    size = (table.grams - 5e6) / 1000
    return (
        stats.norm.logpdf(size, KIND_MEANS[kind])
        - np.log(3 * 1000)
        + stats.lognorm.logpdf(table.price, 0.5, scale=np.exp(size))
        + stats.poisson.logpmf(table.visits, 1 + kind)
        + stats.bernoulli.logpmf(table.member, 0.3)
        + stats.binom.logpmf((table.day - START_DATE).dt.days, 40, 0.5)
    )


@pytest.fixture(scope="module")
def model():
    return pmd.TableVAE(random_state=0, verbose=0).fit(sample_table(1000, seed=0))


@pytest.mark.core
def test_scores_match_the_true_log_density_in_original_units(model):
    table = sample_table(200, seed=1)
    scores = model.score_samples(table)
    expected = compute_true_log_prob(table)
    assert -0.3 < (scores - expected).mean() < 0.05
    assert np.corrcoef(scores, expected)[0, 1] > 0.95
    reversed_columns = table.iloc[:5, ::-1]
    np.testing.assert_allclose(model.score_samples(reversed_columns), scores[:5], atol=1e-3)
    assert model.encode(table).shape == (200, 6)


@pytest.mark.core
def test_imputation_error_is_near_optimal_and_intervals_are_calibrated(model):
    complete = sample_table(250, seed=3)
    incomplete = complete.assign(grams=np.nan)
    incomplete.loc[incomplete.index[:50], "day"] = pd.NaT

    imputed = model.transform(incomplete)
    pd.testing.assert_frame_equal(imputed.where(incomplete.notna()), incomplete)
    assert imputed.notna().all(axis=None)
    assert (imputed.day == imputed.day.dt.normalize()).all()
    exact_posterior_std = 1000 / 5**0.5
    assert (imputed.grams - complete.grams).std() < 1.15 * exact_posterior_std

    # The range of 19 samples is a 90% interval.
    completions = model.impute(incomplete, num_samples=19, seed=0)
    samples = np.array([table.grams for table in completions])
    is_covered = (samples.min(axis=0) < complete.grams) & (complete.grams < samples.max(axis=0))
    assert 0.84 < is_covered.mean() < 0.96


@pytest.mark.core
def test_samples_have_the_training_dtypes_support_and_moments(model):
    rows = model.sample(2000, seed=0)
    pd.testing.assert_series_equal(rows.dtypes, sample_table(1, seed=0).dtypes)
    assert (rows.price > 0).all()
    assert rows.visits.min() == 0
    assert (rows.site == "north").all()
    assert rows.member.mean() == pytest.approx(0.3, abs=0.05)
    assert np.corrcoef(rows.grams, np.log(rows.price))[0, 1] == pytest.approx(0.967, abs=0.03)


@pytest.mark.core
def test_conditional_samples_follow_the_conditional_distribution(model):
    cats = model.sample(1000, given={"kind": "cat", "member": True}, seed=0)
    assert (cats.kind == "cat").all()
    assert cats.member.all()
    assert cats.grams.nunique() > 900
    assert cats.grams.mean() == pytest.approx(5.002e6, abs=250)
    assert cats.grams.std() == pytest.approx(1000, rel=0.2)

    rows = model.sample(1000, given={"grams": 5.001e6}, seed=0)
    frequencies = [np.mean(rows.kind == kind) for kind in KINDS]
    expected = special.softmax(stats.norm.logpdf(1, KIND_MEANS))
    np.testing.assert_allclose(frequencies, expected, atol=0.12)


def test_given_accepts_one_value_per_row(model):
    rows = model.sample(100, given={"kind": ["ant", "cat"] * 50}, seed=0)
    assert rows.grams[1::2].mean() - rows.grams[::2].mean() == pytest.approx(4000, abs=700)


@pytest.mark.parametrize(
    "given", [{"kind": "dog"}, {"visits": -1}, {"visits": 1.5}, {"age": 1}, {"price": None}]
)
def test_invalid_given_values_raise(model, given):
    with pytest.raises(ValueError, match="given"):
        model.sample(3, given=given)


def test_imputing_a_single_row_restores_the_training_dtypes(model):
    table = sample_table(20, seed=4)
    imputed = model.impute(table[:1].assign(kind=np.nan, visits=None, member=np.nan))
    pd.testing.assert_series_equal(imputed.dtypes, table.dtypes)


def test_polars_query_matches_pandas_and_keeps_its_schema(model):
    table = sample_table(20, seed=4)
    frame = pl.from_pandas(table.astype({"kind": str})).with_columns(pl.col("day").cast(pl.Date))
    np.testing.assert_allclose(model.score_samples(frame), model.score_samples(table), atol=1e-3)
    incomplete = frame.with_columns(pl.when(pl.int_range(20) > 2).then(pl.all()).name.keep())
    imputed = model.impute(incomplete)
    assert imputed.schema == frame.schema
    assert imputed[3:].equals(frame[3:])
    assert not imputed.null_count().to_numpy().any()


def test_pickle_preserves_embeddings_and_contains_no_training_row(model):
    pickled = pickle.dumps(model)
    rows = sample_table(1000, seed=0)
    assert not any(value.tobytes() in pickled for value in rows.grams.to_numpy())
    assert b"row 17" not in pickled
    np.testing.assert_allclose(pickle.loads(pickled).encode(rows[:3]), model.encode(rows[:3]))
