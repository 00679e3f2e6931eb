"""Plots of fitted models. Each function draws on given or new axes, and returns those axes."""

from __future__ import annotations  # Keras and `inspect` would evaluate the annotations.

from collections.abc import Sequence
from typing import TYPE_CHECKING

import matplotlib.pyplot as plt
import numpy as np
from matplotlib.axes import Axes
from matplotlib.patches import Ellipse
from matplotlib.ticker import MaxNLocator
from scipy.ndimage import gaussian_filter1d
from scipy.special import ndtri

from keras_pmd._arrays import Config, Data, Nest, Seed, count_rows, numpy_ops, take_rows, to_numpy
from keras_pmd._checks import check_count, check_number
from keras_pmd.inference.evidence import summarize_posteriors
from keras_pmd.inference.joint import make_single_block

if TYPE_CHECKING:
    from keras_pmd.almond.model import ALMOND
    from keras_pmd.almond.refined import RefinedVAE
    from keras_pmd.callbacks import PMDCallback
    from keras_pmd.distributions.mixture import Mixture
    from keras_pmd.inference.weighted_samples import WeightedSamples
    from keras_pmd.posterior.result import Posterior
    from keras_pmd.vae.model import PMDVAE

# Larger figures than these are illegible.
_MAX_MANIFOLD_SIZE = 100
_MAX_CORNER_PARAMETERS = 8

# The markers of a scatter plot share this area, in points², within the limits for one marker.
_TOTAL_MARKER_AREA = 2e4
_MIN_MARKER_AREA = 2
_MAX_MARKER_AREA = 20
_LEGEND_MARKER_DIAMETER = 6
# Matplotlib's default color cycle has 10 colors. More numeric labels get a color bar.
_MAX_LEGEND_CLASSES = 10

# The axis limits of `posterior` cover this many samples, and the kernels above this weight.
_NUM_POSTERIOR_SAMPLES = 500
_MIN_KERNEL_WEIGHT = 0.01
_AXIS_MARGIN_FRACTION = 0.15
_POSTERIOR_GRID_SIZE = 200
_ELLIPSE_RADIUS_IN_SCALES = 2
_MAX_KERNEL_TRANSPARENCY = 0.85

# `latent_density` smooths a histogram of samples, whose range excludes the extreme tails.
_NUM_DENSITY_SAMPLES = 200_000
_NUM_BOOTSTRAP_VALUES = 100_000
_NUM_DENSITY_BINS = 200
_DENSITY_RANGE_QUANTILES = (0.0005, 0.9995)
_SMOOTHING_STD_IN_BINS = 1.5


def latent_manifold(
    model: PMDVAE | ALMOND | RefinedVAE,
    size: int = 15,
    image_shape: tuple[int, ...] | None = None,
    condition: Data = None,
    ax: Axes | None = None,
) -> Axes:
    """Plot the decoded images of a latent grid, at evenly spaced quantiles of the prior.

    Args:
        model: A fitted model with `latent_dim=2`.
        size: Number of images along each side.
        image_shape: `(height, width)` of a flattened image. Defaults to a square.
        condition: For a conditional model, the condition that all images share.
        ax: Axes to draw on. Defaults to those of a new figure.

    Returns:
        The axes.
    """
    _check_two_latent_dims(model)
    size = check_count("size", size, maximum=_MAX_MANIFOLD_SIZE)
    loc, scale = model.prior.get_moments()
    quantiles = loc + scale * ndtri((np.arange(size) + 0.5) / size)[:, None]
    x_values = quantiles[:, 0]
    y_values = quantiles[::-1, 1]  # Image rows run from top to bottom.
    z = np.stack(np.meshgrid(x_values, y_values), axis=-1).reshape(-1, 2)
    conditions = [] if condition is None else [condition]
    ax = image_grid(model.decode(z, *conditions), size, image_shape, ax)

    _, width = ax.get_xlim()
    height, _ = ax.get_ylim()
    tick_indices = np.unique([0, size // 2, size - 1])
    x_labels = [f"{value:.1f}" for value in x_values[tick_indices]]
    y_labels = [f"{value:.1f}" for value in y_values[tick_indices]]
    ax.set_xticks((tick_indices + 0.5) * width / size, x_labels)
    ax.set_yticks((tick_indices + 0.5) * height / size, y_labels)
    ax.set(xlabel="$z_1$", ylabel="$z_2$")
    return ax


def latent_scatter(
    model: PMDVAE | ALMOND | RefinedVAE, x: Data, labels: Data = None, ax: Axes | None = None
) -> Axes:
    """Plot `model.encode(x)` in the two latent dimensions with the largest variance.

    Args:
        model: A fitted model. With `latent_dim=1`, the vertical axis is the row index.
        x: n rows, in any form that the model accepts.
        labels: Classes or numbers, `(n,)`, which set the colors of the points.
        ax: Axes to draw on. Defaults to those of a new figure.

    Returns:
        The axes.
    """
    z = model.encode(x)
    if labels is not None:
        labels = np.ravel(labels)
        if len(labels) != len(z):
            raise ValueError(
                f"`labels` must have one value for each of the {len(z)} rows of `x`. Received: "
                f"{len(labels)} values."
            )
    dims = np.sort(np.argsort(z.var(axis=0))[-2:])
    if len(dims) == 2:
        points = z[:, dims]
        y_label = f"$z_{{{dims[1] + 1}}}$"
    else:
        points = np.column_stack([z, np.arange(len(z))])
        y_label = "row"
    ax = _get_or_create_axes(ax)
    _draw_labeled_points(ax, points, labels)
    ax.set(xlabel=f"$z_{{{dims[0] + 1}}}$", ylabel=y_label)
    return ax


def alpha_history(callback: PMDCallback, ax: Axes | None = None) -> Axes:
    """Plot each kernel's mixture weight α against the epoch.

    Args:
        callback: The `PMDCallback` that was passed to `fit`.
        ax: Axes to draw on. Defaults to those of a new figure.

    Returns:
        The axes.
    """
    history = np.array(getattr(callback, "history", []))
    if history.ndim != 2:
        raise ValueError(
            "`callback` must be a PMDCallback that has recorded at least one epoch. Received: "
            f"an object of type {type(callback).__name__} with no history of α. Pass a "
            "PMDCallback to `fit` first."
        )
    num_epochs, num_kernels = history.shape
    ax = _get_or_create_axes(ax)
    ax.plot(np.arange(1, num_epochs + 1), history, marker=".")
    ax.axhline(1 / num_kernels, color="grey", linestyle=":")
    ax.xaxis.set_major_locator(MaxNLocator(integer=True))
    ax.set(xlabel="epoch", ylabel="α", ylim=(0, 1.1 * history.max()))
    return ax


def reconstructions(
    model: PMDVAE,
    x: Data,
    count: int = 10,
    image_shape: tuple[int, ...] | None = None,
    ax: Axes | None = None,
) -> Axes:
    """Plot the first `count` images of `x` above their reconstructions.

    Args:
        model: A trained `PMDVAE`.
        x: Rows, in any form that the model accepts.
        count: Number of images to show.
        image_shape: `(height, width)` of a flattened image. Defaults to a square.
        ax: Axes to draw on. Defaults to those of a new figure.

    Returns:
        The axes.
    """
    rows = take_rows(model.read(x), slice(check_count("count", count)))
    originals = rows[0] if model.conditional else rows
    images = np.concatenate([originals, model.predict(rows, verbose=0)])
    return image_grid(images, count_rows(rows), image_shape, ax)


def posterior(model: PMDVAE, x: Data, index: int = 0, ax: Axes | None = None) -> Axes:
    """Plot the kernels of the encoder's mixture over the true posterior of one row.

    Each ellipse extends two kernel scales from the kernel's mean, and its opacity increases with
    the kernel's weight.

    Args:
        model: A trained `PMDVAE` with `latent_dim=2`.
        x: Rows, in any form that the model accepts.
        index: Index of the row to show.
        ax: Axes to draw on. Defaults to those of a new figure.

    Returns:
        The axes.
    """
    _check_two_latent_dims(model)
    row = take_rows(model.read(x), [index])
    mixture = model.posterior(row)[0]
    lower, upper = _compute_axis_limits(_sample_true_posterior(model, row), mixture)
    x_values, y_values = np.linspace(lower, upper, _POSTERIOR_GRID_SIZE).T
    grid = np.stack(np.meshgrid(x_values, y_values), axis=-1)
    log_joint = model.log_joint(row, grid.reshape(-1, 2))[0]
    density = numpy_ops.softmax(log_joint).reshape(grid.shape[:2])

    ax = _get_or_create_axes(ax)
    ax.contourf(x_values, y_values, density, levels=12, cmap="Blues")
    _draw_kernels(ax, mixture)
    ax.set(xlabel="$z_1$", ylabel="$z_2$", xlim=x_values[[0, -1]], ylim=y_values[[0, -1]])
    return ax


def latent_density(
    model: ALMOND,
    column: int = 0,
    ax: Axes | None = None,
    x: Data = None,
    level: float = 0.9,
    num_resamples: int = 200,
    seed: Seed = 0,
    **style: Data,
) -> Axes:
    """Plot ALMOND's estimated density of one coordinate of U, with an optional bootstrap band.

    Args:
        model: A fitted `ALMOND`.
        column: Index of the coordinate of U.
        ax: Axes to draw on. Defaults to those of a new figure.
        x: The data that the model was fitted to. If given, the band is drawn.
        level: Fraction of the bootstrap densities that the band contains at each value of U.
        num_resamples: Number of bootstrap resamples that the selected family is refitted to.
        seed: Random seed for sampling U and for resampling `x`.
        **style: Keyword arguments for `ax.plot`.

    Returns:
        The axes.
    """
    level = check_number("level", level, 0, 1, exclude_low=True)
    samples = model.sample_latent(_NUM_DENSITY_SAMPLES, seed)
    num_columns = samples.shape[1]
    if column not in range(-num_columns, num_columns):
        raise ValueError(
            f"`column` must be the zero-based index of one of the {num_columns} coordinates of U. "
            f"Received: column={column!r}."
        )
    samples = samples[:, column]
    lower, upper = np.quantile(samples, _DENSITY_RANGE_QUANTILES)
    ax = _get_or_create_axes(ax)
    ax.set(xlabel="u", ylabel="density")
    if lower == upper:  # With zero variance, the distribution is a point mass.
        ax.axvline(lower, **style)
        return ax

    edges = np.linspace(lower, upper, _NUM_DENSITY_BINS + 1)
    centers = (edges[1:] + edges[:-1]) / 2
    (line,) = ax.plot(centers, _estimate_density(samples, edges), **style)
    if x is not None:
        num_samples = _NUM_BOOTSTRAP_VALUES // num_columns
        bootstrap_samples = model.bootstrap_latent(x, num_resamples, num_samples, seed)
        densities = [_estimate_density(values, edges) for values in bootstrap_samples[..., column]]
        band_lower, band_upper = np.quantile(densities, [(1 - level) / 2, (1 + level) / 2], axis=0)
        color = line.get_color()
        ax.fill_between(centers, band_lower, band_upper, color=color, alpha=0.25, linewidth=0)
    return ax


def corner(
    result: Posterior, names: Sequence[str] | None = None, axes: np.ndarray | None = None
) -> np.ndarray:
    """Plot the marginals and the pairwise scatter plots of a posterior's first 8 parameters.

    Args:
        result: The result of `particle_mirror_descent`.
        names: Axis label of each parameter. Defaults to `result.names`.
        axes: A square array of axes to draw on. Defaults to those of a new figure.

    Returns:
        The array of axes, `(parameters, parameters)`.
    """
    points = result.flat_particles[:, :_MAX_CORNER_PARAMETERS]
    weights = result.weights
    dim = points.shape[1]
    names = list(result.names if names is None else names)
    if len(names) < dim:
        raise ValueError(f"`names` must name each of {dim} parameters. Received: names={names!r}.")
    if axes is None:
        inches = 1.5 + 1.8 * dim
        _, axes = plt.subplots(
            dim, dim, figsize=(inches, inches), sharex="col", squeeze=False, layout="constrained"
        )
    marker_areas = 4 * weights / weights.mean()
    for (row, column), ax in np.ndenumerate(axes):
        if column > row:
            ax.set_axis_off()
        elif column == row:
            ax.hist(points[:, row], bins=30, weights=weights, density=True)
            ax.set_yticks([])
        else:
            ax.scatter(points[:, column], points[:, row], s=marker_areas, linewidths=0, alpha=0.6)
            ax.set_ylabel(names[row] if column == 0 else "")
        ax.set_xlabel(names[column] if row == dim - 1 else "")
    return axes


def image_grid(
    images: Data,
    columns: int = 10,
    image_shape: tuple[int, ...] | None = None,
    ax: Axes | None = None,
) -> Axes:
    """Plot images in a grid, in row-major order.

    Args:
        images: `(n, pixels)`, `(n, height, width)` or `(n, height, width, channels)`.
        columns: Number of images in each row of the grid.
        image_shape: `(height, width)` of a flattened image. Defaults to a square.
        ax: Axes to draw on. Defaults to those of a new figure.

    Returns:
        The axes.
    """
    images = to_numpy(images)
    shape = image_shape or images.shape[1:]
    if len(shape) == 1:
        side = round(shape[0] ** 0.5)
        shape = (side, side)
    if np.prod(shape) != images[0].size:
        raise ValueError(
            f"`image_shape` must be a (height, width) that holds the {images[0].size} values of "
            f"each image. Received: image_shape={image_shape}."
        )
    height, width = shape[:2]
    images = images.reshape(len(images), height, width, -1)
    padding = np.full((-len(images) % columns, *images.shape[1:]), np.nan)
    tiles = np.concatenate([images, padding]).reshape(-1, columns, *images.shape[1:])
    mosaic = tiles.swapaxes(1, 2).reshape(-1, columns * width, images.shape[-1])

    ax = _get_or_create_axes(ax)
    ax.imshow(mosaic, cmap=plt.get_cmap("gray").with_extremes(bad="lightsteelblue"))
    ax.set(xticks=[], yticks=[])
    return ax


def _get_or_create_axes(ax: Axes | None) -> Axes:
    if ax is None:
        _, ax = plt.subplots(layout="constrained")
    return ax


def _check_two_latent_dims(model: PMDVAE | ALMOND | RefinedVAE) -> None:
    if model.latent_dim != 2:
        raise ValueError(
            "`model` must have latent_dim=2 for this plot. Received: latent_dim="
            f"{model.latent_dim}. Use `latent_scatter` or `reconstructions`, which accept any "
            "`latent_dim`."
        )


def _draw_labeled_points(ax: Axes, points: np.ndarray, labels: np.ndarray | None) -> None:
    """Scatter `points`, `(n, 2)`, with a legend or a color bar for `labels`, `(n,)`."""
    area = np.clip(_TOTAL_MARKER_AREA / len(points), _MIN_MARKER_AREA, _MAX_MARKER_AREA)
    style: Config = {"s": area, "linewidths": 0}
    if labels is None:
        ax.scatter(*points.T, **style)
        return
    classes = np.unique(labels)
    if len(classes) > _MAX_LEGEND_CLASSES and labels.dtype.kind in "iuf":
        markers = ax.scatter(points[:, 0], points[:, 1], c=labels, **style)
        ax.figure.colorbar(markers, ax=ax)
        return
    for label in classes:
        ax.scatter(*points[labels == label].T, label=str(label), **style)
    ax.legend(markerscale=_LEGEND_MARKER_DIAMETER / area**0.5, loc="upper right", fontsize="small")


def _sample_true_posterior(model: PMDVAE, row: Nest) -> np.ndarray:
    """Return samples of p(z | x), `(samples, 2)`, for a batch of one row."""
    rng = np.random.default_rng(0)

    def resample_posterior(_rows: Nest, weighted_samples: WeightedSamples) -> np.ndarray:
        return weighted_samples.resample_points(_NUM_POSTERIOR_SAMPLES, rng)

    blocks = make_single_block(row)
    return summarize_posteriors(model.joint, blocks, resample_posterior, rng, verbose=0)[0]


def _compute_axis_limits(samples: np.ndarray, mixture: Mixture) -> tuple[np.ndarray, np.ndarray]:
    """Return lower and upper limits, each `(2,)`, that cover `samples` and the main kernels."""
    is_significant = mixture.weights > _MIN_KERNEL_WEIGHT
    means = mixture.means[is_significant]
    radii = _ELLIPSE_RADIUS_IN_SCALES * mixture.scales[is_significant]
    points = np.concatenate([samples, means - radii, means + radii])
    margin = _AXIS_MARGIN_FRACTION * np.ptp(points, axis=0).max()
    return points.min(axis=0) - margin, points.max(axis=0) + margin


def _draw_kernels(ax: Axes, mixture: Mixture) -> None:
    relative_weights = mixture.weights / mixture.weights.max()
    for mean, scale, weight in zip(mixture.means, mixture.scales, relative_weights, strict=True):
        opacity = 1 - _MAX_KERNEL_TRANSPARENCY * float(1 - weight)
        width, height = 2 * _ELLIPSE_RADIUS_IN_SCALES * scale
        ax.add_patch(Ellipse(mean, width, height, fill=False, color="C3", alpha=opacity))
        ax.plot(*mean, "+", color="C3", alpha=opacity)


def _estimate_density(samples: np.ndarray, edges: np.ndarray) -> np.ndarray:
    """Return a smoothed histogram density, `(bins,)`, for evenly spaced `edges`, `(bins + 1,)`."""
    counts, _ = np.histogram(samples, len(edges) - 1, (edges[0], edges[-1]))
    return gaussian_filter1d(counts / len(samples) / np.diff(edges), _SMOOTHING_STD_IN_BINS)
