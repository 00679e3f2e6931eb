"""Compares `particle_mirror_descent` with NumPyro's NUTS and with nautilus on posteriordb.

Every method gets the same likelihood, and its time includes compilation. NUTS runs one chain,
initialized at a posterior sample, for the fewest samples that reach the accuracy target: every mean
within 0.15 reference sd and every sd within 15%. The baselines need KERAS_BACKEND=jax.
"""

import argparse
import contextlib
import functools
import inspect
import os
import time
from typing import NamedTuple

import common
import numpy as np
import posteriordb_models as models
from keras import ops
from scipy import stats

import keras_pmd as pmd

MAX_ERROR = 0.15
NUTS_CHUNK_SIZE = 250  # samples between accuracy checks; also the length of the warm-up
MAX_NUTS_SAMPLES = 10_000
PILOT_PARTICLE_COUNT = 250
NESTED_LIVE_POINT_COUNT = 500
NESTED_EFFECTIVE_SAMPLE_SIZE = 1000
MAX_PARAMETER_COUNT = 99  # exceeds the dimension of every model


class RunResult(NamedTuple):
    cpu_seconds: float
    mean_error: float
    std_error: float
    log_evidence: float


def is_conditional_prior(entry):
    """Return whether an entry of a prior is a function of earlier entries."""
    return callable(entry) and not isinstance(entry, pmd.priors.Prior)


def squeeze_scalars(samples):
    """Reshape each `(n, 1)` array of a dict to `(n,)`, as in a `Posterior`."""
    return {key: array[:, 0] if array.shape[1] == 1 else array for key, array in samples.items()}


def run_mirror_descent(name, directory, seed):
    model, reference = models.load_model(name, directory, ops, ops.scan)
    start = time.process_time()
    posterior = pmd.particle_mirror_descent(
        model.log_likelihood, model.prior, model.data, seed=seed, verbose=0
    )
    seconds = time.process_time() - start
    errors = models.compute_errors(model, reference, posterior.particles, posterior.weights)
    return RunResult(seconds, *errors, posterior.log_evidence)


def to_numpyro_distribution(distribution):
    """Convert a `pmd.priors.Normal` or a frozen SciPy distribution."""
    import numpyro.distributions as dist

    if isinstance(distribution, pmd.priors.Normal):
        return dist.Normal(distribution.loc, distribution.scale).expand((distribution.dim or 1,))
    shape_count = distribution.dist.numargs
    positional = dict(zip(("loc", "scale"), distribution.args[shape_count:], strict=False))
    options = {"loc": 0, "scale": 1, **positional, **distribution.kwds}
    arguments = [*distribution.args[:shape_count], options["loc"], options["scale"]]
    arrays = [np.array(argument, float, ndmin=1) for argument in arguments]
    *shapes, loc, scale = np.broadcast_arrays(*arrays)
    constructors = {
        "halfcauchy": lambda: dist.HalfCauchy(scale),
        "halfnorm": lambda: dist.HalfNormal(scale),
        "uniform": lambda: dist.Uniform(loc, loc + scale),
        "beta": lambda: dist.Beta(*shapes),
        "gamma": lambda: dist.Gamma(shapes[0], 1 / scale),
        "lognorm": lambda: dist.LogNormal(np.log(scale), shapes[0]),
        "truncnorm": lambda: dist.TruncatedNormal(loc, scale, low=0.0),
    }
    return constructors[distribution.dist.name]()


class NumPyroPrior:
    """A model's prior in NumPyro, with the bijections from unconstrained space."""

    def __init__(self, prior):
        import numpyro.distributions as dist

        self._make_bijection = dist.biject_to
        self._keys = list(prior)
        self._independent = {
            key: to_numpyro_distribution(entry)
            for key, entry in prior.items()
            if not is_conditional_prior(entry)
        }
        # The conditional entries of the centered eight schools and of garch11.
        self._conditional = {
            "theta": lambda theta: dist.Normal(theta["mu"], theta["tau"]).expand((8,)),
            "beta1": lambda theta: dist.Uniform(0, 1 - theta["alpha1"]),
        }

    def to_constrained(self, unconstrained):
        """Return the parameters in natural units, and the log prior with its log Jacobian."""
        theta = {}
        log_prior = 0
        for key in self._keys:
            distribution = self._get_distribution(key, theta)
            bijection = self._make_bijection(distribution.support)
            theta[key] = bijection(unconstrained[key])
            log_jacobian = bijection.log_abs_det_jacobian(unconstrained[key], theta[key])
            log_prior += (distribution.log_prob(theta[key]) + log_jacobian).sum()
        return theta, log_prior

    def to_unconstrained(self, theta):
        return {
            key: self._make_bijection(self._get_distribution(key, theta).support).inv(theta[key])
            for key in self._keys
        }

    def _get_distribution(self, key, theta):
        if key in self._independent:
            return self._independent[key]
        return self._conditional[key](theta)


@functools.cache
def fit_pilot_posterior(name, directory):
    model, _ = models.load_model(name, directory, np)
    return pmd.particle_mirror_descent(
        model.log_likelihood, model.prior, model.data, PILOT_PARTICLE_COUNT, verbose=0
    )


def run_nuts(name, directory, seed):
    import jax
    import jax.numpy as jnp
    from numpyro.infer import NUTS

    model, reference = models.load_model(name, directory, jnp, jax.lax.scan)
    data = jax.tree.map(jnp.asarray, model.data)
    prior = NumPyroPrior(model.prior)

    def compute_potential(unconstrained):
        theta, log_prior = prior.to_constrained(unconstrained)
        batched = {key: value[None] for key, value in theta.items()}
        return -(log_prior + model.log_likelihood(batched, data).sum())

    kernel = NUTS(potential_fn=compute_potential)

    def take_step(state, _):
        state = kernel.sample(state, (), {})
        theta, _ = prior.to_constrained(state.z)
        return state, theta

    @jax.jit
    def sample_chunk(state):
        return jax.lax.scan(take_step, state, length=NUTS_CHUNK_SIZE)

    # Initializing at a posterior sample keeps the chain out of minor local modes.
    pilot_sample = fit_pilot_posterior(name, directory).sample(1, seed)
    initial_theta = {key: jnp.asarray(value).reshape(-1) for key, value in pilot_sample.items()}
    initial_position = prior.to_unconstrained(initial_theta)

    start = time.process_time()
    initialize_state = jax.jit(lambda key: kernel.init(key, NUTS_CHUNK_SIZE, initial_position))
    state = initialize_state(jax.random.PRNGKey(seed))
    state, _ = sample_chunk(jax.tree.map(np.asarray, state))  # warm-up
    chunks = []
    for _ in range(MAX_NUTS_SAMPLES // NUTS_CHUNK_SIZE):
        state, chunk = sample_chunk(state)
        chunks.append(jax.tree.map(np.asarray, chunk))
        samples = {
            key: np.concatenate([chunk[key] for chunk in chunks], dtype=float)
            for key in model.prior
        }
        errors = models.compute_errors(model, reference, squeeze_scalars(samples))
        if max(errors) < MAX_ERROR:
            break
    return RunResult(time.process_time() - start, *errors, log_evidence=np.nan)


def transform_unit_cube(prior, cube):
    """Map `(n, d)` uniform points to named parameters, by each prior's quantile function."""
    theta = {}
    offset = 0
    for key, distribution in prior.items():
        if is_conditional_prior(distribution):
            parent_names = inspect.getfullargspec(distribution).args
            distribution = distribution(*(theta[name] for name in parent_names))
        if isinstance(distribution, pmd.priors.Normal):
            loc = distribution.loc + np.zeros(distribution.dim or 1)
            distribution = stats.norm(loc, distribution.scale)
        size = np.atleast_1d(distribution.median()).shape[-1]
        theta[key] = distribution.ppf(cube[:, offset : offset + size])
        offset += size
    return theta


def run_nested_sampling(name, directory, seed):
    import nautilus

    model, reference = models.load_model(name, directory, np)

    def log_likelihood(cube):
        with np.errstate(all="ignore"):
            terms = model.log_likelihood(transform_unit_cube(model.prior, cube), model.data)
            return np.fmax(terms.sum(axis=1), -np.inf)  # maps NaN to -inf

    medians = transform_unit_cube(model.prior, np.full((1, MAX_PARAMETER_COUNT), 0.5))
    sampler = nautilus.Sampler(
        lambda cube: cube,
        log_likelihood,
        n_dim=sum(median.shape[1] for median in medians.values()),
        n_live=NESTED_LIVE_POINT_COUNT,
        vectorized=True,
        seed=seed,
    )
    start = time.process_time()
    sampler.run(n_eff=NESTED_EFFECTIVE_SAMPLE_SIZE)
    seconds = time.process_time() - start
    cube, log_weights, _ = sampler.posterior()
    samples = squeeze_scalars(transform_unit_cube(model.prior, cube))
    errors = models.compute_errors(model, reference, samples, np.exp(log_weights))
    return RunResult(seconds, *errors, sampler.log_z)


def make_precision_context(model_name, method):
    """Enable float64 for NUTS on gp_pois_regr, whose Cholesky factorization fails in float32.

    `particle_mirror_descent` gets no such setting, and must detect the failure itself.
    """
    if (model_name, method) != ("gp_pois_regr", "nuts"):
        return contextlib.nullcontext()
    import jax

    return jax.enable_x64(True)


METHODS = {"pmd": run_mirror_descent, "nuts": run_nuts, "nautilus": run_nested_sampling}


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data-dir", default=os.environ.get("KERAS_PMD_DATA"))
    parser.add_argument("--models", nargs="+", choices=models.MODELS, default=list(models.MODELS))
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=list(METHODS))
    parser.add_argument("--seeds", type=int, default=3)
    args = parser.parse_args()
    if args.data_dir is None:
        parser.error("--data-dir or KERAS_PMD_DATA must name the parent directory of posteriordb/")
    return args


def main():
    args = parse_arguments()
    directory = f"{args.data_dir}/posteriordb"
    common.print_header(
        "posteriordb",
        "model",
        "method",
        "median CPU seconds",
        "largest error of a mean, in sd",
        "largest error of an sd",
        "log evidence",
    )
    ops.convert_to_numpy(ops.ones(1) + 1)  # initializes the backend before any timing
    for name in args.models:
        for method in args.methods:
            with make_precision_context(name, method):
                runs = [METHODS[method](name, directory, seed) for seed in range(args.seeds)]
            seconds, mean_errors, std_errors, log_evidences = np.transpose(runs)
            common.print_row(
                name,
                method,
                f"{np.median(seconds):.2f}",
                f"{mean_errors.max():.2f}",
                f"{std_errors.max():.0%}",
                f"{np.median(log_evidences):.2f}",
            )


if __name__ == "__main__":
    main()
