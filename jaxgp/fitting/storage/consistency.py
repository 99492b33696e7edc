"""Whether the parts of a loaded fit belong together."""

import jax
import numpy as np

from jaxgp.fitting.data import Data
from jaxgp.fitting.record import Record
from jaxgp.inference.choice import method_name
from jaxgp.parameters import leaves
from jaxgp.runtime.host import host_float64


def check_consistent(fit: Record) -> None:
    """Raise `ValueError` at the first part that does not suit the others."""
    _check_data(fit.data)
    fit.model.likelihood.check_rows(rows := len(fit.data.y))
    fit.model.likelihood.check_response(fit.data.y)
    with host_float64():  # tracing finds a kernel for other inputs, and computes nothing
        for kernel in (fit.model.kernel, fit.planned):
            jax.eval_shape(lambda X, kernel=kernel: kernel.diagonal(X), fit.data.X[:1])
    _check_estimates(fit)
    for name in ("ordering", "neighbors"):
        listed = getattr(fit.solver, name, 0)
        _require(np.shape(listed)[:1] in ((), (rows,)), f"the solver's {name} is for other rows")


def _check_data(data: Data) -> None:
    _require(data.y.ndim == 1 and data.y.size > 0, "y is not a vector")
    for name, table, names in (
        ("X", data.X, data.input_names),
        ("covariates", data.covariates, data.covariate_names),
    ):
        _require(table.ndim == 2 and len(table) == len(data.y), f"{name} and y differ in rows")
        _require(names is None or len(names) == table.shape[1], f"{name} has the wrong names")
    for schema in filter(None, (data.input_schema, data.covariate_schema)):
        sizes = {len(field) for field in schema if field is not None}
        _require(len(sizes) == 1, "a table's description is ragged")
    if inputs := data.input_schema:
        _require(len(inputs.kinds) == data.X.shape[1], "X is not as described")
    if extra := data.covariate_schema:
        _require(len(extra.contrast_names) == data.covariates.shape[1], "the contrasts are others")
    _require(data.X.size > 0, "X has no columns")
    _require(all(map(_is_finite, (data.X, data.y, data.covariates))), "the data are not finite")
    if data.offset is not None:
        _require(data.offset.shape == data.y.shape and _is_finite(data.offset), "a bad offset")
    is_mask = data.kept.dtype == bool and data.kept.ndim == 1
    _require(is_mask and data.kept.sum() == len(data.y), "the rows kept are not those of y")


def _check_estimates(fit: Record) -> None:
    shapes = {leaf.path: np.shape(leaf.value) for leaf in leaves(fit.model)}
    for path, errors in fit.standard_errors.items():
        suits = np.shape(errors) == shapes.get(path) and np.asarray(errors).dtype.kind == "f"
        _require(suits, f"the standard errors of {path} do not suit the model")
    _require(set(fit.trend_paths) <= shapes.keys(), "the trend's paths are not the model's")
    width = fit.data.covariates.shape[1]
    suits = fit.coefficients.shape == (width,) and fit.coefficients.dtype.kind == "f"
    _require(suits, "the coefficients do not suit the covariates")
    solved = width + sum(int(np.prod(shapes[path])) for path in fit.trend_paths)
    for root in (fit.trend_root, fit.trend_root if fit.held_root is None else fit.held_root):
        suits = root.ndim == 2 and len(root) == solved and root.dtype.kind == "f"
        _require(suits, "the coefficients' covariance does not suit them")
    method_name(fit.model, fit.goal.inference)
    _require(fit.trace.ndim == 1, "the trace is not a vector")


def _is_finite(values: np.ndarray) -> bool:
    return values.dtype.kind == "f" and bool(np.isfinite(values).all())


def _require(holds: object, problem: str) -> None:
    if not holds:
        raise ValueError(problem)
