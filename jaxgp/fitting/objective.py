"""The profile log-likelihood as a function of an unconstrained vector."""

from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.typing import NDArray

from jaxgp.inference import prior_and_residual
from jaxgp.parameters import Rebuild
from jaxgp.solvers import Plan


class Point(NamedTuple):
    """One evaluation of the objective."""

    theta: NDArray
    loss: float  # minus the log-likelihood; infinite where it cannot be computed
    gradient: NDArray
    coefficients: NDArray  # of the basis, by generalised least squares
    information: NDArray  # their precision


class Objective(eqx.Module):
    """Minus the log-likelihood of y - basis @ β, at the best β."""

    rebuild: Rebuild
    plan: Plan
    X: Array
    y: Array
    basis: Array

    def loss(self, theta: Array) -> tuple[Array, tuple[Array, Array]]:
        """The loss, then β and its information."""
        prior, residual = prior_and_residual(self.rebuild(theta), self.X, self.y)
        coefficients, information = jnp.zeros(0), jnp.zeros((0, 0))
        if self.basis.shape[1]:
            # The loss is stationary in β, so the gradient may hold β still.
            columns = jnp.column_stack([self.basis, residual])
            arrays, static = eqx.partition((prior, columns), eqx.is_array)
            gram = self.plan.gram(*eqx.combine(jax.lax.stop_gradient(arrays), static))
            information = gram[:-1, :-1]
            coefficients = jnp.linalg.solve(information, gram[:-1, -1])
            residual = residual - self.basis @ coefficients
        return -self.plan.log_density(prior, residual), (coefficients, information)

    def evaluate(self, theta: NDArray) -> Point:
        """The loss and its gradient, on the host."""
        (loss, regression), gradient = jax.device_get(_loss_and_gradient(self, theta))
        usable = np.isfinite(loss) and np.isfinite(gradient).all()
        return Point(theta, float(loss) if usable else np.inf, gradient, *regression)


@eqx.filter_jit
def _loss_and_gradient(objective: Objective, theta: Any) -> Any:
    return jax.value_and_grad(objective.loss, has_aux=True)(theta)
