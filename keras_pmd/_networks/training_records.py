"""Records the distributions that each decoder was last trained with, outside the decoder itself."""

import weakref
from typing import NamedTuple

import keras


class TrainingRecord(NamedTuple):
    """The `Likelihood` and the `Prior` of the loss that trained a decoder."""

    likelihood: keras.Layer
    prior: keras.Layer


_RECORDS: weakref.WeakKeyDictionary[keras.Layer, TrainingRecord] = weakref.WeakKeyDictionary()


def record_training(decoder: object, likelihood: keras.Layer, prior: keras.Layer) -> None:
    """Record that `decoder` trains with these distributions, unless it is only a function."""
    if isinstance(decoder, keras.Layer):
        _RECORDS[decoder] = TrainingRecord(likelihood, prior)


def get_training_record(decoder: keras.Layer) -> TrainingRecord | None:
    """Return the record of `decoder`, or `None` if no `PMDLoss` of this process trained it."""
    return _RECORDS.get(decoder)
