"""Maximum entropy discrimination with a linear discriminant and a Gaussian prior.

Pickles refer to `MEDClassifier` by this module's path, so the module must not move.
"""

from collections.abc import Callable
from typing import Literal, NamedTuple, Self

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.utils import Tags
from sklearn.utils.validation import check_is_fitted, validate_data

from keras_pmd._arrays import Config
from keras_pmd._checks import check_choice, check_count, check_number
from keras_pmd._saving.classifiers import migrate_classifier_state
from keras_pmd._saving.versions import FORMAT_VERSION
from keras_pmd.classifiers import links
from keras_pmd.classifiers.calibration import fit_calibration
from keras_pmd.classifiers.cross_validation import cross_validate_scores
from keras_pmd.classifiers.linear_model import check_convergence, combine_solutions
from keras_pmd.classifiers.problem import LinearSolution, MarginProblem, SolvedProblem
from keras_pmd.classifiers.scaling import compute_max_score_variance, fit_scaling
from keras_pmd.classifiers.solvers import newton, smo
from keras_pmd.classifiers.threads import limit_blas_threads
from keras_pmd.classifiers.training_data import (
    ClassWeight,
    Features,
    check_margin_rate,
    make_problems,
    prepare_labeled_data,
)


class _SolverConfig(NamedTuple):
    """A solver function and its stopping criteria."""

    solve_fn: Callable[[MarginProblem, int, float], LinearSolution]
    max_iter: int
    tol: float

    def solve_problem(self, problem: MarginProblem) -> SolvedProblem:
        solution = self.solve_fn(problem, self.max_iter, self.tol)
        return SolvedProblem.from_solution(problem, solution)


_DEFAULT_SOLVER_CONFIGS = {
    "newton": _SolverConfig(newton.solve_primal, newton.DEFAULT_MAX_ITER, newton.DEFAULT_TOL),
    "smo": _SolverConfig(smo.solve_dual_by_smo, smo.DEFAULT_MAX_ITER, smo.DEFAULT_TOL),
}


def _resolve_solver_config(solver: str, max_iter: int | None, tol: float | None) -> _SolverConfig:
    """Validate the estimator's parameters, and replace each `None` by the solver's default."""
    config = _DEFAULT_SOLVER_CONFIGS[check_choice("solver", solver, _DEFAULT_SOLVER_CONFIGS)]
    if max_iter is not None:
        config = config._replace(max_iter=check_count("max_iter", max_iter))
    if tol is not None:
        config = config._replace(tol=check_number("tol", tol))
    return config


class MEDClassifier(ClassifierMixin, BaseEstimator):
    """The linear classifier of Jaakkola, Meila and Jebara, "Maximum Entropy Discrimination".

    Two classes define one problem. With more, each class is fitted one-vs-rest, and a learned
    matrix mixes the problems' scores into one calibrated score for each class.

    Args:
        c: Rate of the margins' prior, greater than 1. It bounds each Lagrange multiplier, as an
            SVM's C does.
        solver: `"newton"` runs Newton's method on the primal or, for wide sparse data, on the
            dual. `"smo"` runs the thesis' sequential minimal optimization of the dual, which
            reaches the same solution much more slowly.
        standardize: Whether to scale the features before the prior is applied.
        class_weight: A dict from labels to weights, `"balanced"`, or `None` for equal weights.
        max_iter: Maximum number of iterations. Defaults to 2,000 for Newton's method and 1,000,000
            for SMO. Reaching the default raises a `RuntimeError`; reaching an explicit limit
            emits a `ConvergenceWarning`.
        tol: Stopping tolerance. For Newton's method it bounds the Newton decrement or the duality
            gap, relative to the objective, and defaults to 1e-7. For SMO it bounds the violation
            of the optimality conditions, and defaults to 1e-4.

    Attributes:
        classes_: Sorted class labels, `(classes,)`.
        coef_: Posterior mean of the weights, `(problems, d)`, for unscaled features.
        intercept_: Intercept of each score, `(problems,)`.
        mixing_: Mixing matrix, `(problems, problems)`, already included in `coef_` and
            `intercept_`.
        dual_coef_: Lagrange multipliers λ, `(problems, n)`.
        duality_gap_: Duality gap of each problem, `(problems,)`; zero at the optimum.
        n_iter_: Largest number of iterations for any problem.

    Example:
        >>> from sklearn.datasets import load_wine
        >>> X, y = load_wine(return_X_y=True)
        >>> model = pmd.MEDClassifier().fit(X, y)
        >>> model.predict(X[:2]), model.predict_proba(X[:2]).shape
        (array([0, 0]), (2, 3))
    """

    _link: links.ProbabilityLink | None

    def __init__(
        self,
        c: float = 5.0,
        solver: Literal["newton", "smo"] = "newton",
        standardize: bool = True,
        class_weight: ClassWeight = None,
        max_iter: int | None = None,
        tol: float | None = None,
    ) -> None:
        self.c = c
        self.solver = solver
        self.standardize = standardize
        self.class_weight = class_weight
        self.max_iter = max_iter
        self.tol = tol

    def fit(self, X: Features, y: ArrayLike, sample_weight: ArrayLike | None = None) -> Self:
        """Fit the discriminant, and calibrate its probabilities.

        Args:
            X: Features, `(n, d)`: an array, a DataFrame or a sparse matrix.
            y: Labels of two or more classes, `(n,)`.
            sample_weight: Nonnegative weights, `(n,)`. A weight of k counts a row k times.

        Returns:
            This estimator.
        """
        check_margin_rate(self.c)
        solver = _resolve_solver_config(self.solver, self.max_iter, self.tol)
        features, targets = validate_data(self, X, y, accept_sparse="csr", dtype=np.float64)
        data = prepare_labeled_data(features, targets, sample_weight, self.class_weight)

        with limit_blas_threads(data.X):
            max_variance = compute_max_score_variance(data)
            scaling = fit_scaling(
                data, standardize=self.standardize, max_score_variance=max_variance
            )
            scaled_X = scaling.transform(data.X)
            problems = make_problems(scaled_X, data, self.c)
            solved_problems = [solver.solve_problem(problem) for problem in problems]
            solutions = [solved.solution for solved in solved_problems]
            check_convergence(solutions, self.max_iter)
            calibration_data = cross_validate_scores(solved_problems, data.labels, scaled_X)
            calibration = fit_calibration(calibration_data, self.n_features_in_)

            self.classes_ = data.classes
            self.coef_, self.intercept_ = combine_solutions(solutions, calibration, scaling)
            self.mixing_ = calibration.mixing
            self._link = calibration.link
            self.dual_coef_ = np.zeros((len(problems), len(targets)))
            self.dual_coef_[:, data.row_mask] = [solved.multipliers for solved in solved_problems]
            duality_gaps = [solved.compute_duality_gap() for solved in solved_problems]
            self.duality_gap_ = np.array(duality_gaps)
            self.n_iter_ = max(solution.num_iterations for solution in solutions)
        return self

    def decision_function(self, X: Features) -> np.ndarray:
        """Compute the mean discriminant E_q[L(x)] of each row of `X`, `(n, d)`.

        Returns:
            With two classes `(n,)`, positive for `classes_[1]`. With more, `(n, classes)`.
        """
        check_is_fitted(self, "intercept_")
        features = validate_data(self, X, accept_sparse="csr", dtype=np.float64, reset=False)
        scores = features @ self.coef_.T + self.intercept_
        return scores[:, 0] if len(self.classes_) == 2 else scores

    def predict(self, X: Features) -> np.ndarray:
        """Predict the label of each row of `X`, `(n, d)`.

        Returns:
            Elements of `classes_`, `(n,)`.
        """
        return links.predict_labels(self.decision_function(X), self.classes_)

    def predict_proba(self, X: Features) -> np.ndarray:
        """Predict calibrated class probabilities for each row of `X`, `(n, d)`.

        Returns:
            `(n, classes)`, in the order of `classes_`. Each row's argmax agrees with `predict`.
        """
        return links.predict_probabilities(self.decision_function(X), self._link)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        return tags

    def __getstate__(self) -> Config:
        attributes = dict(super().__getstate__())
        link = attributes.pop("_link", None)
        return {
            "format_version": FORMAT_VERSION,
            "attributes": attributes,
            "link": links.serialize_link(link),
        }

    def __setstate__(self, state: Config) -> None:
        state = migrate_classifier_state(state)
        super().__setstate__(state["attributes"])
        self._link = links.deserialize_link(state["link"])
