"""Input validation, labelled results, and errors for models without a maximum."""

import keras
import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from almond_helpers import fit_almond, fit_linear, make_bimodal_data, make_grouped_design

import keras_pmd as pmd


@pytest.fixture
def frame(rng):
    """Shuffled rows of a clinical trial with a random intercept for each clinic."""
    groups, fixed, _, eta = make_grouped_design(rng)
    columns = {
        "y": rng.normal(eta),
        "clinic": [f"c{group}" for group in groups],
        "one": 1.0,
        "treated": fixed[:, 1] > 0,
        "dose": fixed[:, 2],
    }
    return pd.DataFrame(columns).sample(frac=1, random_state=0)


def to_observations(frame, fixed=("one", "treated", "dose"), random=("one", "dose")):
    return pmd.Observations(
        frame.y, groups=frame.clinic, fixed=frame[[*fixed]], random=frame[[*random]]
    )


@pytest.mark.core
def test_invalid_input_raises():
    x, _ = make_bimodal_data()
    model = fit_almond(x, 1, pmd.likelihoods.Gaussian(scale=1.0))
    invalid_data = {
        "allow_missing": np.append(x, np.nan),
        "finite": np.append(x, np.inf),
        "at least one row": x[:0],
        "layout of the training data": np.stack([x, x], 1),
        "positive and finite": pmd.Observations(x, scale=0 * x),
        "needs a Gaussian": pmd.Observations(x, total_count=5),
        "none missing": pmd.Observations(x, groups=np.append(x[1:], np.nan)),
    }
    for message, data in invalid_data.items():
        for method in (model.fit, model.log_prob):
            with pytest.raises(ValueError, match=message):
                method(data)
    with pytest.raises(ValueError, match="whole numbers"):
        pmd.ALMOND(1, "poisson").fit(x)
    with pytest.raises(ValueError, match="from 0 to `total_count`"):
        pmd.ALMOND(1, "binomial").fit(pmd.Observations([1, 5], total_count=[4, 4]))
    with pytest.raises(ValueError, match="Call `fit`"):
        pmd.ALMOND().sample_latent(3)


@pytest.mark.core
def test_dataframes_give_labelled_results_after_loading(frame, tmp_path, capsys):
    data = to_observations(frame, random=["one"])
    fit_linear(data).save(tmp_path / "mixed.keras")
    model = keras.saving.load_model(tmp_path / "mixed.keras")
    expected = sm.MixedLM(data.x, data.fixed.astype(float), data.groups).fit(reml=False)
    pd.testing.assert_series_equal(model.fixed_effects, expected.fe_params, atol=1e-3)
    pd.testing.assert_series_equal(model.standard_errors, expected.bse_fe, rtol=0.01)
    expected_effect = expected.random_effects["c7"].iloc[0]
    assert model.predict(data).loc["c7", "one"] == pytest.approx(expected_effect, abs=1e-3)
    assert model.predict_interval(data)[0].index.name == "clinic"
    summary = model.summary()
    assert capsys.readouterr().out == summary + "\n"
    for substring in ("treated", "sd of one", "linear", "converged", f"{expected.llf:.2f}"):
        assert substring in summary
    rows = frame[["y"]]
    assert fit_almond(rows).tail_probability(rows).index.equals(rows.index)


def test_reordered_design_columns_and_rows_raise(frame):
    model = fit_linear(to_observations(frame), latent_dim=2)
    for name, columns in {"fixed": ["one", "dose", "treated"], "random": ["dose", "one"]}.items():
        with pytest.raises(ValueError, match=f"`{name}` must have the columns"):
            model.log_prob(to_observations(frame, **{name: columns}))
    with pytest.raises(ValueError, match="rows in the order"):
        model.log_prob(pmd.Observations(frame.y.sort_index(), groups=frame.clinic))


def test_reordered_data_and_scale_columns_raise(frame):
    x = frame[["y", "dose"]]
    swapped = x[["dose", "y"]]
    model = fit_linear(pmd.Observations(x, scale=x.abs() + 1), likelihood=None, latent_dim=2)
    with pytest.raises(ValueError, match="`x` must have the columns"):
        model.predict(pmd.Observations(swapped, scale=x.abs() + 1))
    with pytest.raises(ValueError, match="`scale` must have the columns"):
        model.predict(pmd.Observations(x, scale=swapped.abs() + 1))
    with pytest.raises(ValueError, match="in the order of those of `x`"):
        fit_linear(pmd.Observations(x, scale=swapped.abs() + 1), likelihood=None, latent_dim=2)


@pytest.mark.parametrize("library", ["polars", "pyarrow"])
def test_reordered_columns_of_other_libraries_raise(library, frame):
    module = pytest.importorskip(library)
    from_pandas = module.from_pandas if library == "polars" else module.Table.from_pandas
    fixed = frame[["one", "dose"]].reset_index(drop=True)
    model = fit_linear(pmd.Observations(frame.y, groups=frame.clinic, fixed=from_pandas(fixed)))
    assert "dose" in model.summary()
    swapped = from_pandas(fixed[["dose", "one"]])
    with pytest.raises(ValueError, match="`fixed` must have the columns"):
        model.predict(pmd.Observations(frame.y, groups=frame.clinic, fixed=swapped))


def test_rank_deficient_and_crossed_designs_raise(frame):
    frame["control"] = ~frame.treated
    with pytest.raises(ValueError, match="rank deficient design, whose column 'control'"):
        fit_linear(to_observations(frame, fixed=["one", "treated", "control"]))
    with pytest.raises(ValueError, match="`random` must have full column rank"):
        fit_linear(pmd.Observations(frame.y, groups=frame.clinic, random=np.ones((180, 2))))
    for groups in (frame[["clinic", "treated"]], [frame.clinic, frame.treated]):
        with pytest.raises(ValueError, match="crossed"):
            fit_linear(pmd.Observations(frame.y, groups=groups))


def test_noiseless_data_raises_and_leaves_model_unfitted(frame):
    model = pmd.ALMOND(1, "gaussian", transform="linear")
    with pytest.raises(RuntimeError, match="not converged"):
        model.fit(to_observations(frame.assign(y=2 * frame.dose), random=["one"]))
    with pytest.raises(ValueError, match="Call `fit`"):
        model.fixed_effects  # noqa: B018


def test_separation_raises_and_dropping_covariate_resolves_it(frame):
    frame = frame.assign(y=frame.treated & (frame.y > 1))
    model = pmd.ALMOND(1, "bernoulli")
    with pytest.raises(RuntimeError, match="separation"):
        model.fit(to_observations(frame, random=["one"]), verbose=0)
    model.fit(to_observations(frame, fixed=["one", "dose"], random=["one"]), verbose=0)
    assert list(model.fixed_effects.index) == ["one", "dose"]


def test_random_effects_have_full_covariance_by_default(frame, tmp_path):
    frame["y"] += frame.dose * frame.groupby("clinic").y.transform("first")
    data = to_observations(frame)
    fit_linear(data, latent_dim=None).save(tmp_path / "mixed.keras")
    model = keras.saving.load_model(tmp_path / "mixed.keras")
    expected = sm.MixedLM(data.x, data.fixed.astype(float), data.groups, data.random).fit(
        reml=False
    )
    assert model.latent_dim == 2
    assert model.log_prob(data).sum() == pytest.approx(expected.llf, abs=1e-3)
