"""Detects columns whose dtype does not match their content, as after a misconfigured `read_csv`."""

import re
import unicodedata
from collections import Counter
from collections.abc import Collection, Hashable, Iterable, Mapping, Sequence

import numpy as np

from keras_pmd.tables.values import ColumnValues

MAX_MAGNITUDE = 1e100  # sums of squares stay finite in float64
MAX_NUMERIC_LABELS = 20  # up to this many distinct numbers may be class labels or codes
MAX_TEXT_LABELS = 10  # up to this many distinct strings are never treated as identifiers
# n random integers in a range r have about n² / (2r) ties, so this ratio implies about 20.
SERIAL_NUMBER_DENSITY = 40
MAX_EXAMPLE_COUNT = 3  # values quoted in an error message
MAX_EXAMPLE_LENGTH = 40  # characters of each

NA_TOKENS = {"?", "??", "-", "--", "–", "—", ".", "na", "n/a", "n.a.", "nan", "null", "<na>"}
SPREADSHEET_ERROR_PATTERN = re.compile(r"#(n/a|div/0!|value!|ref!|num!|null!|name\?)")
NUMBER_PATTERN = re.compile(
    r"[(<>]?[-+−]?\s?[$€£¥]?\s?[-+−]?(\d[\d.,'’\s]*|[.,]\d+)(e[-+]?\d+)?\s?[%$€£¥]?\)?"
)
NUMBER_WITH_UNIT_PATTERN = re.compile(NUMBER_PATTERN.pattern + r"[^\W\d]{1,7}")
TOTAL_ROW_PATTERN = re.compile(r"(grand )?totals?:?|sum:?")
_MONTH = r"(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\.?"
DATE_PATTERN = re.compile(
    rf"(\d{{1,4}}([-/.])\d{{1,2}}\2\d{{1,4}}|(19|20)\d\d[-/]\d\d"
    rf"|\d{{1,2}}[- /]{_MONTH}[- /,]+\d{{2,4}}"
    rf"|{_MONTH}[- ](\d{{1,2}},? )?\d{{2,4}}|\d{{1,2}}:\d\d)([t ,:].*)?"
)
IDENTIFIER_NAME_PATTERN = re.compile(
    r"(?i:(^|[_ .-])(id|key)$|^index$|^unnamed: \d+$|^$)|[a-z]I[dD]$"
)

type LabelCounts = Mapping[Hashable, int]


def make_column_error(name: Hashable, expected: str, received: str, remedy: str) -> ValueError:
    """Return the error for an invalid column. `expected` completes the phrase "must ..."."""
    return ValueError(f"Column {name!r} of `X` must {expected}. Received: {received}. {remedy}")


def count_labels(name: Hashable, column: ColumnValues) -> Counter[Hashable]:
    """Count each distinct observed value, and raise if one is not hashable."""
    try:
        return Counter(column.observed.tolist())
    except TypeError as error:
        raise TypeError(
            f"Each cell of the `X` argument must be a string, a number, a boolean or a date. "
            f"Received: {error}, in column {name!r}. Drop or unpack that column."
        ) from None


def check_separator(column_names: Sequence[Hashable]) -> None:
    """Raise if the header was read as one field, because the file has another separator."""
    if len(column_names) > 2:
        return
    separator = re.search(r"[;\t|]", str(column_names[0]))
    if separator:
        raise ValueError(
            f"`X` must have a column for each field. Received: a column named {column_names[0]!r}. "
            f"Read the file with `sep={separator[0]!r}`."
        )


def check_finite(name: Hashable, values: np.ndarray) -> None:
    """Raise if a value is infinite or exceeds `MAX_MAGNITUDE`. NaN is allowed."""
    is_too_large = np.abs(values) > MAX_MAGNITUDE
    if is_too_large.any():
        row = is_too_large.argmax()
        received = f"{values[row]:g} in row {row}"
        remedy = "Replace such values by NaN."
        raise make_column_error(name, "be finite, within ±1e100", received, remedy)


def check_text_column(name: Hashable, column: ColumnValues, *, require_numeric: bool) -> None:
    """Raise if a text column holds unparsed numbers or dates, or always if `require_numeric`."""
    all_counts = count_labels(name, column)
    na_tokens = _find_na_tokens(all_counts)
    counts = {label: count for label, count in all_counts.items() if label not in na_tokens}
    _check_no_unparsed_dates(name, counts, na_tokens)
    _check_no_unit_suffixes(name, counts)
    _check_no_total_row(name, column.observed, all_counts)
    _check_no_unparsed_numbers(name, counts, na_tokens, require_numeric=require_numeric)


def check_no_na_tokens(name: Hashable, labels: Collection[Hashable]) -> None:
    """Raise if a label is a common placeholder for a missing value."""
    na_tokens = _find_na_tokens(labels)
    if na_tokens:
        received = f"the text {_format_examples(na_tokens)}, which may denote a missing value"
        remedy = _append_override_hint(name, f"Read the file with `na_values={na_tokens!r}`.")
        raise make_column_error(name, "have empty cells for missing values", received, remedy)


def check_consistent_spelling(name: Hashable, labels: Iterable[Hashable]) -> None:
    """Raise if two labels are equal after normalization."""
    first_spellings: dict[str, Hashable] = {}
    for label in labels:
        first = first_spellings.setdefault(_normalize_label(label).rstrip("."), label)
        if first != label:
            received = (
                f"{first!r} and {label!r}, which differ only in case, whitespace or Unicode form"
            )
            remedy = _append_override_hint(name, "Normalize it with `.str.strip().str.lower()`.")
            raise make_column_error(name, "have one spelling for each category", received, remedy)


def check_training_spelling(
    name: Hashable,
    training_labels: Iterable[Hashable],
    unseen_labels: Iterable[Hashable],
    *,
    is_declared: bool,
) -> None:
    """Raise if an unseen label is a variant of a training label, which would be scored as rare.

    If `is_declared`, spelling is significant, and only a variant of another type is an error.
    """
    by_normal_form = {_normalize_label(label): label for label in training_labels}
    for label in unseen_labels:
        training_label = by_normal_form.get(_normalize_label(label), label)
        if training_label == label or (is_declared and type(training_label) is type(label)):
            continue
        received = (
            f"{label!r}, which differs from {training_label!r} only in case, whitespace or type"
        )
        remedy = f"Replace it by {training_label!r}."
        raise make_column_error(name, "spell its categories as in training", received, remedy)


def check_not_identifier(name: Hashable, column: ColumnValues) -> None:
    """Raise if a column holds row identifiers or free text."""
    observed = column.observed
    if column.kind == "number":
        distinct_count = len(np.unique(observed))
        is_identifier = _is_numeric_identifier(name, observed, distinct_count)
        override = "number"
    else:
        distinct_count = len(count_labels(name, column))
        is_mostly_distinct = distinct_count > max(MAX_TEXT_LABELS, len(observed) / 2)
        is_identifier = column.kind in ("text", "category") and is_mostly_distinct
        override = "category"
    if is_identifier:
        received = (
            f"{distinct_count:,} distinct values in {len(observed):,} rows, like an identifier or "
            "free text"
        )
        remedy = f"Drop it, make it the index, or pass `columns={{{name!r}: 'ignore'}}`."
        remedy = _append_override_hint(name, remedy, override)
        raise make_column_error(name, "be a numeric or categorical feature", received, remedy)


def _is_numeric_identifier(name: Hashable, values: np.ndarray, distinct_count: int) -> bool:
    if (values % 1).any():
        return False
    count = len(values)
    if distinct_count == count and count**2 > SERIAL_NUMBER_DENSITY * (np.ptp(values) + 1):
        return True
    has_identifier_name = IDENTIFIER_NAME_PATTERN.search(str(name)) is not None
    return has_identifier_name and distinct_count > max(MAX_NUMERIC_LABELS, count / 2)


def _check_no_unparsed_dates(
    name: Hashable, counts: LabelCounts, na_tokens: list[Hashable]
) -> None:
    dates = _find_majority_matches(counts, DATE_PATTERN)
    if not dates:
        return
    options = f"`parse_dates=[{name!r}]`, and a `date_format`"
    if na_tokens:
        options += f", `na_values={na_tokens!r}`"
    examples = _format_examples(dates[:1] + _find_mismatches(counts, DATE_PATTERN))
    received = f"dates or times as text, such as {examples}"
    remedy = _append_override_hint(name, f"Read the file with {options}.")
    raise make_column_error(name, "have a date or time type", received, remedy)


def _check_no_unit_suffixes(name: Hashable, counts: LabelCounts) -> None:
    amounts = _find_majority_matches(counts, NUMBER_WITH_UNIT_PATTERN)
    if len(amounts) > MAX_NUMERIC_LABELS:
        received = f"numbers with units, such as {_format_examples(amounts)}"
        remedy = "Remove the unit, and convert the column with `pandas.to_numeric`."
        remedy = _append_override_hint(name, remedy)
        raise make_column_error(name, "have a numeric type", received, remedy)


def _check_no_total_row(name: Hashable, observed: np.ndarray, counts: LabelCounts) -> None:
    if not len(observed):
        return
    last_label = observed[-1]
    if counts[last_label] == 1 and TOTAL_ROW_PATTERN.fullmatch(_normalize_label(last_label)):
        received = f"a last row labelled {last_label!r}"
        remedy = _append_override_hint(name, "Drop that row.")
        raise make_column_error(name, "contain no summary row", received, remedy)


def _check_no_unparsed_numbers(
    name: Hashable, counts: LabelCounts, na_tokens: list[Hashable], *, require_numeric: bool
) -> None:
    numbers = _find_majority_matches(counts, NUMBER_PATTERN)
    non_numbers = _find_mismatches(counts, NUMBER_PATTERN)
    is_categorical = not numbers or (not na_tokens and _is_ordinal_coding(numbers, non_numbers))
    if is_categorical and not require_numeric:
        return

    if na_tokens:
        remedy = f"Read the file with `na_values={na_tokens!r}`."
    elif any("," in _normalize_label(label) for label in numbers):
        remedy = "Read the file with `decimal=','` or `thousands=','`, whichever it uses."
    else:
        remedy = "Correct or clear the other cells, and convert it with `pandas.to_numeric`."
    if not require_numeric:
        remedy = _append_override_hint(name, remedy)
    # A number with a separator or a currency sign shows the cause better than a plain integer.
    formatted_first = sorted(numbers, key=lambda label: _normalize_label(label).isdigit())
    examples = _format_examples(na_tokens + non_numbers + formatted_first[:1])
    content = "numbers as text" if numbers else "text"
    raise make_column_error(name, "have a numeric type", f"{content}, such as {examples}", remedy)


def _is_ordinal_coding(numbers: list[Hashable], non_numbers: list[Hashable]) -> bool:
    """Return whether the labels are classes such as "1", "2" and "3+".

    A label without a digit indicates a repeated header, a note or a missing value instead.
    """
    return (
        len(numbers) <= MAX_NUMERIC_LABELS
        and all(_normalize_label(label).isdigit() for label in numbers)
        and all(re.search(r"\d", _normalize_label(label)) for label in non_numbers)
    )


def _normalize_label(label: object) -> str:
    """Return a form of `label` that ignores its case, whitespace, type and Unicode form."""
    if isinstance(label, float) and label.is_integer():
        label = int(label)
    return " ".join(unicodedata.normalize("NFKC", str(label)).casefold().split())


def _is_na_token(label: Hashable) -> bool:
    text = _normalize_label(label)
    return text in NA_TOKENS or SPREADSHEET_ERROR_PATTERN.fullmatch(text) is not None


def _find_na_tokens(labels: Collection[Hashable]) -> list[Hashable]:
    na_tokens = [label for label in labels if _is_na_token(label)]
    is_minus_sign = na_tokens == ["-"] and "+" in labels
    return [] if is_minus_sign else na_tokens


def _find_majority_matches(counts: LabelCounts, pattern: re.Pattern[str]) -> list[Hashable]:
    """Return the labels that match `pattern` if they cover most rows, and otherwise none."""
    matches = [label for label in counts if pattern.fullmatch(_normalize_label(label))]
    is_majority = 2 * sum(counts[label] for label in matches) > sum(counts.values())
    return matches if is_majority else []


def _find_mismatches(labels: Iterable[Hashable], pattern: re.Pattern[str]) -> list[Hashable]:
    return [label for label in labels if not pattern.fullmatch(_normalize_label(label))]


def _format_examples(labels: Sequence[Hashable]) -> str:
    return ", ".join(repr(label)[:MAX_EXAMPLE_LENGTH] for label in labels[:MAX_EXAMPLE_COUNT])


def _append_override_hint(name: Hashable, remedy: str, override: str = "category") -> str:
    return f"{remedy} To model the column unchanged, pass `columns={{{name!r}: {override!r}}}`."
