"""`PMDVAE.fit` with Keras' execution options, dtype policies, callbacks and dropout."""

import keras
import numpy as np
import pytest
from helpers import (
    BACKEND,
    make_networks,
    make_patterns,
    make_small_vae,
    to_array,
)
from keras import layers

import keras_pmd as pmd


@pytest.mark.core
@pytest.mark.skipif(BACKEND == "torch", reason="Keras has no steps_per_execution on Torch")
def test_steps_per_execution_counts_every_step_and_updates_alpha():
    vae = make_small_vae()
    vae.compile("adam", steps_per_execution=2, jit_compile=True)
    vae.fit(make_patterns(150), epochs=2, verbose=0)
    assert to_array(vae.pmd_loss.step) == 10
    assert to_array(vae.alpha).std() > 0


@pytest.mark.core
@pytest.mark.parametrize("policy", ["mixed_float16", "mixed_bfloat16"])
def test_mixed_precision_keeps_log_weights_in_float32(policy):
    keras.config.set_dtype_policy(policy)
    try:
        vae = make_small_vae(rate=0.03)
        losses = vae.fit(make_patterns(), epochs=15, verbose=0).history["loss"]
    finally:
        keras.config.set_dtype_policy("float32")
    assert vae.decoder.layers[0].compute_dtype != "float32"
    assert losses[-1] < losses[0] - 1
    assert vae.alpha.dtype == vae.pmd_loss.batch_buffer.values.dtype == "float32"
    assert np.isfinite(vae.encode(make_patterns(4))).all()


@pytest.mark.core
def test_builtin_callbacks_restore_save_and_log_alpha(tmp_path):
    vae = make_small_vae()
    x = make_patterns()
    pmd_callback = pmd.PMDCallback(0.2)
    callbacks = [
        keras.callbacks.EarlyStopping(patience=1, min_delta=100, restore_best_weights=True),
        keras.callbacks.ModelCheckpoint(tmp_path / "{epoch}.keras"),
        keras.callbacks.TensorBoard(tmp_path / "logs"),
        pmd_callback,
    ]
    history = vae.fit(x, epochs=9, validation_data=(x, x), callbacks=callbacks, verbose=0)
    assert history.epoch == [0, 1]
    np.testing.assert_array_equal(to_array(vae.alpha), pmd_callback.history[0])
    checkpoint = keras.saving.load_model(tmp_path / "2.keras")
    np.testing.assert_array_equal(to_array(checkpoint.alpha), pmd_callback.history[1])
    assert any(b"effective_particles" in path.read_bytes() for path in tmp_path.rglob("events*"))


@pytest.mark.core
def test_interrupted_fit_resumes_with_its_alpha_and_step_count(tmp_path):
    class InterruptAtThirdEpoch(keras.callbacks.Callback):
        def on_epoch_begin(self, epoch, logs=None):
            if epoch == 2:
                raise KeyboardInterrupt

    def fit_with_backup(vae, *callbacks):
        backup = keras.callbacks.BackupAndRestore(tmp_path)
        vae.fit(make_patterns(), epochs=3, verbose=0, callbacks=[backup, *callbacks])

    first_callback = pmd.PMDCallback(0.3)
    resumed_callback = pmd.PMDCallback(0)  # a step size of 0 keeps the restored α
    with pytest.raises(KeyboardInterrupt):
        fit_with_backup(make_small_vae(), first_callback, InterruptAtThirdEpoch())
    resumed_vae = make_small_vae()
    fit_with_backup(resumed_vae, resumed_callback)
    np.testing.assert_array_equal(resumed_callback.history, first_callback.history[-1:])
    assert to_array(resumed_vae.pmd_loss.step) == 9


@pytest.mark.core
def test_resampled_gradient_matches_the_full_gradient_under_dropout(rng):
    x = np.tile(rng.normal(size=(16, 4)), (300, 1))

    def compute_kernel_update(backward_particles):
        keras.utils.set_random_seed(0)
        hidden_layers = [layers.Dense(16, "relu"), layers.Dropout(0.3)]
        output_layer = layers.Dense(4)
        encoder, _ = make_networks(3, num_particles=10, width=4)
        decoder = keras.Sequential([keras.Input((3,)), *hidden_layers, output_layer])
        likelihood = pmd.likelihoods.Gaussian(0.5)
        vae = pmd.PMDVAE(
            encoder,
            decoder,
            likelihood,
            forward_particles="all",
            backward_particles=backward_particles,
        )
        vae.compile(keras.optimizers.SGD(1.0))
        initial_kernel = to_array(output_layer.kernel)
        vae.train_on_batch(x)
        return to_array(output_layer.kernel) - initial_kernel

    resampled_update = compute_kernel_update(backward_particles=1)
    full_update = compute_kernel_update(backward_particles=None)
    assert np.linalg.norm(resampled_update - full_update) < 0.05 * np.linalg.norm(full_update)
