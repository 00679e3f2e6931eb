"""Threads, interrupts and invalid batches leave a model usable, and user objects unmodified."""

import contextlib
import os
import signal
import sys
from concurrent.futures import ThreadPoolExecutor

import keras
import numpy as np
import pytest
from helpers import (
    BACKEND,
    WIDTH,
    has_finite_weights,
    make_networks,
    make_patterns,
    make_small_vae,
    to_array,
)
from keras import layers, ops
from vae_helpers import assert_weights_equal, ignore_end_of_stream, save_and_load

import keras_pmd as pmd

pytestmark = [pytest.mark.core, ignore_end_of_stream]

RETRY_INTERVAL_SECONDS = 9  # the timer fires again in case a `__del__` swallows the interrupt


@pytest.fixture(scope="module")
def vae():
    keras.utils.set_random_seed(0)
    vae = make_small_vae()
    vae.fit(make_patterns(), verbose=0)
    return vae


@contextlib.contextmanager
def forward_alarm_to_sigint():
    """Make the real-time timer send SIGINT to this process, as Ctrl-C does."""
    sigint_handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    alarm_handler = signal.signal(signal.SIGALRM, lambda *_: os.kill(os.getpid(), signal.SIGINT))
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGINT, sigint_handler)
        signal.signal(signal.SIGALRM, alarm_handler)


def test_concurrent_queries_match_serial_queries(vae):
    queries = [vae.encode, lambda x: vae.log_prob(x, verbose=0), vae.predict_on_batch]
    jobs = [(query, make_patterns(5, seed)) for seed in range(12) for query in queries]
    switch_interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        # The threads run before the serial queries, so that compilation is concurrent too.
        with ThreadPoolExecutor(4) as executor:
            futures = [executor.submit(query, x) for query, x in jobs]
    finally:
        sys.setswitchinterval(switch_interval)
    for (query, x), future in zip(jobs, futures, strict=True):
        np.testing.assert_array_equal(future.result(), query(x))


@pytest.mark.parametrize("method_name", ["log_prob", "evaluate", "fit", "train_on_batch"])
def test_keyboard_interrupt_leaves_a_consistent_model(vae, method_name, tmp_path):
    x = make_patterns(32)
    method = getattr(vae, method_name)
    options = {} if method_name == "train_on_batch" else {"verbose": 0}
    method(x, **options)
    initial_weights = vae.get_weights()
    with forward_alarm_to_sigint():
        for delay in np.linspace(0.001, 0.05, 8):
            with pytest.raises(KeyboardInterrupt):
                signal.setitimer(signal.ITIMER_REAL, delay, RETRY_INTERVAL_SECONDS)
                for _ in range(10_000):
                    method(x, **options)
            signal.setitimer(signal.ITIMER_REAL, 0)
            assert has_finite_weights(vae)
            assert not to_array(vae.pmd_loss.batch_buffer.values).any()
        assert signal.getsignal(signal.SIGINT) is signal.default_int_handler

    if method_name not in ("fit", "train_on_batch"):
        assert_weights_equal(vae, initial_weights)
    assert to_array(vae.pmd_loss.step) == to_array(vae.optimizer.iterations)
    assert_weights_equal(save_and_load(vae, tmp_path).encoder, vae.encoder.get_weights())
    assert np.isfinite(vae.encode(x)).all()


def test_invalid_batch_changes_no_weight(vae):
    x = make_patterns(32)
    for batch, message in [((x, np.zeros(32)), "not a label"), ((x * np.nan,), "allow_missing")]:
        for method in (vae.fit, vae.evaluate):
            encoder_weights = vae.encoder.get_weights()
            decoder_weights = vae.decoder.get_weights()
            alpha = to_array(vae.alpha)
            with pytest.raises(ValueError, match=message):
                method((batch for _ in range(3)), verbose=0)
            assert_weights_equal(vae.encoder, encoder_weights)
            assert_weights_equal(vae.decoder, decoder_weights)
            np.testing.assert_array_equal(to_array(vae.alpha), alpha)


def test_invalid_batch_changes_no_moving_statistic_or_infinite_weight():
    class LowerBound(layers.Layer):
        def build(self, input_shape):
            self.bound = self.add_weight((), keras.initializers.Constant(-np.inf), trainable=False)

        def call(self, x):
            return ops.maximum(x, self.bound)

    inputs = keras.Input((WIDTH,))
    outputs = pmd.MixtureHead(2, 3)(layers.BatchNormalization()(LowerBound()(inputs)))
    encoder = keras.Model(inputs, outputs)
    vae = pmd.PMDVAE(encoder, make_networks()[1])
    initial_weights = encoder.get_weights()
    vae.compile("adam")
    with pytest.raises(ValueError, match="allow_missing"):
        vae.fit((make_patterns(8) * np.nan for _ in range(3)), verbose=0)
    assert_weights_equal(encoder, initial_weights)
    assert initial_weights[0] == -np.inf


def test_prior_without_a_dimension_is_reusable_and_not_mutated():
    class ScaledNormalPrior(pmd.priors.Prior):
        def __init__(self, scale):
            super().__init__()
            self.scale = scale

        def log_prob(self, z):
            return -ops.sum(ops.square(z / self.scale), -1) / 2

        def sample(self, num_samples, seed=None):
            return np.random.default_rng(seed).normal(0, self.scale, (num_samples, self.dim))

    priors = [pmd.priors.Normal(scale=2.0), pmd.priors.LearnedMixture(3), ScaledNormalPrior(2.0)]
    for prior in priors:
        for dim in (2, 3):
            assert make_small_vae(dim, prior=prior).prior.sample(5).shape == (5, dim)
        assert prior.dim is None
        assert not prior.weights


def test_computing_logits_does_not_patch_the_output_activation():
    output_layer = layers.Dense(WIDTH, "sigmoid")
    activations = []

    class ActivationRecorder(layers.Layer):
        def call(self, x):
            activations.append(output_layer.activation)
            return x

    decoder = keras.Sequential([keras.Input((2,)), ActivationRecorder(), output_layer])
    vae = pmd.PMDVAE(make_networks()[0], decoder)
    vae.encode(make_patterns(3))
    assert vae.joint.likelihood.from_logits
    assert set(activations) == {keras.activations.sigmoid}


@pytest.mark.skipif(BACKEND == "torch", reason="queries are not compiled on Torch")
def test_new_row_count_does_not_retrace_queries():
    traced_shapes = []

    class TraceRecorder(layers.Layer):
        def call(self, x):
            traced_shapes.append(x.shape)
            return x

    decoder = keras.Sequential([keras.Input((2,)), TraceRecorder(), layers.Dense(WIDTH, "sigmoid")])
    vae = pmd.PMDVAE(make_networks()[0], decoder)
    trace_counts = []
    for row_count in (100, 1, 7, 33, 700):
        x = make_patterns(row_count)
        vae.predict(x, verbose=0)
        vae.encode(x)
        vae.log_prob(x, verbose=0)
        vae.sample(row_count)
        trace_counts.append(len(traced_shapes))
    assert len(set(trace_counts)) == 1
