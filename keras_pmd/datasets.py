"""Loaders of real data sets, which read a local directory or download each file once."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np
import scipy.io
import scipy.sparse
from sklearn.datasets import fetch_file, load_svmlight_file

from keras_pmd._checks import check_choice

__all__ = ["load_frey_faces", "load_libsvm", "load_mnist", "load_prostate"]

DataDirectory = str | os.PathLike[str] | None


class RemoteFile(NamedTuple):
    """The URL of a data file, and its SHA-256 checksum if one is known."""

    url: str
    sha256: str | None = None


_LIBSVM_URL = "https://www.csie.ntu.edu.tw/~cjlin/libsvmtools/datasets/binary/"
_LIBSVM_FEATURE_COUNTS = {
    "breast-cancer": 10,
    "svmguide3": 22,
    "a9a": 123,
    "a9a.t": 123,
    "w8a": 300,
}
REMOTE_FILES = {
    "mnist.npz": RemoteFile(
        "https://storage.googleapis.com/tensorflow/tf-keras-datasets/mnist.npz",
        "731c5ac602752760c8e48fbffcf8c3b850d9dc2a2aedcf2cc48468fc17b673d1",
    ),
    "frey_rawface.mat": RemoteFile(
        "https://github.com/lawrennd/datasets_mirror/raw/main/brendan_faces/frey_rawface.mat",
        "265a83a23adb081755cd3de375509828e690324d1d60f076b8ecebc840d59c64",
    ),
    "prostz.txt": RemoteFile("https://hastie.su.domains/CASI_files/DATA/prostz.txt"),
    "breast-cancer": RemoteFile(_LIBSVM_URL + "breast-cancer"),
    "svmguide3": RemoteFile(_LIBSVM_URL + "svmguide3"),
    "a9a": RemoteFile(
        _LIBSVM_URL + "a9a", "f5d5ffd8d865ff41328e7ee043e4b020816914ff6843ff15b98905ddbedce906"
    ),
    "a9a.t": RemoteFile(
        _LIBSVM_URL + "a9a.t", "1f448a153f0320399a7e40836eb207655b0bde0f21fc941cc472193daa9f5de9"
    ),
    "w8a": RemoteFile(_LIBSVM_URL + "w8a"),
}


def load_mnist(data_dir: DataDirectory = None) -> tuple[tuple[np.ndarray, np.ndarray], ...]:
    """Load the MNIST digits, by LeCun and Cortes, which are licensed under CC BY-SA 3.0.

    Args:
        data_dir: Directory that contains `mnist.npz`. Defaults to `$KERAS_PMD_DATA`; if that is
            unset too, the file is downloaded and cached.

    Returns:
        `(x_train, y_train), (x_test, y_test)`. The images are float32 `(n, 28, 28)` in [0, 1].
    """

    def parse_file(path: Path) -> tuple[tuple[np.ndarray, np.ndarray], ...]:
        with np.load(path, allow_pickle=False) as archive:
            return tuple(
                (_scale_pixels(archive[f"x_{split}"]).reshape(-1, 28, 28), archive[f"y_{split}"])
                for split in ("train", "test")
            )

    return _load_file("mnist.npz", data_dir, parse_file)


def load_frey_faces(data_dir: DataDirectory = None) -> np.ndarray:
    """Load the images of Brendan Frey's face, as published by Sam Roweis.

    Args:
        data_dir: Directory that contains `frey_rawface.mat`. Defaults to `$KERAS_PMD_DATA`; if
            that is unset too, the file is downloaded and cached.

    Returns:
        Float32 images, `(1965, 28, 20)`, in [0, 1].
    """

    def parse_file(path: Path) -> np.ndarray:
        return _scale_pixels(scipy.io.loadmat(path)["ff"].T.reshape(-1, 28, 20))

    return _load_file("frey_rawface.mat", data_dir, parse_file)


def load_libsvm(
    name: str, data_dir: DataDirectory = None
) -> tuple[scipy.sparse.csr_matrix, np.ndarray]:
    """Load a binary classification data set from the LIBSVM collection.

    Args:
        name: One of "breast-cancer", "svmguide3", "a9a", "a9a.t" and "w8a".
        data_dir: Directory that contains the file `name`. Defaults to `$KERAS_PMD_DATA`; if that
            is unset too, the file is downloaded and cached.

    Returns:
        Sparse features, `(n, features)`, and labels, `(n,)`.
    """
    num_features = _LIBSVM_FEATURE_COUNTS[check_choice("name", name, _LIBSVM_FEATURE_COUNTS)]

    def parse_file(path: Path) -> tuple[scipy.sparse.csr_matrix, np.ndarray]:
        return load_svmlight_file(path, n_features=num_features, zero_based=False)

    return _load_file(name, data_dir, parse_file)


def load_prostate(data_dir: DataDirectory = None) -> np.ndarray:
    """Load the prostate cancer z-values of Singh et al., as published by Efron and Hastie.

    Args:
        data_dir: Directory that contains `prostz.txt`. Defaults to `$KERAS_PMD_DATA`; if that is
            unset too, the file is downloaded and cached.

    Returns:
        One z-value for each gene, `(6033,)`.
    """

    def parse_file(path: Path) -> np.ndarray:
        tokens = path.read_text("utf-8-sig").split()
        has_header = tokens[0].strip('"')[0].isalpha()
        return np.array(tokens[1:] if has_header else tokens, "float64")

    return _load_file("prostz.txt", data_dir, parse_file)


def get_cache_directory() -> Path:
    """Return the directory of downloaded files, under `$KERAS_HOME` or `~/.keras`."""
    return Path(os.environ.get("KERAS_HOME", "~/.keras")).expanduser() / "datasets" / "keras_pmd"


def _scale_pixels(pixels: np.ndarray) -> np.ndarray:
    """Convert `pixels` to float32 in [0, 1]. A user's copy of a file may already be scaled."""
    is_scaled = pixels.dtype.kind == "f" and pixels.max() <= 1
    return pixels.astype("float32") if is_scaled else pixels.astype("float32") / 255


def _load_file[T](file_name: str, data_dir: DataDirectory, parse_file: Callable[[Path], T]) -> T:
    """Parse `file_name` from `data_dir`, else from `$KERAS_PMD_DATA`, else from the cache."""
    directory = data_dir or os.environ.get("KERAS_PMD_DATA")
    path = _find_local_file(file_name, Path(directory)) if directory else _download_file(file_name)
    try:
        return parse_file(path)
    except Exception as error:  # Each parser raises its own exception types.
        if not directory:  # An invalid download, such as a login page, must not stay cached.
            path.unlink()
        raise ValueError(
            f"{path} is damaged or is not the expected data set ({error}). Download it again from "
            f"{REMOTE_FILES[file_name].url}."
        ) from error


def _find_local_file(file_name: str, directory: Path) -> Path:
    path = directory.expanduser() / file_name
    if not path.is_file():
        raise FileNotFoundError(
            f"{file_name} is not in {path.parent}. Save it there from "
            f"{REMOTE_FILES[file_name].url}, or omit `data_dir` and unset KERAS_PMD_DATA to "
            "download it automatically."
        )
    return path


def _download_file(file_name: str) -> Path:
    """Download `file_name` unless it is already cached, and return its path."""
    remote_file = REMOTE_FILES[file_name]
    directory = get_cache_directory()
    directory.mkdir(parents=True, exist_ok=True)
    try:
        fetch_file(remote_file.url, directory, file_name, remote_file.sha256, n_retries=0)
    except OSError as error:
        raise ConnectionError(
            f"Could not download {remote_file.url} ({error}). If you are offline, put {file_name} "
            "in a directory, and pass that directory as `data_dir`, `--data-dir` or KERAS_PMD_DATA."
        ) from error
    return directory / file_name
