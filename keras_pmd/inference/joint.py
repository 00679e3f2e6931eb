"""The interface between a latent variable model and the estimators: its joint density p(x, z)."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import NamedTuple

import keras
import numpy as np
from keras import ops, tree

from keras_pmd._arrays import Nest, Tensor, count_rows, get_density_dtype
from keras_pmd._backends import backend, runs_on_cpu
from keras_pmd._backends.compiled import CompiledFunction
from keras_pmd._networks.introspection import benefits_from_xla
from keras_pmd.distributions.kernels import Kernel
from keras_pmd.distributions.mixture import Mixture
from keras_pmd.distributions.priors import Prior

# Limits on the size of one compiled call.
CPU_VALUES_PER_CALL = 2**20  # decoded values; about the size of a CPU cache
DEVICE_VALUES_PER_CALL = 2**25  # decoded values; enough to saturate an accelerator
MAX_POINTS_PER_CALL = 2**16

# Batches are padded to a fixed number of rows, so that each function compiles once.
ROW_BATCH_SIZE = 2048  # in `map_rows`
POINT_BATCH_SIZE = 256  # in `map_points`, whose callers have few rows left in late iterations
MAX_DEFAULT_BATCHES = 64  # with more batches, compiling a larger batch size saves time


class ExampleBlock(NamedTuple):
    """A group of b examples whose data rows have the same shape."""

    examples: np.ndarray  # (b,), indices in the user's data
    rows: Nest  # arrays of shape (b, ...)


def make_single_block(rows: Nest) -> list[ExampleBlock]:
    """Wrap a nest of arrays as one block, with one example per row."""
    return [ExampleBlock(np.arange(count_rows(rows)), rows)]


def count_examples(blocks: list[ExampleBlock]) -> int:
    """Return the total number of examples in `blocks`."""
    return sum(len(block.examples) for block in blocks)


def get_max_values_per_call() -> int:
    """Return the limit on decoded values in one compiled call, for the current device."""
    return CPU_VALUES_PER_CALL if runs_on_cpu() else DEVICE_VALUES_PER_CALL


def make_nan_error(row: int | np.integer) -> ValueError:
    """Create the error for a model that returned NaN for the example with index `row`."""
    return ValueError(
        f"The networks and the likelihood must return finite values. Received: NaN for row {row}. "
        "Check for NaN weights, for ids outside the range of an `Embedding`, and for logarithms or "
        "square roots of negative values in the networks or the likelihood."
    )


class Joint(ABC):
    """A joint density p(x, z) = p(z) p(x|z), with a mixture proposal for each posterior p(z|x).

    The density methods take and return tensors. `map_rows` and `map_points` compile such a method
    and apply it to NumPy arrays in batches. Shapes use b for rows, n for latent points, m for
    kernels and d for latent dimensions.

    Args:
        prior: p(z).
        kernel: The component distribution of the mixtures from `propose_mixture`.
        num_particles: m, the number of kernels in each mixture.
        owners: The layers and variables that the methods read.

    Attributes:
        pairwise_is_matmul: Whether `compute_pairwise_log_likelihood` is a matrix product, which
            creates no `(b, n, features)` array.
        allows_xla: Whether the methods may be compiled with XLA.
        is_conditional: Whether the decoder takes a condition, so that only rows with the same
            condition can share decoded points.
    """

    pairwise_is_matmul = False
    allows_xla = True
    is_conditional = False

    def __init__(
        self,
        prior: Prior,
        kernel: Kernel,
        num_particles: int,
        owners: Sequence[keras.Layer | keras.Variable],
    ) -> None:
        self.prior = prior
        self.kernel = kernel
        self.num_particles = num_particles
        self.owners = owners
        self.latent_dim = len(prior.get_moments()[0])
        self._compiled_functions: dict[object, CompiledFunction] = {}

    @property
    def variables(self) -> list[keras.Variable]:
        """The variables of `owners`, without duplicates."""
        variables_by_id = {}
        for owner in self.owners:
            for variable in getattr(owner, "variables", [owner]):
                variables_by_id[id(variable)] = variable
        return list(variables_by_id.values())

    # Densities, on tensors.

    @abstractmethod
    def propose_mixture(self, rows: Nest) -> tuple[Tensor, Tensor, Tensor]:
        """Return each row's proposal: log weights, `(b, m)`, and means and scales, `(b, m, d)`."""

    @abstractmethod
    def log_likelihood(self, rows: Nest, z: Tensor) -> Tensor:
        """Return log p(x|z) at each row's own points: `(b, n, d)` to `(b, n)`."""

    @abstractmethod
    def compute_pairwise_log_likelihood(self, rows: Nest, points: Tensor) -> Tensor:
        """Return log p(x|z) at points that all rows share: `(n, d)` to `(b, n)`.

        If it is a matrix product, it is centered on the first point to limit rounding error.
        """

    def compute_pairwise_log_likelihood_directly(self, rows: Nest, points: Tensor) -> Tensor:
        """Return the pairwise log-likelihood, `(b, n)`, without a matrix product.

        This is slower, but stays accurate for a likelihood with a very small scale.
        """
        shape = (ops.shape(tree.flatten(rows)[0])[0], *ops.shape(points))
        return self.log_likelihood(rows, ops.broadcast_to(points, shape))

    def log_density(self, rows: Nest, z: Tensor) -> Tensor:
        """Return log p(x, z) at each row's own points: `(b, n, d)` to `(b, n)`."""
        return self.log_likelihood(rows, z) + self.prior.log_prob(z)

    def compute_log_density_and_gradient(self, rows: Nest, z: Tensor) -> tuple[Tensor, Tensor]:
        """Return log p(x, z), `(b, n)`, and its gradient in z, `(b, n, d)`."""
        return backend.value_and_gradient(lambda z: self.log_density(rows, z), z)

    def compute_pairwise_log_density(self, points: Tensor, rows: Nest) -> Tensor:
        """Return log p(x, z) at shared points, with the points on axis 0: `(n, d)` to `(n, b)`."""
        log_likelihood = self.compute_pairwise_log_likelihood(rows, points)
        return ops.transpose(log_likelihood + self.prior.log_prob(points))

    def compute_pairwise_log_density_directly(self, points: Tensor, rows: Nest) -> Tensor:
        """Return the pairwise log density, `(n, b)`, without a matrix product."""
        log_likelihood = self.compute_pairwise_log_likelihood_directly(rows, points)
        return ops.transpose(log_likelihood + self.prior.log_prob(points))

    # Sizes, which determine the batching.

    @abstractmethod
    def count_values_per_point(self, rows: Nest = None) -> int:
        """Return the number of values that the decoder outputs for one point of one of `rows`."""

    def estimate_work_per_point(self, rows: Nest = None) -> int:
        """Return the cost of decoding one point, in values. Wide hidden layers may increase it."""
        return self.count_values_per_point(rows)

    def compute_max_points_per_call(self, rows: Nest = None) -> int:
        """Return the limit on latent points to decode in one compiled call."""
        point_count = get_max_values_per_call() // self.estimate_work_per_point(rows)
        return int(np.clip(point_count, 1, MAX_POINTS_PER_CALL))

    def get_sharing_labels(self, rows: Nest) -> np.ndarray:
        """Return an integer per row, `(b,)`. Rows with equal labels can share decoded points."""
        return np.zeros(count_rows(rows), int)

    # Compiled evaluation, on NumPy arrays.

    def compile_function(self, function: Callable[..., Nest]) -> CompiledFunction:
        """Compile `function`, which may read `variables`, without caching the result."""
        use_xla = self.allows_xla and benefits_from_xla(*self.owners)
        return CompiledFunction(function, self.variables, use_xla)

    def get_compiled(self, function: Callable[..., Nest]) -> CompiledFunction:
        """Return a cached compilation of `function`, which takes its batched arguments as a list.

        The result is called as `compiled([*batched], *shared)`.
        """
        key = (function, *map(id, self.variables))
        if key not in self._compiled_functions:
            self._compiled_functions[key] = self.compile_function(
                lambda batched, *shared: function(*batched, *shared)
            )
        return self._compiled_functions[key]

    def map_rows(self, function: Callable[..., Nest], *rows: Nest, points: int = 1) -> Nest:
        """Evaluate `function(*rows)` in batches of rows.

        Args:
            function: A function of tensors that returns a nest of `(b, ...)` tensors.
            *rows: Its arguments, each a nest of `(b, ...)` arrays.
            points: The number of latent points that `function` decodes per row.

        Raises:
            ValueError: If a result contains NaN.
        """
        max_batch_size = self.compute_max_points_per_call() // points
        results = self._map_in_batches(function, list(rows), max_batch_size, ROW_BATCH_SIZE)
        for result in tree.flatten(results):
            if np.isnan(result.max()):
                row_has_nan = np.isnan(result).reshape(len(result), -1).any(1)
                raise make_nan_error(row_has_nan.argmax())
        return results

    def map_points(self, function: Callable[..., Nest], rows: Nest, z: np.ndarray) -> Nest:
        """Evaluate `function(rows, z)` in batches along both axes: `(b, n, d)` to `(b, n, ...)`."""
        max_points = self.compute_max_points_per_call(rows)
        z = z.astype(get_density_dtype(), copy=False)
        results = [
            self._map_in_batches(
                function, [rows, chunk], max_points // chunk.shape[1], POINT_BATCH_SIZE
            )
            for chunk in np.split(z, range(max_points, z.shape[1], max_points), axis=1)
        ]
        return tree.map_structure(lambda *parts: np.concatenate(parts, axis=1), *results)

    def compute_proposal(self, rows: Nest) -> Mixture:
        """Evaluate `propose_mixture`, and return a mixture of NumPy arrays."""
        log_weights, means, scales = self.map_rows(
            self.propose_mixture, rows, points=self.num_particles
        )
        return Mixture(log_weights, means, scales, self.kernel)

    def _map_in_batches(
        self,
        function: Callable[..., Nest],
        arguments: list[Nest],
        max_batch_size: int,
        default_batch_size: int,
    ) -> Nest:
        if count_rows(arguments) > MAX_DEFAULT_BATCHES * default_batch_size:
            batch_size = max_batch_size
        else:
            batch_size = min(max_batch_size, default_batch_size)
        return self.get_compiled(function).map_batches(arguments, batch_size=max(batch_size, 1))
