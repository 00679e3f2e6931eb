"""The thresholds that decide which method the solver runs, and when it stops."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class SolverThresholds:
    """An "ESS fraction" is the effective sample size per draw, and m is the number of particles."""

    # Convergence. The tolerance bounds the standard error of each mean and standard deviation, in
    # posterior standard deviations.
    tolerance_scale: float = 1.3  # the tolerance is this value over √m
    max_missing_mass: float = 0.05  # that a second mode search may find, relative to the evidence

    # The mode search and the choice of parameterization.
    max_search_rounds: int = 24
    max_search_rounds_with_watch: int = 2  # a network's many modes give the same predictions
    min_centered_ess_fraction: float = 0.05  # at which a centered form with a mode is preferred

    # Adaptive importance sampling.
    good_ess_fraction: float = 0.55  # a proposal above it needs no adaptation
    min_ess_fraction: float = 0.2  # a proposal below it gets no additional batches
    min_kde_ess_fraction: float = 0.05  # replaces the above if SMC is not allowed
    min_ess_per_particle: float = 3
    batch_size_per_particle: int = 2
    multimodal_batch_size_per_particle: int = 4  # for mixtures with more components than below
    max_simple_components: int = 2
    max_batches: int = 12
    max_adaptations: int = 20
    warmup_adaptations: int = 4  # before a mediocre proposal gets additional batches
    min_log_perplexity_gain: float = 0.1  # for an adaptation to count as progress
    max_stalled_adaptations: int = 3
    adaptation_ess: int = 100  # plus the term below: the ESS that tempered weights must keep
    adaptation_ess_per_dim: int = 8
    max_adaptation_ess_fraction: float = 0.5
    # Independent draws are cheap, so they must meet tighter tolerances than SMC.
    importance_error_factor: float = 0.7
    importance_drift_factor: float = 0.4

    # Pilot SMC.
    pilot_hmc_sweeps: int = 2
    pilot_pcn_sweeps: int = 8
    max_short_path_steps: int = 5  # a base this close to the posterior has covered its mass
    max_log_evidence_deficit: float = 1  # of the run from the prior, against importance sampling

    # Confirmed SMC. The number of sweeps doubles in each round.
    max_rounds: int = 4
    hmc_sweeps: int = 4
    pcn_sweeps: int = 64
    cheap_rounds: int = 2  # later rounds double the particles and use any available gradient
    num_generations: int = 4
    last_round_tolerance_factor: float = 2
