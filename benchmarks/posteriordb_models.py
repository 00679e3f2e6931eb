"""Ten models of posteriordb, each written once for `keras.ops`, NumPy and `jax.numpy`.

Each builder takes the model's `dataset`, the array namespace `xp`, and that namespace's `scan`
function or `None`. In the shapes below, m is the number of particles.
"""

import json
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np
from scipy import stats

import keras_pmd as pmd

Normal = pmd.priors.Normal
HALF_LOG_2PI = 0.9189385332046727
GP_JITTER = 1e-10  # as in the Stan model
ODE_STEPS_PER_YEAR = 3


class BenchmarkModel(NamedTuple):
    prior: dict
    log_likelihood: Callable
    data: object
    to_reference_columns: Callable  # from named samples to posteriordb's quantities, (m, k)


class ReferencePosterior(NamedTuple):
    """The mean and the standard deviation of each of posteriordb's quantities, `(k,)`."""

    mean: np.ndarray
    std: np.ndarray


def compute_normal_log_prob(xp, x, mean, std):
    return -0.5 * ((x - mean) / std) ** 2 - xp.log(std) - HALF_LOG_2PI


def make_column_selector(*names):
    return lambda theta: np.column_stack([theta[name] for name in names])


def run_recurrence(update_state, initial_state, inputs, xp, scan):
    """Return the state after each `state = update_state(state, input)`, stacked on axis 1."""
    if scan is None:
        states = [initial_state]
        for index in range(inputs.shape[0]):
            states.append(update_state(states[-1], inputs[index]))
        return xp.stack(states[1:], axis=1)

    def update_and_emit_state(state, value):
        new_state = update_state(state, value)
        return new_state, new_state

    _, states = scan(update_and_emit_state, initial_state, inputs)
    return xp.moveaxis(states, 0, 1)


def build_eight_schools_centered(dataset, xp, scan):
    prior = {
        "mu": Normal(scale=5),
        "tau": stats.halfcauchy(scale=5),
        "theta": lambda mu, tau: Normal(8, mu, tau),
    }

    def log_likelihood(theta, data):
        y, sigma = data
        return compute_normal_log_prob(xp, y, theta["theta"], sigma)

    data = (dataset["y"], dataset["sigma"])
    return BenchmarkModel(prior, log_likelihood, data, make_column_selector("theta", "mu", "tau"))


def build_eight_schools_noncentered(dataset, xp, scan):
    prior = {"mu": Normal(scale=5), "tau": stats.halfcauchy(scale=5), "z": Normal(8)}

    def log_likelihood(theta, data):
        y, sigma = data
        return compute_normal_log_prob(xp, y, theta["mu"] + theta["tau"] * theta["z"], sigma)

    def to_reference_columns(theta):
        effects = theta["mu"][:, None] + theta["tau"][:, None] * theta["z"]
        return np.column_stack([effects, theta["mu"], theta["tau"]])

    data = (dataset["y"], dataset["sigma"])
    return BenchmarkModel(prior, log_likelihood, data, to_reference_columns)


def build_autoregression(dataset, xp, scan):
    order = int(dataset["K"])
    prior = {
        "alpha": Normal(scale=10),
        "beta": Normal(order, scale=10),
        "sigma": stats.halfcauchy(scale=2.5),
    }

    def log_likelihood(theta, y):
        lagged = xp.stack([y[order - lag : -lag] for lag in range(1, order + 1)])
        mean = theta["alpha"] + xp.matmul(theta["beta"], lagged)
        return compute_normal_log_prob(xp, y[order:], mean, theta["sigma"])

    return BenchmarkModel(prior, log_likelihood, dataset["y"], make_column_selector(*prior))


def build_linear_regression(dataset, xp, scan):
    prior = {"beta": Normal(dataset["X"].shape[1], scale=10), "sigma": stats.halfnorm(scale=10)}

    def log_likelihood(theta, data):
        X, y = data
        mean = xp.matmul(theta["beta"], xp.transpose(X))
        return compute_normal_log_prob(xp, y, mean, theta["sigma"])

    data = (dataset["X"], dataset["y"])
    return BenchmarkModel(prior, log_likelihood, data, make_column_selector(*prior))


def build_gaussian_mixture(dataset, xp, scan):
    prior = {"mu": Normal(2, scale=2), "sigma": stats.halfnorm(scale=[2, 2]), "p": stats.beta(5, 5)}

    def log_likelihood(theta, y):
        mu = theta["mu"]
        sigma = theta["sigma"]
        first = xp.log(theta["p"]) + compute_normal_log_prob(xp, y, mu[:, :1], sigma[:, :1])
        second = xp.log1p(-theta["p"]) + compute_normal_log_prob(xp, y, mu[:, 1:], sigma[:, 1:])
        is_ordered = mu[:, :1] < mu[:, 1:]
        return xp.where(is_ordered, xp.logaddexp(first, second), -np.inf)

    return BenchmarkModel(prior, log_likelihood, dataset["y"], make_column_selector(*prior))


def build_arma(dataset, xp, scan):
    prior = {
        "mu": Normal(scale=10),
        "phi": Normal(scale=2),
        "theta": Normal(scale=2),
        "sigma": stats.halfcauchy(scale=2.5),
    }

    def log_likelihood(parameters, y):
        mu = parameters["mu"][:, 0]
        phi = parameters["phi"][:, 0]
        theta = parameters["theta"][:, 0]

        def update_residual(residual, pair):
            return pair[1] - mu - phi * pair[0] - theta * residual

        first_residual = y[0] - mu - phi * mu
        consecutive_pairs = xp.stack([y[:-1], y[1:]], axis=1)
        residuals = run_recurrence(update_residual, first_residual, consecutive_pairs, xp, scan)
        residuals = xp.concatenate([first_residual[:, None], residuals], axis=1)
        return compute_normal_log_prob(xp, residuals, 0, parameters["sigma"])

    return BenchmarkModel(prior, log_likelihood, dataset["y"], make_column_selector(*prior))


def build_garch(dataset, xp, scan):
    # The joint prior is flat: the density of alpha1 cancels that of beta1 given alpha1.
    prior = {
        "mu": stats.uniform(-100, 200),
        "alpha0": stats.uniform(0, 100),
        "alpha1": stats.beta(1, 2),
        "beta1": lambda alpha1: stats.uniform(0, 1 - alpha1),
    }

    def log_likelihood(theta, y):
        mu = theta["mu"][:, 0]
        alpha0 = theta["alpha0"][:, 0]
        alpha1 = theta["alpha1"][:, 0]
        beta1 = theta["beta1"][:, 0]

        def update_variance(variance, previous_y):
            return alpha0 + alpha1 * (previous_y - mu) ** 2 + beta1 * variance

        first_variance = xp.zeros_like(mu) + float(dataset["sigma1"]) ** 2
        variances = run_recurrence(update_variance, first_variance, y[:-1], xp, scan)
        variances = xp.concatenate([first_variance[:, None], variances], axis=1)
        return compute_normal_log_prob(xp, y, theta["mu"], xp.sqrt(variances))

    return BenchmarkModel(prior, log_likelihood, dataset["y"], make_column_selector(*prior))


def make_gp_prior():
    return {"rho": stats.gamma(25, scale=1 / 4), "alpha": stats.halfnorm(scale=2)}


def compute_gp_covariance(xp, theta, x, noise_variance):
    """Return the squared-exponential covariance of `(n,)` distinct inputs, `(m, n, n)`."""
    squared_distances = (x[:, None] - x[None]) ** 2
    correlation = xp.exp(-0.5 * squared_distances / theta["rho"][..., None] ** 2)
    covariance = theta["alpha"][..., None] ** 2 * correlation
    return xp.where(squared_distances == 0, covariance + noise_variance, covariance)


def apply_cholesky_factor(xp, matrix, vector, *, inverse):
    """Return L⁻¹ · vector if `inverse`, else L · vector, and the diagonal of L, each `(m, n)`.

    L is the Cholesky factor of `matrix`, `(m, n, n)`. A matrix that is not positive definite gives
    NaN for its own particle, whereas the libraries' functions raise for the whole batch.
    """
    results = []
    diagonal = []
    partial_sums = xp.zeros_like(vector)
    for index in range(vector.shape[1]):
        pivot = xp.sqrt(matrix[:, 0, :1])
        column = matrix[:, 1:, 0] / pivot
        element = vector[:, index : index + 1]
        if inverse:
            whitened = (element - partial_sums[:, :1]) / pivot
            results.append(whitened)
        else:
            whitened = element
            results.append(partial_sums[:, :1] + pivot * whitened)
        diagonal.append(pivot)
        partial_sums = partial_sums[:, 1:] + column * whitened
        matrix = matrix[:, 1:, 1:] - column[:, :, None] * column[:, None]
    return xp.concatenate(results, axis=1), xp.concatenate(diagonal, axis=1)


def build_gp_regression(dataset, xp, scan):
    prior = {**make_gp_prior(), "sigma": stats.halfnorm()}

    def log_likelihood(theta, data):
        x, y = data
        covariance = compute_gp_covariance(xp, theta, x, theta["sigma"][..., None])
        broadcast_y = y + xp.zeros_like(theta["rho"])
        whitened, diagonal = apply_cholesky_factor(xp, covariance, broadcast_y, inverse=True)
        return -0.5 * whitened**2 - xp.log(diagonal) - HALF_LOG_2PI

    data = (dataset["x"], dataset["y"])
    return BenchmarkModel(prior, log_likelihood, data, make_column_selector(*prior))


def build_gp_poisson_regression(dataset, xp, scan):
    prior = {**make_gp_prior(), "z": Normal(len(dataset["x"]))}

    def compute_log_rates(xp, theta, x):
        covariance = compute_gp_covariance(xp, theta, x, GP_JITTER)
        log_rates, _ = apply_cholesky_factor(xp, covariance, theta["z"], inverse=False)
        return log_rates

    def log_likelihood(theta, data):
        x, counts = data
        log_rates = compute_log_rates(xp, theta, x)
        return counts * log_rates - xp.exp(log_rates)

    def to_reference_columns(theta):
        batched = {"rho": theta["rho"][:, None], "alpha": theta["alpha"][:, None], "z": theta["z"]}
        log_rates = compute_log_rates(np, batched, dataset["x"])
        return np.column_stack([theta["rho"], theta["alpha"], log_rates])

    data = (dataset["x"], dataset["k"])
    return BenchmarkModel(prior, log_likelihood, data, to_reference_columns)


def build_hidden_markov_model(dataset, xp, scan):
    # `stay` holds the self-transition probabilities of the two states.
    prior = {"stay": stats.uniform([0, 0]), "mu": Normal(loc=[3, 10])}

    def log_likelihood(theta, y):
        log_stay = xp.log(theta["stay"])
        log_switch = xp.log1p(-theta["stay"])
        mu = theta["mu"]

        def update_forward(log_forward, observation):
            log_switched = xp.flip(log_forward + log_switch, axis=1)
            log_predicted = xp.logaddexp(log_forward + log_stay, log_switched)
            return log_predicted - 0.5 * (observation - mu) ** 2 - HALF_LOG_2PI

        log_initial = -0.5 * (y[0] - mu) ** 2 - HALF_LOG_2PI
        log_final = run_recurrence(update_forward, log_initial, y[1:], xp, scan)[:, -1]
        log_marginal = xp.logaddexp(log_final[:, :1], log_final[:, 1:])
        is_positive_and_ordered = (mu[:, :1] > 0) & (mu[:, :1] < mu[:, 1:])
        return xp.where(is_positive_and_ordered, log_marginal, -np.inf)

    def to_reference_columns(theta):
        first_stay, second_stay = theta["stay"].T
        transitions = [first_stay, 1 - first_stay, 1 - second_stay, second_stay]
        return np.column_stack([*transitions, theta["mu"]])

    return BenchmarkModel(prior, log_likelihood, dataset["y"], to_reference_columns)


def build_lotka_volterra(dataset, xp, scan):
    loc = np.array([1, 0.05, 1, 0.05])
    scale = np.array([0.5, 0.05, 0.5, 0.05])
    prior = {
        "theta": stats.truncnorm(-loc / scale, np.inf, loc, scale),
        "z_init": stats.lognorm([1, 1], scale=10),
        "sigma": stats.lognorm([1, 1], scale=np.exp(-1)),
    }
    step_count = len(dataset["y"]) * ODE_STEPS_PER_YEAR

    def log_likelihood(parameters, log_y):
        theta = parameters["theta"]
        growth_rates = xp.stack([theta[:, 0], -theta[:, 2]], axis=1) / ODE_STEPS_PER_YEAR
        interaction_rates = xp.stack([-theta[:, 1], theta[:, 3]], axis=1) / ODE_STEPS_PER_YEAR

        def compute_derivative(log_z):
            return growth_rates + interaction_rates * xp.exp(xp.flip(log_z, axis=1))

        def take_runge_kutta_step(log_z, _):
            k1 = compute_derivative(log_z)
            k2 = compute_derivative(log_z + k1 / 2)
            k3 = compute_derivative(log_z + k2 / 2)
            k4 = compute_derivative(log_z + k3)
            return log_z + (k1 + 2 * k2 + 2 * k3 + k4) / 6

        log_initial = xp.log(parameters["z_init"])
        steps = xp.zeros((step_count,))
        trajectory = run_recurrence(take_runge_kutta_step, log_initial, steps, xp, scan)
        yearly = trajectory[:, ODE_STEPS_PER_YEAR - 1 :: ODE_STEPS_PER_YEAR]
        log_z = xp.concatenate([log_initial[:, None], yearly], axis=1)
        log_prob = compute_normal_log_prob(xp, log_y, log_z, parameters["sigma"][:, None])
        return xp.sum(log_prob - log_y, axis=2)  # -log_y is the Jacobian of the log-normal

    log_y = np.log(np.vstack([dataset["y_init"], dataset["y"]]))
    return BenchmarkModel(prior, log_likelihood, log_y, make_column_selector(*prior))


# The stem of each model's JSON file, and its builder.
MODELS = {
    "eight schools, centred": (
        "eight_schools-eight_schools_noncentered",
        build_eight_schools_centered,
    ),
    "eight schools": ("eight_schools-eight_schools_noncentered", build_eight_schools_noncentered),
    "arK": ("arK-arK", build_autoregression),
    "blr": ("sblrc-blr", build_linear_regression),
    "low_dim_gauss_mix": ("low_dim_gauss_mix-low_dim_gauss_mix", build_gaussian_mixture),
    "arma11": ("arma-arma11", build_arma),
    "garch11": ("garch-garch11", build_garch),
    "gp_regr": ("gp_pois_regr-gp_regr", build_gp_regression),
    "gp_pois_regr": ("gp_pois_regr-gp_pois_regr", build_gp_poisson_regression),
    "hmm_example": ("hmm_example-hmm_example", build_hidden_markov_model),
    "lotka_volterra": ("hudson_lynx_hare-lotka_volterra", build_lotka_volterra),
}


def load_model(name, directory, xp, scan=None):
    """Return the `BenchmarkModel` and the `ReferencePosterior` of a key of `MODELS`."""
    file_stem, build_model = MODELS[name]
    record = json.loads((Path(directory) / f"{file_stem}.json").read_text())
    dataset = {key: np.array(value, float) for key, value in record["data"].items()}
    reference = ReferencePosterior(
        mean=np.array(list(record["mean"].values())), std=np.array(list(record["sd"].values()))
    )
    return build_model(dataset, xp, scan), reference


def compute_errors(model, reference, samples, weights=None):
    """Return the largest error of a mean, in reference sd, and the largest relative sd error."""
    values = model.to_reference_columns(samples)
    mean = np.average(values, axis=0, weights=weights)
    std = np.sqrt(np.average((values - mean) ** 2, axis=0, weights=weights))
    mean_error = np.abs((mean - reference.mean) / reference.std).max()
    return mean_error, np.abs(std / reference.std - 1).max()
