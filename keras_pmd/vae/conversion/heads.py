"""Determines which outputs of a plain encoder are the mean and the scale, and in what form."""

import itertools
import math
import re
from collections.abc import Callable
from typing import NamedTuple

import keras
import numpy as np
from keras import ops, tree

from keras_pmd._arrays import Nest, Tensor, map_arrays, to_density_dtype, to_numpy
from keras_pmd._checks import check_choice
from keras_pmd._networks.introspection import find_sublayers
from keras_pmd.vae.conversion.introspection import MAX_PROBE_VALUES, infer_output_order

LOG_EPSILON = 1e-30  # keeps the logarithm of a scale that underflowed finite
PROBE_TRIALS = 24  # the random settings of the biases
PROBE_DRAWS = 128  # the values of z in one trial, if the memory limit allows
PROBE_BIAS_STD = 1.5  # spans the range in which the forms differ
MIN_LOG_LIKELIHOOD_MARGIN = 10.0  # in nats, between the best form and the second best
MAX_STANDARD_ERRORS = 4.0  # a noise variance this close to 1 is taken as exactly 1
REPEATED_NOISE_ATOL = 0.01  # relative to the noise's standard deviation; allows for rounding
MAX_NOISE_KURTOSIS = 4.5  # normal noise has 3; a wrong form leaves a mixture of scales
SCALE_NAME_PATTERN = re.compile("sigma|std|scale|(^|_)sd")


def _compute_log(values: Tensor) -> Tensor:
    return ops.log(ops.add(ops.abs(values), LOG_EPSILON))


# Each function maps the scale head's output to the log variance.
SCALE_HEADS: dict[str, Callable[[Tensor], Tensor]] = {
    "log_variance": lambda head: head,
    "log_std": lambda head: ops.multiply(head, 2.0),
    "std": lambda head: ops.multiply(_compute_log(head), 2.0),
    "variance": _compute_log,
    "inverse_softplus_std": lambda head: ops.multiply(_compute_log(ops.softplus(head)), 2.0),
    "inverse_softplus_variance": lambda head: _compute_log(ops.softplus(head)),
}


class HeadLayout(NamedTuple):
    """How to read an encoder's outputs. The indices refer to a result of `split_heads`.

    Attributes:
        mean_index: The index of the mean.
        scale_index: The index of the scale head.
        scale_head: A key of `SCALE_HEADS`.
        log_var_offset: The log variance of the sampling layer's noise ε.
    """

    mean_index: int
    scale_index: int
    scale_head: str
    log_var_offset: float = 0.0

    def compute_parameters(self, heads: list[Tensor]) -> tuple[Tensor, Tensor]:
        """Return the mean and the log variance, each `(batch, d)`."""
        log_var = SCALE_HEADS[self.scale_head](heads[self.scale_index])
        if self.log_var_offset:
            log_var = ops.add(log_var, self.log_var_offset)
        return heads[self.mean_index], log_var


def split_heads(outputs: Nest) -> list[Tensor]:
    """Return two or three `(batch, d)` tensors; a `(batch, 2 · d)` output gives the first two."""
    heads = list(outputs) if isinstance(outputs, list | tuple) else [outputs]
    shapes = [tuple(getattr(head, "shape", ())) for head in heads]
    widths = [shape[1] if len(shape) == 2 else 0 for shape in shapes]
    if all(widths):
        if len(heads) in (2, 3) and len(set(widths)) == 1:
            return heads
        if len(heads) == 1 and widths[0] % 2 == 0:
            return list(ops.split(heads[0], 2, axis=1))
        if len(heads) == 2 and max(widths) == 2 * min(widths):
            z, parameters = sorted(heads, key=lambda head: head.shape[1])
            return [*ops.split(parameters, 2, axis=1), z]
    raise ValueError(
        "`encoder` must be a plain VAE's encoder, which returns [mean, log_var], each (batch, "
        "latent), or both in one (batch, 2 * latent) array, and optionally z. Received: output "
        f"shapes {shapes}. Pass a mixture encoder directly to `PMDVAE(...)`."
    )


def infer_head_layout(
    encoder: keras.Layer, outputs: Nest, example: Nest, scale_head: str | None
) -> HeadLayout:
    """Return the layout of the symbolic `outputs`, which `encoder` returns for rows like `example`.

    With `scale_head=None`, the form of the scale head is measured from the encoder's behavior.
    """
    head_count = len(split_heads(outputs))
    order = list(range(head_count))
    if head_count == len(tree.flatten(outputs)):
        order = infer_output_order(encoder, outputs, example)
    if scale_head is not None:
        return HeadLayout(order[0], order[1], check_choice("scale_head", scale_head, SCALE_HEADS))
    heads = _probe_heads(encoder, example, split_heads(outputs)[0].shape[1])
    is_sampled = head_count == 3 and all((heads[order[2]] != heads[i]).any() for i in order[:2])
    if is_sampled:
        with np.errstate(all="ignore"):  # A wrong form may overflow.
            return _measure_layout(heads, order)
    # Without z, the documented log variance is assumed unless the evidence contradicts it.
    for index in order[:2]:
        if np.ptp(heads[index]) > 0 and heads[index].min() >= 0:
            raise _make_scale_head_error("an encoder with a head that is never negative, and no z")
    for name in getattr(encoder, "output_names", ()):
        if SCALE_NAME_PATTERN.search(name.lower()) and "var" not in name.lower():
            raise _make_scale_head_error(f"an encoder with an output named {name!r}, and no z")
    return HeadLayout(order[0], order[1], "log_variance")


def _probe_heads(encoder: keras.Layer, example: Nest, latent_dim: int) -> np.ndarray:
    """Return the encoder's heads under random biases, `(heads, trials, values)`.

    Kernels are zeroed where a bias replaces them, so that the heads cover the same moderate range
    for any trained weights and any units of x.
    """
    rng = np.random.default_rng(0)
    row_size = sum(array.size for array in tree.flatten(example))
    row_count = max(2, min(PROBE_DRAWS // latent_dim, MAX_PROBE_VALUES // row_size))
    inputs = to_density_dtype(map_arrays(lambda a: rng.random((row_count, *a.shape[1:])), example))
    biases = [weight for weight in encoder.weights if weight.name in ("bias", "beta")]
    zeroed_kernels = [
        (weight, ops.zeros(weight.shape, weight.dtype))
        for layer in find_sublayers(encoder)
        if getattr(layer, "use_bias", False)
        for weight in layer.weights
        if weight.name == "kernel"
    ]
    trials = []
    for _ in range(PROBE_TRIALS):
        values = [(v, v.value) for v in encoder.variables] + zeroed_kernels
        values += [(v, rng.normal(0, PROBE_BIAS_STD, v.shape)) for v in biases]
        # A seed generator's state would otherwise repeat the same noise in every trial.
        values += [(v, rng.integers(2**16, size=v.shape)) for v in _find_seed_states(encoder)]
        with keras.StatelessScope(values):
            heads = to_density_dtype(split_heads(encoder(inputs, training=True)))
        trials.append(np.reshape(to_numpy(heads), (len(heads), -1)))
    return np.stack(trials, axis=1)


def _find_seed_states(encoder: keras.Layer) -> list[keras.Variable]:
    return [variable for variable in encoder.variables if variable.name == "seed_generator_state"]


def _measure_layout(heads: np.ndarray, order: list[int]) -> HeadLayout:
    """Return the layout under which the probed z is most likely, up to a constant noise factor."""
    heads = heads[:, np.isfinite(heads).all((0, 2))]
    fits = []
    for indices, scale_head in itertools.product(itertools.permutations(order[:2]), SCALE_HEADS):
        layout = HeadLayout(indices[0], indices[1], scale_head)
        mean, log_var = to_numpy(layout.compute_parameters(list(heads)))
        noise = (heads[order[2]] - mean) * np.exp(-log_var.astype(float) / 2)
        log_likelihood = -0.5 * np.sum(log_var + np.log(np.mean(noise**2)))
        if np.isfinite(log_likelihood):
            fits.append((log_likelihood, layout, noise))
    fits.sort(key=lambda fit: -fit[0])
    if len(fits) < 2 or fits[0][0] - fits[1][0] < MIN_LOG_LIKELIHOOD_MARGIN:
        raise _make_scale_head_error("an encoder whose z fits several of these forms")
    _, layout, noise = fits[0]
    variance = np.mean(noise**2)
    if np.mean(noise**4) > MAX_NOISE_KURTOSIS * variance**2:
        raise _make_scale_head_error("an encoder whose z fits none of these forms")
    # A fixed seed repeats the noise in every trial, which leaves fewer independent draws.
    is_repeated = np.median(np.ptp(noise, axis=0)) < REPEATED_NOISE_ATOL * variance**0.5
    standard_error = math.sqrt(2 / (noise[0].size if is_repeated else noise.size))
    if abs(math.log(variance)) < MAX_STANDARD_ERRORS * standard_error:
        return layout
    return layout._replace(log_var_offset=math.log(variance))


def _make_scale_head_error(received: str) -> ValueError:
    return ValueError(
        f"`scale_head` must say what the encoder returns beside the mean: one of "
        f"{', '.join(map(repr, SCALE_HEADS))}. Received: scale_head=None, and {received}. Pass "
        "`scale_head`, with an encoder that returns the mean first."
    )
