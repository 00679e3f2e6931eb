"""Converts an `Estimate` to and from the document that `_saving.almond` defines.

The document's keys are fixed there and validated on saving too, so renaming a field of a record
raises an error until this module maps the field to its key.
"""

from collections.abc import Callable

import keras
import numpy as np

from keras_pmd._arrays import Config
from keras_pmd._saving import almond as saved_format
from keras_pmd.almond.arrays import EMPTY, Array
from keras_pmd.almond.data.observations import DataLayout
from keras_pmd.almond.data.standardization import Standardization
from keras_pmd.almond.estimate import Estimate, FitReport
from keras_pmd.almond.latent import networks
from keras_pmd.almond.latent.distribution import LatentDistribution, ModelParameters
from keras_pmd.almond.latent.families import make_link
from keras_pmd.almond.problem import FitOptions
from keras_pmd.almond.results.uncertainty import ParameterUncertainty, ReportedQuantities
from keras_pmd.distributions import likelihoods


def serialize_estimate(estimate: Estimate) -> np.ndarray:
    """Return the bytes of everything in `estimate` but the Keras weights."""
    report = estimate.report._asdict()
    if estimate.report.standard_errors is not None:
        report["standard_errors"] = estimate.report.standard_errors._asdict()
    uncertainty = None
    if estimate.uncertainty is not None:
        uncertainty = {
            "parameters": _serialize_parameters(estimate.uncertainty.parameters),
            "covariance_factor": estimate.uncertainty.covariance_factor,
        }
    document = {
        "layout": estimate.layout._asdict(),
        "standardization": estimate.standardization._asdict(),
        "parameters": _serialize_parameters(estimate.parameters),
        "report": report,
        "uncertainty": uncertainty,
        "networks": {
            "decoder_kind": estimate.networks.decoder_kind,
            "has_encoder": estimate.networks.encoder is not None,
        },
    }
    return saved_format.encode_document(document)


def deserialize_estimate(
    data: np.ndarray, likelihood: likelihoods.Family, transform: str | keras.Layer
) -> Estimate:
    """Invert `serialize_estimate`, with new networks into which Keras then loads the weights."""
    document = saved_format.decode_document(data)
    latent_dim, output_dim = document["parameters"]["distribution"]["loading"].shape
    decoder_kind = document["networks"]["decoder_kind"]
    has_encoder = document["networks"]["has_encoder"]
    model_networks = networks.ModelNetworks(
        decoder_kind,
        _build_decoder(decoder_kind, latent_dim, output_dim, transform),
        networks.build_encoder(latent_dim, output_dim) if has_encoder else None,
        networks.make_trainable_likelihood(likelihood, document["layout"]["num_columns"]),
    )
    return _build_estimate(document, likelihood, model_networks)


def _serialize_parameters(parameters: ModelParameters) -> Config:
    return parameters._asdict() | {"distribution": parameters.distribution._asdict()}


def _deserialize_parameters(section: Config) -> ModelParameters:
    distribution = LatentDistribution(**section["distribution"])
    return ModelParameters(distribution, section["effects"], section["log_noise"])


def _build_decoder(
    kind: networks.DecoderKind | None,
    latent_dim: int,
    output_dim: int,
    transform: str | keras.Layer,
) -> keras.Layer | None:
    if kind is None:
        return None
    if kind == "residual":
        return networks.build_residual_network(latent_dim, output_dim)
    if kind == "format_1":
        return saved_format.Transform(latent_dim, output_dim, networks.build_residual_network)
    if isinstance(transform, str):
        raise ValueError(
            "`transform` must be a Keras model to load weights that were fitted with one. "
            f"Received: transform={transform!r}. Construct ALMOND with the same architecture."
        )
    return transform


def _build_estimate(
    document: Config, likelihood: likelihoods.Family, model_networks: networks.ModelNetworks
) -> Estimate:
    report = dict(document["report"])
    if report["standard_errors"] is not None:
        report["standard_errors"] = ReportedQuantities(**report["standard_errors"])
    uncertainty = None
    if document["uncertainty"] is not None:
        uncertainty = ParameterUncertainty(
            _deserialize_parameters(document["uncertainty"]["parameters"]),
            document["uncertainty"]["covariance_factor"],
        )
    return Estimate(
        layout=DataLayout(**document["layout"]),
        likelihood_template=likelihood,
        standardization=Standardization(**document["standardization"]),
        parameters=_deserialize_parameters(document["parameters"]),
        report=FitReport(**report),
        uncertainty=uncertainty,
        networks=model_networks,
    )


class Format1Loader:
    """The layers into which Keras loads a format 1 file, in which every array is a layer weight.

    Attributes:
        encoder: The model must return it as its `encoder`.
        layers: The model must track them, so that they are in its `layers`.
        completion_hook: A layer that Keras must load after those. It passes the estimate to
            `set_estimate`.
    """

    def __init__(
        self, layout: DataLayout, options: FitOptions, set_estimate: Callable[[Estimate], None]
    ) -> None:
        self._layout = layout
        self._options = options
        self._prior_reader, self._measurement_reader = saved_format.make_format_1_readers()
        self._decoder_kind: networks.DecoderKind = "custom"
        self.layers: list[keras.Layer] = [self._prior_reader, self._measurement_reader]
        if isinstance(options.transform, str):
            self._decoder_kind = "format_1"
            self.layers.append(self._make_decoder())
        self.encoder = networks.build_encoder(options.latent_dim, layout.output_dim)
        self.completion_hook = saved_format.StoredArrays(
            lambda: set_estimate(self._make_estimate())
        )

    def _make_decoder(self) -> keras.Layer:
        options = self._options
        output_dim = self._layout.output_dim
        return _build_decoder(self._decoder_kind, options.latent_dim, output_dim, options.transform)

    def _make_estimate(self) -> Estimate:
        # The decoder and the likelihood are copies. Keras saves each layer at only one path, and
        # would otherwise choose the paths of format 1 again.
        template = self._options.likelihood
        decoder = self._make_decoder()
        if self._decoder_kind == "format_1":
            decoder.set_weights(self.layers[-1].get_weights())
        likelihood = networks.make_trainable_likelihood(template, self._layout.num_columns)
        if likelihood is not None:
            likelihood.set_weights(template.get_weights())
        noise_unit, log_noise = _read_learned_noise(template)
        document = saved_format.migrate_format_1_estimate(
            self._layout._asdict(),
            self._options.latent_dim,
            self._prior_reader.arrays,
            self._measurement_reader.arrays,
            noise_unit,
            log_noise,
            self._decoder_kind,
        )
        model_networks = networks.ModelNetworks(
            self._decoder_kind, decoder, self.encoder, likelihood
        )
        return _build_estimate(document, template, model_networks)


def _read_learned_noise(likelihood: likelihoods.Family) -> tuple[Array, Array]:
    """Return the `noise_unit` and the `log_noise` that reproduce a trained `likelihood`."""
    link = make_link(likelihood)
    if not link.learns_noise:
        return np.ones(1), EMPTY
    if isinstance(likelihood, likelihoods.Gaussian):
        scale = np.ravel(likelihood.scale).astype(float)
        return scale, np.zeros(len(scale))
    return np.ones(1), np.log(likelihood.dispersion.astype(float) / link.dispersion)
