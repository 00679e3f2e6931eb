"""The result of `particle_mirror_descent`."""

from __future__ import annotations  # Keras and `inspect` would evaluate the ArviZ annotation

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import ArrayLike

from keras_pmd._arrays import Config, Seed, make_rng, numpy_ops
from keras_pmd._checks import check_count
from keras_pmd._saving.posterior import migrate_posterior_state, register_legacy_posterior_classes
from keras_pmd._saving.versions import FORMAT_VERSION
from keras_pmd._text import SummaryText, align_columns
from keras_pmd.inference.resampling import resample_systematic
from keras_pmd.posterior.priors.joint import JointPrior
from keras_pmd.posterior.priors.layout import UNNAMED_KEY
from keras_pmd.posterior.proposal.adaptive import PosteriorSample
from keras_pmd.posterior.proposal.mixture import StudentTMixture
from keras_pmd.posterior.proposal.mixture_fit import fit_mixture
from keras_pmd.posterior.solver import StepHistory

if TYPE_CHECKING:
    import arviz

type ParameterValues = np.ndarray | dict[str, np.ndarray]

_MIN_LOG_WEIGHT = -40  # draws with smaller normalized weights are not stored
_SUMMARY_LEVELS = np.array([0.05, 0.5, 0.95])
_SUMMARY_STD_DIGITS = 3  # significant digits of the standard deviation, which set a row's decimals
_NUM_ARVIZ_CHAINS = 4


@dataclass(eq=False, repr=False)
class Posterior:
    """A posterior as weighted particles, in the parameters' natural units.

    If the prior is a dict, each result is a dict too, and scalar parameters have no last axis.
    A posterior can be pickled if its prior can.

    Attributes:
        flat_particles: The particles, `(m, d)`, with a column for each of `names`.
        weights: The particles' weights, `(m,)`, which sum to 1.
        log_evidence: The estimate of log p(data).
        log_evidence_error: The Monte Carlo standard error of `log_evidence`.
        ess_history: The effective sample size, out of m, after each mirror step and at the end.
        moves: How the particles were renewed at each step: "kde" or "particles".
        notes: Descriptions of any fallback that changed how `log_likelihood` was evaluated.

    Example:
        >>> prior = {"slopes": pmd.priors.Normal(2)}
        >>> post = pmd.particle_mirror_descent(lambda t: t["slopes"][:, 0], prior, verbose=0)
        >>> post.names, post.sample(10)["slopes"].shape
        (['slopes[0]', 'slopes[1]'], (10, 2))
    """

    flat_particles: np.ndarray
    weights: np.ndarray
    log_evidence: float
    log_evidence_error: float
    ess_history: np.ndarray
    moves: list[str]
    notes: list[str]
    _joint_prior: JointPrior
    _mean: np.ndarray
    _std: np.ndarray
    _mean_error: np.ndarray
    _points: np.ndarray  # all draws of the final sample, unconstrained, (n, dim)
    _log_weights: np.ndarray  # normalized, (n,)
    _mixture: StudentTMixture  # on the coordinates of `_points`
    _is_mixture_fitted: bool = False  # if not, `log_prob` first refits it to `_points`

    @property
    def prior(self) -> object:
        """The `prior` argument of the run."""
        return self._joint_prior.source

    @property
    def names(self) -> list[str]:
        """The name of each coordinate, such as "sigma" or "beta[0]"."""
        return self._joint_prior.layout.get_coordinate_names()

    @property
    def particles(self) -> ParameterValues:
        """The particles, `(m, d)`."""
        return self._unflatten_values(self.flat_particles)

    def mean(self) -> ParameterValues:
        """Return the posterior means, `(d,)`."""
        return self._unflatten_values(self._mean.copy())

    def std(self) -> ParameterValues:
        """Return the posterior standard deviations, `(d,)`."""
        return self._unflatten_values(self._std.copy())

    def mean_error(self) -> ParameterValues:
        """Return the Monte Carlo standard errors of the means, `(d,)`."""
        return self._unflatten_values(self._mean_error.copy())

    def quantile(self, q: ArrayLike) -> ParameterValues:
        """Compute the marginal quantiles.

        Args:
            q: One level in [0, 1], or k levels.

        Returns:
            The quantiles, `(d,)` for one level and `(k, d)` for k levels.
        """
        levels = np.asarray(q, "float64")
        if not ((levels >= 0) & (levels <= 1)).all():
            raise ValueError(f"`q` must be in [0, 1], such as 0.9 for 90%. Received: q={q!r}.")
        return self._unflatten_values(self._compute_quantiles(levels))

    def sample(self, num_samples: int, seed: Seed = None) -> ParameterValues:
        """Resample the draws of the run, so a large sample contains duplicates.

        Args:
            num_samples: The number of draws.
            seed: The random seed for resampling.

        Returns:
            Equally weighted draws, `(num_samples, d)`.
        """
        rng = make_rng(seed)
        count = check_count("num_samples", num_samples)
        return self._unflatten_values(_resample_values(self._values, self._log_weights, count, rng))

    def log_prob(self, theta: ArrayLike | Mapping[str, ArrayLike]) -> np.ndarray:
        """Evaluate a mixture estimate of the log posterior density, in natural units.

        Args:
            theta: An array of shape `(..., d)`, or a dict like the result of `sample`.

        Returns:
            The log density, `(...)`, which is −inf outside the prior's support.
        """
        prior = self._joint_prior
        values = prior.layout.flatten_values(theta)
        points, log_jacobian = prior.unconstrain_values(values.reshape(-1, values.shape[-1]))
        with np.errstate(all="ignore"):
            log_prob = self._fitted_mixture.log_prob(points) - log_jacobian
        is_in_support = np.isfinite(prior.log_prob(points))
        return np.where(is_in_support, log_prob, -np.inf).reshape(values.shape[:-1])

    def summary(self) -> str:
        """Return a table of each parameter's statistics, followed by the log evidence."""
        statistics = np.vstack([self._mean, self._std, self._compute_quantiles(_SUMMARY_LEVELS)]).T
        rows = [["", "mean", "sd", *(f"{level:.0%}" for level in _SUMMARY_LEVELS), "mean's error"]]
        for index, name in enumerate(self.names):
            exponent = int(np.floor(np.log10(self._std[index] or 1)))
            decimals = max(_SUMMARY_STD_DIGITS - 1 - exponent, 0)
            cells = [f"{number:.{decimals}f}" for number in statistics[index]]
            rows.append([name, *cells, f"{self._mean_error[index]:.1g}"])
        evidence = f"log evidence: {self.log_evidence:.2f} ± {self.log_evidence_error:.2g}"
        return SummaryText("\n".join([*align_columns(rows), "", evidence, *self.notes]))

    def to_arviz(self, seed: Seed = 0) -> arviz.DataTree:
        """Convert about m equally weighted draws to four ArviZ chains. Requires the `arviz` extra.

        Args:
            seed: The random seed for resampling.
        """
        try:
            import arviz
        except ImportError as error:
            raise ImportError(
                "`to_arviz` requires ArviZ, which is not installed. In the project's directory, "
                "run `pip install '.[arviz]'`."
            ) from error
        chain_length = len(self.weights) // _NUM_ARVIZ_CHAINS
        draws = self.sample(_NUM_ARVIZ_CHAINS * chain_length, seed)
        named_draws = draws if isinstance(draws, dict) else {UNNAMED_KEY: draws}
        chains = {
            name: array.reshape(_NUM_ARVIZ_CHAINS, chain_length, *array.shape[1:])
            for name, array in named_draws.items()
        }
        return arviz.from_dict({"posterior": chains})

    def __repr__(self) -> str:
        return str(self.summary())

    def __getstate__(self) -> Config:
        """Return the saved format: built-in types, arrays, and the user's prior."""
        return {
            "format_version": FORMAT_VERSION,
            "particles": self.flat_particles,
            "weights": self.weights,
            "log_evidence": self.log_evidence,
            "log_evidence_error": self.log_evidence_error,
            "ess_history": self.ess_history,
            "moves": self.moves,
            "notes": self.notes,
            "prior": self._joint_prior.to_config(),
            "mean": self._mean,
            "std": self._std,
            "mean_error": self._mean_error,
            "points": self._points,
            "log_weights": self._log_weights,
            "mixture": self._mixture.to_config(),
            "is_mixture_fitted": self._is_mixture_fitted,
        }

    def __setstate__(self, state: Config) -> None:
        state = migrate_posterior_state(state)
        self.flat_particles = state["particles"]
        self.weights = state["weights"]
        self.log_evidence = state["log_evidence"]
        self.log_evidence_error = state["log_evidence_error"]
        self.ess_history = state["ess_history"]
        self.moves = state["moves"]
        self.notes = state["notes"]
        self._joint_prior = JointPrior.from_config(state["prior"])
        self._mean = state["mean"]
        self._std = state["std"]
        self._mean_error = state["mean_error"]
        self._points = state["points"]
        self._log_weights = state["log_weights"]
        self._mixture = StudentTMixture.from_config(state["mixture"])
        self._is_mixture_fitted = state["is_mixture_fitted"]

    @cached_property
    def _values(self) -> np.ndarray:
        return self._joint_prior.constrain_points(self._points)

    @cached_property
    def _fitted_mixture(self) -> StudentTMixture:
        if self._is_mixture_fitted:
            return self._mixture
        return fit_mixture(self._mixture, self._points, self._log_weights)

    def _unflatten_values(self, values: np.ndarray) -> ParameterValues:
        """Split the last axis by name, and convert 0-dimensional arrays to scalars."""
        theta = self._joint_prior.layout.unflatten_values(values)
        if isinstance(theta, dict):
            return {name: array[()] for name, array in theta.items()}
        return theta

    def _compute_quantiles(self, levels: np.ndarray) -> np.ndarray:
        weights = np.exp(self._log_weights)
        return np.quantile(self._values, levels, axis=0, weights=weights, method="inverted_cdf")


register_legacy_posterior_classes(Posterior)


def make_posterior(
    sample: PosteriorSample,
    history: StepHistory,
    num_particles: int,
    notes: list[str],
    rng: np.random.Generator,
) -> Posterior:
    """Summarize the solver's final sample, and resample it to `num_particles` particles."""
    proposal, draws = sample
    values = sample.compute_values()
    _, mean_error = draws.estimate_mean(values)
    log_weights = draws.normalize_log_weights()
    is_stored = log_weights > _MIN_LOG_WEIGHT
    values = values[is_stored]
    log_weights = log_weights[is_stored]

    particles = _resample_values(values, log_weights, num_particles, rng)
    weights = _match_moments(particles, *_compute_moments(values, np.exp(log_weights)))
    variance = particles.var(0)
    if weights is None:
        weights = np.full(num_particles, 1 / num_particles)
        mean_error = np.sqrt(mean_error**2 + variance / num_particles)
    mean, std = _compute_moments(particles, weights)
    has_error = mean_error > 0
    final_ess = (variance[has_error] / mean_error[has_error] ** 2).min(
        initial=1 / (weights @ weights)
    )
    step_ess = [fraction * num_particles for fraction in history.ess_fractions]
    log_evidence, log_evidence_error = draws.estimate_log_evidence()
    return Posterior(
        flat_particles=particles,
        weights=weights,
        log_evidence=log_evidence,
        log_evidence_error=log_evidence_error,
        ess_history=np.array([*step_ess, final_ess]),
        moves=history.representations,
        notes=notes,
        _joint_prior=proposal.target.prior,
        _mean=mean,
        _std=std,
        _mean_error=mean_error,
        _points=draws.flat_points[is_stored],
        _log_weights=log_weights,
        _mixture=proposal.mixture,
    )


def _resample_values(
    values: np.ndarray, log_weights: np.ndarray, count: int, rng: np.random.Generator
) -> np.ndarray:
    """Draw `count` rows of `values` by systematic resampling, in random order."""
    indices = resample_systematic(np.exp(log_weights), count, rng.random(1))
    return values[rng.permutation(indices)]


def _compute_moments(values: np.ndarray, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    mean = weights @ values
    return mean, np.sqrt(weights @ (values - mean) ** 2)


def _match_moments(particles: np.ndarray, mean: np.ndarray, std: np.ndarray) -> np.ndarray | None:
    """Find the maximum-entropy weights with this `mean` and `std` by Newton's method, if any."""
    count = len(particles)
    scores = (particles - mean) / np.where(std > 0, std, 1)
    features = np.column_stack([scores, scores**2 - (std > 0)])
    log_weights = np.zeros(count)
    for _ in range(12 if features.shape[1] < count / 4 else 0):
        weights = numpy_ops.softmax(log_weights)
        residual = weights @ features
        if np.abs(residual).max() < 1e-6:
            return weights if weights @ weights < 2 / count else None
        centered = features - residual
        covariance = centered.T * weights @ centered + 1e-9 * np.eye(len(residual))
        log_weights -= np.clip(features @ np.linalg.solve(covariance, residual), -2, 2)
    return None
