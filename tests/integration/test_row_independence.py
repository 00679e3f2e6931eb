"""The result of a query for one row does not depend on the other rows in the call."""

import numpy as np
import pytest
from helpers import make_patterns, make_small_vae
from keras import ops

from keras_pmd import likelihoods

pytestmark = [pytest.mark.core, pytest.mark.filterwarnings("error::keras_pmd.UnconvergedWarning")]


def make_mixed_likelihood_vae(dim):
    """Return a model with one likelihood family per column group, and valid data for it."""
    groups = [
        ("bernoulli_logits", [0, 1]),
        (likelihoods.Gaussian(0.2), [2, 3]),
        (likelihoods.Poisson(from_log=True), [4, 5]),
        (likelihoods.NegativeBinomial(3, True), [6]),
        (likelihoods.Binomial(4, True), [7]),
    ]
    if dim > 1:  # with these families, the pairwise log-likelihood is not a matrix product
        groups += [
            (likelihoods.Categorical(from_logits=True), [8, 9, 10]),
            (lambda x, output: -ops.abs(x - output), [11]),
        ]
    width = sum(len(columns) for _, columns in groups)
    vae = make_small_vae(
        dim, width=width, output=None, likelihood=likelihoods.Columns(groups), allow_missing=True
    )
    x = make_patterns(24)
    x[:, 8:11] = np.eye(3)[np.arange(24) % 3]
    return vae, x[:, :width]


@pytest.mark.parametrize("dim", [1, 2, 3])
def test_row_results_are_independent_of_batch_contents_order_and_size(dim, rng):
    vae, x = make_mixed_likelihood_vae(dim)
    x[rng.random(x.shape) < 0.2] = np.nan
    other_rows = np.repeat(x, 13, axis=0)
    other_rows[0, 2] = 999999
    other_rows[1, 4] = 5000
    order = rng.permutation(len(x) + len(other_rows))
    shuffled = np.vstack([x, other_rows])[order]
    for query in (vae.log_prob, vae.impute, vae.encode, vae.predict_on_batch):
        expected = query(x)
        unshuffled = query(shuffled)[np.argsort(order)]
        np.testing.assert_allclose(unshuffled[: len(x)], expected, atol=2e-3)
        np.testing.assert_allclose(query(x[5:6]), expected[5:6], atol=2e-3)
