"""Fits parametric candidates by the two stages, on request or if quadrature is too expensive."""

from dataclasses import replace

import numpy as np

from keras_pmd._networks.flat_weights import FlatWeights
from keras_pmd.almond.exact.marginal import MarginalLikelihood
from keras_pmd.almond.exact.optimization import compute_penalty
from keras_pmd.almond.exact.rules import MAX_GRID_DIM
from keras_pmd.almond.exact.selection import CandidateFit
from keras_pmd.almond.latent.candidates import Candidate
from keras_pmd.almond.latent.distribution import LatentDistribution, ModelParameters
from keras_pmd.almond.latent.networks import ModelNetworks, build_encoder, reinitialize_weights
from keras_pmd.almond.problem import FitProblem
from keras_pmd.almond.stochastic import trainer
from keras_pmd.almond.stochastic.gradients import LangevinGradient, PersistentChains
from keras_pmd.almond.stochastic.joint import AlmondJoint
from keras_pmd.almond.stochastic.minibatches import make_minibatches
from keras_pmd.almond.stochastic.optimizer import TiedAdam
from keras_pmd.almond.stochastic.rows import TRAINING_SMOOTHING_WIDTH
from keras_pmd.almond.stochastic.stopping import DriftStopRule

LEARNING_RATE = 0.05
NOISE_LEARNING_RATE = 0.025
ENCODER_LEARNING_RATE = 0.03

# A warm start needs less accuracy than a final VAE stage.
WARM_START_RATE_FACTOR = 0.5
WARM_START_STEPS_PER_ROUND = 40

TOTAL_CHAINS = 4096  # divided among the examples
MAX_CHAINS_PER_EXAMPLE = 128
LANGEVIN_BATCH_SIZE = 3 * TOTAL_CHAINS
BURN_IN_EPOCHS = 8
MIN_STEPS_PER_ROUND = 30
MIN_EPOCHS_PER_ROUND = 8
SLOW_DRIFT_ROUND_FACTOR = 3  # multivariate sinh-arcsinh parameters drift slowly

MAX_CONVERGENCE_RUNS = 5
CONVERGENCE_RATE_FACTOR = 0.3
# In nats. A run that gains less than the sum of these has converged.
CONVERGENCE_TOLERANCE = 0.2
CONVERGENCE_TOLERANCE_PER_EXAMPLE = 5e-4


class StochasticCandidateFitter:
    """Runs the two stages on candidates. No result has a lower exact likelihood than its start.

    Attributes:
        acceptance_rates: For each candidate's name, the acceptance rate of each example's chains.
    """

    def __init__(
        self, problem: FitProblem, marginal: MarginalLikelihood, *, is_adjusted: bool
    ) -> None:
        self.acceptance_rates: dict[str, np.ndarray] = {}
        self._problem = problem
        self._marginal = marginal
        self._is_adjusted = is_adjusted
        self._blocks = problem.initial.to_joint_blocks(problem.blocks, TRAINING_SMOOTHING_WIDTH)
        # One candidate often starts at the result of another.
        self._log_likelihood_cache: dict[bytes, float] = {}
        # Candidates with equal parameter shapes share a compiled step.
        self._estimator_cache: dict[tuple[int, bool], tuple[AlmondJoint, LangevinGradient]] = {}

    def run_vae_stage(self, candidate: Candidate, *, is_final: bool) -> CandidateFit:
        """Train `candidate` with a new encoder. Unless `is_final`, it is only a warm start."""
        rate_factor = 1.0 if is_final else WARM_START_RATE_FACTOR
        steps_per_round = trainer.STEPS_PER_ROUND if is_final else WARM_START_STEPS_PER_ROUND
        rng = self._problem.rng
        encoder = reinitialize_weights(build_encoder(*candidate.distribution.loading.shape), rng)
        joint = self._make_joint(candidate.parameters, ModelNetworks(encoder=encoder))
        weights = FlatWeights(joint.prior, encoder)
        learning_rates = np.append(
            rate_factor * _make_learning_rates(candidate.parameters),
            np.full(weights.size - len(candidate.index_map), ENCODER_LEARNING_RATE),
        )
        stages = trainer.TwoStageTrainer(joint, weights, self._blocks, rng, candidate.index_map)
        stages.run_vae_stage(learning_rates, self._make_callback("VAE", joint), steps_per_round)
        trained = candidate.replace_parameters(joint.prior.get_arrays())
        return self._select_best([candidate, trained])

    def run_langevin_stage(self, starts: list[Candidate], rate_factor: float = 1.0) -> CandidateFit:
        """Train on all examples, from the member of `starts` with the highest likelihood."""
        candidate = self._select_best(starts).candidate
        parameters = candidate.parameters
        num_chains = TOTAL_CHAINS // self._problem.num_examples
        num_chains = int(np.clip(num_chains, 1, MAX_CHAINS_PER_EXAMPLE))
        chains = initialize_chains(self._marginal, parameters, num_chains, self._problem.rng)
        joint, estimator = self._prepare_estimator(parameters, chains)
        initial_vector = joint.prior.pack_parameters(parameters)
        for _ in range(BURN_IN_EPOCHS * estimator.num_batches):
            estimator.estimate_gradient(initial_vector)
        learning_rates = rate_factor * _make_learning_rates(parameters)
        vector = trainer.train_weights(
            estimator,
            TiedAdam(initial_vector, candidate.index_map, learning_rates),
            DriftStopRule(),
            _count_round_steps(candidate.distribution, estimator.num_batches, rate_factor),
            self._make_callback(f"Langevin, {candidate.name}", joint),
        )
        self.acceptance_rates[candidate.name] = chains.acceptance_rates
        trained = candidate.replace_parameters(joint.prior.unpack_parameters(vector.astype(float)))
        return self._select_best([candidate, trained])

    def run_until_converged(self, fit: CandidateFit) -> tuple[CandidateFit, float]:
        """Repeat the Langevin stage at a low learning rate. Return the fit and the last gain."""
        tolerance = CONVERGENCE_TOLERANCE + CONVERGENCE_TOLERANCE_PER_EXAMPLE * fit.num_examples
        for _ in range(MAX_CONVERGENCE_RUNS):
            previous_value = fit.value
            fit = self.run_langevin_stage([fit.candidate], CONVERGENCE_RATE_FACTOR)
            gain = fit.value - previous_value
            if gain < tolerance:
                return fit, gain
        raise RuntimeError(
            f"The fit of the {fit.candidate.name!r} distribution has not converged: run "
            f"{MAX_CONVERGENCE_RUNS} of the Langevin stage still gained {gain:.2g} nats. Use "
            "`langevin='auto'`, or a smaller `latent_dim`."
        )

    def _select_best(self, candidates: list[Candidate]) -> CandidateFit:
        return max(map(self._evaluate_candidate, candidates), key=lambda fit: fit.value)

    def _evaluate_candidate(self, candidate: Candidate) -> CandidateFit:
        parameters = candidate.parameters
        key = parameters.to_vector().tobytes()
        if key not in self._log_likelihood_cache:
            level = select_comparison_level(candidate.distribution)
            log_probs = self._marginal.compute_log_probs(parameters, level)
            self._log_likelihood_cache[key] = log_probs.sum()
        penalty = compute_penalty(self._marginal, candidate, parameters)[0]
        value = np.fmax(self._log_likelihood_cache[key] + penalty, -np.inf)  # NaN becomes −∞
        return CandidateFit(candidate, float(value), self._problem.num_examples)

    def _make_joint(self, parameters: ModelParameters, networks: ModelNetworks) -> AlmondJoint:
        return replace(self._problem.initial, parameters=parameters, networks=networks).joint

    def _prepare_estimator(
        self, parameters: ModelParameters, chains: PersistentChains
    ) -> tuple[AlmondJoint, LangevinGradient]:
        key = (parameters.distribution.num_components, parameters.distribution.is_sinh_arcsinh)
        if key not in self._estimator_cache:
            joint = self._make_joint(parameters, ModelNetworks())
            all_examples = np.ones(self._problem.num_examples, bool)
            estimator = LangevinGradient(
                joint,
                FlatWeights(joint.prior),
                make_minibatches(self._blocks, all_examples, LANGEVIN_BATCH_SIZE),
                self._problem.rng,
                chains,
                is_adjusted=self._is_adjusted,
                num_mala_steps=1,
            )
            self._estimator_cache[key] = (joint, estimator)
        joint, estimator = self._estimator_cache[key]
        estimator.chains = chains
        return joint, estimator

    def _make_callback(self, stage: str, joint: AlmondJoint) -> trainer.RoundCallback:
        def report_round(vector: np.ndarray, logs: dict[str, float]) -> bool:
            packed = vector[: joint.prior.vector.shape[0]].astype(float)
            return self._problem.report_round(stage, joint.prior.unpack_parameters(packed), logs)

        return report_round


def select_comparison_level(distribution: LatentDistribution) -> int:
    """Return a quadrature level that is accurate enough to compare fits."""
    if distribution.latent_dim <= MAX_GRID_DIM:
        return {1: 3, 2: 1, 3: 0}[distribution.latent_dim]
    return 2 if distribution.is_sinh_arcsinh else 1


def initialize_chains(
    marginal: MarginalLikelihood,
    parameters: ModelParameters,
    num_chains: int,
    rng: np.random.Generator,
) -> PersistentChains:
    """Start chains from each example's Laplace approximation."""
    covariance_roots = marginal.approximate_posteriors(parameters)[1]
    variances = np.square(covariance_roots).sum(2) + TRAINING_SMOOTHING_WIDTH**2 / 4
    positions = marginal.sample_posteriors(parameters, num_chains, rng)
    return PersistentChains.from_positions(positions, variances)


def _count_round_steps(
    distribution: LatentDistribution, num_batches: int, rate_factor: float
) -> int:
    min_steps = max(MIN_STEPS_PER_ROUND, MIN_EPOCHS_PER_ROUND * num_batches)
    if distribution.is_sinh_arcsinh and distribution.latent_dim > 1:
        min_steps *= SLOW_DRIFT_ROUND_FACTOR
    return max(round(MIN_STEPS_PER_ROUND / rate_factor), min_steps)


def _make_learning_rates(parameters: ModelParameters) -> np.ndarray:
    learning_rates = np.full(len(parameters.to_vector()), LEARNING_RATE)
    learning_rates[parameters.get_slice("log_noise")] = NOISE_LEARNING_RATE
    return learning_rates
