"""Writes files without endangering their previous contents, and detects damaged ones."""

import contextlib
import os
import shutil
import tempfile
import zipfile
from collections.abc import Iterator
from pathlib import Path

import h5py

type FilePath = str | os.PathLike[str]


@contextlib.contextmanager
def replace_on_success(filepath: FilePath, overwrite: object = True) -> Iterator[FilePath]:
    """Yield a temporary path, whose files are renamed to `filepath` if the block succeeds.

    The block may write a directory, or further files beside the path. A URL is
    yielded as is, and so is a path that Keras must ask about because `overwrite` is false.
    """
    target = _to_local_path(filepath)
    if target is None or not target.parent.is_dir() or (target.exists() and not overwrite):
        yield filepath
        return
    # A rename is atomic only within one file system, which a symbolic link may leave.
    resolved = target.resolve()
    with tempfile.TemporaryDirectory(prefix=".keras-pmd-", dir=resolved.parent) as directory:
        staged = Path(directory, target.name)
        yield os.fspath(staged)
        # The main file goes last, because it may refer to the others.
        for path in sorted(staged.parent.iterdir(), key=lambda path: path == staged):
            _move_files(path, resolved if path == staged else target.parent / path.name)


def check_weights_file(filepath: FilePath) -> None:
    """Raise if `filepath` is a local `.keras` or `.h5` file that cannot be opened."""
    path = _to_local_path(filepath)
    if path is None or not path.is_file() or not os.access(path, os.R_OK):
        return
    try:
        if path.suffix == ".keras":
            zipfile.ZipFile(path).close()
        elif path.suffix == ".h5":
            h5py.File(path).close()
    except BlockingIOError:  # Another process holds the file's lock.
        raise
    except (OSError, zipfile.BadZipFile) as error:
        raise ValueError(
            f"`filepath` must be a complete {path.suffix} file. Received: {str(path)!r}, which is "
            f"damaged or truncated ({path.stat().st_size:,} bytes). Copy or save it again."
        ) from error


def _to_local_path(filepath: object) -> Path | None:
    if not isinstance(filepath, str | os.PathLike) or "://" in str(filepath):
        return None
    return Path(filepath).absolute()


def _move_files(source: Path, destination: Path) -> None:
    """Rename `source` to `destination`. An existing directory keeps its other files."""
    if source.is_dir() and destination.is_dir():
        for path in source.iterdir():
            _move_files(path, destination / path.name)
        return
    if source.is_file():
        with source.open("rb+") as file:
            os.fsync(file.fileno())
        if destination.is_file():
            shutil.copymode(destination, source)
    source.replace(destination)
