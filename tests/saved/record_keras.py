"""Records a `.keras` fixture of each model that no format has yet. Run it on TensorFlow."""

import json
import sys
from pathlib import Path

import keras
import numpy as np
import tensorflow_probability as tfp
from keras import layers

import keras_pmd as pmd
from keras_pmd._saving.versions import FORMAT_VERSION

sys.path.insert(0, str(Path(__file__).parent.parent))
from custom_objects import Logistic, SubclassedEncoder, laplace, tfp_normal  # noqa: E402
from helpers import make_networks, make_patterns, make_small_vae  # noqa: E402

likelihoods = pmd.likelihoods


def build_autoencoders():
    """Yield the name, the model and the training data of each `PMDVAE` fixture."""
    x = make_patterns()
    groups = [("bernoulli", range(4)), ("gaussian", [4, 5]), ("negative_binomial", [6, 7])]
    groups += [("poisson", [8, 9]), (likelihoods.Binomial(3), [10, 11])]
    options = {"prior": "learned_mixture", "kernel": "student_t", "allow_missing": True}
    inputs = keras.Input((12,))
    z = keras.Input((2,))
    label = keras.Input((1,))
    plain = keras.Model(inputs, [layers.Dense(2)(inputs), layers.Dense(2)(inputs)])
    yield "pmdvae", make_small_vae(), x
    yield "columns", make_small_vae(likelihood=likelihoods.Columns(groups), **options), x
    yield "dense", pmd.PMDVAE.dense(12, 2, (8,), likelihood="gaussian"), x
    yield "dense_moved", pmd.PMDVAE.dense(12, 1, (8,), prior="learned_mixture", move_steps=2), x
    yield "widened", pmd.PMDVAE.from_vae(plain, make_networks()[1], 3), x
    subclassed = SubclassedEncoder(2)
    subclassed(x)
    yield "widened_subclass", pmd.PMDVAE.from_vae(subclassed, make_networks()[1], 3), x
    yield "custom", make_small_vae(likelihood=laplace, kernel=Logistic()), x
    prior = tfp.distributions.MultivariateNormalDiag([0.0, 1.0], [1.0, 2.0])
    yield "tfp", make_small_vae(prior=prior, likelihood=tfp_normal), x

    named = {"a": keras.Input((12,), name="a"), "b": keras.Input((3,), name="b")}
    heads = {"a": layers.Dense(12)(z), "b": layers.Dense(3, "softmax")(z)}
    encoder = keras.Model(named, pmd.MixtureHead(2, 3)(layers.Concatenate()([*named.values()])))
    vae = pmd.PMDVAE(encoder, keras.Model(z, heads), {"a": "gaussian", "b": "categorical"})
    yield "outputs", vae, {"a": x, "b": np.eye(3)[x[:, :2].sum(1).astype(int)]}
    body = [keras.Input((2,)), layers.Dense(24), layers.Reshape((12, 2)), layers.Softmax()]
    yield "labels", pmd.PMDVAE(make_networks()[0], keras.Sequential(body), "categorical"), x
    head = pmd.MixtureHead(2, 3)(layers.Concatenate()([inputs, label]))
    output = layers.Dense(12, "sigmoid")(layers.Concatenate()([z, label]))
    vae = pmd.PMDVAE(keras.Model([inputs, label], head), keras.Model([z, label], output))
    yield "conditional", vae, [x, x[:, :1]]

    yield "dense_lattice", pmd.PMDVAE.dense(12, 2, (8,)), x
    yield "single_kernel", make_small_vae(latent_dim=5), x
    yield "dense_searched", pmd.PMDVAE.dense(12, 2, (8,), search_points=4096), x
    names = "student_t", "log_normal", "multinomial", "zero_inflated_poisson"
    families = [*names, "zero_inflated_negative_binomial"]
    vae = pmd.PMDVAE.dense([(3,)] * 5, 1, (4,), likelihood=families, skip=True)
    yield "dense_families", vae, [x[:, :3] + 1] * 5
    vae = pmd.PMDVAE.dense(12, 2, (4,), likelihood="poisson", exposure=True)
    yield "exposure", vae, [x, x[:, :1] + 1]


def build_models():
    """Yield the name, the model, the training data and the query rows of each fixture."""
    vaes = {}
    rng = np.random.default_rng(0)
    for name, vae, x in build_autoencoders():
        vaes[name] = vae
        vae.compile("adam")
        yield name, vae, x, {"x": keras.tree.map_structure(lambda a: a[:4], x)}
    yield "refined", pmd.ALMOND.from_vae(vaes["pmdvae"]), make_patterns(), {"x": make_patterns(4)}
    noisy = rng.exponential(2, 300) + rng.normal(size=300)
    yield "almond", pmd.ALMOND(), noisy, {"x": [0, 1, 5]}
    transform = keras.Sequential([keras.Input((1,)), layers.Dense(4, "tanh"), layers.Dense(1)])
    yield "own_transform", pmd.ALMOND(transform=transform), noisy, {"x": [0, 1, 5]}
    fixed = rng.normal(size=(300, 2))
    y = fixed @ [1, 2] + np.repeat(rng.normal(size=30), 10) + rng.normal(size=300)
    data = pmd.Observations(y, groups=np.arange(300) // 10, fixed=fixed, random=fixed ** [0, 1])
    query_rows = {
        "x": y[:3],
        "groups": np.array([0, 0, 1]),
        "fixed": fixed[:3],
        "random": data.random[:3],
    }
    yield "mixed", pmd.ALMOND(2, "gaussian"), data, {"x": query_rows}
    counts = rng.poisson(np.where(rng.random(300) < 0.5, 2, 30))
    yield "almond_counts", pmd.ALMOND(1, "poisson"), counts, {"x": [0, 3, 40]}
    t = rng.normal(size=(300, 1))
    curve = np.hstack([2 * t, 2 * np.cos(2 * t)]) + rng.normal(0, 0.3, (300, 2))
    yield "almond_network", pmd.ALMOND(1, likelihoods.Gaussian(0.3)), curve, {"x": curve[:3]}


if __name__ == "__main__":
    output_directory = Path(__file__).parent / f"format_{FORMAT_VERSION}"
    output_directory.mkdir(exist_ok=True)
    keras.utils.set_random_seed(0)
    for name, model, data, record in build_models():
        if any(output_directory.parent.glob(f"*/{name}.keras")):  # released fixtures are immutable
            continue
        model.fit(data, verbose=0)
        model.save(output_directory / f"{name}.keras")
        rows = pmd.Observations(**record["x"]) if name == "mixed" else record["x"]
        record |= {"log_prob": model.log_prob(rows), "encode": model.encode(rows)}
        (output_directory / f"{name}.json").write_text(
            json.dumps(record, default=np.ndarray.tolist)
        )
