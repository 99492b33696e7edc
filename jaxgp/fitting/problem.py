"""A fit's set-up: which parameters are searched for, within what limits, and on what scale."""

import dataclasses
from typing import Any, NamedTuple

import jax
import numpy as np
from numpy.typing import NDArray

from jaxgp.data.arrays import check_repeats
from jaxgp.fitting import limits, priors
from jaxgp.fitting.data import Data
from jaxgp.fitting.objective import (
    ApproximateObjective,
    GaussianObjective,
    LeaveOneOutObjective,
    Objective,
)
from jaxgp.fitting.options import Effort, Goal
from jaxgp.fitting.trend import Trend
from jaxgp.inference.choice import OF_SOLVERS, inference_for, method_name
from jaxgp.inference.contract import Inference, Observations
from jaxgp.kernels import Kernel
from jaxgp.kernels.columns import search_steps
from jaxgp.kernels.matern import with_traced_smoothness
from jaxgp.kernels.outputs import has_outputs
from jaxgp.model import GP
from jaxgp.parameters import (
    Leaf,
    Rebuild,
    Role,
    cast,
    free_leaves,
    is_under,
    leaves,
    replace_leaves,
)
from jaxgp.solvers import Plan, Solver
from jaxgp.solvers.capabilities import SumOverSets
from jaxgp.solvers.padding import Padded

_SCALED_ROWS = 2**14  # plenty for the spread of the sites


class Problem(NamedTuple):
    """Everything about a fit that is known before its search."""

    data: Data
    model: GP  # as given
    solver: Solver
    goal: Goal
    effort: Effort
    trend: Trend
    searched: list[Leaf]
    sites: NDArray  # a sample of them
    space: Rebuild  # from the searched parameters to a model whose trend is zero
    any_smoothness: bool = False  # whether to compile for all half-integer Matérn kernels at once

    @classmethod
    def of(cls, data: Data, model: GP, solver: Solver, goal: Goal, effort: Effort) -> "Problem":
        """Set up, for a model that is already shaped for the data."""
        goal.check(model)
        effort.check(model, goal, solver.trains_by_minibatches(effort.batch_size))
        if (goal.inference in OF_SOLVERS) != (solver.inference is not None):  # it has changed
            goal = goal._replace(inference=method_name(model, None, solver.inference))
        free, named = free_leaves(model, goal.fixed), {*goal.bounds, *goal.priors}
        in_trend = [model.mean.linear and is_under(leaf.path, "mean") for leaf in free]
        solved = [a for a, b in zip(free, in_trend, strict=True) if b and a.path not in named]
        searched = [leaf for leaf in free if leaf.place not in {other.place for other in solved}]
        noise_is_learned = any(
            leaf.role is Role.VARIANCE and is_under(leaf.path, "likelihood") for leaf in free
        )
        if (gaussian := model.likelihood.as_gaussian()) and not noise_is_learned:
            check_repeats(data.X, data.y, gaussian.noise(data.X), np.flatnonzero(data.kept))

        trend = Trend.of(model, solved, data)
        bare, sites = trend.rebuild(np.zeros(len(trend.rebuild.low))), _sample(data.X)
        unbounded = Rebuild.of(bare, searched, {})
        return cls(data, model, solver, goal, effort, trend, searched, sites, unbounded)._bounded()

    def _bounded(self) -> "Problem":
        """With the final map from the optimiser's vector, in which all steps are of order one."""
        typical = self.space.join(self.scaled())
        bounds = priors.within_supports(self.searched, self.goal.priors, self.goal.bounds)
        # Classes that are separate would send the variance to infinity.
        largest = self.model.likelihood.largest_variance()
        most = largest and largest / self.trend.variance
        bounds = limits.bounded(self.searched, bounds, self.space.split(typical), most)
        space = Rebuild.of(self.space.model, self.searched, bounds)
        free = np.isinf(space.low) & np.isinf(space.high) & (typical != 0)
        unit = np.where(free, np.abs(typical), 1.0)
        # Over many cycles, the loss is far sharper in a log period than in anything else.
        steps = np.asarray(space.join(search_steps(space.model, np.ptp(self.sites, axis=0))))
        if np.any(own := np.isfinite(steps)):
            ratios = steps[own] / space.stretch(space.unconstrained(self.scaled()))[own]
            unbounded = (np.isinf(space.low) & np.isinf(space.high))[own]
            unit[own] = np.where(unbounded, ratios, np.minimum(ratios, 1))
        return self._replace(space=dataclasses.replace(space, unit=unit))

    def with_kernel(self, kernel: Kernel) -> "Problem":
        """The same problem for another kernel."""
        model = self.model.replace(kernel=kernel)
        other = Problem.of(self.data, model, self.solver, self.goal, self.effort)
        return other._replace(any_smoothness=self.any_smoothness)

    def on_rows(self, chosen: NDArray) -> "Problem | None":
        """A plain search on the rows of a mask, unless some covariate vanishes from them."""
        likelihood = self.model.likelihood.map_rows(lambda values: values[chosen])
        effort = self.effort._replace(mesh=None, optimizer=None, batch_size=None)
        data, model = self.data.subset(chosen), self.model.replace(likelihood=likelihood)
        try:
            few = Problem.of(data, model, self.solver, self.goal, effort)
        except ValueError:
            return None
        return few._replace(any_smoothness=self.any_smoothness)

    def scaled(self, reach: float = 1.0, noise_share: float = 0.1, size: float = 1.0) -> GP:
        """A model at `reach` times the sites' spread, and `size` times the data's variance."""
        model, trend = self.space.model, self.trend
        variance = size * (
            trend.variances_by_output if has_outputs(model.kernel) else trend.variance
        )
        kernel = model.kernel.at_scale(self.sites, (1 - noise_share) * variance, reach)
        likelihood = model.likelihood.at_scale(
            noise_share * variance * model.likelihood.typical_weight()
        )
        if several := likelihood.as_several():
            likelihood = several.with_scaled_kernels(self.sites)
        values = jax.tree.leaves(model.replace(kernel=kernel, likelihood=likelihood))
        return replace_leaves(model, {leaf.place: values[leaf.place] for leaf in self.searched})

    def learns(self, prefix: str) -> bool:
        """Whether any parameter at or below this path is searched for."""
        return any(is_under(leaf.path, prefix) for leaf in self.searched)

    def plateaus(self) -> limits.Plateaus:
        """Where the loss may flatten out."""
        return limits.Plateaus.of(self.searched, self.theta(self.scaled()))

    def plan(self, kernel: Kernel) -> Plan:
        """The solver's plan in this kernel's geometry, as the inference method wants it."""
        plan = self.solver.plan(self.data.X, kernel, mesh=self.effort.mesh)
        if self.effort.batch_size and (sets := plan.offers(SumOverSets)):
            plan = sets.sets_alone()
        return self.inference.adapted(plan).require(Plan, "A fit")

    def objective(self, plan: Plan) -> Objective:
        """The loss on this plan, padded so that fits of similar sizes share their compilation."""
        data, trend, inference = self.data, self.trend, self.inference
        by_likelihood = self.goal.objective == "likelihood"
        whole = self.effort.batch_size is None and by_likelihood
        padded = Padded.of(plan) if whole else Padded(plan, len(data.y))
        model = padded.model(self.space.model)
        model = with_traced_smoothness(model) if self.any_smoothness else model
        places = {leaf.path: leaf.place for leaf in leaves(model)}
        searched = tuple(places[leaf.path] for leaf in self.searched)
        offset = trend.basis @ trend.ordinary + data.known_term
        common: dict[str, Any] = {
            "rebuild": cast(dataclasses.replace(self.space, model=model, places=searched), float),
            "plan": padded.plan,
            "priors": {places[path]: prior for path, prior in self.goal.priors.items()},
            "data": Observations.padded(padded, self.model, data.X, data.y, offset),
            "basis": jax.device_put(padded.rows(trend.basis, 0)),
            "count": jax.device_put(np.array(padded.real_rows)),
            "weight": cast(1.0, float),
        }
        if inference.closed_form:
            kind = GaussianObjective if by_likelihood else LeaveOneOutObjective
            return kind(**common, restricted=self.goal.reml)
        unit, inference = cast(self.coefficient_unit, float), inference.with_precision(rough=False)
        return ApproximateObjective(**common, inference=inference, unit=unit)

    def theta(self, model: GP, coefficients: NDArray | None = None) -> NDArray:
        """The optimiser's vector for a model and, if given, its covariates' coefficients."""
        theta, trend = self.space.unconstrained(model), self.trend
        if self.inference.closed_form:
            return theta
        step = np.zeros_like(trend.ordinary)
        if coefficients is not None:
            whole = np.append(trend.rebuild.join(model), coefficients)
            step = trend.triangle @ whole - trend.ordinary
        return np.append(theta, step / self.coefficient_unit)

    def model_at(self, theta: NDArray) -> GP:
        """The model, with a trend of zero, at the optimiser's vector."""
        return self.space(theta[: len(self.space.low)])

    @property
    def inference(self) -> Inference:
        """The method that integrates out the latent function."""
        return inference_for(self.model, self.goal.inference)

    @property
    def coefficient_unit(self) -> float:
        """The step in the trend's basis that moves the latent values by their own spread."""
        return float(np.sqrt(len(self.data.y) * self.trend.variance))


def _sample(X: NDArray) -> NDArray:
    if len(X) <= _SCALED_ROWS:
        return X
    return X[np.random.default_rng(0).choice(len(X), _SCALED_ROWS, replace=False)]
