"""A fit as readable text."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

import numpy as np

from jaxgp.parameters import host_float64, leaves, settings
from jaxgp.solvers.base import noise_floor

if TYPE_CHECKING:
    from jaxgp.fitting.result import Fit

_LONGEST_LISTED = 32


def summarize(fit: "Fit") -> str:
    """A header, a table of parameters, and any notes."""
    rows, inputs = fit.data.X.shape
    missing = len(fit.data.kept) - rows
    header = {
        "Data": f"{_count(rows, 'row')}, {_count(inputs, 'input')}"
        + (f" ({_count(missing, 'row')} with missing y left out)" if missing else ""),
        "Kernel": str(fit.model.kernel),
        "Solver": str(fit.solver),
        "Status": f"{fit.status.value} ({_count(len(fit.trace) - 1, 'step')})",
        "Log-likelihood": f"{fit.log_likelihood:.3f}" + (" (restricted)" if fit.reml else ""),
    }
    table = [("Parameter", "Estimate", "Std. error"), *_parameter_rows(fit)]
    width = max(len(label) for label, _, _ in table)
    lines = [f"{name:<16}{text}" for name, text in header.items()]
    lines += ["", *(f"{label:<{width}}  {value:>12}  {error:>12}" for label, value, error in table)]
    return "\n".join([*lines, *_notes(fit)])


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def _parameter_rows(fit: "Fit") -> Iterator[tuple[str, str, str]]:
    for leaf in leaves(fit.model):
        errors = fit.standard_errors.get(leaf.path)
        if np.size(leaf.value) > _LONGEST_LISTED:
            yield leaf.path, f"{np.size(leaf.value):,} values", "known" if errors is None else ""
            continue
        per_input = leaf.path.endswith(("lengthscale", "weights"))
        names = leaf.labels(fit.data.input_names if per_input else None)
        for k, (label, value) in enumerate(zip(leaf.labels(), np.ravel(leaf.value), strict=True)):
            if errors is None:
                error = "fixed"
            elif label in fit.at_limit:
                error = "at limit"
            else:
                error = "undetermined" if np.isnan(errors.flat[k]) else f"{errors.flat[k]:.3g}"
            yield names[k], f"{value:.6g}", error
    for path, value in settings(fit.model):
        if isinstance(value, int | float):
            yield path, f"{value:g}", "fixed"
    errors = np.sqrt(np.diag(fit.coefficient_covariance))
    for label, value, spread in zip(
        fit.data.covariate_labels, fit.coefficients, errors, strict=True
    ):
        yield label, f"{value:.6g}", f"{spread:.3g}"


def _notes(fit: "Fit") -> list[str]:
    with host_float64():
        variances = np.asarray(fit.model.kernel.diagonal(fit.data.X))
    floor = noise_floor(variances, fit.plan.factor_size)
    if np.all(np.ravel(fit.model.likelihood.variance) >= floor):
        return []
    return [
        "",
        f"Noise variances below {floor.max():.2g} were raised to it, for numerical stability.",
    ]
