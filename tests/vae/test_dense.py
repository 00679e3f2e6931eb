"""The initialization and layer rescaling of `PMDVAE.dense`."""

import keras
import numpy as np
import pandas as pd
import pytest
from helpers import make_patterns
from vae_helpers import assert_weights_equal, make_rescaled_vae, make_unscaled_vae

import keras_pmd as pmd
from keras_pmd import likelihoods

pytestmark = pytest.mark.core


def test_every_likelihood_is_initialized_at_the_data_mean(rng):
    row_count = 400
    frame = pd.DataFrame({"kind": rng.choice(3, row_count, p=[0.1, 0.1, 0.8])})
    frame["n"] = rng.poisson(900, row_count)
    frame["size"] = np.where(rng.random(row_count) < 0.2, np.nan, rng.normal(-50, 5, row_count))
    x = {
        "table": frame,
        "image": rng.random((row_count, 3, 2)) < 0.9,
        "words": rng.choice(4, (row_count, 5), p=[0.05, 0.85, 0.05, 0.05]),
        "one_hot": np.eye(2)[(rng.random(row_count) < 0.2).astype(int)],
        "successes": rng.binomial(20, 0.1, (row_count, 2)),
        "counts": rng.poisson(0.1, (row_count, 2)),
    }
    column_groups = [
        (likelihoods.Gaussian("decoder"), ["size"]),
        ("negative_binomial", ["n"]),
        (likelihoods.Categorical(num_classes=3), ["kind"]),
    ]
    likelihood = {
        "table": likelihoods.Columns(column_groups),
        "image": "bernoulli_logits",
        "words": likelihoods.Categorical(from_logits=True, num_classes=4),
        "one_hot": "categorical",
        "successes": likelihoods.Binomial(20),
        "counts": likelihoods.Poisson(from_log=True),
    }
    shapes = {name: values.shape[1:] for name, values in x.items()}
    vae = pmd.PMDVAE.dense(shapes, 3, (8,), likelihood=likelihood, allow_missing=True)
    vae.compile(keras.optimizers.SGD(0.0), run_eagerly=True)
    assert np.isfinite(vae.train_on_batch(x)).all()

    means = vae.decode(np.zeros((1, 3)))
    np.testing.assert_allclose(means.pop("table")[0], [2, *frame.mean()[1:]], rtol=1e-4)
    np.testing.assert_allclose(means.pop("words")[0], np.eye(4)[x["words"]].mean(0), atol=1e-5)
    for name, mean in means.items():
        np.testing.assert_allclose(mean[0], x[name].mean(0), rtol=1e-4)


@pytest.mark.filterwarnings("ignore:Skipping nested container")
def test_rescaled_decoder_initially_equals_the_unscaled_one_but_rejects_its_weights(tmp_path, rng):
    rescaled_vae = make_rescaled_vae(2)
    unscaled_vae = make_unscaled_vae(2)
    z = rng.normal(size=(5, 2))
    np.testing.assert_allclose(rescaled_vae.decode(z), unscaled_vae.decode(z), atol=1e-5)
    path = tmp_path / "unscaled.weights.h5"
    unscaled_vae.save_weights(path)
    with pytest.raises(ValueError, match="could not be loaded"):
        rescaled_vae.load_weights(path)


def test_clone_keeps_the_rescaling_and_standardizes_from_the_data(rng):
    vae = make_rescaled_vae(5)
    clone = keras.models.clone_model(vae)
    for model in (vae, clone):
        model.compile("adam")
        model.fit(make_patterns(), epochs=0, verbose=0)
    z = rng.normal(size=(5, 5))
    np.testing.assert_allclose(clone.decode(z), vae.decode(z), atol=1e-5)


def test_seed_determines_the_initial_weights():
    expected_weights = pmd.PMDVAE.dense(5, 3, seed=1).get_weights()
    assert_weights_equal(pmd.PMDVAE.dense(5, 3, seed=1), expected_weights)
