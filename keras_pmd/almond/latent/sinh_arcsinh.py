"""The sinh-arcsinh transform of Jones and Pewsey, which adds skewness and changes tail weight.

    f(t) = 2 (sinh a + asymmetry · (cosh a − 1)) / power,  where a = power · asinh(t / 2)

f is increasing, has slope 1 at 0, and is the identity if `skew` and `tails` are 0.
"""

from typing import NamedTuple

import numpy as np

from keras_pmd._arrays import Tensor, get_namespace
from keras_pmd.almond.arrays import Array

MAX_ASYMMETRY = 0.99  # at 1 the support is bounded, and values beyond it have zero density
MAX_INVERSE_ANGLE = 20  # keeps sinh finite in the inverse transform


class SinhArcsinhTerms(NamedTuple):
    """f(t), and the intermediate values that its derivatives reuse."""

    value: Tensor
    angle: Tensor
    sinh: Tensor
    cosh: Tensor
    asymmetry: Tensor
    power: Tensor


class SinhArcsinhDerivatives(NamedTuple):
    """f(t), and its partial derivatives."""

    value: Array
    grad_input: Array
    grad_skew: Array
    grad_tails: Array


def apply_transform(t: Tensor, skew: Tensor, tails: Tensor) -> SinhArcsinhTerms:
    """Evaluate f on NumPy arrays or on tensors."""
    xp = get_namespace(t)
    asymmetry, power = _compute_asymmetry_and_power(skew, tails)
    angle = power * xp.arcsinh(t / 2)
    half_exp = 0.5 * xp.exp(angle)
    half_exp_negative = 0.25 / half_exp
    sinh = half_exp - half_exp_negative
    cosh = half_exp + half_exp_negative
    value = (sinh + asymmetry * (cosh - 1)) * (2 / power)
    return SinhArcsinhTerms(value, angle, sinh, cosh, asymmetry, power)


def differentiate_transform(t: Array, skew: Array, tails: Array) -> SinhArcsinhDerivatives:
    value, angle, sinh, cosh, asymmetry, power = apply_transform(t, skew, tails)
    grad_arcsinh = 2 * (cosh + asymmetry * sinh)
    grad_tails = grad_arcsinh * angle / power - value
    grad_through_asymmetry = (cosh - 1) * (2 * MAX_ASYMMETRY * np.cos(skew) / power)
    grad_skew = grad_through_asymmetry + grad_tails * (np.sin(skew) / 2)
    return SinhArcsinhDerivatives(value, grad_arcsinh / np.sqrt(4 + t * t), grad_skew, grad_tails)


def compute_second_derivative(
    t: Array, derivatives: SinhArcsinhDerivatives, skew: Array, tails: Array
) -> Array:
    """Compute f''(t) from f(t) and f'(t)."""
    asymmetry, power = _compute_asymmetry_and_power(skew, tails)
    numerator = power * (power * derivatives.value + 2 * asymmetry) - t * derivatives.grad_input
    return numerator / (4 + t * t)


def invert_transform(value: Array, skew: Array, tails: Array) -> Array:
    asymmetry, power = _compute_asymmetry_and_power(skew, tails)
    angle = np.arcsinh((power * value / 2 + asymmetry) / np.sqrt(1 - asymmetry**2))
    angle = angle - np.arctanh(asymmetry)
    return 2 * np.sinh(np.clip(angle / power, -MAX_INVERSE_ANGLE, MAX_INVERSE_ANGLE))


def _compute_asymmetry_and_power(skew: Tensor, tails: Tensor) -> tuple[Tensor, Tensor]:
    # With `tails` at 0, a `skew` from 0 to π / 2 approximates the gamma distributions from the
    # normal to the exponential.
    xp = get_namespace(skew)
    return MAX_ASYMMETRY * xp.sin(skew), xp.exp(tails + (1 - xp.cos(skew)) / 2)
