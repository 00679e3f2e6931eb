"""ALMOND states the alternative to a likelihood that only PMDVAE supports."""

import pytest

import keras_pmd as pmd


def test_multinomial_error_suggests_an_exposure(rng):
    with pytest.raises(ValueError, match="total as its `exposure`"):
        pmd.ALMOND(likelihood="multinomial").fit(rng.multinomial(9, [0.5, 0.5], 50))
