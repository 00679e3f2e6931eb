"""ALMOND's Langevin stage on a trained PMDVAE."""

from collections.abc import Sequence

import keras
import numpy as np

from keras_pmd._arrays import Config, Data, Nest, Seed, Verbose, get_density_dtype, make_rng
from keras_pmd._checks import check_choice
from keras_pmd._data.columns import ColumnRecord
from keras_pmd._networks.flat_weights import FlatWeights
from keras_pmd._saving.serialization import (
    deserialize_if_config,
    get_model_config,
    model_from_config,
    register,
    serialize,
)
from keras_pmd.almond.data.observations import check_example_count
from keras_pmd.almond.monitor import FitMonitor
from keras_pmd.almond.results import posteriors
from keras_pmd.almond.stochastic.trainer import TwoStageTrainer
from keras_pmd.distributions.likelihoods import Likelihood
from keras_pmd.distributions.mixture import Mixture
from keras_pmd.distributions.priors import Prior
from keras_pmd.inference.evidence import DEFAULT_SAMPLES
from keras_pmd.inference.joint import ExampleBlock, count_examples, make_single_block
from keras_pmd.inference.weighted_samples import WeightedSamples
from keras_pmd.vae.model import PMDVAE

LEARNING_RATE = 1e-3
NUM_PREDICTION_SAMPLES = 128


def check_langevin(langevin: str | None) -> str | None:
    if langevin is None:
        return None
    return check_choice("langevin", langevin, ("auto", "mala", "unadjusted"))


@register
class RefinedVAE(keras.Model):
    """The model that `ALMOND.from_vae` returns, in which U is the decoder's mean.

    Its methods have the arguments and the results of those of `ALMOND`.

    Args:
        vae: The `PMDVAE` to refine in place. It is available as the attribute `vae`.
        langevin: `"mala"`, `"unadjusted"`, or `None` for no refinement.
        seed: Random seed for `fit`.

    Example:
        >>> refined = pmd.ALMOND.from_vae(vae)  # and then refined.fit(x)
        >>> len(refined.encode(x[:3]))
        3
    """

    def __init__(
        self,
        vae: PMDVAE | Config,
        langevin: str | None = "mala",
        seed: int | None = None,
        **kwargs: object,
    ) -> None:
        super().__init__(**{**kwargs, "dtype": get_density_dtype(), "autocast": False})
        self.vae: PMDVAE = deserialize_if_config(vae)
        self.langevin = check_langevin(langevin)
        self.seed = seed
        self.columns = ColumnRecord()  # stays empty, because `vae` checks the column names
        self.acceptance_rates: np.ndarray | None = None
        self.built = True

    @property
    def likelihood(self) -> Likelihood:
        return self.vae.likelihood

    @property
    def prior(self) -> Prior:
        return self.vae.prior

    @property
    def latent_dim(self) -> int:
        return self.vae.latent_dim

    def fit(
        self,
        x: Data,
        verbose: Verbose = "auto",
        callbacks: Sequence[keras.callbacks.Callback] | None = None,
    ) -> keras.callbacks.History:
        """Maximize the marginal likelihood of x over the decoder, the likelihood and the prior.

        With `langevin=None`, no weight changes.
        """
        blocks = self._convert_data(x)
        check_example_count(count_examples(blocks))
        weights = FlatWeights(self.vae.decoder, self.likelihood, self.prior)
        trainer = TwoStageTrainer(self.vae.joint, weights, blocks, make_rng(self.seed))
        with FitMonitor(self, callbacks, verbose) as monitor:

            def report_round(vector: np.ndarray, logs: dict[str, float]) -> bool:
                return monitor.report_round(
                    "Langevin, network", logs, lambda: weights.write_vector(vector)
                )

            if self.langevin is not None:
                self.acceptance_rates = trainer.run_langevin_stage(
                    LEARNING_RATE, report_round, is_adjusted=self.langevin != "unadjusted"
                )
            monitor.final_loss = -float(trainer.estimate_log_probs(trainer.is_held_out).mean())
        return self.history

    def call(self, inputs: Nest) -> Nest:
        return self.vae(inputs)

    def log_prob(
        self,
        x: Data,
        num_samples: int = DEFAULT_SAMPLES,
        method: str = "auto",
        return_ess: bool = False,
        seed: Seed = 0,
        verbose: Verbose = "auto",
    ) -> np.ndarray | tuple[np.ndarray, np.ndarray]:
        """Estimate log p(x) for each row, `(n,)`."""
        return self.vae.log_prob(x, num_samples, method, return_ess, seed, verbose)

    def log_joint(self, x: Data, z: Data) -> np.ndarray:
        """Compute log p(x, z) for each row at each of the `(m, d)` points z, `(n, m)`."""
        return self.vae.log_joint(x, z)

    def encode(self, x: Data, seed: Seed = 0, verbose: Verbose = "auto") -> np.ndarray:
        """Compute E[Z | x], `(n, d)`."""
        blocks = self._convert_data(x)
        means = posteriors.compute_code_means(self.vae.joint, blocks, make_rng(seed), verbose)
        return means.astype(get_density_dtype())

    def posterior(self, x: Data, seed: Seed = 0, verbose: Verbose = "auto") -> Mixture:
        """Approximate p(z | x) for each row by a mixture."""
        blocks = self._convert_data(x)
        return posteriors.compute_code_mixtures(self.vae.joint, blocks, make_rng(seed), verbose)

    def predict(self, x: Data, seed: Seed = 0, verbose: Verbose = "auto") -> Nest:
        """Compute E[U | x], with the shape of x."""
        blocks = self._convert_data(x)
        joint = self.vae.joint
        rng = make_rng(seed)

        def summarize_mean(rows: Nest, samples: WeightedSamples) -> Nest:
            z = samples.resample_points(NUM_PREDICTION_SAMPLES, rng).astype(get_density_dtype())
            condition = joint.spec.split_inputs(rows)[1]
            return joint.map_rows(joint.compute_predictive_mean, z, condition, points=z.shape[1])

        return posteriors.summarize_samples(joint, blocks, summarize_mean, rng, verbose)

    def decode(self, z: Data, condition: Data = None) -> Nest:
        """Compute U for the points z, `(n, d)`."""
        return self.vae.decode(z, condition)

    def sample_latent(self, num_samples: int, seed: Seed = None, condition: Data = None) -> Nest:
        """Sample U from the model."""
        return self.vae.sample(num_samples, condition, seed=seed)

    def get_config(self) -> Config:
        return get_model_config(self) | {
            "vae": serialize(self.vae),
            "langevin": self.langevin,
            "seed": self.seed,
        }

    from_config = classmethod(model_from_config)  # type: ignore[var-annotated]

    def _convert_data(self, x: Data) -> list[ExampleBlock]:
        return make_single_block(self.vae.read(x))
