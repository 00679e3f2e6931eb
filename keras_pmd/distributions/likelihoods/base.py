"""The `Likelihood` interface, and `Family`, which implements it from an elementwise density.

In the shapes, `b` is the batch size and `m` is the number of particles. `output` is the decoder's
output. With `missing=True`, NaN in `x` marks a missing value, which is marginalized out.
"""

from typing import NamedTuple, Self

import keras
import numpy as np
from keras import ops, tree

from keras_pmd._arrays import (
    Data,
    Nest,
    Shape,
    Tensor,
    append_axes,
    flatten_rows,
    get_density_dtype,
    map_arrays,
    to_density_dtype,
)
from keras_pmd.distributions.likelihoods.pairwise import (
    apply_pairwise_factors,
    compute_pairwise_factors,
)

_EMPTY_ROW_FILL_VALUE = 0.5  # inside the support of positive and unit-interval densities


class LikelihoodPart(NamedTuple):
    """One family, with the data and the decoder output that it applies to."""

    family: Family
    x: Tensor
    output: Nest


class Likelihood(keras.layers.Layer):
    """The distribution p(x | output) of the data given the decoder's output.

    A likelihood is a product of one or more parts, each of which is a `Family`. To define a
    likelihood, subclass `Family`.

    Example:
        >>> isinstance(vae.likelihood, pmd.likelihoods.Likelihood)
        True
    """

    built: bool

    def __init__(self, **kwargs: object) -> None:
        super().__init__(**{**kwargs, "dtype": get_density_dtype()})

    def split_parts(self, x: Nest, output: Nest) -> list[LikelihoodPart]:
        """Split `x` and `output` by family. Either argument may be `None`."""
        raise NotImplementedError

    def join_parts(self, values: list[Tensor]) -> Nest:
        """Combine `values`, one array for each part, into the structure of `x`."""
        raise NotImplementedError

    def get_families(self) -> list[Family]:
        """Return the family of each part."""
        return [part.family for part in self.split_parts(x=None, output=None)]

    def bind_output_shapes(self, x: Nest, output: Nest, leading: int = 1) -> None:
        """Validate the shapes of `output` against `x`, and configure each family for them.

        Args:
            x: The data, `(b, ...)`.
            output: The decoder's output.
            leading: The number of batch and particle axes of `output`.
        """
        for part in self.split_parts(x, output):
            row_shape = tuple(part.x.shape)[1:]
            output_shapes = [tuple(array.shape)[leading:] for array in tree.flatten(part.output)]
            part.family.check_shapes(row_shape, output_shapes)
            part.family.configure_for_shapes(row_shape, output_shapes)

    def build_for_data(self, x: Nest) -> int:
        """Create the weights for rows shaped like those of `x`, `(b, ...)`.

        Returns:
            The number of Gaussian residuals in one row.
        """
        num_residuals = 0
        for part in self.split_parts(x, output=None):
            row_shape = part.x.shape[1:]
            if not part.family.built:
                part.family.build((None, *row_shape))
            if part.family.has_residuals:
                num_residuals += int(np.prod(row_shape))
        self.built = True
        return num_residuals

    def resolve_column_names(self, x: Data) -> None:
        """Convert columns that were specified by name to indices, using the DataFrame `x`."""

    def clone(self) -> Self:
        """Create an unbuilt likelihood with the same configuration."""
        return self.from_config(self.get_config())

    def is_linear(self, missing: bool) -> bool:
        """Return whether `compute_pairwise_log_prob` reduces to a matrix product."""
        return all(family.is_linear(missing) for family in self.get_families())

    def has_uniform_support(self) -> bool:
        """Return whether all values of an array of `x` are known to have the same support."""
        return False

    def has_class_axis(self) -> Nest:
        """Return, for each array of `x`, whether the last axis of its mean indexes classes."""
        return False

    def log_prob(self, x: Nest, output: Nest, missing: bool = False) -> Tensor:
        """Compute log p(x | output) for each particle.

        Args:
            x: The data, `(b, ...)`.
            output: The decoder's output, `(b, m, ...)`.
            missing: Whether NaN in `x` marks a missing value.

        Returns:
            The log-likelihoods, `(b, m)`.
        """
        log_probs = [
            part.family.compute_row_log_prob(part.x, part.output, missing)
            for part in self.split_parts(x, output)
        ]
        return sum(log_probs[1:], start=log_probs[0])

    def compute_part_log_probs(
        self, x: Nest, output: Nest, missing: bool, weights: Nest
    ) -> list[Tensor]:
        """Compute `log_prob`, `(b, m)`, separately for each part.

        `weights` multiplies the log density of each value. It broadcasts to `x`, or is `None`.
        """
        parts = self.split_parts(x, output)
        if weights is None:
            return [
                part.family.compute_row_log_prob(part.x, part.output, missing) for part in parts
            ]
        weights = map_arrays(lambda array, weight: weight + ops.zeros_like(array), x, weights)
        part_weights = [part.x[:, None] for part in self.split_parts(weights, output=None)]
        return [
            part.family.compute_weighted_log_prob(part.x, part.output, missing, weight)
            for part, weight in zip(parts, part_weights, strict=True)
        ]

    def compute_pairwise_log_prob(
        self, x: Nest, output: Nest, missing: bool = False, relative: bool = False
    ) -> Tensor:
        """Compute log p(x_i | output_j) for every pair of rows.

        The rounding error is smallest for outputs that are close to `output[0]`.

        Args:
            x: The data, `(b, ...)`.
            output: The decoder's output, `(n, ...)`.
            missing: Whether NaN in `x` marks a missing value.
            relative: Whether each row of the result may omit an additive constant, which is faster.

        Returns:
            The log-likelihoods, `(b, n)`.
        """
        log_probs = [
            part.family.compute_family_pairwise_log_prob(part.x, part.output, missing, relative)
            for part in self.split_parts(x, output)
        ]
        return sum(log_probs[1:], start=log_probs[0])

    def mean(self, output: Nest) -> Nest:
        """Compute E[x | output]. For a class label, return the class probabilities."""
        raise NotImplementedError

    def format_mean(self, mean: Nest) -> Nest:
        """Convert the result of `mean` to the layout that the models' public methods return."""
        return mean

    def compute_point_estimate(self, mean: Nest) -> Nest:
        """Convert `mean` to values shaped like `x`: the mean itself, or the most probable class."""
        return mean

    def condition_on_observed(self, x: Nest, output: Nest) -> Nest:
        """Condition `output`, `(b, m, ...)`, on the observed values of `x`, for imputation.

        The result differs from `output` only if features are dependent, as in a one-hot vector.
        """
        return output

    def sample(self, output: Nest, rng: np.random.Generator) -> Nest:
        """Draw one sample of `x` for each row of `output` with `rng`, as NumPy arrays."""
        parts = self.split_parts(x=None, output=to_density_dtype(output))
        samples = [part.family.draw(part.output, rng).astype(get_density_dtype()) for part in parts]
        return self.join_parts(samples)


class Family(Likelihood):
    """A likelihood whose features are independent and follow one family of distributions.

    To define a family, implement `log_density` with `keras.ops`, and `draw`.

    Attributes:
        support: The valid values of `x`, as text for error messages.
        remedy: The advice in the error message for a value of `x` outside the support.
        output_range: The valid decoder outputs, as text for error messages; empty if unbounded.
        has_residuals: Whether the family implements `compute_residuals`, as `Gaussian` does.
        linear: Whether the log density has the form x · η(output) + f(output) + g(x).
        num_outputs: The number of arrays that the decoder returns for this family.

    Example:
        >>> class Laplace(pmd.likelihoods.Family):
        ...     def log_density(self, x, output):
        ...         return -keras.ops.abs(x - output) - np.log(2)
        ...
        ...     def draw(self, output, rng):
        ...         return rng.laplace(keras.ops.convert_to_numpy(output))
        >>> vae = pmd.PMDVAE(encoder, decoder, Laplace())
    """

    support = "finite"
    remedy = ""
    output_range = ""
    has_residuals = False
    linear = False
    num_outputs = 1

    def log_density(self, x: Tensor, output: Nest) -> Tensor:
        """Compute the elementwise log density. `x` and `output` broadcast against each other."""
        raise NotImplementedError

    def draw(self, output: Nest, rng: np.random.Generator) -> np.ndarray:
        """Draw one sample for each element of the tensor `output`, using `rng`."""
        raise NotImplementedError

    def compute_mean(self, output: Nest) -> Tensor:
        """Compute the elementwise mean. The default is `output` itself."""
        return output

    def compute_natural_parameter(self, output: Nest) -> Tensor:
        """Compute the natural parameter η(output). Only a `linear` family implements this."""
        raise NotImplementedError

    def update_statistics(self, x: Tensor) -> None:
        """Update the non-trainable weights from the training batch `x`, `(b, ...)`."""

    def find_invalid_values(self, x: Tensor) -> Tensor | None:
        """Return a mask of the values of `x` outside the support, or `None` if all are valid.

        `x` is a tensor or a NumPy array. NaN is valid if the family supports missing values.
        """
        return None

    def find_invalid_outputs(self, output: Nest) -> Tensor | None:
        """Return a mask of the outputs outside `output_range`, or `None` if all are valid."""
        return None

    def check_shapes(
        self, row_shape: tuple[int, ...], output_shapes: list[tuple[int, ...]]
    ) -> None:
        """Raise if `output_shapes` do not match `row_shape`. This does not modify the family.

        Args:
            row_shape: The shape of `x` without its batch axis.
            output_shapes: The shape of each decoder output without its batch and particle axes.
        """
        if output_shapes != [row_shape] * self.num_outputs:
            raise ValueError(
                f"The decoder must return {self.num_outputs} array(s) shaped like a row of `x`, "
                f"{row_shape}, for a {type(self).__name__} likelihood. Received: "
                f"{' and '.join(map(str, output_shapes))}. Change its last layer or reshape `x`."
            )

    def configure_for_shapes(
        self, row_shape: tuple[int, ...], output_shapes: list[tuple[int, ...]]
    ) -> None:
        """Set the attributes that depend on the shapes, which `check_shapes` has accepted."""

    def build(self, input_shape: Shape) -> None:
        pass

    def split_parts(self, x: Nest, output: Nest) -> list[LikelihoodPart]:
        if tree.is_nested(x):
            raise ValueError(
                f"`x` must be one array for a {type(self).__name__} likelihood. Received: "
                f"{len(tree.flatten(x))} arrays. Pass a list or dict with one likelihood for each "
                "array, or pass `conditional=True` if the second array is a label."
            )
        if isinstance(output, list | tuple) and len(output) == 1:
            output = output[0]
        return [LikelihoodPart(self, x, output)]

    def join_parts(self, values: list[Tensor]) -> Nest:
        return values[0]

    def mean(self, output: Nest) -> Nest:
        part = self.split_parts(x=None, output=output)[0]
        return self.compute_mean(part.output)

    def is_linear(self, missing: bool) -> bool:
        return self.linear

    def compute_row_log_prob(self, x: Tensor, output: Nest, missing: bool) -> Tensor:
        """Sum the log densities of each row: `(b, ...)` and `(b, m, ...)` to `(b, m)`."""
        return self.compute_weighted_log_prob(x, output, missing, weights=None)

    def compute_weighted_log_prob(
        self, x: Tensor, output: Nest, missing: bool, weights: Tensor
    ) -> Tensor:
        """Compute `compute_row_log_prob` with elementwise `weights`, `(b, 1, ...)` or `None`."""
        x, is_observed = zero_missing_values(ops.expand_dims(x, 1), missing)
        if is_observed is not None and not (self.linear or self.has_residuals):
            # Zero may be outside the support, where even a masked term has a NaN gradient.
            x = _fill_with_row_minimum(x, is_observed)
            output = _stop_gradient_of_empty_rows(output, is_observed)
        log_densities = self.log_density(x, output)
        if (missing or weights is not None) and len(log_densities.shape) < len(x.shape):
            raise ValueError(
                "With `allow_missing=True` or elementwise weights, the likelihood must return a "
                "log density for each value of `x`. Received: rows of shape "
                f"{tuple(log_densities.shape)[2:]}. Do not sum the log densities over the features."
            )
        if weights is not None:
            log_densities = log_densities * weights
        return sum_observed(log_densities, is_observed)

    def compute_family_pairwise_log_prob(
        self, x: Tensor, output: Nest, missing: bool, relative: bool
    ) -> Tensor:
        """Score every pair of rows for one part: `(b, ...)` and `(n, ...)` to `(b, n)`."""
        if not self.is_linear(missing):
            shared_output = map_arrays(lambda array: array[None], output)
            return self.compute_row_log_prob(x, shared_output, missing)
        parts = [LikelihoodPart(self, x, output)]
        log_ratios = apply_pairwise_factors(
            parts, compute_pairwise_factors(parts, missing), missing
        )
        if relative:
            return log_ratios
        reference = ops.stop_gradient(output[:1])
        return log_ratios + self.compute_row_log_prob(x, reference[None], missing)


def zero_missing_values(x: Tensor, missing: bool) -> tuple[Tensor, Tensor | None]:
    """Replace NaN in `x` with 0, because NaN propagates to gradients even through a mask.

    Returns:
        The filled tensor and the mask of observed values, or `(x, None)` with `missing=False`.
    """
    if not missing:
        return x, None
    # tf2onnx converts a `where` on any condition but `isnan` to products, which propagate NaN.
    is_missing = ops.isnan(x)
    return ops.where(is_missing, 0, x), ops.logical_not(is_missing)


def sum_observed(terms: Tensor, is_observed: Tensor | None) -> Tensor:
    """Sum `terms` over the observed features: `(b, m, ...)` to `(b, m)`."""
    if is_observed is not None:
        terms = ops.where(is_observed, terms, 0)
    return ops.sum(flatten_rows(terms, leading=2), axis=-1)


def _fill_with_row_minimum(x: Tensor, is_observed: Tensor) -> Tensor:
    """Replace the missing values of `x`, `(b, ...)`, with the row's smallest observed value."""
    feature_axes = tuple(range(1, len(x.shape)))
    minimum = ops.min(ops.where(is_observed, x, np.inf), feature_axes, keepdims=True)
    fill_values = ops.where(minimum < np.inf, minimum, _EMPTY_ROW_FILL_VALUE)
    return ops.where(is_observed, x, fill_values)


def _stop_gradient_of_empty_rows(output: Nest, is_observed: Tensor) -> Nest:
    """Stop the gradient of `output`, `(b, m, ...)`, in the rows that have no observed value."""
    has_observation = ops.any(is_observed, tuple(range(1, len(is_observed.shape))))

    def mask_gradient(array: Tensor) -> Tensor:
        mask = append_axes(has_observation, len(array.shape))
        return ops.where(mask, array, ops.stop_gradient(array))

    return map_arrays(mask_gradient, output)
