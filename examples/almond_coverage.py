"""Measure the coverage of ALMOND's 90% intervals for the fixed effects β and random effects U."""

import numpy as np
import support
from scipy import special, stats

import keras_pmd as pmd

LEVEL = 0.9
# The effects of an intercept, a group-level treatment and a row-level covariate.
TRUE_FIXED_EFFECTS = np.array([0.5, 1, -0.5])
RESPONSE_SAMPLERS = {
    "gaussian": lambda rng, predictor: rng.normal(predictor),
    "poisson": lambda rng, predictor: rng.poisson(np.exp(predictor)),
    "bernoulli": lambda rng, predictor: rng.binomial(1, special.expit(predictor)),
}
# Each design has a likelihood, a number of groups, and a number of rows per group.
DESIGNS = [("gaussian", 60, 10), ("poisson", 60, 10), ("bernoulli", 60, 10), ("gaussian", 15, 10)]


def simulate_coverage(rng, likelihood, group_count, group_size):
    """Fit one simulated data set; return the fractions of β and of U inside their intervals."""
    groups = np.repeat(np.arange(group_count), group_size)
    u = rng.normal(size=(group_count, 1))
    fixed = np.column_stack([np.ones(len(groups)), groups % 2, rng.normal(size=len(groups))])
    y = RESPONSE_SAMPLERS[likelihood](rng, fixed @ TRUE_FIXED_EFFECTS + u[groups, 0])
    data = pmd.Observations(y, groups=groups, fixed=fixed)
    model = pmd.ALMOND(likelihood=likelihood, transform="linear")
    model.fit(data, verbose=0)

    half_widths = stats.norm.ppf((1 + LEVEL) / 2) * model.standard_errors
    is_beta_covered = np.abs(model.fixed_effects - TRUE_FIXED_EFFECTS) < half_widths
    lower, upper = model.predict_interval(data, level=LEVEL)
    is_u_covered = (lower <= u) & (u <= upper)
    return is_beta_covered.mean(), is_u_covered.mean()


def main():
    args = support.parse_arguments(__doc__, simulations=1000)
    simulation_count = 10 if args.quick else args.simulations
    rng = np.random.default_rng(1)
    rows = []
    for likelihood, group_count, group_size in DESIGNS:
        coverages = [
            simulate_coverage(rng, likelihood, group_count, group_size)
            for _ in range(simulation_count)
        ]
        rows.append([likelihood, group_count, group_size, *np.mean(coverages, axis=0)])
    title = f"Coverage of {LEVEL:.0%} intervals in {simulation_count} simulations"
    support.print_table(title, ["likelihood", "groups", "rows per group", "β", "U"], rows)


if __name__ == "__main__":
    support.run_main(main)
