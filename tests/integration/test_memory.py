"""Tests that memory follows the batch size, and time the number of stored values."""

import tracemalloc

import numpy as np
import pytest
import scipy.sparse
from helpers import WIDTH, make_patterns

import keras_pmd as pmd
from keras_pmd import _checks
from keras_pmd._data import conversion, lazy
from keras_pmd.vae.dense.moments import FeatureMoments


def measure_peak_bytes(function):
    tracemalloc.start()
    try:
        function()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def test_memory_map_is_not_converted_as_a_whole(tmp_path):
    images = np.lib.format.open_memmap(tmp_path / "images.npy", "w+", "uint8", (40_000, 500))
    vae = pmd.PMDVAE.dense(500, 2, hidden=(4,), search_points=0, seed=0)
    vae.encode(images[:1])
    assert measure_peak_bytes(lambda: vae.encode(images)) < images.nbytes


@pytest.mark.core
def test_lazy_conversion_gives_results_of_eager_conversion(monkeypatch):
    x = make_patterns(40).astype("uint8")[..., None]
    results = []
    for max_eager_values in (lazy.MAX_EAGER_VALUES, WIDTH):
        monkeypatch.setattr(lazy, "MAX_EAGER_VALUES", max_eager_values)
        vae = pmd.PMDVAE.dense(WIDTH, 2, hidden=(4,), search_points=32, seed=0)
        vae.compile("adam")
        losses = vae.fit(x, validation_split=0.2, verbose=0).history["val_loss"]
        results.append([losses, vae.log_prob(x), vae.predict(x, verbose=0), vae.impute(x)])
    for eager, deferred in zip(*results, strict=True):
        np.testing.assert_array_equal(deferred, eager)


def test_sparse_validation_reads_only_stored_values_and_reports_invalid_row(monkeypatch):
    counts = scipy.sparse.eye_array(3000, 2000, format="lil", dtype="float32")
    vae = pmd.PMDVAE.dense(2000, 3, hidden=(4,), likelihood="poisson", seed=0)
    dense_row_counts = []
    to_dense = conversion.to_dense

    def record_conversion(array):
        dense_row_counts.append(array.shape[0])
        return to_dense(array)

    monkeypatch.setattr(conversion, "to_dense", record_conversion)
    vae.read(counts)
    assert not dense_row_counts
    counts[2500, 7] = -1
    with pytest.raises(ValueError, match="-1 in row 2500"):
        vae.read(counts)


def test_sparse_validation_checks_implicit_zeros_and_limits_of_each_column():
    x = scipy.sparse.csr_array([[1.0, 0.0], [2.0, 3.0]])
    with pytest.raises(ValueError, match="0 in row 0"):
        pmd.PMDVAE.dense(2, 3, (4,), likelihood="log_normal").read(x)
    with pytest.raises(ValueError, match="2 in row 1"):
        pmd.PMDVAE.dense(2, 3, (4,), likelihood=pmd.likelihoods.Binomial([1, 5])).read(x)


def test_chunked_moments_equal_those_of_all_rows():
    x = np.random.default_rng(0).normal([0, 1e9, 5], [1, 1, 1e-3], (100, 3))
    x[:30, 1] = np.nan
    moments = FeatureMoments()
    for chunk in np.array_split(x, 7):
        moments.add_rows(chunk)
    np.testing.assert_allclose(moments.mean, np.nanmean(x, 0), rtol=1e-12)
    np.testing.assert_allclose(moments.variance, np.nanvar(x, 0), rtol=1e-6)


@pytest.mark.parametrize(
    ("membership", "limit_path"),
    [("0::/job/step", "job/memory.max"), ("4:memory:/job", "memory/memory.limit_in_bytes")],
)
def test_memory_limit_of_enclosing_control_group_is_read(membership, limit_path, tmp_path):
    files = {"proc/self/cgroup": membership, f"sys/fs/cgroup/{limit_path}": "4096\n"}
    for name, text in (files | {"sys/fs/cgroup/job/step/memory.max": "max\n"}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert _checks._read_cgroup_limits(tmp_path) == (4096,)


def test_memory_limit_follows_process_limit(monkeypatch):
    resource = pytest.importorskip("resource")
    monkeypatch.setattr(resource, "getrlimit", lambda kind: (2**20, resource.RLIM_INFINITY))
    assert _checks.get_memory_bytes() == 2**20
