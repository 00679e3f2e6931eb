"""Migrates the pickled state of `MEDClassifier` and `CPMDClassifier` to the current format.

Formats 1 to 3 pickled the instance dictionary, without a version. Format 4 is a dict:

    format_version: 4.
    attributes: The constructor's parameters and the public fitted attributes.
    link: `None`, or a dict whose "type" is "sigmoid" or "softmax".
    particles: For `CPMDClassifier`: `None`, or a dict whose "type" is "gaussian", "linear" or
        "network".
"""

import numpy as np

from keras_pmd._arrays import Config
from keras_pmd._saving.legacy_pickles import LegacyRecord, register_legacy_classes
from keras_pmd._saving.versions import check_format_version

# The named tuples in formats 2 and 3. Format 1 had none.
_LEGACY_CLASS_NAMES = {
    "keras_pmd.classifiers.calibration": ["Sigmoid"],
    "keras_pmd.classifiers.cpmd": ["_Gaussians"],
    "keras_pmd.classifiers.scaling": ["Scaling"],
}
_FORMAT_1_KEYS = {"_kept", "_centre", "_scale", "_was_sparse", "_coefficients", "particles_"}
_FORMAT_2_KEYS = {"_kept", "_scaling", "_sigmoid", "_particles", "_coefficients"}


def register_legacy_classifier_classes() -> None:
    """Make the private classes in pickles of formats 2 and 3 importable."""
    register_legacy_classes(_LEGACY_CLASS_NAMES)


def migrate_classifier_state(state: Config) -> Config:
    """Convert a classifier's pickled state, of any released format, to the current format."""
    if "format_version" in state:
        check_format_version(state["format_version"])
        return state

    legacy_keys = _FORMAT_1_KEYS | _FORMAT_2_KEYS
    attributes = {key: value for key, value in state.items() if key not in legacy_keys}
    link = None
    particles = None
    is_fitted = "intercept_" in state
    if is_fitted and "mixing_" in state:
        link = _migrate_format_2_link(state)
        particles = _migrate_format_2_particles(state)
    elif is_fitted:
        # Format 1 had no calibration, so it has no link and its scores are not mixed.
        attributes["mixing_"] = np.eye(len(state["intercept_"]))
        particles = _migrate_format_1_particles(state)
    return {"format_version": 4, "attributes": attributes, "link": link, "particles": particles}


def _has_network_particles(state: Config) -> bool:
    # A refit with `discriminant=None` left the previous fit's `_coefficients` in the state.
    return "_coefficients" in state and state["discriminant"] is not None


def _migrate_format_1_particles(state: Config) -> Config | None:
    if "particles_" not in state:
        return None
    if not _has_network_particles(state):
        return {"type": "linear", "values": state["particles_"]}
    # Format 1 did not center sparse features.
    shift = np.zeros_like(state["_centre"]) if state["_was_sparse"] else state["_centre"]
    return {
        "type": "network",
        "values": state["particles_"],
        "coefficients": state["_coefficients"],
        "feature_shift": shift,
        "feature_scale": state["_scale"],
    }


def _migrate_format_2_link(state: Config) -> Config:
    # A multiclass refit left the previous fit's `_sigmoid` in the state.
    if len(state["intercept_"]) > 1:
        return {"type": "softmax"}
    slope, bias = state["_sigmoid"].fields
    return {"type": "sigmoid", "slope": slope, "bias": bias}


def _migrate_format_2_particles(state: Config) -> Config | None:
    particles = state.get("_particles")
    if particles is None:
        return None
    if isinstance(particles, LegacyRecord):
        means, scale, num_particles, seed = particles.fields
        return {
            "type": "gaussian",
            "means": means,
            "scale": scale,
            "num_particles": num_particles,
            "seed": seed,
        }
    if not _has_network_particles(state):
        return {"type": "linear", "values": particles}
    _, shift, scale = state["_scaling"].fields
    return {
        "type": "network",
        "values": particles,
        "coefficients": state["_coefficients"],
        "feature_shift": shift,
        "feature_scale": scale,
    }
