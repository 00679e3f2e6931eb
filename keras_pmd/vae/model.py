"""The `PMDVAE` model: construction, the Keras training interface, and queries."""

import functools
import os
import warnings
from collections.abc import Sequence
from typing import Literal, Self

import keras
import numpy as np
from keras import ops

from keras_pmd._arrays import (
    Config,
    Data,
    Nest,
    Seed,
    Tensor,
    Verbose,
    get_shapes,
    make_integer_seed,
    make_rng,
    make_zero_batch,
    to_dense,
)
from keras_pmd._backends import BACKEND_NAME, backend, count_replicas
from keras_pmd._checks import check_count
from keras_pmd._data.batching import peek_first_batch
from keras_pmd._data.columns import ColumnRecord
from keras_pmd._data.conversion import as_arrays, is_stream
from keras_pmd._interrupts import defer_interrupts
from keras_pmd._networks.introspection import benefits_from_xla
from keras_pmd._saving import serialization
from keras_pmd._saving.files import FilePath, check_weights_file, replace_on_success
from keras_pmd.callbacks import PMDCallback
from keras_pmd.distributions import kernels, likelihoods, priors
from keras_pmd.distributions.mixture import Mixture
from keras_pmd.inference import evidence
from keras_pmd.inference.joint import make_single_block
from keras_pmd.layers import MixtureSampler
from keras_pmd.losses import PMDLoss
from keras_pmd.vae import building, masking, pretrained, queries, step
from keras_pmd.vae.callbacks import (
    Callbacks,
    RestoreOnError,
    order_fit_callbacks,
    resolve_monitor_modes,
)
from keras_pmd.vae.concurrency import WeightAccess, reads_weights
from keras_pmd.vae.conversion.copying import copy_networks, find_shared_layer_names, tie_layers
from keras_pmd.vae.conversion.introspection import EncoderKLLosses, find_kl_losses
from keras_pmd.vae.conversion.mixture_encoder import convert_networks
from keras_pmd.vae.data import batches, preparation
from keras_pmd.vae.data.layout import InputLayout
from keras_pmd.vae.data.preparation import TrainingData
from keras_pmd.vae.data.spec import DataSpec
from keras_pmd.vae.dense import defaults, initialization
from keras_pmd.vae.dense.networks import Activation, DenseNetworkBuilder, Regularizer
from keras_pmd.vae.export import make_embedding_model
from keras_pmd.vae.exposure import add_exposure_input
from keras_pmd.vae.imputation import impute_missing_values
from keras_pmd.vae.joint import VAEJoint
from keras_pmd.vae.mean_fill import MeanFill
from keras_pmd.vae.scale_check import check_data_scale

MAX_SEARCH_POINTS = 2**16  # Every lattice point is decoded in each query.
_LAYER_ARGUMENTS = ("name", "dtype", "trainable")

type MetricResults = float | list[float] | dict[str, float]


@serialization.register
class PMDVAE(keras.Model):
    """A variational autoencoder whose posterior is a mixture, q(z|x) = Σ α_i q_i(z|x).

    In shapes, n counts rows, m the mixture's kernels and d the latent dimensions.

    Args:
        encoder: Returns `[mean, log_var]`, optionally with z at any index, or particles alone,
            each `(batch, m, d)`. A plain VAE's `(batch, d)` is treated as m = 1.
        decoder: Maps `(n, d)` to the likelihood's mean, shaped like x.
        likelihood: `"bernoulli"`, `"gaussian"`, another name or a `Likelihood`; see `PMDLoss`.
        prior: A `Prior` or a TFP distribution; a standard normal by default.
        kernel: `"gaussian"`, `"point"`, `"laplace"`, `"student_t"` or a `Kernel`. The default is
            the kernel of the encoder's `MixtureSampler`, or else Gaussian.
        objective: `"pmd"`, `"elbo"` or `"thesis"`.
        allow_missing: Whether NaN marks a missing value.
        conditional: Whether the input is `[x, condition, ...]` and the decoder's input is
            `[z, condition, ...]`, or both are dicts. The default is true if the decoder has
            several inputs. The encoder may omit the condition.
        antithetic: As in `MixtureSampler`.
        exposure: Whether the input is `[x, exposure]`. The exposure, `(n,)`, such as a library
            size or a time at risk, multiplies the rates of each row's counts. The decoder returns
            the rates at an exposure of 1, and queries take the exposure as `condition`.
        search_points: At d ≤ 2, `encode`, `posterior` and `predict` score this many lattice points
            and move half of each row's kernels to the best ones. This finds the modes that the
            encoder misses, which a decoder trained on a lattice relies on.
        **kwargs: Other arguments of `PMDLoss`, such as `kl_weight` and `free_bits`.

    Example:
        >>> vae = pmd.PMDVAE(encoder, decoder, likelihood="bernoulli")
        >>> vae.compile("adam")
        >>> history = vae.fit(x, epochs=2, verbose=0)
        >>> vae.log_prob(x, verbose=0).shape, vae.encode(x).shape
        ((100,), (100, 2))
    """

    def __init__(
        self,
        encoder: keras.Layer,
        decoder: keras.Layer,
        likelihood: likelihoods.Spec = "bernoulli",
        prior: priors.Spec = None,
        kernel: kernels.Spec | None = None,
        objective: str = "pmd",
        allow_missing: bool = False,
        conditional: bool | None = None,
        antithetic: bool | None = None,
        exposure: bool = False,
        search_points: int = 0,
        **kwargs: Nest,
    ) -> None:
        layer_options = {key: kwargs.pop(key) for key in _LAYER_ARGUMENTS if key in kwargs}
        super().__init__(autocast=False, **layer_options)
        self._denoises = kwargs.pop("denoises", False)
        self._fills_missing = kwargs.pop("fills_missing", True)
        shared_layer_names = kwargs.pop("shared_layers", ())
        source_loss = kwargs.pop("source_loss", None)
        # An instance states what the networks were trained with. A name or a default may not.
        self._named_distributions = [
            name
            for name, spec in (("likelihood", likelihood), ("prior", prior))
            if spec is None or isinstance(spec, str)
        ]
        likelihood = likelihoods.get(likelihood)
        decoder = building.as_network("decoder", decoder)
        self.encoder = building.as_network("encoder", encoder)
        decoder = tie_layers(self.encoder, decoder, shared_layer_names)
        self.decoder = add_exposure_input(decoder, likelihood) if exposure else decoder
        kernel, self.uses_encoder_draws = building.resolve_kernel(self.encoder, kernel)
        self.pmd_loss = PMDLoss(
            likelihood, prior, kernel, objective, allow_missing, name="pmd_loss", **kwargs
        )
        if source_loss is not None:
            self.pmd_loss.share_alpha(source_loss)
        if not self.trainable:  # The setter would also unfreeze a shared likelihood or prior.
            self.pmd_loss.trainable = False
        self.pmd_loss.step_is_guarded = True
        seed = self.pmd_loss.seed
        self.sampler = MixtureSampler(kernel, antithetic, None if seed is None else seed + 1)
        self._input_layout = InputLayout(self.encoder, self.decoder, self.likelihood, conditional)
        self.conditional = self._input_layout.is_conditional
        self.allow_missing = bool(allow_missing)
        self.search_points = check_count("search_points", search_points, 0, MAX_SEARCH_POINTS)
        self.columns = ColumnRecord()
        self.weight_access = WeightAccess()
        self._trackers = [keras.metrics.Mean(name=name) for name in step.METRIC_MODES]
        self._joint: VAEJoint | None = None
        self._allows_xla = True
        self._encoder_kl_losses = EncoderKLLosses()
        if not building.has_unresolved_columns(self.likelihood):
            input_shape = self._input_layout.get_declared_shape()
            if input_shape:
                self.build(input_shape)

    @classmethod
    def dense(
        cls,
        shape: Nest,
        latent_dim: int,
        hidden: Sequence[int] = (256, 128),
        activation: Activation = "relu",
        likelihood: likelihoods.Spec = "bernoulli",
        num_particles: int | None = None,
        skip: bool = False,
        kernel_regularizer: Regularizer = None,
        exposure: bool = False,
        **kwargs: Nest,
    ) -> Self:
        """Build a model with fully connected networks and tuned initial weights and options.

        Binary data get `search_points` at d ≤ 2, and every other model gets a learned prior. Other
        data also get `forward_particles="all"`. The first `fit` sets the input and output scaling
        from its data, so columns need no standardization.

        Args:
            shape: The shape of one row of x; for a list or dict of likelihoods, one for each.
            latent_dim: The number of latent dimensions, d.
            hidden: The widths of the encoder's hidden layers. The decoder reverses them.
            activation: The activation of the hidden layers.
            likelihood: As in `PMDVAE`. It determines the decoder's outputs.
            num_particles: m; by default 4 for binary data or at d ≤ 2, and otherwise 10.
            skip: Whether each network's last layer also receives that network's input.
            kernel_regularizer: The regularizer of every `Dense` layer.
            exposure: As in `PMDVAE`. The encoder also receives the exposure.
            **kwargs: Other arguments of `PMDVAE`, which override the defaults above. A `seed`
                also determines the initial weights.

        Returns:
            A new, uncompiled model.
        """
        likelihood = likelihoods.get(likelihood)
        initialization.enable_automatic_units(likelihood)
        latent_dim = check_count("latent_dim", latent_dim)
        if num_particles is None:
            num_particles = defaults.get_default_num_particles(latent_dim, likelihood)
        rng = make_rng(kwargs.get("seed"))
        options = defaults.make_default_options(latent_dim, likelihood, rng) | kwargs
        builder = DenseNetworkBuilder(
            shape=shape,
            latent_dim=latent_dim,
            hidden=hidden,
            activation=activation,
            likelihood=likelihood,
            skip=skip,
            kernel_regularizer=kernel_regularizer,
            exposure=exposure,
            rng=rng,
        )
        encoder = builder.build_encoder(num_particles)
        return cls(encoder, builder.build_decoder(), likelihood, **options)

    @classmethod
    def from_vae(
        cls,
        encoder: keras.Layer,
        decoder: keras.Layer,
        num_particles: int = 10,
        scale_head: str | None = None,
        **kwargs: Nest,
    ) -> Self:
        """Convert a plain VAE, trained or not. Its networks are copied and remain unchanged.

        Every kernel is initialized to the VAE's posterior, so the initial loss is an
        importance-weighted bound, which is at least as tight as the VAE's ELBO.

        Args:
            encoder: Returns a mean and a scale head, each `(batch, d)` or together
                `(batch, 2 · d)`, and optionally z.
            decoder: Maps `(n, d)` to the likelihood's mean.
            num_particles: The number of kernels, m.
            scale_head: What the scale head holds: `"log_variance"`, `"log_std"`, `"variance"`,
                `"std"`, `"inverse_softplus_variance"` or `"inverse_softplus_std"`. By default it
                is measured from the encoder's z, and is a log variance if there is no z.
            **kwargs: Other arguments of `PMDVAE`.

        Returns:
            A new, uncompiled model.
        """
        encoder = building.as_network("encoder", encoder)
        decoder = building.as_network("decoder", decoder)
        return cls(*convert_networks(encoder, decoder, num_particles, scale_head), **kwargs)

    @classmethod
    def from_loss(
        cls, encoder: keras.Layer, decoder: keras.Layer, pmd_loss: PMDLoss, **kwargs: Nest
    ) -> Self:
        """Wrap networks that your own model trained with `pmd_loss`, to query or save them.

        The result shares the networks, the likelihood, the prior, the kernel and α with that
        model, and has the other options of `pmd_loss`.

        Args:
            encoder: As in `PMDVAE`. It receives 0 for a missing value, unless it accepts NaN.
            decoder: As in `PMDVAE`.
            pmd_loss: The loss layer, after training or after loading its weights.
            **kwargs: Other arguments of `PMDVAE`, which override the options of `pmd_loss`.

        Returns:
            An uncompiled model.
        """
        if not (isinstance(pmd_loss, PMDLoss) and pmd_loss.built):
            raise ValueError(
                "`pmd_loss` must be the built `PMDLoss` that trained the networks. Received: "
                f"pmd_loss={pmd_loss!r}. Train the model or load its weights first."
            )
        options = pmd_loss.get_options() | kwargs
        vae = cls(encoder, decoder, source_loss=pmd_loss, fills_missing=None, **options)
        if not (vae.built or vae.conditional):
            vae.build(pmd_loss.x_shape)
        return vae

    alpha = property(lambda self: self.pmd_loss.alpha, doc="The kernels' weights, `(m,)`.")
    likelihood = property(lambda self: self.pmd_loss.likelihood, doc="The likelihood p(x|z).")
    prior = property(lambda self: self.pmd_loss.prior, doc="The prior p(z).")
    kernel = property(lambda self: self.joint.kernel, doc="The kernels' noise distribution.")
    num_particles = property(lambda self: self.pmd_loss.num_particles, doc="The kernel count, m.")
    latent_dim = property(lambda self: self.pmd_loss.latent_dim, doc="The latent dimension, d.")
    kl_weight = property(
        lambda self: self.pmd_loss.kl_weight,
        lambda self, value: setattr(self.pmd_loss, "kl_weight", value),
        doc="The KL weight β. A callback may set it.",
    )
    kl_warmup_steps = property(
        lambda self: self.pmd_loss.kl_warmup_steps,
        lambda self, value: setattr(self.pmd_loss, "kl_warmup_steps", value),
        doc="The number of batches over which the KL weight rises to β. A callback may set it.",
    )

    @property
    def denoises(self) -> bool:
        """Whether the most recent training data had a target `y` that differs from x."""
        return self._denoises

    @denoises.setter
    def denoises(self, value: bool) -> None:
        if value != self._denoises:
            self._denoises = value
            self._build_joint(self.joint.spec, self.joint.output_order)

    @property
    def losses(self) -> list[Tensor]:
        """The layers' extra losses, except an encoder's KL loss, which the objective includes."""
        return self._encoder_kl_losses.filter_losses(super().losses)

    @property
    def joint(self) -> VAEJoint:
        """The joint density p(x, z), in the form that the estimators take."""
        if self._joint is None:
            raise ValueError(
                f"The model must be built. Received: {self.name!r}, whose input shape is unknown. "
                "Call `fit` or `build` first."
            )
        return self._joint

    def build(self, input_shape: Nest) -> None:
        """Create the weights for an `input_shape` of `(batch, ...)`, or a nest of such shapes."""
        if self.built:
            return
        loss = self.pmd_loss
        spec = DataSpec(
            make_zero_batch(input_shape),
            self._input_layout,
            self.encoder,
            self.decoder,
            loss.validator,
            self.columns,
            self.allow_missing,
        )
        output_order, z_shape = building.trace_networks(
            self.encoder, self.decoder, self.likelihood, spec
        )
        # Masked steps reach the loss as NaN.
        loss.allow_missing = self.allow_missing or bool(spec.masking_layers)
        loss.validator.allow_missing = loss.allow_missing
        loss.has_point_particles |= len(output_order) == 1
        loss.build(get_shapes(spec.x_example), z_shape)
        encoder_example = spec.layout.select_encoder_inputs(spec.example)
        self.mean_fill = None
        if self.allow_missing:
            if self._fills_missing is None:
                self._fills_missing = not pretrained.accepts_nan(self.encoder, encoder_example)
            self.mean_fill = MeanFill(spec.x_example) if self._fills_missing else None
        self._build_joint(spec, output_order)
        self._encoder_kl_losses = find_kl_losses(self.encoder, output_order, encoder_example)
        if self._encoder_kl_losses.entries:
            layer, _ = self._encoder_kl_losses.entries[-1]
            warnings.warn(
                f"The encoder's layer {layer.name!r} adds a KL term, which is ignored because the "
                "objective includes one. If that term had a weight, pass it as `kl_weight`.",
                stacklevel=2,
            )

    def _build_joint(self, spec: DataSpec, output_order: list[int]) -> None:
        """Derive `joint` from the current options, which discards the compiled queries."""
        self._joint = VAEJoint(
            self.encoder,
            self.decoder,
            self.pmd_loss,
            spec,
            self.mean_fill,
            output_order=output_order,
            denoises=self._denoises,
            search_points=self.search_points,
            allows_xla=self._allows_xla,
        )

    def build_for_data(self, x: Data) -> None:
        """Build the model, if necessary, for in-memory data like `x`, `(n, ...)`."""
        if not self.built:
            self.likelihood.resolve_column_names(self._input_layout.split_inputs(x)[0])
            self.build(
                self._input_layout.get_declared_shape() or get_shapes(as_arrays("x", x, lazy=True))
            )

    def _build_for_arrays_or_stream(self, x: Data) -> Data:
        """Build the model if necessary, and return `x` with no batch consumed."""
        if is_stream(x) and not self.built:
            first_batch, x = peek_first_batch(x)
            self.build_for_data(first_batch.x)
        self.build_for_data(x)
        return x

    def __call__(self, inputs: Nest, *args: Nest, **kwargs: Nest) -> Nest:
        if not self.built:
            self.build(get_shapes(inputs))
        return super().__call__(inputs, *args, **kwargs)

    def call(self, inputs: Nest, training: bool | None = False) -> Nest:
        """Return the decoder's means, averaged under each row's mixture weights."""
        inputs = batches.to_input_tensors(self.joint.spec, inputs)
        return self.joint.reconstruct_rows(inputs, training=bool(training))

    def compile(
        self,
        optimizer: keras.optimizers.Optimizer | str = "rmsprop",
        loss: Nest = None,
        loss_weights: Nest = None,
        metrics: Nest = None,
        weighted_metrics: Nest = None,
        run_eagerly: bool = False,
        steps_per_execution: int = 1,
        jit_compile: bool | Literal["auto"] = "auto",
        auto_scale_loss: bool = True,
    ) -> None:
        """Configure training, like `keras.Model.compile`. Only an optimizer is required.

        Args:
            optimizer: A Keras optimizer, or its name.
            loss: An extra loss between x and its reconstruction.
            loss_weights: The weights of the extra loss.
            metrics: Metrics between x and its reconstruction.
            weighted_metrics: Such metrics, weighted by `sample_weight`.
            run_eagerly: Whether to run each step uncompiled, for debugging.
            steps_per_execution: The batches in one compiled call; α is updated once per call.
            jit_compile: `"auto"` also enables XLA for dense networks on TensorFlow. `False`
                disables XLA in the queries too.
            auto_scale_loss: Whether to scale the loss under `"mixed_float16"`.
        """
        if bool(jit_compile) != self._allows_xla:
            self._allows_xla = bool(jit_compile)
            if self._joint is not None:
                self._build_joint(self._joint.spec, self._joint.output_order)
        if jit_compile == "auto" and BACKEND_NAME == "tensorflow" and not run_eagerly:
            use_xla = count_replicas(self) == 1 and benefits_from_xla(self)
            jit_compile = True if use_xla else "auto"
        self._needs_reconstruction = any(a is not None for a in (loss, metrics, weighted_metrics))
        if metrics is not None and self.pmd_loss.allow_missing:
            # Only a weighted metric can exclude missing values.
            if weighted_metrics is not None:
                metrics = [*metrics, *weighted_metrics]
            weighted_metrics = metrics
            metrics = None
        super().compile(
            optimizer=optimizer,
            loss=loss,
            loss_weights=loss_weights,
            metrics=metrics,
            weighted_metrics=weighted_metrics,
            run_eagerly=run_eagerly,
            steps_per_execution=steps_per_execution,
            jit_compile=jit_compile,
            auto_scale_loss=auto_scale_loss,
        )

    def get_compile_config(self) -> Config:
        # Keras saves the resolved value of "auto", which may not suit the backend that loads it.
        config = super().get_compile_config()
        return config and config | {"refuses_jit": not self._allows_xla}

    def compile_from_config(self, config: Config) -> None:
        options = serialization.deserialize(config)
        options["jit_compile"] = False if options.pop("refuses_jit", False) else "auto"
        self.compile(**options)
        if self.optimizer is not None and self.built:
            self.optimizer.build(self.trainable_variables)

    # The steps receive `(state, data)` on JAX, and `(data,)` on the other backends.
    def train_step(self, *arguments: Nest) -> Nest:
        return backend.run_step(self, self._run_train_step, *arguments)

    def test_step(self, *arguments: Nest) -> Nest:
        return backend.run_step(self, self._run_test_step, *arguments)

    def _run_train_step(self, data: Nest) -> dict[str, Tensor]:
        """Apply one update. An invalid batch or a non-finite gradient skips it and reports NaN."""
        x, y, sample_weight = keras.utils.unpack_x_y_sample_weight(data)
        statistics = step.copy_running_statistics(self.joint.stateful_layers)
        compute_loss = functools.partial(
            self.compute_loss, x, y, None, sample_weight, training=True
        )
        if self.trainable_variables:
            loss, gradients = backend.compute_gradients(self, compute_loss)
            loss = step.flag_nonfinite_gradients(loss, gradients, self.optimizer)
            backend.apply_gradients(self, gradients, ops.isfinite(loss))
        else:
            loss = compute_loss()
        step.revert_running_statistics(statistics, loss)
        return self._report_loss(x, loss)

    def _run_test_step(self, data: Nest) -> dict[str, Tensor]:
        x, y, sample_weight = keras.utils.unpack_x_y_sample_weight(data)
        return self._report_loss(x, self.compute_loss(x, y, None, sample_weight, training=False))

    def _report_loss(self, x: Nest, loss: Tensor) -> dict[str, Tensor]:
        """Record the `loss` of the batch `x`, and return the results of all metrics."""
        self.pmd_loss.validator.record_divergence(ops.isfinite(loss))
        tracker = next(metric for metric in self.metrics if metric.name == "loss")
        tracker.update_state(loss * count_replicas(self), ops.shape(keras.tree.flatten(x)[0])[0])
        return self.get_metrics_result()

    def compute_loss(
        self,
        x: Nest = None,
        y: Nest = None,
        y_pred: Nest = None,
        sample_weight: Tensor = None,
        training: bool = True,
    ) -> Tensor:
        """Return the batch's mean objective plus any regularizers and compiled loss, a scalar.

        This method runs the networks and updates the metrics, so it needs no `y_pred`.
        """
        batch = batches.to_step_batch(self.joint.spec, x, y, sample_weight)
        terms = step.compute_loss_terms(
            self.joint,
            self.pmd_loss,
            self.sampler,
            batch,
            uses_encoder_draws=self.uses_encoder_draws,
            training=training,
        )
        row_weights = 1 if batch.row_weights is None else batch.row_weights
        loss = ops.mean(row_weights * terms.loss) / count_replicas(self)
        step.update_trackers(self._trackers, terms, row_weights, self.alpha)
        target = batch.target
        if self._needs_reconstruction:
            y_pred = terms.reconstruct()
            self.compute_metrics(batch.inputs, target, y_pred, batch.row_weights)
            if self.pmd_loss.allow_missing:
                target, y_pred = masking.mask_loss_inputs(target, y_pred)
        if self.loss is not None or self.losses:
            extra = super().compute_loss(batch.inputs, target, y_pred, batch.row_weights, training)
            loss = loss + ops.cast(extra, loss.dtype)
        return loss

    def compute_metrics(
        self, x: Nest, y: Nest, y_pred: Nest, sample_weight: Tensor = None
    ) -> dict[str, Tensor]:
        """Update the compiled metrics, against x if there is no `y`, and return all results."""
        batch = batches.to_step_batch(self.joint.spec, x, y, sample_weight)
        if not self.pmd_loss.allow_missing:
            return super().compute_metrics(x, batch.target, y_pred, batch.row_weights)
        y, y_pred, sample_weight = masking.mask_metric_inputs(
            self.likelihood, batch.target, y_pred, batch.row_weights
        )
        return super().compute_metrics(x, y, y_pred, sample_weight)

    @defer_interrupts()
    def fit(
        self,
        x: Data = None,
        y: Data = None,
        batch_size: int | None = None,
        epochs: int = 1,
        verbose: Verbose = "auto",
        callbacks: Callbacks = None,
        validation_split: float = 0.0,
        validation_data: Data = None,
        shuffle: bool | str = True,
        class_weight: None = None,
        sample_weight: Data = None,
        initial_epoch: int = 0,
        steps_per_epoch: int | None = None,
        validation_steps: int | None = None,
        validation_batch_size: int | None = None,
        validation_freq: int | list[int] = 1,
    ) -> keras.callbacks.History:
        """Train the model, like `keras.Model.fit`. Ctrl-C takes effect after the current step.

        Args:
            x: The rows, `(n, ...)`: arrays, DataFrames or sparse matrices, or a stream of batches.
            y: The target to reconstruct if it differs from x, as in denoising.
            batch_size: The rows in a step; 32 by default.
            epochs: The index of the epoch at which training stops.
            verbose: 0 is silent, 1 shows a progress bar, and 2 prints one line per epoch.
            callbacks: Keras callbacks. A `PMDCallback` is added if there is none.
            validation_split: The fraction of the rows, from the end, to hold out.
            validation_data: x, `(x, y)`, `(x, y, sample_weight)` or a stream.
            shuffle: Whether to reshuffle in-memory rows for each epoch.
            class_weight: Must be `None`, because a VAE has no classes. Use `sample_weight`.
            sample_weight: Shape `(n,)` weights each row's whole loss. With more of x's axes, or one
                array per array of x, it weights steps, pixels or outputs in the log-likelihood.
            initial_epoch: The epoch at which a resumed run starts.
            steps_per_epoch: The batches in an epoch; all by default.
            validation_steps: The batches in a validation run; all by default.
            validation_batch_size: The rows in a validation step; `batch_size` by default.
            validation_freq: The interval in epochs between validation runs, or a list of epochs.

        Returns:
            The `History` of `loss`, `reconstruction_loss`, `kl_loss` and `effective_particles`.
        """
        preparation.check_class_weight(class_weight)
        x = self._build_for_arrays_or_stream(x)
        spec = self.joint.spec
        data = self._initialize_from_data(preparation.prepare_data(spec, x, y, sample_weight))
        data, held_out = preparation.prepare_validation(
            spec, data, validation_data, validation_split
        )
        if held_out is not None:
            validation_size = validation_batch_size or batch_size
            validation_data = self._make_batches(held_out, validation_size, validation_steps)
        seed = None
        if shuffle:  # The step count varies the order even if the same seed precedes each `fit`.
            seed = make_integer_seed(self.pmd_loss.seed) + int(self.pmd_loss.step.numpy())
        train_batches = self._make_batches(data, batch_size, steps_per_epoch, seed)
        if BACKEND_NAME == "tensorflow" and self.compiled and not self.optimizer.built:
            with self.distribute_strategy.scope():  # An unbuilt optimizer causes a second trace.
                self.optimizer.build(self.trainable_variables)
        restorer = RestoreOnError(self)
        callbacks = order_fit_callbacks(callbacks, restorer)
        try:
            with self.weight_access.register_run(restorer), resolve_monitor_modes(callbacks):
                return super().fit(
                    train_batches,
                    epochs=epochs,
                    verbose=verbose,
                    callbacks=callbacks,
                    validation_split=validation_split,
                    validation_data=validation_data,
                    shuffle=False,
                    initial_epoch=initial_epoch,
                    steps_per_epoch=steps_per_epoch,
                    validation_steps=validation_steps,
                    validation_freq=validation_freq,
                )
        finally:
            self.pmd_loss.batch_buffer.clear_values()
            self.pmd_loss.validator.reset_counts()

    def _initialize_from_data(self, data: TrainingData) -> TrainingData:
        """Set the state that depends on training data. Returns `data` with no batch consumed."""
        spec = self.joint.spec
        if initialization.needs_data_initialization(self.decoder):
            chunks, data = batches.sample_chunks(spec, data, initialization.SAMPLE_ROWS)
            initialization.initialize_from_data(
                self.encoder, self.decoder, self.likelihood, spec, chunks
            )
        elif self.pmd_loss.step.numpy() == 0:
            check_data_scale(self.joint, data)
            families = pretrained.find_unfitted_families(self.joint, self.pmd_loss)
            if families:
                chunks, data = batches.sample_chunks(spec, data, pretrained.SAMPLE_ROWS)
                pretrained.estimate_noise_scales(self.joint, families, chunks)
        self.columns.merge_names(data.columns)
        self.denoises = preparation.has_distinct_target(spec, data)
        return data

    def _make_batches(
        self, data: TrainingData, batch_size: int | None, steps: int | None, seed: int | None = None
    ) -> Data:
        return batches.make_keras_batches(
            self.joint.spec,
            data,
            batch_size,
            steps,
            seed,
            check_batch_size=self.pmd_loss.check_batch_size,
            is_multiprocess=backend.is_multiprocess(self),
        )

    @defer_interrupts()
    def evaluate(
        self,
        x: Data = None,
        y: Data = None,
        batch_size: int | None = None,
        verbose: Verbose = "auto",
        sample_weight: Data = None,
        steps: int | None = None,
        callbacks: Callbacks = None,
        return_dict: bool = False,
        **kwargs: object,
    ) -> MetricResults:
        """Evaluate the training objective on `x`. To compare models, use `log_prob` instead.

        Args:
            x: As in `fit`, and so are `y`, `batch_size`, `verbose` and `sample_weight`.
            steps: The number of batches; all by default.
            callbacks: Keras callbacks.
            return_dict: Whether to return the results by name.
            **kwargs: Other arguments of `keras.Model.evaluate`.

        Returns:
            The loss and the metrics, as a list or a dict.
        """
        if is_stream(x) and self.built:
            # `fit` passes its validation stream in every epoch, so a peek would drop a batch.
            preparation.check_stream_arguments(y, sample_weight)
            test_batches = batches.convert_stream(self.joint.spec, x)
        else:
            x = self._build_for_arrays_or_stream(x)
            data = preparation.prepare_data(self.joint.spec, x, y, sample_weight)
            test_batches = self._make_batches(data, batch_size, steps)
        self._check_distributions(is_scoring=True)
        restorer = RestoreOnError(self)
        try:
            with self.weight_access.register_run(restorer):
                if not isinstance(callbacks, keras.callbacks.CallbackList):  # `fit` passes its own.
                    callbacks = [restorer, *keras.tree.flatten(callbacks or [])]
                kwargs |= {"steps": steps, "callbacks": callbacks, "return_dict": return_dict}
                results = super().evaluate(test_batches, verbose=verbose, **kwargs)
            self.pmd_loss.validator.raise_recorded_violations()
        finally:
            self.pmd_loss.validator.reset_counts()
        return results

    @defer_interrupts()
    def train_on_batch(
        self,
        x: Data,
        y: Data = None,
        sample_weight: Data = None,
        class_weight: None = None,
        return_dict: bool = False,
    ) -> MetricResults:
        """Run one training step on `x`, and update α as the default `PMDCallback` does.

        The arguments are as in `fit`, and the result is as in `evaluate`.
        """
        preparation.check_class_weight(class_weight)
        self.build_for_data(x)
        data = preparation.prepare_arrays(self.joint.spec, x, y, sample_weight)
        self._initialize_from_data(data)
        results = super().train_on_batch(*to_dense(data.to_tuple()), return_dict=return_dict)
        PMDCallback().step(self.pmd_loss)
        self.pmd_loss.validator.raise_recorded_violations()
        return results

    @defer_interrupts()
    def test_on_batch(
        self, x: Data, y: Data = None, sample_weight: Data = None, return_dict: bool = False
    ) -> MetricResults:
        """Run `evaluate` on one batch."""
        self.build_for_data(x)
        data = preparation.prepare_arrays(self.joint.spec, x, y, sample_weight)
        self._check_distributions(is_scoring=True)
        results = super().test_on_batch(*to_dense(data.to_tuple()), return_dict=return_dict)
        self.pmd_loss.validator.raise_recorded_violations()
        return results

    @reads_weights
    def read(self, x: Data, as_target: bool = True) -> Nest:
        """Return `x` as the validated float arrays that the networks receive, each `(n, ...)`.

        A sparse matrix stays sparse, and a large array of another dtype is converted when sliced.

        Args:
            x: The rows.
            as_target: Whether x must lie in the likelihood's support even if the model denoises.
        """
        self.build_for_data(x)
        rows = queries.prepare_rows(self.joint, x, as_target)
        self._check_distributions(is_scoring=as_target)
        return rows

    def _check_distributions(self, is_scoring: bool) -> None:
        """Raise if trained networks would be queried under distributions that do not match them.

        A result that is no score depends on the likelihood only through the kernels' weights.
        """
        loss = self.pmd_loss
        pretrained.check_distributions(self.decoder, loss, self._named_distributions)
        pretrained.check_assigned_alpha(self.joint, loss, self._named_distributions)
        if is_scoring:
            pretrained.check_likelihood_fitted(self.joint, loss)

    @reads_weights
    def predict(
        self,
        x: Data,
        batch_size: int | None = None,
        verbose: Verbose = "auto",
        steps: int | None = None,
        callbacks: Callbacks = None,
    ) -> Nest:
        """Reconstruct each row: the decoder's means, averaged under the row's mixture weights.

        Args:
            x: The rows, `(n, ...)`, or a stream of batches.
            batch_size: The in-memory rows between progress updates; it does not affect the result.
            verbose: 0 hides the progress bar.
            steps: The number of batches; all by default.
            callbacks: Keras callbacks.

        Returns:
            Deterministic arrays shaped like x.
        """
        x = self._build_for_arrays_or_stream(x)
        self._check_distributions(is_scoring=False)
        row_batches, steps = queries.make_prediction_batches(self.joint, x, batch_size, steps)
        callback_list = keras.callbacks.CallbackList(
            callbacks, add_progbar=verbose != 0, model=self, verbose=verbose, epochs=1, steps=steps
        )
        return queries.reconstruct_batches(self.joint, row_batches, callback_list)

    def predict_on_batch(self, x: Data) -> Nest:
        """Run `predict` on one batch."""
        return self.predict(x, verbose=0)

    @reads_weights
    def log_prob(
        self,
        x: Data,
        num_samples: int = evidence.DEFAULT_SAMPLES,
        method: str = "auto",
        return_ess: bool = False,
        seed: Seed = 0,
        verbose: Verbose = "auto",
        allow_nonbinary: bool = False,
    ) -> np.ndarray | tuple[np.ndarray, np.ndarray]:
        """Estimate log p(x) for each row, in nats. Its negative is an anomaly score.

        Args:
            x: The rows, `(n, ...)`. Missing values are marginalized.
            num_samples: The importance samples per row. A row whose effective sample size is
                below 10 gets up to 64 times as many.
            method: `"grid"` uses quadrature, at d ≤ 2. `"sampling"` fits a proposal to each row by
                mirror steps, and is a lower bound in expectation. `"auto"` prefers the grid.
            return_ess: Whether to also return each row's effective sample size.
            seed: The random seed for importance sampling.
            verbose: 0 or 1; `"auto"` shows progress if the work takes over two seconds.
            allow_nonbinary: Whether a Bernoulli likelihood accepts gray levels. The result is then
                a negative cross-entropy, which compares models but is no anomaly score.

        Returns:
            `(n,)`, or two such arrays with `return_ess`. No row's value depends on another row.

        Warns:
            UnconvergedWarning: Lists the indices of the rows whose estimates did not converge.
        """
        rows = self.read(x)
        if not allow_nonbinary:
            queries.check_binary_values(self.joint, rows)
        blocks = make_single_block(rows)
        return evidence.estimate_log_evidence(
            self.joint, blocks, make_rng(seed), verbose, method, num_samples, return_ess
        )

    @reads_weights
    def log_joint(self, x: Data, z: Data) -> np.ndarray:
        """Return log p(x, z), `(n, k)`, for each row of `x` and each point of `z`, `(k, d)`."""
        blocks = make_single_block(self.read(x))
        return evidence.compute_log_joint(self.joint, blocks, z)

    @reads_weights
    def posterior(self, x: Data) -> Mixture:
        """Return the mixture of each row of `x`, weighted by r_i ∝ α_i p(x, mean_i) / q(mean_i|x).

        Returns:
            A `Mixture`, with `weights` `(n, m)`, and `means` and `scales` `(n, m, d)`.
        """
        rows = self.read(x, as_target=False)
        return self.joint.compute_proposal(rows)

    @reads_weights
    def encode(self, x: Data) -> np.ndarray:
        """Return the deterministic posterior mean Σ r_i · mean_i of each row of `x`, `(n, d)`."""
        rows = self.read(x, as_target=False)
        return queries.encode_rows(self.joint, rows)

    @reads_weights
    def decode(self, z: Data, condition: Data = None) -> Nest:
        """Compute E[x | z].

        Args:
            z: Latent points, `(n, d)`.
            condition: For a conditional model, one row per point or one row for all points.

        Returns:
            n rows, shaped like x.
        """
        return queries.decode_points(self.joint, z, condition)

    @reads_weights
    def sample(
        self, num_samples: int, condition: Data = None, noise: bool = False, seed: Seed = None
    ) -> Nest:
        """Generate examples: the decoder's means at samples from the prior.

        Args:
            num_samples: The number of examples.
            condition: For a conditional model, one row per example or one row for all examples.
            noise: Whether to also sample from the likelihood, which gives exact draws from p(x).
            seed: The random seed for sampling z and x.

        Returns:
            `(num_samples, ...)`, shaped like x.
        """
        self._check_distributions(is_scoring=noise)
        return queries.generate_samples(self.joint, num_samples, condition, noise, make_rng(seed))

    @reads_weights
    def impute(
        self, x: Data, num_samples: int | None = None, seed: Seed = 0, verbose: Verbose = "auto"
    ) -> Nest:
        """Return `x` with each NaN imputed. Observed values are returned unchanged.

        Args:
            x: Rows with NaN for missing values; `[x, condition]` for a conditional model.
            num_samples: `None` imputes the posterior mean, or the most probable class. An integer
                samples that many completions of each row.
            seed: The random seed for sampling z and x.
            verbose: As in `log_prob`.

        Returns:
            `(n, ...)`, or `(n, num_samples, ...)`. A DataFrame gives a DataFrame of the same type,
            or a list of `num_samples` of them. Columns never observed in training remain NaN.
        """
        rows = self.read(x)
        return impute_missing_values(self.joint, x, rows, num_samples, make_rng(seed), verbose)

    @reads_weights
    def diagnostics(self, x: Data) -> dict[str, float]:
        """Summarize how the mixture is used on the rows of `x`.

        Returns:
            `effective_particles`, 1 / Σ α²; `effective_particles_per_example`, the same for each
            row's own weights; `kernel_spread`, the root mean square distance of a row's kernels
            from their mean, per coordinate; `kernel_scale`, their root mean square scale; and
            `active_units`, the number of latent dimensions whose posterior mean varies by row.
        """
        rows = self.read(x, as_target=False)
        return queries.compute_diagnostics(self.joint, rows)

    def export_encoder(self, filepath: FilePath, **kwargs: object) -> None:
        """Export `encode`, from `(n, ...)` to `(n, d)`, for serving.

        Args:
            filepath: The output path.
            **kwargs: Arguments of `keras.Model.export`, such as `format="onnx"`.
        """
        self._check_distributions(is_scoring=False)
        with replace_on_success(os.fspath(filepath)) as path:
            make_embedding_model(self.joint).export(path, **kwargs)

    def copy(self) -> Self:
        """Return an uncompiled model with equal weight values in new variables."""
        options = self.pmd_loss.get_options() | self._get_model_options() | {"name": self.name}
        options["likelihood"] = self.likelihood.clone()
        options["prior"] = self.prior.make_from_template() if self.prior.weights else self.prior
        pretrained.check_distributions(self.decoder, self.pmd_loss, self._named_distributions)
        copy = type(self)(*copy_networks(self.encoder, self.decoder), **options)
        copy.columns.load_config(self.columns.get_config())
        if self.built:
            copy.build(get_shapes(self.joint.spec.example))
            copy.pmd_loss.set_weights(self.pmd_loss.get_weights())
            if self.mean_fill and copy.mean_fill:
                copy.mean_fill.set_weights(self.mean_fill.get_weights())
        return copy

    def _get_model_options(self) -> Config:
        """Return the constructor's options that `pmd_loss` does not determine."""
        return {
            "antithetic": self.sampler.antithetic,
            "conditional": self.conditional,
            "allow_missing": self.allow_missing,
            "denoises": self.denoises,
            "fills_missing": self._fills_missing,
            "search_points": self.search_points,
        }

    def save(self, filepath: FilePath, overwrite: bool = True, *args: Nest, **kwargs: Nest) -> None:
        """Save the model, like `keras.Model.save`. A failure leaves an existing file intact."""
        pretrained.check_distributions(self.decoder, self.pmd_loss, self._named_distributions)
        with replace_on_success(filepath, overwrite) as path:
            super().save(path, overwrite, *args, **kwargs)

    def save_weights(
        self, filepath: FilePath, overwrite: bool = True, *args: Nest, **kwargs: Nest
    ) -> None:
        """Save the weights, like `keras.Model.save_weights`, and as safely as `save`."""
        with replace_on_success(filepath, overwrite) as path:
            super().save_weights(path, overwrite, *args, **kwargs)

    def export(self, filepath: FilePath, *args: Nest, **kwargs: Nest) -> None:
        """Export `call`, like `keras.Model.export`, and as safely as `save`."""
        with replace_on_success(filepath) as path:
            super().export(path, *args, **kwargs)

    def load_weights(self, filepath: FilePath, *args: Nest, **kwargs: Nest) -> None:
        """Load the weights, like `keras.Model.load_weights`. A truncated file raises."""
        check_weights_file(filepath)
        super().load_weights(filepath, *args, **kwargs)

    def get_config(self) -> Config:
        return {
            **self.pmd_loss.get_config(),
            **self._get_model_options(),
            **serialization.get_model_config(self),
            "dtype": keras.dtype_policies.serialize(self.dtype_policy),
            "trainable": self.trainable,
            "encoder": serialization.serialize(self.encoder),
            "decoder": serialization.serialize(self.decoder),
            "shared_layers": find_shared_layer_names(self.encoder, self.decoder),
        }

    @classmethod
    def from_config(cls, config: Config, custom_objects: Config | None = None) -> Self:
        return serialization.model_from_config(cls, config, custom_objects)

    def get_build_config(self) -> Config | None:
        return {"input_shape": get_shapes(self.joint.spec.example)} if self.built else None
