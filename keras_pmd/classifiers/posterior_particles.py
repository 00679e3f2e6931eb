"""The particles that a fitted `CPMDClassifier` keeps, and their saved state."""

from typing import NamedTuple

import numpy as np

from keras_pmd._arrays import Config
from keras_pmd.classifiers.scaling import FeatureScaling


class GaussianParticles(NamedTuple):
    """Particles of a Gaussian posterior, sampled on demand.

    On wide data, sampling them takes longer than the fit.

    Attributes:
        means: Posterior mean of each problem's weights, `(problems, d)`.
        scale: Posterior standard deviation of every weight.
        num_particles: Number of particles for each problem.
        seed: Random seed, so that every call returns the same particles.
    """

    means: np.ndarray
    scale: float
    num_particles: int
    seed: int

    def to_array(self) -> np.ndarray:
        """Return the particles, `(problems, num_particles, d)`."""
        num_problems, num_weights = self.means.shape
        shape = (num_problems, self.num_particles, num_weights)
        return np.random.default_rng(self.seed).normal(self.means[:, None], self.scale, shape)


class LinearParticles(NamedTuple):
    """Equally weighted particles of a linear discriminant, `(problems, num_particles, d)`."""

    values: np.ndarray

    def to_array(self) -> np.ndarray:
        """Return the particles, `(problems, num_particles, d)`."""
        return self.values


class NetworkParticles(NamedTuple):
    """Particles of a network discriminant, whose weighted scores sum to the mean score.

    Attributes:
        values: Flattened network weights, `(problems, num_particles, weights)`.
        coefficients: Coefficient of each particle's score, `(problems, num_particles)`.
        scaling: The map from the user's features to the network's inputs.
    """

    values: np.ndarray
    coefficients: np.ndarray
    scaling: FeatureScaling

    def to_array(self) -> np.ndarray:
        """Return the particles, `(problems, num_particles, weights)`."""
        return self.values


type PosteriorParticles = GaussianParticles | LinearParticles | NetworkParticles


def serialize_particles(particles: PosteriorParticles | None) -> Config | None:
    """Return the saved state of `particles`."""
    match particles:
        case GaussianParticles():
            return {
                "type": "gaussian",
                "means": particles.means,
                "scale": particles.scale,
                "num_particles": particles.num_particles,
                "seed": particles.seed,
            }
        case LinearParticles():
            return {"type": "linear", "values": particles.values}
        case NetworkParticles():
            return {
                "type": "network",
                "values": particles.values,
                "coefficients": particles.coefficients,
                "feature_shift": particles.scaling.shift,
                "feature_scale": particles.scaling.scale,
            }
    return None


def deserialize_particles(state: Config | None) -> PosteriorParticles | None:
    """Invert `serialize_particles`."""
    if state is None:
        return None
    if state["type"] == "gaussian":
        return GaussianParticles(
            state["means"], state["scale"], state["num_particles"], state["seed"]
        )
    if state["type"] == "linear":
        return LinearParticles(state["values"])
    scaling = FeatureScaling(state["feature_shift"], state["feature_scale"])
    return NetworkParticles(state["values"], state["coefficients"], scaling)
