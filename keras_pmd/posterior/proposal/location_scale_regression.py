"""Robust regression of a location and a log scale on the basis of `ConditionalAffine`."""

import numpy as np

# The candidate models, as columns of `compute_basis`: 0 is the intercept, 1 is linear, 2 is
# quadratic, and 3 to 5 are softplus terms. The most flexible model is last. A log scale has no
# quadratic term, which would diverge in the tails.
_LOC_MODELS = ([0], [0, 1], [0, 4], [0, 1, 2], [0, 1, 4], [0, 3, 4, 5], [0, 1, 3, 4, 5])
_LOG_SCALE_MODELS = ([0], [0, 1], [0, 1, 4])
_LINEAR_COLUMN = 1
_PENALTY_PER_COEFFICIENT = 5  # in units of χ², between AIC and BIC

_NUM_ITERATIONS = 4
_NUM_FULL_MODEL_ITERATIONS = 2  # model selection starts once the scales are roughly right
_RESIDUAL_DF = 6.0  # Student t residuals limit the influence of outliers
_LOG_SCALE_INFORMATION = 2 * _RESIDUAL_DF / (_RESIDUAL_DF + 3)  # Fisher information per point
_LOG_ABS_RESIDUAL_BIAS = 0.55  # approximately −E[log |ε|] for those residuals
_MIN_FUNNEL_SLOPE = 0.3  # a log scale with a larger linear coefficient indicates a funnel
_FUNNEL_LINEAR_PENALTY = 0.25  # per point
_MAX_LOG_SCALE = 300  # keeps the variances finite
_MIN_RELATIVE_VARIANCE = 1e-12  # keeps the log of a zero residual finite
_RIDGE = 1e-10  # relative to the diagonal of the Gram matrix


def fit_location_scale(
    basis: np.ndarray, responses: np.ndarray, counts: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Fit each response's location and log scale by Fisher scoring, with model selection.

    Args:
        basis: The design matrix, `(m, p)`.
        responses: Shape `(m, r)`.
        counts: Weights that sum to the effective sample size, `(m,)`.

    Returns:
        The coefficients of the location and of the log scale, each `(p, r)`.
    """
    mean = np.average(responses, axis=0, weights=counts)
    responses = responses - mean
    precisions = 1 / np.average(responses**2, axis=0, weights=counts)
    counts = counts[:, None]
    scale_precisions = np.broadcast_to(counts * _LOG_SCALE_INFORMATION, responses.shape)
    log_scale = np.zeros((basis.shape[1], responses.shape[1]))
    for iteration in range(_NUM_ITERATIONS):
        is_selecting = iteration >= _NUM_FULL_MODEL_ITERATIONS
        loc_models = _LOC_MODELS if is_selecting else _LOC_MODELS[-1:]
        log_scale_models = _LOG_SCALE_MODELS if is_selecting else _LOG_SCALE_MODELS[-1:]
        # In a funnel's neck the scale vanishes, so any error in a linear trend would dominate.
        is_funnel = is_selecting and log_scale[_LINEAR_COLUMN].mean() > _MIN_FUNNEL_SLOPE
        linear_penalty = _FUNNEL_LINEAR_PENALTY * counts.sum() if is_funnel else 0.0
        loc = _fit_best_model(basis, responses, counts * precisions, loc_models, linear_penalty)

        squared_residuals = np.square(responses - basis @ loc)
        if iteration == 0:  # Fisher scoring converges slowly from a poor initial estimate
            floor = _MIN_RELATIVE_VARIANCE / precisions
            working_response = np.log(squared_residuals + floor) / 2 + _LOG_ABS_RESIDUAL_BIAS
        else:
            score = precisions * squared_residuals - 1
            working_response = basis @ log_scale + score / _LOG_SCALE_INFORMATION
        log_scale = _fit_best_model(basis, working_response, scale_precisions, log_scale_models)

        variances = np.exp(2 * np.clip(basis @ log_scale, -_MAX_LOG_SCALE, _MAX_LOG_SCALE))
        precisions = (_RESIDUAL_DF + 1) / (_RESIDUAL_DF * variances + squared_residuals)
    loc[0] += mean
    return loc, log_scale


def _fit_best_model(
    basis: np.ndarray,
    responses: np.ndarray,
    precisions: np.ndarray,
    models: tuple[list[int], ...],
    linear_penalty: float = 0.0,
) -> np.ndarray:
    """Run weighted least squares for each model, and keep the best one for each response.

    Args:
        basis: The design matrix, `(m, p)`.
        responses: Shape `(m, r)`.
        precisions: The regression weights, `(m, r)`.
        models: The columns of `basis` that each model uses.
        linear_penalty: An additional penalty on the models with a linear term.

    Returns:
        The coefficients, `(p, r)`, which are zero for unused columns.
    """
    row_count, column_count = basis.shape
    response_count = responses.shape[1]
    outer_products = (basis[:, :, None] * basis[:, None]).reshape(row_count, -1)
    gram = (precisions.T @ outer_products).reshape(response_count, column_count, column_count)
    moments = (precisions * responses).T @ basis
    coefficients = np.zeros((len(models), response_count, column_count))
    scores = np.empty((len(models), response_count))
    for index, columns in enumerate(models):
        block = gram[:, columns][:, :, columns] * (1 + _RIDGE * np.eye(len(columns)))
        coefficients[index][:, columns] = np.linalg.solve(block, moments[:, columns, None])[..., 0]
        explained = np.vecdot(coefficients[index], moments)
        scores[index] = explained - _PENALTY_PER_COEFFICIENT * len(columns)
        if _LINEAR_COLUMN in columns:
            scores[index] -= linear_penalty
    return coefficients[scores.argmax(0), np.arange(response_count)].T
