"""Reproduce the thesis' Table 4.1 on one thread, and time the import of the package."""

import functools
import os
import subprocess
import sys

os.environ["OPENBLAS_NUM_THREADS"] = "1"  # OpenBLAS reads this when NumPy is imported.

import common  # noqa: E402
import numba  # noqa: E402
import numpy as np  # noqa: E402

from keras_pmd._ext import sum_of_squares  # noqa: E402

SHAPE = (100, 1000, 784)
IMPORT_ROUNDS = 3
IMPORT_SCRIPT = """
import gc, time, keras
{setup}
start = time.perf_counter()
import keras_pmd
print(time.perf_counter() - start)
"""


def sum_squares_in_loop(values):
    """Sum the squares over the last axis of a 3-D array, with explicit loops."""
    sums = np.zeros(values.shape[:2])
    for i in range(values.shape[0]):
        for j in range(values.shape[1]):
            total = values.dtype.type(0)
            for k in range(values.shape[2]):
                total += values[i, j, k] * values[i, j, k]
            sums[i, j] = total
    return sums


IMPLEMENTATIONS = {
    "NumPy, as in the thesis": lambda values: np.sum(values**2, axis=2),
    "Numba": numba.njit(fastmath=True)(sum_squares_in_loop),
    "numpy.vecdot": lambda values: np.vecdot(values, values),
    "Cython": sum_of_squares,
}


def time_implementations(dtype):
    """Print the milliseconds of the Python loop and of each of `IMPLEMENTATIONS`."""
    values = np.random.default_rng(0).random(SHAPE, dtype)
    functions = {
        name: functools.partial(function, values) for name, function in IMPLEMENTATIONS.items()
    }
    durations = common.measure_median_seconds(functions, rounds=7)
    # The Python loop is slow, so its time is extrapolated from the first slice.
    loop_function = functools.partial(sum_squares_in_loop, values[:1])
    slice_seconds = common.measure_median_seconds({"loop": loop_function}, rounds=1)["loop"]
    common.print_row(
        dtype,
        f"{1000 * slice_seconds * len(values):.0f} (from 1%)",
        *(f"{1000 * seconds:.1f}" for seconds in durations.values()),
    )


def measure_import_seconds(setup=""):
    """Return the median time of `import keras_pmd`, after Keras' import and the code `setup`."""
    command = [sys.executable, "-c", IMPORT_SCRIPT.format(setup=setup)]
    runs = [subprocess.run(command, capture_output=True, check=True) for _ in range(IMPORT_ROUNDS)]
    return np.median([float(run.stdout) for run in runs])


def main():
    common.print_header(
        "Sum of squares of 100 × 1000 × 784 values, ms", "dtype", "Python loop", *IMPLEMENTATIONS
    )
    for dtype in ("float32", "float64"):
        time_implementations(dtype)
    # After Keras is imported, a full garbage collection is due, and the next import may trigger it.
    print(
        f"\n`import keras_pmd` after Keras: {measure_import_seconds():.2f} s, or "
        f"{measure_import_seconds('gc.collect()'):.2f} s after a garbage collection."
    )


if __name__ == "__main__":
    main()
