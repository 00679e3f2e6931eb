from types import SimpleNamespace

import keras
import matplotlib.pyplot as plt
import numpy as np
import pytest
from helpers import make_patterns, make_small_vae
from scipy import stats

import keras_pmd as pmd

IMAGE_SHAPE = (4, 3)


@pytest.fixture(autouse=True)
def figure_cleanup():
    yield
    plt.close("all")


@pytest.fixture(scope="module")
def x():
    return make_patterns()


@pytest.fixture(scope="module")
def training_run(x):
    """A VAE that was trained on `x`, and the callback that recorded its α."""
    keras.utils.set_random_seed(0)
    vae = make_small_vae()
    callback = pmd.PMDCallback()
    vae.fit(x, epochs=3, callbacks=[callback], verbose=0)
    return SimpleNamespace(vae=vae, callback=callback)


def test_latent_scatter_draws_encodings_on_given_axes(training_run, x):
    _, ax = plt.subplots()
    assert pmd.plots.latent_scatter(training_run.vae, x, ax=ax) is ax
    np.testing.assert_allclose(ax.collections[0].get_offsets(), training_run.vae.encode(x))


def test_latent_manifold_decodes_prior_quantiles(training_run):
    ax = pmd.plots.latent_manifold(training_run.vae, size=5, image_shape=IMAGE_SHAPE)
    top_left_image = ax.images[0].get_array()[:4, :3]
    expected = training_run.vae.decode([stats.norm.ppf([0.1, 0.9])])
    np.testing.assert_allclose(top_left_image, expected.reshape(IMAGE_SHAPE), atol=1e-6)


def test_latent_manifold_requires_two_latent_dimensions():
    with pytest.raises(ValueError, match="latent_dim=2"):
        pmd.plots.latent_manifold(make_small_vae(latent_dim=3))


def test_reconstructions_shows_inputs_in_top_row(training_run, x):
    ax = pmd.plots.reconstructions(training_run.vae, x, count=2, image_shape=IMAGE_SHAPE)
    top_right_image = ax.images[0].get_array()[:4, 3:]
    np.testing.assert_array_equal(top_right_image, x[1].reshape(IMAGE_SHAPE))


def test_alpha_history_draws_one_line_per_kernel(training_run):
    ax = pmd.plots.alpha_history(training_run.callback)
    history = np.array(training_run.callback.history)
    np.testing.assert_array_equal(ax.lines[2].get_ydata(), history[:, 2])


@pytest.mark.parametrize("callback", [pmd.PMDCallback(), np.ones((3, 4))], ids=["unused", "array"])
def test_alpha_history_requires_callback_with_history(callback):
    with pytest.raises(ValueError, match="must be a PMDCallback"):
        pmd.plots.alpha_history(callback)


def test_posterior_centers_ellipses_at_kernel_means(training_run, x):
    ax = pmd.plots.posterior(training_run.vae, x, index=3)
    centers = [patch.center for patch in ax.patches]
    np.testing.assert_allclose(centers, training_run.vae.posterior(x).means[3], atol=1e-5)


def test_corner_labels_axes_with_parameter_names(rng):
    points = rng.normal(size=(50, 2))
    result = SimpleNamespace(
        flat_particles=points, weights=np.full(50, 0.02), names=["sigma", "beta[0]"]
    )
    axes = pmd.plots.corner(result)
    assert [ax.get_xlabel() for ax in axes[1]] == result.names
    np.testing.assert_array_equal(axes[1, 0].collections[0].get_offsets(), points)
    assert pmd.plots.corner(result, names=np.array(["a", "b"]))[1, 0].get_ylabel() == "b"
    with pytest.raises(ValueError, match="must name each of 2"):
        pmd.plots.corner(result, names=["a"])
