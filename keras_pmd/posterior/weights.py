"""The posterior over the weights of a small Keras model."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import keras
import numpy as np
from keras import ops

from keras_pmd._arrays import (
    Config,
    Data,
    Nest,
    Tensor,
    average_particles,
    count_rows,
    get_density_dtype,
    map_arrays,
    take_rows,
    to_dense,
    to_density_dtype,
)
from keras_pmd._backends.compiled import CompiledFunction
from keras_pmd._data.columns import ColumnRecord
from keras_pmd._data.conversion import as_arrays
from keras_pmd._data.validation import BatchValidator
from keras_pmd._networks.flat_weights import FlatWeights
from keras_pmd.distributions import likelihoods, priors
from keras_pmd.inference.decoding import ParticleDecoder
from keras_pmd.posterior.descent import particle_mirror_descent
from keras_pmd.posterior.diagnostics.numerics import check_float32_rounding
from keras_pmd.posterior.log_density import TermsFn
from keras_pmd.posterior.result import Posterior

_MAX_MONITORED_ROWS = 16  # whose log-likelihoods the convergence diagnostics compare
_MONITOR_BATCH_SIZE = 1024  # particles
_PREDICT_BATCH_SIZE = 256  # rows
_PROBE_WEIGHT_STD = 0.1  # small enough that activations do not saturate


@dataclass(eq=False, repr=False, kw_only=True)
class WeightPosterior(Posterior):
    """A `Posterior` over a model's flattened trainable weights. It cannot be pickled."""

    _example_input: Nest
    _predict_fn: CompiledFunction
    _columns: ColumnRecord

    def predict(
        self, x: Data, return_std: bool = False
    ) -> np.ndarray | tuple[np.ndarray, np.ndarray]:
        """Compute the posterior mean of E[y | x].

        Args:
            x: The inputs, in the format of the training inputs.
            return_std: Whether to also return the posterior standard deviation of E[y | x].

        Returns:
            The mean, or the mean and the standard deviation, each shaped like the model's output.
        """
        self._columns.check_names("x", x)
        dtype = get_density_dtype()
        mean, std = self._predict_fn.map_batches(
            as_arrays("x", x, self._example_input),
            self.flat_particles.astype(dtype),
            self.weights.astype(dtype),
            batch_size=_PREDICT_BATCH_SIZE,
        )
        return (mean, std) if return_std else mean

    def __getstate__(self) -> Config:
        """Include the compiled predictor, which `copy` supports and `pickle` rejects."""
        predictor = (self._example_input, self._predict_fn, self._columns)
        return super().__getstate__() | {"predictor": predictor}

    def __setstate__(self, state: Config) -> None:
        super().__setstate__(state)
        self._example_input, self._predict_fn, self._columns = state["predictor"]


def weight_posterior(
    model: keras.Model,
    x: Data,
    y: Data,
    likelihood: likelihoods.Spec = "bernoulli",
    prior: priors.Spec = None,
    **options: Any,
) -> WeightPosterior:
    """Run `particle_mirror_descent` on the trainable weights of `model`, without modifying it.

    Hidden units are exchangeable, so the convergence diagnostics monitor the log-likelihoods of a
    few rows instead of the weights.

    Args:
        model: Maps each row of `x` to the mean of the likelihood.
        x: The inputs, `(n, ...)`.
        y: The targets, shaped like the model's output, or class labels for `"categorical"`.
        likelihood: As in `PMDLoss`. Its own weights, such as a learned scale, come last in θ.
        prior: The prior over all weights; a standard normal by default.
        **options: Further arguments of `particle_mirror_descent`.

    Returns:
        A `Posterior` with a `predict` method.

    Example:
        >>> model = keras.Sequential([keras.Input((2,)), keras.layers.Dense(1, "sigmoid")])
        >>> pmd.weight_posterior(model, x[:, :2], x[:, 2], verbose=0).predict(x[:5, :2]).shape
        (5, 1)
    """
    likelihood = likelihoods.get(likelihood)
    prior = priors.get(prior)
    columns = ColumnRecord()
    columns.record_names(x)
    data = _prepare_data(model, likelihood, x, y)
    flat_weights = FlatWeights(model, likelihood)
    if not flat_weights.size:
        raise ValueError(
            f"`model` must have trainable weights. Received: the model {model.name!r}, which has "
            "none. Set `trainable=True` on the layers to infer."
        )
    prior.set_dim(flat_weights.size)
    log_likelihood = _make_log_likelihood(model, likelihood, flat_weights)
    watch = _make_watch_fn(log_likelihood, data)
    _check_weights_are_used(flat_weights, watch)
    posterior = particle_mirror_descent(log_likelihood, prior, data, **{"watch": watch, **options})
    return WeightPosterior(
        **vars(posterior),
        _example_input=take_rows(data["x"], [0]),
        _predict_fn=_make_predict_fn(model, likelihood, flat_weights),
        _columns=columns,
    )


def _prepare_data(
    model: keras.Model, likelihood: likelihoods.Likelihood, x: Data, y: Data
) -> dict[str, Nest]:
    """Convert and validate `x` and `y`, and build the model and the likelihood for them."""
    if get_density_dtype() == "float32":
        exact_data = [as_arrays("x", x, dtype="float64"), as_arrays("y", y, dtype="float64")]
        check_float32_rounding("`x` and `y`", exact_data)
    x = as_arrays("x", x)
    y = as_arrays("y", y)
    output = model(take_rows(x, slice(1)))
    if isinstance(likelihood, likelihoods.Categorical) and y.shape[1:] == (1,):
        y = y[:, 0]
    likelihood.bind_output_shapes(y, output)
    likelihood.build_for_data(y)
    validator = BatchValidator(likelihood, allow_missing=False, argument="y")
    validator.raise_first_violation(validator.find_violations(y, condition=x))
    return {"x": x, "y": y}


def _make_log_likelihood(
    model: keras.Model, likelihood: likelihoods.Likelihood, flat_weights: FlatWeights
) -> TermsFn:
    """Create the function from `(m, size)` weight vectors and the data to `(m, rows)` terms."""
    decoder = ParticleDecoder(model, likelihood)
    dtype = get_density_dtype()

    def compute_log_likelihood(theta: Tensor, data: Nest) -> Tensor:
        def compute_row_terms() -> Tensor:
            output = map_arrays(lambda array: array[:, None], decoder.decode_rows(data["x"]))
            return decoder.likelihood.log_prob(data["y"], output)[:, 0]

        return ops.cast(flat_weights.map_vectors(compute_row_terms, theta), dtype)

    return compute_log_likelihood


def _make_watch_fn(
    log_likelihood: TermsFn, data: dict[str, Nest]
) -> Callable[[np.ndarray], np.ndarray]:
    """Create the function from weight vectors to the log-likelihoods of evenly spaced rows."""
    compiled = CompiledFunction(log_likelihood)
    stride = -(-count_rows(data["y"]) // _MAX_MONITORED_ROWS)
    rows = to_dense(take_rows(data, slice(None, None, stride)))
    dtype = get_density_dtype()

    def compute_monitored_terms(theta: np.ndarray) -> np.ndarray:
        terms = compiled.map_batches(theta.astype(dtype), rows, batch_size=_MONITOR_BATCH_SIZE)
        return terms.astype("float64")

    return compute_monitored_terms


def _make_predict_fn(
    model: keras.Model, likelihood: likelihoods.Likelihood, flat_weights: FlatWeights
) -> CompiledFunction:
    """Compile the weighted mean and standard deviation of E[y | x] over the particles."""

    def compute_moments(x: Nest, particles: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
        def predict_mean() -> Tensor:
            return likelihood.format_mean(likelihood.mean(to_density_dtype(model(x))))

        predictions = ops.swapaxes(flat_weights.map_vectors(predict_mean, particles), 0, 1)
        mean = average_particles(weights[None], predictions)
        variance = average_particles(weights[None], ops.square(predictions - mean[:, None]))
        return mean, ops.sqrt(variance)

    return CompiledFunction(compute_moments)


def _check_weights_are_used(
    flat_weights: FlatWeights, terms_fn: Callable[[np.ndarray], np.ndarray]
) -> None:
    """Raise if setting a variable to NaN has no effect, as when its layer reads a private copy."""
    theta = np.random.default_rng(0).normal(0, _PROBE_WEIGHT_STD, flat_weights.size)
    variables = flat_weights.variables
    probes = [np.where(flat_weights.get_mask([variable]), np.nan, theta) for variable in variables]
    baseline_terms, *probe_terms = terms_fn(np.array([theta, *probes]))
    for variable, terms in zip(variables, probe_terms, strict=True):
        if np.array_equal(terms, baseline_terms):
            raise ValueError(
                "`model` must compute its output from its Keras variables. Received: a model that "
                f"ignores {variable.path}, as a `TorchModuleWrapper` or an unused layer does. "
                "Rebuild that part from Keras layers, or set its `trainable` attribute to False."
            )
