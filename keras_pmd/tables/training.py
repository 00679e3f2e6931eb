"""Builds the PMDVAE of a table, and trains it with early stopping and a learning-rate decay."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import keras
import numpy as np

from keras_pmd._arrays import Verbose, count_rows, make_integer_seed, take_rows
from keras_pmd._backends import BACKEND_NAME
from keras_pmd._networks.snapshot import VariableSnapshot
from keras_pmd._progress import ProgressReporter
from keras_pmd.distributions.priors import LearnedMixture
from keras_pmd.tables.schema import ModelInputs, TableSchema
from keras_pmd.vae.model import PMDVAE

# The model.
DEFAULT_HIDDEN = (128, 128)
LATENT_DIM_RANGE = (3, 12)
PARTICLE_COUNT = 8
PRIOR_COMPONENT_COUNT = 8
# The L2 penalty on the summed loss grows with columns / rows, since a network that overfits a
# small table gives intervals that are too narrow.
L2_PENALTY_SLOPE = 170.0
L2_PENALTY_RANGE = (2.0, 20.0)

# The schedule. All rounds have the same number of steps.
LEARNING_RATE = 6e-3
WARMUP_ROUNDS = 2
VALIDATED_ROUNDS = 4
DECAY_ROUNDS = 4
TOTAL_ROUNDS = WARMUP_ROUNDS + VALIDATED_ROUNDS + DECAY_ROUNDS
MAX_ROUNDS_WITHOUT_IMPROVEMENT = 2
BASE_STEP_COUNT = 800  # the default budget is this many steps plus `MAX_EPOCHS` epochs
MAX_EPOCHS = 25
TARGET_STEPS_PER_EPOCH = 64
BATCH_SIZE_RANGE = (64, 256)
VALIDATION_FRACTION = 0.1
MAX_VALIDATION_ROWS = 2000
MAX_STEPS_PER_EXECUTION = 10
MIN_XLA_STEPS = 4000  # below this, XLA compilation on TensorFlow costs more time than it saves


class TrainingPlan(NamedTuple):
    """The batch size and the step counts of one fit."""

    batch_size: int
    step_budget: int
    steps_per_round: int  # a multiple of `steps_per_execution`
    steps_per_execution: int


def build_vae(
    schema: TableSchema,
    row_count: int,
    latent_dim: int | None,
    hidden: Sequence[int] | None,
    rng: np.random.Generator,
) -> PMDVAE:
    """Build an untrained model for `row_count` rows of a table with this schema."""
    column_count = sum(column.input_name is not None for column in schema.columns)
    if latent_dim is None:
        latent_dim = int(np.clip(column_count, *LATENT_DIM_RANGE))
    l2_penalty = float(np.clip(L2_PENALTY_SLOPE * column_count / row_count, *L2_PENALTY_RANGE))
    return PMDVAE.dense(
        schema.input_widths,
        latent_dim,
        DEFAULT_HIDDEN if hidden is None else hidden,
        likelihood=schema.make_likelihoods(),
        num_particles=PARTICLE_COUNT,
        skip=True,
        backward_particles=None,  # a second pass saves no time with networks this small
        kernel_regularizer=keras.regularizers.L2(l2_penalty / row_count),
        prior=LearnedMixture(PRIOR_COMPONENT_COUNT, seed=make_integer_seed(rng)),
        allow_missing=True,
        seed=make_integer_seed(rng),
    )


def train_vae(
    vae: PMDVAE,
    inputs: ModelInputs,
    max_steps: int | None,
    rng: np.random.Generator,
    verbose: Verbose,
) -> int:
    """Compile and train `vae`, and return the number of steps behind its final weights.

    Training has three phases: a KL warm-up; rounds at a constant learning rate, of which the best
    on a validation split is kept; and a quadratic learning-rate decay on all the rows.
    """
    row_count = count_rows(inputs)
    plan = _plan_training(row_count, max_steps)
    _compile_vae(vae, plan)
    runner = _StepRunner(vae, inputs, plan, rng)
    progress = ProgressReporter(verbose, TOTAL_ROUNDS, unit_name="round")

    all_rows = rng.permutation(row_count)
    validation_count = int(np.clip(VALIDATION_FRACTION * row_count, 1, MAX_VALIDATION_ROWS))
    validation_rows, training_rows = np.split(all_rows, [validation_count])

    runner.run_steps(training_rows, WARMUP_ROUNDS * plan.steps_per_round, LEARNING_RATE)
    progress.advance_bar(WARMUP_ROUNDS)
    _train_with_early_stopping(runner, training_rows, validation_rows, progress)
    for remaining_rounds in range(DECAY_ROUNDS, 0, -1):
        learning_rate = LEARNING_RATE * (remaining_rounds / (DECAY_ROUNDS + 1)) ** 2
        runner.run_steps(all_rows, plan.steps_per_round, learning_rate)
        progress.advance_bar()
    progress.finish_bar()
    return int(vae.pmd_loss.step.numpy())


def _plan_training(row_count: int, max_steps: int | None) -> TrainingPlan:
    power_of_two = 2 ** round(np.log2(row_count / TARGET_STEPS_PER_EPOCH))
    batch_size = int(np.clip(power_of_two, *BATCH_SIZE_RANGE))
    step_budget = max_steps or BASE_STEP_COUNT + MAX_EPOCHS * row_count // batch_size
    steps_per_round = max(1, step_budget // TOTAL_ROUNDS)
    steps_per_execution = min(MAX_STEPS_PER_EXECUTION, steps_per_round)
    steps_per_round -= steps_per_round % steps_per_execution
    return TrainingPlan(batch_size, step_budget, steps_per_round, steps_per_execution)


def _compile_vae(vae: PMDVAE, plan: TrainingPlan) -> None:
    # Without a KL warm-up, the latent units that carry weak correlations collapse early.
    vae.kl_warmup_steps = WARMUP_ROUNDS * plan.steps_per_round
    is_xla_slower = BACKEND_NAME == "tensorflow" and plan.step_budget < MIN_XLA_STEPS
    vae.compile(
        keras.optimizers.Adam(LEARNING_RATE),
        steps_per_execution=plan.steps_per_execution,
        jit_compile=False if is_xla_slower else "auto",
    )


class _StepRunner:
    """Runs training steps on subsets of the rows, all with one compiled function."""

    def __init__(
        self, vae: PMDVAE, inputs: ModelInputs, plan: TrainingPlan, rng: np.random.Generator
    ) -> None:
        self.plan = plan
        self._vae = vae
        self._inputs = inputs
        self._rng = rng

    def run_steps(self, rows: np.ndarray, step_count: int, learning_rate: float) -> float:
        """Train on shuffled epochs of `rows`, and return the mean loss without the L2 penalty."""
        # Every batch is full, since a second batch shape would trigger a recompilation.
        sample_count = step_count * self.plan.batch_size
        epoch_count = math.ceil(sample_count / len(rows))
        order = np.concatenate([self._rng.permutation(rows) for _ in range(epoch_count)])
        self._vae.optimizer.learning_rate = learning_rate
        history = self._vae.fit(
            take_rows(self._inputs, order[:sample_count]),
            batch_size=self.plan.batch_size,
            shuffle=False,
            verbose=0,
        ).history
        return history["reconstruction_loss"][0] + history["kl_loss"][0]

    def compute_validation_loss(self, rows: np.ndarray) -> tuple[float, VariableSnapshot]:
        """Return the mean loss on `rows`, and a snapshot of the model and optimizer that have it.

        `evaluate` would compile a second function, which makes a small fit about 10% slower. This
        runs the training step at a learning rate of 0 instead, and then restores the variables
        that the step updates regardless, such as Adam's moments and the step counter.
        """
        snapshot = VariableSnapshot([*self._vae.weights, *self._vae.optimizer.variables])
        rows_per_execution = self.plan.steps_per_execution * self.plan.batch_size
        step_count = self.plan.steps_per_execution * math.ceil(len(rows) / rows_per_execution)
        loss = self.run_steps(rows, step_count, learning_rate=0.0)
        snapshot.restore_values()
        return loss, snapshot


def _train_with_early_stopping(
    runner: _StepRunner,
    training_rows: np.ndarray,
    validation_rows: np.ndarray,
    progress: ProgressReporter,
) -> None:
    """Train for up to `VALIDATED_ROUNDS`, and restore the round with the lowest validation loss."""
    best_loss = math.inf
    best_round = 0
    for round_index in range(VALIDATED_ROUNDS):
        runner.run_steps(training_rows, runner.plan.steps_per_round, LEARNING_RATE)
        loss, snapshot = runner.compute_validation_loss(validation_rows)
        progress.advance_bar()
        if round_index == 0 or loss <= best_loss:
            best_loss = loss
            best_round = round_index
            best_snapshot = snapshot
        elif round_index - best_round >= MAX_ROUNDS_WITHOUT_IMPROVEMENT:
            break
    best_snapshot.restore_values()
