"""Samples a posterior by three methods of increasing cost, until one passes the diagnostics.

1. `run_adaptive_importance_sampling` starts from the Laplace approximation at the modes, and refits
   the proposal to its own weighted draws.
2. `run_pilot_smc` locates the posterior's mass by short runs of tempered SMC.
3. `run_confirmed_smc` repeats SMC with increasing effort until two consecutive runs agree.

Both SMC methods return to importance sampling whenever they have improved the proposal.
"""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import NamedTuple

import numpy as np

from keras_pmd.inference.mirror import find_max_step_size
from keras_pmd.posterior.diagnostics.convergence import ConvergenceCheck, estimate_missing_mass
from keras_pmd.posterior.diagnostics.numerics import check_log_likelihood
from keras_pmd.posterior.proposal.adaptive import AdaptiveProposal, PosteriorSample, pool_samples
from keras_pmd.posterior.proposal.initialization import (
    fit_variational_proposal,
    make_laplace_proposal,
    make_prior_proposal,
)
from keras_pmd.posterior.proposal.modes import find_modes
from keras_pmd.posterior.smc.rejuvenation import PointFn
from keras_pmd.posterior.smc.sampler import run_tempered_smc
from keras_pmd.posterior.smc.tempering import BaseDistribution, TemperingPath, make_collapse_error
from keras_pmd.posterior.target import MAX_SMALL_DIM, PosteriorTarget
from keras_pmd.posterior.thresholds import SolverThresholds


@dataclass(frozen=True)
class SolverOptions:
    """The settings of one solve.

    Attributes:
        num_particles: The number of SMC particles, which also scales the importance samples.
        representation: "auto", "kde" for importance sampling only, or "particles" for SMC only.
        watch: Maps values to the quantities that must converge; the values by default.
        thresholds: The limits that select a method and stop it.
    """

    num_particles: int
    representation: str = "auto"
    watch: PointFn | None = None
    thresholds: SolverThresholds = SolverThresholds()

    def make_convergence_check(self, tolerance_factor: float) -> ConvergenceCheck:
        tolerance = self.thresholds.tolerance_scale / np.sqrt(self.num_particles)
        return ConvergenceCheck(tolerance_factor * tolerance, self.watch)


@dataclass
class StepHistory:
    """The representation and the ESS fraction of each mirror step, in order."""

    on_step: Callable[[float], None] | None = None
    representations: list[str] = field(default_factory=list)
    ess_fractions: list[float] = field(default_factory=list)

    @property
    def step_count(self) -> int:
        return len(self.representations)

    def record_step(self, representation: str, ess_fraction: float) -> None:
        self.representations.append(representation)
        self.ess_fractions.append(ess_fraction)
        if self.on_step is not None:
            self.on_step(ess_fraction)


class LaplaceStart(NamedTuple):
    """An importance sample from the approximation at the modes, and the outcome of their search."""

    sample: PosteriorSample
    has_mode: bool
    may_lack_modes: bool


class Attempt(NamedTuple):
    """The outcome of one sampling method.

    Attributes:
        sample: The method's best sample.
        proposal: Its best approximation of the posterior.
        failure: Why `sample` did not pass the diagnostics, or `None` if it did.
    """

    sample: PosteriorSample
    proposal: AdaptiveProposal
    failure: str | None = None

    @property
    def is_converged(self) -> bool:
        return self.failure is None


def sample_posterior(
    target: PosteriorTarget, options: SolverOptions, history: StepHistory, rng: np.random.Generator
) -> PosteriorSample:
    """Return the sample of the first method that converges.

    Raises:
        NumericalError: If the log-likelihood is NaN or noisy near the posterior.
        RuntimeError: If no method converges, or a second search finds further modes.
    """
    start, attempt = _sample_from_modes(target, options, history, rng)
    if attempt.failure and options.representation == "kde":
        check_log_likelihood(attempt.sample)
        raise make_collapse_error(attempt.failure)
    if not attempt.is_converged:
        attempt = run_pilot_smc(start, attempt.sample, options, history, rng)
    if not attempt.is_converged:
        attempt = run_confirmed_smc(attempt.proposal, attempt.sample, options, history, rng)
    if not attempt.is_converged:
        raise RuntimeError(
            f"Independent groups of particles never agreed on the posterior: {attempt.failure}. "
            "Increase `num_particles`, tighten the `prior`, or choose parameters that the data "
            "identify better."
        )
    if start.may_lack_modes:
        _check_missing_mass(attempt.sample, options, rng)
    return attempt.sample


def run_adaptive_importance_sampling(
    sample: PosteriorSample, options: SolverOptions, history: StepHistory, rng: np.random.Generator
) -> Attempt:
    """Take mirror steps on the proposal of `sample` until two precise estimates agree."""
    if options.representation == "particles":
        return Attempt(sample, sample.proposal, "representation='particles' requires SMC")
    thresholds = options.thresholds
    drift_check = options.make_convergence_check(thresholds.importance_drift_factor)
    progress = _AdaptationProgress(thresholds.min_log_perplexity_gain)
    previous = None
    for iteration in range(thresholds.max_adaptations):
        ess_fraction = sample.draws.compute_ess_fraction()
        if not ess_fraction:
            break
        is_precise = False
        is_adapted = iteration >= thresholds.warmup_adaptations or progress.stall_count > 0
        if is_adapted or previous is not None or ess_fraction > thresholds.good_ess_fraction:
            sample, is_precise = _extend_until_precise(sample, options, rng)
        history.record_step("kde", sample.draws.compute_ess_fraction())
        if is_precise and (
            _is_nearly_gaussian(sample, history, thresholds)
            or drift_check.find_drift(sample, previous) is None
        ):
            check_log_likelihood(sample)
            return Attempt(sample, sample.proposal)
        progress.record_sample(sample)
        if progress.stall_count == thresholds.max_stalled_adaptations:
            break
        if is_precise:
            previous = sample
        sample = draw_importance_batch(_adapt_proposal(sample, thresholds), options, rng)
    ess_fraction = sample.draws.compute_ess_fraction()
    failure = f"importance sampling did not converge, at an ESS of {ess_fraction:.1%} of its draws"
    return Attempt(sample, sample.proposal, failure)


def run_pilot_smc(
    start: LaplaceStart,
    importance_sample: PosteriorSample,
    options: SolverOptions,
    history: StepHistory,
    rng: np.random.Generator,
) -> Attempt:
    """Locate the posterior's mass by cheap SMC runs, and pool them into a proposal.

    Tempering from the modes takes few steps. Tempering from the prior also finds mass that has no
    mode. The attempt converges only if importance sampling succeeds after the first run.

    Args:
        start: The approximation at the modes.
        importance_sample: The last sample of the importance sampler, whose evidence estimate
            reveals whether the run from the prior missed mass.
        options: The solver's settings.
        history: Receives each step.
        rng: The generator of all randomness.
    """
    thresholds = options.thresholds
    laplace = start.sample.proposal
    target = laplace.target

    def run_pilot(base: BaseDistribution, proposal: AdaptiveProposal) -> PosteriorSample:
        use_gradient = target.has_gradient()
        max_sweeps = thresholds.pilot_hmc_sweeps if use_gradient else thresholds.pilot_pcn_sweeps
        path = TemperingPath(base, target, use_gradient, max_sweeps, options.watch)
        on_step = partial(history.record_step, "particles")
        return run_tempered_smc(path, proposal.mixture, options.num_particles, rng, on_step=on_step)

    pilots = []
    if start.has_mode and start.sample.draws.compute_ess_fraction():
        initial_step_count = history.step_count
        pilots.append(run_pilot(laplace.make_defensive_mixture(), laplace))
        if history.step_count - initial_step_count <= thresholds.max_short_path_steps:
            return _pool_pilots(pilots)
        batch = draw_importance_batch(pool_samples(pilots), options, rng)
        attempt = run_adaptive_importance_sampling(batch, options, history, rng)
        if attempt.is_converged:
            return attempt
    pilots.append(run_pilot(target.prior, make_prior_proposal(target)))
    if not start.has_mode and importance_sample.draws.compute_ess_fraction():
        deficit = importance_sample.estimate_log_evidence() - pilots[-1].estimate_log_evidence()
        if deficit > thresholds.max_log_evidence_deficit:
            pilots.append(run_pilot(laplace.make_defensive_mixture(), laplace))
    return _pool_pilots(pilots)


def run_confirmed_smc(
    proposal: AdaptiveProposal,
    pilot: PosteriorSample,
    options: SolverOptions,
    history: StepHistory,
    rng: np.random.Generator,
) -> Attempt:
    """Run SMC from `proposal`, refit it to the result, and repeat until two runs agree.

    `pilot` counts as the first run only if it used HMC, because a pCN pilot mixes too little.
    """
    thresholds = options.thresholds
    previous = pilot if pilot.proposal.target.has_gradient() else None
    for round_index in range(thresholds.max_rounds):
        batch = draw_importance_batch(proposal, options, rng)
        attempt = run_adaptive_importance_sampling(batch, options, history, rng)
        if attempt.is_converged:
            break
        sample = _run_smc_round(proposal, round_index, options, history, rng)
        check_log_likelihood(sample)
        is_last_round = round_index == thresholds.max_rounds - 1
        tolerance_factor = thresholds.last_round_tolerance_factor if is_last_round else 1
        check = options.make_convergence_check(tolerance_factor)
        failure = check.find_imprecision(sample) or check.find_drift(sample, previous)
        attempt = Attempt(sample, sample.proposal, failure)
        if attempt.is_converged or is_last_round:
            break
        proposal = pool_samples([sample])
        previous = sample
    return attempt


def make_laplace_start(
    target: PosteriorTarget, options: SolverOptions, rng: np.random.Generator
) -> LaplaceStart:
    """Find the modes, and draw an importance sample from Gaussians at or near them."""
    thresholds = options.thresholds
    if options.watch is None:
        modes = find_modes(target, rng, thresholds.max_search_rounds)
    else:
        modes = find_modes(target, rng, thresholds.max_search_rounds_with_watch)
    sample = draw_importance_batch(make_laplace_proposal(target, modes), options, rng)
    is_poor = sample.draws.compute_ess_fraction() < thresholds.good_ess_fraction
    if is_poor and target.dim > MAX_SMALL_DIM:
        refitted = draw_importance_batch(
            fit_variational_proposal(sample.proposal, rng), options, rng
        )
        if refitted.draws.compute_median_log_weight() > sample.draws.compute_median_log_weight():
            sample = refitted
    return LaplaceStart(
        sample,
        has_mode=bool(modes.is_converged.any()),
        may_lack_modes=options.watch is None and modes.has_rare_mode(),
    )


def draw_importance_batch(
    proposal: AdaptiveProposal, options: SolverOptions, rng: np.random.Generator
) -> PosteriorSample:
    """Draw one batch of weighted points from `proposal`."""
    thresholds = options.thresholds
    if proposal.mixture.num_components > thresholds.max_simple_components:
        count = options.num_particles * thresholds.multimodal_batch_size_per_particle
    else:
        count = options.num_particles * thresholds.batch_size_per_particle
    return PosteriorSample(proposal, proposal.draw_importance_sample(count, rng))


def _sample_from_modes(
    target: PosteriorTarget, options: SolverOptions, history: StepHistory, rng: np.random.Generator
) -> tuple[LaplaceStart, Attempt]:
    """Run importance sampling from the modes, in the better parameterization of the prior.

    The non-centered form is tried first. The centered form suits highly informative data.
    """
    has_two_forms = target.prior.has_noncentered_form
    first_target = replace(target, prior=target.prior.to_noncentered()) if has_two_forms else target
    start = make_laplace_start(first_target, options, rng)
    attempt = run_adaptive_importance_sampling(start.sample, options, history, rng)
    if attempt.is_converged or not has_two_forms:
        return start, attempt

    centered = make_laplace_start(target, options, rng)
    may_lack_modes = start.may_lack_modes or centered.may_lack_modes
    draws = centered.sample.draws
    has_better_fit = draws.compute_median_log_weight() > max(
        start.sample.draws.compute_median_log_weight(),
        attempt.sample.draws.compute_median_log_weight(),
    )
    is_usable = draws.compute_ess_fraction() > options.thresholds.min_centered_ess_fraction
    if has_better_fit or (centered.has_mode and is_usable):
        start = centered._replace(has_mode=True)
        attempt = run_adaptive_importance_sampling(start.sample, options, history, rng)
    return start._replace(may_lack_modes=may_lack_modes), attempt


@dataclass
class _AdaptationProgress:
    """Counts the consecutive adaptations that improve neither the fit nor the evidence."""

    min_log_perplexity_gain: float
    max_log_perplexity: float = -np.inf
    max_log_evidence: float = -np.inf
    stall_count: int = 0

    def record_sample(self, sample: PosteriorSample) -> None:
        log_perplexity = sample.draws.compute_log_perplexity()
        log_evidence, error = sample.draws.estimate_log_evidence()
        has_better_fit = log_perplexity > self.max_log_perplexity + self.min_log_perplexity_gain
        has_more_mass = log_evidence - error > self.max_log_evidence
        self.stall_count = 0 if has_better_fit or has_more_mass else self.stall_count + 1
        self.max_log_perplexity = max(self.max_log_perplexity, log_perplexity)
        self.max_log_evidence = max(self.max_log_evidence, log_evidence)


def _extend_until_precise(
    sample: PosteriorSample, options: SolverOptions, rng: np.random.Generator
) -> tuple[PosteriorSample, bool]:
    """Add batches while the ESS fraction is usable; return the sample and whether it is precise."""
    thresholds = options.thresholds
    check = options.make_convergence_check(thresholds.importance_error_factor)
    is_kde = options.representation == "kde"
    min_ess_fraction = thresholds.min_kde_ess_fraction if is_kde else thresholds.min_ess_fraction
    min_ess = thresholds.min_ess_per_particle * options.num_particles
    for _ in range(thresholds.max_batches):
        proposal, draws = sample
        ess_fraction = draws.compute_ess_fraction()
        if ess_fraction < min_ess_fraction:
            break
        ess = ess_fraction * draws.log_weights.size
        if ess > min_ess and check.find_imprecision(sample) is None:
            return sample, True
        batch = draw_importance_batch(proposal, options, rng)
        sample = PosteriorSample(proposal, draws.concatenate_groups(batch.draws))
    return sample, False


def _is_nearly_gaussian(
    sample: PosteriorSample, history: StepHistory, thresholds: SolverThresholds
) -> bool:
    """Return whether the Laplace mixture or one Gaussian fits, which needs no confirmation."""
    proposal, draws = sample
    return (
        proposal.target.prior.reparameterization.is_identity
        and (history.step_count == 1 or proposal.mixture.num_components == 1)
        and draws.compute_ess_fraction() > thresholds.good_ess_fraction
    )


def _adapt_proposal(sample: PosteriorSample, thresholds: SolverThresholds) -> AdaptiveProposal:
    """Fit the proposal q to q^(1 − γ) · posterior^γ, with the largest γ that keeps enough ESS."""
    points = sample.draws.flat_points
    log_weights = sample.draws.normalize_log_weights()
    count, dim = points.shape
    min_ess = thresholds.adaptation_ess + thresholds.adaptation_ess_per_dim * dim
    ess_fraction = min(thresholds.max_adaptation_ess_fraction, min_ess / count)
    gamma = find_max_step_size(np.zeros(count), log_weights, ess_fraction)
    return sample.proposal.fit_points(points, gamma * log_weights)


def _pool_pilots(pilots: list[PosteriorSample]) -> Attempt:
    best = max(pilots, key=PosteriorSample.estimate_log_evidence)
    check_log_likelihood(best)
    return Attempt(best, pool_samples(pilots), "no second run has confirmed the pilot")


def _run_smc_round(
    proposal: AdaptiveProposal,
    round_index: int,
    options: SolverOptions,
    history: StepHistory,
    rng: np.random.Generator,
) -> PosteriorSample:
    """Run SMC from `proposal`, with an effort that grows exponentially in `round_index`."""
    thresholds = options.thresholds
    num_doublings = max(round_index + 1 - thresholds.cheap_rounds, 0)
    use_gradient = proposal.target.has_gradient(even_if_small=num_doublings > 0)
    max_sweeps = (thresholds.hmc_sweeps if use_gradient else thresholds.pcn_sweeps) * 2**round_index
    base = proposal.make_defensive_mixture()
    return run_tempered_smc(
        TemperingPath(base, proposal.target, use_gradient, max_sweeps, options.watch),
        proposal.mixture,
        options.num_particles * 2**num_doublings,
        rng,
        num_generations=thresholds.num_generations,
        on_step=partial(history.record_step, "particles"),
    )


def _check_missing_mass(
    sample: PosteriorSample, options: SolverOptions, rng: np.random.Generator
) -> None:
    missing_mass = estimate_missing_mass(sample, rng)
    if missing_mass > options.thresholds.max_missing_mass:
        raise RuntimeError(
            "Independent searches never agreed on the posterior's modes: the second found "
            f"{missing_mass:.0%} more mass. If parameters are exchangeable, make `log_likelihood` "
            "return -inf unless they are ordered. Otherwise tighten the `prior`."
        )
