"""A fitting loop that is itself a pure function."""

from collections.abc import Callable
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array

from jaxgp.aliases import PyTree
from jaxgp.linalg.semidefinite import matmul
from jaxgp.linalg.varying import varying_like
from jaxgp.optimize import lbfgs
from jaxgp.parameters import Bounds, Fixed, Rebuild, unconstrain

_CONVERGED_BELOW = 1e-4  # the gain that another step may still promise
_RANK_POWER = 0.6  # of the rounding unit; a smaller share of the largest curvature counts as none


class Maximum(NamedTuple):
    """What `maximize` returns.

    Attributes:
        model: The best model found.
        value: The objective there.
        converged: Whether another step promised next to nothing.
        steps: How many were taken.
    """

    model: PyTree
    value: Array
    converged: Array
    steps: Array


def maximize(
    objective: Callable[..., Array],
    model: PyTree,
    *arguments: PyTree,
    fixed: Fixed = (),
    bounds: Bounds | None = None,
    max_steps: int = 200,
    tolerance: float = 0.0,
) -> Maximum:
    """Maximise `objective(model, *arguments)` over the model's parameters, by L-BFGS.

    It works under `jit` and `vmap`, over data and over starting models. The optimum θ is
    differentiable in whatever the objective depends on, as -(∂²/∂θ²)⁻¹ ∂²/∂θ∂data. Unlike `fit`,
    it starts exactly where it is told to, so start at the scales of the data.

    Args:
        objective: A log-likelihood, such as `log_likelihood`, or a log posterior.
        model: The start: a `GP`, or any pytree.
        *arguments: Passed on to the objective.
        fixed: As in `unconstrain`.
        bounds: As in `unconstrain`.
        max_steps: The most steps to take.
        tolerance: Stop when a step promises less. The optimum's derivative needs it to the last
            digits, so by default there is none.

    Example:
        >>> import jaxgp as jg
        >>> X, y, gp = [0.0, 9.0], [1.0, 3.0], jg.GP(jg.kernels.Matern(), jg.means.Constant())
        >>> best = jg.maximize(
        ...     jg.log_likelihood, gp, jg.Exact().plan(X), X, y, fixed=["kernel", "likelihood"]
        ... )
        >>> bool(best.converged), round(float(best.model.mean.value), 4)
        (True, 2.0)
    """
    theta, rebuild = unconstrain(model, fixed=fixed, bounds=bounds)
    return _maximize(objective, theta, rebuild, arguments, max_steps, tolerance)


@eqx.filter_jit
def _maximize(
    objective: Callable[..., Array],
    start: Array,
    rebuild: Rebuild,
    arguments: PyTree,
    max_steps: int,
    tolerance: float,
) -> Maximum:
    def loss(theta: Array) -> Array:
        value = -objective(rebuild(theta), *arguments).astype(theta.dtype)
        return jnp.where(jnp.isnan(value), jnp.inf, value)

    def solve_with_hessian(hessian_times: Callable[[Array], Array], right: Array) -> Array:
        directions = varying_like(jnp.eye(len(right), dtype=right.dtype), start)
        hessian = jax.lax.map(hessian_times, directions)
        # Redundant parameters, such as the variances of a product, leave it singular.
        cutoff = jnp.finfo(right.dtype).eps ** _RANK_POWER
        return matmul(jnp.linalg.pinv(hessian, rtol=cutoff), right)

    start = varying_like(start, rebuild, arguments)
    theta, (converged, steps) = jax.lax.custom_root(
        jax.grad(loss),
        jax.lax.stop_gradient(start),
        lambda _, theta: _descend(loss, theta, max_steps, tolerance),
        solve_with_hessian,
        has_aux=True,
    )
    return Maximum(rebuild(theta), -loss(theta), converged > 0, steps.astype(int))


def _descend(
    loss: Callable[[Array], Array], start: Array, max_steps: int, tolerance: float
) -> tuple[Array, tuple[Array, Array]]:
    def step(state: lbfgs.State) -> lbfgs.State:
        theta = lbfgs.trial(state)
        result = lbfgs.Evaluation(theta, *jax.value_and_grad(loss)(theta))
        return lbfgs.advance(state, result, tolerance)

    last = jax.lax.while_loop(
        lambda state: state.running & (state.steps < max_steps),
        step,
        varying_like(lbfgs.start(start), start),
    )
    negligible = jnp.maximum(
        max(_CONVERGED_BELOW, tolerance), lbfgs.least_visible_gain(last.point.loss)
    )
    converged, steps = ~last.running & (last.promised < negligible), jnp.maximum(last.steps, 0)
    return last.point.theta, (converged.astype(start.dtype), steps.astype(start.dtype))
