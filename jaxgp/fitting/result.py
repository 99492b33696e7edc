"""The record of a fit, and predictions from it."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from numpy.typing import NDArray

from jaxgp.fitting.data import Data
from jaxgp.fitting.optimize import Outcome, Status
from jaxgp.fitting.summary import summarize
from jaxgp.fitting.trend import Trend
from jaxgp.gaussian import Gaussian
from jaxgp.inference import condition
from jaxgp.model import GP
from jaxgp.parameters import Rebuild, host_float64, is_traced, leaves, replace_leaves
from jaxgp.posterior import Posterior
from jaxgp.prediction import Prediction
from jaxgp.solvers import Plan, Solver

# An estimate this uncertain on the optimiser's scale is at a limit, or not determined.
_UNDETERMINED = 10.0


@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class Fit:
    """What `fit` returns. Its numbers, and those of its methods, are NumPy float64.

    Attributes:
        model: The fitted `GP`.
        log_likelihood: Its value at the estimates.
        status: Why the search stopped.
        standard_errors: By path, for each learned parameter, in natural units. NaN marks
            an estimate that is at a limit or that the data do not determine.
        coefficients: Those of the covariates, of shape (p,).
        coefficient_covariance: Theirs, of shape (p, p).
        at_limit: The estimates that have run to a bound, to zero or to infinity.
        trace: The log-likelihood at the start and after each step.
        solver: The solver that was used.
        plan: Its plan for `data.X`.
        data: The training rows.
        reml: Whether the likelihood is the restricted one.
    """

    model: GP
    log_likelihood: float
    status: Status
    standard_errors: dict[str, NDArray]
    coefficients: NDArray
    coefficient_covariance: NDArray
    at_limit: tuple[str, ...]
    trace: NDArray
    solver: Solver
    plan: Plan
    data: Data
    reml: bool

    @classmethod
    def of(
        cls,
        outcome: Outcome,
        space: Rebuild,
        trend: Trend,
        solver: Solver,
        plan: Plan,
        data: Data,
        reml: bool,
    ) -> "Fit":
        """Translate the end of a search into natural units."""
        point, in_mean = outcome.point, len(trend.rebuild.low)
        solution, covariance = trend.solution(point.coefficients, point.information)
        model = replace_leaves(space(point.theta), trend.rebuild.split(solution[:in_mean]))

        spread = np.linalg.norm(outcome.curvature.whitening, axis=1)
        on_limit = (spread > _UNDETERMINED) & outcome.curvature.levelling_off(point)
        spread = np.where(spread > _UNDETERMINED, np.nan, spread * space.stretch(point.theta))
        errors = space.split(spread) | trend.rebuild.split(np.sqrt(np.diag(covariance)[:in_mean]))
        learned = [leaf for leaf in leaves(model) if leaf.place in errors]
        labels = [
            label for leaf in learned if leaf.place in space.places for label in leaf.labels()
        ]
        return cls(
            model=model,
            log_likelihood=-point.loss,
            status=Status.DEGENERATE if trend.exact and space.places else outcome.status,
            standard_errors={leaf.path: errors[leaf.place] for leaf in learned},
            coefficients=solution[in_mean:],
            coefficient_covariance=covariance[in_mean:, in_mean:],
            at_limit=tuple(label for label, hit in zip(labels, on_limit, strict=True) if hit),
            trace=np.array(outcome.trace),
            solver=solver,
            plan=plan,
            data=data,
            reml=reml,
        )

    @property
    def converged(self) -> bool:
        """Whether a Newton step would add less than 0.001 to the log-likelihood."""
        return self.status is Status.CONVERGED

    def predict(
        self,
        X_new: Any,
        *,
        covariates: Any = None,
        component: Any = None,
        derivative: int | None = None,
        noise: Any = None,
    ) -> Prediction:
        """The latent function, covariates included, at k new points, given the estimates.

        Args:
            X_new: Shape (k, d), or (k,) with one input. A frame is matched by column name.
            covariates: Shape (k, p), if the fit has covariates. Components and derivatives
                leave them out.
            component: As in `Posterior.predict`.
            derivative: As in `Posterior.predict`.
            noise: As in `Posterior.predict`.
        """
        whole = component is None and derivative is None
        X_new, offset = self._new_rows(X_new, covariates if whole else None, whole)
        options = {"component": component, "derivative": derivative, "noise": noise}
        return self._ask(Posterior.predict, X_new, offset=offset, **options)

    def sample(self, key: Any, X_new: Any, count: int = 1, *, covariates: Any = None) -> Any:
        """Joint draws of the latent function at k new points, of shape (count, k)."""
        X_new, offset = self._new_rows(X_new, covariates)
        return self._ask(Posterior.sample, key, X_new, count, offset=offset)

    def at_sites(self) -> Prediction:
        """The latent function at the training rows."""
        return self._ask(Posterior.at_sites)

    def combination(self, X_new: Any, weights: Any, *, covariates: Any = None) -> Gaussian:
        """The distribution of weights @ f(X_new), for weights of shape (k,) or (r, k)."""
        X_new, offset = self._new_rows(X_new, covariates)
        return self._ask(Posterior.combination, X_new, weights, offset=offset)

    def joint(self, X_new: Any, *, covariates: Any = None) -> Gaussian:
        """The latent function at k new points, with their full covariance. It needs `Exact`."""
        X_new, offset = self._new_rows(X_new, covariates)
        return self._ask(Posterior.joint, X_new, offset=offset)

    def as_gp(self) -> GP:
        """The posterior, without covariates, as a prior of its own. It needs `Exact`."""
        return self._ask(Posterior.as_gp)

    def summary(self) -> str:
        """The estimates with their standard errors, the solver and the status, as text."""
        return summarize(self)

    def _new_rows(self, X_new: Any, covariates: Any, needed: bool = True) -> tuple[Any, Any]:
        X_new, covariates = self.data.new_rows(X_new, covariates, needed)
        if not is_traced(covariates):
            covariates = np.asarray(covariates, np.float64)
        return X_new, covariates @ self.coefficients

    def _ask(self, method: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        """Call a method of the posterior in float64, and bring the result to NumPy."""
        if is_traced((arguments, options)):  # precision is then not ours to change
            return method(self._condition(), *arguments, **options)
        with host_float64():
            return jax.device_get(method(self._posterior, *arguments, **options))

    def _condition(self) -> Posterior:
        offset = self.data.covariates @ self.coefficients
        return condition(self.model, self.plan, self.data.X, self.data.y, offset=offset)

    @functools.cached_property
    def _posterior(self) -> Posterior:
        return self._condition()

    def __getstate__(self) -> dict[str, Any]:
        # JAX would round the cached posterior to float32 when unpickling it.
        return {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}

    def __repr__(self) -> str:
        return self.summary()
