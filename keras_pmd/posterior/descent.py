"""Particle mirror descent for the parameters of any model.

After Dai, He, Dai and Song, "Provable Bayesian Inference via Particle Mirror Descent".
"""

from collections.abc import Callable

import numpy as np

from keras_pmd._arrays import (
    Data,
    Nest,
    Seed,
    Tensor,
    count_rows,
    get_density_dtype,
    make_rng,
    to_dense,
)
from keras_pmd._checks import check_choice, check_count
from keras_pmd._data.conversion import as_array, check_row_counts
from keras_pmd._progress import ProgressReporter
from keras_pmd.posterior.diagnostics.numerics import (
    NumericalError,
    check_float32_rounding,
    check_prior_draws,
)
from keras_pmd.posterior.likelihood_terms import make_terms_fn
from keras_pmd.posterior.log_density import BatchedLogDensity
from keras_pmd.posterior.priors.joint import JointPrior
from keras_pmd.posterior.result import Posterior, make_posterior
from keras_pmd.posterior.solver import SolverOptions, StepHistory, sample_posterior
from keras_pmd.posterior.target import PosteriorTarget

MAX_PARTICLE_VALUES = 2**26  # bounds num_particles · d, and thereby the memory
_MIN_PARTICLES = 20
_MIN_PARTICLES_PER_DIM = 2
# The solver needs this many particles to fit covariances, even if the result has fewer.
_MIN_SOLVER_PARTICLES = 256
_MIN_SOLVER_PARTICLES_PER_DIM = 4

# A chunk's terms should fit in the CPU cache, but each chunk also costs a pass over the data.
_CACHED_TERM_COUNT = 2**18
_PREFERRED_MIN_CHUNK_SIZE = 64
_MAX_TERM_COUNT = 2**23
_CHUNK_SIZE_RANGE = (2, 1024)

_FLOAT64_NOTE = "`log_likelihood` ran in 64 bits, because 32 were not enough."


def particle_mirror_descent(
    log_likelihood: Callable[..., Tensor],
    prior: object,
    data: Data = None,
    num_particles: int = 1000,
    seed: Seed = 0,
    batch_size: int | None = None,
    representation: str = "auto",
    use_gradients: bool = True,
    verbose: int = 1,
    *,
    watch: Callable[[np.ndarray], np.ndarray] | None = None,
) -> Posterior:
    """Compute the posterior p(θ | data) ∝ prior(θ) · exp(Σ log_likelihood(θ, data)).

    Args:
        log_likelihood: Takes θ for m particles and all of `data`, in order, and returns
            `(m, rows)` terms, or fewer columns. Without `data` it takes only θ and returns `(m,)`.
            Write it in `keras.ops` or in NumPy, and return −inf where θ is impossible.
        prior: One distribution over vectors, for which θ is `(m, d)`, or a dict of distributions,
            for which θ is a dict of vectors `(m, k)` and scalars `(m, 1)` in natural units. Each
            is a `Prior`, or a SciPy or TFP distribution. An entry may also be a function that
            takes earlier entries by name and returns a distribution.
        data: An array, a tuple or dict of arrays with the same number of rows, or `None`.
        num_particles: The number m of particles. Monte Carlo errors decrease as 1 / √m.
        seed: The random seed of the whole run.
        batch_size: Limits the memory: one call computes about `batch_size · num_particles` terms.
        representation: How the particles are renewed. `"kde"` draws them from a mixture fitted to
            the previous ones; `"particles"` resamples them and applies MCMC moves; `"auto"` uses
            the first method whenever its effective sample size is sufficient.
        use_gradients: Whether `log_likelihood` may be differentiated.
        verbose: 1 shows a progress bar, and 0 prints nothing.
        watch: Maps flat parameter values, `(n, d)`, to the quantities, `(n, k)`, that the
            convergence diagnostics monitor. By default they monitor the values themselves.

    Returns:
        A `Posterior`, which also holds the log evidence.

    Raises:
        ValueError: If `log_likelihood` returns a wrong shape, is −inf everywhere, or is NaN or
            dominated by rounding error near the posterior.
        RuntimeError: If independent groups of particles never agree, or the particles collapse.

    Example:
        >>> from scipy import stats
        >>> def log_likelihood(theta, counts):
        ...     return counts * keras.ops.log(theta["rate"]) - theta["rate"]
        >>> prior, counts = {"rate": stats.gamma(2)}, [3.0, 5.0, 2.0]
        >>> post = pmd.particle_mirror_descent(log_likelihood, prior, counts, verbose=0)
        >>> print(post.mean()["rate"].round())
        3.0
    """
    data = None if data is None else _convert_data(data)
    rng = make_rng(seed)
    check_choice("representation", representation, ("auto", "kde", "particles"))
    dtype = get_density_dtype()
    joint_prior = JointPrior(prior, dtype)
    dim = joint_prior.dim
    min_particles = max(_MIN_PARTICLES, _MIN_PARTICLES_PER_DIM * dim)
    check_count("num_particles", num_particles, min_particles, MAX_PARTICLE_VALUES // dim)
    row_count = 1 if data is None else count_rows(data)
    chunk_size = _compute_chunk_size(row_count, batch_size, num_particles)
    terms_fn = make_terms_fn(log_likelihood, joint_prior.layout, data)
    solver_particles = max(
        num_particles, _MIN_SOLVER_PARTICLES, _MIN_SOLVER_PARTICLES_PER_DIM * dim
    )
    options = SolverOptions(solver_particles, representation, watch)
    progress = ProgressReporter(verbose, unit_name="step")

    def report_step(ess_fraction: float) -> None:
        progress.advance_bar(metrics={"ess": ess_fraction * num_particles})

    def compute_posterior(joint_prior: JointPrior, dtype: str, notes: list[str]) -> Posterior:
        example_theta = joint_prior.constrain_points(joint_prior.pilot_points)
        likelihood = BatchedLogDensity(terms_fn, data, example_theta, chunk_size, dtype)
        if not likelihood.is_float64:
            check_float32_rounding("`data`", data)
        target = PosteriorTarget(joint_prior, likelihood, use_gradients)
        check_prior_draws(target)
        history = StepHistory(on_step=report_step)
        sample = sample_posterior(target, options, history, rng)
        progress.finish_bar()
        notes = [*notes, *(f"`log_likelihood` {note}." for note in likelihood.notes)]
        return make_posterior(sample, history, num_particles, notes, rng)

    try:
        return compute_posterior(joint_prior, dtype, notes=[])
    except NumericalError as float32_error:
        if dtype == "float64":
            raise
        try:
            return compute_posterior(JointPrior(prior, "float64"), "float64", [_FLOAT64_NOTE])
        except NumericalError:
            raise
        except Exception as error:  # for example, the function has float32 tensors of its own
            raise float32_error from error


def _compute_chunk_size(row_count: int, batch_size: int | None, num_particles: int) -> int:
    """Compute the number of particles in one call of the log-likelihood."""
    if batch_size is None:
        min_size = min(_PREFERRED_MIN_CHUNK_SIZE, _MAX_TERM_COUNT // row_count)
        size = max(_CACHED_TERM_COUNT // row_count, min_size)
    else:
        size = check_count("batch_size", batch_size) * num_particles // row_count
    size = 2 ** int(np.log2(np.clip(size, *_CHUNK_SIZE_RANGE)))
    # With equal lengths, the shape check could not detect a transposed result.
    return size + 1 if size == row_count else size


def _convert_data(data: Data) -> Nest:
    """Convert `data` to NumPy arrays of equal length. Integers keep their dtype, for indexing."""

    def convert_array(value: Data) -> np.ndarray:
        return to_dense(as_array("data", value, "float64", keep_integers=True))

    if isinstance(data, dict):
        return check_row_counts("data", {key: convert_array(value) for key, value in data.items()})
    if isinstance(data, tuple | list) and data and all(getattr(item, "ndim", 0) for item in data):
        return check_row_counts("data", tuple(map(convert_array, data)))
    return check_row_counts("data", convert_array(data))
