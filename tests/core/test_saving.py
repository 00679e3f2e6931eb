import zipfile

import pytest
from helpers import (
    BACKEND,
    make_patterns,
    make_small_vae,
    to_array,
)

import keras_pmd as pmd

pytestmark = pytest.mark.core


def test_saved_file_contains_no_training_rows(tmp_path):
    vae = make_small_vae(likelihood="gaussian")
    vae.fit(make_patterns(), verbose=0)
    assert not to_array(vae.pmd_loss.batch_buffer.values).any()
    vae.compute_loss(make_patterns(), training=True)  # fills the batch buffer
    vae.save(tmp_path / "vae.keras")
    weights = zipfile.ZipFile(tmp_path / "vae.keras").read("model.weights.h5")
    assert to_array(vae.pmd_loss.batch_buffer.values)[:4].tobytes() not in weights


@pytest.mark.parametrize("model_class", [pmd.PMDVAE, pmd.ALMOND])
@pytest.mark.parametrize(
    ("version", "message"),
    [(99, "format 99. Upgrade keras-pmd"), (0, "format_version=0"), ("4", "format_version='4'")],
)
def test_unknown_format_version_raises(model_class, version, message):
    model = make_small_vae() if model_class is pmd.PMDVAE else pmd.ALMOND()
    with pytest.raises(ValueError, match=message):
        model_class.from_config(model.get_config() | {"format_version": version})


def test_loading_resolves_jit_compile_per_backend_unless_disabled():
    vae = make_small_vae()
    loaded = make_small_vae()
    for resolved in (False, True):  # values saved by another backend or by format 1
        loaded.compile_from_config(vae.get_compile_config() | {"jit_compile": resolved})
        assert loaded.jit_compile == (BACKEND != "torch")
    vae.compile("adam", jit_compile=False)
    loaded.compile_from_config(vae.get_compile_config())
    assert not loaded.jit_compile
