"""The joint prior over named, constrained parameters, as a density on unconstrained vectors.

Throughout the package, "values" are parameters in the user's units, `(m, size)`, and "points" are
the unconstrained coordinates in which the samplers work, `(m, dim)`.
"""

import copy
from collections.abc import Callable, Iterator, Mapping

import numpy as np

from keras_pmd._arrays import Config
from keras_pmd.posterior.priors.adapters import PriorAdapter, PriorSource, adapt_prior
from keras_pmd.posterior.priors.entries import NUM_PILOT_DRAWS, PriorEntry, parse_prior
from keras_pmd.posterior.priors.layout import NamedLayout
from keras_pmd.posterior.priors.reparameterization import ConditionalAffine, Reparameterization
from keras_pmd.posterior.priors.supports import BijectorTransform, IntervalTransform

NORMAL_IQR = 1.349  # the interquartile range of the standard normal distribution

# Finite-difference steps, relative to the prior's scale. Rounding in float32 forces a long step,
# whose truncation error is acceptable only with central differences.
_FORWARD_STEP = 1e-8
_CENTRAL_STEP = 3e-3
_MAX_FORWARD_EPSILON = 1e-10  # between the machine epsilons of float64 and float32
_MIN_STEP_IN_ULPS = 1e3  # keeps the step representable at the prior's median


class JointPrior:
    """The prior's density on points, and the map from points to values.

    Args:
        source: The `prior` argument of `particle_mirror_descent`.
        dtype: The dtype in which entries that use `keras.ops` are evaluated.

    Attributes:
        layout: The position of each named value in the vector of values.
        size: The length of the vector of values.
        dim: The length of a point, which is less than `size` if there is a simplex.
        reparameterization: The map from points to the supports' unconstrained coordinates.
        pilot_points: Draws from the prior, before any reparameterization.
        median: The median of `pilot_points`, `(dim,)`.
        scale: A robust standard deviation of `pilot_points`, `(dim,)`.
    """

    def __init__(self, source: PriorSource, dtype: str = "float32") -> None:
        self.source = source
        self._dtype = dtype
        self._entries = parse_prior(source, dtype)
        self._is_noncentered = False
        self.reparameterization = Reparameterization()
        self.layout = NamedLayout(
            tuple((entry.name, entry.shape, entry.value_slice) for entry in self._entries),
            is_named=isinstance(source, Mapping),
        )
        self.size = self._entries[-1].value_slice.stop
        self.dim = self._entries[-1].point_slice.stop
        self._update_pilot_statistics()

    @property
    def has_noncentered_form(self) -> bool:
        """Whether a dependent entry belongs to a location-scale family."""
        return any(entry.factory and entry.adapter.make_noncentering for entry in self._entries)

    def to_noncentered(self) -> JointPrior:
        """Return the same prior, with dependent entries standardized by their loc and scale."""
        prior = self.replace_reparameterization(Reparameterization())
        prior._is_noncentered = True
        prior._update_pilot_statistics()
        return prior

    def replace_reparameterization(self, reparameterization: Reparameterization) -> JointPrior:
        """Return the same prior, on the input coordinates of `reparameterization`."""
        prior = copy.copy(self)
        prior.reparameterization = reparameterization
        return prior

    def find_bounded_indices(self) -> np.ndarray:
        """Return the indices of the coordinates that are logs or logits of bounded values."""
        is_bounded = np.zeros(self.dim, bool)
        for entry in self._entries:
            if isinstance(entry.adapter.transform, IntervalTransform | BijectorTransform):
                is_bounded[entry.point_slice] = True
        return np.flatnonzero(is_bounded)

    @np.errstate(all="ignore")
    def sample(self, count: int, rng: np.random.Generator) -> np.ndarray:
        """Draw `(count, dim)` points."""
        values = np.empty((count, self.size))
        blocks = []
        for entry, adapter in self._iterate_conditionals(values):
            block = adapter.transform.unconstrain_values(adapter.sample(count, rng))
            values[:, entry.value_slice] = adapter.transform.constrain_points(block)[0]
            blocks.append(block)
        return self.reparameterization.inverse(np.concatenate(blocks, axis=1))[0]

    def log_prob(self, points: np.ndarray) -> np.ndarray:
        """Compute the log density of `(m, dim)` points, `(m,)`."""
        return self.compute_values_and_log_prob(points)[1]

    def constrain_points(self, points: np.ndarray) -> np.ndarray:
        """Map `(m, dim)` points to `(m, size)` values."""
        return self.compute_values_and_log_prob(points)[0]

    @np.errstate(all="ignore")
    def compute_values_and_log_prob(self, points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the results of `constrain_points` and `log_prob`, computed in one pass."""
        base_points, log_jacobian = self.reparameterization.forward(points)
        values, terms = self._compute_values_and_terms(base_points)
        log_prob = terms.sum(1) + log_jacobian
        return values, np.where(np.isfinite(log_prob), log_prob, -np.inf)

    @np.errstate(all="ignore")
    def unconstrain_values(self, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the points, NaN outside the support, and log |d values / d points|, `(m,)`."""
        base_points = np.empty((len(values), self.dim))
        log_jacobian = np.zeros(len(values))
        for entry, adapter in self._iterate_conditionals(values):
            block = adapter.transform.unconstrain_values(values[:, entry.value_slice])
            base_points[:, entry.point_slice] = block
            log_jacobian += adapter.transform.constrain_points(block)[1].sum(1)
        points, reparameterization_log_jacobian = self.reparameterization.inverse(base_points)
        return points, log_jacobian + reparameterization_log_jacobian

    @np.errstate(all="ignore")
    def compute_gradient(
        self,
        points: np.ndarray,
        value_gradient_fn: Callable[[np.ndarray], np.ndarray] = np.zeros_like,
    ) -> np.ndarray:
        """Compute the gradient of log prior(points) + f(values) with respect to the points.

        Args:
            points: Shape `(m, dim)`.
            value_gradient_fn: Maps `(m, size)` values to the gradient of f, which is 0 by default.

        Returns:
            The gradient, `(m, dim)`.
        """
        base_points = self.reparameterization.forward(points)[0]
        values, terms = self._compute_values_and_terms(base_points)
        is_in_support = np.isfinite(terms.sum(1))
        value_gradient = np.zeros_like(values)
        if is_in_support.any():
            value_gradient[is_in_support] = value_gradient_fn(values[is_in_support])
        gradient = self._estimate_base_gradient(base_points, values, terms, value_gradient)
        return self.reparameterization.pull_back_gradient(points, gradient)

    def to_config(self) -> Config:
        """Return the user's prior and the coordinate system, under the keys of the saved format."""
        transforms = self.reparameterization.transforms
        return {
            "source": self.source,
            "dtype": self._dtype,
            "is_noncentered": self._is_noncentered,
            "reparameterization": [transform.to_config() for transform in transforms],
        }

    @classmethod
    def from_config(cls, config: Config) -> JointPrior:
        prior = cls(config["source"], config["dtype"])
        if config["is_noncentered"]:
            prior = prior.to_noncentered()
        transforms = tuple(map(ConditionalAffine.from_config, config["reparameterization"]))
        return prior.replace_reparameterization(Reparameterization(transforms))

    def _update_pilot_statistics(self) -> None:
        self.pilot_points = self.sample(NUM_PILOT_DRAWS, np.random.default_rng(0))
        lower, self.median, upper = np.nanquantile(self.pilot_points, [0.25, 0.5, 0.75], axis=0)
        self.scale = np.where(upper > lower, (upper - lower) / NORMAL_IQR, 1.0)

    def _iterate_conditionals(
        self, values: np.ndarray
    ) -> Iterator[tuple[PriorEntry, PriorAdapter]]:
        """Yield each entry with its distribution, conditioned on the earlier columns of `values`.

        The caller may fill an entry's columns of `values` before it requests the next entry.
        """
        for entry in self._entries:
            if entry.factory is None:
                yield entry, entry.adapter
                continue
            arguments = {
                parent.name: parent.reshape_as_argument(values[:, parent.value_slice])
                for parent in self._entries
                if parent.name in entry.parents
            }
            adapter = adapt_prior(entry.label, entry.factory(**arguments), len(values), self._dtype)
            if self._is_noncentered and adapter.make_noncentering:
                adapter = adapter._replace(transform=adapter.make_noncentering())
            yield entry, adapter

    @np.errstate(all="ignore")
    def _compute_values_and_terms(self, base_points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the values, `(m, size)`, and terms that sum to the log density, `(m, dim)`."""
        values = np.empty((len(base_points), self.size))
        terms = np.empty_like(base_points)
        for entry, adapter in self._iterate_conditionals(values):
            block = base_points[:, entry.point_slice]
            entry_values, log_jacobian = adapter.transform.constrain_points(block)
            log_prob = adapter.log_prob(entry_values)
            if not adapter.is_factorized:
                log_prob = log_prob.sum(1, keepdims=True) / log_jacobian.shape[1]
            terms[:, entry.point_slice] = log_prob + log_jacobian
            values[:, entry.value_slice] = entry_values
        return values, terms

    def _estimate_base_gradient(
        self,
        base_points: np.ndarray,
        values: np.ndarray,
        terms: np.ndarray,
        value_gradient: np.ndarray,
    ) -> np.ndarray:
        """Apply the chain rule by finite differences, because SciPy has no derivatives.

        One perturbation covers all factorized entries on which no other entry depends. The
        remaining coordinates are perturbed one at a time, unless autodiff is available.
        """
        epsilon = max(entry.adapter.epsilon for entry in self._entries)
        is_central = epsilon > _MAX_FORWARD_EPSILON
        relative_step = _CENTRAL_STEP if is_central else _FORWARD_STEP
        steps = relative_step * self.scale + _MIN_STEP_IN_ULPS * epsilon * np.abs(self.median)

        def compute_changes(mask: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            """Perturb the masked coordinates, and return the changes in f and in the terms."""
            if is_central:
                upper = self._compute_values_and_terms(base_points + mask * steps / 2)
                lower = self._compute_values_and_terms(base_points - mask * steps / 2)
            else:
                upper = self._compute_values_and_terms(base_points + mask * steps)
                lower = (values, terms)
            return (upper[0] - lower[0]) * value_gradient, upper[1] - lower[1]

        parent_names = {name for entry in self._entries for name in entry.parents}
        change = np.empty_like(base_points)
        separable_entries = []
        is_separable = np.zeros(self.dim, bool)
        for entry in self._entries:
            is_leaf = entry.name not in parent_names
            log_density = entry.adapter.differentiable_log_prob
            columns = entry.point_slice
            if is_leaf and entry.adapter.is_factorized:
                separable_entries.append(entry)
                is_separable[columns] = True
            elif is_leaf and log_density and log_density.gradient_fn:
                gradient = log_density.gradient_fn(base_points[:, columns])
                gradient = gradient + value_gradient[:, entry.value_slice]
                change[:, columns] = gradient * steps[columns]
            else:
                for index in range(columns.start, columns.stop):
                    f_change, term_change = compute_changes(np.arange(self.dim) == index)
                    change[:, index] = f_change.sum(1) + term_change.sum(1)
        if separable_entries:
            f_change, term_change = compute_changes(is_separable)
            for entry in separable_entries:
                columns = entry.point_slice
                change[:, columns] = f_change[:, entry.value_slice] + term_change[:, columns]
        return change / steps
