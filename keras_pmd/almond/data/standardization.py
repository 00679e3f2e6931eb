"""Standardized units, which make a fit invariant to the origin and scale of its data."""

from typing import NamedTuple

import numpy as np

from keras_pmd.almond.arrays import EMPTY, Array
from keras_pmd.almond.data.blocks import StandardizedBlock
from keras_pmd.almond.data.observations import ObservationTable
from keras_pmd.almond.latent.families import ExactGaussian, Link


class Standardization(NamedTuple):
    """The affine maps from standardized values to U, on the link's scale, and to β.

    If `fixed` repeats columns of `random`, β absorbs the corresponding mean of U, as is usual for
    mixed models. Both maps therefore depend on the mean of v.
    """

    origin: Array  # (q,)
    scale: Array  # (q, q) in a mixed model; otherwise only the diagonal, (q,)
    pooled_mean: Array  # (p,), the rate or proportion towards which small counts are shrunk
    noise_unit: Array  # (p,) or (1,), the unit of a learned scale
    effects_origin: Array = EMPTY  # (k,)
    effects_basis: Array = np.zeros((0, 0))  # (k, number of standardized effects)
    mean_projection: Array = EMPTY  # (q, q), onto the part of U's mean that β absorbs
    mean_to_effects: Array = EMPTY  # (k, q), from U's mean to its contribution to β

    def apply_scale(self, v: Array) -> Array:
        return v * self.scale if self.scale.ndim == 1 else v @ self.scale

    def to_link_scale(self, v: Array, v_mean: Array) -> Array:
        """Map v, `(..., q)`, to U on the link's scale."""
        center = self.origin + self.apply_scale(v_mean)
        if self.mean_projection.size:
            center = center - self.mean_projection @ center
        return center + self.apply_scale(v - v_mean)

    def to_fixed_effects(self, standardized_effects: Array, v_mean: Array) -> Array:
        """Map `ModelParameters.effects` to β, `(k,)`."""
        effects = self.effects_origin + self.effects_basis @ standardized_effects
        if not self.mean_to_effects.size:
            return effects
        return effects + self.mean_to_effects @ (self.origin + self.apply_scale(v_mean))


def compute_sizes(table: ObservationTable, link: Link) -> Array:
    """Compute each value's scale, number of trials or exposure, `(n, p)`."""
    if table.known_values is None:
        return link.size + np.zeros(table.x.shape)
    return table.known_values * (link.size if isinstance(link, ExactGaussian) else 1)


def standardize_table(
    table: ObservationTable, link: Link, standardization: Standardization
) -> list[StandardizedBlock]:
    """Convert the examples to standardized blocks; a mixed model has one for each bucket."""
    values = _standardize_values(table, link, standardization)
    if not table.layout.is_mixed:
        shape = table.x.shape
        block = StandardizedBlock(
            indices=np.arange(len(table.x)),
            fixed=np.zeros((*shape, 0)),
            random=np.broadcast_to(standardization.scale[:, None], (*shape, 1)),
            **{name: array[..., None] for name, array in values.items()},
        )
        return [block]
    values["fixed"] = table.fixed @ standardization.effects_basis
    values["random"] = table.random @ standardization.scale.T
    blocks = []
    for groups, rows, is_real in table.buckets:
        block = StandardizedBlock(groups, **{name: array[rows] for name, array in values.items()})
        blocks.append(
            block._replace(observed=block.observed * is_real, precision=block.precision * is_real)
        )
    return blocks


def _standardize_values(
    table: ObservationTable, link: Link, standardization: Standardization
) -> dict[str, Array]:
    """Compute the fields of `StandardizedBlock` that have an entry for each value, `(n, p)`."""
    sizes = compute_sizes(table, link)
    if isinstance(link, ExactGaussian):
        sizes = sizes * standardization.noise_unit
    x = table.x
    is_observed = ~np.isnan(x)
    offset = standardization.origin
    if table.layout.is_mixed:
        offset = (table.fixed @ standardization.effects_origin + table.random @ offset)[:, None]
    response, precision = link.compute_working_response(x, sizes, standardization.pooled_mean)
    response = (response - offset) * is_observed
    if isinstance(link, ExactGaussian):
        x = response
        offset = np.zeros_like(offset)
    if link.is_rate:
        offset = offset + np.log(sizes)
        sizes = np.asarray(link.dispersion)
    return {
        "x": np.where(is_observed, x, 0),
        "observed": is_observed.astype(float),
        "size": np.broadcast_to(sizes, x.shape),
        "offset": np.broadcast_to(offset, x.shape),
        "working_response": response,
        "precision": precision,
    }
