"""Calls a user's log-likelihood with named values, and validates the shape of its result."""

from collections.abc import Callable

from keras_pmd._arrays import Nest, Tensor, count_rows
from keras_pmd.posterior.log_density import OutputShapeError, TermsFn
from keras_pmd.posterior.priors.layout import NamedLayout


def make_terms_fn(
    log_likelihood: Callable[..., Tensor], layout: NamedLayout, data: Nest
) -> TermsFn:
    """Wrap `log_likelihood` as a function from `(m, size)` values and data to `(m, k)` terms."""
    if not callable(log_likelihood):
        raise ValueError(
            f"`log_likelihood` must be callable. Received: log_likelihood={log_likelihood!r}."
        )
    row_count = None if data is None else count_rows(data)

    def compute_terms(values: Tensor, data: Nest) -> Tensor:
        theta = layout.unflatten_values(values, scalar_shape=(1,))
        result = log_likelihood(theta) if row_count is None else log_likelihood(theta, data)
        return _validate_terms(result, values, row_count)

    return compute_terms


def _validate_terms(result: Tensor, values: Tensor, row_count: int | None) -> Tensor:
    """Return the log-likelihood of `(m, size)` values with shape `(m, k)`, or raise."""
    num_particles, size = values.shape
    shape = tuple(getattr(result, "shape", ()))
    if row_count is None and shape in ((num_particles,), (None,)):
        return result[:, None]
    is_matrix = len(shape) == 2 and shape[0] in (num_particles, None)
    # Without data, more columns than parameters indicate that (m,) was broadcast against (m, 1).
    max_columns = row_count or size
    if is_matrix and (shape[1] or 0) <= max_columns:
        return result
    if row_count is None:
        raise OutputShapeError(
            "Without `data`, `log_likelihood` must return one value for each particle, with "
            f"shape ({num_particles},). Received: shape {shape}."
        )
    raise OutputShapeError(
        "`log_likelihood` must return one value for each particle and row, with shape "
        f"(particles, rows) = ({num_particles}, {row_count}). Received: shape {shape}. "
        "Do not sum over the rows."
    )
