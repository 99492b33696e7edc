"""The Gaussian log density of a dense covariance matrix."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.scipy.linalg import cho_solve, solve_triangular

from jaxgp.linalg.sets import normal_log_density


def _from_factor(factor: Array, residual: Array) -> Array:
    whitened = solve_triangular(factor, residual, lower=True)
    return jnp.sum(normal_log_density(jnp.diag(factor), whitened))


@jax.custom_jvp
def log_density(matrix: Array, residual: Array) -> Array:
    """Log N(residual; 0, matrix)."""
    return _from_factor(jnp.linalg.cholesky(matrix), residual)


@log_density.defjvp
def _closed_form_derivative(primals: Any, tangents: Any) -> tuple[Array, Array]:
    # The matrix's cotangent is (ααᵀ - K⁻¹) / 2, far cheaper than differentiating the factor.
    (matrix, residual), (matrix_dot, residual_dot) = primals, tangents
    factor = jnp.linalg.cholesky(matrix)
    weights = cho_solve((factor, True), residual)
    inverse = cho_solve((factor, True), jnp.eye(len(matrix), dtype=matrix.dtype))
    change = 0.5 * jnp.sum((jnp.outer(weights, weights) - inverse) * matrix_dot)
    return _from_factor(factor, residual), change - jnp.sum(weights * residual_dot)
