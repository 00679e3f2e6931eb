"""Saved models load in another process, and in every later release."""

import json

import custom_objects  # noqa: F401 (registers the custom objects of the fixtures)
import keras
import numpy as np
import pytest
from helpers import (
    BACKEND,
    ROOT,
    make_patterns,
    make_small_vae,
    start_python,
    to_array,
    wait_for_output,
)

import keras_pmd as pmd

pytestmark = pytest.mark.core


RESUME_SCRIPT = """
import sys, keras, keras_pmd, numpy as np
vae = keras.saving.load_model(sys.argv[1])
alpha = keras.ops.convert_to_numpy(vae.alpha).tolist()
vae.fit(np.eye(12), verbose=0)
print([*alpha, *(int(v.numpy()) for v in (vae.pmd_loss.step, vae.optimizer.iterations))])
"""


def test_training_resumes_in_a_new_process(tmp_path):
    vae = make_small_vae()
    vae.fit(make_patterns(), epochs=2, verbose=0)
    vae.save(tmp_path / "vae.keras")
    printed = wait_for_output(start_python("-c", RESUME_SCRIPT, tmp_path / "vae.keras"))
    assert json.loads(printed.splitlines()[-1]) == [*to_array(vae.alpha).tolist(), 7, 7]


@pytest.mark.parametrize(
    "path",
    sorted((ROOT / "tests/saved").glob("*/*.keras")),
    ids=lambda p: f"{p.parent.name}/{p.stem}",
)
def test_released_model_gives_recorded_answers(path):
    if path.stem == "tfp" and BACKEND != "tensorflow":
        pytest.skip("needs TensorFlow's backend")
    record = json.loads(path.with_suffix(".json").read_text())
    model = keras.saving.load_model(path)
    x = pmd.Observations(**record["x"]) if path.stem == "mixed" else record["x"]
    np.testing.assert_allclose(model.log_prob(x), record["log_prob"], atol=0.02)
    np.testing.assert_allclose(model.encode(x), record["encode"], atol=0.01)
