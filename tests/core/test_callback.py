import keras
import numpy as np
import pytest
from helpers import (
    WIDTH,
    has_finite_weights,
    make_networks,
    make_patterns,
    make_small_vae,
    to_array,
)
from keras import layers, ops
from scipy import special, stats

import keras_pmd as pmd

pytestmark = pytest.mark.core


def make_deterministic_vae(**options):
    """Return a model with point particles and a learning rate of 0, so that only α changes."""
    x = keras.Input((WIDTH,))
    encoder = keras.Model(x, pmd.ParticleReshape(3)(layers.Dense(6)(x)))
    vae = pmd.PMDVAE(encoder, make_networks()[1], **options)
    vae.compile(keras.optimizers.SGD(0.0), jit_compile=keras.config.backend() != "torch")
    return vae


def compute_log_terms(vae, x, likelihood):
    z = to_array(vae.encoder(x))
    output = to_array(vae.decoder(z.reshape(-1, 2))).reshape(len(x), 3, -1).astype(float)
    compute_log_likelihood = (
        stats.bernoulli(output).logpmf
        if likelihood == "bernoulli"
        else stats.norm(output, 2).logpdf
    )
    return compute_log_likelihood(x[:, None]).sum(-1), stats.norm.logpdf(z).sum(-1)


def test_changing_alpha_changes_the_loss_inside_a_compiled_fit():
    vae = make_deterministic_vae(objective="thesis")
    x = make_patterns(16)
    alphas = np.eye(3) * 0.7 + 0.1

    class SetAlpha(keras.callbacks.Callback):
        def on_epoch_begin(self, epoch, logs=None):
            self.model.alpha.assign(alphas[epoch])

    losses = vae.fit(x, epochs=3, verbose=0, callbacks=[SetAlpha(), pmd.PMDCallback(0)])
    log_w = sum(compute_log_terms(vae, x, "bernoulli"))
    expected = [-(log_w - np.log(alpha)).mean(0) @ alpha for alpha in alphas]
    np.testing.assert_allclose(losses.history["loss"], expected, rtol=1e-4)


@pytest.mark.parametrize(
    ("objective", "likelihood"), [("pmd", "bernoulli"), ("pmd", "gaussian"), ("thesis", "gaussian")]
)
def test_alpha_matches_numpy_reference(objective, likelihood, rng):
    family = pmd.likelihoods.Gaussian(2.0) if likelihood == "gaussian" else likelihood
    vae = make_deterministic_vae(objective=objective, likelihood=family)
    x = make_patterns(45)
    weights = rng.integers(3, size=45).astype("f")
    schedule = keras.optimizers.schedules.InverseTimeDecay(0.5, 1, 1.0)
    callbacks = [pmd.PMDCallback(schedule)]
    vae.fit(x, sample_weight=weights, batch_size=20, shuffle=False, verbose=0, callbacks=callbacks)

    log_alpha = np.log(np.ones(3) / 3)
    log_likelihood, log_prior = compute_log_terms(vae, x, likelihood)
    for step, rows in enumerate([slice(0, 16), slice(20, 36), slice(40, 45)]):
        score = np.average(log_likelihood[rows], axis=0, weights=weights[rows])
        if objective == "pmd":  # for point particles, r ∝ p(x, z)
            responsibilities = special.softmax((log_likelihood + log_prior)[rows], axis=1)
            score = np.log(np.average(responsibilities, axis=0, weights=weights[rows])) - log_alpha
        gamma = 0.5 / (1 + step)
        log_alpha = special.log_softmax((1 - gamma) * log_alpha + gamma * score)
    np.testing.assert_allclose(to_array(vae.alpha), np.exp(log_alpha), rtol=1e-4)


def test_validation_does_not_update_alpha():
    unvalidated = make_deterministic_vae()
    validated = make_deterministic_vae()
    x = make_patterns()
    validated.set_weights(unvalidated.get_weights())
    unvalidated.fit(x, epochs=2, shuffle=False, verbose=0)
    validated.fit(x, epochs=2, shuffle=False, verbose=0, validation_data=1 - x)
    validated.evaluate(1 - x, verbose=0)
    validated.predict(1 - x, verbose=0)
    np.testing.assert_array_equal(to_array(unvalidated.alpha), to_array(validated.alpha))
    assert to_array(unvalidated.alpha).std() > 0


def test_frozen_layer_does_not_update_alpha():
    vae = make_small_vae()
    vae.pmd_loss.trainable = False
    vae.fit(make_patterns(), verbose=0)
    np.testing.assert_array_equal(to_array(vae.alpha), 0.25)


@pytest.mark.parametrize("step_size", [-0.1, 1.5, np.nan, "fast"])
def test_invalid_step_size_raises(step_size):
    with pytest.raises(ValueError, match=r"`step_size` must be a number in \[0, 1\]"):
        pmd.PMDCallback(step_size)


class TwoLossModel(keras.Model):
    def __init__(self, passes_training=True):
        super().__init__()
        self.encoder, self.decoder = make_networks()
        self.sampler = pmd.MixtureSampler()
        self.passes_training = passes_training
        self.first = pmd.PMDLoss()
        self.second = pmd.PMDLoss("gaussian")
        self.second.build((None, WIDTH), (None, 4, 2))  # creates the scale before the optimizer
        self.compile("adam")

    def call(self, x):
        return self.encoder(x)

    def compute_loss(self, x=None, y=None, y_pred=None, sample_weight=None, training=True):
        arguments = x, self.decoder, self.sampler(y_pred), *y_pred
        options = {"training": training} if self.passes_training else {}
        return ops.mean(self.first(*arguments, **options) + self.second(*arguments, **options))


def test_single_callback_updates_alpha_of_each_loss_layer():
    model = TwoLossModel()
    model.fit(make_patterns(), epochs=2, verbose=0, callbacks=pmd.PMDCallback(0.3))
    first = to_array(model.first.alpha)
    second = to_array(model.second.alpha)
    assert first.std() > 0 and second.std() > 0 and not np.allclose(first, second)


def test_epoch_without_training_call_raises():
    with pytest.raises(ValueError, match="training=True"):
        TwoLossModel(passes_training=False).fit(
            make_patterns(), verbose=0, callbacks=[pmd.PMDCallback()]
        )


def test_nan_batch_leaves_custom_model_weights_finite():
    model = TwoLossModel()
    x = make_patterns()
    x[50, 3] = np.nan
    with pytest.raises(ValueError, match="allow_missing"):
        model.fit(x, shuffle=False, verbose=0, callbacks=[pmd.PMDCallback()])
    assert has_finite_weights(model)
    history = model.fit(make_patterns(), verbose=0, callbacks=[pmd.PMDCallback()]).history
    assert np.isfinite(history["loss"]).all()


def test_functional_model_trains_with_loss_as_output():
    encoder, decoder = make_networks()
    x = keras.Input((WIDTH,))
    loss = pmd.PMDLoss()
    mean, log_var = encoder(x)
    z = pmd.MixtureSampler()([mean, log_var])
    model = keras.Model(x, loss(x, decoder(ops.reshape(z, (-1, 2))), z, mean, log_var))
    model.compile(keras.optimizers.Adam(0.02), loss=lambda _, value: value)
    options = {"epochs": 10, "verbose": 0, "callbacks": [pmd.PMDCallback()]}
    losses = model.fit(make_patterns(), np.zeros(96), **options).history["loss"]
    assert losses[-1] < losses[0] - 1 and to_array(loss.alpha).std() > 0
