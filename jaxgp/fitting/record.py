"""The record of a fit: its estimates, and all that is needed to use them."""

import dataclasses
import functools
import math
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from jaxgp.fitting.convergence import Status
from jaxgp.fitting.data import Data
from jaxgp.fitting.options import Goal
from jaxgp.inference.choice import inference_for
from jaxgp.inference.contract import Inference, Observations
from jaxgp.kernels import Kernel
from jaxgp.model import GP
from jaxgp.runtime.host import host_float64
from jaxgp.solvers import Plan, Solver


@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class Record:
    """What a search finds, and a file holds. `Fit` adds the methods that users call.

    Attributes:
        model: The fitted `GP`.
        log_likelihood: Its value at the estimates.
        log_prior: That of any priors.
        status: Why the search stopped.
        standard_errors: By path, for each learned parameter, in natural units. NaN marks
            an estimate that is at a limit or that the data do not determine.
        coefficients: Those of the covariates, of shape (p,).
        trend_paths: The mean's coefficients that were estimated with those.
        trend_root: A square root of the covariance of both kinds, the mean's first.
        at_limit: The estimates that have run to a bound, to zero or to infinity.
        trace: The log-likelihood, plus any log prior, at the start and after each step.
        solver: The solver that was used.
        planned: The kernel in whose geometry it planned.
        data: The training rows.
        goal: The `fixed`, `bounds`, `priors`, `reml` and `inference` of the fit.
        irrelevant: The lengthscales so long that their inputs make no difference.
        predictor: The solver for predictions, if the default found that they need a better one.
        excess_error: By what share their error is estimated to exceed the exact GP's, if checked.
        held_root: `trend_root` with the other estimates held, as predictions hold them; None if
            that makes no difference.
        added_rows: How many of the last rows came by `update`, after the estimates were made.
    """

    model: GP
    log_likelihood: float
    log_prior: float
    status: Status
    standard_errors: dict[str, NDArray]
    coefficients: NDArray
    trend_paths: tuple[str, ...]
    trend_root: NDArray
    at_limit: tuple[str, ...]
    trace: NDArray
    solver: Solver
    planned: Kernel
    data: Data
    goal: Goal
    irrelevant: tuple[str, ...] = ()
    predictor: Solver | None = None
    excess_error: float | None = None
    held_root: NDArray | None = None
    added_rows: int = 0

    @functools.cached_property
    def plan(self) -> Plan:
        """The solver's plan for `data.X`."""
        with host_float64():
            plan = self.solver.plan(self.data.X, self.planned)
            return self.inference_method.adapted(plan).require(Plan, "A fit")

    @functools.cached_property
    def prediction_plan(self) -> Plan:
        """The predictor's plan, or else the solver's."""
        return self.plan if self.predictor is None else self.plan_of(self.predictor)

    def plan_of(self, solver: Solver) -> Plan:
        """Another solver's plan for the same sites and geometry."""
        at_hand = vars(self).get("plan")
        with host_float64():
            reused = at_hand and solver.reusing(self.solver, at_hand)
            return reused or solver.plan(self.data.X, self.planned)

    @property
    def inference(self) -> str | None:
        """The name of the approximation, as `log_likelihood` takes it; None for Gaussian noise."""
        return None if self.inference_method.closed_form else self.goal.inference

    @property
    def inference_method(self) -> Inference:
        """What integrates out the latent function."""
        return inference_for(self.model, self.goal.inference)

    @property
    def reml(self) -> bool:
        """Whether the likelihood is the restricted one."""
        return self.goal.reml

    @property
    def coefficient_covariance(self) -> NDArray:
        """The (p, p) covariance of the covariates' coefficients."""
        root = self.trend_root[len(self.trend_root) - len(self.coefficients) :]
        return root @ root.T

    @property
    def parameter_count(self) -> int:
        """How many numbers were estimated."""
        return sum(map(np.size, self.standard_errors.values())) + len(self.coefficients)

    @property
    def aic(self) -> float:
        """Akaike's criterion, 2 · parameters - 2 log L; lower is better."""
        return 2 * self.parameter_count - 2 * self.log_likelihood

    @property
    def bic(self) -> float:
        """The Bayesian criterion, log n · parameters - 2 log L; lower is better."""
        return math.log(len(self.data.y)) * self.parameter_count - 2 * self.log_likelihood

    @property
    def converged(self) -> bool:
        """Whether a Newton step would add under 0.001 to the log-likelihood, or only rounding."""
        return self.status is Status.CONVERGED

    @property
    def _prediction_roots(self) -> list[NDArray]:
        """The rows of the root for predictions: the mean's, and the covariates'."""
        root = self.trend_root if self.held_root is None else self.held_root
        return np.split(root, [len(root) - len(self.coefficients)])

    def observations(self) -> Observations:
        """The training rows as JAX arrays, with the covariates' part in their offset."""
        data, offset = self.data, self.data.whole_offset(self.coefficients)
        return Observations.from_host(data.X, data.y, offset, np.ones(len(offset), bool))

    def with_plans(self, plan: Plan, prediction_plan: Plan | None = None) -> Self:
        """Itself, spared the making of plans that are at hand."""
        vars(self)["plan"] = plan
        if prediction_plan is not None:
            vars(self)["prediction_plan"] = prediction_plan
        return self

    def __getstate__(self) -> dict[str, Any]:
        # JAX would round anything cached to float32 when unpickling it.
        return {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}
