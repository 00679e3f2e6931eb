"""Converts standardized blocks to the float32 rows that `AlmondJoint` takes.

An example with a very narrow posterior, such as a precise group or a large count, is a problem
for persistent chains: each parameter update moves the posterior away from them, and their
gradients become mostly noise. Its likelihood is therefore convolved with a Gaussian of small
width δ, by Laplace's method:

    log ∫ f(x | v + s) N(s; 0, δ²) ds ≈ log f(x | v + s*) − |s*|² / 2δ² − ½ log det(I + δ²Λ)

Here Λ is the example's precision for v, and s* is the optimal shift under its working responses.
The information about β in contrasts between a group's rows is unaffected.
"""

import numpy as np

from keras_pmd._arrays import get_density_dtype
from keras_pmd.almond.arrays import Array, invert_positive_definite
from keras_pmd.almond.data.blocks import StandardizedBlock
from keras_pmd.almond.data.observations import DataLayout
from keras_pmd.almond.latent.families import ExactGaussian, Link
from keras_pmd.inference.joint import ExampleBlock

# δ, in standardized units.
TRAINING_SMOOTHING_WIDTH = 0.05
QUERY_SMOOTHING_WIDTH = 0.002
MIN_GAUSSIAN_SCALE = 1e-4  # in standardized units; float32 cannot resolve smaller residuals
VARIANCE_FEATURE_OFFSET = 0.5  # centers the encoder's variance inputs, which lie in (0, 1]


def get_known_quantities(block: StandardizedBlock) -> dict[str, Array]:
    """Return the inputs of η and of the density other than x and the fixed covariates."""
    return {"offset": block.offset[..., 0], "size": block.size[..., 0], "random": block.random}


def convert_blocks(
    blocks: list[StandardizedBlock],
    layout: DataLayout,
    link: Link,
    log_noise: Array,
    smoothing_width: float,
) -> list[ExampleBlock]:
    """Convert `blocks` for parameters whose `log_noise` is close to the given one."""
    noise_variance = np.ones((1, 1))
    if isinstance(link, ExactGaussian) and log_noise.size:
        noise_variance = np.exp(2 * log_noise)[:, None]
    converted = []
    for block in blocks:
        rows = _compute_rows(block, layout, link, noise_variance, smoothing_width)
        rows = {name: array.astype(get_density_dtype()) for name, array in rows.items()}
        converted.append(ExampleBlock(block.indices, rows))
    return converted


def _compute_rows(
    block: StandardizedBlock,
    layout: DataLayout,
    link: Link,
    noise_variance: Array,
    smoothing_width: float,
) -> dict[str, Array]:
    is_gaussian = isinstance(link, ExactGaussian)
    if is_gaussian and layout.known_quantity:
        min_scale = MIN_GAUSSIAN_SCALE * np.abs(block.random).max(2, keepdims=True)
        size = np.maximum(block.size, min_scale / np.sqrt(noise_variance))
        block = block._replace(size=size, precision=block.observed / size**2)
    block = block._replace(precision=block.precision / noise_variance)
    rows = {"x": np.where(block.observed, block.x, np.nan)[..., 0]}
    if layout.is_mixed or layout.known_quantity:
        rows |= get_known_quantities(block)
    if block.fixed.size:
        rows["fixed"] = block.fixed
    rows |= _compute_gaussian_approximations(block, layout, smoothing_width)
    if "shift_dof" in rows:
        # log det(I + δ²Λ) is linearized in a Gaussian's learned precision, and is constant for the
        # other families.
        shift_dof = rows.pop("shift_dof")
        slope = shift_dof * noise_variance[:, 0] if is_gaussian else np.zeros_like(shift_dof)
        rows["log_det_slope"] = slope
        rows["smoothing_constant"] += 0.5 * (slope / noise_variance[:, 0]).sum(1, keepdims=True)
    return rows


def _compute_gaussian_approximations(
    block: StandardizedBlock, layout: DataLayout, smoothing_width: float
) -> dict[str, Array]:
    """Compute the encoder's input, and the smoothing terms if any example needs them."""
    # Axis 1 below indexes independent groups: one in a mixed model, and otherwise each value.
    weighted_design = block.precision * block.random
    if layout.is_mixed:
        weighted_design = weighted_design.mT[:, None]
        design = block.random[:, None]
        response = block.working_response[:, None]
    else:
        weighted_design = weighted_design[..., None]
        design = block.random[..., None]
        response = block.working_response[..., None]
    precision = weighted_design @ design
    identity = np.eye(precision.shape[-1])

    # The posterior moments of v under a standard normal prior.
    covariance = invert_positive_definite(identity + precision)[0]
    mean = (covariance @ weighted_design @ response).reshape(len(block.x), -1)
    variance = covariance.diagonal(axis1=2, axis2=3).reshape(len(block.x), -1)
    rows = {"summary": np.hstack([mean, VARIANCE_FEATURE_OFFSET - variance])}

    is_narrow = smoothing_width**2 * precision.trace(axis1=2, axis2=3) > 1
    if not is_narrow.any():
        return rows
    widths = np.where(is_narrow, smoothing_width, 0.0)[..., None, None]
    inverse, log_det = invert_positive_definite(identity + widths**2 * precision)
    gain = widths * inverse @ weighted_design  # maps the working residuals to s* / δ
    return rows | {
        "working_response": block.working_response[..., 0],
        "smoothing_gain": gain[:, 0] if layout.is_mixed else gain[..., 0],
        "smoothing_width": widths[..., 0, 0],
        "smoothing_constant": -0.5 * log_det.sum(1, keepdims=True),
        "shift_dof": (identity - inverse).trace(axis1=2, axis2=3),  # the degrees of freedom of s*
    }
