"""The saved form of ALMOND's estimate, and the migrations from formats 1 to 3.

An estimate is saved as JSON, which preserves float64 exactly, under the store key `"estimate"`.
In memory it is a *document*: nested dicts with the keys of `SECTION_KEYS`, whose leaves are NumPy
arrays and JSON values. Keras saves the weights of any networks separately.
"""

import json
from collections.abc import Callable, Mapping, Sequence

import keras
import numpy as np
from keras import ops

from keras_pmd._arrays import Config, Nest, Tensor, get_density_dtype
from keras_pmd._checks import check_choice
from keras_pmd._saving.versions import FORMAT_VERSION, check_format_version

# The keys of each section. A key that names a section holds that section, or `None`. Formats 2
# and 3 stored the same values by position, in this order.
SECTION_KEYS = {
    "estimate": ("layout", "standardization", "parameters", "report", "uncertainty", "networks"),
    "layout": ("num_columns", "known_quantity", "num_fixed", "num_random"),
    "standardization": (
        "origin",
        "scale",
        "pooled_mean",
        "noise_unit",
        "effects_origin",
        "effects_basis",
        "mean_projection",
        "mean_to_effects",
    ),
    "parameters": ("distribution", "effects", "log_noise"),
    "distribution": ("logits", "means", "scales", "loading", "loc", "skew", "tails"),
    "report": (
        "candidate_name",
        "convergence",
        "log_likelihood",
        "num_scored",
        "num_examples",
        "num_values",
        "scores",
        "standard_errors",
        "index_map",
    ),
    "standard_errors": ("effects", "means", "stds", "correlations", "noise"),
    "uncertainty": ("parameters", "covariance_factor"),
    "networks": ("decoder_kind", "has_encoder"),
}
DECODER_KINDS = ("residual", "custom", "format_1")
_ARRAY_KEYS = {"dtype", "shape", "values"}


def encode_document(document: Config) -> np.ndarray:
    """Validate an estimate's document, and return it as the bytes of JSON."""
    _validate_section("estimate", document)
    content = {"format_version": FORMAT_VERSION, "estimate": document}
    return np.frombuffer(json.dumps(content, default=_encode_array).encode(), np.uint8)


def decode_document(data: np.ndarray) -> Config:
    """Return the validated document of an estimate that was saved in format 2 or later."""
    content = json.loads(np.asarray(data, np.uint8).tobytes(), object_hook=_decode_array)
    if isinstance(content, list):
        document = _migrate_positional_estimate(content)
    else:
        check_format_version(content.get("format_version"))
        _validate_keys("file", content, ("format_version", "estimate"))
        document = content["estimate"]
    _validate_section("estimate", document)
    return document


def _encode_array(array: np.ndarray) -> Config:
    return {"dtype": array.dtype.name, "shape": array.shape, "values": array.ravel().tolist()}


def _decode_array(entry: Config) -> Config | np.ndarray:
    if entry.keys() != _ARRAY_KEYS:
        return entry
    return np.array(entry["values"], entry["dtype"]).reshape(entry["shape"])


def _validate_section(name: str, section: Config) -> None:
    _validate_keys(name, section, SECTION_KEYS[name])
    for key, value in section.items():
        if key in SECTION_KEYS and value is not None:
            _validate_section(key, value)
    if name == "networks" and section["decoder_kind"] is not None:
        check_choice("decoder_kind", section["decoder_kind"], DECODER_KINDS)


def _validate_keys(name: str, section: object, expected_keys: Sequence[str]) -> None:
    received = list(section) if isinstance(section, dict) else section
    if not (isinstance(section, dict) and section.keys() == set(expected_keys)):
        raise ValueError(
            f"The section {name!r} of a saved ALMOND model must have the keys "
            f"{list(expected_keys)}. Received: {received!r}. The file is damaged, or keras-pmd did "
            "not write it."
        )


# Formats 2 and 3 stored each named tuple as its class name and a list of its fields.
_POSITIONAL_SECTIONS = {
    "Layout": "layout",
    "Units": "standardization",
    "Parameters": "parameters",
    "Law": "distribution",
    "Report": "report",
    "Quantities": "standard_errors",
    "Nearby": "uncertainty",
}
_POSITIONAL_DECODER_KINDS = {"own": "custom", "format 1": "format_1"}


def _migrate_positional_estimate(content: list[Config]) -> Config:
    records, networks = content
    kind = networks["kind"]
    values = [_migrate_positional_value(record) for record in records["fields"]]
    values.append(
        {
            "decoder_kind": _POSITIONAL_DECODER_KINDS.get(kind, kind),
            "has_encoder": networks["has_encoder"],
        }
    )
    return dict(zip(SECTION_KEYS["estimate"], values, strict=True))


def _migrate_positional_value(entry: Config) -> Nest:
    if "array" in entry:
        return np.array(entry["array"], entry["dtype"]).reshape(entry["shape"])
    if "record" not in entry:
        return entry["plain"]
    section = _POSITIONAL_SECTIONS[check_choice("record", entry["record"], _POSITIONAL_SECTIONS)]
    values = [_migrate_positional_value(field) for field in entry["fields"]]
    return dict(zip(SECTION_KEYS[section], values, strict=True))


# Format 1 had no document. Its layout was the build config, and its arrays were layer weights.
_FORMAT_1_LOG_VAR_RANGE = (-30.0, 20.0)
_FORMAT_1_MAX_SHAPED_DIM = 32  # a wider transform had no skew and no tails
_FORMAT_1_MAX_LOG_SLOPE = 12
_FORMAT_1_NUM_NODES = 3


def is_format_1_build_config(config: Config) -> bool:
    return "is_labelled" not in config


def migrate_format_1_layout(build_config: Config) -> Config:
    """Return the `"layout"` section."""
    old_keys = ("width", "known", "num_fixed", "num_random")
    _validate_keys("build_config", build_config, old_keys)
    return dict(zip(SECTION_KEYS["layout"], map(build_config.get, old_keys), strict=True))


def migrate_format_1_langevin(langevin: str | None) -> str | None:
    """Replace format 1's default with the current default."""
    return "auto" if langevin == "mala" else langevin


class StoredArrays(keras.layers.Layer):
    """Loads whichever arrays were saved at its path into `arrays`, and then calls `on_loaded`."""

    def __init__(self, on_loaded: Callable[[], None] | None = None) -> None:
        super().__init__()
        self.arrays: tuple[np.ndarray, ...] = ()
        self.on_loaded = on_loaded
        self.built = True

    def load_own_variables(self, store: Mapping[str, np.ndarray]) -> None:
        num_arrays = len(store.keys())
        self.arrays = tuple(np.array(store[str(index)], float) for index in range(num_arrays))
        if self.on_loaded is not None:
            self.on_loaded()


def make_format_1_readers() -> tuple[StoredArrays, StoredArrays]:
    """Return the layers that load format 1's prior, and its standardization and fixed effects."""
    # Keras derives the path of a layer in `Model.layers` from its class name.
    return type("LearnedMixture", (StoredArrays,), {})(), type("Measurement", (StoredArrays,), {})()


def migrate_format_1_estimate(
    layout: Config,
    latent_dim: int,
    prior_arrays: Sequence[np.ndarray],
    measurement_arrays: Sequence[np.ndarray],
    noise_unit: np.ndarray,
    log_noise: np.ndarray,
    decoder_kind: str,
) -> Config:
    """Return the document of a format 1 model.

    Args:
        layout: The result of `migrate_format_1_layout`.
        latent_dim: The length of Z.
        prior_arrays: The `arrays` of the first layer from `make_format_1_readers`.
        measurement_arrays: The `arrays` of the second layer.
        noise_unit: As in the section `"standardization"`, from the loaded likelihood.
        log_noise: As in the section `"parameters"`, from the loaded likelihood.
        decoder_kind: `"format_1"` or `"custom"`.
    """
    empty = np.zeros(0)
    effects = empty
    effects_arrays: Sequence[np.ndarray] = (empty, np.zeros((0, 0)))
    if layout["num_fixed"]:
        effects, origin, scale, pooled_mean, *effects_arrays = measurement_arrays
    else:
        origin, scale, pooled_mean = measurement_arrays
    if layout["num_random"]:
        scale = np.diag(scale)
    standardization = dict.fromkeys(SECTION_KEYS["standardization"], empty)
    arrays = (origin, scale, pooled_mean, noise_unit, *effects_arrays)
    standardization.update(zip(SECTION_KEYS["standardization"], arrays, strict=False))
    output_dim = layout["num_random"] or layout["num_columns"]
    return {
        "layout": layout,
        "standardization": standardization,
        "parameters": {
            "distribution": _migrate_format_1_prior(prior_arrays, latent_dim, output_dim),
            "effects": effects,
            "log_noise": log_noise,
        },
        "report": {
            "candidate_name": "as saved in format 1",
            "convergence": "not recorded",
            "log_likelihood": np.nan,
            "num_scored": 0,
            "num_examples": 0,
            "num_values": 0,
            "scores": {},
            "standard_errors": None,
            "index_map": None,
        },
        "uncertainty": None,
        "networks": {"decoder_kind": decoder_kind, "has_encoder": True},
    }


def _migrate_format_1_prior(
    arrays: Sequence[np.ndarray], latent_dim: int, output_dim: int
) -> Config:
    """Return the `"distribution"` section. A standard normal prior has no `arrays`."""
    logits = np.zeros(1)
    means = np.zeros((1, latent_dim))
    log_var = np.zeros((1, latent_dim))
    if arrays:
        logits, means, log_var = arrays
    return {
        "logits": logits,
        "means": means,
        "scales": np.exp(log_var.clip(*_FORMAT_1_LOG_VAR_RANGE) / 2),
        "loading": np.zeros((latent_dim, output_dim)),  # the decoder is the whole map from Z
        "loc": np.zeros(output_dim),
        "skew": np.zeros(0),
        "tails": np.zeros(0),
    }


class Transform(keras.layers.Layer):
    """The decoder of format 1: loc + scale · s(z @ L + residual(z)), with unit columns in L.

    s acts on each coordinate, with a slope of about exp(skew · t + tails · (√(1 + t²) − 1)). The
    class name and the attribute `residual` are weight paths.

    Args:
        latent_dim: The length of the input.
        output_dim: The length of the output.
        build_residual: Builds the residual network from those two lengths.
    """

    def __init__(
        self, latent_dim: int, output_dim: int, build_residual: Callable[[int, int], keras.Layer]
    ) -> None:
        super().__init__(dtype=get_density_dtype(), name="transform")
        self.loading = self.add_weight((latent_dim, output_dim), "ones", name="loading")
        self.loc = self.add_weight((output_dim,), "zeros", name="loc")
        self.log_scale = self.add_weight((output_dim,), "zeros", name="log_scale")
        self.skew = self.add_weight((output_dim,), "zeros", name="skew")
        self.tails = self.add_weight((output_dim,), "zeros", name="tails")
        is_scalar = latent_dim * output_dim == 1
        self.residual = None if is_scalar else build_residual(latent_dim, output_dim)
        self.built = True

    def call(self, z: Tensor) -> Tensor:
        t = z
        if self.residual is not None:
            norms = ops.sqrt(ops.sum(ops.square(self.loading), axis=0))
            t = ops.matmul(z, self.loading / norms) + self.residual(z)
        if self.loc.shape[0] > _FORMAT_1_MAX_SHAPED_DIM:
            return self.loc + ops.exp(self.log_scale) * t
        # The mean slope on [0, t], by Gauss-Legendre quadrature.
        nodes, weights = np.polynomial.legendre.leggauss(_FORMAT_1_NUM_NODES)
        slope = 0
        for node, weight in zip(nodes.tolist(), weights.tolist(), strict=True):
            point = t * ((node + 1) / 2)
            log_slope = self.skew * point + self.tails * (ops.sqrt(1 + point * point) - 1)
            slope = slope + weight / 2 * ops.exp(ops.minimum(log_slope, _FORMAT_1_MAX_LOG_SLOPE))
        return self.loc + ops.exp(self.log_scale) * t * slope
