"""Computes `Conv2DTranspose` with matrix products, for JAX on a CPU.

On a CPU, XLA dilates the input with zeros and convolves the dilated array. The polyphase
decomposition, one stride-1 convolution for each phase of the stride, gives the same result
without multiplying by zeros.
"""

from itertools import product
from typing import NamedTuple

import keras
from keras import ops

from keras_pmd._arrays import Tensor
from keras_pmd._backends import runs_on_cpu


class _PolyphaseAxis(NamedTuple):
    """The polyphase decomposition of one spatial axis.

    Attributes:
        stride: The number of phases.
        num_taps: The kernel size of each phase.
        kernel_padding: The zeros that extend the kernel size to `num_taps * stride`.
        input_padding: The zeros before and after the input.
        output_slice: The range of the interleaved phases that the layer returns.
    """

    stride: int
    num_taps: int
    kernel_padding: tuple[int, int]
    input_padding: tuple[int, int]
    output_slice: slice


def benefits_from_matmul(layer: keras.Layer) -> bool:
    """Return whether `call_as_matmul` supports `layer` and is faster than `layer.call`."""
    return (
        type(layer) is keras.layers.Conv2DTranspose
        and runs_on_cpu("jax")
        and layer.data_format == "channels_last"
        and layer.output_padding is None
        and set(layer.dilation_rate) == {1}
    )


def call_as_matmul(layer: keras.layers.Conv2DTranspose, inputs: Tensor) -> Tensor:
    """Compute `layer.call(inputs)` for `inputs` with shape `(batch, height, width, channels)`.

    On each spatial axis with stride s and kernel K,
    output[s·j + phase] = Σ_tap input[j − tap] · K[s·tap + phase].
    """
    rows = _decompose_axis(layer, inputs.shape, axis=0)
    columns = _decompose_axis(layer, inputs.shape, axis=1)
    kernel = _make_polyphase_kernel(layer.kernel, rows, columns)
    phases = _compute_correlation(inputs, kernel, [rows.input_padding, columns.input_padding])

    # Interleave the phases along each spatial axis.
    batch_size, height, width, _ = phases.shape
    phases = ops.reshape(phases, (batch_size, height, width, *layer.strides, layer.filters))
    output_shape = (batch_size, height * rows.stride, width * columns.stride, layer.filters)
    outputs = ops.reshape(ops.swapaxes(phases, 2, 3), output_shape)
    outputs = outputs[:, rows.output_slice, columns.output_slice]
    if layer.use_bias:
        outputs = outputs + layer.bias
    return layer.activation(outputs)


def _decompose_axis(
    layer: keras.layers.Conv2DTranspose, input_shape: tuple[int, ...], axis: int
) -> _PolyphaseAxis:
    """Compute the decomposition of the spatial `axis`: 0 for rows and 1 for columns."""
    stride = layer.strides[axis]
    kernel_size = layer.kernel_size[axis]
    input_size = input_shape[axis + 1]
    output_size = layer.compute_output_shape(input_shape)[axis + 1]
    num_taps = _divide_rounding_up(kernel_size, stride)
    output_start = max(kernel_size - stride, 0) // 2 if layer.padding == "same" else 0
    # The positions j in [first_position, stop_position) contribute to the output.
    first_position, first_phase = divmod(output_start, stride)
    stop_position = _divide_rounding_up(output_start + output_size, stride)
    return _PolyphaseAxis(
        stride=stride,
        num_taps=num_taps,
        kernel_padding=(0, num_taps * stride - kernel_size),
        input_padding=(num_taps - 1 - first_position, stop_position - input_size),
        output_slice=slice(first_phase, first_phase + output_size),
    )


def _divide_rounding_up(dividend: int, divisor: int) -> int:
    return (dividend + divisor - 1) // divisor


def _make_polyphase_kernel(kernel: Tensor, rows: _PolyphaseAxis, columns: _PolyphaseAxis) -> Tensor:
    """Rearrange `(height, width, filters, channels)` to `(taps, taps, channels, phases·filters)`.

    The taps are reversed, which converts the convolution to a cross-correlation.
    """
    _, _, filters, channels = kernel.shape
    kernel = ops.pad(kernel, [rows.kernel_padding, columns.kernel_padding, (0, 0), (0, 0)])
    kernel = ops.reshape(
        kernel, (rows.num_taps, rows.stride, columns.num_taps, columns.stride, filters, channels)
    )
    kernel = ops.transpose(kernel[::-1, :, ::-1], (0, 2, 5, 1, 3, 4))
    return ops.reshape(kernel, (rows.num_taps, columns.num_taps, channels, -1))


def _compute_correlation(inputs: Tensor, kernel: Tensor, padding: list[tuple[int, int]]) -> Tensor:
    """Cross-correlate `inputs` with `kernel`, `(height, width, channels, filters)`, at stride 1.

    The shifts apply to the input or to the output, whichever has fewer channels.
    """
    kernel_height, kernel_width, channels, filters = kernel.shape
    taps = list(product(range(kernel_height), range(kernel_width)))

    def shift_image(image: Tensor, tap: tuple[int, int]) -> Tensor:
        row, column = tap
        padded = ops.pad(image, [(0, 0), *padding, (0, 0)])
        height = padded.shape[1] - kernel_height + 1
        width = padded.shape[2] - kernel_width + 1
        return padded[:, row : row + height, column : column + width]

    if filters < channels:
        products = ops.matmul(inputs, ops.reshape(ops.moveaxis(kernel, 2, 0), (channels, -1)))
        terms = ops.split(products, len(taps), axis=-1)
        return sum(shift_image(term, tap) for term, tap in zip(terms, taps, strict=True))
    patches = ops.concatenate([shift_image(inputs, tap) for tap in taps], axis=-1)
    return ops.matmul(patches, ops.reshape(kernel, (-1, filters)))
