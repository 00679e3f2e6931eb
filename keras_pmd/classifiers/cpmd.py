"""Constrained particle mirror descent: maximum entropy discrimination in the primal.

Pickles refer to `CPMDClassifier` by this module's path, so the module must not move.
"""

import copy
from typing import Literal, Self

import keras
import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.utils import Tags, check_random_state
from sklearn.utils.validation import check_is_fitted, validate_data

from keras_pmd._arrays import Config, to_dense
from keras_pmd._checks import check_choice, check_count
from keras_pmd._saving.classifiers import migrate_classifier_state
from keras_pmd._saving.versions import FORMAT_VERSION
from keras_pmd.classifiers import links
from keras_pmd.classifiers.calibration import fit_calibration
from keras_pmd.classifiers.cross_validation import (
    CalibrationData,
    collect_in_sample_scores,
    cross_validate_scores,
)
from keras_pmd.classifiers.discriminant import NetworkDiscriminant
from keras_pmd.classifiers.linear_model import check_convergence, combine_solutions
from keras_pmd.classifiers.posterior_particles import (
    GaussianParticles,
    LinearParticles,
    NetworkParticles,
    PosteriorParticles,
    deserialize_particles,
    serialize_particles,
)
from keras_pmd.classifiers.problem import MarginProblem, Matrix, SolvedProblem
from keras_pmd.classifiers.scaling import (
    FeatureScaling,
    compute_feature_means,
    compute_max_score_variance,
    fit_scaling,
)
from keras_pmd.classifiers.solvers import csa, mirror_descent, network
from keras_pmd.classifiers.solvers.particles import TiltedParticles, stack_particles
from keras_pmd.classifiers.threads import limit_blas_threads
from keras_pmd.classifiers.training_data import (
    ClassWeight,
    Features,
    LabeledData,
    check_margin_rate,
    make_problems,
    prepare_labeled_data,
)
from keras_pmd.distributions import priors

_MIN_PARTICLES = 8
_DEFAULT_LINEAR_PARTICLES = 1000
_DEFAULT_NETWORK_PARTICLES = 500
# The memory limit on particles × weights and, for a network, on particles × rows.
_MAX_PARTICLE_VALUES = 2**25
# The default number of linear particles is reduced to keep particles × weights below this.
_DEFAULT_LINEAR_VALUES = 2**16
# Limits the number of sparse rows that are converted to a dense array at once.
_PREDICTION_BATCH_SIZE = 4096
_SEED_UPPER_BOUND = 2**31


class CPMDClassifier(ClassifierMixin, BaseEstimator):
    """A maximum-entropy classifier that represents the distribution of its weights by particles.

    It finds the distribution closest to the prior, in KL divergence, whose mean discriminant
    satisfies the soft margin constraints. With the defaults it solves `MEDClassifier`'s problem.
    Unlike that class, it supports non-Gaussian priors and nonlinear discriminants.

    Args:
        c: Rate of the margins' prior, greater than 1, as in `MEDClassifier`.
        prior: Prior of each weight, a one-dimensional `Prior` whose tails decay at least
            exponentially. Defaults to a standard normal.
        discriminant: A Keras model that maps features to one score, or `None` for a linear
            discriminant. Use a bounded activation such as tanh. The model's current weights are
            neither used nor changed.
        solver: `"mirror"` runs mirror descent, which converges to the optimum. `"csa"` runs the
            thesis' algorithm, which switches between objective and constraint steps; it requires
            a linear discriminant and ignores `c`.
        num_particles: Number of particles. Defaults to 1,000, or 500 for a network, and to fewer
            on very large data.
        max_iter: Maximum number of mirror steps, 200 by default, or 15 for a network. For CSA it
            is the number of epochs, 8 by default.
        standardize: Whether to scale the features before the prior is applied.
        class_weight: A dict from labels to weights, `"balanced"`, or `None` for equal weights.
        random_state: Random seed or generator for sampling the particles.

    Attributes:
        classes_: Sorted class labels, `(classes,)`.
        coef_: For a linear discriminant, the posterior mean of the weights, `(problems, d)`.
        intercept_: Intercept of each score, `(problems,)`.
        mixing_: Mixing matrix, `(problems, problems)`, as in `MEDClassifier`.
        particles_: Posterior samples of the weights, `(problems, num_particles, weights)`, for
            scaled features and before mixing.
        n_iter_: Largest number of iterations for any problem.
        n_objective_steps_: For CSA, the number of steps on the objective.
        n_constraint_steps_: For CSA, the number of steps on a constraint.

    Example:
        >>> from sklearn.datasets import load_iris
        >>> X, y = load_iris(return_X_y=True)
        >>> model = pmd.CPMDClassifier(random_state=0).fit(X, y)
        >>> model.predict_proba(X[:2]).shape, model.particles_.shape
        ((2, 3), (3, 1000, 4))
    """

    _link: links.ProbabilityLink | None
    _particles: PosteriorParticles | None
    # Caches the compiled `discriminant_`. It is not saved, and is rebuilt on first use.
    _network: NetworkDiscriminant | None = None

    def __init__(
        self,
        c: float = 5.0,
        prior: priors.Spec = None,
        discriminant: keras.Model | None = None,
        solver: Literal["mirror", "csa"] = "mirror",
        num_particles: int | None = None,
        max_iter: int | None = None,
        standardize: bool = True,
        class_weight: ClassWeight = None,
        random_state: int | np.random.RandomState | None = None,
    ) -> None:
        self.c = c
        self.prior = prior
        self.discriminant = discriminant
        self.solver = solver
        self.num_particles = num_particles
        self.max_iter = max_iter
        self.standardize = standardize
        self.class_weight = class_weight
        self.random_state = random_state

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
        is_linear = self.discriminant is None
        check_choice("solver", self.solver, ("mirror", "csa") if is_linear else ("mirror",))
        features, targets = validate_data(self, X, y, accept_sparse="csr", dtype=np.float64)
        data = prepare_labeled_data(features, targets, sample_weight, self.class_weight)
        prior = priors.get(self.prior)
        prior.set_dim(1)
        seed = check_random_state(self.random_state).randint(_SEED_UPPER_BOUND)
        rng = np.random.default_rng(seed)

        with limit_blas_threads(data.X):
            is_med_problem = is_linear and self.prior is None and self.solver == "mirror"
            max_variance = compute_max_score_variance(data) if is_med_problem else np.inf
            scaling = fit_scaling(
                data, standardize=self.standardize, max_score_variance=max_variance
            )
            problems = make_problems(scaling.transform(data.X), data, self.c)
            if not is_linear:
                self._fit_network(problems, data, scaling, prior, rng)
            elif self.solver == "csa":
                self._fit_linear_by_csa(problems, data, scaling, prior, rng)
            else:
                self._fit_linear_by_mirror_descent(problems, data, scaling, prior, rng)
        self.classes_ = data.classes
        return self

    def _fit_linear_by_mirror_descent(
        self,
        problems: list[MarginProblem],
        data: LabeledData,
        scaling: FeatureScaling,
        prior: priors.Prior,
        rng: np.random.Generator,
    ) -> None:
        num_weights = self.n_features_in_
        num_particles = _resolve_linear_num_particles(self.num_particles, num_weights)
        max_iter = _resolve_max_iter(self.max_iter, mirror_descent.DEFAULT_MAX_ITER)
        particles: PosteriorParticles
        # A subclass of `Normal` may override the density, so it does not get the closed form.
        if type(prior) is priors.Normal:
            solved_problems = [
                mirror_descent.solve_with_normal_prior(problem, prior) for problem in problems
            ]
            means = np.array([solved.solution.coef for solved in solved_problems])
            seed = int(rng.integers(_SEED_UPPER_BOUND))
            particles = GaussianParticles(means, prior.scale.item(), num_particles, seed)
        else:
            filters = [TiltedParticles(prior, num_weights, num_particles, rng) for _ in problems]
            solved_problems = [
                mirror_descent.solve_by_mirror_descent(problem, particle_filter, max_iter)
                for problem, particle_filter in zip(problems, filters, strict=True)
            ]
            particles = LinearParticles(stack_particles(filters, rng))
        calibration_data = cross_validate_scores(solved_problems, data.labels, problems[0].X)
        self._set_linear_model(solved_problems, particles, calibration_data, scaling)

    def _fit_linear_by_csa(
        self,
        problems: list[MarginProblem],
        data: LabeledData,
        scaling: FeatureScaling,
        prior: priors.Prior,
        rng: np.random.Generator,
    ) -> None:
        num_weights = self.n_features_in_ + 1  # CSA treats the intercept as a weight.
        num_particles = _resolve_linear_num_particles(self.num_particles, num_weights)
        num_epochs = _resolve_max_iter(self.max_iter, csa.DEFAULT_NUM_EPOCHS)
        scaled_means = scaling.transform(compute_feature_means(data.X, data.weights))
        filters = [TiltedParticles(prior, num_weights, num_particles, rng) for _ in problems]
        results = [
            csa.solve_by_csa(problem, scaled_means, particle_filter, num_epochs)
            for problem, particle_filter in zip(problems, filters, strict=True)
        ]
        self.n_objective_steps_ = sum(result.num_objective_steps for result in results)
        self.n_constraint_steps_ = sum(result.num_constraint_steps for result in results)
        solved_problems = [result.solved_problem for result in results]
        particles = LinearParticles(stack_particles(filters, rng))
        # CSA has no objective to refit on folds, and is too strongly regularized to overfit.
        calibration_data = collect_in_sample_scores(solved_problems, data.labels)
        self._set_linear_model(solved_problems, particles, calibration_data, scaling)

    def _set_linear_model(
        self,
        solved_problems: list[SolvedProblem],
        particles: PosteriorParticles,
        calibration_data: CalibrationData,
        scaling: FeatureScaling,
    ) -> None:
        solutions = [solved.solution for solved in solved_problems]
        check_convergence(solutions, self.max_iter)
        calibration = fit_calibration(calibration_data, self.n_features_in_)
        self.coef_, self.intercept_ = combine_solutions(solutions, calibration, scaling)
        self.mixing_ = calibration.mixing
        self.n_iter_ = max(solution.num_iterations for solution in solutions)
        self._link = calibration.link
        self._particles = particles

    def _fit_network(
        self,
        problems: list[MarginProblem],
        data: LabeledData,
        scaling: FeatureScaling,
        prior: priors.Prior,
        rng: np.random.Generator,
    ) -> None:
        discriminant = NetworkDiscriminant(copy.deepcopy(self.discriminant), self.n_features_in_)
        num_particles = _resolve_num_particles(
            self.num_particles,
            values_per_particle=max(len(data.labels), discriminant.num_weights),
            max_default_particles=_DEFAULT_NETWORK_PARTICLES,
            max_default_values=_MAX_PARTICLE_VALUES,
        )
        num_steps = _resolve_max_iter(self.max_iter, network.DEFAULT_NUM_STEPS)
        solutions = [
            network.solve_with_network(problem, discriminant, prior, num_particles, num_steps, rng)
            for problem in problems
        ]
        surrogates = [solution.linear_surrogate for solution in solutions]
        calibration_data = cross_validate_scores(surrogates, data.labels, problems[0].X)
        calibration = fit_calibration(calibration_data, self.n_features_in_)

        intercepts = np.array([solution.intercept for solution in solutions])
        self.intercept_ = calibration.mix_intercepts(intercepts)
        self.mixing_ = calibration.mixing
        self.n_iter_ = num_steps
        self.discriminant_ = discriminant.model
        self._network = discriminant
        self._link = calibration.link
        self._particles = NetworkParticles(
            values=np.array([solution.particles for solution in solutions]),
            coefficients=np.array([solution.coefficients for solution in solutions]),
            scaling=scaling,
        )

    @property
    def particles_(self) -> np.ndarray:
        """Posterior samples of the weights, `(problems, num_particles, weights)`."""
        check_is_fitted(self, "intercept_")
        assert self._particles is not None
        return self._particles.to_array()

    def decision_function(self, X: Features) -> np.ndarray:
        """Compute the mean discriminant E_q[L(x)] of each row of `X`, `(n, d)`.

        Returns:
            With two classes `(n,)`, positive for `classes_[1]`. With more, `(n, classes)`.
        """
        check_is_fitted(self, "intercept_")
        features = validate_data(self, X, accept_sparse="csr", dtype=np.float64, reset=False)
        if isinstance(self._particles, NetworkParticles):
            if self._network is None:
                self._network = NetworkDiscriminant(self.discriminant_, self.n_features_in_)
            problem_scores = _compute_ensemble_scores(self._network, self._particles, features)
            scores = problem_scores @ self.mixing_.T + self.intercept_
        else:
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
        attributes.pop("_network", None)
        link = attributes.pop("_link", None)
        particles = attributes.pop("_particles", None)
        return {
            "format_version": FORMAT_VERSION,
            "attributes": attributes,
            "link": links.serialize_link(link),
            "particles": serialize_particles(particles),
        }

    def __setstate__(self, state: Config) -> None:
        state = migrate_classifier_state(state)
        super().__setstate__(state["attributes"])
        self._link = links.deserialize_link(state["link"])
        self._particles = deserialize_particles(state["particles"])


def _resolve_max_iter(max_iter: int | None, default: int) -> int:
    return default if max_iter is None else check_count("max_iter", max_iter)


def _resolve_num_particles(
    num_particles: int | None,
    *,
    values_per_particle: int,
    max_default_particles: int,
    max_default_values: int,
) -> int:
    """Check `num_particles` against the memory limit, or choose a default within both maxima."""
    if num_particles is None:
        affordable = max_default_values // values_per_particle
        return int(np.clip(affordable, _MIN_PARTICLES, max_default_particles))
    maximum = max(_MIN_PARTICLES, _MAX_PARTICLE_VALUES // values_per_particle)
    return check_count("num_particles", num_particles, _MIN_PARTICLES, maximum)


def _resolve_linear_num_particles(num_particles: int | None, num_weights: int) -> int:
    return _resolve_num_particles(
        num_particles,
        values_per_particle=num_weights,
        max_default_particles=_DEFAULT_LINEAR_PARTICLES,
        max_default_values=_DEFAULT_LINEAR_VALUES,
    )


def _compute_ensemble_scores(
    discriminant: NetworkDiscriminant, particles: NetworkParticles, X: Matrix
) -> np.ndarray:
    """Return each problem's mean score without its intercept, `(n, problems)`."""
    num_rows = X.shape[0]
    scores = np.empty((num_rows, len(particles.values)))
    for start in range(0, num_rows, _PREDICTION_BATCH_SIZE):
        batch = slice(start, start + _PREDICTION_BATCH_SIZE)
        scaled_X = particles.scaling.transform(to_dense(X[batch]))
        for index, values in enumerate(particles.values):
            particle_scores = discriminant.compute_scores(scaled_X, values)
            scores[batch, index] = particle_scores @ particles.coefficients[index]
    return scores
