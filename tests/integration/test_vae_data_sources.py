"""Compiled fits receive the same batches from arrays, DataFrames and streams."""

import keras
import numpy as np
import pandas as pd
import pytest
from helpers import BACKEND, WIDTH, make_networks, make_patterns, make_small_vae, to_array
from keras import layers, ops
from vae_helpers import ignore_end_of_stream

import keras_pmd as pmd

ROW_COUNT = 70  # two full batches of 32 rows and a partial one


def run_seeded_fit(*data, **options):
    """Fit a new model from a fixed seed, and return its α followed by its loss."""
    keras.utils.set_random_seed(3)
    vae = make_small_vae()
    history = vae.fit(*data, shuffle=False, verbose=0, **options).history
    return np.append(to_array(vae.alpha), history["loss"])


@pytest.fixture(scope="module")
def array_fit_result():
    return run_seeded_fit(make_patterns(ROW_COUNT))


class ArrayPyDataset(keras.utils.PyDataset):
    def __init__(self, x):
        super().__init__()
        self.x = x

    def __len__(self):
        return 3

    def __getitem__(self, index):
        return self.x[32 * index : 32 * (index + 1)]


def make_tf_dataset(x):
    return pytest.importorskip("tensorflow").data.Dataset.from_tensor_slices(x).batch(32)


def make_torch_loader(x):
    torch = pytest.importorskip("torch")
    return torch.utils.data.DataLoader(torch.utils.data.TensorDataset(torch.tensor(x)), 32)


SOURCE_FACTORIES = {
    "tf_dataset": make_tf_dataset,
    "tf_dataset_uint8_with_targets": lambda x: make_tf_dataset((x.astype("uint8"),) * 2),
    "py_dataset": ArrayPyDataset,
    "generator": lambda x: (x[start : start + 32] for start in (0, 32, 64)),
    "torch_loader": make_torch_loader,
    "data_frame": pd.DataFrame,
}


@pytest.mark.core
def test_seeded_fit_is_reproducible_and_the_target_defaults_to_x(array_fit_result):
    x = make_patterns(ROW_COUNT)
    np.testing.assert_array_equal(run_seeded_fit(x, x), array_fit_result)


@pytest.mark.core
@ignore_end_of_stream
@pytest.mark.parametrize("source_name", SOURCE_FACTORIES)
def test_every_data_source_gives_the_same_fit(source_name, array_fit_result):
    source = SOURCE_FACTORIES[source_name](make_patterns(ROW_COUNT))
    np.testing.assert_allclose(run_seeded_fit(source), array_fit_result, rtol=1e-4)


class BatchRecorder(layers.Layer):
    """Records batch sizes and each row's first value in weights, which compiled steps can write."""

    CAPACITY = 100

    def build(self, input_shape):
        self.first_values = self.add_weight((self.CAPACITY,), "zeros", trainable=False)
        self.batch_sizes = self.add_weight((self.CAPACITY,), "zeros", trainable=False)

    def call(self, x, training=False):
        if training:
            self._append_values(self.first_values, x[:, 0])
            self._append_values(self.batch_sizes, ops.cast(ops.shape(x)[:1], "float32"))
        return x / 20

    def _append_values(self, variable, values):
        variable.assign(ops.concatenate([variable, values])[-self.CAPACITY :])


@pytest.mark.core
@pytest.mark.parametrize(
    ("options", "batch_sizes", "steps_per_execution"),
    [
        ({"batch_size": 8}, [8, 8, 4], 1),
        ({"steps_per_epoch": 3}, [7, 7, 6], 1),
        ({"batch_size": 8, "validation_split": 0.25}, [8, 7], 1),
        ({"batch_size": 5}, [5] * 4, 1 if BACKEND == "torch" else 2),
    ],
)
def test_each_epoch_is_a_new_permutation_of_the_rows(options, batch_sizes, steps_per_execution):
    inputs = keras.Input((WIDTH,))
    recorder = BatchRecorder()
    encoder = keras.Model(inputs, pmd.MixtureHead(3, 1)(recorder(inputs)))
    vae = pmd.PMDVAE(encoder, make_networks(3, output=None)[1], "gaussian")
    vae.compile("adam", steps_per_execution=steps_per_execution)
    x = np.arange(20.0)[:, None] + np.zeros(WIDTH)  # each row holds its own index
    for epochs in (2, 1, 1):
        keras.utils.set_random_seed(0)
        vae.fit(x, epochs=epochs, verbose=0, **options)
    row_count = sum(batch_sizes)
    orders = to_array(recorder.first_values)[-4 * row_count :].reshape(4, -1)
    assert np.trim_zeros(to_array(recorder.batch_sizes)).tolist() == batch_sizes * 4
    assert len(np.unique(orders, axis=0)) == 4
    assert (np.sort(orders) == range(row_count)).all()


@pytest.mark.core
def test_rows_with_zero_sample_weight_do_not_affect_the_fit(array_fit_result):
    x = make_patterns(ROW_COUNT)
    weights = 1.0 - np.arange(ROW_COUNT) % 2
    corrupted_x = np.where(weights[:, None] == 0, 1 - x, x)
    result = run_seeded_fit(x, sample_weight=weights)
    corrupted_result = run_seeded_fit(corrupted_x, sample_weight=weights)
    np.testing.assert_allclose(result, corrupted_result, rtol=1e-4)
    assert result[-1] == pytest.approx(array_fit_result[-1] / 2, rel=0.1)
