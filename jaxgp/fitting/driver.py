"""`fit`: from data to a fitted model in one call."""

import sys
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import numpy as np
from numpy.typing import NDArray
from tqdm import tqdm

from jaxgp.fitting import start
from jaxgp.fitting.data import Data
from jaxgp.fitting.objective import Objective
from jaxgp.fitting.optimize import Outcome, minimize
from jaxgp.fitting.result import Fit
from jaxgp.fitting.trend import Trend
from jaxgp.geometry import build_tree, nearest
from jaxgp.inputs import check_repeats
from jaxgp.kernels import Kernel
from jaxgp.kernels.base import neighbor_space
from jaxgp.model import GP
from jaxgp.parameters import Bounds, Fixed, cast, free_leaves, host_float64, is_float, is_under
from jaxgp.solvers import Solver, Vecchia
from jaxgp.solvers.vecchia.options import check_count

_EVERY_START_UP_TO = 300  # rows; small problems often have several optima, and are cheap
_MOST_REPLANS = 3
_LEAST_OVERLAP = 0.8  # about what stretching one input twofold leaves
_PROGRESS_DELAY = 2.0  # seconds


def fit(
    X: Any,
    y: Any,
    *,
    model: GP | None = None,
    solver: Solver | None = None,
    covariates: Any = None,
    optimizer: Any = None,
    fixed: Fixed = (),
    bounds: Bounds | None = None,
    reml: bool = False,
    batch_size: int | None = None,
    max_steps: int = 1000,
    progress: bool | None = None,
) -> Fit:
    """Fit y = mean(X) + covariates · β + f(X) + noise by maximum likelihood, in float64.

    Args:
        X: Sites, of shape (n, d) or (n,), or a data frame.
        y: Observations, of shape (n,). Rows with NaN are left out.
        model: The default is Matérn 3/2 with a lengthscale per input, a constant mean and
            learned noise. A given model's values compete with starts scaled to the data.
        solver: The default is `Exact()` up to 1,000 rows, and `Vecchia` above, with
            blocks where there are few inputs.
        covariates: Regressors, of shape (n, p). They and the mean's coefficients are
            solved for by generalised least squares.
        optimizer: Any optax optimiser. The default is L-BFGS.
        fixed: Paths of parameters to hold at the model's values, such as `"kernel.variance"`.
        bounds: `{path: (low, high)}`, with None for no limit.
        reml: Maximise the restricted likelihood, in which the coefficients are integrated out.
        batch_size: Give the optimiser random minibatches of about so many rows' conditioning
            sets. A step is then one pass's worth of them.
        max_steps: The most steps that the optimiser may take.
        progress: Whether to show a bar. By default, long fits show one in terminals and
            notebooks.

    Example:
        >>> import numpy as np
        >>> import jaxgp as jg
        >>> X = np.linspace(0, 6, 60)
        >>> y = np.sin(X) + 0.05 * np.random.default_rng(0).standard_normal(60)
        >>> fit = jg.fit(X, y)
        >>> fit.converged, fit.predict([1.57]).mean.round(1)
        (True, array([1.]))
    """
    _check_options(model, solver, optimizer, max_steps)
    with host_float64(), _progress_bar(progress) as bar:
        data, bounds = Data.read(X, y, covariates), dict(bounds or {})
        solver = solver or start.default_solver(*data.X.shape)
        _check_batches(batch_size, optimizer, solver, reml)
        given = model is not None
        model = _adapted(model or start.default_model(data.X.shape[1]), data, fixed)

        free = free_leaves(model, fixed, bounds)
        solved = [
            leaf
            for leaf in free
            if model.mean.linear and is_under(leaf.path, "mean") and leaf.path not in bounds
        ]
        searched = [leaf for leaf in free if leaf.path not in {other.path for other in solved}]
        if "likelihood.variance" not in (leaf.path for leaf in free):
            check_repeats(data.X, data.y, model.likelihood.variance, np.flatnonzero(data.kept))
        trend = Trend.of(model, solved, data)
        model = trend.rebuild(np.zeros(len(trend.rebuild.low)))

        starts = start.scaled_models(model, searched, data.X, trend.variance)
        space = start.search_space(model, searched, bounds, starts[0])
        plan = solver.plan(data.X, starts[0].kernel)
        arrays = {
            "X": data.X,
            "y": data.y,
            "offset": trend.basis @ trend.ordinary,
            "basis": trend.basis,
        }
        objective = Objective(
            cast(space, float), plan, **cast(arrays, float), restricted=bool(reml)
        )

        def report(log_likelihood: float) -> None:
            bar.set_postfix_str(f"log-likelihood {log_likelihood:.3f}", refresh=False)
            bar.update()

        def search(objective: Objective, thetas: list[NDArray], steps: int) -> Outcome:
            return _search(objective, thetas, optimizer, batch_size, steps, report)

        thetas = [space.unconstrained(candidate) for candidate in [model] * given + starts]
        outcome, planned = search(objective, thetas, max_steps), starts[0].kernel
        for _ in range(_MOST_REPLANS if solver.uses_geometry() else 0):
            kernel = space(outcome.point.theta).kernel
            if not _reshaped(planned, kernel, data.X):
                break
            planned, earlier = kernel, outcome.trace[:-1]
            objective = eqx.tree_at(lambda o: o.plan, objective, solver.plan(data.X, kernel))
            outcome = search(objective, [outcome.point.theta], max_steps - len(earlier))
            outcome = outcome._replace(trace=earlier + outcome.trace)
        return Fit.of(outcome, space, trend, solver, objective.plan, data, bool(reml))


def _search(
    objective: Objective,
    thetas: list[NDArray],
    optimizer: Any,
    batch_size: int | None,
    max_steps: int,
    report: Callable[[float], None],
) -> Outcome:
    """Optimise from the best of the starting points, or from each if that is cheap."""
    distinct = {theta.tobytes(): theta for theta in thetas}.values()
    points = sorted(map(objective.evaluate, distinct), key=lambda point: point.loss)
    points = [point for point in points if np.isfinite(point.loss)]
    if not points:
        raise ValueError(
            "The log-likelihood or its gradient is not finite at any starting point. Check that "
            "the kernel is positive definite and differentiable at zero distance. With "
            "conditioning='latent' and a very smooth kernel, use 'sgv' or 'response' instead."
        )
    if len(objective.y) > _EVERY_START_UP_TO or optimizer is not None:
        points = points[:1]
    outcomes = [
        minimize(objective, point, optimizer, batch_size, max_steps, report) for point in points
    ]
    # Starts that reach the same optimum differ by rounding, which should not pick the winner.
    least = min(outcome.point.loss for outcome in outcomes)
    return next(outcome for outcome in outcomes if outcome.point.loss < least + 0.01)


def _check_options(model: Any, solver: Any, optimizer: Any, max_steps: int) -> None:
    if not isinstance(model, GP | None):
        raise TypeError(
            f"model must be a jg.GP, such as jg.GP(kernel), not {type(model).__name__}."
        )
    if not isinstance(solver, Solver | None):
        raise TypeError(f"solver must be a solver, such as jg.Vecchia(), not {solver!r}.")
    if optimizer is not None and not hasattr(optimizer, "update"):
        raise TypeError(
            f"optimizer must be from optax, such as optax.adam(0.1), not {optimizer!r}."
        )
    if max_steps < 0:
        raise ValueError(f"max_steps must not be negative, but is {max_steps}.")


def _check_batches(batch_size: int | None, optimizer: Any, solver: Solver, reml: bool) -> None:
    if batch_size is None:
        return
    check_count("batch_size", batch_size, 1)
    if (
        optimizer is None
        or reml
        or not (isinstance(solver, Vecchia) and solver.conditioning == "response")
    ):
        raise ValueError(
            "Minibatches need an optimiser such as optax.adam(0.01), a response jg.Vecchia() "
            "solver, and reml=False."
        )


def _adapted(model: GP, data: Data, fixed: Fixed) -> GP:
    """The model in NumPy float64, shaped for the inputs and rows of the data."""
    model = jax.tree.map(lambda leaf: np.array(leaf, np.float64) if is_float(leaf) else leaf, model)
    model.likelihood.check_rows(len(data.kept))
    if model.likelihood.per_row:
        noise = model.likelihood.variance[data.kept]
        model = eqx.tree_at(lambda gp: gp.likelihood.variance, model, noise)
    model.check_sites(data.spread(data.X, data.X[0]))
    model.likelihood.check_response(data.spread(data.y, np.nan))
    learned = [leaf.path for leaf in free_leaves(model, fixed)]
    if any(is_under(path, "mean") for path in learned):
        model = model.replace(mean=model.mean.for_sites(data.X))
    if "likelihood.power" in learned:
        model = model.replace(likelihood=model.likelihood.for_response(data.y))
    return model


def _reshaped(before: Kernel, after: Kernel, X: NDArray) -> bool:
    """Whether the kernel's geometry has changed enough to replace many neighbours."""

    def neighbors(kernel: Kernel) -> NDArray:
        points = np.asarray(neighbor_space(kernel, X))[:: 1 + len(X) // 20_000]
        return nearest(build_tree(points), points[:: 1 + len(points) // 200], min(30, len(points)))

    old, new = neighbors(before), neighbors(after)
    return bool(np.mean((old[:, :, None] == new[:, None, :]).any(axis=2)) < _LEAST_OVERLAP)


def _progress_bar(progress: bool | None) -> tqdm:
    watched = "ipykernel" in sys.modules or (sys.stderr is not None and sys.stderr.isatty())
    return tqdm(
        desc="Fitting",
        unit=" steps",
        leave=False,
        disable=not (watched if progress is None else progress),
        delay=0 if progress else _PROGRESS_DELAY,
    )
