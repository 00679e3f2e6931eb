"""Runs an ordinary decoder, which maps `(n, d)` to `(n, ...)`, on particles."""

from collections.abc import Callable
from contextlib import AbstractContextManager

import keras
from keras import ops, tree

from keras_pmd._arrays import Nest, Tensor, map_arrays, to_density_dtype
from keras_pmd._backends import runs_on_cpu
from keras_pmd._networks.decoder_runner import DecoderRunner
from keras_pmd._networks.introspection import (
    get_declared_inputs,
    get_input_names,
    get_max_input_size,
    is_stochastic,
)
from keras_pmd.distributions.likelihoods import Bernoulli, Likelihood

# Values in a hidden layer. Above this size, decoding all particles at once is memory-bound.
MAX_BATCHED_WIDTH = 2**13
POINTS_PER_CHUNK = 32


class ParticleDecoder:
    """A built decoder, paired with the likelihood that reads its output.

    A Bernoulli likelihood reads the logits before the decoder's final sigmoid. That is faster than
    taking the log of probabilities, and keeps a gradient where the sigmoid saturates.

    Attributes:
        decoder: The user's network or function.
        likelihood: The likelihood of this object's outputs.
        width: The largest number of values that one row passes into a layer.
        is_wide: Whether that number exceeds `MAX_BATCHED_WIDTH`, as in a convolutional decoder.
        is_random: Whether the decoder draws random numbers in training.
    """

    def __init__(self, decoder: Callable[..., Nest], likelihood: Likelihood) -> None:
        self.decoder = decoder
        self.width = get_max_input_size(decoder)
        self.is_wide = self.width > MAX_BATCHED_WIDTH
        self.is_random = is_stochastic(decoder)
        accepts_logits = type(likelihood) is Bernoulli and not likelihood.from_logits
        self._runner = DecoderRunner(decoder, accepts_logits)
        self.likelihood = likelihood
        if self._runner.returns_logits:
            self.likelihood = Bernoulli(from_logits=True, name="logits")

    def freeze_weights(self, *other_variables: keras.Variable) -> AbstractContextManager[object]:
        """Return a context in which the weights get no gradient and no variable is updated."""
        decoder_variables = getattr(self.decoder, "variables", ())
        variables = [*decoder_variables, *self.likelihood.variables, *other_variables]
        return keras.StatelessScope([(v, ops.stop_gradient(v.value)) for v in variables])

    def decode_rows(self, z: Tensor, condition: Nest = None, training: bool = False) -> Nest:
        """Decode `(n, d)` to `(n, ...)`."""
        inputs = pack_decoder_inputs(self.decoder, z, condition)
        return to_density_dtype(self._runner(inputs, training))

    def decode_particles(self, z: Tensor, condition: Nest = None, training: bool = False) -> Nest:
        """Decode `(b, m, d)` to `(b, m, ...)`. The condition has b rows."""
        row_count, particle_count, latent_dim = ops.shape(z)
        condition = map_arrays(lambda array: ops.repeat(array, particle_count, axis=0), condition)
        output = self.decode_rows(ops.reshape(z, (-1, latent_dim)), condition, training)
        return _split_particle_axis(output, row_count, particle_count)

    def decode_without_gradient(self, z: Tensor, condition: Nest) -> Nest:
        """Decode `(b, m, d)` in training mode, with no gradient and no update of any variable."""

        def decode_frozen(points: Tensor, method: Callable[..., Nest] = self.decode_rows) -> Nest:
            with self.freeze_weights():
                return method(ops.stop_gradient(points), condition, training=True)

        if not (self.is_wide and runs_on_cpu()):
            return decode_frozen(z, self.decode_particles)
        # Decoding one particle of every row at a time needs 1 / m of the memory.
        outputs = ops.map(decode_frozen, ops.swapaxes(z, 0, 1))
        return map_arrays(lambda array: ops.swapaxes(array, 0, 1), outputs)

    def decode_for_scoring(self, z: Tensor, condition: Nest) -> Nest:
        """Decode `(b, m, d)` for a few rows, with no gradient.

        It runs in inference mode, because so few rows would distort any batch statistics.
        """
        with self.freeze_weights():
            return self.decode_particles(z, condition, training=False)

    def decode_shared_points(self, points: Tensor) -> Nest:
        """Decode `(n, d)` in training mode, with no gradient and in bounded memory.

        `POINTS_PER_CHUNK` must divide n.
        """
        point_count, latent_dim = points.shape
        chunk_count = point_count // POINTS_PER_CHUNK
        # The chunks are interleaved, so that each one has the batch statistics of the whole.
        chunks = ops.reshape(points, (POINTS_PER_CHUNK, chunk_count, latent_dim))
        output = self.decode_without_gradient(chunks, None)
        return map_arrays(lambda a: ops.reshape(a, (point_count, *tuple(a.shape)[2:])), output)


def pack_decoder_inputs(decoder: object, z: Tensor, condition: Nest) -> Nest:
    """Arrange z and the condition as the decoder declares its inputs, or as `[z, condition]`."""
    if condition is None:
        return z
    declared_inputs = get_declared_inputs(decoder)
    if not tree.is_nested(declared_inputs):
        return [z, condition]
    names = get_input_names(declared_inputs)
    is_dict = isinstance(declared_inputs, dict)
    if isinstance(condition, dict) and len(set(names) - set(condition)) == 1 and "" not in names:
        values = [condition.get(name, z) for name in names]
        return dict(zip(names, values, strict=True)) if is_dict else values
    values = [z, *tree.flatten(condition)]
    if is_dict or len(values) != len(tree.flatten(declared_inputs)):
        raise ValueError(
            f"`condition` must hold each of the decoder's inputs {names} except z, and must be a "
            f"dict if those inputs are. Received: a {type(condition).__name__} with "
            f"{len(values) - 1} array(s)."
        )
    return tree.pack_sequence_as(declared_inputs, values)


def add_particle_axis(x: Nest, output: Nest, particle_count: int) -> Nest:
    """Reshape an output that the user decoded, `(b, m, ...)` or `(b · m, ...)`, to the former."""
    output = to_density_dtype(output)
    first_x = tree.flatten(x)[0]
    x_shape = tuple(first_x.shape)
    output_shape = tuple(tree.flatten(output)[0].shape)
    if len(output_shape) > len(x_shape) and output_shape[:2] == (x_shape[0], particle_count):
        return output
    has_static_rows = None not in (x_shape[0], output_shape[0])
    if has_static_rows and output_shape[0] != particle_count * x_shape[0]:
        raise ValueError(
            f"The decoder's output must hold {particle_count} reconstructions of each row of `x`, "
            f"with shape (batch, {particle_count}, ...) or (batch * {particle_count}, ...). "
            f"Received: shape {output_shape} for `x` of shape {x_shape}. Decode every particle."
        )
    return _split_particle_axis(output, ops.shape(first_x)[0], particle_count)


def _split_particle_axis(output: Nest, row_count: Tensor, particle_count: Tensor) -> Nest:
    """Reshape `(b · m, ...)` to `(b, m, ...)`."""
    return map_arrays(
        lambda array: ops.reshape(array, (row_count, particle_count, *tuple(array.shape)[1:])),
        output,
    )
