"""One step of adaptively tempered SMC, as a pure function of explicit state.

The particles target base^(1 − β) · posterior^β, and each step is a mirror descent step in β. They
form groups that are weighted and resampled separately, so that the variation between the groups
estimates the Monte Carlo error.
"""

from typing import NamedTuple, Protocol

import numpy as np

from keras_pmd._arrays import numpy_ops
from keras_pmd.inference.mirror import compute_ess, find_max_step_size, take_mirror_step
from keras_pmd.inference.resampling import resample_systematic
from keras_pmd.posterior.proposal.mixture import StudentTMixture
from keras_pmd.posterior.proposal.mixture_fit import fit_mixture, run_em
from keras_pmd.posterior.smc.rejuvenation import PointFn, run_mcmc_sweeps
from keras_pmd.posterior.target import PosteriorTarget

NUM_GROUPS = 16
_MAX_REJECTION_BATCHES = 256
_INITIAL_STEP_SIZE = 0.5
_EM_ITERATIONS_PER_STEP = 3  # the target changes little in one step


class BaseDistribution(Protocol):
    """A normalized density on `(m, d)` points, from which tempering starts."""

    def sample(self, count: int, rng: np.random.Generator) -> np.ndarray: ...
    def log_prob(self, points: np.ndarray) -> np.ndarray: ...
    def compute_gradient(self, points: np.ndarray) -> np.ndarray: ...


class TemperingPath(NamedTuple):
    """The geometric path from `base` to `target`, and the settings of the MCMC moves along it.

    Attributes:
        base: The distribution at β = 0.
        target: The distribution at β = 1.
        use_gradient: Whether the moves are HMC rather than pCN.
        max_sweeps: The maximum number of MCMC sweeps in one step.
        watch: Maps values to the quantities that must mix. By default the points must mix.
    """

    base: BaseDistribution
    target: PosteriorTarget
    use_gradient: bool
    max_sweeps: int
    watch: PointFn | None = None

    def log_prob(self, points: np.ndarray, beta: float) -> np.ndarray:
        if beta == 1:
            return self.target.log_prob(points)
        return take_mirror_step(self.base.log_prob(points), self.target.log_prob(points), beta)

    def compute_gradient(self, points: np.ndarray, beta: float) -> np.ndarray:
        target_gradient = self.target.compute_gradient(points)
        if beta == 1:
            return target_gradient
        return take_mirror_step(self.base.compute_gradient(points), target_gradient, beta)

    def compute_monitored_values(self, points: np.ndarray) -> np.ndarray:
        if self.watch is None:
            return points
        return self.watch(self.target.prior.constrain_points(points))


class TemperedSMCState(NamedTuple):
    """The particles at one temperature, and the adapted parameters of their moves."""

    points: np.ndarray  # (groups, n, d), equally weighted
    log_evidence: np.ndarray  # (groups,)
    beta: float  # the inverse temperature
    step_size: float  # of the MCMC moves
    mixtures: tuple[StudentTMixture, ...]  # fitted to the first and the second half of the groups


class TemperingInfo(NamedTuple):
    """Statistics of one step."""

    gamma: float  # the mirror step size
    ess_fraction: float  # before resampling


def initialize_particles(
    path: TemperingPath, mixture: StudentTMixture, count: int, rng: np.random.Generator
) -> TemperedSMCState:
    """Draw about `count` particles from the base, restricted to the target's support.

    Without rejection sampling, a hard constraint could leave only a few distinct particles.
    `mixture` is a rough approximation of the base, from which EM starts.
    """
    group_size = -(-count // NUM_GROUPS)
    total = NUM_GROUPS * group_size
    batches: list[np.ndarray] = []
    while sum(map(len, batches)) < total and len(batches) < _MAX_REJECTION_BATCHES:
        draws = path.base.sample(total, rng)
        batches.append(draws[np.isfinite(path.target.log_prob(draws))])
    accepted = np.concatenate(batches)
    draw_count = len(batches) * total
    if not len(accepted):
        raise make_collapse_error(f"the log-likelihood is -inf for all {draw_count} initial draws")
    return TemperedSMCState(
        points=accepted[np.arange(total) % len(accepted)].reshape(NUM_GROUPS, group_size, -1),
        log_evidence=np.full(NUM_GROUPS, np.log(len(accepted) / draw_count)),
        beta=0.0,
        step_size=_INITIAL_STEP_SIZE,
        mixtures=(mixture, mixture),
    )


@np.errstate(all="ignore")
def take_tempering_step(
    state: TemperedSMCState, path: TemperingPath, rng: np.random.Generator
) -> tuple[TemperedSMCState, TemperingInfo]:
    """Raise β as far as keeps half of the ESS, then resample and move the particles.

    At β = 1 the step only moves them.
    """
    num_groups, group_size, _ = state.points.shape
    gamma, log_weights = _reweight_particles(state, path)
    beta = take_mirror_step(state.beta, 1.0, gamma) if gamma < 1 else 1.0
    info = TemperingInfo(gamma, float(compute_ess(log_weights.ravel())) / log_weights.size)
    log_evidence = state.log_evidence + numpy_ops.logsumexp(log_weights) - np.log(group_size)
    log_weights = numpy_ops.log_softmax(log_weights)

    mixtures = _refit_mixtures(state, log_weights, allow_splits=state.beta < 1 and beta == 1)
    indices = resample_systematic(np.exp(log_weights), group_size, rng.random((num_groups, 1)))
    points = np.take_along_axis(state.points, indices[..., None], axis=1)
    resampled = TemperedSMCState(points, log_evidence, beta, state.step_size, mixtures)
    return _move_particles(resampled, path, rng), info


def make_collapse_error(reason: str) -> RuntimeError:
    """Create the error for particles that no longer represent the posterior."""
    return RuntimeError(
        f"The particles have collapsed and do not represent the posterior: {reason}. Increase "
        "`num_particles`, choose a `prior` that is closer to the data, and use "
        "representation='auto'."
    )


def _reweight_particles(state: TemperedSMCState, path: TemperingPath) -> tuple[float, np.ndarray]:
    """Return the mirror step size γ, and the incremental log weights, `(groups, n)`."""
    shape = state.points.shape[:2]
    if state.beta == 1:
        return 1.0, np.zeros(shape)
    points = state.points.reshape(-1, state.points.shape[2])
    log_ratio = path.target.log_prob(points) - path.base.log_prob(points)
    direction = (1 - state.beta) * np.where(np.isfinite(log_ratio), log_ratio, -np.inf)
    if not np.isfinite(direction).reshape(shape).any(1).all():
        raise make_collapse_error(f"all {shape[1]} particles of one group have zero weight")
    gamma = find_max_step_size(np.zeros(len(points)), direction)
    return gamma, (gamma * direction).reshape(shape)


def _refit_mixtures(
    state: TemperedSMCState, log_weights: np.ndarray, *, allow_splits: bool
) -> tuple[StudentTMixture, ...]:
    """Fit each half's mixture to that half's particles, with `(groups, n)` log weights."""
    halves = zip(
        state.mixtures,
        state.points.reshape(2, -1, state.points.shape[2]),
        log_weights.reshape(2, -1),
        strict=True,
    )
    mixtures = []
    for mixture, points, half_log_weights in halves:
        if allow_splits:
            mixtures.append(fit_mixture(mixture, points, half_log_weights))
        else:
            mixtures.append(run_em(mixture, points, half_log_weights, _EM_ITERATIONS_PER_STEP)[0])
    return tuple(mixtures)


def _move_particles(
    state: TemperedSMCState, path: TemperingPath, rng: np.random.Generator
) -> TemperedSMCState:
    """Move each half with the other half's mixture; a fit to its own points would bias it."""

    def log_prob(points: np.ndarray) -> np.ndarray:
        return path.log_prob(points, state.beta)

    def compute_gradient(points: np.ndarray) -> np.ndarray:
        return path.compute_gradient(points, state.beta)

    step_size = state.step_size
    halves = state.points.reshape(2, -1, state.points.shape[2])
    moved_halves = []
    for points, mixture in zip(halves, reversed(state.mixtures), strict=True):
        moved, step_size = run_mcmc_sweeps(
            points,
            mixture,
            step_size,
            rng,
            log_density_fn=log_prob,
            gradient_fn=compute_gradient if path.use_gradient else None,
            monitor_fn=path.compute_monitored_values,
            max_sweeps=path.max_sweeps,
        )
        moved_halves.append(moved)
    return state._replace(points=np.reshape(moved_halves, state.points.shape), step_size=step_size)
