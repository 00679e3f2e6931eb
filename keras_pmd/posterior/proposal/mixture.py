"""A mixture of multivariate Student t distributions with full scale matrices."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from keras_pmd._arrays import Config, numpy_ops
from keras_pmd.distributions.elliptical import (
    compute_student_t_log_kernel,
    compute_student_t_log_normalizer,
    whiten_points,
)
from keras_pmd.inference.resampling import resample_systematic

_MAX_CHUNK_VALUES = 2**20  # bounds the (components, points, d) work array of `log_prob`
_MIN_CHI_SQUARE = 1e-30  # draws with few degrees of freedom can underflow to zero


class Tail(NamedTuple):
    """One term of the scale mixture that all components share."""

    weight: float
    df: float  # degrees of freedom


NEARLY_GAUSSIAN = (Tail(weight=1.0, df=1e3),)


@dataclass(frozen=True, eq=False)
class StudentTMixture:
    """A mixture of k components, mean + factor @ ε, where ε is a mixture of standard t variables.

    Attributes:
        log_weights: Normalized, `(k,)`.
        means: Shape `(k, d)`.
        factors: Square roots of the scale matrices, `(k, d, d)`.
        tails: The mixture that defines the distribution of ε.
    """

    log_weights: np.ndarray
    means: np.ndarray
    factors: np.ndarray
    tails: tuple[Tail, ...] = NEARLY_GAUSSIAN

    @property
    def num_components(self) -> int:
        return len(self.means)

    @cached_property
    def inverse_factors(self) -> np.ndarray:
        return np.linalg.inv(self.factors)

    @cached_property
    def _log_normalizers(self) -> np.ndarray:
        """The weighted log density of each tail and component at its mean, `(tails, k, 1)`."""
        dim = self.means.shape[1]
        tail_terms = [
            np.log(tail.weight) + compute_student_t_log_normalizer(tail.df, dim)
            for tail in self.tails
        ]
        component_terms = self.log_weights - np.linalg.slogdet(self.factors)[1]
        return np.add.outer(tail_terms, component_terms)[..., None]

    @cached_property
    def _df(self) -> np.ndarray:
        """The degrees of freedom, `(tails, 1, 1)`."""
        return np.array([tail.df for tail in self.tails])[:, None, None]

    def whiten_points(self, points: np.ndarray) -> np.ndarray:
        """Compute ε for each component and point: `(m, d)` to `(k, m, d)`."""
        return whiten_points(points, self.means, self.inverse_factors)

    def compute_component_log_probs(self, whitened: np.ndarray) -> np.ndarray:
        """Compute each component's weighted log density, `(k, m)`, from `whiten_points`."""
        log_terms = self._compute_log_terms(_compute_squared_norms(whitened))
        return log_terms[0] if len(self.tails) == 1 else numpy_ops.logsumexp(log_terms, axis=0)

    def compute_log_responsibilities(self, whitened: np.ndarray) -> np.ndarray:
        """Compute log p(component | point), `(k, m)`, from `whiten_points`."""
        return numpy_ops.log_softmax(self.compute_component_log_probs(whitened), axis=0)

    def log_prob(self, points: np.ndarray) -> np.ndarray:
        """Compute the log density: `(m, d)` to `(m,)`."""
        num_chunks = 1 + points.size * self.num_components // _MAX_CHUNK_VALUES
        log_probs = []
        for chunk in np.array_split(points, num_chunks):
            component_log_probs = self.compute_component_log_probs(self.whiten_points(chunk))
            log_probs.append(numpy_ops.logsumexp(component_log_probs, axis=0))
        return np.concatenate(log_probs)

    def compute_gradient(self, points: np.ndarray) -> np.ndarray:
        """Compute the gradient of the log density: `(m, d)` to `(m, d)`."""
        whitened = self.whiten_points(points)
        squared_norms = _compute_squared_norms(whitened)
        log_terms = self._compute_log_terms(squared_norms)
        responsibilities = numpy_ops.softmax(log_terms.reshape(-1, len(points)), axis=0)
        precisions = (self._df + points.shape[1]) / (self._df + squared_norms)
        coefficients = (responsibilities.reshape(log_terms.shape) * precisions).sum(0)
        return -((coefficients[..., None] * whitened) @ self.inverse_factors).sum(0)

    def sample(self, count: int, rng: np.random.Generator) -> np.ndarray:
        """Draw `(count, d)` points, stratified over components and tails."""
        tail_weights, df = np.array(self.tails).T
        weights = np.outer(np.exp(self.log_weights), tail_weights).ravel()
        indices = rng.permutation(resample_systematic(weights, count, rng.random(1)))
        components, tail_indices = np.divmod(indices, len(self.tails))
        df = df[tail_indices]
        radii = np.sqrt(df / np.maximum(rng.chisquare(df), _MIN_CHI_SQUARE))
        noise = radii[:, None] * rng.standard_normal((count, self.means.shape[1]))
        return self.means[components] + self.scale_noise(components, noise)

    def scale_noise(self, components: np.ndarray, noise: np.ndarray) -> np.ndarray:
        """Multiply each row of `(m, d)` noise by the factor of its component in `(m,)` indices."""
        return multiply_by_component(noise, self.factors.mT, components)

    def select_components(self, indices: np.ndarray) -> StudentTMixture:
        """Return the renormalized mixture of the components at `indices`."""
        log_weights = numpy_ops.log_softmax(self.log_weights[indices])
        return StudentTMixture(log_weights, self.means[indices], self.factors[indices], self.tails)

    def to_config(self) -> Config:
        return {
            "log_weights": self.log_weights,
            "means": self.means,
            "factors": self.factors,
            "tails": [(tail.weight, tail.df) for tail in self.tails],
        }

    @classmethod
    def from_config(cls, config: Config) -> StudentTMixture:
        tails = tuple(Tail(weight, df) for weight, df in config["tails"])
        return cls(config["log_weights"], config["means"], config["factors"], tails)

    def _compute_log_terms(self, squared_norms: np.ndarray) -> np.ndarray:
        """Compute the weighted log density of each tail and component, `(tails, k, m)`."""
        dim = self.means.shape[1]
        return self._log_normalizers + compute_student_t_log_kernel(squared_norms, self._df, dim)


def multiply_by_component(
    rows: np.ndarray, matrices: np.ndarray, components: np.ndarray
) -> np.ndarray:
    """Compute `rows[i] @ matrices[components[i]]` without gathering an `(m, d, d)` array."""
    if len(matrices) == 1:
        return rows @ matrices[0]
    result = np.empty_like(rows)
    for component, matrix in enumerate(matrices):
        is_member = components == component
        result[is_member] = rows[is_member] @ matrix
    return result


def merge_mixtures(mixtures: list[StudentTMixture], weights: np.ndarray) -> StudentTMixture:
    """Combine the components of `mixtures` in proportion to `weights`, with the default tails."""
    log_weights = [
        mixture.log_weights + np.log(weight / weights.sum())
        for mixture, weight in zip(mixtures, weights, strict=True)
    ]
    return StudentTMixture(
        np.concatenate(log_weights),
        np.concatenate([mixture.means for mixture in mixtures]),
        np.concatenate([mixture.factors for mixture in mixtures]),
    )


def _compute_squared_norms(whitened: np.ndarray) -> np.ndarray:
    return np.einsum("kmd,kmd->km", whitened, whitened)
