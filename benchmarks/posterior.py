"""Compares `particle_mirror_descent` with BlackJAX's adaptive tempered SMC on conjugate regression.

BlackJAX uses HMC moves preconditioned by the particles' covariance, and the fewest moves that reach
the accuracy target: means within 0.2 sd, sds within 15%, and the log evidence within 1 nat. Each
method is timed after a warm-up call, so BlackJAX's time excludes compilation.
"""

from typing import NamedTuple

import blackjax
import common
import jax
import jax.numpy as jnp
import numpy as np
from keras import ops

import keras_pmd as pmd

PARTICLE_COUNT = 1000
HALF_LOG_2PI = 0.9189385
PROBLEM_SIZES = ((1000, 5), (10_000, 20), (100_000, 50))  # rows and parameters
MAX_BLACKJAX_ROWS = 10_000
MOVE_COUNTS = (1, 2, 4, 8)
LEAPFROG_STEP_COUNT = 3
TARGET_ESS_FRACTION = 0.5
MAX_ERRORS = (0.2, 0.15, 1)  # the accuracy target, in the order of `compute_errors`


class ExactPosterior(NamedTuple):
    mean: np.ndarray
    std: np.ndarray
    log_evidence: float


class ParticleEstimate(NamedTuple):
    particles: np.ndarray
    weights: np.ndarray
    log_evidence: float


def log_likelihood(theta, data, xp=ops):
    X, y = data
    return -0.5 * (y - xp.matmul(theta, xp.transpose(X))) ** 2 - HALF_LOG_2PI


def make_regression_problem(row_count, dim):
    """Return float32 data `(X, y)` with correlated features, and the exact posterior."""
    rng = np.random.default_rng(0)
    X = rng.normal(size=(row_count, dim)) + rng.normal(size=(row_count, 1))
    y = X @ rng.normal(size=dim) + rng.normal(size=row_count)
    precision = np.eye(dim) + X.T @ X
    mean = np.linalg.solve(precision, X.T @ y)
    std = np.sqrt(np.diag(np.linalg.inv(precision)))
    log_occam_factor = -(mean @ mean + np.linalg.slogdet(precision).logabsdet) / 2
    log_evidence = log_likelihood(mean, (X, y), np).sum() + log_occam_factor
    return (X.astype("float32"), y.astype("float32")), ExactPosterior(mean, std, log_evidence)


def compute_errors(estimate, exact):
    """Return the largest errors of a mean (in sd) and an sd (relative), and of the log evidence."""
    mean = estimate.weights @ estimate.particles
    std = np.sqrt(estimate.weights @ (estimate.particles - mean) ** 2)
    return (
        np.abs((mean - exact.mean) / exact.std).max(),
        np.abs(std / exact.std - 1).max(),
        abs(estimate.log_evidence - exact.log_evidence),
    )


def run_mirror_descent(data):
    prior = pmd.priors.Normal(data[0].shape[1])
    posterior = pmd.particle_mirror_descent(log_likelihood, prior, data, PARTICLE_COUNT, verbose=0)
    return ParticleEstimate(posterior.particles, posterior.weights, posterior.log_evidence)


def compile_tempered_smc(data, move_count):
    """Compile BlackJAX's SMC step, and return a function that runs it to the posterior."""
    dim = data[0].shape[1]
    hmc_kernel = blackjax.hmc.build_kernel()
    step_size = 0.8 * dim**-0.25  # the optimal scaling of HMC with the dimension

    @jax.jit
    def take_smc_step(key, state, data):
        covariance = jnp.cov(state.particles.T, aweights=state.weights)

        def take_hmc_step(key, chain, log_density):
            return hmc_kernel(key, chain, log_density, step_size, covariance, LEAPFROG_STEP_COUNT)

        smc = blackjax.adaptive_tempered_smc(
            lambda theta: -0.5 * theta @ theta,
            lambda theta: log_likelihood(theta, data, jnp).sum(),
            take_hmc_step,
            blackjax.hmc.init,
            {},
            blackjax.smc.resampling.systematic,
            TARGET_ESS_FRACTION,
            num_mcmc_steps=move_count,
        )
        return smc.step(key, state)

    def initialize_state(key):
        return blackjax.smc.tempered.init(jax.random.normal(key, (PARTICLE_COUNT, dim)))

    def run_smc():
        key = jax.random.key(0)
        state = initialize_state(key)
        log_evidence = 0.0
        while state.tempering_param < 1:
            key, step_key = jax.random.split(key)
            state, info = take_smc_step(step_key, state, data)
            log_evidence += float(info.log_likelihood_increment)
        particles = np.array(state.particles, float)
        return ParticleEstimate(particles, np.array(state.weights, float), log_evidence)

    warmup_key = jax.random.key(0)
    jax.block_until_ready(take_smc_step(warmup_key, initialize_state(warmup_key), data))
    return run_smc


def benchmark_mirror_descent(data, exact):
    """Return the method's name, its seconds and its errors."""
    run_mirror_descent(data)
    estimate, seconds = common.time_call(run_mirror_descent, data)
    return "PMD", seconds, compute_errors(estimate, exact)


def benchmark_blackjax(data, exact):
    """Return the same for the fewest moves that reach the target, or else for the most moves."""
    for move_count in MOVE_COUNTS:
        estimate, seconds = common.time_call(compile_tempered_smc(data, move_count))
        errors = compute_errors(estimate, exact)
        if np.less(errors, MAX_ERRORS).all():
            break
    return f"BlackJAX, {move_count} moves", seconds, errors


def main():
    error_columns = ("error of mean, in sd", "relative error of sd", "error of log evidence")
    common.print_header("Conjugate regression", "rows", "d", "method", "seconds", *error_columns)
    for row_count, dim in PROBLEM_SIZES:
        data, exact = make_regression_problem(row_count, dim)
        benchmarks = [benchmark_mirror_descent]
        if row_count <= MAX_BLACKJAX_ROWS:
            benchmarks.append(benchmark_blackjax)
        for run_benchmark in benchmarks:
            name, seconds, errors = run_benchmark(data, exact)
            cells = [f"{value:.2f}" for value in (seconds, *errors)]
            common.print_row(row_count, dim, name, *cells)


if __name__ == "__main__":
    main()
