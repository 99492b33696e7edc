"""The profile log-likelihood as a function of an unconstrained vector."""

from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.linalg import solve_triangular
from numpy.typing import NDArray

from jaxgp.inference import fisher_information, gaussian_problem
from jaxgp.linalg.sets import LOG_TWO_PI
from jaxgp.parameters import Rebuild
from jaxgp.solvers import Plan, Prior
from jaxgp.solvers.vecchia.response import ResponsePlan

_ROWS_FOR_INFORMATION = 5000


class Point(NamedTuple):
    """One evaluation of the objective."""

    theta: NDArray
    loss: float  # minus the log-likelihood; infinite where it cannot be computed
    gradient: NDArray
    coefficients: NDArray  # of the basis, by generalised least squares
    information: NDArray  # their precision


class Objective(eqx.Module):
    """Minus the log-likelihood with the trend offset + basis @ β, at the best β."""

    rebuild: Rebuild
    plan: Plan
    X: Array
    y: Array
    offset: Array
    basis: Array  # orthonormal
    restricted: bool  # whether β is integrated out instead (REML)

    def loss(self, theta: Array) -> tuple[Array, tuple[Array, Array]]:
        """The loss, then β and its information. Only its first derivative is meaningful."""
        prior, residual, total = gaussian_problem(self.rebuild(theta), self.X, self.y, self.offset)
        coefficients, information = jnp.zeros(0), jnp.zeros((0, 0))
        if self.basis.shape[1]:
            # The loss is stationary in β, so the gradient may hold β still.
            columns = jnp.column_stack([self.basis, residual])
            arrays, static = eqx.partition((prior, columns), eqx.is_array)
            gram = self.plan.gram(*eqx.combine(jax.lax.stop_gradient(arrays), static))
            information = gram[:-1, :-1]
            coefficients = jnp.linalg.solve(information, gram[:-1, -1])
            residual = residual - self.basis @ coefficients
            total += self._restriction(prior, information) if self.restricted else 0.0
        return -self.plan.log_density(prior, residual) - total, (coefficients, information)

    def evaluate(self, theta: NDArray) -> Point:
        """The loss and its gradient, on the host."""
        (loss, regression), gradient = jax.device_get(_loss_and_gradient(self, theta))
        usable = np.isfinite(loss) and np.isfinite(gradient).all()
        return Point(theta, float(loss) if usable else np.inf, gradient, *regression)

    def minibatch(self, key: Array, rows: int, coefficients: Any) -> "Objective":
        """An unbiased estimate from the sets of about so many rows, with β held still."""
        assert isinstance(self.plan, ResponsePlan)
        plan = self.plan.minibatch(key, -(-rows // self.plan.targets))
        return Objective(
            self.rebuild,
            plan,
            self.X,
            self.y,
            self.offset + self.basis @ coefficients,
            self.basis[:, :0],
            False,
        )

    def information(self, theta: Array) -> Array:
        """The expected information. It only steers, so a sample of the sets is enough."""
        plan = self.plan
        if isinstance(plan, ResponsePlan) and len(self.y) > _ROWS_FOR_INFORMATION:
            plan = plan.thinned(len(self.y) // _ROWS_FOR_INFORMATION)
        return fisher_information(self.rebuild, theta, plan, self.X)

    def _restriction(self, prior: Prior, information: Array) -> Array:
        """-log|information / 2π| / 2, with its gradient."""
        root = jnp.linalg.cholesky(information)
        # That gradient is a sum over unit directions c of the gradient of -cᵀΣ⁻¹c / 2.
        directions = solve_triangular(root, self.basis.T, lower=True)
        densities = jax.lax.map(
            lambda c: self.plan.log_density(prior, c), jnp.pad(directions, ((1, 0), (0, 0)))
        )
        moving = jnp.sum(densities[1:] - densities[0])
        value = len(root) * LOG_TWO_PI / 2 - jnp.sum(jnp.log(jnp.diag(root)))
        return value + (moving - jax.lax.stop_gradient(moving))


@eqx.filter_jit
def _loss_and_gradient(objective: Objective, theta: Any) -> Any:
    return jax.value_and_grad(objective.loss, has_aux=True)(theta)
