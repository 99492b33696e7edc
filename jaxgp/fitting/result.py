"""A fit as users meet it: its predictions, its summary and its file."""

import dataclasses
import functools
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from numpy.typing import ArrayLike

from jaxgp.data.alignment import check_aligned
from jaxgp.data.schema import Coded
from jaxgp.fitting import growth, strategy, summary
from jaxgp.fitting.conditioning import Conditioning, as_key
from jaxgp.fitting.effects import Columns, Effects, input_number, probes
from jaxgp.fitting.mapped import Mapped, class_axis
from jaxgp.fitting.monitor import Monitor
from jaxgp.fitting.new_rows import NewRows
from jaxgp.fitting.options import Effort, Goal
from jaxgp.fitting.problem import Problem
from jaxgp.fitting.record import Record
from jaxgp.fitting.search import Found
from jaxgp.fitting.self_check import kept_predictor, self_checked
from jaxgp.fitting.slopes import Slope
from jaxgp.fitting.storage import archive
from jaxgp.fitting.totals import Regions, Totals, totals
from jaxgp.fitting.training import train
from jaxgp.gaussian import Gaussian
from jaxgp.inference.prediction import Prediction
from jaxgp.model import GP
from jaxgp.runtime.host import host_float64
from jaxgp.runtime.native import blas_threads_for
from jaxgp.solvers import Solver

_GROWTH_BETWEEN_SEARCHES = 1.5  # so that trying every start costs a loop little on average


class Fit(Conditioning):
    """What `fit` returns. Its numbers, and those of its methods, are NumPy float64.

    Its attributes are those of `Record`: `model`, `log_likelihood`, `status`, `standard_errors`,
    `coefficients` and so on.
    """

    @classmethod
    def of(cls, record: Record) -> "Fit":
        """The same record, with any plan that it has made."""
        fit = object.__new__(cls)
        vars(fit).update(vars(record))
        return fit

    def predict(
        self,
        X_new: Any,
        *,
        covariates: ArrayLike | None = None,
        offset: ArrayLike | None = None,
        mask: ArrayLike | None = None,
        component: int | Sequence[int] | None = None,
        derivative: int | str | None = None,
        **known: ArrayLike,
    ) -> Any:
        """The `Prediction` of the latent function, covariates included, at k new points.

        Variances allow for the errors of the coefficients, but not of the other estimates.

        Args:
            X_new: Shape (k, d), or (k,) with one input. A frame is matched by column name. For a
                `Grid`, an xarray object or GeoPandas points, the result is `Mapped`.
            covariates: Shape (k, p), if the fit has covariates and `X_new` does not hold them
                by name. Components and derivatives leave them out.
            offset: Likewise, if the fit has one.
            mask: Which cells to predict. Those with a missing value are left out anyway.
            component: As in `Posterior.predict`.
            derivative: As in `Posterior.predict`, by name or number.
            **known: `noise`, `exposure`, `trials` or `weights`, as in `Posterior.predict`.
        """
        whole = component is None and derivative is None
        derivative = (
            input_number(derivative, self.data) if isinstance(derivative, str) else derivative
        )
        added = {"covariates": covariates, "offset": offset} if whole else {}
        rows = NewRows.read(self.data, X_new, whole, mask=mask, **added, **known)
        prediction = self._at(rows, "predict", component=component, derivative=derivative)
        return prediction if rows.cells is None else Mapped(prediction, rows.cells)

    def sample(self, key: jax.Array | int, X_new: Any, count: int = 1, **by_row: Any) -> Any:
        """Joint draws of the latent function at k new points, of shape (count, k).

        `key` is a JAX key or a seed. `covariates`, `offset` and `mask` are as in `predict`.
        """
        rows = NewRows.read(self.data, X_new, **by_row)
        draws = self._draws(as_key(key), rows, count)
        if rows.cells is None:
            return draws
        axes = {"draw": np.arange(count)} | class_axis(self.model.likelihood, draws.ndim > 2)
        return rows.cells.spread(draws.swapaxes(0, 1), "sample", axes)

    def total(
        self,
        X_new: Any,
        weights: Any = 1.0,
        *,
        regions: ArrayLike | None = None,
        average: bool = False,
        observed: bool = False,
        draws: int = 1000,
        seed: int = 0,
        **by_row: Any,
    ) -> Totals:
        """Σ weights · E[y | f] over k points, or over each of many regions, in the units of y.

        Args:
            X_new: As in `predict`.
            weights: One number or (k,), such as areas; or a dense or sparse (r, k) matrix.
            regions: A label for each point, which may be missing. Each label gets a total.
            average: Divide each total by the sum of its weights.
            observed: Sum new observations, with their own noise, instead of their means.
            draws: How many joint draws give the intervals.
            seed: For those.
            **by_row: `covariates`, `offset`, `mask`, `exposure` and so on, as in `predict`.

        Example:
            >>> import jaxgp as jg
            >>> fit = jg.fit([0.0, 1.0, 2.0, 3.0], [1.0, 2.0, 3.0, 4.0])
            >>> fit.total([0.0, 1.0, 3.0], regions=["a", "a", "b"]).mean.round(1).tolist()
            [3.0, 4.0]
        """
        rows = NewRows.read(self.data, X_new, **by_row)
        if rows.cells is not None:
            weights, regions = (
                rows.cells.rows(weights, "weights"),
                rows.cells.rows(regions, "regions"),
            )
        else:
            check_aligned({"X_new": X_new, "weights": weights, "regions": regions})
        areas = Regions.of(weights, regions, len(rows.points), average)
        rng, prediction = np.random.default_rng(seed), self._at(rows, "predict")
        sample = self._many_draws(as_key(seed), rows, prediction)
        return totals(prediction, sample, areas, draws, rng if observed else None)

    def varying_coefficient(
        self, column: int | str, X_new: Any, *, mask: ArrayLike | None = None
    ) -> Any:
        """The slope in an input that has a `kernels.VaryingCoefficient`, as a `Prediction`.

        It includes the coefficient of any covariate that is the same column, and that one's error.
        `X_new` needs only the inputs along which the slope varies. Places give a `Mapped`.
        """
        slope = Slope.of(self.model.kernel, self.data, column)
        points, cells = slope.points(self.data, X_new, mask)
        rows = NewRows(points, np.tile(slope.covariate, (len(points), 1)), 0.0, {}, cells, None)
        prediction = self._at(rows, "predict", component=slope.terms)
        return prediction if cells is None else Mapped(prediction, cells)

    def at_sites(self) -> Prediction:
        """The latent function at the training rows."""
        return self._ask_unpadded("at_sites")

    def effects(self, column: Columns, *, component: int | None = None) -> Effects:
        """Each level's random effect, with its standard error.

        Args:
            column: The name or number of the column of labels; several, for a nested factor.
            component: Which term of the kernel, if several have these groups. The default is
                the random intercept. A random slope is per unit of its input.

        Example:
            >>> import jaxgp as jg
            >>> model = jg.GP(jg.kernels.Grouped(0), likelihood=jg.likelihoods.Gaussian(1.0))
            >>> fit = jg.fit([7, 7, 9], [3, 3, 1], model=model, fixed=["kernel", "likelihood"])
            >>> fit.effects(0).levels.tolist(), fit.effects(0).estimates.round(3).tolist()
            ([7.0, 9.0], [2.0, 0.5])
        """
        component, levels, points = probes(self.model.kernel, self.data, column, component)
        prediction = self.predict(Coded(points), component=component)
        return Effects(levels, np.asarray(prediction.mean), np.asarray(prediction.std))

    def combination(self, X_new: ArrayLike, weights: ArrayLike, **by_row: Any) -> Gaussian:
        """The distribution of weights @ f(X_new), for weights of shape (k,) or (r, k).

        `covariates` and `offset` are as in `predict`.
        """
        return self._at(NewRows.read(self.data, X_new, **by_row), "combination", weights)

    def joint(self, X_new: ArrayLike, **by_row: Any) -> Gaussian:
        """The latent function at k new points, with their full covariance. It needs `Exact`."""
        return self._at(NewRows.read(self.data, X_new, **by_row), "joint")

    def as_gp(self) -> GP:
        """The posterior, without covariates, as a prior of its own. It needs `Exact`."""
        return self._ask_unpadded("as_gp")

    def summary(self) -> str:
        """The estimates with their standard errors, the solver and the status, as text."""
        return summary.as_text(self)

    def save(self, path: str | os.PathLike) -> None:
        """Write the fit, training data included, for `jg.load`. An old file is replaced whole."""
        archive.save(self, path)

    def resume(
        self,
        *,
        solver: Solver | None = None,
        priors: Mapping[str, Any] | None = None,
        **effort: Any,
    ) -> "Fit":
        """Go on from these estimates, and return a new fit.

        Args:
            solver: Another solver to go on with.
            priors: The fit's priors, if it was loaded: files hold no code.
            **effort: `optimizer`, `batch_size`, `max_steps`, `progress`, `checkpoint` or `mesh`.
        """
        goal = self.goal._replace(priors=self.goal.priors | dict(priors or {}))
        stages = strategy.onwards(self.coefficients, self.planned)
        return self._searched(stages, solver, goal, Effort(**effort))

    def update(
        self,
        X_new: Any,
        y_new: ArrayLike,
        *,
        refit: bool = False,
        solver: Solver | None = None,
        **by_row: Any,
    ) -> "Fit":
        """A new fit that has these rows as well. This one is unchanged.

        Args:
            X_new: As in `predict`.
            y_new: Their observations. Rows with NaN are left out.
            refit: Estimate everything again. By default all is held, coefficients included.
            solver: Another solver, as for data that have outgrown `Exact`.
            **by_row: `covariates`, `offset`, `weights`, `exposure` and so on, as in `predict`.

        Example:
            >>> import jaxgp as jg
            >>> fit = jg.fit([0.0, 1.0, 2.0, 4.0], [0.3, 0.1, 0.4, 1.0])
            >>> fit.update([5.0], [1.2]).data.y.tolist()
            [0.3, 0.1, 0.4, 1.0, 1.2]
        """
        with host_float64():
            data, model = growth.with_rows(self.data, self.model, X_new, y_new, **by_row)
        added = len(data.y) - len(self.data.y)
        predictor = None if solver else kept_predictor(self, len(data.y))
        if solver is None and not self.solver.takes_subsets():
            raise ValueError("This fit's solver lists its rows, so give a solver= for them all.")
        changes: dict[str, Any] = {"data": data, "model": model, "solver": solver or self.solver}
        changes |= {"predictor": predictor, "added_rows": self.added_rows + added}
        fit = dataclasses.replace(self, log_likelihood=np.nan, **changes)
        del vars(fit)["log_likelihood"]  # it needs a whole plan, so it waits to be asked for
        if refit:
            return fit._searched(fit._stages_of_a_refit(), solver, fit.goal, Effort())
        if solver is None:
            fit._append_to_plan_of(self)
        return fit

    @functools.cached_property
    def log_likelihood(self) -> float:
        """Its value at the estimates, for all the rows."""
        with host_float64():
            return growth.log_likelihood(self)

    def _stages_of_a_refit(self) -> strategy.Stages:
        # Estimates from fewer rows may be in a basin that more rows would rule out.
        rows = len(self.data.y) - np.array([self.added_rows, 0])
        afresh = np.ptp(np.log(rows) // np.log(_GROWTH_BETWEEN_SEARCHES))
        return strategy.from_scratch(True) if afresh else strategy.onwards(self.coefficients)

    def _searched(
        self, stages: strategy.Stages, solver: Solver | None, goal: Goal, effort: Effort
    ) -> "Fit":
        """Another fit to these rows. A default solver checks itself again."""
        checks = solver is None and self.excess_error is not None
        with host_float64():
            problem = Problem.of(self.data, self.model, solver or self.solver, goal, effort)
            return run(problem, stages, self_checked if checks else Found.record)

    def __repr__(self) -> str:
        return self.summary()

    def _repr_html_(self) -> str:
        return summary.as_html(self)


class Interrupted(KeyboardInterrupt):
    """What Ctrl-C raises from a fit. `fit` is the best point so far, and can `resume()`."""

    fit: Fit


def run(
    problem: Problem,
    stages: strategy.Stages,
    conclude: Callable[[Found], Record] = Found.record,
) -> Fit:
    """The fit from a search's stages, with its progress, its checkpoints and Ctrl-C."""
    monitor = Monitor(problem.effort)
    with monitor.bar, blas_threads_for(len(problem.data.y)):
        try:
            streamed = problem.solver.trains_by_minibatches(problem.effort.batch_size)
            fit = Fit.of(
                train(problem, monitor) if streamed else conclude(stages(problem, monitor))
            )
        except KeyboardInterrupt:
            if monitor.best_so_far is None:
                raise
            interruption = Interrupted("The best point so far is this exception's `fit`.")
            interruption.fit = Fit.of(monitor.best_so_far())
            monitor.save(interruption.fit)
            raise interruption from None
    monitor.save(fit)
    return fit


def load(
    path: str | os.PathLike,
    classes: type | Iterable[type] = (),
    functions: Mapping[str, Any] | None = None,
) -> Fit:
    """Read what `Fit.save` wrote. It holds no code, and loading imports and runs none.

    Args:
        path: The file.
        classes: Your own kernel, mean or likelihood classes, if the model has any.
        functions: Any functions in the model, by path, such as `{"kernel.warp": network}`.
            Their arrays are replaced by the saved ones.

    Example:
        >>> import tempfile
        >>> import jaxgp as jg
        >>> fit = jg.fit([0.0, 1.0, 2.0, 4.0], [0.3, 0.1, 0.4, 1.0])
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     fit.save(f"{folder}/model.npz")
        ...     jg.load(f"{folder}/model.npz").log_likelihood == fit.log_likelihood
        True
    """
    return Fit.of(archive.load(path, classes, functions))
