"""Infer the bimodal posterior of x ~ ½ N(θ1, 2.5²) + ½ N(θ1 + θ2, 2.5²), and measure its error.

The error is the total variation distance from the exact posterior on a grid, for each number of
particles m.
"""

import numpy as np
import support
from keras import ops
from scipy.special import softmax

import keras_pmd as pmd

NOISE_SCALE = 2.5
TRUE_THETA = (1, -2)
ROW_COUNT = 1000
GRID_AXIS = np.linspace(-4, 4, 161)
GRID = np.stack(np.meshgrid(GRID_AXIS, GRID_AXIS), axis=-1).reshape(-1, 2)
GRID_CHUNK_COUNT = 200  # limits the size of the (grid points, rows) array
CONTOUR_FRACTIONS = np.array([0.05, 0.3, 0.7])  # of the maximum density


def simulate_data(seed):
    """Sample a data set of shape `(ROW_COUNT,)` from the model at `TRUE_THETA`."""
    rng = np.random.default_rng(seed)
    is_second_component = rng.random(ROW_COUNT) < 0.5
    return rng.normal(TRUE_THETA[0] + TRUE_THETA[1] * is_second_component, NOISE_SCALE)


def log_likelihood(theta, x, xp=ops):
    """Return `(m, rows)` terms for `(m, 2)` parameters. `xp` is `keras.ops` or NumPy."""
    first_mean = theta[:, :1]
    second_mean = first_mean + theta[:, 1:]
    first_exponent = -0.5 * ((x - first_mean) / NOISE_SCALE) ** 2
    second_exponent = -0.5 * ((x - second_mean) / NOISE_SCALE) ** 2
    log_normalizer = float(np.log(2 * NOISE_SCALE * np.sqrt(2 * np.pi)))
    return xp.logaddexp(first_exponent, second_exponent) - log_normalizer


def compute_exact_posterior(x):
    """Return the posterior probability of each point of `GRID`, under a standard normal prior."""
    chunks = np.array_split(GRID, GRID_CHUNK_COUNT)
    log_likelihoods = np.concatenate([log_likelihood(chunk, x, np).sum(axis=1) for chunk in chunks])
    return softmax(log_likelihoods - 0.5 * (GRID**2).sum(axis=1))


def compute_total_variation(posterior, exact):
    """Return the total variation distance on `GRID` from the probabilities `exact`."""
    return 0.5 * np.abs(softmax(posterior.log_prob(GRID)) - exact).sum()


def compute_mode_mass_error(posterior, exact):
    """Return the absolute error in the probability of the mode with θ2 > 0."""
    estimated_mass = posterior.weights[posterior.particles[:, 1] > 0].sum()
    return abs(estimated_mass - exact[GRID[:, 1] > 0].sum())


def plot_results(posterior, exact, particle_counts, mean_distances):
    """Plot samples over the exact contours, and the distance for each number of particles."""
    axes = support.create_axes(1, 2, width=5, height=4)
    axes[0].scatter(*posterior.sample(1500, seed=0).T, s=3, linewidths=0)
    density = exact.reshape(len(GRID_AXIS), -1)
    levels = exact.max() * CONTOUR_FRACTIONS
    axes[0].contour(GRID_AXIS, GRID_AXIS, density, levels, colors="k", linewidths=0.7)
    axes[0].set(xlabel="$θ_1$", ylabel="$θ_2$", xlim=(-2, 2), title="Samples and exact contours")
    axes[1].loglog(particle_counts, mean_distances, "o-")
    axes[1].set(xlabel="particles, m", ylabel="total variation")
    return axes


def main():
    args = support.parse_arguments(__doc__, datasets=10)
    particle_counts = [300, 1000] if args.quick else [100, 300, 1000, 3000]
    dataset_count = 1 if args.quick else args.datasets
    prior = pmd.priors.Normal(2)

    distances = np.empty((dataset_count, len(particle_counts)))
    mode_mass_errors = []
    for seed in range(dataset_count):
        x = simulate_data(seed)
        exact = compute_exact_posterior(x)
        for index, num_particles in enumerate(particle_counts):
            posterior = pmd.particle_mirror_descent(
                log_likelihood, prior, x, num_particles=num_particles, seed=seed, verbose=0
            )
            distances[seed, index] = compute_total_variation(posterior, exact)
        mode_mass_errors.append(compute_mode_mass_error(posterior, exact))

    mean_distances = distances.mean(axis=0)
    title = f"Total variation from the exact posterior, mean of {dataset_count} data sets"
    support.print_table(title, ["m", *particle_counts], [["", *mean_distances]])
    largest_error = max(mode_mass_errors)
    print(f"\nLargest error in a mode's mass at m = {particle_counts[-1]}: {largest_error:.3f}")

    axes = plot_results(posterior, exact, particle_counts, mean_distances)
    support.save_figure(axes, args, "tied_mixture.png")
    support.save_figure(pmd.plots.corner(posterior), args, "tied_mixture_corner.png")


if __name__ == "__main__":
    support.run_main(main)
