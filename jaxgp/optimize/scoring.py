"""Fisher scoring as an optax optimiser."""

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING

import jax.numpy as jnp
from jax import Array

from jaxgp.aliases import PyTree

if TYPE_CHECKING:
    import optax

_RIDGE = 1e-8  # of each diagonal entry of the information
_UNINFORMED_STEP = 10  # in longest steps; where there is no information, the ridge allows this
_MOST_HALVINGS = 12  # for one step


@functools.cache  # so that fits share their compilation
def fisher_scoring(longest_step: float = 1.0) -> "optax.GradientTransformationExtraArgs":
    """Step a parameter vector by -information⁻¹ gradient, backing off if the loss rises.

    `jg.fit(X, y, optimizer=jg.fisher_scoring())` needs nothing more. In a loop of your own,
    give `update` optax's line-search arguments `value`, `grad` and `value_fn`, and also
    `information_fn`, from the vector to the (p, p) information of that loss.

    Args:
        longest_step: The most that any entry may move in one step.

    Example:
        >>> import jax.numpy as jnp
        >>> import jaxgp as jg
        >>> scoring, theta = jg.fisher_scoring(), jnp.array([0.5])
        >>> step, _ = scoring.update(
        ...     4 * theta, scoring.init(theta), theta, value=0.5, grad=4 * theta,
        ...     value_fn=lambda t: 2 * t[0] ** 2, information_fn=lambda t: jnp.array([[4.0]]),
        ... )
        >>> round(float(theta[0] + step[0]), 1)
        0.0
    """
    import optax

    search = optax.scale_by_backtracking_linesearch(
        _MOST_HALVINGS, decrease_factor=0.5, increase_factor=jnp.inf
    )

    def update(
        gradient: Array,
        state: PyTree,
        theta: Array,
        *,
        information_fn: Callable[[Array], Array],
        **extras: object,
    ) -> tuple[Array, PyTree]:
        information = information_fn(theta)
        # The ridge serves parameters that are redundant, or that the data no longer inform.
        ridge = _RIDGE * jnp.diag(information) + jnp.abs(gradient) / (
            _UNINFORMED_STEP * longest_step
        )
        step = -jnp.linalg.solve(information + jnp.diag(jnp.where(ridge > 0, ridge, 1.0)), gradient)
        step /= jnp.maximum(1.0, jnp.abs(step).max() / longest_step)
        return search.update(step, state, theta, **extras)

    return optax.GradientTransformationExtraArgs(search.init, update)
