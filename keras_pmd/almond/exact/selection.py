"""Selects the family of the latent distribution.

The unrestricted maximum likelihood estimate is a few point masses, and a validation split would
lose more accuracy than selection among small models gains. Each candidate is therefore fitted to
all examples, and scored by the Hannan-Quinn criterion.
"""

import warnings
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from keras_pmd.almond.arrays import Array
from keras_pmd.almond.latent import candidates
from keras_pmd.almond.latent.candidates import Candidate, SharedParameter
from keras_pmd.almond.latent.distribution import LatentDistribution, ModelParameters

MAX_COMPONENTS = 8
MAX_SHARED_MEAN_FITS = 3
MAX_MIXTURE_DIM = 10
MIN_EXAMPLES_PER_PARAMETER = 3  # a candidate with fewer is skipped
MIN_INITIAL_LOADING = 0.3  # shape parameters have no gradient at a zero loading
NUM_KMEANS_RUNS = 4
CLUSTER_VARIANCE_INFLATION = 1.5  # hard assignments underestimate a component's variance
MIN_CLUSTER_VARIANCE = 1e-6


class CandidateFit(NamedTuple):
    candidate: Candidate  # its `parameters` are the estimate
    value: float  # the penalized log-likelihood, or −∞ if the candidate was not fitted
    num_examples: int

    @property
    def parameters(self) -> ModelParameters:
        return self.candidate.parameters

    @property
    def distribution(self) -> LatentDistribution:
        return self.candidate.distribution

    @property
    def score(self) -> float:
        """The Hannan-Quinn criterion, on the scale of the log-likelihood."""
        return self.value - self.candidate.complexity * max(1, np.log(np.log(self.num_examples)))


# Returns the best fit from several starting points in one family.
type FitFunction = Callable[[list[Candidate]], CandidateFit]


def search_candidates(
    gaussian_fit: CandidateFit, codes: Array, fit_function: FitFunction, rng: np.random.Generator
) -> list[CandidateFit]:
    """Fit increasingly flexible families while their scores improve.

    Args:
        gaussian_fit: The fit of the linear candidate.
        codes: Posterior samples of Z under that fit, `(any, d)`.
        fit_function: Maximizes the likelihood of a candidate.
        rng: Random generator for initializing mixtures.

    Returns:
        All fits, best first.
    """
    search = _CandidateSearch(gaussian_fit, codes, fit_function, rng)
    search.fit_sinh_arcsinh_families()
    if gaussian_fit.distribution.latent_dim <= MAX_MIXTURE_DIM:
        shared_scale_fits = search.fit_shared_scale_mixtures()
        shared_mean_fits = search.fit_shared_mean_mixtures()
        search.fit_unconstrained_mixtures(shared_scale_fits, shared_mean_fits[0])
    return sort_fits(search.fits)


def sort_fits(fits: list[CandidateFit]) -> list[CandidateFit]:
    """Sort by descending score."""
    return sorted(fits, key=lambda fit: -fit.score)


def make_bimodal_candidate(
    parameters: ModelParameters, codes: Array, rng: np.random.Generator
) -> Candidate:
    """Return a mixture of two components with a shared scale, initialized by k-means."""
    distribution = _cluster_components(parameters.distribution, codes, 2, rng)
    return candidates.make_mixture_candidate(
        parameters._replace(distribution=distribution), "scales"
    )


class _CandidateSearch:
    """The state of `search_candidates`. `fits` holds the completed fits in order."""

    def __init__(
        self,
        gaussian_fit: CandidateFit,
        codes: Array,
        fit_function: FitFunction,
        rng: np.random.Generator,
    ) -> None:
        self.fits = [gaussian_fit]
        self._gaussian_fit = gaussian_fit
        self._initial = _raise_small_loadings(gaussian_fit.parameters)
        self._codes = codes
        self._fit_function = fit_function
        self._rng = rng

    def fit_sinh_arcsinh_families(self) -> None:
        skewed = self._fit_family([candidates.make_skewed_candidate(self._initial)])
        starts = (skewed.parameters, self._initial)
        shared = self._fit_family([candidates.make_shared_shape_candidate(p) for p in starts])
        if self._initial.distribution.output_dim > 1:
            self._fit_family([candidates.make_separate_shapes_candidate(shared.parameters)])

    def fit_shared_scale_mixtures(self) -> list[CandidateFit]:
        initial = self._initial.distribution
        fits: list[CandidateFit] = []
        for num_components in range(2, MAX_COMPONENTS + 1):
            starts = [_cluster_components(initial, self._codes, num_components, self._rng)]
            if fits:
                starts.append(_add_outlier_component(fits[-1].distribution, self._codes))
            fits.append(self._fit_mixture(starts, shared="scales"))
            # Two components can fit three equal modes poorly, and if d = 1 a third is cheap.
            must_continue = initial.latent_dim == 1 and num_components == 2
            if not (must_continue or self._is_competitive(fits[-1])):
                break
            if num_components > 2 and fits[-1].score <= fits[-2].score:
                break
        return fits

    def fit_shared_mean_mixtures(self) -> list[CandidateFit]:
        start = _make_spike_and_slab(self._initial.distribution)
        fits = [self._fit_mixture([start], shared="means")]
        while len(fits) < MAX_SHARED_MEAN_FITS and fits[-1].score >= self._get_best_score():
            start = _add_wide_component(fits[-1].distribution)
            fits.append(self._fit_mixture([start], shared="means"))
        return fits

    def fit_unconstrained_mixtures(
        self, shared_scale_fits: list[CandidateFit], shared_mean_fit: CandidateFit
    ) -> None:
        """Start each size from the constrained fits of that size, and from the previous size."""
        starts = [shared_scale_fits[0].distribution, shared_mean_fit.distribution]
        previous = self._fit_mixture(starts, shared=None)
        for constrained in shared_scale_fits[1:]:
            if not (self._is_competitive(previous) or self._is_competitive(constrained)):
                break
            extended = _add_outlier_component(previous.distribution, self._codes)
            fit = self._fit_mixture([constrained.distribution, extended], shared=None)
            if fit.score <= previous.score:
                break
            previous = fit

    def _fit_family(self, starts: list[Candidate]) -> CandidateFit:
        num_examples = self._gaussian_fit.num_examples
        if MIN_EXAMPLES_PER_PARAMETER * starts[0].complexity > num_examples:
            return CandidateFit(starts[0], -np.inf, num_examples)
        self.fits.append(self._fit_function(starts))
        return self.fits[-1]

    def _fit_mixture(
        self, distributions: list[LatentDistribution], shared: SharedParameter
    ) -> CandidateFit:
        starts = [self._initial._replace(distribution=item) for item in distributions]
        return self._fit_family([candidates.make_mixture_candidate(p, shared) for p in starts])

    def _get_best_score(self) -> float:
        return max(fit.score for fit in self.fits)

    def _is_competitive(self, fit: CandidateFit) -> bool:
        """Return whether `fit` has at least half of the best gain over the Gaussian."""
        return 2 * fit.score >= self._gaussian_fit.score + self._get_best_score()


def _raise_small_loadings(parameters: ModelParameters) -> ModelParameters:
    loading = parameters.distribution.loading.copy()
    diagonal = np.diag(parameters.distribution.loading)
    magnitudes = np.maximum(np.abs(diagonal), MIN_INITIAL_LOADING)
    np.fill_diagonal(loading, np.copysign(magnitudes, diagonal))
    return parameters.update_distribution(loading=loading)


def _cluster_components(
    distribution: LatentDistribution, codes: Array, num_components: int, rng: np.random.Generator
) -> LatentDistribution:
    """Initialize components with a shared scale from the best of several runs of k-means."""
    from scipy.cluster.vq import kmeans2  # deferred, because the import is slow

    with warnings.catch_warnings(action="ignore"):  # an empty cluster is a valid initialization
        runs = [
            kmeans2(codes, num_components, minit="++", seed=rng) for _ in range(NUM_KMEANS_RUNS)
        ]
    inertias = [np.square(codes - means[labels]).sum() for means, labels in runs]
    means, labels = runs[np.argmin(inertias)]
    variance = CLUSTER_VARIANCE_INFLATION * (codes - means[labels]).var(0) + MIN_CLUSTER_VARIANCE
    return distribution._replace(
        logits=np.log(np.bincount(labels, minlength=num_components) + 1.0),
        means=means,
        scales=np.tile(np.sqrt(variance), (num_components, 1)),
    )


def _make_spike_and_slab(distribution: LatentDistribution) -> LatentDistribution:
    """Return a narrow component and a rarer, wider one, as sparse effects have."""
    scales = np.array([[0.4], [2.5]]) * np.ones(distribution.latent_dim)
    logits = np.array([0.0, -2.0])
    return distribution._replace(logits=logits, means=np.zeros_like(scales), scales=scales)


def _add_wide_component(distribution: LatentDistribution) -> LatentDistribution:
    """Add a component that is rarer and wider than all others."""
    return distribution._replace(
        logits=np.append(distribution.logits, distribution.logits.min() - 2),
        means=np.vstack([distribution.means, distribution.means[0]]),
        scales=np.vstack([distribution.scales, 3 * np.abs(distribution.scales).max(0)]),
    )


def _add_outlier_component(distribution: LatentDistribution, codes: Array) -> LatentDistribution:
    """Add a rare component at the code that is farthest from all existing components."""
    logits, means, scales, *_ = distribution
    squared_distances = np.square((codes[:, None] - means) / scales).sum(2).min(1)
    return distribution._replace(
        logits=np.append(logits, logits.max() - 4),
        means=np.vstack([means, codes[squared_distances.argmax()]]),
        scales=np.vstack([scales, scales[logits.argmax()]]),
    )
