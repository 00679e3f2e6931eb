"""Tests of `PMDVAE.from_loss`, and of other wrappers around networks that are already trained."""

import functools

import keras
import numpy as np
import pytest
from helpers import WIDTH, make_networks, make_patterns, to_array
from keras import layers, ops
from scipy import stats

import keras_pmd as pmd

pytestmark = pytest.mark.core


class UserModel(keras.Model):
    """A model that trains with `PMDLoss`. Its input is x, or `[x, condition]`."""

    def __init__(self, encoder, decoder, pmd_loss, fills_missing=False):
        super().__init__()
        self.encoder = encoder
        self.decoder = decoder
        self.pmd_loss = pmd_loss
        self.sampler = pmd.MixtureSampler(pmd_loss.kernel)
        self.fills_missing = fills_missing

    def call(self, inputs, training=False):
        x, condition = inputs if isinstance(inputs, list | tuple) else (inputs, None)
        mean, log_var = self.encoder(ops.nan_to_num(x) if self.fills_missing else x)
        z = self.sampler([mean, log_var])
        options = {"training": training, "condition": condition}
        self.add_loss(ops.mean(self.pmd_loss(x, self.decoder, z, mean, log_var, **options)))
        return mean


@keras.saving.register_keras_serializable("tests")
class MissingIndicator(layers.Layer):
    def call(self, x):
        return ops.concatenate([ops.nan_to_num(x), ops.cast(ops.isnan(x), x.dtype)], axis=1)


def train_model(encoder, decoder, pmd_loss, x, **options):
    model = UserModel(encoder, decoder, pmd_loss, **options)
    model.compile(keras.optimizers.Adam(0.02))
    model.fit(x, epochs=2, callbacks=[pmd.PMDCallback()], verbose=0)
    return model


@pytest.fixture(scope="module")
def gaussian_model():
    pmd_loss = pmd.PMDLoss("gaussian", "learned_mixture", "laplace", kl_weight=0.5)
    return train_model(*make_networks(), pmd_loss, make_patterns())


def test_from_loss_shares_distributions_and_survives_saving(gaussian_model, tmp_path):
    pmd_loss = gaussian_model.pmd_loss
    vae = pmd.PMDVAE.from_loss(gaussian_model.encoder, gaussian_model.decoder, pmd_loss)
    assert vae.alpha is pmd_loss.alpha
    assert vae.likelihood is pmd_loss.likelihood
    assert vae.prior is pmd_loss.prior
    assert vae.kernel.is_equivalent(pmd_loss.kernel)
    assert vae.kl_weight == 0.5
    assert not pmd_loss.step_is_guarded

    x = make_patterns(5)
    z = np.random.default_rng(0).normal(size=(3, 2)).astype("float32")
    means = to_array(gaussian_model.decoder(z))
    expected = stats.norm(means, pmd_loss.likelihood.scale).logpdf(x[:, None]).sum(-1)
    expected += to_array(pmd_loss.prior.log_prob(z))
    vae.save(tmp_path / "vae.keras")
    loaded = keras.saving.load_model(tmp_path / "vae.keras")
    np.testing.assert_allclose(loaded.log_joint(x, z), expected, atol=1e-3)
    np.testing.assert_array_equal(to_array(loaded.alpha), to_array(pmd_loss.alpha))


def test_from_loss_rejects_unbuilt_loss_and_other_kernel_count(gaussian_model):
    encoder, decoder = make_networks(num_particles=3)
    with pytest.raises(ValueError, match="built `PMDLoss`"):
        pmd.PMDVAE.from_loss(encoder, decoder, pmd.PMDLoss())
    with pytest.raises(ValueError, match="the 4 kernels"):
        pmd.PMDVAE.from_loss(encoder, decoder, gaussian_model.pmd_loss)


@pytest.mark.parametrize("accepts_nan", [False, True])
def test_from_loss_encodes_missing_values_as_in_training(accepts_nan, tmp_path):
    inputs = keras.Input((WIDTH,))
    features = layers.Dense(8, "relu")(MissingIndicator()(inputs) if accepts_nan else inputs)
    encoder = keras.Model(inputs, pmd.MixtureHead(2, 4)(features))
    z = keras.Input((2,))
    condition = keras.Input((1,))
    output = layers.Dense(WIDTH, "sigmoid")(layers.Concatenate()([z, condition]))
    decoder = keras.Model([z, condition], output)
    x = make_patterns()
    x[::2, 3] = np.nan
    data = [x, np.ones((len(x), 1), "float32")]
    pmd_loss = pmd.PMDLoss(allow_missing=True)
    model = train_model(encoder, decoder, pmd_loss, data, fills_missing=not accepts_nan)

    pmd.PMDVAE.from_loss(encoder, decoder, pmd_loss).save(tmp_path / "vae.keras")
    loaded = keras.saving.load_model(tmp_path / "vae.keras")
    expected = model.predict(data, verbose=0)
    np.testing.assert_allclose(loaded.posterior(data).means, expected, atol=1e-5)


def test_new_wrapper_rejects_distributions_that_differ_from_training(gaussian_model, tmp_path):
    wrap_networks = functools.partial(pmd.PMDVAE, gaussian_model.encoder, gaussian_model.decoder)
    x = make_patterns(5)
    for vae in (wrap_networks(), wrap_networks("gaussian")):
        for query in (vae.log_prob, vae.encode, vae.predict):
            with pytest.raises(ValueError, match="`likelihood` must be the one.*from_loss"):
                query(x)
    with pytest.raises(ValueError, match="from_loss"):
        wrap_networks().save(tmp_path / "vae.keras")
    with pytest.raises(ValueError, match="`prior` must be the one"):
        wrap_networks(gaussian_model.pmd_loss.likelihood).log_prob(x)


@pytest.mark.filterwarnings("error::UserWarning")
def test_new_wrapper_with_assigned_alpha_is_silent_only_if_distributions_are_known():
    x = make_patterns()
    model = train_model(*make_networks(), pmd.PMDLoss(), x)
    expected = pmd.PMDVAE.from_loss(model.encoder, model.decoder, model.pmd_loss).encode(x)
    vae = pmd.PMDVAE(model.encoder, model.decoder)
    vae.alpha.assign(model.pmd_loss.alpha)
    np.testing.assert_array_equal(vae.encode(x), expected)

    vae = pmd.PMDVAE(model.encoder, keras.models.clone_model(model.decoder))
    vae.alpha.assign(model.pmd_loss.alpha)
    with pytest.warns(UserWarning, match="from_loss"):
        vae.encode(x)


@pytest.mark.parametrize("noise_scale", [0.01, 0.3])
def test_noise_scale_of_trained_networks_is_fitted_before_scoring(noise_scale):
    rng = np.random.default_rng(0)
    loadings = np.linalg.qr(rng.normal(size=(WIDTH, 2)))[0].T
    marginal = stats.multivariate_normal(cov=loadings.T @ loadings + noise_scale**2 * np.eye(WIDTH))
    x = marginal.rvs(1000, rng)
    # These are the exact posterior and decoder of probabilistic PCA.
    inputs = keras.Input((WIDTH,))
    encoder = keras.Model(inputs, [layers.Dense(2)(inputs), layers.Dense(2)(inputs)])
    shrinkage = 1 / (1 + noise_scale**2)
    log_var = np.full(2, np.log(1 - shrinkage))
    encoder.set_weights([shrinkage * loadings.T, np.zeros(2), np.zeros((WIDTH, 2)), log_var])
    decoder = keras.Sequential([keras.Input((2,)), layers.Dense(WIDTH)])
    decoder.set_weights([loadings, np.zeros(WIDTH)])

    vae = pmd.PMDVAE.from_vae(encoder, decoder, likelihood="gaussian")
    vae.compile("adam")
    for query in (vae.log_prob, vae.evaluate, lambda _: vae.sample(1, noise=True)):
        with pytest.raises(ValueError, match="must be fitted"):
            query(x)
    vae.fit(x, epochs=0, verbose=0)
    np.testing.assert_allclose(vae.likelihood.scale, noise_scale, rtol=0.1)
    assert vae.log_prob(x[:50]).mean() == pytest.approx(marginal.logpdf(x[:50]).mean(), abs=0.2)


@pytest.mark.parametrize(
    "loss",
    [
        keras.losses.binary_crossentropy,
        keras.losses.MeanSquaredError,
        keras.losses.Huber(),
        functools.partial(keras.losses.huber, delta=2.0),
        ops.binary_crossentropy,
        "mse",
        "binary_crossentropy",
        ["bernoulli", keras.losses.mean_absolute_error],
    ],
)
def test_keras_loss_is_rejected_as_likelihood(loss):
    with pytest.raises(ValueError, match="must be a log density.*Gaussian"):
        pmd.PMDLoss(loss)


@pytest.mark.parametrize("weight", [0.2, 50.0, np.linspace(1, 30, WIDTH)])
def test_gaussian_with_documented_scale_equals_weighted_squared_error(weight):
    encoder, decoder = make_networks(num_particles=1)
    x = make_patterns(16)
    mean, log_var = encoder(x)
    z = pmd.MixtureSampler(seed=0)([mean, log_var])
    likelihood = pmd.likelihoods.Gaussian(scale=(2 * weight) ** -0.5)
    pmd_loss = pmd.PMDLoss(likelihood, objective="thesis", kl_weight=0.3)
    actual = to_array(pmd_loss(x, decoder, z, mean, log_var))

    mean, log_var, z = (to_array(tensor)[:, 0] for tensor in (mean, log_var, z))
    squared_error = np.sum(weight * (x - to_array(decoder(z))) ** 2, axis=1)
    kl_loss = 0.5 * np.sum(mean**2 + np.exp(log_var) - 1 - log_var, axis=1)
    constant = 0.5 * np.log(np.pi / np.broadcast_to(weight, WIDTH)).sum()
    np.testing.assert_allclose(actual, squared_error + 0.3 * kl_loss + constant, atol=1e-3)
