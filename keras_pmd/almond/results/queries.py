"""The interface of the posterior queries, which have an exact and a sampled implementation."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator

import numpy as np

from keras_pmd._arrays import Nest, Verbose
from keras_pmd.almond.arrays import Array, IndexArray
from keras_pmd.almond.data.blocks import StandardizedBlock, count_block_examples
from keras_pmd.almond.estimate import Estimate
from keras_pmd.almond.exact.marginal import MarginalLikelihood
from keras_pmd.almond.latent.families import ExactFamily
from keras_pmd.almond.latent.networks import MAX_EXACT_DIM
from keras_pmd.almond.results.marginals import PosteriorMarginals
from keras_pmd.almond.results.uncertainty import compute_variance_correction
from keras_pmd.distributions.mixture import Mixture

# Maps the indices `(b,)` and the marginals of some examples to a nest of `(b, ...)` arrays.
type MarginalSummaryFn = Callable[[IndexArray, PosteriorMarginals], Nest]


class PosteriorQueries(ABC):
    """Queries about the examples in `blocks` under `estimate`. Results are in example order."""

    def __init__(
        self,
        estimate: Estimate,
        blocks: list[StandardizedBlock],
        rng: np.random.Generator,
        verbose: Verbose,
    ) -> None:
        self.estimate = estimate
        self.blocks = blocks
        self.rng = rng
        self.verbose = verbose

    @abstractmethod
    def compute_log_prob(self, method: str, num_samples: int, *, return_ess: bool) -> Nest:
        """Compute log p(x), `(n,)`, and with `return_ess` the effective sample sizes too."""

    @abstractmethod
    def compute_log_joint(self, z: Array) -> Array:
        """Compute log p(x, z) at shared points: `(m, d)` to `(n, m)`."""

    @abstractmethod
    def compute_code_means(self) -> Array:
        """Compute E[Z | x], `(n, d)`."""

    @abstractmethod
    def compute_code_mixtures(self) -> Mixture:
        """Approximate each p(z | x) by a mixture with its mean and variance."""

    @abstractmethod
    def compute_latent_means(self) -> Array:
        """Compute E[U | x], `(n, q)`."""

    @abstractmethod
    def _summarize_plug_in_marginals(self, summarize: MarginalSummaryFn) -> Nest:
        """Summarize the marginals of U under the estimated parameters."""

    def summarize_marginals(self, summarize: MarginalSummaryFn, *, plug_in: bool) -> Nest:
        """Summarize the posterior of each coordinate of U, on the link's scale.

        Unless `plug_in` is true, the posteriors include the uncertainty of the parameters.
        """
        estimate = self.estimate
        output_dim = estimate.layout.output_dim
        correction = np.zeros((count_block_examples(self.blocks), output_dim))
        # A model with a network uses the uncertainty of the best parametric fit.
        if not plug_in and estimate.uncertainty and isinstance(estimate.link, ExactFamily):
            marginal = MarginalLikelihood(self.blocks, estimate.link, output_dim)
            correction = compute_variance_correction(
                marginal, estimate.standardization, estimate.uncertainty
            )

        def summarize_corrected(indices: IndexArray, marginals: PosteriorMarginals) -> Nest:
            return summarize(indices, marginals.add_variance(correction[indices]))

        return self._summarize_plug_in_marginals(summarize_corrected)

    def iterate_bootstrap_fits(self, num_resamples: int) -> Iterator[Estimate]:
        """Refit the selected family to each of `num_resamples` resamples of the examples."""
        raise ValueError(
            "`bootstrap_latent` needs a finished parametric fit, because refitting a network for "
            "each resample would be too slow. Received: a model whose latent distribution is "
            f"{self.estimate.report.candidate_name!r}. Fit with `transform='linear'` or `'auto'`, "
            f"on at most {MAX_EXACT_DIM} columns."
        )
