"""Trains, saves and loads a model with each kind of likelihood, prior and kernel."""

import keras
import numpy as np
import pytest
from custom_objects import Logistic, laplace, tfp_normal
from helpers import WIDTH, make_networks, make_patterns, make_small_vae, tensorflow_only
from keras import layers, tree

import keras_pmd as pmd

pytestmark = pytest.mark.core


def make_decoder(heads):
    """Create a decoder whose outputs have the structure of `heads`, a nest of layers."""
    z = keras.Input((2,))
    return keras.Model(z, tree.map_structure(lambda head: head(z), heads))


def make_learned_prior_custom_kernel_case():
    return make_small_vae(prior="learned_mixture", kernel=Logistic()), make_patterns()


def make_fixed_prior_point_kernel_case():
    prior = pmd.priors.GaussianMixture([[-1, 0], [1, 0]])
    return make_small_vae(prior=prior, kernel="point"), make_patterns()


def make_custom_likelihood_student_t_kernel_case():
    return make_small_vae(latent_dim=3, likelihood=laplace, kernel="student_t"), make_patterns()


def make_decoder_scale_case():
    decoder = make_decoder([layers.Dense(WIDTH), layers.Dense(WIDTH, "softplus")])
    encoder, _ = make_networks()
    return pmd.PMDVAE(encoder, decoder, pmd.likelihoods.Gaussian("decoder")), make_patterns()


def make_column_groups_case():
    groups = [
        ("bernoulli", range(0, 12, 2)),
        ("gaussian", [1, 3]),
        ("negative_binomial", [5, 7, 9, 11]),
    ]
    heads = [layers.Dense(6, "sigmoid"), layers.Dense(2), layers.Dense(4, "softplus")]
    decoder = make_decoder(heads)
    encoder, _ = make_networks()
    return pmd.PMDVAE(encoder, decoder, pmd.likelihoods.Columns(groups)), make_patterns()


def make_dict_outputs_case():
    decoder = make_decoder({"a": layers.Dense(WIDTH, "sigmoid"), "b": layers.Dense(3, "softmax")})
    inputs = {"a": keras.Input((WIDTH,), name="a"), "b": keras.Input((3,), name="b")}
    features = layers.Concatenate()(tree.flatten(inputs))
    encoder = keras.Model(inputs, pmd.MixtureHead(2, 3)(features))
    patterns = make_patterns()
    labels = patterns[:, :2].sum(1).astype(int)
    x = {"a": patterns, "b": np.eye(3)[labels]}
    return pmd.PMDVAE(encoder, decoder, {"a": "bernoulli", "b": "categorical"}), x


def make_tfp_case():
    import tensorflow_probability as tfp

    prior = tfp.distributions.MultivariateNormalDiag([0.0, 1.0], [1.0, 2.0])
    return make_small_vae(prior=prior, likelihood=tfp_normal), make_patterns()


@pytest.mark.parametrize(
    "make_case",
    [
        make_learned_prior_custom_kernel_case,
        make_fixed_prior_point_kernel_case,
        make_custom_likelihood_student_t_kernel_case,
        make_decoder_scale_case,
        make_column_groups_case,
        make_dict_outputs_case,
        pytest.param(make_tfp_case, marks=tensorflow_only),
    ],
)
def test_training_reduces_loss_and_saving_preserves_log_prob(make_case, tmp_path):
    vae, x = make_case()
    vae.compile(keras.optimizers.Adam(0.02))
    losses = vae.fit(x, epochs=8, verbose=0).history["loss"]
    assert losses[-1] < losses[0] - 0.3

    vae.save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    batch = tree.map_structure(lambda array: array[:3], x)
    np.testing.assert_allclose(loaded.log_prob(batch), vae.log_prob(batch), rtol=1e-5)
    assert tree.map_structure(np.shape, loaded.sample(3)) == tree.map_structure(np.shape, batch)
