"""Saves one ALMOND model for each kind of stored estimate, with its answers.

Run it on TensorFlow after a change of the format. It writes to `format_N/almond/` for the format
of the imported package, and never overwrites a file.
"""

import json
import sys
from pathlib import Path

import keras
import numpy as np

import keras_pmd as pmd

SAVED_DIRECTORY = Path(__file__).parent
sys.path.insert(0, str(SAVED_DIRECTORY.parent))
from almond_helpers import (  # noqa: E402
    compute_answers,
    fit_almond,
    fit_linear,
    make_grouped_design,
    make_observations,
    make_transform_network,
)

NUM_QUERY_ROWS = 3


def take_query_rows(inputs):
    """Return the first rows of each input, as JSON data."""
    return {
        name: take_query_rows(value) if isinstance(value, dict) else value[:NUM_QUERY_ROWS].tolist()
        for name, value in inputs.items()
    }


def fit_for_rounds(model, data, num_rounds):
    """Fit `model`, and stop after `num_rounds` rounds that have a held-out loss."""
    validation_losses = []

    def stop_after_rounds(epoch, logs):
        if "val_loss" in logs:
            validation_losses.append(logs["val_loss"])
        model.stop_training = len(validation_losses) == num_rounds

    model.fit(data, 0, [keras.callbacks.LambdaCallback(on_epoch_end=stop_after_rounds)])
    return model


def iterate_parametric_models(rng):
    """Yield the name, the model and the inputs for each parametric latent distribution."""
    scale = rng.uniform(0.5, 2, 200)
    inputs = {"x": rng.normal(rng.normal(1, 2, 200), scale), "scale": scale}
    yield "closed_form", fit_linear(make_observations(inputs), None), inputs

    samples = {
        "skewed": rng.gamma(3, 2, 500),
        "sinh_arcsinh": 3 * np.sinh(2 * np.arcsinh(rng.normal(size=500)) - 0.8),
        "shared_scale_mixture": rng.normal(6 * (rng.random(300) < 0.5), 0.5),
        "shared_mean_mixture": rng.normal(0, 8, 500) * (rng.random(500) < 0.1),
    }
    for name, u in samples.items():
        x = u + rng.normal(size=len(u))
        yield name, fit_almond(x), {"x": x}

    trials = rng.integers(5, 40, 200)
    inputs = {"x": rng.binomial(trials, rng.beta(2, 5, 200)), "total_count": trials}
    yield "binomial", fit_linear(make_observations(inputs), "binomial"), inputs

    groups, fixed, _, eta = make_grouped_design(rng)
    exposure = rng.uniform(1, 3, len(eta))
    columns = {"intercept": fixed[:, 0], "treated": fixed[:, 1], "dose": fixed[:, 2]}
    inputs = {
        "x": rng.negative_binomial(3, 3 / (3 + exposure * np.exp(eta))),
        "exposure": exposure,
        "groups": np.array([f"clinic {group}" for group in groups]),
        "fixed": columns,
        "random": {name: columns[name] for name in ("intercept", "dose")},
    }
    yield "labelled_mixed", fit_linear(make_observations(inputs), "negative_binomial", 2), inputs


def iterate_network_models(rng):
    """Yield the name, the model and the inputs for each combination of stored networks."""
    x = rng.normal(size=(200, 1)) * [2, 1] + rng.standard_t(5, (200, 2))
    for name, transform in (("keras_likelihood", "linear"), ("keras_likelihood_residual", "auto")):
        model = pmd.ALMOND(1, "student_t", transform, seed=0)
        yield name, fit_for_rounds(model, x, 1), {"x": x}

    groups, fixed, _, eta = make_grouped_design(rng)
    inputs = {"x": rng.normal(eta), "groups": groups, "fixed": fixed}
    keras.utils.set_random_seed(0)
    model = pmd.ALMOND(1, "gaussian", make_transform_network(4), seed=0)
    yield "custom_transform_mixed", fit_for_rounds(model, make_observations(inputs), 1), inputs

    path = SAVED_DIRECTORY / "format_1/mixed.keras"
    recorded = json.loads(path.with_suffix(".json").read_text())["x"]
    inputs = {name: np.array(value) for name, value in recorded.items()}
    yield "resaved_format_1", keras.saving.load_model(path), inputs


def record_models(output_directory):
    output_directory.mkdir(parents=True, exist_ok=True)
    rng = np.random.default_rng(0)
    for name, model, inputs in [*iterate_parametric_models(rng), *iterate_network_models(rng)]:
        path = output_directory / f"{name}.keras"
        if path.exists():
            continue
        model.save(path)
        rows = take_query_rows(inputs)
        record = {"inputs": rows, **compute_answers(model, rows)}
        path.with_suffix(".json").write_text(json.dumps(record) + "\n")


if __name__ == "__main__":
    format_version = pmd.ALMOND().get_config()["format_version"]
    record_models(SAVED_DIRECTORY / f"format_{format_version}" / "almond")
