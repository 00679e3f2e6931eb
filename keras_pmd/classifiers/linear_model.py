"""Combines the solutions of the one-vs-rest problems into one linear model."""

import os
import warnings
from collections.abc import Sequence

import numpy as np
from sklearn.exceptions import ConvergenceWarning

from keras_pmd.classifiers.calibration import ScoreCalibration
from keras_pmd.classifiers.problem import LinearSolution
from keras_pmd.classifiers.scaling import FeatureScaling

_PACKAGE_PREFIX = os.path.dirname(__file__) + os.sep


def check_convergence(solutions: Sequence[LinearSolution], max_iter: int | None) -> None:
    """Report a solution that has not converged: warn if the user set `max_iter`, else raise."""
    failures = [solution for solution in solutions if not solution.converged]
    if not failures:
        return
    message = (
        f"The solver did not converge in {failures[0].num_iterations} iterations, with "
        f"max_iter={max_iter}. Increase `max_iter`, or reduce `c`, `sample_weight` or "
        "`class_weight`."
    )
    if max_iter is None:
        raise RuntimeError(message)
    warnings.warn(message, ConvergenceWarning, skip_file_prefixes=(_PACKAGE_PREFIX,))


def combine_solutions(
    solutions: Sequence[LinearSolution], calibration: ScoreCalibration, scaling: FeatureScaling
) -> tuple[np.ndarray, np.ndarray]:
    """Fold the calibration and the feature scaling into the solutions.

    Returns:
        The coefficients, `(problems, d)`, and the intercepts, `(problems,)`, for unscaled features.
    """
    coef = np.dot(calibration.mixing, [solution.coef for solution in solutions]) / scaling.scale
    intercept = calibration.mix_intercepts(np.array([solution.intercept for solution in solutions]))
    return coef, intercept - coef @ scaling.shift
