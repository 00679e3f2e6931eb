"""Array types, storage layouts, stream arguments and sample weights."""

import keras
import numpy as np
import pandas as pd
import pytest
from helpers import make_patterns, make_small_vae, to_array
from keras import layers
from scipy import sparse, stats
from vae_helpers import concatenate_flattened, ignore_end_of_stream

import keras_pmd as pmd
from keras_pmd._data import batching


def test_every_array_type_gives_the_same_encoding():
    vae = make_small_vae()
    x = make_patterns(20)
    variants = [x.astype(dtype) for dtype in ("float64", "int64", "uint8", bool)]
    variants += [x.tolist(), sparse.csr_array(x), pd.DataFrame(x).astype("Int64"), x[..., None]]
    for variant in variants:
        np.testing.assert_array_equal(vae.encode(variant), vae.encode(x))
        assert np.isfinite(vae.fit(variant, verbose=0).history["loss"]).all()


@pytest.mark.core
@pytest.mark.parametrize(
    "convert_array",
    [np.asfortranarray, sparse.csr_array, lambda x: np.flip(x[::-1], 0)],
    ids=["fortran_order", "sparse", "flipped_view"],
)
def test_batches_are_independent_of_the_storage_layout(convert_array):
    x = np.arange(35, dtype="float32").reshape(7, 5)
    batches = batching.make_batches((convert_array(x),), 3, None)
    np.testing.assert_array_equal(np.concatenate([np.asarray(batch) for (batch,) in batches]), x)


@pytest.mark.core
@ignore_end_of_stream
def test_invalid_stream_arguments_raise_and_a_none_target_is_accepted():
    vae = make_small_vae(3)
    x = make_patterns(32)
    unbatched_dataset = pytest.importorskip("tensorflow").data.Dataset.from_tensor_slices(x)
    calls_by_message = {
        "`sample_weight`": lambda: vae.fit(x, class_weight={0: 1.0, 1: 5.0}),
        r"\.batch\(32\)": lambda: vae.fit(unbatched_dataset),
        "a tuple of 4": lambda: vae.fit((x,) * 4 for _ in range(2)),
        "no batches": lambda: vae.fit(iter([])),
        "Have the stream yield": lambda: vae.fit(iter([x]), x),
    }
    for message, invalid_call in calls_by_message.items():
        with pytest.raises(ValueError, match=message):
            invalid_call()

    class NoneTargetDataset(keras.utils.PyDataset):
        num_batches = 6

        def __getitem__(self, index):
            return x, None

    vae.fit(NoneTargetDataset(), verbose=0)
    assert to_array(vae.pmd_loss.step) == 6


@pytest.mark.core
def test_sample_weights_apply_per_row_output_timestep_and_value(rng):
    sequence_input = keras.Input((4, 3))
    vector_input = keras.Input((2,))
    latent_input = keras.Input((3,))
    # A single point particle makes the loss deterministic.
    particle = layers.Dense(3)(concatenate_flattened(sequence_input, vector_input))
    encoder = keras.Model([sequence_input, vector_input], particle)
    sequence_output = layers.Reshape((4, 3))(layers.Dense(12, "sigmoid")(latent_input))
    decoder = keras.Model(latent_input, [sequence_output, layers.Dense(2)(latent_input)])
    vae = pmd.PMDVAE(encoder, decoder, ["bernoulli", pmd.likelihoods.Gaussian(1.0)])
    vae.compile(keras.optimizers.SGD(0.0), run_eagerly=True)

    x = [make_patterns(6).reshape(6, 4, 3), rng.normal(size=(6, 2))]
    z = to_array(encoder(x))
    probabilities, means = vae.decode(z)
    sequence_terms = stats.bernoulli.logpmf(x[0], probabilities)
    vector_terms = stats.norm.logpdf(x[1], means)
    log_prior = stats.norm.logpdf(z).sum(1)

    value_weights = rng.random((6, 4, 3))
    step_weights = value_weights[:, :, 0]
    row_weights = value_weights[:, 0, 0]
    vector_weights = value_weights[:, 0, :2]
    cases = [
        (
            row_weights,
            row_weights * (sequence_terms.sum((1, 2)) + vector_terms.sum(1) + log_prior),
        ),
        (
            [row_weights, 0 * row_weights],
            row_weights * sequence_terms.sum((1, 2)) + log_prior,
        ),
        (
            [step_weights, row_weights],
            (step_weights * sequence_terms.sum(2)).sum(1)
            + row_weights * vector_terms.sum(1)
            + log_prior,
        ),
        (
            [value_weights, vector_weights],
            (value_weights * sequence_terms).sum((1, 2))
            + (vector_weights * vector_terms).sum(1)
            + log_prior,
        ),
    ]
    for sample_weight, expected_bound in cases:
        loss = vae.fit(x, sample_weight=sample_weight, verbose=0).history["loss"][0]
        assert loss == pytest.approx(-expected_bound.mean(), rel=1e-4)
    with pytest.raises(ValueError, match="first axes"):
        vae.fit(x, sample_weight=step_weights)
