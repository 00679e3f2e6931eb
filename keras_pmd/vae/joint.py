"""A PMDVAE's forward passes, as pure functions of its weights.

In shapes, b counts rows, m kernels, n latent points and d latent dimensions.
"""

import functools
import operator
from collections.abc import Callable
from typing import NamedTuple

import keras
import numpy as np
from keras import ops, tree

from keras_pmd._arrays import (
    Nest,
    Tensor,
    average_particles,
    map_arrays,
    take_rows,
    to_dense,
    to_density_dtype,
)
from keras_pmd._backends.compiled import CompiledFunction
from keras_pmd._networks.data_scale import DataScale
from keras_pmd._networks.introspection import find_sublayers
from keras_pmd.distributions.kernels import Point
from keras_pmd.distributions.mixture import Mixture
from keras_pmd.inference.decoding import ParticleDecoder
from keras_pmd.inference.joint import Joint
from keras_pmd.inference.objectives import ParticleDraws
from keras_pmd.losses import PMDLoss
from keras_pmd.vae.data.preparation import replace_arrays
from keras_pmd.vae.data.spec import DataSpec
from keras_pmd.vae.mean_fill import MeanFill
from keras_pmd.vae.search import LatticeSearch

OUTPUT_CHECK_ROWS = 16  # A wrong output activation is evident from a few rows.
MIN_LOG_WEIGHT = -1e37  # Keeps the softmax defined when every kernel has zero density.
HIDDEN_UNITS_PER_OUTPUT = 4  # A hidden unit costs about a quarter as much as a scored output.


class EncoderOutput(NamedTuple):
    """The kernels' parameters and the encoder's own draws, each `(b, m, d)` or `None`."""

    mean: Tensor
    log_var: Tensor | None = None
    z: Tensor | None = None


def parse_encoder_output(outputs: Nest, output_order: list[int]) -> EncoderOutput:
    """Reorder the encoder's `outputs`, and add a particle axis to those of a plain VAE."""
    if isinstance(outputs, list | tuple):
        tensors = [outputs[index] for index in output_order]
    else:
        tensors = [outputs]
    shapes = [tuple(getattr(tensor, "shape", ()))[1:] for tensor in tensors]
    if len(tensors) > 3 or any(s != shapes[0] for s in shapes) or len(shapes[0]) not in (1, 2):
        raise ValueError(
            "`encoder` must return [mean, log_var], [mean, log_var, z] or particles alone, all "
            f"of one shape (batch, particles, latent). Received: shapes {shapes} after the batch "
            "axis. Use a `MixtureHead` as its last layer."
        )
    return EncoderOutput(*(a if len(a.shape) == 3 else ops.expand_dims(a, 1) for a in tensors))


class VAEJoint(Joint):
    """The joint density of a PMDVAE, with the encoder's mixture as the proposal.

    The attributes are fixed. The model constructs a new instance when an argument changes.

    Args:
        encoder: The model's encoder.
        decoder: The model's decoder.
        loss: A built loss layer, which holds the distributions and α.
        spec: The model's data specification.
        mean_fill: Imputes the encoder's input, or `None`.
        output_order: A result of `infer_output_order` for `encoder`.
        denoises: Whether the input is a noisy version of the target.
        search_points: As in `PMDVAE`.
        allows_xla: Whether queries may be compiled with XLA.
    """

    def __init__(
        self,
        encoder: keras.Layer,
        decoder: keras.Layer,
        loss: PMDLoss,
        spec: DataSpec,
        mean_fill: MeanFill | None,
        *,
        output_order: list[int],
        denoises: bool,
        search_points: int,
        allows_xla: bool,
    ) -> None:
        owners = [encoder, decoder, loss.likelihood, loss.prior, loss.alpha]
        if mean_fill:
            owners += mean_fill.means
        kernel = Point() if len(output_order) == 1 else loss.kernel
        super().__init__(loss.prior, kernel, loss.num_particles, owners)
        self.encoder = encoder
        self.decoder = decoder
        self.particle_decoder = ParticleDecoder(decoder, loss.likelihood)
        self.likelihood = self.particle_decoder.likelihood
        self.spec = spec
        self.mean_fill = mean_fill
        self.alpha = loss.alpha
        self.allow_missing = loss.allow_missing
        self.row_size = loss.row_size
        self.output_order = output_order
        self.denoises = denoises
        self.allows_xla = allows_xla
        self.is_conditional = spec.layout.is_conditional
        self.pairwise_is_matmul = self.likelihood.is_linear(self.allow_missing)
        self._normalization_layers = [
            layer
            for layer in find_sublayers(*owners)
            if isinstance(layer, keras.layers.Normalization)
        ]
        self._traced_constants = self._list_constants()
        self._search = None
        if search_points:
            self._check_search_support(search_points)
            search = LatticeSearch(
                self, self.particle_decoder, spec, search_points, self.allow_missing
            )
            self._search = None if denoises else search

    @functools.cached_property
    def stateful_layers(self) -> list[keras.Layer]:
        """The leaf layers that may keep running statistics, such as `BatchNormalization`."""
        return [
            layer
            for layer in find_sublayers(*self.owners, self.mean_fill)
            if len(find_sublayers(layer)) == 1
            and layer.non_trainable_weights
            and not isinstance(layer, DataScale)
        ]

    def get_compiled(self, function: Callable[..., Nest]) -> CompiledFunction:
        constants = self._list_constants()
        if any(map(operator.is_not, constants, self._traced_constants, strict=True)):
            self._compiled_functions = {}
            self._traced_constants = constants
        return super().get_compiled(function)

    def _list_constants(self) -> list[Tensor]:
        """Return the tensors that a trace embeds, and that `adapt` or `load_weights` replaces."""
        layers = self._normalization_layers
        return [getattr(layer, name, None) for layer in layers for name in ("mean", "variance")]

    def run_encoder(self, rows: Nest, training: bool = False) -> EncoderOutput:
        """Encode `rows`. Point particles have no `log_var`, and their `z` is their `mean`."""
        if self.mean_fill:
            x, _ = self.spec.split_inputs(rows)
            rows = replace_arrays(rows, x, self.mean_fill.fill_missing_values(x))
        outputs = self.encoder(self.spec.layout.select_encoder_inputs(rows), training=training)
        mean, log_var, z = map(to_density_dtype, parse_encoder_output(outputs, self.output_order))
        if isinstance(self.kernel, Point):
            return EncoderOutput(mean, log_var=None, z=mean)
        return EncoderOutput(mean, log_var, z)

    def search_lattice(self, rows: Nest) -> np.ndarray | None:
        """Return the best search points of each NumPy row, `(b, k, d)`, if the model has any."""
        return self._search.search_rows(rows) if self._search else None

    def map_mixtures(self, function: Callable[..., Nest], rows: Nest) -> Nest:
        """Evaluate `function(rows, points)` in batches, with the result of `search_lattice`."""
        return self.map_rows(function, rows, self.search_lattice(rows), points=self.num_particles)

    def compute_proposal(self, rows: Nest) -> Mixture:
        log_weights, means, scales = self.map_mixtures(self.propose_mixture, rows)
        return Mixture(log_weights, means, scales, self.kernel)

    # Without `points` from `search_lattice`, the next three methods search within their own graph.

    def propose_mixture(self, rows: Nest, points: Tensor = None) -> tuple[Tensor, Tensor, Tensor]:
        mixture, _ = self._compute_row_mixtures(rows, points)
        return mixture.log_weights, mixture.means, mixture.scales

    def compute_posterior_mean(self, rows: Nest, points: Tensor = None) -> Tensor:
        """Return the mean of each row's mixture, `(b, d)`."""
        mixture, _ = self._compute_row_mixtures(rows, points)
        return mixture.mean()

    def reconstruct_rows(self, rows: Nest, points: Tensor = None, training: bool = False) -> Nest:
        """Return E[x | z] at the kernels' means, averaged under each row's mixture weights."""
        mixture, output = self._compute_row_mixtures(rows, points, training)
        means = self.likelihood.mean(output)
        return self.likelihood.format_mean(average_particles(mixture.weights, means))

    def decode_mean(self, z: Tensor, condition: Nest) -> Nest:
        """Return E[x | z], `(b, ...)`, for `z` of shape `(b, d)`."""
        output = self.particle_decoder.decode_rows(z, condition)
        return self.likelihood.format_mean(self.likelihood.mean(output))

    def compute_predictive_mean(self, z: Tensor, condition: Nest) -> Nest:
        """Return E[x | z] averaged over each row's points `z`, `(b, n, d)`."""
        output = self.particle_decoder.decode_particles(z, condition)
        return self.likelihood.format_mean(self._average_means(output))

    def decode_given_observed(self, rows: Nest, z: Tensor) -> Nest:
        """Return the output at `z`, `(b, n, ...)`, conditioned on each row's observed values."""
        x, output = self._decode_row_points(rows, z)
        return self.likelihood.condition_on_observed(x, output)

    def estimate_missing_values(self, rows: Nest, z: Tensor) -> Nest:
        """Return a point estimate of each row, `(b, ...)`, from posterior draws `(b, n, d)`."""
        output = self.decode_given_observed(rows, z)
        return self.likelihood.compute_point_estimate(self._average_means(output))

    def log_likelihood(self, rows: Nest, z: Tensor) -> Tensor:
        x, output = self._decode_row_points(rows, z)
        return self.likelihood.log_prob(x, output, self.allow_missing)

    def compute_pairwise_log_likelihood(self, rows: Nest, points: Tensor) -> Tensor:
        x, output = self._decode_shared_points(rows, points)
        return self.likelihood.compute_pairwise_log_prob(x, output, self.allow_missing)

    def compute_pairwise_log_likelihood_directly(self, rows: Nest, points: Tensor) -> Tensor:
        x, output = self._decode_shared_points(rows, points)
        output = map_arrays(lambda a: a[None], output)
        return self.likelihood.log_prob(x, output, self.allow_missing)

    def count_values_per_point(self, rows: Nest = None) -> int:
        return self.row_size

    def estimate_work_per_point(self, rows: Nest = None) -> int:
        return max(self.row_size, self.particle_decoder.width // HIDDEN_UNITS_PER_OUTPUT)

    def get_sharing_labels(self, rows: Nest) -> np.ndarray:
        if not self.is_conditional:
            return super().get_sharing_labels(rows)
        condition = to_dense(self.spec.get_condition(rows))
        conditions = [a.reshape(len(a), -1) for a in tree.flatten(condition)]
        _, labels = np.unique(np.hstack(conditions), axis=0, return_inverse=True)
        return labels.ravel()

    def check_decoder_outputs(self, rows: Nest) -> None:
        """Raise if the decoder's outputs for the first `rows` are not valid parameters."""
        if not any(family.output_range for family in self.likelihood.get_families()):
            return
        first_rows = to_dense(take_rows(rows, slice(OUTPUT_CHECK_ROWS)))
        count_violations = self.get_compiled(self._count_output_violations)
        counts = count_violations.map_batches([first_rows], batch_size=OUTPUT_CHECK_ROWS)
        self.spec.validator.raise_for_counts(counts[0])

    def _count_output_violations(self, rows: Nest) -> Tensor:
        """Return the violation counts of the batch, with a leading axis of size 1."""
        validator = self.spec.validator
        z = self.run_encoder(rows).mean
        output = self.particle_decoder.decode_particles(z, self.spec.get_condition(rows))
        violations = validator.find_output_violations(self.likelihood, output)
        return validator.count_violations(violations)[None]

    def _compute_row_mixtures(
        self, rows: Nest, points: Tensor | None, training: bool = False
    ) -> tuple[Mixture, Nest]:
        """Return each row's mixture, and the decoder's output at its means, `(b, m, ...)`.

        The weights are α after one full mirror step, evaluated at the kernels' means.
        """
        mean, log_var, _ = self.run_encoder(rows, training)
        if self._search and not training:
            if points is None:
                points = self._search.select_points(rows)
            mean = ops.concatenate([mean[:, : -self._search.selected_count], points], axis=1)
        draws = ParticleDraws.from_alpha(self.alpha, self.kernel, self.prior, mean, mean, log_var)
        output = self.particle_decoder.decode_particles(
            mean, self.spec.get_condition(rows), training
        )
        if self.denoises:
            # A noisy input is no evidence about its target's likelihood, so the weights stay α.
            # Unlike `zeros_like`, the product propagates NaN from the encoder.
            log_ratios = 0 * mean[..., 0]
        else:
            x = self.spec.get_target(rows)
            log_likelihood = self.likelihood.log_prob(x, output, self.allow_missing)
            log_ratios = log_likelihood + draws.log_prior - draws.compute_log_q()
        logits = draws.log_alpha + ops.maximum(log_ratios, MIN_LOG_WEIGHT)
        return Mixture(ops.log_softmax(logits, axis=1), mean, draws.scale), output

    def _check_search_support(self, point_count: int) -> None:
        if self.is_conditional or not self.pairwise_is_matmul or point_count < self.num_particles:
            families = [type(family).__name__ for family in self.likelihood.get_families()]
            raise ValueError(
                "`search_points` needs at least `num_particles` points, an unconditional model, "
                "and a likelihood whose pairwise log density is a matrix product, such as the "
                f"Bernoulli or the Gaussian. Received: search_points={point_count}, with "
                f"num_particles={self.num_particles}, conditional={self.is_conditional} and "
                f"likelihood families {families}. Set it to 0."
            )

    def _decode_row_points(self, rows: Nest, z: Tensor) -> tuple[Nest, Nest]:
        """Return the target, and the output `(b, n, ...)` at each row's points `z`."""
        output = self.particle_decoder.decode_particles(z, self.spec.get_condition(rows))
        return self.spec.get_target(rows), output

    def _decode_shared_points(self, rows: Nest, points: Tensor) -> tuple[Nest, Nest]:
        """Return the target, and the output `(n, ...)` at `points` under row 0's condition."""
        condition = map_arrays(
            lambda a: ops.repeat(a[:1], ops.shape(points)[0], axis=0),
            self.spec.get_condition(rows),
        )
        return self.spec.get_target(rows), self.particle_decoder.decode_rows(points, condition)

    def _average_means(self, output: Nest) -> Nest:
        """Average the likelihood's mean over axis 1 of `output`, `(b, n, ...)`."""
        return map_arrays(lambda a: ops.mean(a, axis=1), self.likelihood.mean(output))
