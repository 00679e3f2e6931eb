"""Invalid data, networks and sizes raise errors that state the remedy."""

import keras
import numpy as np
import pandas as pd
import pytest
from helpers import has_finite_weights, make_networks, make_patterns, make_small_vae
from keras import layers
from vae_helpers import assert_weights_equal, ignore_end_of_stream

import keras_pmd as pmd

pytestmark = pytest.mark.core


def make_patterns_with_value(value):
    """Return valid binary data, except for `value` in row 70."""
    x = make_patterns()
    x[70, 2] = value
    return x


# Pairs of data and the expected error message.
INVALID_VALUE_CASES = [
    (make_patterns() * 255, "Divide pixels by 255"),
    (make_patterns_with_value(np.nan), "allow_missing"),
    (make_patterns_with_value(np.inf), "finite"),
]
INVALID_STRUCTURE_CASES = [
    (make_patterns()[:0], "at least one row"),
    (make_patterns()[:, 1:], r"shape \(rows, 12\)"),
    (pd.DataFrame(make_patterns()).assign(name="a"), "column 'name'"),
]


def make_stream(x):
    return ((batch,) for batch in np.split(x, 3))


def test_invalid_arrays_raise_before_any_weight_changes():
    vae = make_small_vae()
    initial_weights = vae.get_weights()
    for x, message in INVALID_VALUE_CASES + INVALID_STRUCTURE_CASES:
        for method in (vae.fit, vae.evaluate, vae.predict, vae.encode, vae.log_prob, vae.impute):
            with pytest.raises(ValueError, match=message):
                method(x)
    assert_weights_equal(vae, initial_weights)


@ignore_end_of_stream
def test_invalid_streams_raise_and_the_model_remains_trainable():
    vae = make_small_vae()
    for x, message in INVALID_VALUE_CASES:
        for method in (vae.fit, vae.evaluate):
            with pytest.raises(ValueError, match=message):
                method(make_stream(x), verbose=0)
        assert has_finite_weights(vae)
    with pytest.raises(ValueError, match=r"shape \(rows, 12\)"):
        vae.fit(make_stream(make_patterns()[:, 1:]), verbose=0)
    assert np.isfinite(vae.fit(make_patterns(), verbose=0).history["loss"]).all()


def test_negative_counts_and_sample_weights_raise():
    vae = make_small_vae(output="softplus", likelihood="poisson")
    with pytest.raises(ValueError, match="whole numbers of at least 0.*-1 in row 70"):
        vae.fit(make_patterns_with_value(-1))
    with pytest.raises(ValueError, match="`sample_weight` must be finite and at least 0"):
        vae.fit(make_patterns(), sample_weight=-np.ones(96))


def test_decoder_output_of_the_wrong_shape_is_not_broadcast():
    decoder = keras.Sequential([keras.Input((2,)), layers.Dense(1, "sigmoid")])
    with pytest.raises(ValueError, match="shaped like a row"):
        pmd.PMDVAE(make_networks()[0], decoder)


def test_logits_passed_as_probabilities_raise():
    vae = make_small_vae(output=None)
    with pytest.raises(ValueError, match="from_logits=True"):
        vae.fit(make_patterns(), verbose=0)
    assert has_finite_weights(vae)
    for query in (vae.log_prob, vae.encode, vae.predict):
        with pytest.raises(ValueError, match="from_logits=True"):
            query(make_patterns(4))


def test_labels_passed_as_the_target_raise():
    with pytest.raises(ValueError, match="not a label"):
        make_small_vae().fit(make_patterns(), np.zeros(96))


def test_batch_size_limit_depends_on_the_available_memory(monkeypatch):
    loss = pmd.PMDLoss("bernoulli")
    loss.build((None, 256, 256, 3), (None, 10, 32))
    monkeypatch.setattr(pmd.losses, "get_memory_bytes", lambda: 16 * 2**30)
    loss.check_batch_size(512)
    with pytest.raises(ValueError, match="the available memory. .* batch_size=4096"):
        loss.check_batch_size(4096)


def test_sample_counts_above_the_memory_limit_raise():
    vae = make_small_vae(latent_dim=3)
    with pytest.raises(ValueError, match="limited to"):
        vae.sample(10**10)
    with pytest.raises(ValueError, match="limited to"):
        vae.log_prob(make_patterns(), num_samples=10**10)
