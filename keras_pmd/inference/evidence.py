"""Posteriors and the evidence p(x) = ∫ p(x|z) p(z) dz, for each example of any `Joint`."""

import warnings
from collections.abc import Callable, Iterator

import numpy as np

from keras_pmd._arrays import Data, Nest, Verbose, take_rows, to_dense
from keras_pmd._checks import check_choice, check_count
from keras_pmd._data.conversion import as_arrays
from keras_pmd._interrupts import defer_interrupts
from keras_pmd._progress import ProgressReporter
from keras_pmd.inference import importance, quadrature
from keras_pmd.inference.evaluator import JointEvaluator
from keras_pmd.inference.joint import ExampleBlock, Joint, count_examples
from keras_pmd.inference.mirror import compute_ess
from keras_pmd.inference.weighted_samples import WeightedSamples, collect_summaries

DEFAULT_SAMPLES = 256
# Frames up to the caller of `log_prob`: `summarize_posteriors`, its decorator,
# `estimate_log_evidence` and the model's method.
_WARNING_STACK_LEVEL = 5


class UnconvergedWarning(RuntimeWarning):
    """The estimates for some rows reached the iteration or sample limit before converging.

    Args:
        rows: Indices of those rows, `(k,)`, available as the attribute `rows`.

    Example:
        >>> import warnings
        >>> with warnings.catch_warnings(action="error", category=pmd.UnconvergedWarning):
        ...     scores = vae.log_prob(x, verbose=0)  # raises unless every row has converged
    """

    def __init__(self, rows: np.ndarray) -> None:
        super().__init__(rows)
        self.rows = rows

    def __str__(self) -> str:
        indices = np.array2string(self.rows, threshold=50)
        return (
            f"The estimates for {len(self.rows)} rows did not converge, because their posteriors "
            f"have too many modes or are too narrow: rows {indices}. Their log p(x) is probably "
            "underestimated. With importance sampling, increase `num_samples`."
        )


@defer_interrupts()
def summarize_posteriors(
    joint: Joint,
    blocks: list[ExampleBlock],
    summarize: Callable[[Nest, WeightedSamples], Nest],
    rng: np.random.Generator,
    verbose: Verbose = "auto",
    method: str = "auto",
    num_samples: int = DEFAULT_SAMPLES,
) -> Nest:
    """Compute each example's posterior and reduce it to a summary, one batch at a time.

    Args:
        joint: The model's density p(x, z).
        blocks: The n examples.
        summarize: Maps the data rows of b examples and their posteriors to a nest of `(b, ...)`
            arrays.
        rng: Random generator for the seed of the importance sampler.
        verbose: 0, 1 or `"auto"`, as in `ProgressReporter`.
        method: `"grid"` for quadrature, `"sampling"` for importance sampling, or `"auto"`, which
            uses quadrature up to `quadrature.MAX_DIM` latent dimensions.
        num_samples: Initial number of importance samples per example.

    Returns:
        A nest of `(n, ...)` arrays, in the order of the examples.

    Warns:
        UnconvergedWarning: If the estimate for any example did not converge.
    """
    use_grid = _resolve_method(method, joint.latent_dim) == "grid"
    max_samples = importance.MAX_VALUES_PER_ROW // joint.latent_dim
    check_count("num_samples", num_samples, maximum=max_samples)
    progress = ProgressReporter(verbose, total=count_examples(blocks), unit_name="row")
    seed = int(rng.integers(2**63))

    summaries: list[tuple[np.ndarray, Nest]] = []
    unconverged_examples: list[int] = []
    for block in blocks:
        evaluator = JointEvaluator(joint, block.rows, block.examples)
        if use_grid:
            posteriors = _integrate_all_rows(evaluator)
        else:
            posteriors = importance.sample_posteriors(evaluator, num_samples, seed)
        for samples in posteriors:
            examples = block.examples[samples.rows]
            data = to_dense(take_rows(block.rows, samples.rows))
            summaries.append((examples, summarize(data, samples)))
            unconverged_examples.extend(examples[~np.asarray(samples.converged)])
            progress.advance_bar(len(examples))
    if unconverged_examples:
        warning = UnconvergedWarning(np.sort(unconverged_examples))
        warnings.warn(warning, stacklevel=_WARNING_STACK_LEVEL)
    return collect_summaries(summaries)


def estimate_log_evidence(
    joint: Joint,
    blocks: list[ExampleBlock],
    rng: np.random.Generator,
    verbose: Verbose = "auto",
    method: str = "auto",
    num_samples: int = DEFAULT_SAMPLES,
    return_ess: bool = False,
) -> np.ndarray | tuple[np.ndarray, np.ndarray]:
    """Estimate log p(x) for each example. The arguments are those of `summarize_posteriors`.

    Returns:
        log p(x), `(n,)`. With `return_ess`, a tuple of that and the effective sample sizes, `(n,)`.
    """

    def summarize_evidence(_: Nest, samples: WeightedSamples) -> Nest:
        log_evidence = samples.compute_log_evidence().astype(float)
        if return_ess:
            return log_evidence, compute_ess(samples.log_weights)
        return log_evidence

    return summarize_posteriors(
        joint, blocks, summarize_evidence, rng, verbose, method, num_samples
    )


def compute_log_joint(joint: Joint, blocks: list[ExampleBlock], z: Data) -> np.ndarray:
    """Evaluate log p(x, z) for n examples at the shared points `z`: `(k, d)` to `(n, k)`."""
    z = as_arrays("z", z, np.zeros((1, joint.latent_dim)))
    log_joint = np.empty((count_examples(blocks), len(z)))
    for block in blocks:
        evaluator = JointEvaluator(joint, block.rows, block.examples)
        for rows, log_joint_fn in evaluator.iterate_sharing_groups():
            log_joint[block.examples[rows]] = log_joint_fn(rows, z).T
    return log_joint


def _resolve_method(method: str, latent_dim: int) -> str:
    """Validate `method`, and replace `"auto"` with `"grid"` or `"sampling"`."""
    methods = ("grid", "sampling") if latent_dim <= quadrature.MAX_DIM else ("sampling",)
    check_choice("method", method, ("auto", *methods))
    return methods[0] if method == "auto" else method


def _integrate_all_rows(evaluator: JointEvaluator) -> Iterator[WeightedSamples]:
    """Yield the posteriors of all rows of `evaluator`, computed by adaptive quadrature."""
    loc, scale = evaluator.joint.prior.get_moments()
    for rows, log_joint_fn in evaluator.iterate_sharing_groups():
        yield from quadrature.integrate_posteriors(log_joint_fn, rows, loc, scale)
