"""The PMD loss, which is a layer because it owns the mixture weights α."""

import dataclasses
import json
import numbers
from collections.abc import Callable, MutableMapping
from typing import NamedTuple, Self

import keras
import numpy as np
from keras import ops, tree

from keras_pmd._arrays import (
    Config,
    Nest,
    Shape,
    Tensor,
    average_particles,
    get_density_dtype,
    make_zero_batch,
    map_arrays,
    to_density_dtype,
)
from keras_pmd._checks import check_count, check_number, get_memory_bytes
from keras_pmd._data.validation import BatchValidator, has_no_violations, zero_invalid_batch
from keras_pmd._networks.state import add_state_weight
from keras_pmd._networks.training_records import record_training
from keras_pmd._saving.serialization import deserialize_if_config, register, serialize
from keras_pmd._saving.versions import migrate_loss_config
from keras_pmd.distributions import kernels, likelihoods, priors
from keras_pmd.inference.batch_buffer import BatchBuffer
from keras_pmd.inference.decoding import ParticleDecoder, pack_decoder_inputs
from keras_pmd.inference.estimator_selection import (
    EstimatorState,
    check_refinement_support,
    select_training_estimator,
)
from keras_pmd.inference.gradient_estimators import (
    AllParticlesEstimator,
    DecodedOutputEstimator,
    GradientEstimate,
    GradientEstimator,
)
from keras_pmd.inference.lattice import Lattice
from keras_pmd.inference.lattice_cache import LatticeCache, choose_lattice_size, supports_lattice
from keras_pmd.inference.loss_options import LossOptions
from keras_pmd.inference.objectives import LossBatch, Objective, ParticleDraws
from keras_pmd.inference.particle_schedule import ParticleSchedule
from keras_pmd.layers import check_num_particles

INITIAL_MOVE_STEP_SIZE = 0.1
SCORED_PARTICLES = 20  # decoded in each single-particle step for the update of α
BYTES_PER_STEP_VALUE = 8  # a step holds at least two float32 arrays of the largest size

type Schedule = keras.optimizers.schedules.LearningRateSchedule


class LossTerms(NamedTuple):
    """The result of `PMDLoss` with `return_terms=True`.

    Attributes:
        loss: The loss of each row, `(b,)`.
        reconstruction_loss: Its negative log-likelihood term, `(b,)`.
        kl_loss: Its KL term before any weighting, `(b,)`.
        reconstruct: A function that returns each row's reconstruction, shaped like x.
    """

    loss: Tensor
    reconstruction_loss: Tensor
    kl_loss: Tensor
    reconstruct: Callable[[], Nest]


@register
class PMDLoss(keras.layers.Layer):
    """The loss of each example under the mixture posterior q(z|x) = Σ α_i q_i(z|x).

    With log w_i = log p(x|z_i) + log p(z_i) − log q(z_i|x), the objectives are

    - `"pmd"`: −log Σ α_i w_i, the tightest of the three bounds on −log p(x);
    - `"elbo"`: −Σ α_i log w_i;
    - `"thesis"`: Σ α_i [−log p(x|z_i) + KL(q_i ‖ p)].

    Call it as `loss(x, decoder, z, mean, log_var, training=True)`, which returns `(b,)`. `z`,
    `mean` and `log_var` are `(b, m, d)`; point particles omit the last two. In place of the
    decoder it accepts the decoder's output, `(b, m, ...)` or `(b · m, ...)`, which is slower. A
    batch with invalid values gets a NaN loss and no gradient, and `PMDCallback` raises the error.

    By default a training step decodes about one particle for each row, and its loss is a
    one-particle bound. At d ≤ 2 that particle comes from a cached lattice of prior particles, for
    as long as the lattice beats the encoder. Otherwise it comes from one kernel, and all m are
    scored once training has slowed enough for that to pay. Other calls decode every particle.

    Args:
        likelihood: A name, a `Likelihood`, a function, or a list or dict with one for each output.
        prior: A `Prior` or a TFP distribution. Defaults to a standard normal.
        kernel: The kernel of the `MixtureSampler` that drew z.
        objective: `"pmd"`, `"elbo"` or `"thesis"`.
        allow_missing: Whether NaN in x marks a missing value.
        backward_particles: The number of particles in each row to backpropagate through. They
            are resampled by their weights, so the gradient is unbiased. `None` uses all
            particles, as does a decoder with `Dropout` or another random layer.
        path_gradient: Whether the encoder's gradient flows through z alone, and not through the
            parameters of q. That removes most of its variance, but is biased under `"pmd"`.
        kl_warmup_steps: The number of training batches over which the KL weight rises linearly
            from 0 to `kl_weight`. A callback may set it.
        free_bits: The KL divergence, in nats, that each latent unit may use without a penalty in
            training.
        dataset_size: The N that multiplies the log-likelihood in the score of α, for `"elbo"` and
            `"thesis"`. The thesis uses the number of training rows, which makes α one-hot.
        window_rows: The maximum number of rows of each batch from which the callback updates α.
            A single-particle step uses 20 / m rows.
        seed: Random seed for resampling.
        kl_weight: β, a number or a Keras schedule of the step. It multiplies log p − log q in
            log w, and the KL term of `"thesis"`. A callback may set it.
        prior_particles: At d ≤ 2, the size of a lattice of prior particles that is decoded in
            every step, for any likelihood. The decoder and the prior train on it.
        move_steps: The number of leapfrog steps of an HMC move from the resampled particle. The
            decoder and the prior train at its end. A typical value is 2, at any d. Both options
            decode every particle, and suit binary data.
        forward_particles: `"auto"` decodes about one particle for each row in training, and
            `"all"` decodes and scores all m in every step.

    Attributes:
        alpha: The mixture weights, a non-trainable `(m,)` variable, once the layer is built.
        step: The number of training batches that the layer has seen.

    Example:
        >>> mean, log_var = encoder(x)
        >>> z = pmd.MixtureSampler()([mean, log_var])
        >>> tuple(pmd.PMDLoss("bernoulli")(x, decoder, z, mean, log_var, training=True).shape)
        (100,)
    """

    def __init__(
        self,
        likelihood: likelihoods.Spec = "bernoulli",
        prior: priors.Spec = None,
        kernel: kernels.Spec = "gaussian",
        objective: str = "pmd",
        allow_missing: bool = False,
        backward_particles: int | None = 1,
        path_gradient: bool = True,
        kl_warmup_steps: int = 0,
        free_bits: float = 0.0,
        dataset_size: int = 1,
        window_rows: int = 16,
        seed: int | None = None,
        kl_weight: float | Schedule = 1.0,
        prior_particles: int = 0,
        move_steps: int = 0,
        forward_particles: str = "auto",
        **kwargs: object,
    ) -> None:
        super().__init__(**{**kwargs, "dtype": get_density_dtype()})
        self.likelihood = likelihoods.get(likelihood)
        self.prior = priors.get(prior)
        self.kernel = kernels.get(kernel)
        self.allow_missing = bool(allow_missing)
        self.options = LossOptions(
            objective=objective,
            backward_particles=backward_particles,
            path_gradient=bool(path_gradient),
            free_bits=free_bits,
            dataset_size=dataset_size,
            window_rows=window_rows,
            seed=seed,
            prior_particles=prior_particles,
            move_steps=move_steps,
            forward_particles=forward_particles,
        )
        # `kl_weight` and `kl_warmup_steps` are a variable, so a change reaches a compiled step.
        self._kl_settings = add_state_weight(self, "kl_settings", (2,), 1.0)
        kl_weight = deserialize_if_config(kl_weight)
        self._kl_schedule = kl_weight if callable(kl_weight) else None
        if self._kl_schedule is None:
            self.kl_weight = kl_weight
        self.kl_warmup_steps = kl_warmup_steps
        self.seed_generator = keras.random.SeedGenerator(seed)
        self.validator = BatchValidator(self.likelihood, self.allow_missing)
        # True if the model's step skips invalid batches, so the callback needs no snapshot.
        self.step_is_guarded = False
        # Set before `build`. Point particles are all decoded, and need no single-particle state.
        self.has_point_particles = isinstance(self.kernel, kernels.Point)
        self.move_size: keras.Variable | None = None
        self._lattice: Lattice | None = None
        self.lattice_cache: LatticeCache | None = None
        self.particle_schedule: ParticleSchedule | None = None
        self._decoder: ParticleDecoder | None = None

    @property
    def objective(self) -> str:
        return self.options.objective

    @property
    def seed(self) -> int | None:
        return self.options.seed

    @property
    def kl_weight(self) -> float | Schedule:
        return self._kl_schedule or float(self._kl_settings.numpy()[0])

    @kl_weight.setter
    def kl_weight(self, value: float) -> None:
        if self._kl_schedule is not None or not isinstance(value, numbers.Real):
            raise ValueError(
                "`kl_weight` must be a number, or a Keras schedule passed to the constructor. "
                f"A schedule cannot be replaced. Received: kl_weight={value!r}."
            )
        self._kl_settings.assign([check_number("kl_weight", value), self.kl_warmup_steps])

    @property
    def kl_warmup_steps(self) -> int:
        return int(self._kl_settings.numpy()[1])

    @kl_warmup_steps.setter
    def kl_warmup_steps(self, value: int) -> None:
        step_count = check_count("kl_warmup_steps", value, 0)
        self._kl_settings.assign([float(self._kl_settings.numpy()[0]), step_count])

    @property
    def x_shape(self) -> Nest:
        """The shape of the data that the layer was built for, `(batch, ...)`, or a nest of them."""
        return tree.lists_to_tuples(json.loads(self._build_shapes)[0])

    def share_alpha(self, source: PMDLoss) -> None:
        """Use the variables `alpha` and `step` of the built `source`. Call it before `build`."""
        self.alpha: keras.Variable = source.alpha
        self.step: keras.Variable = source.step

    def build(self, x_shape: Nest, z_shape: Shape) -> None:
        """Create α for data of shape `(batch, ...)` and draws of shape `(batch, m, d)`."""
        if len(z_shape) not in (2, 3):
            raise ValueError(
                f"`z` must have shape (batch, particles, latent). Received: shape {tuple(z_shape)}."
            )
        self.num_particles = check_num_particles(z_shape[1] if len(z_shape) == 3 else 1)
        self.latent_dim = check_count("latent_dim", z_shape[-1])
        x = make_zero_batch(x_shape)
        self.row_size = sum(array.size for array in tree.flatten(x))
        self.check_batch_size(self.options.window_rows)
        self.prior.set_dim(self.latent_dim)
        residual_count = self.likelihood.build_for_data(x)
        if isinstance(self.prior, priors.Normal):
            residual_count += self.latent_dim
        self._build_alpha()
        buffer_rows = self.options.window_rows
        if self.options.allows_single_particle(self.num_particles) and not self.has_point_particles:
            buffer_rows = min(buffer_rows, max(1, SCORED_PARTICLES // self.num_particles))
            self._build_single_particle_state()
        self.batch_buffer = BatchBuffer(buffer_rows, self.num_particles, residual_count)
        if self.options.prior_particles:
            self._lattice = Lattice("prior_particles", self.options.prior_particles, self.prior)
        if self.options.move_steps:
            self.move_size = add_state_weight(self, "move_size", (), INITIAL_MOVE_STEP_SIZE)
        self._build_shapes = json.dumps([x_shape, z_shape])

    def _build_alpha(self) -> None:
        """Create `alpha` and `step`, unless they are shared with another layer."""
        if not hasattr(self, "alpha"):
            self.alpha = add_state_weight(
                self, "alpha", (self.num_particles,), 1 / self.num_particles
            )
            self.step = add_state_weight(self, "step", (), 0, "int")
        elif self.alpha.shape != (self.num_particles,):
            raise ValueError(
                f"`encoder` must return the {self.alpha.shape[0]} kernels that `pmd_loss` was "
                f"trained with. Received: {self.num_particles} kernels."
            )

    def _build_single_particle_state(self) -> None:
        if self.objective == "pmd":
            self.particle_schedule = ParticleSchedule()
        size = choose_lattice_size(self.latent_dim, self.row_size, self.allow_missing)
        is_supported = supports_lattice(
            self.likelihood, self.prior, self.row_size, self.allow_missing
        )
        # Free bits act on the kernels' KL term, which a lattice point does not have.
        if size and is_supported and not self.options.free_bits:
            self.lattice_cache = LatticeCache(self.prior, size, self.row_size, self.allow_missing)

    def check_batch_size(self, batch_size: int) -> None:
        """Raise if a step on `batch_size` rows cannot fit in memory."""
        particle_size = max(self.num_particles * self.latent_dim, self.row_size)
        value_count = batch_size * self.num_particles * particle_size
        limit = get_memory_bytes() // BYTES_PER_STEP_VALUE
        if value_count > limit:
            raise ValueError(
                "batch_size · num_particles · max(num_particles · latent_dim, values in a row) is "
                f"limited to {limit:,}, to fit in the available memory. Received: {value_count:,}, "
                f"with batch_size={batch_size} and num_particles={self.num_particles}. Lower "
                "either argument."
            )

    def __call__(self, x: Nest, output: Nest, z: Tensor, *args: Tensor, **kwargs: Nest) -> Nest:
        if not (self.built or args or kwargs.get("log_var") is not None):
            self.has_point_particles = True
        if callable(output):
            self._prepare_decoder(output, z, kwargs.get("condition"))
            kwargs["decoder"] = output
            output = None
        loss = super().__call__(x, output, z, *args, **kwargs)
        # NumPy arguments mean an eager call, which can raise without waiting for the callback.
        if _is_numpy(x):
            self.validator.raise_first_violation(self.validator.find_violations(x))
        if _is_numpy(output):
            violations = self.validator.find_output_violations(self.likelihood, output)
            self.validator.raise_first_violation(violations)
        return loss

    def _prepare_decoder(self, decoder: keras.Layer, z: Tensor, condition: Nest) -> None:
        if isinstance(z, keras.KerasTensor):
            raise ValueError(
                "In a Functional model, `output` must be the decoder's output, because Keras does "
                f"not train a layer that is passed as an argument. Received: {decoder!r}. Pass "
                "`decoder(keras.ops.reshape(z, (-1, latent_dim)))`."
            )
        # This call builds the decoder and clears its previous losses, which Keras does only
        # outside any other layer's call.
        if isinstance(decoder, keras.Layer) and (not decoder.built or decoder.losses):
            inputs = pack_decoder_inputs(decoder, ops.reshape(z, (-1, z.shape[-1])), condition)
            with keras.StatelessScope([(v, v.value) for v in decoder.variables]):
                decoder(map_arrays(lambda array: array[:1], inputs), training=False)
        if self._decoder is None or self._decoder.decoder is not decoder:
            self._decoder = ParticleDecoder(decoder, self.likelihood)

    def call(
        self,
        x: Nest,
        output: Nest,
        z: Tensor,
        mean: Tensor = None,
        log_var: Tensor = None,
        sample_weight: Tensor = None,
        decoder: Callable[..., Nest] | None = None,
        training: bool | None = False,
        condition: Nest = None,
        cell_weights: Nest = None,
        return_terms: bool = False,
    ) -> Tensor | LossTerms:
        """Compute the loss of each row.

        Args:
            x: The rows, `(b, ...)`.
            output: The decoder, or its output for every particle.
            z: The draws, `(b, m, d)`.
            mean: The kernels' means, `(b, m, d)`.
            log_var: The kernels' log variances, `(b, m, d)`.
            sample_weight: The rows' weights in the update of α, `(b,)`. The result is unweighted.
            decoder: Set by the layer itself when `output` is the decoder.
            training: Whether the batch contributes to the update of α.
            condition: The decoder's inputs after z, with b rows.
            cell_weights: Factors of the log-likelihood's terms, which broadcast to x.
            return_terms: Whether to return the loss with its parts.

        Returns:
            `(b,)`, or with `return_terms` a `LossTerms`.
        """
        training = bool(training)
        batch, violation_counts = self._validate_batch(x, condition, sample_weight, cell_weights)
        draws = self._validate_draws(z, mean, log_var)

        objective = self._get_objective(training)
        particle_decoder = None if decoder is None else self._decoder
        if training:
            check_refinement_support(self.options, particle_decoder, batch, draws)
            record_training(decoder, self.likelihood, self.prior)
            for part in self.likelihood.split_parts(batch.x, None):
                part.family.update_statistics(part.x)
        estimator = self._select_estimator(particle_decoder, output, batch, draws, training)
        estimate = estimator.estimate_loss(objective, batch, draws)
        loss = estimate.loss
        if training and self.options.free_bits and not draws.is_point:
            loss = loss + objective.kl_weight * draws.compute_free_bits_penalty(
                self.options.free_bits, estimate.responsibilities
            )

        is_valid = self._record_step(objective, estimate, violation_counts, training)
        loss = ops.where(is_valid, loss, np.nan)
        return _to_loss_terms(loss, estimate) if return_terms else loss

    def _validate_batch(
        self, x: Nest, condition: Nest, sample_weight: Tensor, cell_weights: Nest
    ) -> tuple[LossBatch, Tensor]:
        """Return the batch, with x zeroed if it is invalid, and the count of each violation."""
        x, sample_weight, cell_weights = to_density_dtype((x, sample_weight, cell_weights))
        violations = self.validator.find_violations(
            x, True, [sample_weight, cell_weights], condition
        )
        violation_counts = self.validator.count_violations(violations)
        x = zero_invalid_batch(has_no_violations(violation_counts), x)
        row_weights = None if sample_weight is None else ops.ravel(sample_weight)
        return LossBatch(x, condition, row_weights, cell_weights), violation_counts

    def _validate_draws(self, z: Tensor, mean: Tensor, log_var: Tensor) -> ParticleDraws:
        arrays = map_arrays(lambda a: a if len(a.shape) == 3 else a[:, None], [z, mean, log_var])
        shapes = [None if array is None else tuple(array.shape)[1:] for array in arrays]
        expected = (self.num_particles, self.latent_dim)
        if shapes not in ([expected, expected, expected], [expected, None, None]):
            raise ValueError(
                f"`z`, `mean` and `log_var` must all have shape (batch, *{expected}); point "
                f"particles omit the last two. Received: shapes {shapes} after the batch axis."
            )
        if isinstance(z.shape[0], int):
            self.check_batch_size(z.shape[0])
        return ParticleDraws.from_alpha(self.alpha, self.kernel, self.prior, *arrays)

    def _get_objective(self, training: bool) -> Objective:
        kl_weight, warmup_steps = ops.unstack(ops.convert_to_tensor(self._kl_settings), 2)
        step = ops.convert_to_tensor(self.step)
        if self._kl_schedule is not None:
            kl_weight = ops.cast(self._kl_schedule(step), self.dtype)
        if training:
            kl_weight = kl_weight * ops.minimum(ops.cast(step + 1, self.dtype) / warmup_steps, 1)
        return Objective(self.objective, kl_weight, self.options.path_gradient, self.allow_missing)

    def _select_estimator(
        self,
        decoder: ParticleDecoder | None,
        output: Nest,
        batch: LossBatch,
        draws: ParticleDraws,
        training: bool,
    ) -> GradientEstimator:
        if decoder is None:
            return DecodedOutputEstimator(self.likelihood, output)
        if not training:
            return AllParticlesEstimator(decoder, training=False)
        state = EstimatorState(
            seed=self.seed_generator,
            step=self.step,
            scored_row_count=self.batch_buffer.row_count,
            lattice_cache=self.lattice_cache,
            particle_schedule=self.particle_schedule,
            lattice=self._lattice,
            move_step_size=self.move_size,
        )
        return select_training_estimator(self.options, state, decoder, batch, draws)

    def _record_step(
        self,
        objective: Objective,
        estimate: GradientEstimate,
        violation_counts: Tensor,
        training: bool,
    ) -> Tensor:
        """Store the violations and the rows for the callback; return whether the step is valid."""
        scored = estimate.scored
        violations = self.validator.find_output_violations(scored.likelihood, estimate.output)
        violation_counts = violation_counts + self.validator.count_violations(violations)
        self.validator.record_violations(violation_counts)
        is_finite = ops.all(ops.isfinite(estimate.loss))
        self.validator.record_divergence(is_finite)
        is_valid = ops.logical_and(has_no_violations(violation_counts), is_finite)
        if training:
            self.batch_buffer.write_rows(objective, scored, self.options.dataset_size, is_valid)
            self.step.assign_add(1)
        return is_valid

    def compute_output_spec(self, x: Nest, *args: Nest, **kwargs: Nest) -> keras.KerasTensor:
        return keras.KerasTensor(tree.flatten(x)[0].shape[:1], self.dtype)

    def save_own_variables(self, store: MutableMapping[str, Tensor]) -> None:
        if not self.built:
            return
        store["alpha"] = self.alpha
        store["step"] = self.step
        if self._kl_schedule is None:
            store["kl_settings"] = self._kl_settings
        store["shapes"] = np.frombuffer(self._build_shapes.encode(), "uint8")
        if self.move_size is not None:
            store["move_size"] = self.move_size

    def load_own_variables(self, store: MutableMapping[str, Tensor]) -> None:
        keys = store.keys()
        if "alpha" not in keys:
            return
        # Keras does not build a layer that a model calls only in `train_step`.
        if not self.built:
            self.build(*json.loads(np.asarray(store["shapes"]).tobytes()))
        self.alpha.assign(store["alpha"])
        self.step.assign(store["step"])
        if "kl_settings" in keys:
            self._kl_settings.assign(store["kl_settings"])
        if self.move_size is not None and "move_size" in keys:
            self.move_size.assign(store["move_size"])

    def get_options(self) -> Config:
        """Return the constructor arguments of an equivalent layer."""
        return {
            "likelihood": self.likelihood,
            "prior": self.prior,
            "kernel": self.kernel,
            "allow_missing": self.allow_missing,
            "kl_weight": self.kl_weight,
            "kl_warmup_steps": self.kl_warmup_steps,
            **dataclasses.asdict(self.options),
        }

    def get_config(self) -> Config:
        options = {name: serialize(value) for name, value in self.get_options().items()}
        return {**super().get_config(), **options}

    @classmethod
    def from_config(cls, config: Config) -> Self:
        return cls(**migrate_loss_config(config))


def _is_numpy(nest: Nest) -> bool:
    return all(isinstance(array, np.ndarray) for array in tree.flatten(nest))


def _to_loss_terms(loss: Tensor, estimate: GradientEstimate) -> LossTerms:
    likelihood = estimate.scored.likelihood

    def reconstruct_rows() -> Nest:
        means = likelihood.mean(estimate.output)
        return likelihood.format_mean(average_particles(estimate.output_weights, means))

    return LossTerms(loss, *estimate.split_loss(), reconstruct_rows)
