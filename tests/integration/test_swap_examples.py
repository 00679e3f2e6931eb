"""Trains each file in examples/swap/, on both sides of its diff in docs/swap.md."""

import re

import keras
import numpy as np
import pytest
from helpers import BACKEND, ROOT, make_patterns, to_array

import keras_pmd as pmd

pytestmark = pytest.mark.core

EXAMPLE_PATHS = sorted((ROOT / "examples/swap").glob("*.py"))


def read_diff(path):
    """Return the diff in docs/swap.md whose header names the example at `path`."""
    page = (ROOT / "docs/swap.md").read_text()
    diffs = dict(re.findall(r"```diff\n--- (\S+)\n(.*?)```", page, re.DOTALL))
    return diffs[f"examples/swap/{path.name}"]


def revert_diff(source, diff):
    """Return `source` with every hunk of `diff` undone."""
    reverted = source
    for hunk in diff.split("@@\n")[1:]:
        lines = hunk.splitlines(keepends=True)
        new_text = "".join(line[1:] for line in lines if not line.startswith("-"))
        old_text = "".join(line[1:] for line in lines if not line.startswith("+"))
        assert source.count(new_text) == 1, f"Expected exactly one occurrence of:\n{new_text}"
        reverted = reverted.replace(new_text, old_text)
    return reverted


def train_example(source, x):
    """Execute an example's `source`, and return the model that its `train_vae` fits to `x`.

    The example's plots are drawn too, if it has any.
    """
    namespace = {"__name__": "example"}
    exec(source, namespace)
    vae = namespace["train_vae"](x, epochs=3)
    if "plot_latent_space" in namespace:
        assert namespace["plot_latent_space"](vae).images
        scatter = namespace["plot_label_clusters"](vae, x, np.arange(len(x)) % 10).collections[0]
        assert scatter.get_offsets().shape == (len(x), 2)
        logs = {name: values[-1] for name, values in vae.history.history.items()}
        assert logs["loss"] == pytest.approx(logs["reconstruction_loss"] + logs["kl_loss"], 1e-4)
    return vae


@pytest.mark.parametrize("path", EXAMPLE_PATHS, ids=lambda path: path.stem)
def test_loss_decreases_on_both_sides_of_diff_and_result_can_be_wrapped(path, tmp_path):
    if path.stem == "custom_train_step" and BACKEND != "tensorflow":
        pytest.skip("This example uses tf.GradientTape.")
    mixture_source = path.read_text()
    plain_source = revert_diff(mixture_source, read_diff(path))
    assert "pmd." not in plain_source
    x = np.tile(make_patterns(64), 66)[:, :784]  # Repeats the patterns to MNIST's width.

    plain_vae = train_example(plain_source, x)
    mixture_vae = train_example(mixture_source, x)
    for vae in (plain_vae, mixture_vae):
        losses = vae.history.history["loss"]
        assert losses[-1] < losses[0]
    assert to_array(mixture_vae.pmd_loss.alpha).std() > 0

    if path.stem == "add_loss":
        encoder = keras.Sequential([mixture_vae.hidden, mixture_vae.head])
    else:
        encoder = mixture_vae.encoder
    wrapped = pmd.PMDVAE.from_loss(encoder, mixture_vae.decoder, mixture_vae.pmd_loss)
    if path.stem == "nested_inputs":
        x = {"image": x, "intensity": np.zeros((len(x), 1))}
    elif path.stem == "custom_train_step":
        x = x.reshape(-1, 28, 28, 1)
    wrapped.save(tmp_path / "vae.keras")
    loaded = keras.saving.load_model(tmp_path / "vae.keras")
    np.testing.assert_array_equal(loaded.encode(x), wrapped.encode(x))
