"""Records pickled classifiers, and their outputs, as fixtures of one saved format.

Run it once for each new format, with the release that writes that format on the import path:

    python tests/saved/record_classifiers.py tests/saved/format_4/classifiers

It uses only names that every release has. Never overwrite the fixtures of a released format.
"""

import argparse
import json
import pickle
from pathlib import Path

import keras
import numpy as np
import pandas as pd
import scipy.sparse

import keras_pmd as pmd

ROW_COUNT = 45
QUERY_ROW_COUNT = 4
FEATURE_NAMES = ["length", "width", "height"]
PARTICLE_COUNT = 8
METHOD_NAMES = ["decision_function", "predict", "predict_proba"]


def make_network():
    hidden_layer = keras.layers.Dense(2, "tanh")
    return keras.Sequential([keras.Input((3,)), hidden_layer, keras.layers.Dense(1)])


def make_cpmd(**options):
    return pmd.CPMDClassifier(num_particles=PARTICLE_COUNT, random_state=0, **options)


def make_training_data():
    """Return features `(n, 3)` with zeros and unequal scales, and labels of 3 classes."""
    rng = np.random.default_rng(0)
    labels = np.arange(ROW_COUNT) % 3
    features = (rng.normal(size=(ROW_COUNT, 3)) + 2 * np.eye(3)[labels] + 1) * [1, 10, 0.1]
    features[:, :2] *= rng.random((ROW_COUNT, 2)) < 0.7
    return features.round(3), labels


def make_classifiers(X, labels):
    """Return the classifiers to record, by file name."""
    sparse_X = scipy.sparse.csr_matrix(X)
    frame = pd.DataFrame(X, columns=FEATURE_NAMES)
    binary_labels = labels == 1
    string_labels = np.where(binary_labels, "yes", "no")
    sample_weight = np.arange(ROW_COUNT) % 4
    laplace = pmd.priors.LaplacePrior(scale=0.5)
    smo = pmd.MEDClassifier(c=3.0, solver="smo", class_weight="balanced")
    return {
        "med_binary": pmd.MEDClassifier().fit(frame, string_labels),
        "med_multiclass": pmd.MEDClassifier().fit(X, labels),
        "med_sparse": pmd.MEDClassifier().fit(sparse_X, binary_labels),
        "med_weighted": smo.fit(X, binary_labels, sample_weight),
        "med_unfitted": pmd.MEDClassifier(c=2.0, standardize=False, class_weight="balanced"),
        "cpmd_binary": make_cpmd().fit(frame, string_labels),
        "cpmd_multiclass": make_cpmd().fit(X, labels),
        "cpmd_sparse": make_cpmd().fit(sparse_X, binary_labels),
        "cpmd_laplace": make_cpmd(prior=laplace).fit(X, binary_labels),
        "cpmd_csa": make_cpmd(solver="csa", max_iter=1).fit(X, labels),
        "cpmd_network": make_cpmd(discriminant=make_network(), max_iter=1).fit(X, binary_labels),
        "cpmd_network_sparse": make_cpmd(discriminant=make_network(), max_iter=1).fit(
            sparse_X, labels
        ),
        "cpmd_unfitted": make_cpmd(c=2.0, prior=laplace, discriminant=make_network()),
    }


def collect_outputs(model, X):
    """Return the parameters, fitted attributes and outputs on `X` that this release provides."""
    params = {
        name: type(value).__name__ if isinstance(value, keras.Layer) else value
        for name, value in model.get_params().items()
    }
    if not hasattr(model, "classes_"):
        return {"params": params, "attributes": {}, "methods": {}}
    attribute_names = {name for name in vars(model) if name.endswith("_")} - {"discriminant_"}
    if hasattr(model, "particles_"):
        attribute_names.add("particles_")
    attributes = {
        name: np.asarray(getattr(model, name)).tolist() for name in sorted(attribute_names)
    }
    if hasattr(model, "feature_names_in_"):
        X = pd.DataFrame(X, columns=model.feature_names_in_)
    methods = {
        name: getattr(model, name)(X).tolist() for name in METHOD_NAMES if hasattr(model, name)
    }
    return {"params": params, "attributes": attributes, "methods": methods}


def main():
    parser = argparse.ArgumentParser(description="Record pickled classifiers and their outputs.")
    parser.add_argument("output_directory", type=Path)
    output_directory = parser.parse_args().output_directory
    output_directory.mkdir(parents=True)

    keras.utils.set_random_seed(0)
    X, labels = make_training_data()
    query_X = X[:QUERY_ROW_COUNT]
    outputs = {}
    for name, model in make_classifiers(X, labels).items():
        (output_directory / f"{name}.pkl").write_bytes(pickle.dumps(model))
        outputs[name] = collect_outputs(model, query_X)
    record = {"X": query_X.tolist(), "models": outputs}
    (output_directory / "expected.json").write_text(json.dumps(record) + "\n")


if __name__ == "__main__":
    main()
