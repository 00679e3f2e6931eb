"""The version of the saved format, and the migrations that every model's config shares."""

from keras_pmd._arrays import Config

FORMAT_VERSION = 4


def check_format_version(version: object) -> int:
    """Return `version` if this release can read that format, and raise otherwise."""
    if type(version) is not int or version < 1:
        raise ValueError(
            f"`format_version` must be an integer from 1 to {FORMAT_VERSION}. Received: "
            f"format_version={version!r}. The file is damaged, or keras-pmd did not write it."
        )
    if version > FORMAT_VERSION:
        raise ValueError(
            f"`format_version` must be at most {FORMAT_VERSION} for this release. Received: a "
            f"model saved in format {version}. Upgrade keras-pmd."
        )
    return version


def migrate_loss_config(config: Config) -> Config:
    """Drop format 1's `share_particles`, an option that affected only training."""
    return {key: value for key, value in config.items() if key != "share_particles"}


def migrate_model_config(config: Config) -> Config:
    """Check the version of a model's config, and return its current form without the version."""
    config = migrate_loss_config(config)
    version = check_format_version(config.pop("format_version", None))
    if version == 1:
        # Format 1 stored the column names of a single DataFrame, or `None`.
        column_names = config["columns"]
        config["columns"] = {} if column_names is None else {"": column_names}
    return config
