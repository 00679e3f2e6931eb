"""Records pickled posteriors, and their query results, with the importable release of keras-pmd.

Usage: python tests/saved/record_posterior.py FORMAT_VERSION

Existing files are kept, because the files of a released format must never change.
"""

import argparse
import json
import pickle
import sys
from pathlib import Path

import numpy as np
from scipy import stats

import keras_pmd as pmd

sys.path.append(str(Path(__file__).parent.parent))
from posterior_helpers import (  # noqa: E402
    compute_constant_log_likelihood,
    compute_normal_log_pdf,
    fit_posterior,
    make_effect_prior,
)

QUANTILE_LEVELS = [0.1, 0.5, 0.9]


def compute_bimodal_log_likelihood(theta, y):
    theta = np.asarray(theta)
    return compute_normal_log_pdf(np.asarray(y), theta[:, :1] ** 2 + theta[:, 1:], 0.5)


def compute_funnel_log_likelihood(theta):
    theta = np.asarray(theta)
    return compute_normal_log_pdf(theta[:, 1], 0, np.exp(theta[:, 0] / 2))


def compute_hierarchical_log_likelihood(theta, y):
    return compute_normal_log_pdf(np.asarray(y), np.asarray(theta["effect"]), 5.0)


def make_cases(format_version):
    """Map each case's name to its log-likelihood, prior, data and representation."""
    Normal = pmd.priors.Normal
    y = [2.0, 2.5]
    cases = {
        "vector_importance": (compute_bimodal_log_likelihood, Normal(2), y, "auto"),
        "vector_smc": (compute_bimodal_log_likelihood, Normal(2), y, "particles"),
    }
    if format_version == 1:  # it required data, and had neither named nor SciPy priors
        return cases
    funnel_prior = Normal(scale=[2, 30])
    hierarchical_prior = {
        "mu": Normal(scale=5),
        "tau": stats.halfcauchy(scale=5),
        "effect": make_effect_prior,
    }
    constrained_prior = {
        "fraction": stats.beta([2, 5], 3),
        "simplex": stats.dirichlet([2, 3, 5]),
        "location": stats.Normal(mu=3, sigma=2),
    }
    scipy_prior = stats.multivariate_normal([1, -1], [[1, 0.5], [0.5, 2]])
    return cases | {
        "funnel_importance": (compute_funnel_log_likelihood, funnel_prior, None, "auto"),
        "funnel_smc": (compute_funnel_log_likelihood, funnel_prior, None, "particles"),
        "dependent": (compute_hierarchical_log_likelihood, hierarchical_prior, [9.0, 0, 3], "auto"),
        "supports": (compute_constant_log_likelihood, constrained_prior, None, "auto"),
        "scipy_vector": (compute_bimodal_log_likelihood, scipy_prior, y, "auto"),
    }


def query_posterior(posterior, format_version):
    """Return the result of each query that `format_version` supports."""
    theta = posterior.sample(4, seed=0)
    expected = {
        "theta": theta,
        "log_prob": posterior.log_prob(theta),
        "mean": posterior.mean(),
        "std": posterior.std(),
        "weighted_particle_mean": posterior.weights
        @ getattr(posterior, "flat_particles", posterior.particles),
        "log_evidence": posterior.log_evidence,
        "ess_history": posterior.ess_history,
        "moves": posterior.moves,
    }
    if format_version == 1:
        return expected
    return expected | {
        "sample": theta,
        "quantile": posterior.quantile(QUANTILE_LEVELS),
        "mean_error": posterior.mean_error(),
        "log_evidence_error": posterior.log_evidence_error,
        "names": posterior.names,
        "notes": posterior.notes,
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("format_version", type=int)
    format_version = parser.parse_args().format_version
    output_directory = Path(__file__).parent / f"format_{format_version}" / "posterior"
    output_directory.mkdir(parents=True, exist_ok=True)
    for name, (log_likelihood, prior, data, representation) in make_cases(format_version).items():
        path = output_directory / f"{name}.pkl"
        if path.exists():
            continue
        posterior = fit_posterior(
            log_likelihood, prior, data, num_particles=200, representation=representation
        )
        # A query caches values that the pickle then includes, so both orders are recorded.
        unqueried_bytes = pickle.dumps(posterior)
        expected = query_posterior(posterior, format_version)
        is_cached = name == "vector_importance"
        path.write_bytes(pickle.dumps(posterior) if is_cached else unqueried_bytes)
        path.with_suffix(".json").write_text(json.dumps(expected, default=np.ndarray.tolist))


if __name__ == "__main__":
    main()
