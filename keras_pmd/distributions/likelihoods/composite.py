"""Likelihoods that combine others: one for each decoder output, or for each group of columns."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import islice
from typing import Self

import numpy as np
from keras import tree

from keras_pmd._arrays import Config, Data, Nest, Tensor, get_namespace
from keras_pmd._data.frames import as_frame
from keras_pmd._saving.serialization import is_config, register, serialize
from keras_pmd.distributions.likelihoods.base import Likelihood, LikelihoodPart
from keras_pmd.distributions.likelihoods.lookup import resolve_likelihood

type Spec = "Likelihood | str | Callable[..., Tensor] | Sequence[Spec] | Mapping[str, Spec]"

# The subjects of the error messages of `split_members`.
_X_NAME = "`x`"
_OUTPUT_NAME = "The decoder's output"


class _CompositeLikelihood(Likelihood):
    """The product of the likelihoods in `members`, each of which models a subset of `x`."""

    members: list[Likelihood]

    def split_members(self, name: str, nest: Nest) -> list[Nest]:
        """Split `nest` into one value for each member. `name` describes it in error messages."""
        raise NotImplementedError

    def merge_members(self, values: list[Nest]) -> Nest:
        """Combine `values`, one for each member, into the structure of `x`."""
        raise NotImplementedError

    def _merge_outputs(self, values: list[Nest]) -> Nest:
        """Combine the members' outputs or means into a structure that `split_members` accepts."""
        return self.merge_members(values)

    def _zip_members(self, name: str, nest: Nest) -> Iterator[tuple[Likelihood, Nest]]:
        return zip(self.members, self.split_members(name, nest), strict=True)

    def _zip_members_with_data(
        self, x: Nest, output: Nest
    ) -> Iterator[tuple[Likelihood, Nest, Nest]]:
        """Yield each member with its data and its output. Either argument may be `None`."""
        placeholders = [None] * len(self.members)
        inputs = placeholders if x is None else self.split_members(_X_NAME, x)
        outputs = placeholders if output is None else self.split_members(_OUTPUT_NAME, output)
        return zip(self.members, inputs, outputs, strict=True)

    def split_parts(self, x: Nest, output: Nest) -> list[LikelihoodPart]:
        parts = []
        for member, member_x, member_output in self._zip_members_with_data(x, output):
            parts += member.split_parts(member_x, member_output)
        return parts

    def join_parts(self, values: list[Tensor]) -> Nest:
        remaining_values = iter(values)
        joined = []
        for member in self.members:
            num_parts = len(member.get_families())
            joined.append(member.join_parts(list(islice(remaining_values, num_parts))))
        return self.merge_members(joined)

    def mean(self, output: Nest) -> Nest:
        pairs = self._zip_members(_OUTPUT_NAME, output)
        return self._merge_outputs([member.mean(value) for member, value in pairs])

    def compute_point_estimate(self, mean: Nest) -> Nest:
        pairs = self._zip_members(_OUTPUT_NAME, mean)
        return self.merge_members([member.compute_point_estimate(value) for member, value in pairs])

    def condition_on_observed(self, x: Nest, output: Nest) -> Nest:
        outputs = [
            member.condition_on_observed(member_x, member_output)
            for member, member_x, member_output in self._zip_members_with_data(x, output)
        ]
        return self._merge_outputs(outputs)

    def build_for_data(self, x: Nest) -> int:
        self.built = True
        return sum(member.build_for_data(value) for member, value in self._zip_members(_X_NAME, x))


@register
class Outputs(_CompositeLikelihood):
    """A list or dict of likelihoods, for `x` and a decoder output with the same structure.

    Args:
        likelihoods: A name, a `Likelihood` or a function for each array.

    Example:
        >>> both = pmd.likelihoods.Outputs({"image": "bernoulli", "size": "gaussian"})
    """

    def __init__(self, likelihoods: Sequence[Spec] | Mapping[str, Spec], **kwargs: object) -> None:
        super().__init__(**kwargs)
        self.keys: list[str] | None = None
        if isinstance(likelihoods, Mapping):
            self.keys = sorted(likelihoods)
            likelihoods = [likelihoods[key] for key in self.keys]
        self.members = [get(likelihood) for likelihood in likelihoods]

    def split_members(self, name: str, nest: Nest) -> list[Nest]:
        if self.keys:
            if isinstance(nest, Mapping) and sorted(nest) == list(self.keys):
                return [nest[key] for key in self.keys]
            expected = f"dict with keys {self.keys}"
        else:
            if isinstance(nest, list | tuple) and len(nest) == len(self.members):
                return list(nest)
            expected = f"list of {len(self.members)} arrays"
        shapes = tree.map_structure(lambda array: getattr(array, "shape", array), nest)
        raise ValueError(
            f"{name} must be a {expected}, matching the likelihoods. Received: {shapes}."
        )

    def merge_members(self, values: list[Nest]) -> Nest:
        return dict(zip(self.keys, values, strict=True)) if self.keys else values

    def resolve_column_names(self, x: Data) -> None:
        for member, member_x in self._zip_members(_X_NAME, x):
            member.resolve_column_names(member_x)

    def clone(self) -> Self:
        return type(self)(self.merge_members([member.clone() for member in self.members]))

    def has_uniform_support(self) -> bool:
        return all(member.has_uniform_support() for member in self.members)

    def has_class_axis(self) -> Nest:
        return self.merge_members([member.has_class_axis() for member in self.members])

    def format_mean(self, mean: Nest) -> Nest:
        pairs = self._zip_members(_OUTPUT_NAME, mean)
        return self.merge_members([member.format_mean(value) for member, value in pairs])

    def get_config(self) -> Config:
        members = self.merge_members([serialize(member) for member in self.members])
        return {**super().get_config(), "likelihoods": members}


@register
class Columns(_CompositeLikelihood):
    """A likelihood for each group of a table's columns.

    The decoder returns one array shaped like the table, or a list with one output for each group.

    Args:
        groups: Pairs `(likelihood, columns)`. The columns are zero-based indices, or names if the
            model is fitted on DataFrames. Each column belongs to exactly one group. A categorical
            group consists of one-hot columns, or of one label column whose output has a value for
            each class.

    Example:
        >>> table = pmd.likelihoods.Columns([("bernoulli", range(10)), ("gaussian", [10, 11])])
        >>> vae = pmd.PMDVAE(encoder, decoder, table)
    """

    def __init__(
        self, groups: Sequence[tuple[Spec, Sequence[int | str]]], **kwargs: object
    ) -> None:
        super().__init__(**kwargs)
        self.members = [get(likelihood) for likelihood, _ in groups]
        self.columns = [np.atleast_1d(np.array(columns)) for _, columns in groups]
        self.has_unresolved_names = any(columns.dtype.kind in "OU" for columns in self.columns)
        if not self.has_unresolved_names:
            self.order = _compute_column_order(self.columns)

    def resolve_column_names(self, x: Data) -> None:
        if not self.has_unresolved_names:
            return
        names = [str(name) for name in getattr(as_frame(x), "columns", ())]
        expected_names = np.concatenate(self.columns).tolist()
        if sorted(names) != sorted(expected_names):
            raise ValueError(
                "`x` must be a DataFrame that has each column in `groups` exactly once: "
                f"{expected_names}. Received: {names or 'no column names'}. For arrays, give the "
                "groups indices instead of names."
            )
        self.columns = [np.array([names.index(name) for name in group]) for group in self.columns]
        self.has_unresolved_names = False
        self.order = _compute_column_order(self.columns)

    def clone(self) -> Self:
        groups = zip(self.members, self.columns, strict=True)
        return type(self)([(member.clone(), columns.tolist()) for member, columns in groups])

    def split_members(self, name: str, nest: Nest) -> list[Nest]:
        self.resolve_column_names(nest)
        if isinstance(nest, list | tuple) and len(nest) == len(self.members):
            return list(nest)
        if tree.is_nested(nest) or nest.shape[-1] != len(self.order):
            shapes = tree.map_structure(lambda array: tuple(array.shape), nest)
            raise ValueError(
                f"{name} must have the {len(self.order)} columns that `groups` lists. "
                f"Received: shape {shapes}."
            )
        return [get_namespace(nest).take(nest, columns, axis=-1) for columns in self.columns]

    def merge_members(self, values: list[Nest]) -> Nest:
        xp = get_namespace(*values)
        return xp.take(xp.concatenate(values, axis=-1), self.order, axis=-1)

    def _merge_outputs(self, values: list[Nest]) -> Nest:
        # Keep a list, because the K class probabilities of a label do not fit in its one column.
        return values

    def format_mean(self, mean: Nest) -> Nest:
        values = []
        for member, member_mean in zip(self.members, mean, strict=True):
            has_labels = bool(getattr(member, "num_labels", None))
            values.append(member.compute_point_estimate(member_mean) if has_labels else member_mean)
        return self.merge_members(values)

    def get_config(self) -> Config:
        groups = [
            [serialize(member), columns.tolist()]
            for member, columns in zip(self.members, self.columns, strict=True)
        ]
        return {**super().get_config(), "groups": groups}


def _compute_column_order(column_groups: list[np.ndarray]) -> np.ndarray:
    """Return the permutation from the concatenated groups to the table's column order."""
    indices = np.concatenate(column_groups)
    if indices.dtype.kind != "i" or (np.sort(indices) != np.arange(len(indices))).any():
        raise ValueError(
            "`groups` must list each column exactly once, by zero-based index or by name. "
            f"Received: columns {[group.tolist() for group in column_groups]}."
        )
    return np.argsort(indices)


def get(likelihood: Spec) -> Likelihood:
    """Convert `likelihood` to a `Likelihood`.

    Args:
        likelihood: A name, a `Likelihood` instance or subclass, a function as in `Custom`, a
            serialized config, or a list or dict of these.

    Returns:
        The likelihood. A list or dict becomes an `Outputs`.
    """
    if isinstance(likelihood, list | tuple | dict) and not is_config(likelihood):
        return Outputs(likelihood)
    return resolve_likelihood(likelihood)
