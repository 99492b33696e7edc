"""`fit`: from data to a fitted model in one call."""

import os
from collections.abc import Mapping
from functools import partial
from typing import TYPE_CHECKING, Any

import jax
import numpy as np
from jax.sharding import Mesh
from numpy.typing import ArrayLike

from jaxgp.data.alignment import check_aligned
from jaxgp.data.arrays import as_known
from jaxgp.data.places.cells import places_of, table_of
from jaxgp.fitting import defaults, selection
from jaxgp.fitting.data import Data
from jaxgp.fitting.options import Effort, Goal
from jaxgp.fitting.problem import Problem
from jaxgp.fitting.result import Fit, run
from jaxgp.fitting.search import Found
from jaxgp.fitting.self_check import self_checked
from jaxgp.fitting.strategy import from_scratch
from jaxgp.fitting.tables import for_table
from jaxgp.inference.choice import method_name
from jaxgp.model import GP
from jaxgp.parameters import Bounds, Fixed, free_leaves, is_float, is_under, leaves
from jaxgp.runtime.host import host_float64
from jaxgp.solvers import Kalman, Solver

if TYPE_CHECKING:
    import optax


def fit(
    X: ArrayLike,
    y: ArrayLike | None = None,
    *,
    model: GP | None = None,
    solver: Solver | None = None,
    covariates: ArrayLike | None = None,
    offset: ArrayLike | None = None,
    weights: ArrayLike | None = None,
    inference: str | None = None,
    optimizer: "optax.GradientTransformation | None" = None,
    fixed: Fixed = (),
    bounds: Bounds | None = None,
    priors: Mapping[str, Any] | None = None,
    reml: bool = False,
    objective: str = "likelihood",
    batch_size: int | None = None,
    max_steps: int = 1000,
    progress: bool | None = None,
    checkpoint: str | os.PathLike | None = None,
    mesh: Mesh | None = None,
) -> Fit:
    """Fit y given mean(X) + covariates · β + offset + f(X) by maximum likelihood, in float64.

    Args:
        X: Sites, of shape (n, d) or (n,); or a data frame, GeoPandas points, a `Grid` or an
            xarray object, whose cells are the rows.
        y: Observations, of shape (n,) or one for each cell. Rows with NaN are left out. An xarray
            array that is given alone holds its own.
        model: The default is a Matérn kernel with a lengthscale per input, a constant mean and
            learned noise. Its smoothness, and any long-range term, are chosen by evidence. A
            given model's values compete with starts scaled to the data.
        solver: The default is `Exact()` up to 1,000 rows, and above that the `Vecchia` that
            suits the likelihood and the inputs. With Gaussian noise it checks itself, and gives
            way to a better one where that matters. A given solver is used as given. With one
            input, the fit ends on `Kalman()` if that takes its kernel.
        covariates: Regressors, of shape (n, p). Text and categories become contrasts.
        offset: A known term of the latent function, of shape (n,), such as a log area.
        weights: Shape (n,). A measurement of weight w is as precise as the mean of w, so that
            Gaussian noise has variance σ² / w. A count or a label stands for w equal rows.
        inference: `"ep"`, `"variational"` or `"laplace"`, for a likelihood that is not Gaussian.
            The default is the likelihood's own: expectation propagation for most.
        optimizer: Any optax optimiser. The default is L-BFGS.
        fixed: Paths of parameters to hold at the model's values, such as `"kernel.variance"`.
        bounds: `{path: (low, high)}`, with None for no limit.
        priors: `{path: prior}`, each a NumPyro distribution or a JAX function that returns a
            log density. The estimates are then the posterior mode, in natural units. A prior's
            support bounds its parameter.
        reml: Maximise the restricted likelihood, in which the coefficients are integrated out.
        objective: With Gaussian noise, `"leave-one-out"` maximises the log density of each row
            given the others. It suffers less from a wrong kernel, but gives no standard errors.
        batch_size: Give the optimiser random minibatches of about so many rows' conditioning
            sets. A step is then one pass's worth of them. With `Inducing`, it is rows, and a step
            is one minibatch.
        max_steps: The most steps in any one descent.
        progress: Whether to show a bar. By default, long fits show one in terminals and
            notebooks.
        checkpoint: A file in which to save the best point every minute, when interrupted, and
            at the end. `jg.load(checkpoint).resume()` goes on from there.
        mesh: A `jax.sharding.Mesh` among whose devices to divide the conditioning sets.

    Example:
        >>> import numpy as np
        >>> import jaxgp as jg
        >>> X = np.linspace(0, 6, 60)
        >>> y = np.sin(X) + 0.05 * np.random.default_rng(0).standard_normal(60)
        >>> fit = jg.fit(X, y)
        >>> fit.converged, fit.predict([1.57]).mean.round(1)
        (True, array([1.]))
    """
    if not isinstance(model, GP | None):
        raise TypeError(
            f"model must be a jg.GP, such as jg.GP(kernel), not {type(model).__name__}."
        )
    if not isinstance(solver, Solver | None):
        raise TypeError(f"solver must be a solver, such as jg.Vecchia(), not {solver!r}.")
    goal = Goal.of(fixed, bounds, priors, reml, inference)._replace(objective=objective)
    effort = Effort(optimizer, batch_size, max_steps, progress, checkpoint, mesh)
    with host_float64():
        by_row: dict[str, Any] = {
            "y": y,
            "covariates": covariates,
            "offset": offset,
            "weights": weights,
        }
        check_aligned({"X": X, **by_row, **(model.likelihood.by_row() if model else {})})
        level, (X, by_row, crs) = True, _as_rows(X, by_row)
        if given := model is not None:
            level = any(is_under(leaf.path, "mean") for leaf in leaves(model))
            likelihood, by_row["y"] = model.likelihood.read(by_row["y"])
            model = model.replace(likelihood=likelihood)
        data = Data.read(X, level=level, **by_row)._replace(crs=crs)
        model = _weighted(model or defaults.default_model(data.X.shape[1]), by_row["weights"], data)
        model = _adapted(model, data, goal.fixed)
        of_solver = solver.inference if solver else None
        goal = goal._replace(inference=method_name(model, inference, of_solver))
        first = solver or defaults.default_solver(model, data.X.shape, mesh is not None)
        plain = solver is None and mesh is None and optimizer is None
        if plain and defaults.is_a_simple_series(model if given else None, data.X.shape):
            first = Kalman()
        problem = Problem.of(data, model, first, goal, effort)
        if given or selection.names_kernel(goal):
            stages, reconsider = from_scratch(given), None
        else:
            stages, reconsider = selection.with_default_kernel, selection.reconsider_smoothness
        check = partial(self_checked, reconsider=reconsider)
        return run(problem, stages, Found.record if solver else check)


def _as_rows(X: Any, by_row: dict[str, Any]) -> tuple[Any, dict[str, Any], str | None]:
    """If X is a collection of places, the same by row, and its reference system."""
    y = by_row["y"]
    places = places_of(X)
    if places and places.own_values() is not None:  # with y, it is an array of coordinates
        places, y = (places, X) if y is None else (None, y)
    if y is None:
        raise TypeError("jg.fit needs y, unless X is an xarray array of the values to fit.")
    if places is None:
        return X, by_row, None
    by_row = {name: places.flat(part, name) for name, part in (by_row | {"y": y}).items()}
    return table_of(places, places.inputs(), "inputs"), by_row, places.crs


def _weighted(model: GP, weights: ArrayLike | None, data: Data) -> GP:
    if weights is None:
        return model
    if model.likelihood.row_weights is not None:
        raise ValueError("The likelihood has row_weights already, so give no `weights` as well.")
    values = as_known(weights, data.kept, "weights")
    if np.all(values[data.kept] == 1):
        return model
    return model.replace(likelihood=model.likelihood.replace(row_weights=values))


def _adapted(model: GP, data: Data, fixed: Fixed) -> GP:
    """The model in NumPy float64, shaped for the inputs and rows of the data."""
    model = jax.tree.map(lambda leaf: np.array(leaf, np.float64) if is_float(leaf) else leaf, model)
    model = for_table(model, data)
    model = model.replace(likelihood=model.likelihood.at_sites(data.spread(data.X, data.X[0])))
    if several := model.likelihood.as_several():
        shifted = bool(data.covariates.size) or data.offset is not None
        model = model.replace(mean=several.checked_mean(model.mean, shifted))
    model.likelihood.check_rows(len(data.kept))
    model.check_sites(data.spread(data.X, data.X[0]))
    model.likelihood.check_response(data.spread(data.y, np.nan))
    model = model.replace(likelihood=model.likelihood.map_rows(lambda values: values[data.kept]))
    learned = [leaf.path for leaf in free_leaves(model, fixed)]
    if any(is_under(path, "mean") for path in learned):
        model = model.replace(mean=model.mean.for_sites(data.X))
    own = [path.removeprefix("likelihood.") for path in learned if is_under(path, "likelihood")]
    return model.replace(likelihood=model.likelihood.for_response(data.y, own))
