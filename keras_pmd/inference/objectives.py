"""The three training objectives, as functions of each particle's log weight.

Shapes use b for the rows of a batch, m for the particles of a row and d for the latent size.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np
from keras import ops

from keras_pmd._arrays import Nest, Tensor, map_arrays, numpy_ops, to_density_dtype
from keras_pmd.distributions.kernels import GaussianKernel, Kernel, Point, log_var_to_scale
from keras_pmd.distributions.likelihoods import Likelihood
from keras_pmd.distributions.mixture import Mixture
from keras_pmd.distributions.priors import Normal, Prior

OBJECTIVES = ("pmd", "elbo", "thesis")
MAX_ALPHA_SCORE = 5.0  # limits the influence of one batch on log α
MIN_WEIGHT = 1e-30  # keeps the log of a mixture weight finite in float32


class Objective(NamedTuple):
    """The settings of the objective in one step.

    Attributes:
        name: One of `OBJECTIVES`.
        kl_weight: β, a scalar that includes any warm-up.
        path_gradient: Whether log q is differentiated through z alone.
        allow_missing: Whether NaN in x marks a missing value.
    """

    name: str
    kl_weight: Tensor
    path_gradient: bool
    allow_missing: bool


class LossBatch(NamedTuple):
    """A validated batch, in the density dtype.

    Attributes:
        x: The values to reconstruct, `(b, ...)`.
        condition: The decoder's inputs after z, or `None`.
        row_weights: `(b,)`, or `None` for equal weights.
        cell_weights: Factors of the log-likelihood's terms, which broadcast to x, or `None`.
    """

    x: Nest
    condition: Nest
    row_weights: Tensor | None
    cell_weights: Nest


@dataclass
class ParticleDraws:
    """One draw from each kernel of a batch of mixtures.

    `z`, `mean` and `log_var` are `(b, m, d)`, and `log_alpha` is `(m,)`. Point particles have no
    `log_var`. A `selection` argument is a one-hot `(b, k, m)` tensor that selects k particles of
    each row; `None` selects all m.
    """

    z: Tensor
    mean: Tensor
    log_var: Tensor | None
    log_alpha: Tensor
    kernel: Kernel
    prior: Prior

    def __post_init__(self) -> None:
        self.is_point = self.log_var is None or isinstance(self.kernel, Point)
        self.scale = ops.zeros_like(self.z) if self.is_point else log_var_to_scale(self.log_var)

    @classmethod
    def from_alpha(
        cls, alpha: Tensor, kernel: Kernel, prior: Prior, z: Tensor, mean: Tensor, log_var: Tensor
    ) -> Self:
        """Construct the draws from unnormalized mixture weights and tensors of any dtype."""
        z, mean, log_var = to_density_dtype([z, mean, log_var])
        log_alpha = ops.log_softmax(ops.log(ops.maximum(alpha, MIN_WEIGHT)))
        return cls(z, z if mean is None else mean, log_var, log_alpha, kernel, prior)

    def map_particles(self, function: Callable[[Tensor], Tensor]) -> Self:
        """Return draws with `function` applied to `z`, `mean` and `log_var`."""
        z, mean, log_var = map_arrays(function, [self.z, self.mean, self.log_var])
        return replace(self, z=z, mean=mean, log_var=log_var)

    @cached_property
    def log_prior(self) -> Tensor:
        """log p(z), `(b, m)`."""
        return self.prior.log_prob(self.z)

    def compute_log_q(
        self, selection: Tensor | None = None, differentiate_kernels: bool = False
    ) -> Tensor:
        """Return log q(z_i|x) under the whole mixture, or log α_i for point particles."""
        if self.is_point:
            return select_particles(self.log_alpha + ops.zeros_like(self.z[..., 0]), selection)
        mean = self.mean if differentiate_kernels else ops.stop_gradient(self.mean)
        scale = self.scale if differentiate_kernels else ops.stop_gradient(self.scale)
        mixture = Mixture(self.log_alpha[None], mean, scale, self.kernel)
        return mixture.log_prob(select_particles(self.z, selection))

    def compute_divergence(
        self, objective_name: str, log_q: Tensor, selection: Tensor | None = None
    ) -> Tensor:
        """Return the KL term of each particle's log weight, `(b, k)`."""
        if objective_name == "thesis" and not self.is_point:
            return select_particles(ops.sum(self.compute_kernel_kl(), axis=-1), selection)
        if selection is None:
            return log_q - self.log_prior
        return log_q - self.prior.log_prob(select_particles(self.z, selection))

    def compute_kernel_kl(self) -> Tensor:
        """Return KL(q_i ‖ p) of each kernel: `(b, m, d)` under a normal prior, else `(b, m, 1)`.

        It is exact for Gaussian kernels under a normal prior, and otherwise a one-draw estimate.
        """
        prior = self.prior
        log_scale = ops.log(self.scale)
        if isinstance(prior, Normal):
            log_scale = log_scale - ops.cast(np.log(prior.scale), log_scale.dtype)
            if type(self.kernel) is GaussianKernel:
                second_moment = ops.square(prior.standardize_values(self.mean)) + ops.exp(
                    2 * log_scale
                )
                return 0.5 * (second_moment - 1) - log_scale
        log_kernel = self.kernel.log_prob((self.z - self.mean) / self.scale) - log_scale
        if isinstance(prior, Normal):
            return log_kernel - prior.kernel.log_prob(prior.standardize_values(self.z))
        return (ops.sum(log_kernel, axis=-1) - self.log_prior)[..., None]

    def compute_free_bits_penalty(self, free_bits: float, responsibilities: Tensor) -> Tensor:
        """Return Σ_j max(0, free_bits − KL_j), which cancels the KL gradient below the floor."""
        row_kl = ops.sum(responsibilities[..., None] * self.compute_kernel_kl(), axis=1)
        unit_kl = ops.mean(row_kl, axis=0)
        floor = free_bits * self.z.shape[2] / unit_kl.shape[0]
        return ops.sum(ops.relu(floor - unit_kl))


class ScoredParticles(NamedTuple):
    """Rows whose m particles have all been decoded and scored.

    Attributes:
        batch: The rows.
        draws: Their particles.
        likelihood: The likelihood that reads `output`.
        output: The decoder's output, `(b, m, ...)`.
        part_log_probs: The log-likelihood of each part of x, each `(b, m)`.
        log_q: The mixture's log density, `(b, m)`.
        divergence: The unweighted KL term, `(b, m)`.
        log_weights: log w, with the KL term weighted by β, `(b, m)`.
        responsibilities: Each particle's weight in the gradient of the loss, `(b, m)`.
        loss: The objective, `(b,)`.
    """

    batch: LossBatch
    draws: ParticleDraws
    likelihood: Likelihood
    output: Nest
    part_log_probs: list[Tensor]
    log_q: Tensor
    divergence: Tensor
    log_weights: Tensor
    responsibilities: Tensor
    loss: Tensor

    def split_loss(self) -> tuple[Tensor, Tensor]:
        """Return the reconstruction loss and the unweighted KL term, each `(b,)`."""
        weights = self.responsibilities
        kl = self.divergence + ops.log(ops.maximum(weights, MIN_WEIGHT)) - self.draws.log_alpha

        def average_terms(terms: Tensor) -> Tensor:
            return ops.sum(ops.where(weights > 0, weights * terms, 0), axis=1)

        return average_terms(-sum(self.part_log_probs)), average_terms(kl)


def select_particles(values: Tensor, selection: Tensor | None) -> Tensor:
    """Apply a one-hot `(b, k, m)` selection to `(b, m)` or `(b, m, d)`; `None` keeps all."""
    if selection is None:
        return values
    if len(values.shape) == 2:
        return ops.sum(selection * values[:, None], axis=-1)
    # A GPU would round a matrix product to fewer bits than narrow kernels need.
    return ops.sum(selection[..., None] * values[:, None], axis=2)


def score_particles(
    objective: Objective,
    batch: LossBatch,
    draws: ParticleDraws,
    likelihood: Likelihood,
    output: Nest,
) -> ScoredParticles:
    """Evaluate the objective from the decoder's `(b, m, ...)` output at every particle."""
    likelihood.bind_output_shapes(batch.x, output, leading=2)
    part_log_probs = likelihood.compute_part_log_probs(
        batch.x, output, objective.allow_missing, batch.cell_weights
    )
    log_q = draws.compute_log_q(differentiate_kernels=not objective.path_gradient)
    divergence = draws.compute_divergence(objective.name, log_q)
    log_weights = sum(part_log_probs, -objective.kl_weight * divergence)
    loss, responsibilities = combine_log_weights(objective.name, draws.log_alpha, log_weights)
    return ScoredParticles(
        batch=batch,
        draws=draws,
        likelihood=likelihood,
        output=output,
        part_log_probs=part_log_probs,
        log_q=log_q,
        divergence=divergence,
        log_weights=log_weights,
        responsibilities=ops.stop_gradient(responsibilities),
        loss=loss,
    )


def combine_log_weights(
    objective_name: str, log_alpha: Tensor, log_weights: Tensor
) -> tuple[Tensor, Tensor]:
    """Return the loss, `(b,)`, and each particle's weight in its gradient, `(b, m)`."""
    if objective_name == "pmd":
        log_terms = log_alpha + log_weights
        # `ops.softmax` would warn at m = 1.
        return -ops.logsumexp(log_terms, axis=1), ops.exp(ops.log_softmax(log_terms, axis=1))
    responsibilities = ops.exp(log_alpha) + ops.zeros_like(log_weights)
    return -ops.sum(responsibilities * log_weights, axis=1), responsibilities


def compute_alpha_score(
    objective_name: str, log_alpha: np.ndarray, log_weights: np.ndarray, row_weights: np.ndarray
) -> np.ndarray:
    """Return the target of the mirror step on log α, `(m,)`, from `(rows, m)` log weights."""
    row_weights = row_weights / row_weights.sum()
    if objective_name != "pmd":
        return row_weights @ log_weights
    # log(r / α), where r are a row's responsibilities.
    log_ratios = log_weights - numpy_ops.logsumexp(log_alpha + log_weights, axis=1, keepdims=True)
    score = numpy_ops.logsumexp(log_ratios + np.log(row_weights)[:, None], axis=0)
    return score.clip(-MAX_ALPHA_SCORE, MAX_ALPHA_SCORE)
