"""Posterior tests that need repeated runs, a reference sampler or a new process."""

import itertools
import json

import numpy as np
import pytest
from helpers import ROOT, start_python, tensorflow_only, wait_for_output
from posterior_helpers import fit_posterior, make_logistic_model
from scipy import special, stats

import keras_pmd as pmd

PRINT_LOG_EVIDENCE = """
import pathlib, pickle, sys
print(pickle.loads(pathlib.Path(sys.argv[1]).read_bytes()).log_evidence)
"""


@tensorflow_only
def test_logistic_regression_matches_nuts(rng, tfd):
    import tensorflow as tf
    import tensorflow_probability as tfp

    X = rng.normal(size=(150, 3)).astype("float32")
    y = (rng.random(150) < special.expit(X @ [2, -1, 0] + 0.5)).astype("float32")
    design = np.column_stack([X, np.ones(150, "float32")])

    def compute_log_joint(theta):
        log_likelihood = tf.reduce_sum(tfd.Bernoulli(logits=theta @ design.T).log_prob(y), -1)
        return log_likelihood - tf.reduce_sum(theta**2, -1) / 2

    @tf.function
    def run_nuts():
        kernel = tfp.mcmc.NoUTurnSampler(compute_log_joint, 0.15, max_tree_depth=4)
        return tfp.mcmc.sample_chain(
            60, tf.zeros((100, 4)), kernel=kernel, num_burnin_steps=30, trace_fn=None, seed=0
        )

    draws = run_nuts().numpy().reshape(-1, 4)
    posterior = pmd.weight_posterior(make_logistic_model(), X, y, verbose=0)
    assert (np.abs(posterior.mean() - draws.mean(0)) < 0.2 * draws.std(0)).all()
    np.testing.assert_allclose(posterior.std(), draws.std(0), rtol=0.12)


def test_monte_carlo_errors_are_calibrated():
    prior = {"rate": stats.gamma(3)}
    z_scores = []
    for seed in range(24):
        posterior = fit_posterior(
            lambda theta: -np.asarray(theta["rate"]), prior, num_particles=250, seed=seed
        )
        mean_z = (posterior.mean()["rate"] - 1.5) / posterior.mean_error()["rate"]
        evidence_z = (posterior.log_evidence + 3 * np.log(2)) / posterior.log_evidence_error
        z_scores.append([mean_z, evidence_z])
    root_mean_squares = np.sqrt(np.mean(np.square(z_scores), axis=0))
    assert (root_mean_squares > 0.4).all()
    assert (root_mean_squares < 1.5).all()


def test_disagreeing_runs_raise():
    call_counter = itertools.count()
    with pytest.raises(RuntimeError, match="groups of particles never agreed"):
        fit_posterior(
            lambda theta: -(np.asarray(theta)[:, 0] ** 2),
            pmd.priors.Normal(1),
            num_particles=20,
            representation="particles",
            watch=lambda values: values + next(call_counter),
        )


@pytest.mark.parametrize("format_version", [1, 3])
def test_legacy_pickle_loads_before_the_package_is_imported(format_version):
    path = ROOT / f"tests/saved/format_{format_version}/posterior/vector_importance.pkl"
    record = json.loads(path.with_suffix(".json").read_text())
    output = wait_for_output(start_python("-c", PRINT_LOG_EVIDENCE, path))
    assert float(output.splitlines()[-1]) == record["log_evidence"]
