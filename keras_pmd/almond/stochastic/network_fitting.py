"""Fits a model with networks: a custom transform, a model for wide data, or a residual network."""

from dataclasses import replace

import keras
import numpy as np

from keras_pmd._networks.flat_weights import FlatWeights
from keras_pmd.almond.arrays import IndexArray
from keras_pmd.almond.estimate import Estimate
from keras_pmd.almond.exact.marginal import MarginalLikelihood
from keras_pmd.almond.latent import networks
from keras_pmd.almond.latent.candidates import build_index_map, label_entries
from keras_pmd.almond.problem import STOPPED_BY_CALLBACK, VAE_STAGE_ONLY, FitProblem, FitResult
from keras_pmd.almond.stochastic.candidate_fitting import initialize_chains
from keras_pmd.almond.stochastic.rows import QUERY_SMOOTHING_WIDTH, TRAINING_SMOOTHING_WIDTH
from keras_pmd.almond.stochastic.trainer import (
    MAX_HELD_OUT_EXAMPLES,
    RoundCallback,
    TwoStageTrainer,
)

CONVERGED = "converged: the held-out likelihood has stopped rising"
LEARNING_RATE = 1e-2
WIDE_LEARNING_RATE = 2e-3  # for more than `MAX_EXACT_DIM` columns
LANGEVIN_RATE_FACTOR = 0.25  # after a VAE stage

MIN_RESIDUAL_EXAMPLES = 200  # with fewer, the held-out set cannot show a significant gain
MIN_RESIDUAL_GAIN = 8.0  # held-out nats; the best of several noisy rounds gains a few by chance
RESIDUAL_STEPS_PER_ROUND = 300  # a residual that starts at zero improves slowly at first


def fit_network(problem: FitProblem, initial: Estimate) -> FitResult:
    """Run the VAE stage from `initial`, and then the Langevin stage unless `langevin` is `None`."""
    options = problem.options
    initial, index_map = _add_networks(problem, initial)
    trainer = _make_trainer(problem, initial, index_map)
    is_wide = initial.layout.output_dim > networks.MAX_EXACT_DIM
    learning_rate = WIDE_LEARNING_RATE if is_wide else LEARNING_RATE
    trainer.run_vae_stage(learning_rate, _make_callback(problem, initial, trainer, "VAE"))
    if options.langevin is None or problem.monitor.is_stopped:
        return FitResult(_finalize_estimate(problem, initial, trainer, VAE_STAGE_ONLY))
    acceptance_rates = trainer.run_langevin_stage(
        learning_rate * LANGEVIN_RATE_FACTOR,
        _make_callback(problem, initial, trainer, "Langevin, network"),
        is_adjusted=options.is_metropolis_adjusted,
        frozen_layer=initial.networks.encoder,
    )
    return FitResult(_finalize_estimate(problem, initial, trainer, CONVERGED), acceptance_rates)


def fit_residual_network(
    problem: FitProblem, marginal: MarginalLikelihood, parametric: FitResult
) -> FitResult:
    """Add a residual network to a `parametric` fit, and keep it if the gain is significant."""
    parameters = parametric.estimate.parameters
    distribution = parameters.distribution
    if distribution.loading.size == 1 or problem.num_examples < MIN_RESIDUAL_EXAMPLES:
        return parametric
    model_networks = networks.ModelNetworks("residual", _build_seeded_residual(problem))
    initial = replace(parametric.estimate, networks=model_networks)
    index_map = build_index_map(
        parameters,
        means=label_entries(distribution.means) if distribution.num_components > 1 else 0,
        loading=label_entries(distribution.loading),
        loc=label_entries(distribution.loc),
        skew=label_entries(distribution.skew),
        tails=label_entries(distribution.tails),
    )
    trainer = _make_trainer(problem, initial, index_map)
    initial_vector = trainer.weights.read_vector()
    acceptance_rates = trainer.run_langevin_stage(
        LEARNING_RATE,
        _make_callback(problem, initial, trainer, "Langevin, network"),
        is_adjusted=problem.options.is_metropolis_adjusted,
        chains=initialize_chains(marginal, parameters, trainer.num_chains, problem.rng),
        steps_per_round=RESIDUAL_STEPS_PER_ROUND,
        min_improvement=MIN_RESIDUAL_GAIN / trainer.is_held_out.sum(),
    )
    if np.array_equal(trainer.weights.read_vector(), initial_vector):
        return parametric
    return FitResult(_finalize_estimate(problem, initial, trainer, CONVERGED), acceptance_rates)


def _add_networks(problem: FitProblem, initial: Estimate) -> tuple[Estimate, IndexArray]:
    """Return `initial` with an encoder and any decoder, and the index map of its parameters."""
    options = problem.options
    parameters = initial.parameters
    loading = parameters.distribution.loading
    labels = {"loc": label_entries(parameters.distribution.loc), "loading": label_entries(loading)}
    model_networks = networks.ModelNetworks()
    if isinstance(options.transform, keras.Layer):
        # A custom transform replaces the linear map, whose loading stays at zero.
        model_networks = networks.ModelNetworks("custom", options.transform)
        parameters = parameters.update_distribution(loading=np.zeros_like(loading))
        del labels["loading"]
    elif options.transform == "auto":
        model_networks = networks.ModelNetworks("residual", _build_seeded_residual(problem))
    model_networks = model_networks._replace(
        encoder=networks.reinitialize_weights(networks.build_encoder(*loading.shape), problem.rng),
        likelihood=networks.make_trainable_likelihood(
            options.likelihood, initial.layout.num_columns
        ),
    )
    estimate = replace(initial, parameters=parameters, networks=model_networks)
    return estimate, build_index_map(parameters, **labels)


def _build_seeded_residual(problem: FitProblem) -> keras.Model:
    residual = networks.build_residual_network(*problem.initial.distribution.loading.shape)
    return networks.reinitialize_weights(residual, problem.rng)


def _make_trainer(problem: FitProblem, initial: Estimate, index_map: IndexArray) -> TwoStageTrainer:
    return TwoStageTrainer(
        initial.joint,
        FlatWeights(*initial.joint.owners),
        initial.to_joint_blocks(problem.blocks, TRAINING_SMOOTHING_WIDTH),
        problem.rng,
        index_map,
        evaluation_blocks=initial.to_joint_blocks(problem.blocks, QUERY_SMOOTHING_WIDTH),
    )


def _read_trained_estimate(initial: Estimate) -> Estimate:
    """Return `initial` with the parameters that training has written to its joint."""
    return replace(initial, parameters=initial.joint.prior.get_arrays())


def _make_callback(
    problem: FitProblem, initial: Estimate, trainer: TwoStageTrainer, stage: str
) -> RoundCallback:
    def report_round(vector: np.ndarray, logs: dict[str, float]) -> bool:
        def update_model() -> None:
            trainer.weights.write_vector(vector)
            problem.set_estimate(_read_trained_estimate(initial))

        return problem.monitor.report_round(stage, logs, update_model)

    return report_round


def _finalize_estimate(
    problem: FitProblem, initial: Estimate, trainer: TwoStageTrainer, convergence: str
) -> Estimate:
    """Report the log-likelihood of all examples if they are few, and else of the held-out ones."""
    is_scored = trainer.is_held_out | (problem.num_examples <= MAX_HELD_OUT_EXAMPLES)
    log_probs = trainer.estimate_log_probs(is_scored)
    num_invalid = np.count_nonzero(~np.isfinite(log_probs))
    if num_invalid:
        raise RuntimeError(
            f"The fit has not converged: log p(x) is not finite for {num_invalid} examples. "
            "Check `x` for extreme values, and the networks' outputs for NaN."
        )
    report = initial.report._replace(
        candidate_name="linear" if initial.networks.decoder is None else "network",
        convergence=STOPPED_BY_CALLBACK if problem.monitor.is_stopped else convergence,
        log_likelihood=float(log_probs.sum()),
        num_scored=len(log_probs),
        index_map=None,
    )
    return replace(_read_trained_estimate(initial), report=report)
