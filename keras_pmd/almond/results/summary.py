"""Formats the text of `ALMOND.summary`."""

import numpy as np
from scipy import special

from keras_pmd._text import align_columns
from keras_pmd.almond.data.labels import ResultNames
from keras_pmd.almond.estimate import Estimate, FitReport
from keras_pmd.almond.latent.families import ExactGaussian
from keras_pmd.almond.results.uncertainty import ReportedQuantities

MAX_LISTED_COLUMNS = 32  # coordinates of U, and learned scales
NORMAL_QUANTILE = float(special.ndtri(0.975))
ZERO_MEAN_TOLERANCE = 1e-9  # relative to the largest standard deviation of U


def format_summary(estimate: Estimate, names: ResultNames) -> str:
    values = estimate.quantities
    errors = _get_standard_errors(estimate)
    sections = [_format_header(estimate)]
    if estimate.layout.num_fixed:
        sections.append(_format_fixed_effects(names, values, errors))
    sections.append(_format_variance_components(estimate, names, errors))
    if (values.stds == 0).any():
        sections.append(["An sd of 0 is a maximum on the boundary, and a valid fit."])
    if len(estimate.report.scores) > 1:
        sections.append(_format_scores(estimate.report))
    return "\n\n".join("\n".join(lines) for lines in sections)


def _get_standard_errors(estimate: Estimate) -> ReportedQuantities:
    """Return the standard errors that apply to `estimate`, with NaN for the others."""
    values = estimate.quantities
    unknown = values.from_vector(np.full_like(values.to_vector(), np.nan))
    errors = estimate.report.standard_errors or unknown
    if estimate.networks.decoder is None:
        return errors
    # The errors are those of the best parametric fit, and only those of β remain valid.
    return unknown._replace(effects=errors.effects)


def _format_header(estimate: Estimate) -> list[str]:
    report = estimate.report
    unit = "groups" if estimate.layout.is_mixed else "rows"
    fields = {
        "likelihood": type(estimate.likelihood_template).__name__,
        "distribution": report.candidate_name,
    }
    if report.num_examples:
        fields["data"] = f"{report.num_values} values in {report.num_examples} {unit}"
    if report.num_scored:
        fields["log-likelihood"] = f"{report.log_likelihood:.2f}"
        if report.num_scored < report.num_examples:
            fields["log-likelihood"] += f", of {report.num_scored} held-out {unit}"
    fields["convergence"] = report.convergence
    return [f"{name + ':':<16}{value}" for name, value in fields.items()]


def _format_fixed_effects(
    names: ResultNames, values: ReportedQuantities, errors: ReportedQuantities
) -> list[str]:
    rows = [["fixed effects", "estimate", "std. error", "z", "P(>|z|)", "2.5%", "97.5%"]]
    for name, value, error in zip(names.effects, values.effects, errors.effects, strict=True):
        z_score = value / error
        row = [
            name,
            _format_number(value),
            _format_number(error),
            _format_number(z_score, ".2f"),
            _format_number(2 * special.ndtr(-abs(z_score)), ".4f"),
            _format_number(value - NORMAL_QUANTILE * error),
            _format_number(value + NORMAL_QUANTILE * error),
        ]
        rows.append(row)
    return align_columns(rows)


def _format_variance_components(
    estimate: Estimate, names: ResultNames, errors: ReportedQuantities
) -> list[str]:
    values = estimate.quantities
    latent_names = names.latent[:MAX_LISTED_COLUMNS]
    if estimate.link.name and not estimate.layout.is_mixed:
        latent_names = [f"{estimate.link.name}({name})" for name in latent_names]
    mean_labels = [f"mean of {name}" for name in latent_names]
    std_labels = [f"sd of {name}" for name in latent_names]
    correlation_labels = [
        f"correlation of {first} and {second}"
        for index, second in enumerate(latent_names)
        for first in latent_names[:index]
    ]
    noise_name = "noise sd" if isinstance(estimate.link, ExactGaussian) else "dispersion"
    noise_labels = [noise_name]
    if len(values.noise) > 1:
        noise_labels = [f"{noise_name} of {name}" for name in names.x[:MAX_LISTED_COLUMNS]]

    # Each `zip` stops at the shorter of the listed names and the available values.
    entries = list(zip(mean_labels, values.means, errors.means, strict=False))
    if estimate.layout.num_fixed:  # omit the means that β has absorbed
        threshold = ZERO_MEAN_TOLERANCE * values.stds.max()
        entries = [(label, mean, error) for label, mean, error in entries if abs(mean) > threshold]
    entries += zip(std_labels, values.stds, errors.stds, strict=False)
    entries += zip(correlation_labels, values.correlations, errors.correlations, strict=False)
    entries += zip(noise_labels, values.noise, errors.noise, strict=False)
    rows = [
        [label, _format_number(value), _format_number(error)] for label, value, error in entries
    ]
    return align_columns([["variance components", "estimate", "std. error"], *rows])


def _format_scores(report: FitReport) -> list[str]:
    best_score = max(report.scores.values())
    rows = [
        [name, f"{(score - best_score) * report.num_examples:.1f}"]
        for name, score in report.scores.items()
    ]
    return align_columns([["candidates", "score minus best"], *rows])


def _format_number(value: float, format_spec: str = ".5g") -> str:
    return format(value, format_spec) if np.isfinite(value) else "-"
