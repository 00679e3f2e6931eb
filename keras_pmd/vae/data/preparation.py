"""Converts and validates the data arguments of a PMDVAE's methods. Nothing here mutates a model."""

import dataclasses
from collections.abc import Iterator

import numpy as np
from keras import tree

from keras_pmd._arrays import Data, Nest, count_rows, map_arrays, take_rows, to_dense
from keras_pmd._data.batching import RawBatch, peek_first_batch
from keras_pmd._data.columns import ColumnRecord
from keras_pmd._data.conversion import (
    as_arrays,
    describe_structure,
    is_sparse,
    is_stream,
    iterate_chunks,
    pack_stored_values,
)
from keras_pmd._data.validation import Violation
from keras_pmd.vae.data.sample_weights import align_sample_weight
from keras_pmd.vae.data.spec import TARGET_NAME, DataSpec, is_target_present

COMPARED_ROWS = 256  # A sample of this size is enough to distinguish a noisy x from its target.


@dataclasses.dataclass(frozen=True)
class TrainingData:
    """Converted and validated data. For a stream, the arrays hold only the first batch.

    Attributes:
        inputs: The model's input; each array is `(n, ...)`, and may be sparse.
        y: The target, or `None` if the model reconstructs x.
        sample_weight: The weights, `(n, ...)`, or `None`.
        columns: The column names of the DataFrames that `inputs` came from.
        stream: The whole stream, including its first batch, or `None` for in-memory data.
    """

    inputs: Nest
    y: Nest = None
    sample_weight: Nest = None
    columns: ColumnRecord = dataclasses.field(default_factory=ColumnRecord)
    stream: Data = None

    @property
    def row_count(self) -> int:
        return count_rows(self.inputs)

    def select_rows(self, rows: slice | np.ndarray) -> TrainingData:
        """Return the data of the given `rows`."""
        inputs, y, sample_weight = take_rows([self.inputs, self.y, self.sample_weight], rows)
        return dataclasses.replace(self, inputs=inputs, y=y, sample_weight=sample_weight)

    def to_tuple(self) -> tuple[Nest, ...]:
        """Return the arrays as a Keras batch, with `()` for an absent `y`."""
        y = () if self.y is None else self.y
        if self.sample_weight is None:
            return self.inputs, y
        return self.inputs, y, self.sample_weight


def prepare_data(
    spec: DataSpec, x: Data, y: Data = None, sample_weight: Data = None
) -> TrainingData:
    """Convert and validate the data of `fit` or `evaluate`: arrays, or a stream's first batch."""
    if not is_stream(x):
        return prepare_arrays(spec, x, y, sample_weight)
    check_stream_arguments(y, sample_weight)
    first_batch, stream = peek_first_batch(x)
    return dataclasses.replace(prepare_arrays(spec, *first_batch), stream=stream)


def prepare_arrays(
    spec: DataSpec, x: Data, y: Data = None, sample_weight: Data = None
) -> TrainingData:
    """Convert and validate in-memory data."""
    data = convert_arrays(spec, x, None if y is x else y, sample_weight)
    _check_row_count("y", data.y, data.row_count)
    _check_row_count("sample_weight", data.sample_weight, data.row_count)
    _validate_values(spec, data.inputs, data.y, check_support=True)
    if data.sample_weight is not None:
        weights = align_sample_weight(data.sample_weight, spec.x_example)
        violations = spec.validator.find_violations(None, support=False, weights=weights)
        spec.validator.raise_first_violation(violations)
    return data


def prepare_validation(
    spec: DataSpec, data: TrainingData, validation_data: Data, validation_split: float
) -> tuple[TrainingData, TrainingData | None]:
    """Return the training data and the validation data, if any, for the arguments of `fit`."""
    if validation_data is not None:
        return data, prepare_data(spec, *_unpack_validation_data(spec, validation_data))
    if validation_split and data.stream is None:  # Keras rejects the split of a stream.
        return _hold_out_rows(data, validation_split)
    return data, None


def prepare_inputs(spec: DataSpec, x: Data, check_support: bool) -> Nest:
    """Convert and validate a query's input, with `check_support` against the likelihood too."""
    inputs = convert_arrays(spec, x).inputs
    _validate_values(spec, inputs, None, check_support)
    return inputs


def prepare_condition(spec: DataSpec, condition: Data, row_count: int) -> Nest:
    """Convert and validate a `condition`, and broadcast a single row to `row_count` rows."""
    example = spec.condition_example
    if example is None:
        if condition is None:
            return None
        raise ValueError(
            "`condition` must be `None` for an unconditional model. Received: "
            f"{describe_structure(condition)}."
        )
    if condition is None:
        raise ValueError(
            "`condition` must be given for a conditional model, with rows of shape "
            f"{tree.map_structure(lambda a: a.shape[1:], example)}. Received: condition=None."
        )
    if isinstance(example, dict) and len(example) == 1 and not isinstance(condition, dict):
        condition = dict.fromkeys(example, condition)
    spec.columns.check_names("condition", condition, "condition")
    rows = as_arrays("condition", condition, example)
    if count_rows(rows) not in (1, row_count):
        raise ValueError(
            f"`condition` must have 1 or {row_count} rows. Received: {count_rows(rows)} rows."
        )
    # The checks take a whole input, so x is represented by the example's zeros.
    inputs = replace_arrays(spec.example, example, rows)
    spec.validator.raise_first_violation(spec.find_input_violations(inputs))
    return map_arrays(lambda a: np.broadcast_to(a, (row_count, *a.shape[1:])), rows)


def convert_arrays(
    spec: DataSpec, x: Data, y: Data = None, sample_weight: Data = None
) -> TrainingData:
    """Convert in-memory data, and check its shapes and column names but not its values."""
    inputs = as_arrays("x", x, spec.example, lazy=True)
    columns = ColumnRecord()
    raw_x, raw_condition = spec.split_inputs(x)
    for argument, part, path in (("x", raw_x, ""), ("condition", raw_condition, "condition")):
        spec.columns.check_names(argument, part, path)
        columns.record_names(part, path)
    target = None
    if is_target_present(y):
        spec.columns.check_names("y", y)
        target = as_arrays(TARGET_NAME, y, spec.x_example, lazy=True)
    if sample_weight is not None:
        sample_weight = as_arrays("sample_weight", sample_weight)
    return TrainingData(inputs, target, sample_weight, columns)


def replace_arrays(nest: Nest, old_arrays: Nest, new_arrays: Nest) -> Nest:
    """Return `nest` with each of `old_arrays`, matched by identity, replaced from `new_arrays`."""
    pairs = zip(tree.flatten(old_arrays), tree.flatten(new_arrays), strict=True)
    replacements = {id(old): new for old, new in pairs}
    return map_arrays(lambda array: replacements.get(id(array), array), nest)


def has_distinct_target(spec: DataSpec, data: TrainingData) -> bool:
    """Return whether `data` has a `y` that differs from x, as in denoising."""
    if data.y is None:
        return False
    sample = data.select_rows(slice(None, None, max(1, data.row_count // COMPARED_ROWS)))
    x, _ = spec.split_inputs(sample.inputs)
    pairs = zip(tree.flatten(to_dense(x)), tree.flatten(to_dense(sample.y)), strict=True)
    return not all(np.array_equal(values, target, equal_nan=True) for values, target in pairs)


def check_stream_arguments(y: Data, sample_weight: Data) -> None:
    """Raise if `y` or `sample_weight` accompanies a stream."""
    for name, value in (("y", y), ("sample_weight", sample_weight)):
        if value is not None:
            raise ValueError(
                f"`{name}` must be `None` when `x` is a stream. Received: "
                f"{describe_structure(value)}. Have the stream yield (x, y) or "
                "(x, y, sample_weight)."
            )


def check_class_weight(class_weight: object) -> None:
    """Raise unless `class_weight` is `None`."""
    if class_weight is not None:
        raise ValueError(
            "`class_weight` must be `None`, because a VAE has no classes. Received: "
            f"class_weight={class_weight}. Pass each row's class weight in `sample_weight`."
        )


def _unpack_validation_data(spec: DataSpec, validation_data: Data) -> RawBatch:
    """Interpret `validation_data` as `(x, y, sample_weight)`, unless it is structured like x."""
    if not isinstance(validation_data, list | tuple):
        return RawBatch(validation_data)
    if isinstance(spec.example, list | tuple) and len(validation_data) == len(spec.example):
        # In `(x, y)`, the x of a model with several inputs would be nested.
        is_flat = not tree.is_nested(validation_data[0])
        is_nested_input = tree.is_nested(spec.example[0]) and isinstance(validation_data, list)
        if is_flat or is_nested_input:
            return RawBatch(validation_data)
    if not 1 <= len(validation_data) <= 3:
        raise ValueError(
            "`validation_data` must be x, (x, y) or (x, y, sample_weight). Received: "
            f"{describe_structure(validation_data)}."
        )
    return RawBatch(*validation_data)


def _hold_out_rows(data: TrainingData, fraction: float) -> tuple[TrainingData, TrainingData]:
    """Return the training rows and the last `fraction` of the rows, like `validation_split`."""
    train_count = int(data.row_count * (1 - fraction))
    if not 0 < train_count < data.row_count:
        raise ValueError(
            "`validation_split` must leave rows for both training and validation. Received: "
            f"validation_split={fraction}, for {data.row_count} rows. Pass a fraction between 0 "
            "and 1, or more rows."
        )
    return data.select_rows(slice(train_count)), data.select_rows(slice(train_count, None))


def _check_row_count(name: str, arrays: Nest, expected: int) -> None:
    if arrays is not None and count_rows(arrays) != expected:
        raise ValueError(
            f"`{name}` must have as many rows as `x`, {expected}. Received: "
            f"{count_rows(arrays)} rows."
        )


def _validate_values(spec: DataSpec, inputs: Nest, y: Nest, check_support: bool) -> None:
    """Raise for the first invalid value, in one chunked pass over `inputs` and `y`."""
    can_pack = any(map(is_sparse, tree.flatten([inputs, y]))) and spec.has_uniform_constraints
    for first_row, chunk in iterate_chunks([inputs, y], as_stored=can_pack):
        if can_pack:
            # Packing loses the row indices, so a chunk with an invalid value is checked again.
            packed_inputs, packed_y = map_arrays(pack_stored_values, chunk)
            violations = _find_violations(spec, packed_inputs, packed_y, check_support)
            with np.errstate(invalid="ignore"):
                if not any(violation.mask.any() for violation in violations):
                    continue
        for offset, (input_rows, y_rows) in iterate_chunks(chunk):
            violations = _find_violations(spec, input_rows, y_rows, check_support)
            spec.validator.raise_first_violation(violations, first_row + offset)


def _find_violations(
    spec: DataSpec, inputs: Nest, y: Nest, check_support: bool
) -> Iterator[Violation]:
    yield from spec.find_input_violations(inputs)
    if y is not None:
        yield from spec.validator.find_violations(spec.get_target(inputs, y))
    elif check_support:
        yield from spec.validator.find_support_violations(spec.get_target(inputs))
