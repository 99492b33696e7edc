"""Conjugate gradients on several columns at once."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

Operator = Callable[[Array], Array]

_MOST_ITERATIONS = 300


def conjugate_gradients(operator: Operator, right: Array, tolerance: float) -> Array:
    """Solve a positive definite system for (n, c) columns, each to its own relative tolerance.

    A column that fails is NaN. Unlike JAX's own, this compiles the operator only once.
    """

    def iterate(operator: Operator, right: Array) -> Array:
        sizes = jnp.max(jnp.abs(right), axis=0, keepdims=True)
        right /= jnp.where(sizes > 0, sizes, 1.0)
        enough = tolerance**2 * _dot(right, right)

        def step(state: Any) -> Any:
            x, residual, direction, square, count = state
            image, going = operator(direction), square > enough
            length = jnp.where(going, square / _dot(direction, image), 0.0)
            residual -= length * image
            following = _dot(residual, residual)
            turned = residual + jnp.where(going, following / square, 0.0) * direction
            return x + length * direction, residual, turned, following, count + 1

        x, _, _, square, _ = jax.lax.while_loop(
            lambda state: jnp.any(state[3] > enough) & (state[4] < _MOST_ITERATIONS),
            step,
            (jnp.zeros_like(right), right, right, _dot(right, right), 0),
        )
        return jnp.where(square <= enough, sizes * x, jnp.nan)

    return jax.lax.custom_linear_solve(operator, right, iterate, symmetric=True)


def _dot(first: Array, second: Array) -> Array:
    return jnp.sum(first * second, axis=0, keepdims=True)
