"""ALMOND: estimates the distribution of a latent U from noisy observations of it."""

from collections.abc import Callable, Mapping, MutableMapping, Sequence

import keras
import numpy as np

from keras_pmd._arrays import (
    Config,
    Data,
    Seed,
    Tensor,
    Verbose,
    get_density_dtype,
    make_integer_seed,
    make_rng,
    numpy_ops,
)
from keras_pmd._checks import check_choice, check_count, check_number
from keras_pmd._data.columns import ColumnRecord
from keras_pmd._data.conversion import as_array, as_arrays
from keras_pmd._data.frames import make_pandas_series
from keras_pmd._saving import almond as saved_format
from keras_pmd._saving.serialization import (
    deserialize_if_config,
    get_model_config,
    model_from_config,
    register,
    serialize,
)
from keras_pmd._text import SummaryText
from keras_pmd.almond.arrays import TINY, Array, IndexArray
from keras_pmd.almond.data import labels, observations
from keras_pmd.almond.data.observations import DataLayout, ObservationTable
from keras_pmd.almond.data.standardization import standardize_table
from keras_pmd.almond.estimate import Estimate
from keras_pmd.almond.fitting import fit_model
from keras_pmd.almond.latent.networks import MAX_EXACT_DIM
from keras_pmd.almond.monitor import FitMonitor
from keras_pmd.almond.problem import FitOptions, prepare_problem
from keras_pmd.almond.refined import RefinedVAE, check_langevin
from keras_pmd.almond.results.exact_queries import ExactQueries
from keras_pmd.almond.results.marginals import PosteriorMarginals
from keras_pmd.almond.results.queries import PosteriorQueries
from keras_pmd.almond.results.sampled_queries import SampledQueries
from keras_pmd.almond.results.summary import format_summary
from keras_pmd.almond.serialization import Format1Loader, deserialize_estimate, serialize_estimate
from keras_pmd.distributions import likelihoods, priors
from keras_pmd.distributions.likelihoods.scaled import check_broadcast
from keras_pmd.distributions.mixture import MAX_SAMPLE_VALUES, Mixture
from keras_pmd.inference.evidence import DEFAULT_SAMPLES
from keras_pmd.vae.model import PMDVAE

MAX_LATENT_DIM = 256

# The likelihood arguments that must broadcast to a row, and the attributes that hold them.
_BROADCAST_ATTRIBUTES = {
    "scale": "fixed_scale",
    "total_count": "total_count",
    "dispersion": "fixed",
}


@register
class ALMOND(keras.Model):
    """The model X ~ f_θ(x | U) with U = h(Z), where h and θ are learned by maximum likelihood.

    An example is a row of x, or a group in a mixed model. Below, n is the number of examples and
    p is the length of U. Results about U are labelled if x, `fixed` or `random` is a pandas
    DataFrame.

    Args:
        latent_dim: d, the length of Z. The default is 1, or in a mixed model the number of random
            effects, so that their covariance is unrestricted.
        likelihood: f, as a name or a `Likelihood` of one family. The default is a Gaussian with
            scale 1.
        transform: h. `"auto"` selects among Gaussian, skewed, heavy-tailed, multimodal and deep
            distributions. `"linear"` makes U Gaussian on the link's scale. A Keras model maps
            `(n, d)` to `(n, p)`, which is U on the link's scale in standardized units; it is
            trained in place.
        langevin: `"auto"` maximizes the exact likelihood where it is tractable, and uses MALA
            elsewhere. `"mala"` runs the VAE stage and the Langevin stage on every candidate
            distribution; `"unadjusted"` does so with decreasing, unadjusted steps; and `None`
            stops after the VAE stage.
        allow_missing: Whether NaN in x denotes a missing value.
        seed: Random seed for `fit`, including the initial weights of the networks that it builds.

    Attributes:
        acceptance_rates: The acceptance rate of each example's chains at the end of `fit`, or NaN
            if the fit used no chains.

    Example:
        >>> rng = np.random.default_rng(0)
        >>> noisy = rng.exponential(2, 300) + rng.normal(size=300)
        >>> almond = pmd.ALMOND(seed=0)
        >>> history = almond.fit(noisy)
        >>> lower, upper = almond.predict_interval(noisy, level=0.9)
        >>> lower.shape
        (300, 1)
    """

    def __init__(
        self,
        latent_dim: int | None = None,
        likelihood: str | likelihoods.Likelihood | Config | None = None,
        transform: str | keras.Layer | Config = "auto",
        langevin: str | None = "auto",
        allow_missing: bool = False,
        seed: int | None = None,
        **kwargs: object,
    ) -> None:
        super().__init__(**{**kwargs, "dtype": get_density_dtype(), "autocast": False})
        if latent_dim is not None:
            latent_dim = check_count("latent_dim", latent_dim, maximum=MAX_LATENT_DIM)
        family = likelihoods.get(likelihoods.Gaussian(1.0) if likelihood is None else likelihood)
        if not isinstance(family, likelihoods.Family) or family.num_outputs != 1:
            raise ValueError(
                "`likelihood` must be of one family, with one parameter for each value. Received: "
                f"{family!r}. Train a PMDVAE with it, and use `ALMOND.from_vae`."
            )
        transform = deserialize_if_config(transform)
        if not isinstance(transform, keras.Layer):
            transform = check_choice("transform", transform, ("auto", "linear"))
        self._requested_latent_dim = latent_dim
        self._likelihood_template = family
        self.transform = transform
        self.langevin = check_langevin(langevin)
        self.allow_missing = bool(allow_missing)
        self.seed = seed
        self.columns = ColumnRecord()
        self.acceptance_rates: np.ndarray | None = None
        self._is_labelled = False
        self._estimate: Estimate | None = None
        self._format_1_loader: Format1Loader | None = None

    @staticmethod
    def from_vae(vae: PMDVAE, langevin: str | None = "mala", seed: int | None = None) -> RefinedVAE:
        """Return a copy of a trained `PMDVAE` whose `fit` runs the Langevin stage on its decoder.

        Args:
            vae: The trained model. It is not modified.
            langevin: `"mala"` or `"unadjusted"`. With `None`, `fit` changes no weight.
            seed: Random seed for `fit`.

        Returns:
            A model with ALMOND's `fit`, `predict`, `encode`, `posterior` and `log_prob`.
        """
        if not (isinstance(vae, PMDVAE) and vae.built):
            raise ValueError(f"`vae` must be a trained PMDVAE. Received: {vae!r}.")
        return RefinedVAE(vae.copy(), langevin, seed)

    def fit(
        self,
        x: Data,
        verbose: Verbose = "auto",
        callbacks: Sequence[keras.callbacks.Callback] | None = None,
    ) -> keras.callbacks.History:
        """Estimate θ and the distribution of U from scratch. No `compile` is needed.

        Args:
            x: The examples: `(n,)`, `(n, p)` or `Observations`.
            verbose: 0 is silent, 1 prints each round, and `"auto"` does so after two seconds.
            callbacks: Keras callbacks. Each exactly fitted candidate, and each round of stochastic
                steps, is one epoch.

        Returns:
            Keras' `History`.

        Raises:
            RuntimeError: If the fit does not converge. The model then has no estimate.
        """
        table = self._convert_data(x)
        arguments = observations.get_arguments(x)
        columns = labels.record_columns(arguments)
        observations.check_example_count(table.num_examples)
        observations.check_identifiable(table, labels.get_recorded_names(columns))
        options = self._resolve_options(table.layout)
        _validate_options(options, table.layout)
        self.columns = columns
        self._is_labelled = labels.has_labels(arguments)
        with FitMonitor(self, callbacks, verbose) as monitor:
            try:
                rng = make_rng(self.seed)
                problem = prepare_problem(table, options, rng, monitor, self._set_estimate)
                estimate, acceptance_rates = fit_model(problem)
            except BaseException:
                self._set_estimate(None)
                raise
            self._set_estimate(estimate)
            if acceptance_rates is None:
                acceptance_rates = np.full(table.num_examples, np.nan)
            self.acceptance_rates = acceptance_rates
            monitor.final_loss = -estimate.report.log_likelihood / estimate.report.num_scored
        return self.history

    @property
    def latent_dim(self) -> int:
        """d, the length of Z."""
        if self._estimate is None:
            return self._requested_latent_dim or 1
        return self._estimate.distribution.latent_dim

    @property
    def likelihood(self) -> likelihoods.Family:
        """The likelihood. After `fit`, a copy that holds any learned `scale` or `dispersion`."""
        return self._likelihood_template if self._estimate is None else self._estimate.likelihood

    @property
    def fixed_effects(self) -> Data:
        """The estimate of β in a mixed model, `(k,)`."""
        return self._label_effects(self._get_estimate().quantities.effects)

    @property
    def standard_errors(self) -> Data:
        """The standard errors of `fixed_effects`, `(k,)`, from the log-likelihood's curvature."""
        estimate = self._get_estimate()
        errors = estimate.report.standard_errors
        if errors is None and estimate.layout.num_fixed:
            raise ValueError(
                "This model has no standard errors. They need a built-in `likelihood`, at most "
                f"{MAX_EXACT_DIM} random effects, and a finished `fit` with this release."
            )
        return self._label_effects(np.zeros(0) if errors is None else errors.effects)

    @property
    def scores(self) -> dict[str, float]:
        """The penalized log-likelihood per example of each candidate distribution, best first."""
        return {} if self._estimate is None else dict(self._estimate.report.scores)

    @property
    def prior(self) -> priors.GaussianMixture:
        """The estimated distribution of Z."""
        distribution = self._get_estimate().distribution
        weights = np.maximum(numpy_ops.softmax(distribution.logits), TINY)
        return priors.GaussianMixture(distribution.means, np.abs(distribution.scales), weights)

    @property
    def decoder(self) -> keras.Layer | None:
        """The network in h, if there is one. The property's name is a saved weight path."""
        return None if self._estimate is None else self._estimate.networks.decoder

    @property
    def encoder(self) -> keras.Model | None:
        """The encoder of the VAE stage, if there is one. Its name is a saved weight path too."""
        if self._estimate is not None:
            return self._estimate.networks.encoder
        return None if self._format_1_loader is None else self._format_1_loader.encoder

    def summary(self, print_fn: Callable[[str], object] = print) -> str:
        """Print the estimates, their standard errors, the selected distribution and diagnostics.

        Args:
            print_fn: Called once with the text.

        Returns:
            The same text.
        """
        text = format_summary(self._get_estimate(), self._get_result_names())
        print_fn(text)
        summary = SummaryText(text)
        summary.is_printed = True
        return summary

    def predict(self, x: Data, seed: Seed = 0, verbose: Verbose = "auto") -> Data:
        """Compute E[U | x], the empirical Bayes estimate of each example's U.

        Args:
            x: The examples, with the same structure as in `fit`.
            seed: Random seed for posterior sampling, which only a model with a network needs.
            verbose: 0, 1 or `"auto"`.

        Returns:
            The posterior means, `(n, p)`.
        """
        table, queries = self._prepare_queries(x, seed, verbose)
        return self._label_examples(queries.compute_latent_means(), x, table)

    def predict_interval(
        self,
        x: Data,
        level: float = 0.9,
        plug_in: bool = False,
        seed: Seed = 0,
        verbose: Verbose = "auto",
    ) -> tuple[Data, Data]:
        """Compute an equal-tailed posterior interval for each example's U.

        Args:
            x: The examples, with the same structure as in `fit`.
            level: The probability inside the interval.
            plug_in: Whether to treat the estimated parameters as exact. By default their
                uncertainty widens the interval, which matters when the examples are few.
            seed: As in `predict`.
            verbose: 0, 1 or `"auto"`.

        Returns:
            The lower and the upper bounds, each `(n, p)`.
        """
        if check_number("level", level, 0, 1, exclude_low=True) == 1:
            raise ValueError("`level` must be less than 1. Received: level=1. Try level=0.99.")
        table, queries = self._prepare_queries(x, seed, verbose)

        def compute_bounds(_: IndexArray, marginals: PosteriorMarginals) -> list[Array]:
            marginals = marginals.prune_components()
            return [marginals.compute_quantile((1 + sign * level) / 2) for sign in (-1, 1)]

        bounds = queries.summarize_marginals(compute_bounds, plug_in=plug_in)
        lower, upper = map(queries.estimate.apply_inverse_link, bounds)
        return self._label_examples(lower, x, table), self._label_examples(upper, x, table)

    def tail_probability(
        self,
        x: Data,
        threshold: Data = 0.0,
        plug_in: bool = False,
        seed: Seed = 0,
        verbose: Verbose = "auto",
    ) -> Data:
        """Compute P(U > threshold | x) for each example.

        At a threshold of 0, the smaller of this and its complement is the local false sign rate.

        Args:
            x: The examples, with the same structure as in `fit`.
            threshold: A number or an array that broadcasts to `(n, p)`, in the units of U.
            plug_in: As in `predict_interval`.
            seed: As in `predict`.
            verbose: 0, 1 or `"auto"`.

        Returns:
            The probabilities, `(n, p)`.
        """
        table, queries = self._prepare_queries(x, seed, verbose)
        thresholds = _broadcast_threshold(threshold, (table.num_examples, table.layout.output_dim))
        if not table.layout.is_mixed:
            thresholds = queries.estimate.link.apply_forward(thresholds)
        probabilities = queries.summarize_marginals(
            lambda indices, marginals: marginals.compute_survival(thresholds[indices]),
            plug_in=plug_in,
        )
        return self._label_examples(probabilities, x, table)

    def encode(self, x: Data, seed: Seed = 0, verbose: Verbose = "auto") -> np.ndarray:
        """Compute E[Z | x] for each example, `(n, d)`. The arguments are those of `predict`."""
        _, queries = self._prepare_queries(x, seed, verbose)
        return queries.compute_code_means()

    def posterior(self, x: Data, seed: Seed = 0, verbose: Verbose = "auto") -> Mixture:
        """Approximate each p(z | x) by a mixture with its mean and variance. See `predict`."""
        _, queries = self._prepare_queries(x, seed, verbose)
        return queries.compute_code_mixtures()

    def log_prob(
        self,
        x: Data,
        num_samples: int = DEFAULT_SAMPLES,
        method: str = "auto",
        return_ess: bool = False,
        seed: Seed = 0,
        verbose: Verbose = "auto",
    ) -> np.ndarray | tuple[np.ndarray, np.ndarray]:
        """Compute log p(x) in nats, `(n,)`. The arguments are those of `PMDVAE.log_prob`."""
        _, queries = self._prepare_queries(x, seed, verbose)
        return queries.compute_log_prob(method, num_samples, return_ess=return_ess)

    def log_joint(self, x: Data, z: Data) -> np.ndarray:
        """Compute log p(x, z) for each example at each of the `(m, d)` points z, `(n, m)`."""
        _, queries = self._prepare_queries(x, seed=0, verbose=0)
        return queries.compute_log_joint(self._convert_codes(z))

    def decode(self, z: Data) -> np.ndarray:
        """Compute U = h(z), `(n, p)`, for `(n, d)` points such as samples from `posterior`."""
        return self._get_estimate().decode_codes(self._convert_codes(z))

    def sample_latent(self, num_samples: int, seed: Seed = None) -> np.ndarray:
        """Sample U from the estimated distribution, `(num_samples, p)`."""
        estimate = self._get_estimate()
        max_samples = MAX_SAMPLE_VALUES // estimate.layout.output_dim
        check_count("num_samples", num_samples, maximum=max_samples)
        return estimate.sample_latent(num_samples, make_rng(seed))

    def bootstrap_latent(
        self, x: Data, num_resamples: int = 200, num_samples: int = 10_000, seed: Seed = 0
    ) -> np.ndarray:
        """Refit the selected family to bootstrap resamples, and sample U from each fit.

        Args:
            x: The data that the model was fitted on.
            num_resamples: The number of resamples, each of n examples with replacement.
            num_samples: The number of samples from each fit.
            seed: Random seed for the resamples and the samples.

        Returns:
            The samples, `(num_resamples, num_samples, p)`.
        """
        table, queries = self._prepare_queries(x, seed, verbose=0)
        check_count("num_resamples", num_resamples)
        max_samples = MAX_SAMPLE_VALUES // table.layout.output_dim // int(num_resamples)
        check_count("num_samples", num_samples, maximum=max_samples)
        observations.check_example_count(table.num_examples)
        # With common random numbers, the samples differ only through the resampling.
        sampling_seed = make_integer_seed(queries.rng)
        fits = queries.iterate_bootstrap_fits(num_resamples)
        return np.stack([fit.sample_latent(num_samples, make_rng(sampling_seed)) for fit in fits])

    def call(self, z: Tensor) -> Tensor:
        """Compute h(z) in standardized units: `(n, d)` to `(n, p)`."""
        return self._get_estimate().joint.transform_codes(z)

    def save_own_variables(self, store: MutableMapping[str, np.ndarray]) -> None:
        if self._estimate is not None:
            store["estimate"] = serialize_estimate(self._estimate)

    def load_own_variables(self, store: Mapping[str, np.ndarray]) -> None:
        # Keras calls this before it loads any sublayer, so the networks exist by then.
        if len(store.keys()):  # empty for an unfitted model, and in format 1
            data = store["estimate"][()]
            self._set_estimate(
                deserialize_estimate(data, self._likelihood_template, self.transform)
            )

    def get_config(self) -> Config:
        return get_model_config(self) | {
            "latent_dim": self._requested_latent_dim,
            "likelihood": serialize(self._likelihood_template),
            "transform": serialize(self.transform),
            "langevin": self.langevin,
            "allow_missing": self.allow_missing,
            "seed": self.seed,
        }

    from_config = classmethod(model_from_config)  # type: ignore[var-annotated]

    def get_build_config(self) -> Config | None:
        return {"is_labelled": self._is_labelled} if self.built else None

    def build_from_config(self, config: Config | None) -> None:
        if not config:
            return
        if saved_format.is_format_1_build_config(config):
            self._prepare_format_1_loading(config)
        else:
            self._is_labelled = config["is_labelled"]
            self.built = True

    def _prepare_format_1_loading(self, build_config: Config) -> None:
        self.langevin = saved_format.migrate_format_1_langevin(self.langevin)
        layout = DataLayout(**saved_format.migrate_format_1_layout(build_config))
        loader = Format1Loader(layout, self._resolve_options(layout), self._set_estimate)
        self._format_1_loader = loader
        self._format_1_layers = list(loader.layers)

    @property
    def _format_1_completion_hook(self) -> keras.Layer | None:
        # Keras has no hook after loading, but it loads private attributes after all public ones.
        return None if self._format_1_loader is None else self._format_1_loader.completion_hook

    def _set_estimate(self, estimate: Estimate | None) -> None:
        self._estimate = estimate
        self._format_1_loader = None
        self.built = estimate is not None

    def _get_estimate(self) -> Estimate:
        if self._estimate is None:
            raise ValueError("The model is not fitted. Call `fit` before using its estimates.")
        return self._estimate

    def _resolve_options(self, layout: DataLayout) -> FitOptions:
        default_dim = 1
        if layout.is_mixed and isinstance(self.transform, str):
            default_dim = min(layout.num_random, MAX_LATENT_DIM)
        latent_dim = self._requested_latent_dim or default_dim
        return FitOptions(latent_dim, self._likelihood_template, self.transform, self.langevin)

    def _convert_data(self, x: Data) -> ObservationTable:
        """Validate and convert `x`. After a fit, it must match the training data's structure."""
        if self._estimate is not None:
            labels.check_columns(self.columns, observations.get_arguments(x))
        table = observations.convert_observations(x, self._likelihood_template, self.allow_missing)
        if self._estimate is not None and table.layout != self._estimate.layout:
            raise ValueError(
                f"`x` must have the layout of the training data, {self._estimate.layout}. "
                f"Received: {table.layout}. Pass the same columns and known quantities."
            )
        return table

    def _convert_codes(self, z: Data) -> Array:
        return as_arrays("z", z, np.zeros((1, self.latent_dim)), "float64")

    def _prepare_queries(
        self, x: Data, seed: Seed, verbose: Verbose
    ) -> tuple[ObservationTable, PosteriorQueries]:
        estimate = self._get_estimate()
        table = self._convert_data(x)
        blocks = standardize_table(table, estimate.link, estimate.standardization)
        rng = make_rng(seed)
        if estimate.exact_family is None:
            return table, SampledQueries(estimate, blocks, rng, verbose)
        return table, ExactQueries(estimate, blocks, rng, verbose, estimate.exact_family)

    def _get_result_names(self) -> labels.ResultNames:
        return labels.make_result_names(self.columns, self._get_estimate().layout)

    def _label_effects(self, values: Array) -> Data:
        if not self._is_labelled:
            return values.copy()
        return make_pandas_series(values, self._get_result_names().effects)

    def _label_examples(self, values: Array, x: Data, table: ObservationTable) -> Data:
        arguments = observations.get_arguments(x)
        if not labels.has_labels(arguments):
            return values
        return labels.label_examples(values, arguments, table, self._get_result_names().latent)


def _validate_options(options: FitOptions, layout: DataLayout) -> None:
    """Raise if the likelihood's arrays or the transform's output do not match the data."""
    for name, attribute in _BROADCAST_ATTRIBUTES.items():
        value = getattr(options.likelihood, attribute, None)
        if value is not None:
            check_broadcast(name, value, (layout.num_columns,))
    if isinstance(options.transform, str):
        return
    output = options.transform(np.zeros((1, options.latent_dim), get_density_dtype()))
    shape = tuple(output.shape)
    if np.prod(shape) != layout.output_dim:
        raise ValueError(
            f"`transform` must map (n, {options.latent_dim}) to (n, {layout.output_dim}), the "
            f"shape of U. Received: rows of shape {shape[1:]}. Change its last layer."
        )


def _broadcast_threshold(threshold: Data, shape: tuple[int, int]) -> Array:
    """Broadcast to `(n, p)`. If p is 1, a vector of length n has one value for each example."""
    values = as_array("threshold", threshold, "float64")
    if values.shape == shape[:1] and shape[1] == 1:
        values = values[:, None]
    sizes = zip(values.shape[::-1], shape[::-1], strict=False)
    is_broadcastable = values.ndim <= 2 and all(size in (1, expected) for size, expected in sizes)
    if not is_broadcastable or np.isnan(values).any():
        received = f"shape {values.shape}" if values.ndim else threshold
        raise ValueError(
            f"`threshold` must be a number or broadcast to {shape}, with no NaN. Received: "
            f"{received}."
        )
    return np.broadcast_to(values, shape)
