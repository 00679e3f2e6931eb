"""TensorFlow Probability distributions as the likelihood and the prior of a PMDVAE."""

import keras
import numpy as np
import pytest
from helpers import (
    has_finite_weights,
    make_networks,
    make_patterns,
    make_small_vae,
    tensorflow_only,
)
from keras import ops
from scipy import stats

import keras_pmd as pmd

pytestmark = tensorflow_only


def test_two_parameter_likelihood_with_positive_support_accepts_missing_values(rng, tfd):
    output_ranks = set()

    def make_log_normal(output):
        output_ranks.add(len(output.shape))
        return tfd.LogNormal(output[:, :4], 0.1 + ops.softplus(output[:, 4:]))

    x = rng.gamma(2, size=(32, 4))
    x[0] = np.nan
    x[1:9, 2] = np.nan
    encoder, _ = make_networks(3, width=4)
    _, decoder = make_networks(3, width=8, output=None)
    vae = pmd.PMDVAE(encoder, decoder, make_log_normal, allow_missing=True)
    vae.compile("adam")
    vae.fit(x, epochs=2, verbose=0)
    assert has_finite_weights(vae)
    assert (vae.copy().predict_on_batch(x) > 0).all()
    assert output_ranks == {2}


def test_likelihood_without_a_mean_supports_fit_and_log_prob(tfd):
    def make_quantized_logistic(output):
        return tfd.QuantizedDistribution(tfd.Logistic(output, 1.0))

    vae = make_small_vae(1, likelihood=make_quantized_logistic)
    vae.fit(make_patterns(32), verbose=0)
    assert (vae.log_prob(make_patterns(3)) < 0).all()
    with pytest.raises(ValueError, match="noise=True"):
        vae.sample(2)


def test_unserializable_prior_raises_before_overwriting_the_file(tfd, tmp_path):
    import tensorflow as tf
    from tensorflow_probability import bijectors

    path = tmp_path / "vae.keras"
    affine = bijectors.Chain([bijectors.Shift(1.0), bijectors.Scale(2.0)])
    make_small_vae(prior=affine(tfd.Normal([0.0, 0.0], 1.0))).save(path)
    unserializable_prior = tfd.MultivariateStudentTLinearOperator(
        4.0, [0.0, 0.0], tf.linalg.LinearOperatorIdentity(2)
    )
    with pytest.raises(ValueError, match="LinearOperatorIdentity"):
        make_small_vae(prior=unserializable_prior).save(path)

    z = np.ones((1, 2), "float32")
    log_prob = keras.saving.load_model(path).prior.log_prob(z)
    np.testing.assert_allclose(log_prob, stats.norm.logpdf(z, 1, 2).sum(1), rtol=1e-5)
