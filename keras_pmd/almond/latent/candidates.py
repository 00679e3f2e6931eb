"""The families of latent distributions among which a fit selects."""

import functools
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from keras_pmd.almond.arrays import Array, BoolArray, IndexArray
from keras_pmd.almond.latent.distribution import (
    PARAMETER_NAMES,
    LatentDistribution,
    ModelParameters,
)

type SharedParameter = Literal["means", "scales"] | None

# Candidate names are public, as the keys of `ALMOND.scores`.
_MIXTURE_NAME_SUFFIXES = {"means": " of one centre", "scales": " of one width", None: ""}


@dataclass(frozen=True, eq=False)
class Candidate:
    """A family of models: a point, and the free variables that displace it.

    Attributes:
        name: The family's name.
        parameters: The point at which all free variables are zero.
        index_map: For each entry of `parameters.to_vector()`, the index of the free variable
            that is added to it, or −1 if the entry is constant.
        complexity: The number of parameters that model selection penalizes.
    """

    name: str
    parameters: ModelParameters
    index_map: IndexArray
    complexity: int = 0

    @property
    def distribution(self) -> LatentDistribution:
        return self.parameters.distribution

    @property
    def num_free(self) -> int:
        return len(self.directions)

    @functools.cached_property
    def directions(self) -> Array:
        """`index_map` as a 0-1 matrix, `(num_free, num_parameters)`."""
        return (np.arange(self.index_map.max() + 1)[:, None] == self.index_map).astype(float)

    @functools.cached_property
    def _origin(self) -> Array:
        return self.parameters.to_vector()

    def compute_parameters(self, free: Array) -> ModelParameters:
        """Return the parameters at the free variables `free`, `(num_free,)`."""
        return self.parameters.from_vector(self._origin + free @ self.directions)

    def replace_parameters(self, parameters: ModelParameters) -> Candidate:
        return replace(self, parameters=parameters)

    def get_location_mask(self) -> BoolArray:
        """Return which free variables displace `loc` or `effects`, `(num_free,)`."""
        mask = np.zeros(self.num_free + 1, bool)  # the last entry absorbs the index −1
        for name in ("loc", "effects"):
            mask[self.index_map[self.parameters.get_slice(name)]] = True
        return mask[:-1]


def build_index_map(parameters: ModelParameters, **labels: IndexArray | int) -> IndexArray:
    """Build a `Candidate.index_map` that frees the effects, the noise and the fields in `labels`.

    Labels broadcast to their field. Entries with equal labels share a free variable, and entries
    with the label 0 are constant.
    """
    labels["effects"] = label_entries(parameters.effects)
    labels["log_noise"] = label_entries(parameters.log_noise)
    global_labels = []
    offset = 0
    for name, array in zip(PARAMETER_NAMES, parameters.get_arrays(), strict=True):
        field_labels = (labels.get(name, 0) + np.zeros(array.shape, int)).ravel()
        global_labels.append(np.where(field_labels > 0, field_labels + offset, 0))
        offset += array.size
    # The leading 0 reserves rank 0 for constant entries, even if there are none.
    ranks = np.unique(np.concatenate([[0], *global_labels]), return_inverse=True)[1]
    return ranks[1:] - 1


def label_entries(array: Array) -> IndexArray:
    """Return labels that give each entry of `array` its own free variable."""
    return np.arange(1, array.size + 1).reshape(array.shape)


def make_linear_candidate(parameters: ModelParameters) -> Candidate:
    index_map = build_index_map(parameters, **_label_linear_fields(parameters.distribution))
    return Candidate("linear", parameters, index_map)


def make_skewed_candidate(parameters: ModelParameters) -> Candidate:
    """Free one `skew` for all coordinates."""
    # A sinh-arcsinh parameter counts twice, since it can imitate a mixture that would fit better.
    return _make_sinh_arcsinh_candidate("skewed", parameters, complexity=2, skew=1, tails=0)


def make_shared_shape_candidate(parameters: ModelParameters) -> Candidate:
    """Free one `skew` and one `tails` for all coordinates."""
    return _make_sinh_arcsinh_candidate("bent", parameters, complexity=4, skew=1, tails=1)


def make_separate_shapes_candidate(parameters: ModelParameters) -> Candidate:
    """Free a `skew` and a `tails` for each coordinate."""
    labels = label_entries(parameters.distribution.loc)
    return _make_sinh_arcsinh_candidate(
        "bent margins", parameters, complexity=2 + 2 * len(labels), skew=labels, tails=labels
    )


def make_mixture_candidate(parameters: ModelParameters, shared: SharedParameter) -> Candidate:
    """Free a mixture's components, which have the parameter `shared` in common."""
    distribution = parameters.distribution
    latent_dim, output_dim = distribution.loading.shape
    index_map = build_index_map(
        parameters,
        logits=np.arange(distribution.num_components),
        means=label_entries(distribution.means[0] if shared == "means" else distribution.means),
        scales=label_entries(distribution.scales[0] if shared == "scales" else distribution.scales),
        # The diagonal of `loading` and the first d entries of `loc` would duplicate the scales and
        # the means.
        loading=label_entries(distribution.loading)
        * (1 - np.eye(latent_dim, output_dim, dtype=int)),
        loc=label_entries(distribution.loc) * (np.arange(output_dim) >= latent_dim),
    )
    name = f"{distribution.num_components} components{_MIXTURE_NAME_SUFFIXES[shared]}"
    parameters_per_component = 1 + latent_dim * (1 if shared else 2)
    complexity = (distribution.num_components - 1) * parameters_per_component
    return Candidate(name, parameters, index_map, complexity)


def _make_sinh_arcsinh_candidate(
    name: str,
    parameters: ModelParameters,
    complexity: int,
    skew: IndexArray | int,
    tails: IndexArray | int,
) -> Candidate:
    distribution = parameters.distribution
    if not distribution.is_sinh_arcsinh:
        zeros = np.zeros(distribution.output_dim)
        parameters = parameters.update_distribution(skew=zeros, tails=zeros)
    linear_labels = _label_linear_fields(distribution)
    index_map = build_index_map(parameters, skew=skew, tails=tails, **linear_labels)
    return Candidate(name, parameters, index_map, complexity)


def _label_linear_fields(distribution: LatentDistribution) -> dict[str, IndexArray]:
    # A triangular `loading` suffices, because a standard normal Z is invariant under rotation.
    return {
        "loc": label_entries(distribution.loc),
        "loading": np.triu(label_entries(distribution.loading)),
    }
