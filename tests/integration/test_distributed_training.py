"""Training on two replicas keeps α synchronized and matches training on one device."""

import json
import socket
from pathlib import Path

import keras
import numpy as np
import pytest
from helpers import make_patterns, make_small_vae, start_python, wait_for_output

SCRIPT_PATH = Path(__file__).with_name("distributed_training_script.py")


@pytest.fixture(scope="module")
def single_device_history():
    keras.utils.set_random_seed(0)
    vae = make_small_vae(rate=0.0)
    return vae.fit(make_patterns(256), batch_size=64, epochs=2, verbose=0).history


def assert_matches_single_device(processes, expected_history):
    results = [json.loads(wait_for_output(process).splitlines()[-1]) for process in processes]
    first_alpha, second_alpha = [alpha for result in results for alpha in result["alphas"]]
    assert first_alpha == second_alpha
    assert np.std(first_alpha) > 0
    assert sum(first_alpha) == pytest.approx(1)
    for name in ("loss", "reconstruction_loss", "effective_particles"):
        np.testing.assert_allclose(results[0]["history"][name], expected_history[name], rtol=0.1)


def test_mirrored_strategy_matches_a_single_device(single_device_history):
    process = start_python(SCRIPT_PATH, "mirrored")
    assert_matches_single_device([process], single_device_history)


def test_data_parallel_matches_a_single_device(single_device_history):
    pytest.importorskip("jax")
    process = start_python(SCRIPT_PATH, "data_parallel")
    assert_matches_single_device([process], single_device_history)


def test_two_processes_on_loopback_match_a_single_device(single_device_history):
    pytest.importorskip("jax")
    with socket.create_server(("127.0.0.1", 0)) as server:
        free_port = server.getsockname()[1]
    processes = [start_python(SCRIPT_PATH, "multiprocess", free_port, rank) for rank in (0, 1)]
    assert_matches_single_device(processes, single_device_history)
