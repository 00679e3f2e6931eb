"""The weight β on the KL terms, as a constant, a schedule or a value that a callback sets."""

import keras
import numpy as np
import pytest
from helpers import WIDTH, make_patterns, make_small_vae, to_array
from scipy import special, stats
from vae_helpers import save_and_load

import keras_pmd as pmd

pytestmark = pytest.mark.core


@pytest.mark.parametrize("objective", ["pmd", "elbo", "thesis"])
def test_kl_weight_multiplies_the_kl_terms(objective, rng):
    mean, log_var, noise = rng.normal(size=(3, 5, 3, 2)).astype("float32")
    std = np.exp(log_var / 2)
    z = mean + std * noise
    x = make_patterns(5)
    output = rng.uniform(0.1, 0.9, (5, 3, WIDTH))
    log_likelihood = stats.bernoulli.logpmf(x[:, None], output).sum(-1)
    if objective == "thesis":
        kl = 0.5 * (mean**2 + std**2 - 1 - log_var).sum(-1)
    else:
        log_kernels = stats.norm.logpdf(z[:, :, None], mean[:, None], std[:, None]).sum(-1)
        kl = special.logsumexp(log_kernels, axis=2) - np.log(3) - stats.norm.logpdf(z).sum(-1)

    constant_loss = pmd.PMDLoss(objective=objective, kl_weight=4.0)
    schedule = keras.optimizers.schedules.PolynomialDecay(0.0, 2, 8.0)
    config = pmd.PMDLoss(objective=objective, kl_weight=schedule).get_config()
    scheduled_loss = pmd.PMDLoss.from_config(config)
    # Each training call advances the schedule by one step.
    cases = [(constant_loss, 4), (scheduled_loss, 0), (scheduled_loss, 4), (scheduled_loss, 8)]
    for loss, kl_weight in cases:
        log_weights = log_likelihood - kl_weight * kl
        if objective == "pmd":
            expected_bound = special.logsumexp(log_weights, axis=1, b=1 / 3)
        else:
            expected_bound = log_weights.mean(1)
        value = loss(x, output, z, mean, log_var, training=True)
        np.testing.assert_allclose(to_array(value), -expected_bound, rtol=1e-4, atol=1e-4)
    with pytest.raises(ValueError, match="passed to the constructor"):
        scheduled_loss.kl_weight = 1.0


def test_callback_changes_the_kl_weight_of_a_compiled_model(tmp_path):
    class KLWeightSetter(keras.callbacks.Callback):
        def on_epoch_begin(self, epoch, logs=None):
            self.model.kl_weight = [1, 0, 4][epoch]
            self.model.kl_warmup_steps = [0, 0, 6][epoch]

    vae = make_small_vae(objective="elbo")
    early_stopping = keras.callbacks.EarlyStopping("kl_loss", patience=9)
    callbacks = [KLWeightSetter(), early_stopping]
    history = vae.fit(make_patterns(32), epochs=3, verbose=0, callbacks=callbacks).history
    kl_weights = np.subtract(history["loss"], history["reconstruction_loss"]) / history["kl_loss"]
    np.testing.assert_allclose(kl_weights, [1, 0, 2], atol=1e-3)
    assert early_stopping.best == pytest.approx(min(history["kl_loss"]))
    assert save_and_load(vae, tmp_path).kl_weight == 4
