"""A fit as readable text, and as HTML for notebooks."""

import html
import math
from collections.abc import Iterator

import numpy as np

from jaxgp.fitting import layout
from jaxgp.fitting.convergence import Status
from jaxgp.fitting.record import Record
from jaxgp.kernels.columns import with_durations_blank
from jaxgp.linalg.dispatch import cuda_kernels_in
from jaxgp.parameters import Role, cast, leaves, settings
from jaxgp.parameters.durations import unit_for
from jaxgp.runtime.buckets import by_rows
from jaxgp.runtime.host import host_float64
from jaxgp.runtime.platforms import default_device, for_cpu
from jaxgp.solvers.contract import noise_floor

Table = list[tuple[str, ...]]

_LONGEST_LISTED = 32  # numbers in one parameter; more are only counted
_KERNELS = {"passes": "the conditioning sets", "dataflow": "the sparse solves"}


def as_text(fit: Record) -> str:
    """A header, the tables, and any notes."""
    lines = [f"{name:<16}{text}" for name, text in _header(fit)]
    tables = _tables(fit)
    width = max(len(row[0]) for table in tables for row in table)
    for table in tables:
        lines += ["", *layout.as_text(table, width)]
    return "\n".join([*lines, *(f"\n{note}" for note in _notes(fit))])


def as_html(fit: Record) -> str:
    """The same, in which every name stays text."""
    tables = layout.as_html(_header(fit), titled=False), *map(layout.as_html, _tables(fit))
    return "".join([*tables, *(f"<p>{html.escape(note)}</p>" for note in _notes(fit))])


def _header(fit: Record) -> list[tuple[str, str]]:
    (rows, inputs), likelihood = fit.data.X.shape, fit.model.likelihood
    missing, inference = len(fit.data.kept) - rows, fit.inference_method
    lacking = "missing y" if likelihood.row_weights is None else "missing y or no weight"
    added = fit.added_rows
    header = {
        "Data": f"{_count(rows, 'row')}, {_count(inputs, 'input')}"
        + (f" ({_count(missing, 'row')} with {lacking} left out)" if missing else ""),
        "Kernel": str(fit.model.kernel),
        "Likelihood": str(likelihood) if inference.closed_form else f"{likelihood}, by {inference}",
        "Solver": str(fit.solver),
        "Device": _device(fit),
        "Predictions": _predictions(fit),
        "Status": f"{fit.status.value} ({_count(len(fit.trace) - 1, 'step')})",
        "Estimates": f"held from before the last {_count(added, 'row')}" if added else "",
        "Log-likelihood": f"{fit.log_likelihood:.3f}" + (" (restricted)" if fit.reml else ""),
        "Leave-one-out": "" if fit.goal.objective == "likelihood" else f"{fit.trace[-1]:.3f}",
        "Log prior": f"{fit.log_prior:.3f}" if fit.goal.priors else "",
        "AIC, BIC": f"{fit.aic:.1f}, {fit.bic:.1f}",
    }
    return [(name, text) for name, text in header.items() if text]


def _device(fit: Record) -> str:
    """On an accelerator, what computes the likelihood. A loaded fit has computed nothing here."""
    if for_cpu() or "plan" not in vars(fit):
        return ""
    with host_float64():
        arguments = cast(fit.model, float), fit.plan, fit.observations()
        used = cuda_kernels_in(fit.inference_method.evidence, *arguments)
    parts = [text for module, text in _KERNELS.items() if module in used]
    by = f"CUDA kernels for {' and '.join(parts)}" if parts else "plain JAX"
    return f"{default_device().device_kind}, with {by}"


def _predictions(fit: Record) -> str:
    if fit.excess_error is None:
        return ""
    by = "by the same solver" if fit.predictor is None else f"by {fit.predictor}"
    return f"{by}; their error is estimated at {fit.excess_error:.1%} above the exact GP's"


def _tables(fit: Record) -> list[Table]:
    parameters: Table = [("Parameter", "Estimate", "Std. error"), *_parameter_rows(fit)]
    coefficients: Table = [("Coefficient", "Estimate", "Std. error", "z", "p-value")]
    errors = np.sqrt(np.diag(fit.coefficient_covariance))
    for label, value, error in zip(
        fit.data.covariate_labels, fit.coefficients, errors, strict=True
    ):
        if label in fit.at_limit:
            coefficients.append((label, f"{value:.6g}", "at limit", "", ""))
            continue
        z = value / error if error else math.nan
        p = math.erfc(abs(z) / math.sqrt(2))
        coefficients.append((label, f"{value:.6g}", f"{error:.3g}", f"{z:.2f}", f"{p:.2g}"))
    return [parameters, coefficients] if len(errors) else [parameters]


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def _parameter_rows(fit: Record) -> Iterator[tuple[str, str, str]]:
    schema, by_likelihood = fit.data.input_schema, fit.goal.objective == "likelihood"
    lacking = "undetermined" if by_likelihood and fit.status is not Status.TRAINED else ""
    blanks = leaves(with_durations_blank(fit.model, schema.timed if schema else ()))
    for leaf, blank in zip(leaves(fit.model), blanks, strict=True):
        errors = fit.standard_errors.get(leaf.path)
        if np.size(leaf.value) > _LONGEST_LISTED:
            yield leaf.path, f"{np.size(leaf.value):,} values", "known" if errors is None else ""
            continue
        per_input = leaf.role in (Role.LENGTH, Role.SLOPE)
        names = leaf.labels(fit.data.input_names if per_input else None)
        for k, (label, value) in enumerate(zip(leaf.labels(), np.ravel(leaf.value), strict=True)):
            unit, size = unit_for(value) if np.isnan(np.ravel(blank.value)[k]) else ("", 1)
            if errors is None:
                error = "fixed"
            elif label in fit.irrelevant:
                error = "irrelevant"
            elif label in fit.at_limit:
                error = "at limit"
            else:
                spread = errors.flat[k] / size
                error = lacking if np.isnan(spread) else f"{spread:.3g}"
            yield names[k], f"{value / size:.4g} {unit}" if unit else f"{value:.6g}", error
    for path, value in settings(fit.model):
        if isinstance(value, int | float):
            yield path, f"{value:g}", "fixed"


def _notes(fit: Record) -> list[str]:
    if (likelihood := fit.model.likelihood.as_gaussian()) is None:
        return []
    with host_float64():
        variances = by_rows(fit.model.kernel.diagonal, fit.data.X)
    floor = noise_floor(variances, fit.plan.factor_size)
    if np.all(likelihood.noise(fit.data.X) >= floor):
        return []
    return [f"Noise variances below {floor.max():.2g} were raised to it, for numerical stability."]
