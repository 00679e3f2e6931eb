"""Migrates pickled `TableVAE`s, and stores their Keras models as bytes.

Format 3 pickled the estimator's instance dictionary, which named private classes and held an empty
DataFrame. Earlier formats had no `TableVAE`.
"""

import tempfile
from pathlib import Path

import keras

from keras_pmd._arrays import Config, Data
from keras_pmd._saving.legacy_pickles import register_legacy_classes
from keras_pmd._saving.versions import FORMAT_VERSION

_FORMAT_3_CLASSES = {
    "keras_pmd.tables.columns": ("Column", "Labels", "Measures", "Raw"),
    "keras_pmd.tables.frames": ("Table",),
    "keras_pmd.tables.ruler": ("Ruler",),
    "keras_pmd.tables.schema": ("Schema",),
}
_FORMAT_3_PARAMETERS = ("columns", "latent_dim", "hidden", "max_steps", "random_state", "verbose")
# Format 4 derives these attributes from the schema.
_FORMAT_3_DERIVED_ATTRIBUTES = ("columns_", "n_features_in_", "feature_names_in_")
_FORMAT_3_COLUMN_MODELS = {
    "Column": "excluded",
    "Labels": "categorical",
    "Measures": "numeric",
    "Raw": "untransformed",
}
# The keys that format 4 renamed, in the columns, their transforms and the `Binned` likelihood.
_FORMAT_3_KEYS = {
    "log_rare": "unseen_log_prob",
    "ruler": "transform",
    "is_whole": "is_integer",
    "least": "lower_bound",
    "centre": "center",
    "knee": "linear_threshold",
    "offset": "asinh_mean",
    "spread": "asinh_std",
    "ends": "value_range",
    "bounded": "is_bounded",
    "pile_widths": "point_mass_widths",
    "is_floor": "has_lower_bound",
    "is_ceiling": "has_upper_bound",
}


def serialize_model(model: keras.Model) -> bytes:
    """Return the content of the model's `.keras` file."""
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory) / "model.keras"
        model.save(path)
        return path.read_bytes()


def deserialize_model(content: bytes | keras.Model) -> keras.Model:
    """Invert `serialize_model`. A migrated config already holds the unpickled model."""
    if isinstance(content, keras.Model):
        return content
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory) / "model.keras"
        path.write_bytes(content)
        return keras.saving.load_model(path)


def register_legacy_table_classes() -> None:
    """Make the private classes that format 3 names resolvable by `pickle`."""
    register_legacy_classes(_FORMAT_3_CLASSES)


def migrate_binned_config(config: Config) -> Config:
    """Return the current form of a `Binned` likelihood's config."""
    config = dict(config)
    if "marks" in config:
        config["bin_parameters"] = _rename_keys(config.pop("marks"))
    return config


def migrate_table_state(state: Config) -> Config:
    """Convert the pickled state of a `TableVAE` to a config. Format 3 stored no version."""
    if "format_version" in state:
        return state
    attributes = {
        name: value for name, value in state.items() if name not in _FORMAT_3_DERIVED_ATTRIBUTES
    }
    parameters = {name: attributes.pop(name) for name in _FORMAT_3_PARAMETERS}
    fitted_state = None
    if "_schema" in attributes:
        fitted_state = {
            "schema": _migrate_schema(attributes.pop("_schema").attributes),
            "vae": attributes.pop("vae_"),
            "step_count": attributes.pop("n_iter_"),
            "rng_state": attributes.pop("_rng").bit_generator.state,
        }
    return {
        "format_version": FORMAT_VERSION,
        "parameters": parameters,
        "fitted_state": fitted_state,
        "extra_attributes": attributes,
    }


def _rename_keys(attributes: Config) -> Config:
    return {_FORMAT_3_KEYS.get(key, key): value for key, value in attributes.items()}


def _migrate_schema(attributes: Config) -> Config:
    columns = []
    for record in attributes["columns"]:
        column = _rename_keys(record.attributes)
        column["model"] = _FORMAT_3_COLUMN_MODELS[type(record).__name__]
        if "transform" in column:
            column["transform"] = _rename_keys(column["transform"].attributes)
        columns.append(column)
    column_types = _read_column_types(attributes["template"].attributes["data"])
    return {
        "columns": columns,
        "column_types": dict(zip(attributes["kept"], column_types, strict=True)),
    }


def _read_column_types(empty_table: Data) -> list[Config]:
    """Return the library and the dtype of each column of a DataFrame or a 2-D array."""
    import narwhals as nw  # slow to import, and needed only for this migration

    frame = nw.from_native(empty_table, eager_only=True, pass_through=True)
    if not isinstance(frame, nw.DataFrame):
        return [{"library": "numpy", "dtype": empty_table.dtype} for _ in empty_table.T]
    library = frame.implementation.value
    dtypes = empty_table.dtypes if library == "pandas" else frame.schema.dtypes()
    return [{"library": library, "dtype": dtype} for dtype in dtypes]
