"""Converts the scores of `decision_function` to labels and to class probabilities."""

from typing import NamedTuple

import numpy as np
from scipy.special import expit, softmax

from keras_pmd._arrays import Config

# A logit is at least this fraction of slope · score in magnitude, and has the score's sign.
_MIN_SLOPE_FRACTION = 1e-3


class SigmoidLink(NamedTuple):
    """Platt's sigmoid of `slope * score + bias`, for two classes."""

    slope: float
    bias: float

    def compute_probabilities(self, scores: np.ndarray) -> np.ndarray:
        """Map scores `(n,)` to probabilities `(n, 2)`.

        Where the bias would flip the sign of a logit, the probability is kept close to 0.5 on the
        side of the score, so that the most probable class is the predicted one.
        """
        logits = self.slope * scores + self.bias
        bounds = _MIN_SLOPE_FRACTION * self.slope * scores
        logits = np.where(scores > 0, np.maximum(logits, bounds), np.minimum(logits, bounds))
        return expit(np.column_stack([-logits, logits]))


class SoftmaxLink:
    """The softmax, for multiclass scores that already include the mixing matrix."""

    def compute_probabilities(self, scores: np.ndarray) -> np.ndarray:
        """Map scores `(n, classes)` to probabilities of the same shape."""
        return softmax(scores, axis=1)


type ProbabilityLink = SigmoidLink | SoftmaxLink


def predict_labels(scores: np.ndarray, classes: np.ndarray) -> np.ndarray:
    """Map scores, `(n,)` or `(n, classes)`, to elements of `classes`, `(n,)`."""
    indices = (scores > 0).astype(int) if scores.ndim == 1 else scores.argmax(axis=1)
    return classes[indices]


def predict_probabilities(scores: np.ndarray, link: ProbabilityLink | None) -> np.ndarray:
    """Map scores, `(n,)` or `(n, classes)`, to probabilities, `(n, classes)`."""
    if link is None:
        raise ValueError(
            "`predict_proba` requires a calibrated classifier. Received: one saved in format 1, "
            "which stores no calibration. Call `fit` again, or use `decision_function`."
        )
    return link.compute_probabilities(scores)


def serialize_link(link: ProbabilityLink | None) -> Config | None:
    """Return the saved state of `link`."""
    if link is None:
        return None
    if isinstance(link, SoftmaxLink):
        return {"type": "softmax"}
    return {"type": "sigmoid", "slope": link.slope, "bias": link.bias}


def deserialize_link(state: Config | None) -> ProbabilityLink | None:
    """Invert `serialize_link`."""
    if state is None:
        return None
    if state["type"] == "softmax":
        return SoftmaxLink()
    return SigmoidLink(state["slope"], state["bias"])
