"""Posterior queries through the Keras density, for models that have no exact likelihood."""

from functools import cached_property

import numpy as np

from keras_pmd._arrays import Nest
from keras_pmd.almond.arrays import Array
from keras_pmd.almond.results import posteriors
from keras_pmd.almond.results.marginals import PosteriorMarginals
from keras_pmd.almond.results.queries import MarginalSummaryFn, PosteriorQueries
from keras_pmd.almond.stochastic.rows import QUERY_SMOOTHING_WIDTH
from keras_pmd.distributions.mixture import Mixture
from keras_pmd.inference import evidence
from keras_pmd.inference.joint import ExampleBlock
from keras_pmd.inference.weighted_samples import WeightedSamples

# An example's posterior sample of U has about this many values, within the bounds on its size.
SAMPLE_VALUES = 2**14
MIN_SAMPLES = 128
MAX_SAMPLES = 512


class SampledQueries(PosteriorQueries):
    """Answers queries with the estimators of `keras_pmd.inference`."""

    def compute_log_prob(self, method: str, num_samples: int, *, return_ess: bool) -> Nest:
        return evidence.estimate_log_evidence(
            self.estimate.joint,
            self._joint_blocks,
            self.rng,
            self.verbose,
            method,
            num_samples,
            return_ess=return_ess,
        )

    def compute_log_joint(self, z: Array) -> Array:
        return evidence.compute_log_joint(self.estimate.joint, self._joint_blocks, z)

    def compute_code_means(self) -> Array:
        joint = self.estimate.joint
        return posteriors.compute_code_means(joint, self._joint_blocks, self.rng, self.verbose)

    def compute_code_mixtures(self) -> Mixture:
        joint = self.estimate.joint
        return posteriors.compute_code_mixtures(joint, self._joint_blocks, self.rng, self.verbose)

    def compute_latent_means(self) -> Array:
        def summarize_mean(_: Nest, samples: WeightedSamples) -> Array:
            return self.estimate.apply_inverse_link(self._resample_latent(samples)).mean(1)

        return posteriors.summarize_samples(
            self.estimate.joint, self._joint_blocks, summarize_mean, self.rng, self.verbose
        )

    def _summarize_plug_in_marginals(self, summarize: MarginalSummaryFn) -> Nest:
        def summarize_batch(rows: Nest, samples: WeightedSamples) -> Nest:
            points = self._resample_latent(samples).mT
            weights = np.full(points.shape[2], 1 / points.shape[2])
            return summarize(rows["index"], PosteriorMarginals.from_points(weights, points))

        return posteriors.summarize_samples(
            self.estimate.joint,
            self._joint_blocks,
            summarize_batch,
            self.rng,
            self.verbose,
            num_chains=MAX_SAMPLES,
        )

    @cached_property
    def _joint_blocks(self) -> list[ExampleBlock]:
        """The input of the joint, with each example's index added to its row."""
        blocks = self.estimate.to_joint_blocks(self.blocks, QUERY_SMOOTHING_WIDTH)
        return [
            ExampleBlock(indices, rows | {"index": indices.astype("int32")})
            for indices, rows in blocks
        ]

    def _resample_latent(self, samples: WeightedSamples) -> Array:
        """Return equally weighted samples of U on the link's scale, `(b, m, q)`."""
        estimate = self.estimate
        num_samples = SAMPLE_VALUES // estimate.layout.output_dim
        num_samples = int(np.clip(num_samples, MIN_SAMPLES, MAX_SAMPLES))
        z = samples.resample_points(num_samples, self.rng)
        v = estimate.transform_codes(z.reshape(-1, z.shape[2]))
        return estimate.to_link_scale(v).reshape(len(z), num_samples, -1)
