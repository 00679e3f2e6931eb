"""The gradient estimators of the two stages, each as one compiled step."""

import functools
from abc import ABC, abstractmethod
from itertools import cycle
from typing import NamedTuple

import numpy as np
from keras import ops

from keras_pmd._arrays import Nest, Tensor, get_density_dtype
from keras_pmd._backends import backend
from keras_pmd._backends.compiled import CompiledFunction
from keras_pmd._networks.flat_weights import FlatWeights
from keras_pmd._networks.introspection import benefits_from_xla
from keras_pmd.almond.stochastic.minibatches import BlockBatch, Minibatch
from keras_pmd.distributions.mixture import Mixture
from keras_pmd.inference import mcmc
from keras_pmd.inference.joint import ExampleBlock, Joint, count_examples
from keras_pmd.inference.objectives import combine_log_weights

TARGET_ACCEPTANCE = 0.7  # above MALA's usual optimum, so that chains track a moving target
FALLBACK_VARIANCE = 0.01  # replaces a posterior variance that is zero or NaN
MAX_SCALED_GRADIENT = 30.0  # of step size · gradient²; a stationary chain rarely exceeds it
MAX_INDEPENDENCE_DIM = 2  # in more dimensions, proposals from the prior are rarely accepted
ACCEPTANCE_AVERAGING_STEPS = 10
# The adaptation rate decays as 1 / t, so that it does not bias the chains.
INITIAL_ADAPTATION_RATE = 1.5
ADAPTATION_DECAY_STEPS = 10
# Unadjusted steps decay as 1 / √t, so that their bias tends to zero.
INITIAL_UNADJUSTED_FACTOR = 0.3
UNADJUSTED_DECAY_STEPS = 20

type ExampleMetrics = dict[str, np.ndarray]  # (b,) for each name


class LikelihoodGradient(ABC):
    """Estimates the gradient of the mean log-likelihood, cycling through `minibatches`."""

    def __init__(
        self,
        joint: Joint,
        weights: FlatWeights,
        minibatches: list[Minibatch],
        rng: np.random.Generator,
    ) -> None:
        self.joint = joint
        self.num_batches = len(minibatches)
        self._weights = weights
        self._minibatches = cycle(minibatches)
        self._rng = rng
        self._metric_history: dict[str, list[float]] = {}
        self._compiled_step = CompiledFunction(
            self._compute_step, joint.variables, benefits_from_xla(*joint.owners)
        )

    def estimate_gradient(self, vector: np.ndarray) -> np.ndarray:
        """Estimate the gradient at the flat weights `vector` from the next minibatch."""
        minibatch = next(self._minibatches)
        results = [self._estimate_block_gradient(vector, batch) for batch in minibatch]
        gradients, metrics = zip(*results, strict=True)
        weights = np.concatenate([batch.weights for batch in minibatch])
        for name in metrics[0]:
            values = np.concatenate([block_metrics[name] for block_metrics in metrics])
            mean = float(weights @ values / weights.sum())
            self._metric_history.setdefault(name, []).append(mean)
        return sum(gradients[1:], gradients[0])

    def pop_logs(self) -> dict[str, float]:
        """Return the mean of each metric over the steps since the previous call."""
        logs = {name: float(np.mean(values)) for name, values in self._metric_history.items()}
        self._metric_history = {}
        return logs

    @abstractmethod
    def _estimate_block_gradient(
        self, vector: np.ndarray, batch: BlockBatch
    ) -> tuple[np.ndarray, ExampleMetrics]:
        """Draw the noise for `batch`, and call `_compiled_step`."""

    @abstractmethod
    def _compute_step(self, vector: Tensor, rows: Nest, weights: Tensor, *inputs: Tensor) -> Nest:
        """Compute the gradient from tensors. `inputs` are the estimator's state and noise."""


class VariationalGradient(LikelihoodGradient):
    """The VAE stage: the gradient of the `"pmd"` bound, with equally weighted kernels."""

    def compute_mean_bound(self, vector: np.ndarray, minibatches: list[Minibatch]) -> float:
        """Evaluate the bound with common random numbers, so that two calls are comparable."""
        rng = np.random.default_rng(0)
        total = sum(
            batch.weights @ self._evaluate_bounds(vector, batch, rng)[1]
            for minibatch in minibatches
            for batch in minibatch
        )
        return float(total) / len(minibatches)

    def _estimate_block_gradient(
        self, vector: np.ndarray, batch: BlockBatch
    ) -> tuple[np.ndarray, ExampleMetrics]:
        gradient, bounds = self._evaluate_bounds(vector, batch, self._rng)
        return gradient, {"loss": -bounds}

    def _evaluate_bounds(
        self, vector: np.ndarray, batch: BlockBatch, rng: np.random.Generator
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the gradient, and each example's bound, `(b,)`."""
        shape = (len(batch.weights), self.joint.num_particles, self.joint.latent_dim)
        noise = rng.standard_normal(shape, vector.dtype)
        return self._compiled_step(vector, batch.rows, batch.weights, noise)

    def _compute_step(self, vector: Tensor, rows: Nest, weights: Tensor, *inputs: Tensor) -> Nest:
        (noise,) = inputs

        def compute_weighted_bounds(vector: Tensor) -> Tensor:
            with self._weights.make_scope(vector):
                log_alpha, mean, scale = self.joint.propose_mixture(rows)
                z = mean + scale * noise
                proposal = Mixture(log_alpha, ops.stop_gradient(mean), ops.stop_gradient(scale))
                log_weights = self.joint.log_density(rows, z) - proposal.log_prob(z)
                return -weights * combine_log_weights("pmd", log_alpha, log_weights)[0]

        weighted_bounds, gradient = backend.value_and_gradient(compute_weighted_bounds, vector)
        return gradient, weighted_bounds / ops.where(weights > 0, weights, 1)


class PersistentChains(NamedTuple):
    """The Markov chains of all examples. `LangevinGradient` updates the arrays in place."""

    positions: np.ndarray  # (n, num_chains, d)
    step_sizes: np.ndarray  # (n, 1, d)
    acceptance_rates: np.ndarray  # (n,), exponential moving averages
    step_counts: np.ndarray  # (n,)

    @classmethod
    def from_positions(cls, positions: np.ndarray, variances: np.ndarray) -> PersistentChains:
        """Start chains with step sizes for posteriors of these `variances`, `(n, d)`."""
        num_examples, _, dim = positions.shape
        variances = np.where(variances > 0, variances, FALLBACK_VARIANCE)
        return cls(
            positions=positions.astype(get_density_dtype()),
            step_sizes=(variances[:, None] / dim ** (1 / 3)).astype(get_density_dtype()),
            acceptance_rates=np.full(num_examples, TARGET_ACCEPTANCE),
            step_counts=np.zeros(num_examples),
        )

    @classmethod
    def from_proposal(
        cls, joint: Joint, blocks: list[ExampleBlock], num_chains: int, rng: np.random.Generator
    ) -> PersistentChains:
        """Start chains from the encoder's mixture, with step sizes for its kernels."""
        num_examples = count_examples(blocks)
        positions = np.empty((num_examples, num_chains, joint.latent_dim))
        variances = np.empty((num_examples, joint.latent_dim))
        for indices, rows in blocks:
            mixture = joint.compute_proposal(rows)
            positions[indices] = mixture.sample(num_chains, rng)
            variances[indices] = (mixture.weights[..., None] * mixture.scales**2).sum(1)
        return cls.from_positions(positions, variances)


class LangevinGradient(LikelihoodGradient):
    """The Langevin stage: ∇ log p(x) = E[∇ log p(x, z) | x], from persistent chains.

    Args:
        chains: The initial chains. Assign the attribute to reuse the compiled step with others.
        is_adjusted: Whether steps have a Metropolis correction.
        num_mala_steps: The number of steps of each chain for one gradient.
    """

    def __init__(
        self,
        joint: Joint,
        weights: FlatWeights,
        minibatches: list[Minibatch],
        rng: np.random.Generator,
        chains: PersistentChains,
        *,
        is_adjusted: bool,
        num_mala_steps: int,
    ) -> None:
        super().__init__(joint, weights, minibatches, rng)
        self.chains = chains
        self._is_adjusted = is_adjusted
        self._num_mala_steps = num_mala_steps
        # MALA rarely moves between modes, but an independence proposal does.
        self._has_independence_step = is_adjusted and joint.latent_dim <= MAX_INDEPENDENCE_DIM
        self._prior_moments = [
            moment.astype(get_density_dtype()) for moment in joint.prior.get_moments()
        ]

    def _estimate_block_gradient(
        self, vector: np.ndarray, batch: BlockBatch
    ) -> tuple[np.ndarray, ExampleMetrics]:
        z = self.chains.positions[batch.indices]
        step_sizes = self.chains.step_sizes[batch.indices]
        if not self._is_adjusted:
            decay = np.sqrt(1 + self.chains.step_counts[batch.indices] / UNADJUSTED_DECAY_STEPS)
            factors = INITIAL_UNADJUSTED_FACTOR / decay
            step_sizes = (step_sizes * factors[:, None, None]).astype(z.dtype)
        shape = (self._num_mala_steps + int(self._has_independence_step), *z.shape)
        normal = self._rng.standard_normal(shape, z.dtype)
        log_uniform = -self._rng.standard_exponential(shape[:-1], z.dtype)
        gradient, z, acceptance = self._compiled_step(
            vector, batch.rows, batch.weights, z, step_sizes, normal, log_uniform
        )
        self._update_chains(batch.indices, z, acceptance)
        return gradient, {"acceptance": acceptance}

    def _update_chains(self, indices: np.ndarray, z: np.ndarray, acceptance: np.ndarray) -> None:
        chains = self.chains
        step_counts = chains.step_counts[indices]
        # Unadjusted step sizes may only decrease.
        feedback = acceptance if self._is_adjusted else np.minimum(acceptance, TARGET_ACCEPTANCE)
        rate = INITIAL_ADAPTATION_RATE / (1 + step_counts / ADAPTATION_DECAY_STEPS)
        factors = mcmc.adapt_step_size(1, feedback, rate, TARGET_ACCEPTANCE)
        deviations = acceptance - chains.acceptance_rates[indices]
        chains.positions[indices] = z
        chains.step_sizes[indices] = chains.step_sizes[indices] * factors[:, None, None]
        chains.acceptance_rates[indices] += deviations / ACCEPTANCE_AVERAGING_STEPS
        chains.step_counts[indices] = step_counts + 1

    def _compute_step(self, vector: Tensor, rows: Nest, weights: Tensor, *inputs: Tensor) -> Nest:
        z, step_sizes, normal, log_uniform = inputs
        value_and_gradient_fn = functools.partial(self.joint.compute_log_density_and_gradient, rows)
        noise = [
            mcmc.StepNoise(normal[step], log_uniform[step] if self._is_adjusted else None)
            for step in range(self._num_mala_steps)
        ]
        with self._weights.make_scope(vector):
            if self._has_independence_step:
                z = self._apply_independence_step(rows, z, normal[-1], log_uniform[-1])
            state = mcmc.ChainState(z, *value_and_gradient_fn(z))
            result = mcmc.run_mala(state, value_and_gradient_fn, step_sizes, noise, rate=0)
        z = ops.stop_gradient(result.chains.position)
        # One parameter update can move a narrow posterior far from its chain. That chain's gradient
        # would dominate the estimate, so it is downweighted until the chain is stationary again.
        scaled_gradient = ops.sum(step_sizes * ops.square(result.chains.gradient), axis=-1)
        scaled_gradient = scaled_gradient / z.shape[2] ** (2 / 3)
        chain_weights = MAX_SCALED_GRADIENT / ops.maximum(scaled_gradient, MAX_SCALED_GRADIENT)
        chain_weights = ops.stop_gradient(chain_weights)

        def compute_expected_log_joint(vector: Tensor) -> Tensor:
            with self._weights.make_scope(vector):
                log_joint = chain_weights * self.joint.log_density(rows, z)
                return ops.sum(weights * ops.mean(log_joint, axis=1))

        gradient = backend.value_and_gradient(compute_expected_log_joint, vector)[1]
        return gradient, z, result.acceptance[:, 0, 0]

    def _apply_independence_step(
        self, rows: Nest, z: Tensor, normal: Tensor, log_uniform: Tensor
    ) -> Tensor:
        """Propose from a Gaussian with the prior's initial moments."""
        loc, scale = map(ops.convert_to_tensor, self._prior_moments)
        log_density_fn = functools.partial(self.joint.log_density, rows)

        def compute_proposal_log_prob(points: Tensor) -> Tensor:
            return -0.5 * ops.sum(ops.square((points - loc) / scale), axis=-1)

        state, _ = mcmc.independence_step(
            mcmc.ChainState(z, log_density_fn(z)),
            log_density_fn,
            loc + scale * normal,
            compute_proposal_log_prob,
            log_uniform,
        )
        return state.position
