"""Run the timing suites, each in its own process, on every backend that it supports.

Run it on an idle machine. It requires `pip install jax torch pythae blackjax numba`, and the
`classifiers` and `time_to_likelihood` suites require their data sets. Scripts that are not listed
under --suites, such as tables.py and posteriordb.py, are run separately.
"""

import argparse
import os
import subprocess
import sys
from pathlib import Path

ALL_BACKENDS = ["tensorflow", "jax", "torch"]
BACKENDS_BY_SUITE = {
    "step": ALL_BACKENDS,
    "interfaces": ALL_BACKENDS,
    "queries": ALL_BACKENDS,
    "sum_of_squares": ["tensorflow"],
    "posterior": ["jax", "tensorflow"],
    "classifiers": ["tensorflow"],
    "almond": ALL_BACKENDS,
    "time_to_likelihood": ["jax"],
}


def run_suite(suite, backend, data_directory):
    environment = {**os.environ, "KERAS_BACKEND": backend}
    if data_directory:
        environment["KERAS_PMD_DATA"] = data_directory
    script = Path(__file__).with_name(f"{suite}.py")
    subprocess.run([sys.executable, script], env=environment, check=True)


def main():
    suites = list(BACKENDS_BY_SUITE)
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--suites", nargs="+", choices=suites, default=suites)
    parser.add_argument("--backends", nargs="+", choices=ALL_BACKENDS, default=ALL_BACKENDS)
    parser.add_argument("--data-dir", help="directory that contains the data sets")
    args = parser.parse_args()
    for suite in args.suites:
        for backend in BACKENDS_BY_SUITE[suite]:
            if backend in args.backends:
                run_suite(suite, backend, args.data_dir)


if __name__ == "__main__":
    main()
