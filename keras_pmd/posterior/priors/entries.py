"""Parses and validates the `prior` argument, entry by entry."""

import inspect
from collections.abc import Callable, Collection, Mapping
from math import prod
from typing import NamedTuple

import numpy as np

from keras_pmd._checks import check_count
from keras_pmd.distributions import priors, tfp
from keras_pmd.posterior.priors.adapters import PriorAdapter, PriorSource, adapt_prior
from keras_pmd.posterior.priors.layout import UNNAMED_KEY

MAX_PARAMETERS = 2000
NUM_PILOT_DRAWS = 509  # an unlikely parameter length, so an axis of this size indexes particles


class PriorEntry(NamedTuple):
    """One named parameter of the prior.

    Attributes:
        name: The key in the prior's dict.
        label: The name in error messages.
        adapter: The distribution. For a dependent entry it is conditioned on the pilot draws of
            the parents, so only its shape, flags and types are valid for other values.
        factory: For a dependent entry, maps the parents' values, by keyword, to a distribution.
        parents: The names of the earlier entries that `factory` takes.
        shape: The shape of one value.
        value_slice: The entry's position in the vector of values.
        point_slice: The entry's position in the unconstrained vector.
    """

    name: str
    label: str
    adapter: PriorAdapter
    factory: Callable[..., PriorSource] | None
    parents: tuple[str, ...]
    shape: tuple[int, ...]
    value_slice: slice
    point_slice: slice

    def reshape_as_argument(self, values: np.ndarray) -> np.ndarray:
        """Convert `(m, size)` to the shape that a factory receives, `(m, 1)` for a scalar."""
        return values.reshape(-1, *(self.shape or (1,)))


@np.errstate(all="ignore")
def parse_prior(prior: PriorSource, dtype: str) -> list[PriorEntry]:
    """Convert a distribution, or a dict of distributions and functions, to its entries.

    Draws from the earlier entries determine the shape and the support of each dependent entry.
    """
    is_named = isinstance(prior, Mapping)
    sources = prior if is_named else {UNNAMED_KEY: prior}
    _validate_sources(sources, is_named=is_named)
    rng = np.random.default_rng(0)
    entries = []
    pilot_values: dict[str, np.ndarray] = {}
    size = 0
    dim = 0
    for name, source in sources.items():
        label = f"`prior[{name!r}]`" if is_named else "`prior`"
        parents = _find_parents(label, source, pilot_values)
        if parents:
            distribution = source(**{parent: pilot_values[parent] for parent in parents})
            adapter = adapt_prior(label, distribution, NUM_PILOT_DRAWS, dtype)
        else:
            adapter = adapt_prior(label, source, None, dtype)
        entry_size = prod(adapter.shape)
        check_count("the prior's dim", size + entry_size, maximum=MAX_PARAMETERS)
        values = _draw_pilot_values(label, adapter, rng)
        entry_dim = adapter.transform.unconstrain_values(values).shape[1]
        entry = PriorEntry(
            name=name,
            label=label,
            adapter=adapter,
            factory=source if parents else None,
            parents=parents,
            shape=adapter.shape if is_named else (entry_size,),
            value_slice=slice(size, size + entry_size),
            point_slice=slice(dim, dim + entry_dim),
        )
        entries.append(entry)
        pilot_values[name] = entry.reshape_as_argument(values)
        size += entry_size
        dim += entry_dim
    return entries


def _validate_sources(sources: Mapping[str, PriorSource], *, is_named: bool) -> None:
    if not sources:
        raise ValueError("`prior` must name at least one parameter. Received: an empty dict.")
    for name in sources:
        if not isinstance(name, str):
            raise ValueError(f"The keys of `prior` must be strings. Received: the key {name!r}.")
    if is_named:
        return
    prior = sources[UNNAMED_KEY]
    if prior is None or (isinstance(prior, priors.Prior) and prior.dim is None):
        received = "prior=None" if prior is None else f"a {type(prior).__name__} with dim=None"
        raise ValueError(
            f"`prior` must specify how many parameters there are. Received: {received}. "
            "Pass, for example, `priors.Normal(dim=2)`."
        )


def _find_parents(
    label: str, source: PriorSource, earlier_names: Collection[str]
) -> tuple[str, ...]:
    """Return the required arguments of a function, or an empty tuple for a distribution."""
    is_distribution = (
        isinstance(source, priors.Prior | type) or tfp.is_tfp(source) or hasattr(source, "rvs")
    )
    if is_distribution or not callable(source):
        return ()
    parameters = inspect.signature(source).parameters.values()
    required = [parameter.name for parameter in parameters if parameter.default is parameter.empty]
    if not required or not set(required) <= set(earlier_names):
        raise ValueError(
            f"{label} is a function, so its arguments must name earlier entries, which are "
            f"{list(earlier_names)}. Received: the arguments {required}. Order the entries so that "
            "each follows those that it depends on."
        )
    return tuple(required)


def _draw_pilot_values(label: str, adapter: PriorAdapter, rng: np.random.Generator) -> np.ndarray:
    """Draw `(NUM_PILOT_DRAWS, size)` values, and raise if any coordinate is never finite."""
    message = "{} must produce finite draws. Received: {}. Check its arguments."
    try:
        values = adapter.sample(NUM_PILOT_DRAWS, rng)
    except ValueError as error:
        raise ValueError(message.format(label, error)) from error
    if not np.isfinite(values).any(0).all():
        raise ValueError(message.format(label, values[0]))
    return values
