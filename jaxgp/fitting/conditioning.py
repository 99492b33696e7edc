"""A fit's posterior: making it once, and asking it in float64."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from numpy.typing import NDArray

from jaxgp.fitting.defaults import approximate_solver
from jaxgp.fitting.new_rows import NewRows
from jaxgp.fitting.record import Record
from jaxgp.fitting.trend import in_mean
from jaxgp.inference.arguments import checked_dtype
from jaxgp.inference.contract import Observations
from jaxgp.inference.functions import posterior_of
from jaxgp.inference.posterior import Coefficients, Offset, Posterior
from jaxgp.inference.prediction import Prediction
from jaxgp.parameters import cast, is_traced, leaves
from jaxgp.runtime.host import host_float64
from jaxgp.solvers import Plan
from jaxgp.solvers.capabilities import Appending
from jaxgp.solvers.padding import Padded

_MOST_DRAWN_DENSELY = 4096  # points, whose covariance is factorised in a few seconds


class Conditioning(Record):
    """A record that can predict."""

    def posterior(self) -> Posterior:
        """The posterior as a pytree, in JAX's current precision, to pass to your jitted functions.

        Its rows are padded, so that it keeps its shapes through many calls of `update`, and those
        functions seldom compile again. It takes plain arrays, and leaves out any covariates.
        """
        return self._condition(self._padded(lasting=True))

    def _at(self, rows: NewRows, method: str, *arguments: Any, **options: Any) -> Any:
        """Call a method of the posterior that takes new points first."""
        options |= {"offset": self._offset(rows), **rows.known}
        return self._ask(method, rows.points, *arguments, **options)

    def _draws(self, key: jax.Array, rows: NewRows, count: int) -> Any:
        return self._ask("sample", key, rows.points, count, offset=self._offset(rows), **rows.known)

    def _many_draws(
        self, key: jax.Array, rows: NewRows, prediction: Prediction
    ) -> Callable[[int, int], NDArray]:
        """A function from a batch's number and size to draws, at however many points."""
        source, centre, scale, rows = self, prediction.mean, 1.0, rows._replace(known={})
        if not (self.predictor or self.solver).scales and len(rows.points) > _MOST_DRAWN_DENSELY:
            # Neighbours give the correlations, about the exact means and variances.
            sparse = approximate_solver(self.model, self.data.X.shape[1])
            source = dataclasses.replace(self, solver=sparse, predictor=None, log_likelihood=np.nan)
            own = source._at(rows, "predict")
            centre, scale = own.mean, prediction.std / np.maximum(own.std, np.finfo(float).tiny)

        def batch(number: int, size: int) -> NDArray:
            draws = source._draws(jax.random.fold_in(key, number), rows, size)
            return prediction.mean + scale * (draws - centre)

        return batch

    def _offset(self, rows: NewRows) -> Offset:
        value = rows.covariates @ self.coefficients + rows.offset
        return Offset(value, rows.covariates @ self._prediction_roots[1])

    def _ask(self, method: str, *arguments: Any, **options: Any) -> Any:
        """Call a method of the posterior in float64, and bring the result to NumPy."""
        if is_traced((arguments, options)):  # precision is then not ours to change
            return getattr(self._condition(self._padded()), method)(*arguments, **options)
        with host_float64():
            return jax.device_get(getattr(self._padded_posterior, method)(*arguments, **options))

    def _ask_unpadded(self, method: str) -> Any:
        """The same, for a method that would show the padding."""
        with host_float64():
            return jax.device_get(getattr(self._posterior, method)())

    def _padded(self, lasting: bool = False) -> Padded:
        """The plan for new points, whose compiled code is shared with fits of a similar size."""
        with host_float64():
            return Padded.of(self._plan_to_condition, lasting or self.added_rows > 0)

    @property
    def _plan_to_condition(self) -> Plan:
        return vars(self).get("_appended_plan") or self.prediction_plan

    def _append_to_plan_of(self, earlier: "Conditioning") -> None:
        """Spare a new plan, if that of a fit with the first of these rows can take the others."""
        if {"_appended_plan", "prediction_plan", "plan"} & vars(earlier).keys():
            appending = earlier._plan_to_condition.offers(Appending)
            added = len(self.data.y) - len(earlier.data.y)
            if plan := appending and appending.appended(added):
                vars(self)["_appended_plan"] = plan

    def _condition(self, padded: Padded) -> Posterior:
        data, coefficients = self.data, None
        if len(self.trend_root):
            solved = [leaf for leaf in leaves(self.model) if leaf.path in self.trend_paths]
            root, of_covariates = self._prediction_roots
            loadings = padded.rows(data.covariates @ of_covariates)
            coefficients = Coefficients(in_mean(self.model, solved), root, loadings)
        offset = data.whole_offset(self.coefficients)
        dtype = checked_dtype(self._plan_to_condition, data.X)
        observations = Observations.padded(padded, self.model, data.X, data.y, offset, dtype)
        model, coefficients = cast((padded.model(self.model), coefficients), dtype)
        return posterior_of(self.inference_method, model, padded.plan, observations, coefficients)

    @functools.cached_property
    def _posterior(self) -> Posterior:
        return self._condition(Padded(self.prediction_plan, len(self.data.y)))

    @functools.cached_property
    def _padded_posterior(self) -> Posterior:
        padded = self._padded()
        is_plain = padded.plan is vars(self).get("prediction_plan")
        return self._posterior if is_plain else self._condition(padded)


def as_key(key: jax.Array | int) -> jax.Array:
    """A JAX key, from one or from a seed."""
    return jax.random.key(key) if isinstance(key, int | np.integer) else key
