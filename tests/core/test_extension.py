"""The Cython sum of squares."""

import importlib
import sys
import threading
import time

import numpy as np
import pytest

from keras_pmd import _ext


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_sum_of_squares_matches_numpy_for_every_loop_remainder(dtype, rng):
    for width in [*range(40), 784, 4095, 4097, 100_000]:
        values = rng.normal(size=(3, 2, width)).astype(dtype)
        expected = np.square(values.astype("float64")).sum(-1)
        np.testing.assert_allclose(_ext.sum_of_squares(values), expected, rtol=2e-6)


def test_sum_of_squares_accepts_strided_read_only_array(rng):
    values = rng.normal(size=(50, 60))[::2, ::-3].T
    values.flags.writeable = False
    np.testing.assert_allclose(_ext.sum_of_squares(values), (values**2).sum(-1))


def test_sum_of_squares_rejects_integer_dtype():
    with pytest.raises(ValueError, match="float32 or float64"):
        _ext.sum_of_squares(np.arange(4))


def test_sum_rows_releases_gil():
    values = np.ones((100, 100_000), "float32")
    sums = np.zeros(100)
    stop_requested = threading.Event()
    worker_finished = threading.Event()

    def run_worker():
        for _ in range(200):
            _ext.sum_rows(values, sums)
            if stop_requested.is_set():
                break
        worker_finished.set()

    # With a 100 s switch interval, the main thread resumes only if the worker releases the GIL.
    original_interval = sys.getswitchinterval()
    sys.setswitchinterval(100)
    try:
        worker = threading.Thread(target=run_worker)
        worker.start()
        time.sleep(0)
        resumed_concurrently = not worker_finished.is_set()
        stop_requested.set()
        worker.join()
    finally:
        sys.setswitchinterval(original_interval)
    assert resumed_concurrently


def test_missing_extension_error_includes_build_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "keras_pmd._ext._sum_of_squares", None)
    with pytest.raises(ImportError, match="pip install"):
        importlib.reload(_ext)
