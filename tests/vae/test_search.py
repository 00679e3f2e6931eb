"""Tests of the lattice search that `search_points` adds to the queries."""

import numpy as np
import pytest
from helpers import WIDTH, make_networks, make_patterns, to_array

import keras_pmd as pmd
from keras_pmd.vae import search

pytestmark = pytest.mark.core

POINT_COUNT = 100
CHUNK_SIZE = 32  # does not divide `POINT_COUNT`, so the last chunk is padded


@pytest.fixture
def small_chunks(monkeypatch):
    max_values = CHUNK_SIZE * WIDTH // search.CHUNK_SIZE_FACTOR
    monkeypatch.setattr(search, "get_max_values_per_call", lambda: max_values)


@pytest.mark.usefixtures("small_chunks")
@pytest.mark.parametrize("allow_missing", [False, True])
def test_chunked_search_selects_most_probable_points(allow_missing):
    vae = pmd.PMDVAE(*make_networks(), search_points=POINT_COUNT, allow_missing=allow_missing)
    x = make_patterns(70)
    if allow_missing:
        x[::3, :4] = np.nan
    log_joint = vae.log_joint(x, vae.joint._search._points)
    selected = vae.posterior(x).means[:, 2:]
    for row in (0, 1, 69):
        actual = vae.log_joint(x[[row]], selected[row])[0]
        np.testing.assert_allclose(actual, np.sort(log_joint[row])[:-3:-1], atol=1e-4)
    # A direct call searches within its own graph, as an exported encoder does.
    np.testing.assert_allclose(vae.predict(x, verbose=0), to_array(vae(x)), atol=1e-5)


def test_predict_searches_once_for_all_batches(monkeypatch):
    vae = pmd.PMDVAE(*make_networks(), search_points=POINT_COUNT)
    row_counts = []
    search_rows = search.LatticeSearch.search_rows

    def record_search(self, x):
        row_counts.append(len(x))
        return search_rows(self, x)

    monkeypatch.setattr(search.LatticeSearch, "search_rows", record_search)
    assert len(vae.predict(make_patterns(70), batch_size=8, steps=5, verbose=0)) == 40
    assert row_counts == [40]
