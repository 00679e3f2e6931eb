"""Trains on two replicas, checks the queries, and prints each replica's α and the losses as JSON.

Arguments: `mirrored`, `data_parallel`, or `multiprocess PORT RANK`.
"""

import json
import os
import sys

# The backend and its devices must be configured before Keras is imported.
MODE = sys.argv[1]
os.environ["KERAS_BACKEND"] = "tensorflow" if MODE == "mirrored" else "jax"
if MODE == "data_parallel":
    xla_flags = os.getenv("XLA_FLAGS", "")
    os.environ["XLA_FLAGS"] = f"{xla_flags} --xla_force_host_platform_device_count=2"

import keras  # noqa: E402
import numpy as np  # noqa: E402
import tensorflow as tf  # noqa: E402

if MODE == "multiprocess":
    port, rank = sys.argv[2:]
    keras.distribution.initialize(f"127.0.0.1:{port}", num_processes=2, process_id=int(rank))

from helpers import make_patterns, make_small_vae  # noqa: E402

import keras_pmd as pmd  # noqa: E402


def make_strategy():
    if MODE != "mirrored":
        return keras.distribution.DataParallel()
    cpu = tf.config.list_physical_devices("CPU")[0]
    tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * 2)
    return tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"])


def run_queries(vae):
    """Run queries on row counts that two replicas cannot split evenly."""
    x = make_patterns(7)
    return [vae.encode(x[:1]), vae.encode(x), vae.log_prob(x, verbose=0), vae.sample(1, seed=0)]


def estimate_posterior_mean():
    """Run particle mirror descent on a model whose posterior mean is 33 / 34 in each coordinate."""

    def compute_log_likelihood(theta, batch):
        return -keras.ops.sum((theta[:, None] - batch) ** 2, -1) / 2

    x = np.ones((33, 12), "float32")
    prior = pmd.priors.Normal(12)
    return pmd.particle_mirror_descent(compute_log_likelihood, prior, x, verbose=0).mean()


def get_local_alphas(vae, strategy):
    """Return α on each replica of this process."""
    if MODE == "mirrored":
        replicas = strategy.experimental_local_results(vae.alpha.value)
    else:
        replicas = [shard.data for shard in vae.alpha.value.addressable_shards]
    return [np.array(alpha).tolist() for alpha in replicas]


def main():
    strategy = make_strategy()
    with strategy.scope():
        keras.utils.set_random_seed(0)
        vae = make_small_vae(rate=0.0, allow_missing=True)
        data = tf.data.Dataset.from_tensor_slices(make_patterns(256)).batch(64)
        history = vae.fit(data, epochs=2, verbose=0, shuffle=False, validation_data=data).history
        if MODE != "multiprocess":
            vae.fit(make_patterns(256), batch_size=64, verbose=0)
        results_in_scope = run_queries(vae)
        posterior_mean = estimate_posterior_mean()
    np.testing.assert_allclose(posterior_mean, 33 / 34, atol=0.03)

    single_device_vae = make_small_vae(allow_missing=True)
    single_device_vae.set_weights(vae.get_weights())
    expected_results = run_queries(single_device_vae)
    for results in (results_in_scope, run_queries(vae)):
        for result, expected in zip(results, expected_results, strict=True):
            np.testing.assert_allclose(result, expected, atol=1e-4)
    print(json.dumps({"alphas": get_local_alphas(vae, strategy), "history": history}))


if __name__ == "__main__":
    main()
