"""The training loop of every stochastic fit, and the two stages with a held-out split."""

from collections.abc import Callable

import keras
import numpy as np

from keras_pmd._arrays import make_rng, take_rows
from keras_pmd._networks.flat_weights import FlatWeights
from keras_pmd.almond.arrays import BoolArray, IndexArray
from keras_pmd.almond.stochastic.gradients import (
    LangevinGradient,
    LikelihoodGradient,
    PersistentChains,
    VariationalGradient,
)
from keras_pmd.almond.stochastic.minibatches import make_minibatches
from keras_pmd.almond.stochastic.optimizer import TiedAdam
from keras_pmd.almond.stochastic.stopping import StopRule, ValidationStopRule
from keras_pmd.inference.evidence import estimate_log_evidence
from keras_pmd.inference.joint import ExampleBlock, Joint, count_examples

HELD_OUT_FRACTION = 0.15
MAX_HELD_OUT_EXAMPLES = 2000
NUM_EVIDENCE_SAMPLES = 128
BATCH_SIZE = 256
STEPS_PER_ROUND = 100
NUM_MALA_STEPS = 3
MIN_CHAINS = 2
MAX_CHAINS = 64

# Receives a round's averaged weights and its logs, and returns whether to stop.
type RoundCallback = Callable[[np.ndarray, dict[str, float]], bool]


def train_weights(
    estimator: LikelihoodGradient,
    optimizer: TiedAdam,
    stop_rule: StopRule,
    steps_per_round: int,
    on_round: RoundCallback,
) -> np.ndarray:
    """Run rounds of gradient ascent until `stop_rule` or `on_round` ends them.

    Returns:
        The flat weights that `stop_rule` selects.
    """
    while not stop_rule.has_converged:
        stop_rule.check_round_limit()
        average = optimizer.run_round(estimator, steps_per_round)
        stop_rule.record_round(optimizer, average, steps_per_round)
        if on_round(average, estimator.pop_logs() | stop_rule.get_logs()):
            return stop_rule.get_result(is_interrupted=True)
    return stop_rule.get_result(is_interrupted=False)


class TwoStageTrainer:
    """Runs the VAE stage and the Langevin stage on any `Joint`, with early stopping.

    Each stage starts from the current values of `weights`, and writes its result to them.

    Args:
        joint: The model.
        weights: The trainable weights of `joint`.
        blocks: The examples, of which a random subset is held out.
        rng: Random generator for that split and for the stages.
        index_map: A `Candidate.index_map` for the leading weights. All others are free.
        evaluation_blocks: The examples in the form used for their log-likelihood, if it differs.

    Attributes:
        is_held_out: `(n,)`.
    """

    def __init__(
        self,
        joint: Joint,
        weights: FlatWeights,
        blocks: list[ExampleBlock],
        rng: np.random.Generator,
        index_map: IndexArray | None = None,
        evaluation_blocks: list[ExampleBlock] | None = None,
    ) -> None:
        self.weights = weights
        self._joint = joint
        self._blocks = blocks
        self._evaluation_blocks = evaluation_blocks or blocks
        self._rng = rng
        leading = np.zeros(0, int) if index_map is None else index_map
        trailing = leading.max(initial=-1) + 1 + np.arange(weights.size - len(leading))
        self._index_map = np.concatenate([leading, trailing])
        num_examples = count_examples(blocks)
        num_held_out = min(HELD_OUT_FRACTION * num_examples, MAX_HELD_OUT_EXAMPLES)
        self.is_held_out = rng.permutation(num_examples) < num_held_out

    @property
    def num_chains(self) -> int:
        """The number of chains per example, which is larger if the examples are few."""
        return int(np.clip(BATCH_SIZE // len(self.is_held_out), MIN_CHAINS, MAX_CHAINS))

    def run_vae_stage(
        self,
        learning_rates: np.ndarray | float,
        on_round: RoundCallback,
        steps_per_round: int = STEPS_PER_ROUND,
    ) -> None:
        """Maximize the variational bound."""
        training = make_minibatches(self._blocks, ~self.is_held_out, BATCH_SIZE)
        validation = make_minibatches(self._blocks, self.is_held_out, BATCH_SIZE)
        estimator = VariationalGradient(self._joint, self.weights, training, self._rng)
        self._run_stage(
            estimator,
            TiedAdam(self.weights.read_vector(), self._index_map, learning_rates),
            lambda vector: estimator.compute_mean_bound(vector, validation),
            steps_per_round,
            on_round,
        )

    def run_langevin_stage(
        self,
        learning_rate: float,
        on_round: RoundCallback,
        *,
        is_adjusted: bool,
        chains: PersistentChains | None = None,
        frozen_layer: keras.Layer | None = None,
        steps_per_round: int = STEPS_PER_ROUND,
        min_improvement: float = 0.0,
    ) -> np.ndarray:
        """Maximize the marginal likelihood.

        Args:
            learning_rate: The initial learning rate.
            on_round: Called after each round.
            is_adjusted: Whether the chains have a Metropolis correction.
            chains: The initial chains; by default, samples from the encoder.
            frozen_layer: A layer whose weights are not updated.
            steps_per_round: The minimum; a round covers every training example at least once.
            min_improvement: The weights stay unchanged unless the held-out log-likelihood
                improves by more than this, in nats per example.

        Returns:
            The acceptance rate of each example that is not held out.
        """
        if chains is None:
            chains = PersistentChains.from_proposal(
                self._joint, self._blocks, self.num_chains, self._rng
            )
        estimator = LangevinGradient(
            self._joint,
            self.weights,
            make_minibatches(self._blocks, ~self.is_held_out, BATCH_SIZE),
            self._rng,
            chains,
            is_adjusted=is_adjusted,
            num_mala_steps=NUM_MALA_STEPS,
        )
        index_map = self._index_map
        if frozen_layer is not None:
            index_map = np.where(self.weights.get_mask(frozen_layer.variables), -1, index_map)
        optimizer = TiedAdam(self.weights.read_vector(), index_map, learning_rate)
        self._run_stage(
            estimator, optimizer, self._score_weights, steps_per_round, on_round, min_improvement
        )
        return chains.acceptance_rates[~self.is_held_out]

    def estimate_log_probs(self, mask: BoolArray) -> np.ndarray:
        """Estimate log p(x) where `mask`, `(n,)`, is true, with common random numbers."""
        blocks = [
            ExampleBlock(indices[mask[indices]], take_rows(rows, mask[indices]))
            for indices, rows in self._evaluation_blocks
            if mask[indices].any()
        ]
        log_probs = estimate_log_evidence(
            self._joint, blocks, make_rng(0), verbose=0, num_samples=NUM_EVIDENCE_SAMPLES
        )
        return np.asarray(log_probs)

    def _score_weights(self, vector: np.ndarray) -> float:
        self.weights.write_vector(vector)
        return float(self.estimate_log_probs(self.is_held_out).mean())

    def _run_stage(
        self,
        estimator: LikelihoodGradient,
        optimizer: TiedAdam,
        score_fn: Callable[[np.ndarray], float],
        steps_per_round: int,
        on_round: RoundCallback,
        min_improvement: float = 0.0,
    ) -> None:
        values_per_example = self._joint.count_values_per_point()
        stop_rule = ValidationStopRule(
            score_fn, optimizer.initial_vector, values_per_example, min_improvement
        )
        steps_per_round = max(steps_per_round, estimator.num_batches)
        vector = train_weights(estimator, optimizer, stop_rule, steps_per_round, on_round)
        self.weights.write_vector(vector)
