"""The model of each kind of column, which encodes its values for a PMDVAE and decodes them."""

from abc import ABC, abstractmethod
from collections.abc import Hashable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from keras_pmd._arrays import Config
from keras_pmd._checks import check_choice
from keras_pmd.distributions import likelihoods
from keras_pmd.tables import validation
from keras_pmd.tables.transform import SCALES, ColumnTransform
from keras_pmd.tables.validation import make_column_error
from keras_pmd.tables.values import NUMERIC_KINDS, SECONDS_PER_DAY, ColumnValues

LIKELIHOOD_NAMES = (
    "gaussian",
    "student_t",
    "log_normal",
    "poisson",
    "negative_binomial",
    "zero_inflated_poisson",
    "zero_inflated_negative_binomial",
)
OVERRIDES = ("number", *SCALES, "category", "ignore", *LIKELIHOOD_NAMES)
MAX_CLASS_COUNT = 1000
MAX_LISTED_LABELS = 20  # in an error message

# These input names are stored in every saved model.
NUMERIC_INPUT = "measures"
CATEGORICAL_INPUT = "classes"


class EncodedColumn(NamedTuple):
    """A column as the PMDVAE receives it.

    Attributes:
        values: `(rows, width)`, with NaN for a missing value.
        log_prob_offsets: `(rows,)` terms of log p(row) that the PMDVAE does not compute: the
            conversion from a probability to a density, and the penalty for an unseen value.
    """

    values: np.ndarray
    log_prob_offsets: np.ndarray


@dataclass(frozen=True)
class ColumnModel(ABC):
    """The interface of a column's model.

    Attributes:
        name: The column's label, or its index in an array.
        kind: The kind of its training values, as in `ColumnValues`, or `"ignored"`.
        unseen_log_prob: The log probability of a value outside the training support.
    """

    name: Hashable
    kind: str
    unseen_log_prob: float

    @property
    @abstractmethod
    def input_name(self) -> str | None:
        """The PMDVAE input that holds this column, or `None` if it has no encoded values."""

    @property
    def width(self) -> int:
        """The number of encoded values in a row."""
        return 0 if self.input_name is None else 1

    @property
    def is_imputable(self) -> bool:
        return True

    @abstractmethod
    def encode(self, column: ColumnValues) -> EncodedColumn:
        """Validate and encode the values."""

    @abstractmethod
    def decode(self, encoded: np.ndarray, *, is_sample: bool) -> ColumnValues:
        """Decode `(rows, width)` samples, or point estimates if `is_sample` is false."""

    @abstractmethod
    def describe_model(self) -> tuple[str, str]:
        """Return the name of the likelihood, and a description of the scale or the classes."""

    def check_given_values(self, column: ColumnValues) -> None:  # noqa: B027
        """Raise if `TableVAE.sample` cannot be conditioned on these values."""

    def to_config(self) -> Config:
        return {"name": self.name, "kind": self.kind, "unseen_log_prob": self.unseen_log_prob}

    def _read_numeric_values(self, column: ColumnValues) -> np.ndarray:
        """Return `(rows,)` floats, and raise if the column's kind differs from that in training."""
        if column.is_missing.all():
            return np.full(column.row_count, np.nan)
        if column.kind == "text":
            validation.check_text_column(self.name, column, require_numeric=True)
        if column.kind != self.kind:
            expected = f"be a {self.kind} column, as in training"
            remedy = "Convert it to the dtype of the training data."
            raise make_column_error(self.name, expected, f"a {column.kind} column", remedy)
        validation.check_finite(self.name, column.values)
        return column.values


@dataclass(frozen=True)
class ExcludedColumn(ColumnModel):
    """A column that the user ignores, or that had no observed value in training."""

    @property
    def input_name(self) -> None:
        return None

    @property
    def is_imputable(self) -> bool:
        return False

    def encode(self, column: ColumnValues) -> EncodedColumn:
        return EncodedColumn(np.empty((column.row_count, 0)), np.zeros(column.row_count))

    def decode(self, encoded: np.ndarray, *, is_sample: bool) -> ColumnValues:
        return ColumnValues("category", np.full(len(encoded), None), np.ones(len(encoded), bool))

    def describe_model(self) -> tuple[str, str]:
        return "none", "ignored" if self.kind == "ignored" else "empty"

    def to_config(self) -> Config:
        return {"model": "excluded", **super().to_config()}


@dataclass(frozen=True)
class CategoricalColumn(ColumnModel):
    """A one-hot encoded column. A constant column has one label and no encoded values.

    Attributes:
        labels: The classes seen in training.
        is_declared: Whether the user chose `"category"`, which makes spelling significant.
    """

    labels: tuple[Hashable, ...]
    is_declared: bool

    @property
    def is_constant(self) -> bool:
        return len(self.labels) == 1

    @property
    def input_name(self) -> str | None:
        return None if self.is_constant else CATEGORICAL_INPUT

    @property
    def width(self) -> int:
        return 0 if self.is_constant else len(self.labels)

    def encode(self, column: ColumnValues) -> EncodedColumn:
        self._check_labels(column)
        code_by_label = {label: code for code, label in enumerate(self.labels)}
        codes = np.fromiter((code_by_label.get(label, -1) for label in column.values.tolist()), int)
        one_hot = (codes[:, None] == np.arange(self.width)).astype("float32")
        one_hot[codes < 0] = np.nan
        is_unseen = (codes < 0) & ~column.is_missing
        return EncodedColumn(one_hot, np.where(is_unseen, self.unseen_log_prob, 0.0))

    def decode(self, encoded: np.ndarray, *, is_sample: bool) -> ColumnValues:
        labels = np.fromiter(self.labels, float if self.kind in NUMERIC_KINDS else object)
        codes = np.zeros(len(encoded), int) if self.is_constant else encoded.argmax(axis=1)
        return ColumnValues.from_complete(self.kind, labels[codes])

    def describe_model(self) -> tuple[str, str]:
        if self.is_constant:
            return "none", "constant"
        return "categorical", f"{len(self.labels)} classes"

    def check_given_values(self, column: ColumnValues) -> None:
        unseen_labels = set(column.values.tolist()) - set(self.labels)
        if unseen_labels:
            raise ValueError(
                f"`given[{self.name!r}]` must be among the values seen in training, "
                f"{list(self.labels[:MAX_LISTED_LABELS])}. Received: {unseen_labels.pop()!r}."
            )

    def to_config(self) -> Config:
        return {
            "model": "categorical",
            **super().to_config(),
            "labels": self.labels,
            "is_declared": self.is_declared,
        }

    def _check_labels(self, column: ColumnValues) -> None:
        """Raise if an unseen label results from a parsing error and is not a new category."""
        training_labels = set(self.labels)
        labels = validation.count_labels(self.name, column)
        unseen_labels = [label for label in labels if label not in training_labels]
        if not self.is_declared:
            if self.kind in NUMERIC_KINDS:
                self._read_numeric_values(column)
            else:
                validation.check_no_na_tokens(self.name, unseen_labels)
        if unseen_labels:
            validation.check_training_spelling(
                self.name, self.labels, unseen_labels, is_declared=self.is_declared
            )


@dataclass(frozen=True)
class NumericColumn(ColumnModel):
    """Numbers, dates or durations, standardized by `transform` for the `Binned` likelihood."""

    transform: ColumnTransform

    @property
    def input_name(self) -> str:
        return NUMERIC_INPUT

    def encode(self, column: ColumnValues) -> EncodedColumn:
        transform = self.transform
        values = self._read_numeric_values(column)
        standardized = transform.transform(values.clip(*transform.bounds))
        # A bin's probability divided by its width is a density. Times are measured in days.
        log_unit = 0.0 if self.kind == "number" else np.log(SECONDS_PER_DAY)
        offsets = log_unit - np.log(transform.compute_bin_widths(values))
        distance_to_bound = np.abs(transform.transform(values) - standardized)
        is_out_of_bounds = transform.is_out_of_bounds(values)
        offsets += np.where(is_out_of_bounds, self.unseen_log_prob - distance_to_bound, 0)
        return EncodedColumn(standardized[:, None], np.where(column.is_missing, 0, offsets))

    def decode(self, encoded: np.ndarray, *, is_sample: bool) -> ColumnValues:
        transform = self.transform
        values = transform.inverse_transform(encoded[:, 0]).clip(*transform.value_range)
        if is_sample or self.kind != "number" or transform.decimals == 0:
            values = transform.round_to_grid(values)
        return ColumnValues.from_complete(self.kind, values)

    def describe_model(self) -> tuple[str, str]:
        transform = self.transform
        details = [f"{transform.scale} scale"]
        if transform.step:
            unit = "" if self.kind == "number" else " s"
            details.append(f"steps of {transform.step:.4g}{unit}")
        if self.kind == "number":
            for prefix, bound in zip(("at least", "at most"), transform.bounds, strict=True):
                if np.isfinite(bound):
                    details.append(f"{prefix} {bound:.4g}")
        return "binned logistic", ", ".join(details)

    def check_given_values(self, column: ColumnValues) -> None:
        values = self._read_numeric_values(column)
        is_invalid = self.transform.is_out_of_bounds(values)
        if self.transform.decimals == 0:
            is_invalid |= values % 1 > 0
        if is_invalid.any():
            _, details = self.describe_model()
            raise ValueError(
                f"`given[{self.name!r}]` must lie in the column's support: {details}. "
                f"Received: {values[is_invalid][0]:g}."
            )

    def to_config(self) -> Config:
        return {"model": "numeric", **super().to_config(), "transform": self.transform.to_config()}


@dataclass(frozen=True)
class UntransformedColumn(ColumnModel):
    """Numbers in their original units, under a likelihood that the user chose.

    Attributes:
        likelihood: One of `LIKELIHOOD_NAMES`.
        is_integer: Whether every training value was an integer.
        lower_bound: 0 if no training value was negative, and otherwise −inf.
    """

    likelihood: str
    is_integer: bool
    lower_bound: float

    @property
    def input_name(self) -> str:
        return self.likelihood

    def encode(self, column: ColumnValues) -> EncodedColumn:
        values = self._read_numeric_values(column)
        family = likelihoods.get(self.likelihood)
        is_invalid = family.find_invalid_values(values)
        if is_invalid is not None and is_invalid.any():
            expected = f"be {family.support} for the likelihood {self.likelihood!r}"
            received = f"{values[is_invalid][0]:g}"
            raise make_column_error(self.name, expected, received, family.remedy)
        return EncodedColumn(values[:, None], np.zeros(len(values)))

    def decode(self, encoded: np.ndarray, *, is_sample: bool) -> ColumnValues:
        values = np.maximum(encoded[:, 0].astype(float), self.lower_bound)
        return ColumnValues.from_complete(self.kind, values.round() if self.is_integer else values)

    def describe_model(self) -> tuple[str, str]:
        return self.likelihood, "own units"

    def to_config(self) -> Config:
        return {
            "model": "untransformed",
            **super().to_config(),
            "likelihood": self.likelihood,
            "is_integer": self.is_integer,
            "lower_bound": self.lower_bound,
        }


_CLASS_BY_CONFIG_NAME: dict[str, type[ColumnModel]] = {
    "excluded": ExcludedColumn,
    "categorical": CategoricalColumn,
    "numeric": NumericColumn,
    "untransformed": UntransformedColumn,
}


def deserialize_column_model(config: Config) -> ColumnModel:
    """Invert `ColumnModel.to_config`."""
    arguments = dict(config)
    model_class = _CLASS_BY_CONFIG_NAME[arguments.pop("model")]
    if model_class is NumericColumn:
        arguments["transform"] = ColumnTransform.from_config(arguments["transform"])
    return model_class(**arguments)


def infer_column_model(name: Hashable, column: ColumnValues, override: str | None) -> ColumnModel:
    """Validate a training column, and select and fit its model.

    Args:
        name: The column's label, or its index in an array.
        column: The training values.
        override: The user's entry in `columns`, or `None` to select the model from the values.
    """
    if override is not None:
        check_choice(f"columns[{name!r}]", override, OVERRIDES)
    observed = column.observed
    # The Krichevsky–Trofimov estimate for an event that never occurred in n trials.
    unseen_log_prob = -float(np.log(2 * len(observed) + 2))
    if not len(observed):
        return ExcludedColumn(name, column.kind, unseen_log_prob)
    _validate_training_column(name, column, override)

    is_numeric = column.kind in NUMERIC_KINDS
    is_declared = override == "category"
    is_constant_number = is_numeric and np.ptp(observed) == 0
    if is_declared or is_constant_number or (override is None and not is_numeric):
        labels = _collect_labels(name, column, is_declared=is_declared)
        return CategoricalColumn(name, column.kind, unseen_log_prob, labels, is_declared)

    if not is_numeric or (override in LIKELIHOOD_NAMES and column.kind != "number"):
        expected = f"hold numbers to be modelled as {override!r}"
        remedy = "Convert it to a numeric dtype, or change its entry in `columns`."
        raise make_column_error(name, expected, f"a {column.kind} column", remedy)
    if override in LIKELIHOOD_NAMES:
        return UntransformedColumn(
            name,
            column.kind,
            unseen_log_prob,
            likelihood=override,
            is_integer=not (observed % 1).any(),
            lower_bound=0.0 if observed.min() >= 0 else -np.inf,
        )
    transform = ColumnTransform.fit(observed, scale=override if override in SCALES else None)
    return NumericColumn(name, column.kind, unseen_log_prob, transform)


def _validate_training_column(name: Hashable, column: ColumnValues, override: str | None) -> None:
    if column.kind == "text" and override != "category":
        validation.check_text_column(name, column, require_numeric=override is not None)
    if column.kind in NUMERIC_KINDS:
        validation.check_finite(name, column.values)
    if override is None:
        validation.check_not_identifier(name, column)


def _collect_labels(
    name: Hashable, column: ColumnValues, *, is_declared: bool
) -> tuple[Hashable, ...]:
    """Return the validated classes of a training column, sorted by their string form."""
    labels = tuple(sorted(validation.count_labels(name, column), key=str))
    if len(labels) > MAX_CLASS_COUNT:
        expected = f"have at most {MAX_CLASS_COUNT:,} categories"
        remedy = f"Merge the rare categories, or pass `columns={{{name!r}: 'ignore'}}`."
        raise make_column_error(name, expected, f"{len(labels):,} categories", remedy)
    if not is_declared and column.kind not in NUMERIC_KINDS:
        validation.check_no_na_tokens(name, labels)
        validation.check_consistent_spelling(name, labels)
    return labels
