"""A fit's data and likelihood, with new rows after their own."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from jaxgp.data.arrays import as_known, check_repeats
from jaxgp.data.columns import CATEGORIES
from jaxgp.data.schema import Coded
from jaxgp.fitting.data import Data, observed_rows
from jaxgp.fitting.new_rows import NewRows
from jaxgp.fitting.options import Effort
from jaxgp.fitting.problem import Problem
from jaxgp.fitting.record import Record
from jaxgp.inference import functions
from jaxgp.inference.prediction import FIELD_NAMES
from jaxgp.likelihoods import Likelihood
from jaxgp.model import GP
from jaxgp.parameters import is_traced, run_checks

_KEYWORDS = {field: keyword for keyword, field in FIELD_NAMES.items()}


def with_rows(data: Data, model: GP, X_new: Any, y_new: Any, **given: Any) -> tuple[Data, GP]:
    """`given` is whatever else `Fit.update` takes by row."""
    if is_traced((X_new, y_new, given)):
        raise TypeError("A fit is updated on the host. Under jit or grad, use jg.condition.")
    rows = NewRows.read(data, X_new, y_new=y_new, **given)
    known, X = dict(rows.known), np.asarray(rows.points, np.float64)
    y: Any = model.likelihood.read(known.pop("y_new", None))[1]
    y, kept = observed_rows(y if np.ndim(y) else [y], known.get("weights"), len(X))
    model.check_sites(X, "X_new")
    old, new = _fields_by_row(model.likelihood, known, kept)
    fresh = model.likelihood.replace(**new).at_sites(X)
    fresh.check_response(np.where(kept, y, np.nan))

    schema, offset = data.input_schema, None
    if schema and CATEGORIES in schema.kinds and not isinstance(rows.table, Coded):
        schema = schema.with_levels_of(rows.table, "X_new")
    if data.offset is not None or np.any(rows.offset):
        offset = _joined(data.known_term, len(data.y), np.broadcast_to(rows.offset, y.shape)[kept])
    whole = data._replace(
        X=np.concatenate([data.X, X[kept]]),
        y=np.append(data.y, y[kept]),
        covariates=np.concatenate([data.covariates, rows.covariates[kept]]),
        kept=np.append(data.kept, kept),
        input_schema=schema,
        offset=offset,
    )
    joined = {name: _joined(old[name], len(data.y), new[name][kept]) for name in new}
    likelihood = model.likelihood.replace(**joined).at_sites(whole.X)
    if joined:
        run_checks(likelihood)
    if gaussian := likelihood.as_gaussian():
        check_repeats(whole.X, whole.y, gaussian.noise(whole.X), np.flatnonzero(whole.kept))
    return whole, model.replace(likelihood=likelihood)


def log_likelihood(fit: Record) -> float:
    """That of all a record's rows, at its estimates."""
    if fit.reml:  # which integrates the coefficients out
        problem = Problem.of(
            fit.data, fit.model, fit.solver, fit.goal._replace(priors={}), Effort()
        )
        return -problem.objective(fit.plan).evaluate(problem.theta(fit.model)).loss
    data, model = fit.data, fit.model
    offset = data.whole_offset(fit.coefficients)
    options: dict[str, Any] = {"offset": offset, "inference": fit.inference}
    return float(functions.log_likelihood(model, fit.plan, data.X, data.y, **options))


def _fields_by_row(
    likelihood: Likelihood, known: dict[str, Any], kept: NDArray
) -> tuple[dict[str, Any], dict[str, NDArray]]:
    """The old and the new values of each field that is to have one for every row."""
    by_row, new = likelihood.by_row(), {}
    old: dict[str, Any] = {"row_weights": 1.0}
    for part in likelihood.components():  # a field that is data may so far have been one number
        if isinstance(part, Likelihood):
            old |= {k: getattr(part, k) for k in part.known_fields() if k in part.row_fields()}
    old |= by_row
    for keyword, values in known.items():
        if (name := FIELD_NAMES.get(keyword, keyword)) not in old:
            accepted = ", ".join(_KEYWORDS.get(own, own) for own in old)
            raise TypeError(f"update got {keyword}, but by row this fit takes only {accepted}.")
        new[name] = as_known(values, kept, keyword)
    if "row_weights" in by_row:
        new.setdefault("row_weights", np.ones(len(kept)))
    from_sites = likelihood.map_rows(np.mean).at_sites(np.zeros((1, 1))).by_row()
    if lacking := [_KEYWORDS.get(k, k) for k in by_row.keys() - new.keys() - from_sites.keys()]:
        raise ValueError(
            f"The fit has a value of {lacking[0]} for each row, so give {lacking[0]}=."
        )
    return old, new


def _joined(old: Any, rows: int, new: NDArray) -> NDArray:
    return np.append(np.broadcast_to(old, rows), new)
