"""TableVAE: a scikit-learn estimator that fits a PMDVAE to a table.

Pickles name this module, so its path is part of the saved format.
"""

from collections.abc import Hashable, Iterator, Mapping, Sequence
from operator import itemgetter
from typing import Self

import numpy as np
from sklearn.base import BaseEstimator, DensityMixin, OneToOneFeatureMixin, TransformerMixin
from sklearn.utils import Tags, check_random_state
from sklearn.utils.validation import check_is_fitted

from keras_pmd._arrays import (
    Config,
    Data,
    Seed,
    Verbose,
    count_rows,
    get_density_dtype,
    map_arrays,
    take_rows,
)
from keras_pmd._checks import check_count
from keras_pmd._saving.tables import (
    deserialize_model,
    migrate_table_state,
    register_legacy_table_classes,
    serialize_model,
)
from keras_pmd._saving.versions import FORMAT_VERSION, check_format_version
from keras_pmd._text import SummaryText, align_columns
from keras_pmd.tables.schema import EncodedTable, ModelInputs, TableSchema, check_table_size
from keras_pmd.tables.table import ColumnImputation, InputTable
from keras_pmd.tables.training import build_vae, train_vae
from keras_pmd.tables.values import ColumnValues, read_values
from keras_pmd.vae.model import PMDVAE

RandomState = int | np.random.RandomState | None

_MAX_SEED = 2**31 - 1
_PARAMETER_NAMES = ("columns", "latent_dim", "hidden", "max_steps", "random_state", "verbose")
_FITTED_ATTRIBUTES = (
    "vae_",
    "n_iter_",
    "columns_",
    "n_features_in_",
    "feature_names_in_",
    "_schema",
    "_rng",
)

# A pickle imports this module before it resolves any other class.
register_legacy_table_classes()


class TableVAE(OneToOneFeatureMixin, TransformerMixin, DensityMixin, BaseEstimator):
    """A density model of a table's rows, for anomaly scores, imputation and synthetic data.

    A table X is a DataFrame of pandas or polars, or a 2-D array, with n rows. Its columns may hold
    numbers, categories, booleans, dates and durations, and any value may be missing.

    Args:
        columns: Overrides the model of some columns, as `{name: choice}`. A choice is
            `"category"`, `"number"`, `"ignore"`, the scale `"linear"` or `"log"`, or the name of a
            likelihood, such as `"student_t"` or `"poisson"`.
        latent_dim: The dimension d of a row's embedding. Defaults to the number of modelled
            columns, clipped to the range from 3 to 12.
        hidden: The widths of the hidden layers. Defaults to `(128, 128)`.
        max_steps: An approximate limit on the number of training steps; early stopping may end
            training sooner. The default grows with the number of rows.
        random_state: Random seed for training, and for later sampling without a `seed`.
        verbose: 0 hides the progress bars.

    Attributes:
        vae_: The trained `PMDVAE`.
        columns_: Maps each column name to its kind, its likelihood, and its scale or classes.
        n_iter_: The number of training steps behind the final weights.

    Example:
        >>> size = np.random.default_rng(0).normal(size=(200, 1))
        >>> table = pmd.TableVAE(max_steps=100, verbose=0).fit(np.hstack([size, np.exp(size)]))
        >>> table.sample(5).shape
        (5, 2)
    """

    def __init__(
        self,
        columns: Mapping[Hashable, str] | None = None,
        latent_dim: int | None = None,
        hidden: Sequence[int] | None = None,
        max_steps: int | None = None,
        random_state: RandomState = None,
        verbose: Verbose = "auto",
    ) -> None:
        self.columns = columns
        self.latent_dim = latent_dim
        self.hidden = hidden
        self.max_steps = max_steps
        self.random_state = random_state
        self.verbose = verbose

    def fit(self, X: Data, y: object = None) -> Self:
        """Infer each column's model and train the VAE. Rows with no observed value are skipped.

        Args:
            X: The training table.
            y: Ignored; present for compatibility with scikit-learn.

        Returns:
            This estimator.
        """
        if self.max_steps is not None:
            check_count("max_steps", self.max_steps)
        table = InputTable(X)
        schema = TableSchema.from_table(table, {} if self.columns is None else self.columns)
        inputs = schema.encode_columns(schema.read_columns(table), len(table)).inputs
        inputs = take_rows(inputs, np.flatnonzero(~_find_empty_rows(inputs)))
        rng = np.random.default_rng(check_random_state(self.random_state).randint(_MAX_SEED))
        vae = build_vae(schema, count_rows(inputs), self.latent_dim, self.hidden, rng)
        step_count = train_vae(vae, inputs, self.max_steps, rng, self.verbose)
        self._set_fitted_state(schema, vae, step_count, rng)
        return self

    def summary(self) -> str:
        """Print each column's model and the size of the VAE, and return that text."""
        check_is_fitted(self)
        rows = [("column", "kind", "likelihood", "")]
        rows += [(str(name), *description) for name, description in self.columns_.items()]
        lines = align_columns(rows, str.ljust)
        lines.append(f"{self.vae_.latent_dim} latent dimensions, {self.n_iter_:,} training steps")
        return SummaryText("\n".join(lines)).print_text()

    def score_samples(self, X: Data) -> np.ndarray:
        """Compute log p(row) in the table's units. Anomalies have the lowest scores.

        Missing values are marginalized, so scores are comparable only between rows with the same
        observed columns.

        Args:
            X: A table with the training columns.

        Returns:
            An array of shape `(n,)`.
        """
        _, _, encoded = self._encode_query(X)
        return self._compute_log_prob(encoded)

    def score(self, X: Data, y: object = None) -> float:
        """Return the mean of `score_samples(X)`, which a grid search maximizes. `y` is ignored."""
        return float(self.score_samples(X).mean())

    def encode(self, X: Data) -> np.ndarray:
        """Return each row's embedding, the posterior mean of z, with shape `(n, d)`."""
        _, _, encoded = self._encode_query(X)
        return self.vae_.encode(encoded.inputs)

    def transform(self, X: Data) -> Data:
        """Return `impute(X)`, so that the estimator can be the imputer in a pipeline."""
        return self.impute(X)

    def impute(self, X: Data, num_samples: int | None = None, seed: Seed = None) -> Data:
        """Return a copy of X with its missing values imputed and all other values unchanged.

        Args:
            X: A table with the training columns.
            num_samples: `None` imputes the conditional mean, or the most probable category. An
                integer samples that many completions, for multiple imputation.
            seed: Random seed for the completions. By default, the stream of `random_state`
                continues.

        Returns:
            A table of the same type as X, or a list of `num_samples` such tables. Columns that are
            ignored, or that were empty in training, keep their missing values.
        """
        table, columns, encoded = self._encode_query(X)
        if num_samples is None:
            point_estimates = self.vae_.impute(encoded.inputs, verbose=self.verbose)
            return self._fill_table(table, columns, point_estimates, is_sample=False)
        return [
            self._fill_table(table, columns, completion, is_sample=True)
            for completion in self._sample_completions(encoded.inputs, num_samples, seed)
        ]

    def sample(
        self,
        num_samples: int = 1,
        given: Mapping[Hashable, Data] | None = None,
        seed: Seed = None,
    ) -> Data:
        """Sample synthetic rows, within the training range and on the grid of every column.

        Args:
            num_samples: The number of rows.
            given: Values to condition on, as `{name: value}`. A value is a scalar, or a list or
                Series with one element for each row.
            seed: Random seed for the rows. By default, the stream of `random_state` continues.

        Returns:
            A table with the columns and dtypes of the training table, without the ignored columns.
        """
        check_is_fitted(self)
        schema = self._schema
        check_count("num_samples", num_samples)
        check_table_size(num_samples, len(schema.retained_indices), schema.total_width)
        given_columns = _read_given_columns(schema, {} if given is None else given, num_samples)
        columns = schema.decode_samples(self._sample_inputs(given_columns, num_samples, seed))
        for index, column in given_columns.items():
            columns[index] = column.repeat_rows(num_samples)
        return schema.make_table(columns)

    def explain(self, X: Data) -> Data:
        """Attribute each row's anomaly score to its cells. This runs three queries per column.

        Args:
            X: A table with the training columns.

        Returns:
            A table with the column names and index of X. Each value is the increase of the row's
            score, in nats, if that cell alone were replaced by its imputation from the rest of the
            row. Typical cells get under about 3; missing values and ignored columns get 0.
        """
        table, columns, encoded = self._encode_query(X)
        scores = self._compute_log_prob(encoded)
        gains = np.zeros((len(table), len(table.column_names)))
        for index, table_index in self._schema.match_columns(table).items():
            rows = np.flatnonzero(~columns[index].is_missing)
            if len(rows) and self._schema.columns[index].is_imputable:
                new_scores = self._compute_log_prob(self._reimpute_column(encoded, index, rows))
                gains[rows, table_index] = np.maximum(new_scores - scores[rows], 0)
        return table.label_values(gains)

    def to_config(self) -> Config:
        """Return the state that a pickle stores, with the VAE as the bytes of a `.keras` file."""
        fitted_state = None
        if hasattr(self, "_schema"):
            fitted_state = {
                "schema": self._schema.to_config(),
                "vae": serialize_model(self.vae_),
                "step_count": self.n_iter_,
                "rng_state": self._rng.bit_generator.state,
            }
        # `set_output`, subclasses and users add attributes.
        extra_attributes = {
            name: value
            for name, value in vars(self).items()
            if name not in _PARAMETER_NAMES + _FITTED_ATTRIBUTES
        }
        return {
            "format_version": FORMAT_VERSION,
            "parameters": {name: getattr(self, name) for name in _PARAMETER_NAMES},
            "fitted_state": fitted_state,
            "extra_attributes": extra_attributes,
        }

    @classmethod
    def from_config(cls, config: Config) -> Self:
        """Construct an estimator from a result of `to_config`."""
        estimator = cls.__new__(cls)
        estimator._load_config(config)
        return estimator

    def __getstate__(self) -> Config:
        return self.to_config()

    def __setstate__(self, state: Config) -> None:
        self._load_config(migrate_table_state(state))

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = True
        tags.input_tags.categorical = True
        tags.transformer_tags.preserves_dtype = ["float64", "float32"]
        return tags

    def _load_config(self, config: Config) -> None:
        check_format_version(config.get("format_version"))
        self.__dict__.update(config["parameters"])
        self.__dict__.update(config["extra_attributes"])
        fitted_state = config["fitted_state"]
        if fitted_state is None:
            return
        rng = np.random.Generator(np.random.PCG64())
        rng.bit_generator.state = fitted_state["rng_state"]
        schema = TableSchema.from_config(fitted_state["schema"])
        vae = deserialize_model(fitted_state["vae"])
        self._set_fitted_state(schema, vae, fitted_state["step_count"], rng)

    def _set_fitted_state(
        self, schema: TableSchema, vae: PMDVAE, step_count: int, rng: np.random.Generator
    ) -> None:
        self._schema = schema
        self._rng = rng
        self.vae_ = vae
        self.n_iter_ = step_count
        self.columns_ = {
            column.name: (column.kind, *column.describe_model()) for column in schema.columns
        }
        names = [column.name for column in schema.columns]
        self.n_features_in_ = len(names)
        if all(isinstance(name, str) for name in names):
            self.feature_names_in_ = np.array(names, object)
        elif hasattr(self, "feature_names_in_"):
            del self.feature_names_in_

    def _encode_query(self, X: Data) -> tuple[InputTable, dict[int, ColumnValues], EncodedTable]:
        """Validate a query, and return its table, its columns by index, and their encoding."""
        check_is_fitted(self)
        table = InputTable(X)
        if not len(table):
            raise ValueError("`X` must have at least one row. Received: a table with 0 rows.")
        columns = self._schema.read_columns(table)
        return table, columns, self._schema.encode_columns(columns, len(table))

    def _compute_log_prob(self, encoded: EncodedTable) -> np.ndarray:
        log_prob = self.vae_.log_prob(encoded.inputs, verbose=self.verbose)
        log_prob = np.where(_find_empty_rows(encoded.inputs), 0, log_prob)
        # The offsets are float64, but the sum has only the precision of the VAE's term.
        return (log_prob + encoded.log_prob_offsets.sum(axis=1)).astype(get_density_dtype())

    def _fill_table(
        self,
        table: InputTable,
        columns: Mapping[int, ColumnValues],
        completion: ModelInputs,
        *,
        is_sample: bool,
    ) -> Data:
        """Return a copy of `table` whose missing values are decoded from `completion`."""
        schema = self._schema
        imputations = {}
        for index, table_index in schema.match_columns(table).items():
            rows = np.flatnonzero(columns[index].is_missing)
            if len(rows) and schema.columns[index].is_imputable:
                decoded = schema.decode_column(completion, index, rows, is_sample=is_sample)
                training_type = schema.column_types[index]
                imputations[table_index] = ColumnImputation(rows, decoded, training_type)
        return table.fill_missing(imputations)

    def _resolve_seed(self, seed: Seed) -> Seed:
        return self._rng if seed is None else seed

    def _sample_completions(
        self, inputs: ModelInputs, num_samples: int, seed: Seed
    ) -> Iterator[ModelInputs]:
        """Yield `num_samples` random completions, each shaped like `inputs`."""
        samples = self.vae_.impute(inputs, num_samples, self._resolve_seed(seed), self.verbose)
        for sample_index in range(num_samples):
            yield map_arrays(itemgetter(np.s_[:, sample_index]), samples)

    def _sample_inputs(
        self, given_columns: Mapping[int, ColumnValues], row_count: int, seed: Seed
    ) -> ModelInputs:
        """Sample `row_count` encoded rows, conditioned on `given_columns`."""
        seed = self._resolve_seed(seed)
        if not given_columns:
            return self.vae_.sample(row_count, noise=True, seed=seed)
        if all(column.row_count == 1 for column in given_columns.values()):
            # All the rows have the same posterior, so it is computed once.
            inputs = self._schema.encode_columns(given_columns, 1).inputs
            samples = self.vae_.impute(inputs, row_count, seed, self.verbose)
            return map_arrays(itemgetter(0), samples)
        inputs = self._schema.encode_columns(given_columns, row_count).inputs
        return next(self._sample_completions(inputs, 1, seed))

    def _reimpute_column(self, encoded: EncodedTable, index: int, rows: np.ndarray) -> EncodedTable:
        """Return `rows` of `encoded`, with one column imputed from the other columns."""
        schema = self._schema
        inputs = take_rows(encoded.inputs, rows)
        column_view = schema.get_column_view(inputs, index)
        column_view[...] = np.nan
        imputed = schema.decode_column(self.vae_.impute(inputs, verbose=0), index, is_sample=False)
        replacement = schema.columns[index].encode(imputed)
        column_view[...] = replacement.values
        log_prob_offsets = encoded.log_prob_offsets[rows]
        log_prob_offsets[:, index] = replacement.log_prob_offsets
        return EncodedTable(inputs, log_prob_offsets)


def _read_given_columns(
    schema: TableSchema, given: Mapping[Hashable, Data], row_count: int
) -> dict[int, ColumnValues]:
    """Validate the `given` argument of `sample`, and return its values by column index."""
    indices = {
        column.name: index for index, column in enumerate(schema.columns) if column.is_imputable
    }
    # A pandas Series has `keys` but iterates over its values.
    if not hasattr(given, "keys") or set(given.keys()) - set(indices):
        raise ValueError(
            f"`given` must be a dict whose keys are among the modelled columns, {list(indices)}. "
            f"Received: given={given!r}."
        )
    columns = {}
    for name, value in given.items():
        column = read_values(value if np.ndim(value) else [value])
        if column.row_count not in (1, row_count) or column.is_missing.any():
            raise ValueError(
                f"`given[{name!r}]` must be one value or {row_count} values, none of them missing. "
                f"Received: {column.row_count} value(s), {column.is_missing.sum()} missing."
            )
        schema.columns[indices[name]].check_given_values(column)
        columns[indices[name]] = column
    return columns


def _find_empty_rows(inputs: ModelInputs) -> np.ndarray:
    """Return a `(rows,)` mask of the rows that have no observed value."""
    return np.all([np.isnan(values).all(axis=1) for values in inputs.values()], axis=0)
