"""Observations with known quantities or groups, and their validation."""

from dataclasses import dataclass, fields
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from keras_pmd._arrays import Data, to_dense
from keras_pmd._data.conversion import as_array, as_arrays
from keras_pmd._data.validation import MAX_MAGNITUDE, BatchValidator
from keras_pmd.almond.arrays import Array, IndexArray, compute_qr_triangle
from keras_pmd.almond.data.blocks import GroupBucket, bucket_groups
from keras_pmd.distributions.likelihoods import Binomial, Family, Gaussian
from keras_pmd.distributions.likelihoods.counts import RateFamily

MIN_EXAMPLES = 5
RANK_TOLERANCE = 1e-12  # the fraction of a column's norm that must lie outside earlier columns

# The likelihood that each known quantity requires.
_REQUIRED_LIKELIHOODS: dict[str, type] = {
    "scale": Gaussian,
    "total_count": Binomial,
    "exposure": RateFamily,
}


@dataclass(frozen=True, eq=False)
class Observations:
    """x with the known quantities of each row. Every method of `ALMOND` accepts it in place of x.

    With `groups`, `fixed` or `random` it defines a mixed model: the likelihood's mean is
    link⁻¹(fixed · β + random · U), with one U for each group.

    Attributes:
        x: `(n,)` or `(n, p)`; one column in a mixed model.
        scale: For a Gaussian likelihood, a factor of its scale, such as a standard error.
        total_count: For a binomial likelihood, the number of trials.
        exposure: For a Poisson or negative binomial likelihood, a factor of the rate.
        groups: A label for each row; by default each row is a group. Results are in the order
            of `numpy.unique(groups)`.
        fixed: `(n, k)` covariates of the fixed effects β. No intercept is added.
        random: `(n, q)` covariates of the random effects U; a column of ones by default.

    Example:
        >>> estimates = [0.9, -0.2, 1.7, 0.4, 2.5]
        >>> studies = pmd.Observations(estimates, scale=[0.3, 0.5, 0.2, 0.4, 0.6])
        >>> history = pmd.ALMOND(transform="linear").fit(studies)
    """

    x: Data
    scale: Data = None
    total_count: Data = None
    exposure: Data = None
    groups: Data = None
    fixed: Data = None
    random: Data = None


class DataLayout(NamedTuple):
    """The structure of the training data, which later data must match."""

    num_columns: int
    known_quantity: str | None  # "scale", "total_count" or "exposure"
    num_fixed: int
    num_random: int  # 0 unless it is a mixed model

    @property
    def is_mixed(self) -> bool:
        return self.num_random > 0

    @property
    def output_dim(self) -> int:
        """q, the length of U."""
        return self.num_random or self.num_columns


class ObservationTable(NamedTuple):
    """Validated observations in float64. The fields after `known_values` are a mixed model's."""

    layout: DataLayout
    x: Array  # (n, p)
    known_values: Array | None  # (n, p) or (n, 1)
    fixed: Array = np.zeros((0, 0))  # (n, k)
    random: Array = np.zeros((0, 0))  # (n, q)
    buckets: tuple[GroupBucket, ...] = ()
    group_labels: np.ndarray | None = None  # `None` if each row is a group

    @property
    def num_examples(self) -> int:
        return len(self.x if self.group_labels is None else self.group_labels)


def get_arguments(data: Data) -> dict[str, Data]:
    """Return the given fields of an `Observations` by name, or `{"x": data}` for other data."""
    if not isinstance(data, Observations):
        return {"x": data}
    values = {field.name: getattr(data, field.name) for field in fields(data)}
    return {name: value for name, value in values.items() if name == "x" or value is not None}


def convert_observations(data: Data, likelihood: Family, allow_missing: bool) -> ObservationTable:
    """Validate an array or an `Observations`, and convert it to float64 arrays."""
    arguments = get_arguments(data)
    _check_row_order(arguments)
    x = _convert_matrix("x", arguments["x"])
    known_quantity = _find_known_quantity(arguments, likelihood)
    known_values = None
    if known_quantity is not None:
        known_values = _convert_known_values(known_quantity, arguments[known_quantity], x)
    trials = known_values if known_quantity == "total_count" else None
    _check_support(x, trials, likelihood, allow_missing)
    table = ObservationTable(DataLayout(x.shape[1], known_quantity, 0, 0), x, known_values)
    if arguments.keys() & {"groups", "fixed", "random"}:
        return _add_mixed_design(table, arguments)
    return table


def check_example_count(num_examples: int) -> None:
    if num_examples < MIN_EXAMPLES:
        raise ValueError(
            f"`x` must have at least {MIN_EXAMPLES} rows, or groups, to estimate a distribution. "
            f"Received: {num_examples}. Pass one row for each example."
        )


def check_identifiable(table: ObservationTable, column_names: dict[str, list[str]]) -> None:
    """Raise if a column of x is never observed, or if a design matrix is rank deficient.

    Args:
        table: The training data.
        column_names: The column names of each argument that was a DataFrame.
    """
    is_observed = ~np.isnan(table.x)
    if not is_observed.any(0).all():
        raise ValueError(
            "`x` must have an observed value in each column. Received: only NaN in column "
            f"{is_observed.any(0).argmin()}. Drop that column."
        )
    for name, design in (("fixed", table.fixed), ("random", table.random)):
        column = _find_dependent_column(design[is_observed[:, 0]]) if design.size else None
        if column is not None:
            label = column_names[name][column] if name in column_names else column
            raise ValueError(
                f"`{name}` must have full column rank for its effects to be identifiable. "
                f"Received: a rank deficient design, whose column {label!r} is zero or a linear "
                "combination of earlier columns. Drop that column; with an intercept, use "
                "`pandas.get_dummies(..., drop_first=True)`."
            )


def _find_dependent_column(design: Array) -> int | None:
    """Return the index of the first column that lies in the span of earlier columns."""
    triangle = compute_qr_triangle(design)
    residual_norms = np.zeros(design.shape[1])
    residual_norms[: len(triangle)] = np.abs(np.diag(triangle))
    is_dependent = residual_norms <= RANK_TOLERANCE * np.linalg.norm(triangle, axis=0)
    return int(is_dependent.argmax()) if is_dependent.any() else None


def _add_mixed_design(table: ObservationTable, arguments: dict[str, Data]) -> ObservationTable:
    num_rows, num_columns = table.x.shape
    if num_columns != 1:
        raise ValueError(
            f"`x` must be one column in a mixed model. Received: {num_columns} columns. Pass one "
            "row for each observation, and identify related rows with `groups`."
        )
    fixed = np.zeros((num_rows, 0))
    if "fixed" in arguments:
        fixed = _convert_covariates("fixed", arguments["fixed"], num_rows)
    random = _convert_covariates("random", arguments.get("random", np.ones(num_rows)), num_rows)
    group_labels = None
    group_indices = np.arange(num_rows)
    if "groups" in arguments:
        group_labels, group_indices = _encode_groups(arguments["groups"], num_rows)
    return table._replace(
        layout=table.layout._replace(num_fixed=fixed.shape[1], num_random=random.shape[1]),
        fixed=fixed,
        random=random,
        buckets=tuple(bucket_groups(group_indices)),
        group_labels=group_labels,
    )


def _convert_matrix(name: str, values: Data, num_rows: int | None = None) -> Array:
    dtype = getattr(values, "dtype", None)
    if hasattr(values, "iloc") and isinstance(dtype, np.dtype) and dtype.kind in "biuf":
        values = values.to_numpy()  # a numeric pandas Series; much faster than through narwhals
    array = as_array(name, values, "float64")
    if not (isinstance(array, np.ndarray) and array.ndim and array.size):
        array = to_dense(as_arrays(name, array, dtype="float64"))
    if num_rows not in (None, len(array)) or not array.size:
        raise ValueError(
            f"`{name}` must have at least one column, and a row for each row of `x`. Received: "
            f"shape {array.shape}."
        )
    return array.reshape(len(array), -1)


def _convert_covariates(name: str, values: Data, num_rows: int) -> Array:
    array = _convert_matrix(name, values, num_rows)
    is_finite = np.isfinite(array)
    if not is_finite.all():
        raise ValueError(
            f"`{name}` must be finite, with no NaN. Received: {array[~is_finite][0]:g} in row "
            f"{is_finite.all(1).argmin()}. Impute or drop such rows."
        )
    return array


def _check_support(x: Array, trials: Array | None, likelihood: Family, allow_missing: bool) -> None:
    if trials is None:
        is_outside_support = likelihood.find_invalid_values(x)
    else:
        is_outside_support = (x < 0) | (x > trials) | (x % 1 > 0)
    is_in_range = (np.abs(x) <= MAX_MAGNITUDE) | (allow_missing & np.isnan(x))
    if is_in_range.all() and not np.any(is_outside_support):
        return
    # Constructing a validator takes as long as a small fit, so it only formats the error.
    validator = BatchValidator(likelihood if trials is None else Binomial(trials), allow_missing)
    validator.raise_first_violation(validator.find_violations(x))


def _check_row_order(arguments: dict[str, Data]) -> None:
    """Raise for pandas objects with permuted indexes, because rows are matched by position."""
    indexes = [(name, value.index) for name, value in arguments.items() if hasattr(value, "iloc")]
    for (previous_name, previous), (name, index) in pairwise(indexes):
        if (
            len(index) == len(previous)
            and not index.equals(previous)
            and index.isin(previous).all()
        ):
            raise ValueError(
                f"`{name}` must have its rows in the order of `{previous_name}`. Received: the "
                f"same index in another order. Pass `{name}.loc[{previous_name}.index]`, or arrays "
                "if rows match by position."
            )


def _find_known_quantity(arguments: dict[str, Data], likelihood: Family) -> str | None:
    names = [name for name in _REQUIRED_LIKELIHOODS if name in arguments]
    for name in names:
        if not isinstance(likelihood, _REQUIRED_LIKELIHOODS[name]):
            raise ValueError(
                "`scale` needs a Gaussian likelihood, `total_count` a binomial likelihood, and "
                f"`exposure` a likelihood for rates. Received: `{name}` with "
                f"{type(likelihood).__name__}. Remove `{name}`, or change `likelihood`."
            )
    return names[0] if names else None


def _convert_known_values(name: str, values: Data, x: Array) -> Array:
    """Convert a known quantity to the shape of x, with 1 where x is missing."""
    array = _convert_matrix(
        name, np.full(len(x), values) if np.isscalar(values) else values, len(x)
    )
    if array.shape[1] not in (1, x.shape[1]):
        raise ValueError(
            f"`{name}` must have one column, or the shape of `x`, {x.shape}. Received: shape "
            f"{array.shape}."
        )
    array = np.where(np.isnan(x), 1, array)
    is_valid = np.isfinite(array) & (array > 0)
    expected = "positive and finite"
    if name == "total_count" and is_valid.all():
        is_valid = array % 1 == 0
        expected = "whole numbers"
    if not is_valid.all():
        raise ValueError(
            f"`{name}` must be {expected}. Received: {array[~is_valid][0]:g} in row "
            f"{is_valid.all(1).argmin()}. Drop such rows."
        )
    return array


def _encode_groups(groups: Data, num_rows: int) -> tuple[np.ndarray, IndexArray]:
    """Return the sorted distinct labels, and each row's index into them."""
    labels = np.asarray(list(groups.values()) if isinstance(groups, dict) else groups)
    if labels.ndim == 2 and num_rows in labels.shape and labels.size > num_rows:
        raise ValueError(
            "`groups` must be one grouping factor; crossed and nested random effects are not "
            f"supported. Received: {labels.size // num_rows} factors. Keep one, and put the "
            "others in `fixed` as indicator columns."
        )
    labels = labels.ravel()
    try:
        if len(labels) == num_rows and not (labels != labels).any():
            return np.unique(labels, return_inverse=True)
    except TypeError:  # `pandas.NA` has no truth value, and labels of mixed types have no order
        pass
    raise ValueError(
        f"`groups` must hold {num_rows} labels of one type, with none missing. Received: "
        f"{len(labels)} values of dtype {labels.dtype}. Drop the rows without a group."
    )
